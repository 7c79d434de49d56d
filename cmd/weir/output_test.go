package main

import (
	"strings"
	"testing"
)

func TestAnEmptyLastCellKeepsATableAligned(t *testing.T) {
	var out strings.Builder
	terminal{out: &out}.table([][]string{{"RESULT", "RESPONSE"}, {"HTTP 410 Gone", ""}, {"HTTP 500", "down"}})
	const want = "RESULT         RESPONSE\nHTTP 410 Gone\nHTTP 500       down\n"
	if out.String() != want {
		t.Errorf("got:\n%swant:\n%s", out.String(), want)
	}
}
