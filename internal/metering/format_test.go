package metering

import (
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"testing"
)

var sample = Record{
	Key:     Key{Tenant: "acme", Principal: "user:ada", Detail: "resource=export", Rule: "calls", Unit: "tokens"},
	Counter: "calls:AAAAAAAAAAAAAAAA", Day: 20822, Used: 1200, Degraded: -5,
	Terms: Terms{
		At: Stamp{1799020800000, 1799020800000123}, From: 20819, To: 20849, Included: 1000, IncludedAtEnd: NothingIncluded,
		CallerTenant: "beta", CallerTier: "pro",
	},
	Spans:   []Span{{Generation: 1<<32 - 1, Amount: 7, First: Stamp{1799020700000, 5}, LastMS: 1799020900000}},
	Notices: []Notice{{PeriodMS: 1798761600000, Threshold: 800_000}},
	Reset:   Stamp{1799020600000, 9},
}

var (
	sampleRecords = Records(AppendRecord(nil, &sample))
	sampleBatch   = Batch{Sender: "a", Number: 3, Records: map[Place]Records{{20822, 63}: sampleRecords}}
	sampleBlock   = Block{LastBatch: map[string]int64{"a": 3, "b": 1}, Records: sampleRecords}
)

func decodeAll(records Records) (all []Record, err error) {
	err = records.Each(func(r *Record) {
		kept := *r
		kept.Spans, kept.Notices = append([]Span(nil), r.Spans...), append([]Notice(nil), r.Notices...)
		all = append(all, kept)
	})
	return all, err
}

// The files were written when version 1 of the format was made. They must never be written again.
func TestStoredMessagesStayReadable(t *testing.T) {
	batchFile, _ := os.ReadFile("testdata/batch.v1")
	batch, err := DecodeBatch(batchFile)
	if err != nil || !reflect.DeepEqual(*batch, sampleBatch) {
		t.Errorf("batch: %+v, %v", batch, err)
	}
	blockFile, _ := os.ReadFile("testdata/block.v1")
	block, err := DecodeBlock(blockFile)
	if err != nil || !reflect.DeepEqual(block.LastBatch, sampleBlock.LastBatch) {
		t.Fatalf("block: %+v, %v", block, err)
	}
	if records, err := decodeAll(block.Records); err != nil || !reflect.DeepEqual(records, []Record{sample}) {
		t.Errorf("records: %+v, %v", records, err)
	}
	if subject := (Place{sample.Day, sample.Shard()}).Subject(); subject != "ratelimit.v1.internal.usage.day.2027-01-04.60" {
		t.Errorf("the sample's block is %s", subject)
	}
}

func TestARecordKeepsItsNewestSpans(t *testing.T) {
	var r Record
	for i := range 3 * maxSpans {
		r.AddSpan(Span{Generation: uint32(i), Amount: 1, LastMS: int64(i)})
	}
	if len(r.Spans) != maxSpans || slices.ContainsFunc(r.Spans, func(span Span) bool { return span.LastMS < 2*maxSpans }) {
		t.Errorf("got %+v", r.Spans)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(sampleRecords))
	f.Add([]byte("\x02a\x06\x02\x02\x00"))
	f.Fuzz(func(t *testing.T, content []byte) {
		_, _ = DecodeBatch(seal(batchKind, content))
		_, _ = DecodeBlock(seal(blockKind, content))
		records, _ := decodeAll(Records(content))
		var encoded []byte
		for i := range records {
			encoded = AppendRecord(encoded, &records[i])
		}
		if again, err := decodeAll(Records(encoded)); err != nil || !reflect.DeepEqual(again, records) {
			t.Fatalf("%+v became %+v, %v", records, again, err)
		}
	})
}

func TestTwoProcessesGiveARecordTheSameBatchNumber(t *testing.T) {
	var records []*Record
	for i := range 600 {
		records = append(records, &Record{Key: Key{Tenant: fmt.Sprint(i % 3), Rule: fmt.Sprint("rule", i)}, Used: 1})
	}
	numbers := func() map[Key]int64 {
		byKey, last := map[Key]int64{}, map[Place]int64{}
		for _, message := range EncodeBatches("book", 2, records, 4096) {
			batch, err := DecodeBatch(message)
			if err != nil {
				t.Fatal(err)
			}
			for place, some := range batch.Records {
				if batch.Number <= last[place] || len(some) > 4096 || some.Each(func(r *Record) { byKey[r.Key] = batch.Number }) != nil {
					t.Errorf("batch %d has %d bytes for %v, after batch %d", batch.Number, len(some), place, last[place])
				}
				last[place] = batch.Number
			}
		}
		return byKey
	}
	first := numbers()
	slices.Reverse(records)
	if len(first) != len(records) || !maps.Equal(first, numbers()) {
		t.Errorf("%d records came through, or their numbers depend on their order", len(first))
	}
}
