package events

import (
	"encoding/json"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

// version1 has every field. Others subscribe to events, so these names never change.
const version1 = `{"id":"a","type":"hit","time":"2027-01-04T09:30:00.412Z","count":2,"folded":true,"resource":"r","service":"s","tenant":"t",` +
	`"user":"u","principal":"user:u","key_name":"k","ip":"192.0.2.7","rule":"login","reason":"limited","limit":5,"shadow":true,"bypass":"b",` +
	`"intent":"i","status":"allowed","used":3,"window_ms":60000,"refunded":7,` +
	`"threshold":80,"included":4,"unit":"tokens","reset":1800144000,"adaptive":"courier","factor":0.5,"replica":"host-1","since":"2027-01-04T09:00:00Z","error":"e",` +
	`"act":"tier.set","detail":"d","by":"eva","address_fingerprint":"f","account_fingerprint":"g",` +
	`"webhook":"w","queue":"q","host":"h","attempts":4,"http_status":500,"pending":6}`

func roundTrip(t *testing.T, kind Type, text string) Event {
	t.Helper()
	event, err := Decode(kind.Subject(), []byte(text))
	testenv.Must(t, err)
	if again, _ := json.Marshal(event); string(again) != text {
		t.Errorf("got  %s\nwant %s", again, text)
	}
	return event
}

func TestTheStoredFormat(t *testing.T) {
	for field, value := range reflect.ValueOf(roundTrip(t, Hit, version1)).Fields() {
		if value.IsZero() && field.Tag.Get("json") != "-" {
			t.Errorf("%s is missing from version1", field.Name)
		}
	}
}

func TestTheEventsPagesExamples(t *testing.T) {
	page, err := os.ReadFile("../../docs/audit.md")
	testenv.Must(t, err)
	examples := regexp.MustCompile(`(?m)^\{"id":"\w+","type":"(\w+)".*$`).FindAllStringSubmatch(string(page), -1)
	if len(examples) != 9 {
		t.Errorf("%d examples, for 9 types", len(examples))
	}
	for _, example := range examples {
		roundTrip(t, Type(example[1]), example[0])
	}
}

func TestWhatIsNoEvent(t *testing.T) {
	for want, change := range map[string][2]string{
		"not the JSON": {`"192.0.2.7"`, `["192.0.2.7"]`},
		"id: ":         {`"id":"a"`, `"id":""`},
		"type: ":       {`"hit"`, `"bypass"`},
		"time: ":       {`"time":"2027`, `"time":"9027`},
		"count: ":      {`"count":2`, `"count":-2`},
		"is larger":    {`"eva"`, `"` + strings.Repeat("x", maxBytes) + `"`},
	} {
		_, err := Decode(Hit.Subject(), []byte(strings.Replace(version1, change[0], change[1], 1)))
		if err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "192.0.2.7") {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
