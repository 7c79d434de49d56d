// Package exampleweir runs Weir for the public packages' examples, which have no test to start it in.
package exampleweir

import (
	"os"
	"slices"
	"testing"

	"github.com/weir/weir/limiter/limitertest"
)

// Start runs Weir with the platform preset and a clock that stands still, until stop is called.
func Start() (weir *limitertest.Weir, stop func()) {
	example := new(fakeTest)
	return limitertest.Start(example, ""), example.runCleanups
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
