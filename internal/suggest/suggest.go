// Package suggest guesses which known name a misspelt one was meant to be.
package suggest

import (
	"fmt"
	"strings"
)

// maxListed names are listed when none is close.
const maxListed = 12

// Hint is the tail of a message about an unknown name: the closest known one, or else a short list
// of them, or else nothing.
func Hint(unknown string, known []string) string {
	const maxName = 64
	if len(unknown) <= maxName {
		unknown = strings.ToLower(strings.TrimSpace(unknown))
		best, least := "", min(2, len(unknown)/2)+1
		for _, name := range known {
			if edits := distance(unknown, name); edits < least {
				best, least = name, edits
			}
		}
		if best != "" {
			return fmt.Sprintf("; did you mean %q?", best)
		}
	}
	if len(known) == 0 || len(known) > maxListed {
		return ""
	}
	return "; use one of " + strings.Join(known, ", ")
}

// distance counts the insertions, deletions and replacements between two names.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
