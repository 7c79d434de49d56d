package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

type versionCommand struct {
	output `embed:""`
}

func (c *versionCommand) Run(term terminal) error {
	version := "(devel)"
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		version = build.Main.Version
	}
	return c.print(term, map[string]string{"version": version, "go": runtime.Version()}, func() {
		fmt.Fprintf(term.out, "weir %s, built with %s\n", version, runtime.Version())
	})
}
