package check

import "testing"

// BenchmarkReaders reads a usual check with the scanner, and as it would be read without that.
func BenchmarkReaders(b *testing.B) {
	data := []byte(`{"resource":"mcp.tool.get_person","service":"registry-mcp","operation":"read","user":"u1234","tenant":"t12",` +
		`"ip":"10.0.4.210","scopes":["registry.read","activity.read"],"headers":true}`)
	r, request := &reader{source: string(data)}, new(Request)
	pass := func(r *reader) { r.readCheck(request) }
	for name, read := range map[string]func() bool{
		"scanner": func() bool { return r.scan(pass) },
		"decoder": func() bool { return r.decode(data, pass, nil) == nil },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if !read() {
					b.Fatal(r.err)
				}
			}
		})
	}
}
