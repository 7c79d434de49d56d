package envoy

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// fieldsOf names the field of a check that each key of a descriptor fills, as a policy writes it.
// The server and the importer both go by it, so that an imported rule matches the checks that are made.
//
// A key can be repeated, as generic_key often is. Its second value is then attrs.KEY.2, and so on.
func fieldsOf(keys []string) []string {
	fields := make([]string, len(keys))
	for i, key := range keys {
		switch key = check.Name(key); key {
		case "resource", "operation", "user", "token", "api_key", "tenant", "account":
			fields[i] = key
		case "remote_address":
			fields[i] = "ip"
		default:
			fields[i] = "attrs." + key
		}
		for repeat := 2; slices.Contains(fields[:i], fields[i]); repeat++ {
			fields[i] = "attrs." + key + "." + strconv.Itoa(repeat)
		}
	}
	return fields
}

// checkOf is the check for one descriptor, without its cost.
func checkOf(domain string, entries []*common.RateLimitDescriptor_Entry) subjects.Check {
	keys := make([]string, len(entries))
	for i, entry := range entries {
		keys[i] = entry.GetKey()
	}
	c := subjects.Check{Service: domain, Resource: fitValue(strings.Join(keys, "."), check.MaxValueBytes)}
	for i, field := range fieldsOf(keys) {
		value := fitValue(entries[i].GetValue(), maxBytesOf(field))
		switch field {
		case "resource":
			c.Resource = value
		case "operation":
			c.Operation = value
		case "user":
			c.User = value
		case "token":
			c.Token = value
		case "api_key":
			c.APIKey = value
		case "tenant":
			c.Tenant = value
		case "account":
			c.Account = value
		case "ip":
			c.IP = value
		default:
			if c.Attrs == nil {
				c.Attrs = map[string]string{}
			}
			c.Attrs[strings.TrimPrefix(field, "attrs.")] = value
		}
	}
	return c
}

func maxBytesOf(field string) int {
	if field == "tenant" {
		return check.MaxIDBytes
	}
	return check.MaxValueBytes
}

// fitValue makes any value one that a check can carry. Values often come from a client's headers, and
// a client must not escape a rule by making one empty or too long. A long one keeps its start, so
// that wildcards still match it.
func fitValue(value string, maxBytes int) string {
	if strings.TrimSpace(value) == "" {
		return "(empty)"
	}
	if len(value) <= maxBytes {
		return value
	}
	sum := sha256.Sum256([]byte(value))
	digest := hex.EncodeToString(sum[:16])
	return strings.ToValidUTF8(value[:maxBytes-len(digest)], "") + digest
}
