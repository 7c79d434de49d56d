package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/testenv"
)

// wordsIn returns what a pattern finds in the repository's files whose names end in one of the suffixes.
func wordsIn(t *testing.T, pattern string, suffixes ...string) map[string]bool {
	t.Helper()
	words, word := map[string]bool{}, regexp.MustCompile(pattern)
	testenv.Must(t, filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "../.." && (entry.Name()[0] == '.' || entry.Name() == "node_modules" || entry.Name() == "dev"):
			return filepath.SkipDir
		case !slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(path, suffix) }):
			return nil
		}
		text, err := os.ReadFile(path)
		for _, found := range word.FindAllSubmatch(text, -1) {
			words[string(found[1])] = true
		}
		return err
	}))
	return words
}

func TestEveryDocumentedMetricIsNamedByATest(t *testing.T) {
	t.Parallel()
	documented := wordsIn(t, "`(weir_[a-z_]+)[`{]", ".md")
	registered := wordsIn(t, `"(weir_[a-z_]+)"`, ".go") // The docs also show buckets and nginx's variables with such names.
	tested := wordsIn(t, `\b(weir_[a-z_]+?)(?:_count|_sum|_bucket)?\b`, "_test.go")
	if len(documented) < 50 {
		t.Fatalf("found only %d metrics in the docs", len(documented))
	}
	for metric := range documented {
		if registered[metric] && !tested[metric] {
			t.Errorf("no test names the metric %s", metric)
		}
	}
}

func TestEveryFlagIsNamedByATest(t *testing.T) {
	t.Parallel()
	tested := wordsIn(t, `(--[a-z0-9-]+|\bWEIR_[A-Z0-9_]+)`, "_test.go")
	parser := kong.Must(new(commands), kong.DefaultEnvars("WEIR"), kong.Vars{"default_nats": ""})
	untested := map[string]string{}
	testenv.Must(t, kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if command, ok := node.(*kong.Node); ok {
			for _, flag := range command.Flags {
				if !flag.Hidden && !tested["--"+flag.Name] && !slices.ContainsFunc(flag.Envs, func(name string) bool { return tested[name] }) {
					untested[flag.Name] = command.Path()
				}
			}
		}
		return next(nil)
	}))
	for flag, command := range untested {
		t.Errorf("no test names the flag --%s of weir %s", flag, command)
	}
}
