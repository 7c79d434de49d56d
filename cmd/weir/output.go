package main

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// output is the flag that chooses between text for people and JSON.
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

// table writes rows in aligned columns. The first row is usually the heading.
func (t terminal) table(rows [][]string) {
	columns := tabwriter.NewWriter(t.out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = harmless(cell)
		}
		fmt.Fprintln(columns, strings.TrimRight(strings.Join(cells, "\t"), "\t"))
	}
	columns.Flush()
}

// harmless quotes a caller's text if it could move the cursor or forge a line.
func harmless(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return strconv.Quote(text)
	}
	return text
}
