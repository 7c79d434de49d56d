package compact_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

func TestTheFormIsTheOneThatOtherReleasesRead(t *testing.T) {
	check, _ := compact.AppendCheck(nil, &subjects.Check{
		Resource: "r", Service: "s", Operation: "o", User: "é", Token: "k", APIKey: "a", Tenant: "t",
		Node: "n", IP: "i", Account: "c", Tier: "e", Intent: "x", ID: "d", Headers: true,
	})
	decision, _ := compact.AppendDecision(nil, &subjects.Decision{Allowed: true, Rule: "ip", Resource: "r", Limit: 300, Remaining: 2, Reset: 3})
	got := compact.AppendPart(compact.AppendPart(compact.AppendPart(compact.StartList(nil), check), decision), []byte("{}"))
	const want = "\x01" + "\x1d\x01\x01\x01r\x01s\x01o\x02é\x01k\x01a\x01t\x01n\x01i\x01c\x01e\x01x\x01d" +
		"\x0a\x01\xac\x02\x02\x03\x02ip\x01r" + "\x02{}"
	if string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// withEachFieldSet returns copies of a message, each with another field changed. A field that is added
// to the message is therefore tested too.
func withEachFieldSet[T any](message T, text string) (all []T) {
	for field := range reflect.TypeFor[T]().Fields() {
		changed := message
		switch value := reflect.ValueOf(&changed).Elem().FieldByIndex(field.Index); value.Kind() {
		case reflect.String:
			value.SetString(text)
		case reflect.Bool:
			value.SetBool(!value.Bool())
		case reflect.Slice:
			value.Set(reflect.MakeSlice(field.Type, 1, 1))
		case reflect.Map:
			value.Set(reflect.MakeMap(field.Type))
			value.SetMapIndex(reflect.ValueOf("name"), reflect.Zero(field.Type.Elem()))
		case reflect.Pointer:
			value.Set(reflect.New(field.Type.Elem()))
		default:
			value.SetInt(-7)
		}
		all = append(all, changed)
	}
	return all
}

func FuzzWhatHasACompactFormComesBackWhole(f *testing.F) {
	for _, text := range []string{"ada", "\x01\x00é", "\xff", "\xc3", strings.Repeat("x", 127), strings.Repeat("x", 128)} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, check := range withEachFieldSet(subjects.Check{Resource: "r"}, text) {
			var got subjects.Check
			part, ok := compact.AppendCheck([]byte("before"), &check)
			if part = part[len("before"):]; ok != (len(part) > 0) || (ok && (!compact.ReadCheck(part, &got) || !reflect.DeepEqual(got, check))) {
				t.Errorf("%+v came back from %q as %+v", check, part, got)
			}
		}
		var decisions compact.DecisionReader
		for _, decision := range withEachFieldSet(subjects.Decision{Allowed: true, Rule: "ip", Resource: "r", Reset: 1}, text) {
			var got subjects.Decision
			if part, ok := compact.AppendDecision(nil, &decision); ok && (!decisions.Read(part, &got) || !reflect.DeepEqual(got, decision)) {
				t.Errorf("%+v came back from %q as %+v", decision, part, got)
			}
		}
	})
}

func FuzzReadingAnyBytes(f *testing.F) {
	check, _ := compact.AppendCheck(nil, &subjects.Check{Resource: "r", User: "é"})
	for _, seed := range []string{"", "\x01", "\x01\x05ab", "\x01\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "\x01\x00\x01\xc3\xa9", string(check)} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if parts, _ := compact.Parts(text, 3); len(parts) > 3 {
			t.Errorf("got %d parts", len(parts))
		}
		new(compact.DecisionReader).Read(text, new(subjects.Decision))
		var check subjects.Check
		if compact.ReadCheck(text, &check) {
			if again, _ := compact.AppendCheck(nil, &check); !slices.Equal(again, text) {
				t.Errorf("%q was read as %+v, which is written as %q", text, check, again)
			}
		}
	})
}

func TestACutPartOrListIsMalformed(t *testing.T) {
	check, _ := compact.AppendCheck(nil, &subjects.Check{Resource: "r", ID: "id"})
	decision, _ := compact.AppendDecision(nil, &subjects.Decision{Allowed: true, Resource: "r", Reset: 1})
	for size := range check {
		_, listOK := compact.Parts(compact.AppendPart(compact.StartList(nil), check)[:2+size], 9)
		if listOK || compact.ReadCheck(check[:size], new(subjects.Check)) {
			t.Errorf("%d bytes of a check were read", size)
		}
	}
	for size := range decision {
		if new(compact.DecisionReader).Read(decision[:size], new(subjects.Decision)) {
			t.Errorf("%d bytes of a decision were read", size)
		}
	}
}
