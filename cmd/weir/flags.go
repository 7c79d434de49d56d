package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/suggest"
)

// maxFlagFileBytes is far more than any secret needs. It keeps a wrong path from filling memory.
const maxFlagFileBytes = 64 << 10

// fileVariable returns the variable that names a file with the flag's value, or "" if the flag has
// none. Every flag that takes text has one, and so no secret flag can be left out. The exception is a
// flag that names a file already: WEIR_POLICY_FILE would be taken to name the policy.
func fileVariable(flag *kong.Flag) string {
	takesText := flag.Target.Kind() == reflect.String || flag.Target.Type() == reflect.TypeFor[[]string]()
	if !takesText || flag.PlaceHolder == "FILE" || len(flag.Envs) == 0 {
		return ""
	}
	return flag.Envs[0] + "_FILE"
}

// valueFromFile is asked for each flag that the command line does not give. Its errors never hold
// any of the file's text.
func valueFromFile(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	variable := fileVariable(flag)
	path := os.Getenv(variable)
	if path == "" {
		return nil, nil
	}
	if os.Getenv(flag.Envs[0]) != "" {
		return nil, fmt.Errorf("%s and %s are both set; keep one", flag.Envs[0], variable)
	}
	lines, err := readLines(path)
	if err == nil && len(lines) > 1 && !flag.IsSlice() {
		err = errors.New("the file has more than one line")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", variable, err)
	}
	return strings.Join(lines, ","), nil
}

// readLines returns the lines that are not blank, without the white space around them.
func readLines(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFlagFileBytes+1))
	text := strings.TrimPrefix(string(data), "\ufeff")
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxFlagFileBytes:
		return nil, fmt.Errorf("the file is larger than %d KiB", maxFlagFileBytes>>10)
	case !utf8.ValidString(text) || strings.ContainsRune(text, 0):
		return nil, errors.New("the file is not UTF-8 text")
	}
	var lines []string
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, line)
		}
	}
	if len(lines) == 0 {
		// Going on without the secret could leave open what it was meant to guard.
		return nil, errors.New("the file is empty")
	}
	return lines, nil
}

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

// refuseRepeatedFlags returns an error for a flag that takes one value and was given two. Kong would keep the last.
func refuseRepeatedFlags(command *kong.Context) error {
	given := map[*kong.Flag]bool{}
	for _, step := range command.Path {
		flag := step.Flag
		if flag == nil || step.Resolved || flag.IsCumulative() || flag.IsBool() {
			continue
		}
		if given[flag] {
			return fmt.Errorf("--%s takes one value, and is given twice", flag.Name)
		}
		given[flag] = true
	}
	return nil
}
