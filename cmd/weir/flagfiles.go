package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"unicode/utf8"

	"github.com/alecthomas/kong"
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
