package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// output holds the flag that chooses between text for people and JSON.
type output struct {
	JSON bool `name:"json" help:"Print JSON."`
}

// print writes the value as one line of JSON, or else calls text.
func (o output) print(term terminal, value any, text func()) error {
	if !o.JSON {
		text()
		return nil
	}
	encoder := json.NewEncoder(term.out)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// progress returns where to write a line that keeps changing. In a file or a pipe that is only noise.
func (t terminal) progress() io.Writer {
	if file, ok := t.err.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode()&os.ModeCharDevice != 0 {
			return file
		}
	}
	return io.Discard
}

// table writes rows in aligned columns. The first row is usually the heading.
func (t terminal) table(rows [][]string) {
	var aligned strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = harmless(cell)
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	columns.Flush()
	buffered := bufio.NewWriter(t.out) // Otherwise each line would be a system call.
	defer buffered.Flush()
	for line := range strings.Lines(aligned.String()) {
		fmt.Fprintln(buffered, strings.TrimRight(line, " \n"))
	}
}

// harmless makes a caller's text safe to print. It quotes text that has control characters, which
// could move the cursor or forge a line of output.
func harmless(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return strconv.Quote(text)
	}
	return text
}
