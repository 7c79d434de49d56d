package check

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/subjects"
)

// Bounds on a check's values.
const (
	MaxValueBytes = 512
	// MaxIDBytes bounds a tenant, a recipient and a message's id.
	MaxIDBytes = 128
	// MaxAmount bounds a cost, and the amount of a unit.
	MaxAmount = 1e12

	maxSettlementBytes = 2 * subjects.MaxCheckBytes

	maxIntentBytes = 64
	maxScopes      = 64
	// maxEntries bounds attrs, and also units.
	maxEntries = 32
)

var intentCode = regexp.MustCompile(`^[A-Za-z0-9_.-]+$`)

var fieldNames = []string{
	"resource", "service", "operation", "user", "token", "api_key", "tenant", "node", "ip", "account",
	"scopes", "attrs", "tier", "intent", "cost", "units", "id", "stage", "headers", "detail", "pace", "retry",
}

// Parse reads one check. Its error is a [*subjects.Error] that names the field and the cause.
func Parse(data []byte) (*Request, error) {
	if len(data) > subjects.MaxCheckBytes {
		return nil, tooLarge("check", len(data), subjects.MaxCheckBytes)
	}
	request := spareRequests.Get().(*Request)
	if err := read(data, func(r *reader) { r.readCheck(request) }); err != nil {
		return nil, err
	}
	return request, nil
}

var spareRequests = sync.Pool{New: func() any { return new(Request) }}

// Recycle lets [Parse] use the request's memory again, so nothing may refer to the request afterwards.
// Its strings, lists and maps stay valid. A request that is not recycled is collected as usual.
func (r *Request) Recycle() { spareRequests.Put(r) }

func (r *reader) readCheck(c *Request) {
	*c = Request{Check: subjects.Check{Cost: 1}}
	r.members("check", func(name string) { r.readField(c, name) })
	r.finishCheck(c)
}

