package route

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

var (
	errMissing  = errors.New("is missing")
	errRepeated = errors.New("is given more than once, or under another spelling")
	// errUnseen is for a value that the request may have, in a part that this door does not get.
	errUnseen = errors.New("cannot be seen")
)

// statusClientLeft is what nginx and Traefik log for a request whose client did not wait for the answer.
const statusClientLeft = 499

// fill gives a match the fields and the units that its route names. The paths are the readings that fit the route.
func (m *Match) fill(request Request, paths []string) error {
	if len(m.Route.Count) > 0 && (request.Proxied || request.Status != 0) {
		m.Check.Units = map[string]int64{}
		for unit, statuses := range m.Route.Count {
			m.Check.Units[unit] = 0 // This still asks whether any is left.
			if request.Proxied || request.Status == statusClientLeft || statuses.Has(request.Status) {
				m.Check.Units[unit] = 1
			}
		}
	}
	if len(m.Route.Fields) == 0 {
		return nil
	}
	attrs := map[string]string{} // The caller's own map is shared with other requests.
	maps.Copy(attrs, m.Check.Attrs)
	m.Check.Attrs = attrs
	for _, field := range slices.Sorted(maps.Keys(m.Route.Fields)) {
		slot := slotOf(&m.Check, field)
		if slot != nil && *slot != "" {
			continue // A verified token has said it.
		}
		source := m.Route.Fields[field]
		value, err := request.valueAt(source, m.Route, paths)
		if err == nil {
			value, err = plainValue(value, field == "account")
		}
		switch {
		case errors.Is(err, errUnseen):
		case err != nil:
			return fmt.Errorf("%s %w", source, err)
		case slot != nil:
			*slot = value
		default:
			attrs[strings.TrimPrefix(field, "attrs.")] = value
		}
	}
	return nil
}

// slotOf returns nil for one of the attrs.
func slotOf(c *subjects.Check, field string) *string {
	switch field {
	case "account":
		return &c.Account
	case "user":
		return &c.User
	case "tenant":
		return &c.Tenant
	case "tier":
		return &c.Tier
	case "intent":
		return &c.Intent
	}
	return nil
}

// plainValue trims a value, and refuses characters that an app or its database may drop or stop at. With those,
// one name could be written in endless ways, each with a counter of its own.
func plainValue(value string, isAccount bool) (string, error) {
	unsafe := func(r rune) bool {
		return r == utf8.RuneError || r == '\uFEFF' || unicode.IsControl(r) ||
			(isAccount && unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point))
	}
	switch value = strings.TrimSpace(value); {
	case value == "":
		return "", errMissing
	case strings.ContainsFunc(value, unsafe):
		return "", errors.New("has a character that is invisible, or is not UTF-8")
	}
	return value, nil
}

func (r Request) valueAt(source policy.FieldSource, route *policy.Route, paths []string) (string, error) {
	switch part, name := source.Split(); part {
	case policy.InHeader:
		return r.headerValue(name)
	case policy.InPath:
		return pathValue(route, name, paths)
	case policy.InQuery:
		return r.queryValue(newMember(name))
	default:
		return r.bodyValue(newMember(name))
	}
}

func (r Request) headerValue(name string) (string, error) {
	if name == "Host" && r.Host != "" {
		return hostOf(r), nil
	}
	value, err := soleHeader(r.Header, name)
	if err == nil && value == "" && r.SomeHeaders {
		return "", errUnseen
	}
	return value, err
}

// soleHeader takes "_" in a name for "-", as WSGI and PHP do, so that an app cannot find a value that Weir does not.
func soleHeader(header http.Header, name string) (string, error) {
	for written, values := range header {
		alike := len(written) == len(name) && strings.EqualFold(strings.ReplaceAll(written, "_", "-"), strings.ReplaceAll(name, "_", "-"))
		if alike && (written != name || len(values) > 1) {
			return "", errRepeated
		}
	}
	if httpguts.HeaderValuesContainsToken(header["Connection"], name) {
		return "", errors.New("is named by the header Connection, so the app would not get it")
	}
	return header.Get(name), nil
}

func pathValue(route *policy.Route, name string, paths []string) (value string, err error) {
	at, toEnd := route.Wildcard(name)
	for i, path := range paths {
		segments := strings.Split(path, "/")
		end := min(at+1, len(segments))
		if toEnd {
			end = len(segments)
		}
		reading := decode(strings.Join(segments[min(at, end):end], "/"))
		if i > 0 && reading != value {
			return "", errors.New("can be read in two ways; write the path without repeated encoding, dot segments or doubled slashes")
		}
		value = reading
	}
	return value, nil
}

// query is the request's query as it was written.
func (r Request) query() string {
	_, query, _ := strings.Cut(r.Target, "?")
	return query
}

// queryValue also looks in a form that is posted, since many frameworks let that override the query.
func (r Request) queryValue(m member) (string, error) {
	if strings.Contains(r.query(), "#") {
		return "", errors.New("cannot be read, since the query has a #")
	}
	value, err := m.inForm(r.query())
	isForm := func(written string) bool { return strings.Contains(strings.ToLower(written), formType) }
	if err != nil || r.Body == nil || !slices.ContainsFunc(r.Header["Content-Type"], isForm) {
		return value, err
	}
	posted, err := m.inBody(r)
	return value, agree(value, posted, err)
}

// bodyValue also looks in the query, since many frameworks let that override the body.
func (r Request) bodyValue(m member) (string, error) {
	switch {
	case !r.Proxied:
		return "", errUnseen
	case r.Body == nil:
		return "", errMissing
	}
	value, err := m.inBody(r)
	if err != nil {
		return "", err
	}
	inQuery, err := m.inForm(r.query())
	return value, agree(value, inQuery, err)
}

// agree returns an error unless a second reading of a request finds the same value, or none.
func agree(value, second string, secondErr error) error {
	switch {
	case errors.Is(secondErr, errMissing):
		return nil
	case secondErr == nil && strings.TrimSpace(second) != strings.TrimSpace(value):
		return errRepeated
	}
	return secondErr
}
