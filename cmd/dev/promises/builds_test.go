package promises

import (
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

// builds returns the release and this checkout, as `make promises` has prepared them.
func builds(t *testing.T) (released, current build) {
	t.Helper()
	source := os.Getenv("WEIR_TEST_RELEASED")
	if source == "" {
		t.Skip("run `make promises` to compare with the release")
	}
	root, err := filepath.Abs("../../..")
	testenv.Must(t, err)
	return build{source, filepath.Join(source, "bin", "weir")}, build{root, filepath.Join(root, "bin", "weir")}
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
