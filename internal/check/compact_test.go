package check_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

func FuzzTheCompactFormParsesAsItsJSONDoes(f *testing.F) {
	for _, text := range []string{"", " ", "ada", "tokens", " Ada@Example.COM ", "ﬁ\x00", "\xff", "[2001:db8::1]:80", "10.0.0.1"} {
		f.Add(text, int64(3), uint8(2))
	}
	for _, size := range []int{65, 128, 129, 512, 513} {
		f.Add(strings.Repeat("x", size), int64(0), uint8(1))
	}
	f.Add("a", int64(-1), uint8(32))
	f.Add("a", int64(1), uint8(33))
	f.Add("a", int64(check.MaxAmount+1), uint8(65))
	f.Fuzz(func(t *testing.T, text string, number int64, count uint8) {
		if len(text) > 600 || strings.ContainsAny(text, "<>&") || int(count)*len(text) > 2000 { // A size that is too large differs by form.
			t.Skip()
		}
		attrs, units := map[string]string{}, map[string]int64{}
		for i := range count {
			attrs[fmt.Sprint("a", i)], units[fmt.Sprint("u", i)] = text, number
		}
		samples := []any{
			text, number, true, append(slices.Repeat([]string{text}, int(count)), "a"),
			attrs, units, map[string]string{text: "v"}, map[string]int64{text: 1},
		}
		for field := range reflect.TypeFor[subjects.Check]().Fields() {
			for _, sample := range samples {
				sent := subjects.Check{Resource: "r", Units: map[string]int64{"tokens": 1}}
				if reflect.TypeOf(sample).Kind() == field.Type.Kind() && reflect.TypeOf(sample).ConvertibleTo(field.Type) {
					reflect.ValueOf(&sent).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(sample).Convert(field.Type))
					expectSameInBothForms(t, subjects.Settle{Check: sent})
					expectSameInBothForms(t, subjects.Settle{Check: sent, Cost: &number})
					expectSameInBothForms(t, subjects.Settle{Check: sent, Units: map[string]int64{text: number}})
				}
			}
		}
	})
}

func expectSameInBothForms(t *testing.T, sent subjects.Settle) {
	t.Helper()
	asJSON, _ := json.Marshal(sent.Check)
	got, err := check.ParseAnyForm(compact.AppendCheck(nil, &sent.Check))
	if want, wantErr := check.Parse(asJSON); !reflect.DeepEqual(got, want) || !reflect.DeepEqual(err, wantErr) {
		t.Errorf("%s: got %+v, %v; want %+v, %v", asJSON, got, err, want, wantErr)
	}
	asJSON, _ = json.Marshal(sent)
	settlement, err := check.ParseSettlementInAnyForm(compact.AppendSettlement(nil, compact.AppendCheck(nil, &sent.Check), sent.Cost, sent.Units))
	if want, wantErr := check.ParseSettlement(asJSON); !reflect.DeepEqual(settlement, want) || !reflect.DeepEqual(err, wantErr) {
		t.Errorf("%s: got %+v, %v; want %+v, %v", asJSON, settlement, err, want, wantErr)
	}
}

func TestACompactBatchIsBoundedAndMustBeWhole(t *testing.T) {
	for parts, want := range map[string]string{
		strings.Repeat("\x02{}", 1000): "",
		strings.Repeat("\x02{}", 1001): "more than 1000 checks",
		"\x02{}\x03{}":                 "neither JSON nor in the compact form",
	} {
		checks, err := check.SplitAnyForm(append(compact.StartList(nil), parts...))
		if (want == "" && len(checks) != 1000) || (want != "" && (err == nil || !strings.Contains(err.Error(), want))) {
			t.Errorf("%.20q: got %d checks and %v, want %q", parts, len(checks), err, want)
		}
	}
}

// The Go client of the last release sends its batch again as JSON on this code, and on no other.
func TestAnotherReleasesCompactBatchIsABadRequest(t *testing.T) {
	_, err := check.SplitAnyForm([]byte("\x01\x02{}"))
	if rejection, _ := err.(*subjects.Error); rejection == nil || rejection.Code != subjects.BadRequest { //nolint:errorlint // It is not wrapped.
		t.Errorf("got %v", err)
	}
}
