// Package secreturl checks and prints URLs that may hold a secret, whether in their user information,
// their path or their query. The errors of net/url and of most client libraries quote the URL, so
// check it here before they see it.
package secreturl

import (
	"errors"
	"net/url"
	"regexp"
	"strings"
)

// ErrUnescaped means that a character of a password was taken for a part of the URL's structure.
var ErrUnescaped = errors.New("the URL's user name or password has a character that must be percent-encoded: " +
	"write / as %2F, ? as %3F, # as %23, @ as %40, % as %25, a comma as %2C and a space as %20")

var errAddress = errors.New("the URL's address is not HOST or HOST:PORT; credentials go before it, as USER:PASSWORD@HOST")

var (
	// structure matches any text, and captures its scheme, user information, hosts and the rest.
	structure = regexp.MustCompile(`(?s)^([a-zA-Z][a-zA-Z0-9+.-]*://)?(?:([^/?#]*)@)?([^/?#]*)(.*)$`)
	// hostList matches hosts with optional ports. MongoDB's URLs have several, separated by commas.
	hostList = regexp.MustCompile(`^(?:(?:\[[^\]]*\]|[^:,\s]*)(?::\d*)?(?:,|$))+$`)
	// queryValues matches the values in a query, where an @ is allowed.
	queryValues = regexp.MustCompile(`([?&]\w+)=[^&#]*`)
)

type parts struct{ scheme, credentials, hosts, rest string }

func split(raw string) parts {
	found := structure.FindStringSubmatch(raw)
	return parts{scheme: found[1], credentials: found[2], hosts: found[3], rest: found[4]}
}

// Check refuses a URL that a library would misread, or would quote in an error. The scheme is
// optional. Its own errors hold no part of the URL.
func Check(raw string) error {
	p := split(raw)
	// An @ after the host usually ends a password that has a /, ? or # in it. The exception is HTTP,
	// where the paths of some webhooks have one.
	strayAt := strings.Contains(queryValues.ReplaceAllString(p.rest, "$1"), "@")
	isHTTP := strings.HasPrefix(strings.ToLower(p.scheme), "http")
	validHosts := hostList.MatchString(p.hosts)
	_, credentialsErr := url.Parse("//" + p.credentials + "@host")
	_, restErr := url.Parse("//host" + p.rest)
	switch {
	case credentialsErr != nil, strayAt && !isHTTP, !validHosts && strings.Contains(p.rest, "@"):
		return ErrUnescaped
	case !validHosts:
		return errAddress
	case restErr != nil:
		return errors.New("the URL has a control character, or a % that must be written as %25")
	}
	return nil
}

// Redact returns only the scheme and the hosts, such as redis://cache:6379. Where those cannot be
// told from a secret, it returns the scheme and "...".
func Redact(raw string) string {
	p := split(raw)
	if Check(raw) != nil || strings.Contains(p.rest, "@") {
		return p.scheme + "..."
	}
	return p.scheme + p.hosts
}

// Cause returns err without the URL that net/url and net/http put in their errors.
func Cause(err error) error {
	if quoting, ok := errors.AsType[*url.Error](err); ok {
		return quoting.Err
	}
	return err
}
