package redisstore

import (
	"encoding/binary"

	"github.com/weir/weir/limiter/internal/store"
)

// These describe the stored format, whose layout is at the top of counters.lua. Every later release has
// to read it. Its numbers are little-endian, and most have 3 or 6 bytes.
const (
	receiptPrefix = "_id:"
	senderPrefix  = "_lane:"
	bookPrefix    = "_book:"
	booksKey      = "_books"
	markKey       = "_mark"

	formatVersion = 1
	counterSize   = 28
	entrySize     = 12
	receiptSize   = 8
	chargeSize    = 21
)

// packed is a script's argument under construction.
type packed []byte

func (p packed) number(size int, n int64) packed {
	return binary.LittleEndian.AppendUint64(p, uint64(n))[:len(p)+size]
}

func (p packed) flag(set bool) packed {
	if set {
		return append(p, 1)
	}
	return append(p, 0)
}

func (p packed) text(text string) packed { return append(p.number(4, int64(len(text))), text...) }

func (p packed) section(part packed) packed { return append(p.number(4, int64(len(part))), part...) }

func (p packed) charges(charges []store.Charge) packed {
	p = p.number(3, int64(len(charges)*chargeSize))
	for _, c := range charges {
		p = p.number(6, c.Tag).number(6, c.Amount).number(6, c.At).number(3, int64(c.Generation))
	}
	return p
}

// unpacker takes numbers from the front of a value whose length has been checked.
type unpacker string

func (u *unpacker) number(size int) (n int64) {
	for i := size - 1; i >= 0; i-- {
		n = n<<8 | int64((*u)[i])
	}
	*u = (*u)[size:]
	return n
}

// fieldReader takes fields from a value of any length. Past its end it returns zeros, and notes that.
type fieldReader struct {
	rest     unpacker
	cutShort bool
}

func (r *fieldReader) more() bool { return r.rest != "" }

func (r *fieldReader) take(size int64) (field unpacker) {
	if size > int64(len(r.rest)) {
		r.rest, r.cutShort = "", true
		return ""
	}
	field, r.rest = r.rest[:size], r.rest[size:]
	return field
}

func (r *fieldReader) number(size int64) int64 {
	field := r.take(size)
	return field.number(len(field))
}

func (r *fieldReader) text() string { return string(r.take(r.number(4))) }

func (r *fieldReader) section() *fieldReader { return &fieldReader{rest: unpacker(r.text())} }

// isWellFormed says whether a value has this version, and is a head followed by whole items. The script
// and the readers here treat any other value as an absent key, so that a damaged one locks nobody out.
func isWellFormed(value string, headSize, itemSize int) bool {
	return len(value) >= headSize && value[0] == formatVersion && (len(value)-headSize)%itemSize == 0
}

func readCounter(value string) (c store.Counter) {
	if !isWellFormed(value, counterSize, entrySize) {
		return c
	}
	u := unpacker(value[1:])
	c.Generation = uint32(u.number(3))
	c.At, c.Used, c.Carry, c.BlockedUntil = u.number(6), u.number(6), u.number(6), u.number(6)
	for u != "" {
		c.Log = append(c.Log, store.LogEntry{At: u.number(6), Amount: u.number(6)})
	}
	return c
}

func readReceipt(value string) *store.Receipt {
	r := new(store.Receipt)
	if !isWellFormed(value, receiptSize, chargeSize) {
		return r
	}
	u := unpacker(value[1:])
	r.Expires, r.Settled = u.number(6), u.number(1) == 1
	for u != "" {
		r.Charges = append(r.Charges, store.Charge{Tag: u.number(6), Amount: u.number(6), At: u.number(6), Generation: uint32(u.number(3))})
	}
	return r
}

// reply is what counters.lua answers.
type reply struct {
	now int64
	// refusals lists the numbers of the checks that were refused.
	refusals unpacker
	// valuesBefore is what each key but the sender's held before the batch. For a long log it is a
	// summary that gives the same answers.
	valuesBefore []string
}

// firstKeyIndex is the index of the first key after the sender's own, as Lua counts.
const firstKeyIndex = 2

// readReply appends the values to buffer. They follow each other with nothing between them. Most have
// the size of a plain counter, so the reply lists the sizes of only those that may not.
func readReply(text string, buffer []string) (r reply, ok bool) {
	const headSize, refusalSize, sizeEntrySize = 18, 3, 7
	u := unpacker(text)
	if len(u) < headSize {
		return r, false
	}
	u.number(6) // The sequence number is for the script.
	r.now, r.valuesBefore = u.number(6), buffer
	refusals, sizeList := refusalSize*int(u.number(3)), sizeEntrySize*int(u.number(3))
	if refusals+sizeList > len(u) {
		return r, false
	}
	r.refusals, u = u[:refusals], u[refusals:]
	sizes, u := u[:sizeList], u[sizeList:]
	for u != "" || sizes != "" {
		size := counterSize
		if next := sizes; next != "" && int(next.number(3)) == firstKeyIndex+len(r.valuesBefore) {
			size, sizes = int(next.number(4)), sizes[sizeEntrySize:]
		}
		if size > len(u) {
			return r, false
		}
		r.valuesBefore, u = append(r.valuesBefore, string(u[:size])), u[size:]
	}
	return r, true
}
