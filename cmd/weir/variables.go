package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/suggest"
)

// warnOfMisspeltVariables reports each WEIR_ variable that none of the flags reads, but that is close to one
// that a flag does. Others are let be, since Kubernetes and users set WEIR_ variables of their own.
func warnOfMisspeltVariables(out io.Writer, flags []*kong.Flag, environment []string) {
	const prefix = "WEIR_"
	var known []string
	for _, flag := range flags {
		for _, variable := range append(slices.Clone(flag.Envs), fileVariable(flag)) {
			known = append(known, strings.ToLower(strings.TrimPrefix(variable, prefix)))
		}
	}
	for _, setting := range environment {
		variable, _, _ := strings.Cut(setting, "=")
		name, ours := strings.CutPrefix(variable, prefix)
		if !ours {
			continue
		}
		if meant := suggest.Closest(name, known); meant != "" && strings.ToUpper(meant) != name {
			fmt.Fprintf(out, "weir: warning: %s is ignored; did you mean %s%s?\n", variable, prefix, strings.ToUpper(meant))
		}
	}
}
