package route

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxPathBytes is the longest path that is judged, which is also the most that nginx accepts.
	MaxPathBytes = 8 << 10
	// maxReadings bounds the work for one path. A path in ordinary use has fewer than ten.
	maxReadings = 32
)

// ErrPathTooLong is the error for a path of more than [MaxPathBytes].
var ErrPathTooLong = fmt.Errorf("the path is longer than %d bytes", MaxPathBytes)

// rewrites are the things that servers and frameworks do to a path before they route it. Each keeps
// the slash at its start.
var rewrites = [...]func(string) string{
	decode,
	func(path string) string { return strings.ReplaceAll(path, `\`, "/") },
	mergeSlashes,
	resolveDots,
	dropParameters,
	cutAtSemicolon,
	dropEnding,
}

// readings lists every path that the rewrites can make of a request's target, in any order and any
// number of times. The first is the path as it was written.
func readings(target string) ([]string, error) {
	path, err := pathOf(target)
	if err != nil {
		return nil, err
	}
	paths := []string{path}
	if isPlain(path) {
		return paths, nil
	}
	for next := 0; next < len(paths); next++ {
		for _, rewrite := range rewrites {
			if rewritten := rewrite(paths[next]); !slices.Contains(paths, rewritten) {
				paths = append(paths, rewritten)
			}
		}
		if len(paths) > maxReadings {
			return nil, errors.New("the path can be read in too many ways; write it without repeated encoding, dot segments or doubled slashes")
		}
	}
	return paths, nil
}

// isPlain says that no rewrite would change a path. Most paths are plain, and this is quicker than trying.
func isPlain(path string) bool {
	for i := 1; i < len(path); i++ {
		switch c := path[i]; {
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', c == '-', c == '_':
		case (c == '/' || c == '.') && path[i-1] != '/':
		default:
			return false
		}
	}
	return true
}

// pathOf takes the path out of a request's target, which may be a whole URL.
func pathOf(target string) (string, error) {
	path, _, _ := strings.Cut(target, "?")
	if scheme, rest, absolute := strings.Cut(path, "://"); absolute && !strings.Contains(scheme, "/") {
		_, path, _ = strings.Cut(rest, "/")
		path = "/" + path
	}
	switch {
	case len(path) > MaxPathBytes:
		return "", ErrPathTooLong
	case !strings.HasPrefix(path, "/"):
		return "", errors.New("the path must start with a slash")
	}
	return path, nil
}

// decode undoes percent-encoding once. Unlike net/url, and like most frameworks, it leaves a
// malformed escape as it is and decodes the rest.
func decode(path string) string {
	if !strings.Contains(path, "%") {
		return path
	}
	decoded := make([]byte, 0, len(path))
	for i := 0; i < len(path); i++ {
		if path[i] == '%' && i+2 < len(path) {
			if longer, err := hex.AppendDecode(decoded, []byte(path[i+1:i+3])); err == nil {
				decoded, i = longer, i+2
				continue
			}
		}
		decoded = append(decoded, path[i])
	}
	return string(decoded)
}

func mergeSlashes(path string) string {
	for strings.Contains(path, "//") {
		path = strings.ReplaceAll(path, "//", "/")
	}
	return path
}

// resolveDots follows "." and "..". Unlike path.Clean it keeps empty segments, as browsers and Node do.
func resolveDots(path string) string {
	if !strings.Contains(path, "/.") {
		return path
	}
	var kept []string
	for segment := range strings.SplitSeq(path[1:], "/") {
		switch strings.ReplaceAll(strings.ToLower(segment), "%2e", ".") {
		case ".":
		case "..":
			kept = kept[:max(0, len(kept)-1)]
		default:
			kept = append(kept, segment)
		}
	}
	return "/" + strings.Join(kept, "/")
}

// dropParameters removes ";name=value" from each segment, as Java's servers do.
func dropParameters(path string) string {
	if !strings.Contains(path, ";") {
		return path
	}
	segments := strings.Split(path, "/")
	for i := range segments {
		segments[i], _, _ = strings.Cut(segments[i], ";")
	}
	return strings.Join(segments, "/")
}

// cutAtSemicolon is for an app that takes the first ";" for the end of the path.
func cutAtSemicolon(path string) string {
	path, _, _ = strings.Cut(path, ";")
	return path
}

// dropEnding removes what a server takes for a fragment, a query or the end of a C string, and any
// spaces at the end. For a server that reads Latin-1, those include bytes that are not UTF-8, such as 0xA0.
func dropEnding(path string) string {
	if end := strings.IndexAny(path, "#?\x00"); end >= 0 {
		path = path[:end]
	}
	return strings.TrimRightFunc(path, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) || r == utf8.RuneError })
}
