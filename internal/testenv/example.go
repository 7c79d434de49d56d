package testenv

import (
	"os"
	"slices"
	"testing"
)

// ForExample stands in for the test that an Example function does not have. Calling end cleans up.
func ForExample() (t testing.TB, end func()) {
	example := new(fakeTest)
	return example, example.runCleanups
}

// fakeTest has the methods that limitertest calls when nothing goes wrong. Any other method panics,
// which fails the example.
type fakeTest struct {
	testing.TB
	cleanups []func()
}

func (f *fakeTest) Helper() {}

func (f *fakeTest) Cleanup(cleanup func()) { f.cleanups = append(f.cleanups, cleanup) }

func (f *fakeTest) TempDir() string {
	dir, err := os.MkdirTemp("", "weir-example-")
	if err != nil {
		panic(err)
	}
	f.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func (f *fakeTest) runCleanups() {
	for _, cleanup := range slices.Backward(f.cleanups) {
		cleanup()
	}
}
