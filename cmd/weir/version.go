package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
)

// releaseVersion is set by `make dist`, through the linker.
var releaseVersion string

type versionCommand struct {
	output `embed:""`
}

func (c *versionCommand) Run(term terminal) error {
	version := "(devel)"
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		version = build.Main.Version
	}
	version = cmp.Or(releaseVersion, version)
	return c.print(term, map[string]string{"version": version, "go": runtime.Version()}, func() {
		fmt.Fprintf(term.out, "weir %s, built with %s\n", version, runtime.Version())
	})
}
