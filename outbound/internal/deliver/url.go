package deliver

import (
	"cmp"
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/net/idna"
)

// These match the characters that cannot be sent as they are: anywhere in a URL, and also in its path.
var (
	unsafeInURL  = regexp.MustCompile(`[^!-~]+|["<>]`)
	unsafeInPath = regexp.MustCompile("[\\\\^`{|}]")
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// NormalizeURL turns a URL as a person types it into the one that a browser would request: the host
// is in lower-case ASCII, spaces and letters such as "ó" are percent-encoded, and "." and ".." are
// resolved. What is percent-encoded already stays as it is. The error never quotes the URL.
func NormalizeURL(typed string) (string, error) {
	if strings.ContainsFunc(typed, unicode.IsControl) {
		return "", errors.New("has a line break or a control character in it")
	}
	target, err := url.Parse(unsafeInURL.ReplaceAllStringFunc(typed, url.PathEscape))
	switch {
	case err != nil:
		return "", errors.New("is malformed; check its host, port and percent-encoding")
	case defaultPorts[target.Scheme] == "":
		return "", errors.New("must begin with http:// or https://")
	case target.Hostname() == "":
		return "", errors.New("has no host")
	}
	if target.Host, err = normalizeHost(target); err != nil {
		return "", err
	}
	// With one such character left in the path, net/url would encode all of it afresh, and turn %2F into a slash.
	target.RawPath = unsafeInPath.ReplaceAllStringFunc(target.RawPath, url.PathEscape)
	target.RawQuery = strings.ReplaceAll(target.RawQuery, "'", url.QueryEscape("'"))
	target.Fragment = ""
	return target.ResolveReference(target).String(), nil
}

func normalizeHost(target *url.URL) (string, error) {
	port := cmp.Or(target.Port(), defaultPorts[target.Scheme])
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", errors.New("the port must be from 1 to 65535")
	}
	host := strings.TrimSuffix(target.Host, ":"+target.Port())
	if strings.ContainsFunc(host, func(r rune) bool { return r > unicode.MaxASCII }) {
		var err error
		if host, err = idna.Lookup.ToASCII(host); err != nil || host == "" {
			return "", errors.New("its host is not a valid name")
		}
	}
	if port != defaultPorts[target.Scheme] {
		host += ":" + port
	}
	return strings.ToLower(host), nil
}
