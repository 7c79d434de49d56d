package simulate

import (
	"errors"
	"fmt"
	"hash/maphash"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/limiter/internal/route"

	"github.com/tidwall/gjson"
)

// Formats lists what can be read. The first is what [Record] writes, and the others are access logs.
var Formats = []string{"weir", "combined", "traefik-json", "caddy-json"}

var (
	errCarriageReturn = errors.New("it has a carriage return inside; lines must end with a line feed")
	errNotRFC3339     = errors.New("its time is not like 2027-01-04T09:30:00Z or 2027-01-04T10:30:00+01:00")
)

// converter turns a line into a call, which keeps no reference to the line. Its error says why the
// line is unreadable.
type converter func(line []byte) (Call, error)

// lineParser fills an empty entry from a line of an access log.
type lineParser func(line []byte, entry *logEntry) error

// logParser returns nil if the format is not that of an access log.
func logParser(format string) lineParser {
	switch format {
	case "combined":
		return new(combinedParser).parse
	case "traefik-json":
		return parseTraefik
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
		return recordingReader{newRecent[recorded]()}.read, nil
	}
	return logConverter(parse, draft, current), nil
}

// adviceFor says which format to try for a line that could not be read in another.
func adviceFor(line []byte, tried string) string {
	others := slices.DeleteFunc(slices.Clone(Formats), func(format string) bool { return check.Keyword(format) == check.Keyword(tried) })
	for _, format := range others {
		var err error
		if parse := logParser(format); parse != nil {
			err = parse(line, &logEntry{Request: route.Request{Header: http.Header{}}})
		} else {
			_, err = recordingReader{newRecent[recorded]()}.read(line)
		}
		if err == nil {
			return "try --format " + format
		}
	}
	return "the other formats are " + strings.Join(others, ", ")
}

// checkTime keeps out the times that are missing or absurd. A store's arithmetic needs one after 1970.
func checkTime(at time.Time) error {
	const earliest, latest = 1980, 2200
	if year := at.Year(); year < earliest || year > latest {
		return fmt.Errorf("it has no time between %d and %d", earliest, latest)
	}
	return nil
}

// recent remembers what recent lines asked, so that calls which ask the same share one [Asked]. Most callers
// repeat themselves, and the calls that wait to be sorted then take little memory, and no time to make.
type recent[K comparable] struct {
	seed   maphash.Seed
	places [1 << 16]recentPlace[K]
}

type recentPlace[K comparable] struct {
	key   K
	asked *Asked
}

func newRecent[K comparable]() *recent[K] { return &recent[K]{seed: maphash.MakeSeed()} }

// placeOf returns the one place that a key can have. Another key may be in it, and is then to be replaced.
func (r *recent[K]) placeOf(key K) *recentPlace[K] {
	return &r.places[maphash.Comparable(r.seed, key)%uint64(len(r.places))]
}

// recordingReader reads the lines that [Record] wrote, each an [admin.RecordedCall].
type recordingReader struct{ recent *recent[recorded] }

// recorded is a line without its time. The check and the settlement are JSON.
type recorded struct{ check, settle, tenantTier, turn string }

func (r recordingReader) read(text []byte) (call Call, err error) {
	var at string
	var rest recorded
	var line jsonLine
	err = line.read(text, func(name string, value gjson.Result) {
		switch name {
		case "time":
			at = line.string(name, value)
		case "check":
			rest.check = value.Raw
		case "settle":
			rest.settle = value.Raw
		case "tenant_tier":
			rest.tenantTier = line.string(name, value)
		case "turn":
			rest.turn = line.string(name, value)
		}
	})
	if err != nil {
		return call, err
	}
	if call.Time, err = time.Parse(time.RFC3339, at); err != nil && at != "" {
		return call, errNotRFC3339
	}
	place := r.recent.placeOf(rest)
	if call.Asked = place.asked; call.Asked == nil || place.key != rest {
		if call.Asked, err = rest.parse(); err != nil {
			return call, err
		}
		const maxRememberedBytes = 512
		if len(text) <= maxRememberedBytes && call.mayRecur() {
			place.key, place.asked = rest, call.Asked
		}
	}
	return call, checkTime(call.Time)
}

func (r recorded) parse() (*Asked, error) {
	asked := &Asked{TenantTier: strings.Clone(r.tenantTier), Turn: strings.Clone(r.turn)}
	switch {
	case (r.check == "") == (r.settle == ""):
		return nil, errors.New(`it must have either "check" or "settle"`)
	case r.check != "":
		request, err := check.Parse([]byte(r.check))
		asked.Draft = []*check.Request{request}
		asked.Current = asked.Draft
		return asked, err
	default:
		settlement, err := check.ParseSettlement([]byte(r.settle))
		asked.Settlement = &settlement
		return asked, err
	}
}

// mayRecur is false of whatever has an id.
func (a *Asked) mayRecur() bool { return a.Settlement == nil && a.Turn == "" && a.Draft[0].ID == "" }
