package metering

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// The stored format, which every later release has to read. A message is the two letters of its kind, a
// version byte, and a Zstandard frame. In the frame, a number is a signed varint and a text is its
// length and its bytes. The Append and Encode functions below give the order of the fields.
const (
	batchKind     = "WJ"
	blockKind     = "WH"
	pageKind      = "WP"
	formatVersion = 1
	// maxFrameBytes bounds what one message may expand to.
	maxFrameBytes = 64 << 20
)

// The errors of the Decode functions.
var (
	ErrDamaged     = errors.New("is not a record of use")
	ErrNewerFormat = errors.New("was written by a later release of Weir; upgrade this process")
)

// Neither constructor can fail with these options. They are called late, since most processes meter nothing.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithZeroFrames(true))
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxFrameBytes))
		return decoder
	})
)

func seal(kind string, content []byte) []byte {
	return compressor().EncodeAll(content, append([]byte(kind), formatVersion))
}

func open(kind string, message []byte) (*reader, error) {
	rest, isKind := bytes.CutPrefix(message, []byte(kind))
	switch {
	case !isKind || len(rest) == 0:
		return nil, ErrDamaged
	case rest[0] > formatVersion:
		return nil, ErrNewerFormat
	}
	content, err := decompressor().DecodeAll(rest[1:], nil)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return &reader{rest: string(content)}, nil
}

func appendNumbers(to []byte, numbers ...int64) []byte {
	for _, number := range numbers {
		to = binary.AppendVarint(to, number)
	}
	return to
}

func appendText[Text string | Records](to []byte, text Text) []byte {
	return append(appendNumbers(to, int64(len(text))), text...)
}

// reader takes values from the front of a frame. After an error it returns zeros. Its texts share the
// frame's memory, so one that is kept for long should be cloned.
type reader struct {
	rest string
	err  error
}

func (r *reader) more() bool { return r.rest != "" }

func (r *reader) fail() { r.rest, r.err = "", ErrDamaged }

func (r *reader) number() int64 {
	number, size := binary.Varint([]byte(r.rest[:min(len(r.rest), binary.MaxVarintLen64)]))
	if size <= 0 {
		r.fail()
		return 0
	}
	r.rest = r.rest[size:]
	return number
}

// count reads a number of things that follow, each of which takes at least a byte.
func (r *reader) count() int {
	count := r.number()
	if count < 0 || count > int64(len(r.rest)) {
		r.fail()
		return 0
	}
	return int(count)
}

func (r *reader) text() string {
	length := r.count()
	text := r.rest[:length]
	r.rest = r.rest[length:]
	return text
}

// Records is any number of encoded records.
type Records string

// AppendRecord encodes a record. Times are written as differences, which are small.
func AppendRecord(to []byte, r *Record) []byte {
	terms := &r.Terms
	for _, text := range [...]string{r.Tenant, r.Principal, r.Detail, r.Rule, r.Unit, r.Counter, terms.CallerTenant, terms.CallerTier} {
		to = appendText(to, text)
	}
	base := terms.At
	to = appendNumbers(to, int64(r.Day), int64(terms.From), int64(terms.To), terms.Included, terms.IncludedAtEnd,
		r.Reset.MS, r.Reset.Tiebreak, int64(len(r.Spans)), int64(len(r.Notices)), r.Used, r.Degraded, base.MS, base.Tiebreak-base.MS*1000)
	for _, span := range r.Spans {
		to = appendNumbers(to, int64(span.Generation), span.Amount-r.Used, span.First.MS-base.MS,
			span.First.Tiebreak-base.Tiebreak-(span.First.MS-base.MS)*1000, span.LastMS-base.MS)
	}
	for _, notice := range r.Notices {
		to = appendNumbers(to, notice.PeriodMS, notice.Threshold)
	}
	return to
}

// Each decodes the records in turn. The record that visit is given is used again for the next, and so
// are its lists. Its texts share the memory of all the records.
func (records Records) Each(visit func(*Record)) error {
	in := reader{rest: string(records)}
	var r Record
	for in.more() {
		terms := &r.Terms
		for _, text := range [...]*string{&r.Tenant, &r.Principal, &r.Detail, &r.Rule, &r.Unit, &r.Counter, &terms.CallerTenant, &terms.CallerTier} {
			*text = in.text()
		}
		r.Day, terms.From, terms.To = Day(in.number()), Day(in.number()), Day(in.number())
		terms.Included, terms.IncludedAtEnd = in.number(), in.number()
		r.Reset = Stamp{in.number(), in.number()}
		spans, notices := in.count(), in.count()
		r.Used, r.Degraded = in.number(), in.number()
		base := Stamp{MS: in.number()}
		base.Tiebreak = in.number() + base.MS*1000
		terms.At, r.Spans, r.Notices = base, r.Spans[:0], r.Notices[:0]
		if spans > maxSpans || notices > maxNotices {
			return ErrDamaged
		}
		for range spans {
			span := Span{Generation: uint32(in.number()), Amount: in.number() + r.Used}
			sinceBase := in.number()
			span.First = Stamp{base.MS + sinceBase, in.number() + base.Tiebreak + sinceBase*1000}
			span.LastMS = in.number() + base.MS
			r.Spans = append(r.Spans, span)
		}
		for range notices {
			r.Notices = append(r.Notices, Notice{in.number(), in.number()})
		}
		if in.err != nil {
			return in.err
		}
		visit(&r)
	}
	return nil
}

// Place names a block of the history.
type Place struct {
	Day   Day
	Shard int
}

