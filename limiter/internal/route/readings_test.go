package route

import "testing"

func TestNoRewriteChangesAPlainPath(t *testing.T) {
	plain := 0
	for first := range 256 {
		for second := range 256 {
			path := "/a/" + string([]byte{byte(first), byte(second)})
			if !isPlain(path) {
				continue
			}
			plain++
			for _, rewrite := range rewrites {
				if got := rewrite(path); got != path {
					t.Fatalf("%q becomes %q", path, got)
				}
			}
		}
	}
	if plain == 0 {
		t.Error("no path is plain")
	}
}
