package promises

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

// build is one version of Weir: the folder of its source, and the program compiled from it.
type build struct{ source, program string }

// builds returns the last release and this checkout, as `make promises` has prepared them.
func builds(t *testing.T) (released, current build) {
	t.Helper()
	root, err := filepath.Abs("../../..")
	testenv.Must(t, err)
	all := releases(t)
	return all[len(all)-1], buildIn(root)
}

// releases returns a release for each version of the stored formats, the first version first.
func releases(t *testing.T) (all []build) {
	t.Helper()
	for folder := range strings.FieldsSeq(os.Getenv("WEIR_TEST_RELEASES")) {
		all = append(all, buildIn(folder))
	}
	if all == nil {
		t.Skip("run `make promises` to compare with the releases")
	}
	return all
}

func buildIn(folder string) build { return build{folder, filepath.Join(folder, "bin", "weir")} }

// manual returns the text of a build's user docs.
func (b build) manual(t *testing.T) string {
	t.Helper()
	text := b.read(t, "README.md")
	for _, pattern := range []string{"docs/*.md", "docs/*/*.md"} {
		pages, err := fs.Glob(os.DirFS(b.source), pattern)
		testenv.Must(t, err)
		for _, page := range pages {
			if page != "docs/architecture.md" {
				text += b.read(t, page)
			}
		}
	}
	return text
}

// shown returns the names that a build's user docs have as code or as JSON. Only those are promised.
func (b build) shown(t *testing.T, names []string) []string {
	manual := b.manual(t)
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !shows(manual, name) })
}

func shows(manual, name string) bool {
	return strings.Contains(manual, "`"+name+"`") || strings.Contains(manual, `"`+name+`"`) || strings.Contains(manual, "`"+name+"{")
}

func (b build) read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(b.source, path))
	testenv.Must(t, err)
	return string(text)
}

// run returns what a program prints on standard output, and ends the test if the program fails.
func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	command := exec.CommandContext(t.Context(), program, args...)
	command.Dir, command.Stderr = dir, &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", filepath.Base(program), strings.Join(args, " "), err, output, &stderr)
	}
	return string(output)
}

// expectKept fails for each name of the release that this checkout lacks. It also fails if the release
// seems to have no names, since the comparison would then prove nothing.
func expectKept(t *testing.T, kind string, released, current []string) {
	t.Helper()
	if len(released) == 0 {
		t.Errorf("found no %s in the release", kind)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(released))) {
		if !slices.Contains(current, name) {
			t.Errorf("%s: %s is gone", kind, name)
		}
	}
}
