package simulate

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/suggest"
)

// Formats lists what can be read. The first is what [Record] writes, and the others are access logs.
var Formats = []string{"weir", "combined", "traefik-json", "caddy-json"}

var (
	errCarriageReturn = errors.New("it has a carriage return inside; lines must end with a line feed")
	errNotRFC3339     = errors.New("its time is not like 2027-01-04T09:30:00Z or 2027-01-04T10:30:00+01:00")
)

// asServersWrite accepts broken UTF-8 and repeated names.
var asServersWrite = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// converter turns a line into a call, which keeps no reference to the line. Its error says why the
// line is unreadable.
type converter func(line []byte) (*Call, error)

// logParser returns the parser of an access log's lines, or nil if the format is not one.
func logParser(format string) func(line []byte) (logEntry, error) {
	switch format {
	case "combined":
		return new(combinedParser).parse
	case "traefik-json":
		return new(traefikParser).parse
	case "caddy-json":
		return parseCaddy
	}
	return nil
}

func newConverter(written string, draft, current *policy.Policy) (converter, error) {
	at := slices.IndexFunc(Formats, func(format string) bool { return check.Keyword(format) == check.Keyword(written) })
	if at < 0 {
		return nil, fmt.Errorf("unknown format %q%s; give --format weir, combined, traefik-json or caddy-json", written, suggest.Hint(written, Formats))
	}
	parse := logParser(Formats[at])
	if parse == nil {
		return parseRecorded, nil
	}
	return logConverter(parse, draft, current), nil
}

// adviceFor says which format to try for a line that could not be read in another.
func adviceFor(line []byte, tried string) string {
	others := slices.DeleteFunc(slices.Clone(Formats), func(format string) bool { return check.Keyword(format) == check.Keyword(tried) })
	for _, format := range others {
		var err error
		if parse := logParser(format); parse != nil {
			_, err = parse(line)
		} else {
			_, err = parseRecorded(line)
		}
		if err == nil {
			return "try --format " + format
		}
	}
	return "the other formats are " + strings.Join(others, ", ")
}

// decodeJSON says in its error what is wrong, but never quotes the line, which may hold secrets.
func decodeJSON[T any](line []byte) (T, error) {
	var value T
	err := json.Unmarshal(line, &value, asServersWrite)
	if err == nil {
		return value, nil
	}
	switch wrong, inField := errors.AsType[*json.SemanticError](err); {
	case inField && wrong.JSONPointer != "" && wrong.GoType == reflect.TypeFor[time.Time]():
		return value, errNotRFC3339
	case inField && wrong.JSONPointer != "":
		return value, fmt.Errorf("%s: has the wrong type", wrong.JSONPointer[1:])
	}
	return value, notJSON(line)
}

// notJSON says why a line is not a JSON object.
func notJSON(line []byte) error {
	if bytes.IndexByte(line, '\r') >= 0 {
		return errCarriageReturn
	}
	return errors.New("it is not one whole JSON object")
}

// checkTime keeps out the times that are missing or absurd. A store's arithmetic needs one after 1970.
func checkTime(at time.Time) error {
	const earliest, latest = 1980, 2200
	if year := at.Year(); year < earliest || year > latest {
		return fmt.Errorf("it has no time between %d and %d", earliest, latest)
	}
	return nil
}

// parseRecorded reads a line that [Record] wrote.
func parseRecorded(line []byte) (*Call, error) {
	recorded, err := decodeJSON[admin.RecordedCall](line)
	if err != nil {
		return nil, err
	}
	call := &Call{Time: recorded.Time, TenantTier: recorded.TenantTier}
	switch {
	case (recorded.Check == nil) == (recorded.Settle == nil):
		return nil, errors.New(`it must have either "check" or "settle"`)
	case recorded.Check != nil:
		request, err := check.Parse(recorded.Check)
		if err != nil {
			return nil, err
		}
		call.Draft = []*check.Request{request}
		call.Current = call.Draft
	default:
		settlement, err := check.ParseSettlement(recorded.Settle)
		if err != nil {
			return nil, err
		}
		call.Settlement = &settlement
	}
	if err := checkTime(call.Time); err != nil {
		return nil, err
	}
	return call, nil
}
