package promises

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

const module = "github.com/weir/weir"

// roleOrCommand matches apidiff's line for a change in a package of which the user docs show no name.
var roleOrCommand = regexp.MustCompile(`^- (\(?\*?\./(limiter|outbound|consumers)\.|package \S+/(consumers|cmd/\S+): )`)

func TestThePublicGoPackagesStayCompatible(t *testing.T) {
	released, current := builds(t)
	apidiff, api := testenv.Program(t, "apidiff"), filepath.Join(t.TempDir(), "released.api")
	run(t, released.source, apidiff, "-m", "-w", api, module)
	for change := range strings.Lines(run(t, current.source, apidiff, "-m", "-incompatible", api, module)) {
		if !roleOrCommand.MatchString(change) {
			t.Errorf("incompatible: %s", change)
		}
	}
}

func TestCommandsFlagsAndVariablesStay(t *testing.T) {
	released, current := builds(t)
	expectKept(t, "command line", commandLine(t, released, nil), commandLine(t, current, nil))
}

var (
	subcommandInHelp = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*)(?: ([a-z][a-z-]*))?(?: \([a-z,]+\))?  `)
	flagInHelp       = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[a-z0-9-]+)|\(\$(WEIR_\w+)\)`)
)

// commandLine walks the help of a command and of all below it. It lists each command, and each flag
// and variable with the command that takes it.
func commandLine(t *testing.T, b build, command []string) []string {
	help := run(t, "", b.program, append(slices.Clone(command), "--help")...)
	prefix := strings.Join(slices.Concat([]string{"weir"}, command), " ")
	names := []string{prefix}
	for _, match := range flagInHelp.FindAllStringSubmatch(help, -1) {
		for _, name := range match[1:] {
			if name != "" {
				names = append(names, prefix+" "+name)
			}
		}
	}
	_, subcommands, _ := strings.Cut(help, "\nCommands:\n")
	for _, match := range subcommandInHelp.FindAllStringSubmatch(subcommands, -1) {
		// The help names a subcommand in full or by its last word, depending on its depth.
		last := match[2]
		if last == "" {
			last = match[1]
		}
		names = append(names, commandLine(t, b, append(slices.Clone(command), last))...)
	}
	return names
}

// The upgrade test compares the metrics of running processes, with their labels. Some metrics
// appear only after a failure, so this test looks for every name in the source.
func TestMetricNamesStay(t *testing.T) {
	released, current := builds(t)
	name := regexp.MustCompile(`"(?:KV_)?(weir_[a-z_]+)"`) // Buckets are named alike, and stay too.
	expectKept(t, "metric", released.shown(t, findInSource(t, released, name)), findInSource(t, current, name))
}

// The upgrade test compares real replies. Many fields are in a reply only now and then, so this
// test looks for every field in the source.
func TestJSONFieldNamesStay(t *testing.T) {
	released, current := builds(t)
	name := regexp.MustCompile(`json:"(\w+)`)
	inLog := regexp.MustCompile(`case "(\w+)":\s+\S+ = line\.string\(`) // The readers of access logs have no structs.
	today := append(findInSource(t, current, name), findInSource(t, current, inLog)...)
	expectKept(t, "JSON field", released.shown(t, findInSource(t, released, name)), today)
}

// findInSource lists the first group of each match in a build's Go files, leaving out tests.
func findInSource(t *testing.T, b build, pattern *regexp.Regexp) (found []string) {
	testenv.Must(t, fs.WalkDir(os.DirFS(b.source), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == ".tools", entry.Name() == "node_modules":
			return fs.SkipDir
		case strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go"):
			for _, match := range pattern.FindAllStringSubmatch(b.read(t, path), -1) {
				found = append(found, match[1])
			}
		}
		return nil
	}))
	return found
}

var (
	exportList        = regexp.MustCompile(`(?m)^export (?:type )?\{([^}]*)\}`)
	exportDeclaration = regexp.MustCompile(`(?m)^export (?:async )?(?:interface|type|class|function|const) (\w+)`)
)

// The compiler is the judge: the release's own tests and guides must compile against today's package,
// and so must a file that uses every export of the release and every member of an export.
func TestTypeScriptExportsStay(t *testing.T) {
	released, current := builds(t)
	pkg := filepath.Join(current.source, "limiter", "ts")
	// Only a file inside the package can import it by its name.
	dir := filepath.Join(pkg, "build", "released")
	testenv.Must(t, os.RemoveAll(dir))
	t.Cleanup(func() { os.RemoveAll(dir) })
	for _, folder := range []string{"src", "test"} {
		testenv.Must(t, os.CopyFS(filepath.Join(dir, folder), os.DirFS(filepath.Join(released.source, "limiter", "ts", folder))))
	}
	uses := "type None<Missing extends never> = Missing;\n"
	for file, specifier := range map[string]string{"index": "weir-client", "mcp": "weir-client/mcp", "fetch": "weir-client/fetch"} {
		uses += usesOfExports(t, released.read(t, "limiter/ts/src/"+file+".ts"), file, specifier)
	}
	// The test that is left out imports a file which is no part of the package's interface.
	const config = `{"extends": "../../test/tsconfig.json", "compilerOptions": {"noEmit": true, "rootDir": "."}, "include": ["."], "exclude": ["test/explain.test.ts"]}`
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "uses.ts"), []byte(uses), 0o600))
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "tsconfig.json"), []byte(config), 0o600))
	tsc := filepath.Join(pkg, "node_modules", ".bin", "tsc")
	run(t, pkg, tsc)
	run(t, pkg, tsc, "-p", dir)
}

// usesOfExports writes TypeScript that compiles only while an entry point has all that it had.
func usesOfExports(t *testing.T, source, file, specifier string) string {
	var names []string
	for _, list := range exportList.FindAllStringSubmatch(source, -1) {
		for name := range strings.SplitSeq(list[1], ",") {
			names = append(names, strings.TrimPrefix(strings.TrimSpace(name), "type "))
		}
	}
	for _, declaration := range exportDeclaration.FindAllStringSubmatch(source, -1) {
		names = append(names, declaration[1])
	}
	if len(names) == 0 {
		t.Errorf("found no exports in the release's %s.ts", file)
	}
	uses := fmt.Sprintf("import type * as old_%[1]s from './src/%[1]s.js';\nimport type * as new_%[1]s from '%[2]s';\n", file, specifier)
	uses += fmt.Sprintf("export type values_%[1]s = None<Exclude<keyof typeof old_%[1]s, keyof typeof new_%[1]s>>;\n", file)
	for _, name := range names {
		// The names of types and classes begin with a capital letter.
		if name[:1] == strings.ToUpper(name[:1]) {
			uses += fmt.Sprintf("export type members_%[1]s_%[2]s = None<Exclude<keyof old_%[1]s.%[2]s, keyof new_%[1]s.%[2]s>>;\n", file, name)
		}
	}
	return uses
}