// Batch is one message of the journal.
type Batch struct {
	// Sender names a series of batches. Each is published only after JetStream has stored the one before, and
	// has a higher number than any earlier one with records for the same place.
	Sender string
	Number int64
	// Records are kept apart by their place, so that a reader can decode just those that it needs.
	Records map[Place]Records
}

// Encode returns the batch as a message.
func (b *Batch) Encode() []byte {
	content := appendNumbers(appendText(nil, b.Sender), b.Number)
	for place, records := range b.Records {
		content = appendText(appendNumbers(content, int64(place.Day), int64(place.Shard)), records)
	}
	return seal(batchKind, content)
}

// partsPerNumber is far more batches than the records of one place can need.
const partsPerNumber = 1 << 16

// EncodeBatches returns the messages for a sender's nth set of records, each with about maxBytes of them at
// most. Two processes that encode the same use give each record the same batch number, so it counts once
// whichever of their messages arrive.
func EncodeBatches(sender string, nth int64, records []*Record, maxBytes int) (messages [][]byte) {
	byPlace := map[Place][]*Record{}
	for _, r := range records {
		place := Place{r.Day, r.Shard()}
		byPlace[place] = append(byPlace[place], r)
	}
	for number := nth * partsPerNumber; len(byPlace) > 0; number++ {
		batch, size := Batch{Sender: sender, Number: number, Records: map[Place]Records{}}, 0
		finish := func() {
			messages = append(messages, slices.Clone(batch.Encode())) // The copy has no spare capacity to go uncounted.
			batch.Records, size = map[Place]Records{}, 0
		}
		for place, rest := range byPlace {
			if number == nth*partsPerNumber && countFitting(rest, maxBytes) < len(rest) {
				slices.SortFunc(rest, func(a, b *Record) int { return cmp.Or(a.Compare(b.Key), cmp.Compare(a.Counter, b.Counter)) })
			}
			var encoded []byte
			count := countFitting(rest, maxBytes)
			for _, r := range rest[:count] {
				encoded = AppendRecord(encoded, r)
			}
			if size > 0 && size+len(encoded) > maxBytes {
				finish()
			}
			batch.Records[place], size = Records(encoded), size+len(encoded)
			if byPlace[place] = rest[count:]; count == len(rest) {
				delete(byPlace, place)
			}
		}
		finish()
	}
	return messages
}

// countFitting says how many records go in one batch. It goes by their names alone, which all processes agree on.
func countFitting(records []*Record, maxBytes int) int {
	const otherFields = 256
	size := 0
	for i, r := range records {
		size += len(r.Tenant) + len(r.Principal) + len(r.Detail) + len(r.Rule) + len(r.Unit) + len(r.Counter) + otherFields
		if size > maxBytes && i > 0 {
			return i
		}
	}
	return len(records)
}

// DecodeBatch reads a message of the journal. It leaves the records encoded.
func DecodeBatch(message []byte) (*Batch, error) {
	in, err := open(batchKind, message)
	if err != nil {
		return nil, err
	}
	batch := &Batch{Sender: in.text(), Number: in.number(), Records: map[Place]Records{}}
	for in.more() {
		place := Place{Day(in.number()), int(in.number())}
		batch.Records[place] = Records(in.text())
		if place.Shard < 0 || place.Shard >= Shards {
			return nil, ErrDamaged
		}
	}
	return batch, in.err
}

// Block is one message of the history. It has one record for each counter of a day and shard.
type Block struct {
	// LastBatch holds, by sender, the number of the last batch that has been added to the block.
	LastBatch map[string]int64
	Records   Records
}

// Encode returns the block as a message.
func (b *Block) Encode() []byte {
	content := appendNumbers(nil, int64(len(b.LastBatch)))
	for _, sender := range slices.Sorted(maps.Keys(b.LastBatch)) {
		content = appendNumbers(appendText(content, sender), b.LastBatch[sender])
	}
	return seal(blockKind, append(content, b.Records...))
}

// DecodeBlock reads a message of the history. It leaves the records encoded.
func DecodeBlock(message []byte) (*Block, error) {
	in, err := open(blockKind, message)
	if err != nil {
		return nil, err
	}
	block := &Block{LastBatch: map[string]int64{}}
	for range in.count() {
		sender := in.text()
		block.LastBatch[sender] = in.number()
	}
	block.Records = Records(in.rest)
	return block, in.err
}

// EncodeRecords returns records in the form in which they are part of a JSON reply.
func EncodeRecords(records Records) []byte { return seal(pageKind, []byte(records)) }

// DecodeRecords undoes [EncodeRecords].
func DecodeRecords(message []byte) (Records, error) {
	in, err := open(pageKind, message)
	if err != nil {
		return "", err
	}
	return Records(in.rest), nil
}

// Bill says whom to bill for a check under one rule. Redis holds it until the use is in the journal.
type Bill struct {
	Key
	// CallerTenant and CallerTier are as in [Terms].
	CallerTenant, CallerTier string
}

func (b *Bill) texts() [7]*string {
	return [...]*string{&b.Tenant, &b.Principal, &b.Detail, &b.Rule, &b.Unit, &b.CallerTenant, &b.CallerTier}
}

// Encode returns the bill as a text that shares no memory with it.
func (b *Bill) Encode() string {
	var scratch [192]byte
	encoded := scratch[:0]
	for _, text := range b.texts() {
		encoded = append(binary.AppendVarint(encoded, int64(len(*text))), *text...)
	}
	return string(encoded)
}

// DecodeBill undoes [Bill.Encode]. The fields after any damage are empty.
func DecodeBill(encoded string) (b Bill) {
	in := reader{rest: encoded}
	for _, text := range b.texts() {
		*text = in.text()
	}
	return b
}
