package compact_test

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// eachChange changes each field in turn, and calls visit while it is changed. It goes into lists and pointers
// too, so any field that is added to a message is tested.
func eachChange(value reflect.Value, text string, visit func()) {
	before := reflect.ValueOf(value.Interface())
	defer value.Set(before)
	switch value.Kind() {
	case reflect.Struct:
		for i := range value.NumField() {
			eachChange(value.Field(i), text, visit)
		}
		return
	case reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 2, 2))
		eachChange(value.Index(1), text, visit)
	case reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		eachChange(value.Elem(), text, visit)
	case reflect.Map:
		value.Set(reflect.MakeMap(value.Type()))
		entry := reflect.New(value.Type().Elem()).Elem()
		eachChange(entry, text, func() { value.SetMapIndex(reflect.ValueOf(text), entry) })
	case reflect.String:
		value.SetString(text)
	case reflect.Bool:
		value.SetBool(!value.Bool())
	default:
		value.SetInt(-7)
	}
	visit()
}

// throughJSON is what a message would be after it had travelled as JSON.
func throughJSON[T any](t *testing.T, message T) (got T) {
	text, _ := json.Marshal(message)
	if err := json.Unmarshal(text, &got); err != nil {
		t.Fatal(err)
	}
	return got
}

func FuzzNoFieldIsLost(f *testing.F) {
	for _, text := range []string{"ada", "\x01\x00é<", "\xff\xe2\x82", strings.Repeat("x", 128)} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		settlement := subjects.Settle{Check: subjects.Check{Resource: "r", Cost: 2}}
		eachChange(reflect.ValueOf(&settlement).Elem(), text, func() {
			var got, viaJSON subjects.Settle
			var check subjects.Check
			written := compact.AppendSettlement(nil, compact.AppendCheck(nil, &settlement.Check), settlement.Cost, settlement.Units)
			_, ok := compact.ReadSettlement(written, &got)
			_, checkOK := compact.ReadCheck(compact.AppendCheck(nil, &settlement.Check), &check)
			err := json.Unmarshal(compact.AsJSON(written), &viaJSON)
			want := throughJSON(t, settlement)
			if diff := cmp.Diff(want, got) + cmp.Diff(want, viaJSON) + cmp.Diff(want.Check, check); diff != "" || !ok || !checkOK || err != nil {
				t.Errorf("%v, %v, %v: %s", ok, checkOK, err, diff)
			}
		})
		decision, headers := subjects.Decision{Allowed: true, Rule: "ip", Resource: "r", Reset: 1}, compact.HeaderFacts{Wanted: true, Unit: "u", Window: 2, Now: 3}
		eachChange(reflect.ValueOf(&decision).Elem(), text, func() {
			written, ok := compact.AppendDecision(nil, &decision, headers)
			if !ok {
				return
			}
			var got subjects.Decision
			gotHeaders, ok := compact.ReadDecision(written, &got)
			if diff := cmp.Diff(throughJSON(t, decision), got) + cmp.Diff(headers, gotHeaders); diff != "" || !ok {
				t.Errorf("carry the field, or leave its decisions to JSON: %s", diff)
			}
		})
	})
}

func readAsEachKind(text []byte) (anyOK bool) {
	_, isCheck := compact.ReadCheck(text, new(subjects.Check))
	_, isSettlement := compact.ReadSettlement(text, new(subjects.Settle))
	_, isDecision := compact.ReadDecision(text, new(subjects.Decision))
	_, members, _ := compact.ReadGroup(text, 3)
	parts, _ := compact.Parts(text, 3)
	return isCheck || isSettlement || isDecision || len(members)+len(parts) > 0
}

func messages() [][]byte {
	check := subjects.Check{Resource: "r", ID: "id", Scopes: []string{"a"}, Attrs: map[string]string{"a": "b"}, Units: map[string]int64{"t": 300}}
	decision, _ := compact.AppendDecision(nil, &subjects.Decision{Gates: []subjects.Gate{{Rule: "ip"}}}, compact.HeaderFacts{Wanted: true})
	return [][]byte{
		compact.AppendCheck(nil, &check), compact.AppendSettlement(nil, compact.AppendCheck(nil, &check), new(int64(0)), nil), decision,
		compact.AppendGroup(nil, compact.Terms{MaxDelay: 1000}, []subjects.Check{check}), compact.AppendPart(compact.StartList(nil), decision),
	}
}

func FuzzReadingAnyBytes(f *testing.F) {
	for _, message := range messages() {
		f.Add(message)
		f.Add(slices.Concat(message[:2], []byte("\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01")))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if readAsEachKind(text) && (!compact.Is(text) || json.Valid(text)) {
			t.Errorf("%q was read, and could be taken for JSON", text)
		}
	})
}

func TestACutMessageIsMalformed(t *testing.T) {
	for _, message := range messages() {
		for size := range len(message) + 1 {
			if readAsEachKind(message[:size]) != (size == len(message)) {
				t.Errorf("%d bytes of %q", size, message)
			}
		}
	}
}