// ParseIdentity reads the fields of a check that say who is calling. It needs no resource.
func ParseIdentity(data []byte) (*Request, error) {
	if len(data) > subjects.MaxCheckBytes {
		return nil, tooLarge("request", len(data), subjects.MaxCheckBytes)
	}
	c := new(Request)
	err := read(data, func(r *reader) {
		*c = Request{Check: subjects.Check{Cost: 1}}
		r.members("request", func(name string) { r.readField(c, name) })
		if c.Anonymous() && c.Tenant+c.Node+c.IP+c.Account == "" && len(c.Attrs) == 0 {
			r.fail(subjects.BadRequest, "request: needs a field that says whose usage it is, such as tenant or user")
		}
		r.finishIdentity(c)
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (r *reader) readField(c *Request, name string) {
	switch name {
	case "resource":
		c.Resource = r.text(name)
	case "service":
		c.Service = r.text(name)
	case "operation":
		c.Operation = r.text(name)
	case "user":
		c.User = r.id(name, MaxValueBytes)
	case "token":
		c.Token = r.id(name, MaxValueBytes)
	case "api_key":
		c.APIKey = r.id(name, MaxValueBytes)
	case "tenant":
		c.Tenant = r.id(name, MaxIDBytes)
	case "node":
		c.Node = r.id(name, MaxValueBytes)
	case "id":
		c.ID = r.id(name, MaxIDBytes)
	case "stage":
		c.Stage = subjects.Stage(r.text(name))
	case "ip":
		c.IP = r.text(name)
	case "account":
		c.Account = Name(r.id(name, MaxValueBytes))
	case "tier":
		c.Tier = Name(r.text(name))
	case "intent":
		c.Intent = r.bounded(name, r.text(name), maxIntentBytes)
	case "scopes":
		c.Scopes = r.scopes()
	case "attrs":
		c.Attrs = entries(r, name, func(field string) (string, bool) {
			value := r.id(field, MaxValueBytes)
			return value, value != ""
		})
	case "units":
		c.Units = entries(r, name, r.amount)
	case "cost":
		if cost, present := r.amount(name); present {
			c.Cost = cost
		}
	case "headers":
		c.Headers = r.boolean(name)
	case "pace":
		c.Pace = r.boolean(name)
	case "retry":
		c.Retry = r.boolean(name)
	case "detail":
		c.Detail = r.boolean(name)
	default:
		r.failUnknown(name, fieldNames)
	}
}

func (r *reader) failUnknown(name string, known []string) {
	r.fail(subjects.BadRequest, "unknown field %.64q%s", name, suggest.Hint(name, known))
}

// scopes returns the scopes sorted and without repeats, so that their order does not change the digest.
func (r *reader) scopes() []string {
	var scopes []string
	r.each("scopes", '[', "a list of strings", func() {
		if scope := r.text("scopes"); scope != "" {
			scopes = append(scopes, scope)
		}
	})
	if len(scopes) > maxScopes {
		r.fail(subjects.TooLarge, "scopes: %d is more than the %d allowed", len(scopes), maxScopes)
	}
	slices.Sort(scopes)
	return slices.Compact(scopes)
}

// entries reads attrs or units, and leaves out those without a value. A policy refers to them by
// name, so the names are normalised as the policy's are.
func entries[V any](r *reader, field string, value func(field string) (V, bool)) map[string]V {
	var all map[string]V
	r.members(field, func(written string) {
		name := Name(r.bounded(field, written, MaxValueBytes))
		entry, present := value(field + "." + name)
		if _, repeated := all[name]; repeated {
			r.fail(subjects.BadRequest, "%s.%s: given twice", field, name)
		}
		if !present {
			return
		}
		if all == nil {
			all = map[string]V{}
		}
		all[name] = entry
	})
	if len(all) > maxEntries {
		r.fail(subjects.TooLarge, "%s: %d entries is more than the %d allowed", field, len(all), maxEntries)
	}
	return all
}

// finishCheck does what needs the whole check: it validates it, and parses its address.
func (r *reader) finishCheck(c *Request) {
	if strings.TrimSpace(c.Resource) == "" {
		r.fail(subjects.BadRequest, "resource: is required")
	}
	if c.Stage != "" && (c.ID == "" || (c.Stage != subjects.Opening && c.Stage != subjects.Step && c.Stage != subjects.NewTurn)) {
		r.fail(subjects.BadRequest, "stage: must be %s, %s or %s, in a check with an id", subjects.Opening, subjects.Step, subjects.NewTurn)
	}
	r.finishIdentity(c)
}

func (r *reader) finishIdentity(c *Request) {
	if c.Intent != "" && !intentCode.MatchString(c.Intent) {
		r.fail(subjects.BadRequest, "intent: must be a short code of A-Z a-z 0-9 _ . -")
	}
	if c.IP == "" {
		return
	}
	var err error
	if c.Addr, err = ParseAddress(c.IP); err != nil {
		r.fail(subjects.BadRequest, "ip: %v", err)
		return
	}
	c.IP = countedAs(c.Addr, c.IP)
}

var errTooManyChecks = &subjects.Error{Code: subjects.TooLarge, Message: fmt.Sprintf("batch: more than %d checks", subjects.MaxBatch)}

// SplitBatch returns the JSON of each check in a batch. It does not validate them, so that a bad one
// fails alone when it is parsed.
func SplitBatch(data []byte) ([][]byte, error) {
	var checks [][]byte
	err := read(data, func(r *reader) {
		checks = make([][]byte, 0, min(subjects.MaxBatch, bytes.Count(data, []byte("{"))))
		if !r.nextIs('[') {
			r.raw() // If this is not JSON at all, that error is kept, and it is the more helpful one.
			r.fail(subjects.BadRequest, "batch: must be a JSON array of checks")
		}
		r.each("batch", '[', "a JSON array of checks", func() {
			size := len(r.raw())
			if len(checks) == subjects.MaxBatch {
				r.fail(subjects.TooLarge, "%s", errTooManyChecks.Message)
			}
			if end := r.offset(); r.err == nil && size <= end { // A scanner that has given up reads "null".
				checks = append(checks, data[end-size:end])
			}
		})
	}, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	return checks, err
}

// Settlement is a valid settle request.
type Settlement struct {
	// Reserved is the check as it was sent, and Real is that check with the real amounts.
	Reserved, Real *Request
	// Given holds the units that the settlement itself names.
	Given map[string]int64
}

// ParseSettlement reads a settle request. Its error is a [*subjects.Error].
func ParseSettlement(data []byte) (Settlement, error) {
	if len(data) > maxSettlementBytes {
		return Settlement{}, tooLarge("settle", len(data), maxSettlementBytes)
	}
	var (
		reserved string
		cost     *int64
		units    map[string]int64
	)
	err := read(data, func(r *reader) {
		reserved, cost, units = "null", nil, nil
		r.members("settle", func(name string) {
			switch name {
			case "check":
				reserved = r.raw()
			case "cost":
				if amount, present := r.amount(name); present {
					cost = &amount
				}
			case "units":
				units = entries(r, name, r.amount)
			default:
				r.failUnknown(name, []string{"check", "cost", "units"})
			}
		})
		if reserved == "null" {
			r.fail(subjects.BadRequest, "check: is required")
		}
	})
	if err != nil {
		return Settlement{}, err
	}
	request, err := Parse([]byte(reserved))
	if err != nil {
		return Settlement{}, err
	}
	return settlementOf(request, cost, units)
}

func settlementOf(reserved *Request, cost *int64, units map[string]int64) (_ Settlement, err error) {
	actual := *reserved
	if cost != nil {
		actual.Cost = *cost
	}
	actual.Units, err = settledUnits(reserved.Units, units)
	return Settlement{reserved, &actual, units}, err
}

func tooLarge(what string, size, maxBytes int) error {
	return &subjects.Error{
		Code:    subjects.TooLarge,
		Message: fmt.Sprintf("%s: %d bytes is more than the %d allowed", what, size, maxBytes),
	}
}
