// Package suggest guesses which known name a misspelt one was meant to be.
package suggest

import (
	"fmt"
	"strings"
)

// maxListed is the most names that a hint lists when none is close.
const maxListed = 12

// Hint returns text to append to a message about an unknown name. It suggests the closest known name,
// or else lists them all if they are few. Otherwise it is empty.
func Hint(unknown string, known []string) string {
	if closest := Closest(unknown, known); closest != "" {
		return fmt.Sprintf("; did you mean %q?", closest)
	}
	if len(known) == 0 || len(known) > maxListed {
		return ""
	}
	return "; use one of " + strings.Join(known, ", ")
}

// Closest returns the known name that is closest to the unknown one, or "" if none is
// close. A name is close if it is up to two edits away, and at least half of it is right.
func Closest(unknown string, known []string) string {
	const maxName = 64
	if len(unknown) > maxName {
		return ""
	}
	unknown = strings.ToLower(strings.TrimSpace(unknown))
	best, least := "", min(2, len(unknown)/2)+1
	for _, name := range known {
		if edits := distance(unknown, name); edits < least {
			best, least = name, edits
		}
	}
	return best
}

// distance is the Levenshtein distance: the insertions, deletions and replacements that turn a into b.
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
