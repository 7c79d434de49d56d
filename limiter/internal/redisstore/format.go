package redisstore

import (
	"encoding/binary"
	"slices"

	"github.com/weir/weir/limiter/internal/store"
)

// These describe the stored format, whose layout is in values.lua and counters.lua. Every later release has
// to read it. Its numbers are little-endian, and most have 3 or 6 bytes.
const (
	receiptPrefix = "_id:"
	senderPrefix  = "_lane:"
	countersKey   = "_counters"
	receiptsKey   = "_receipts"
	bookPrefix    = "_book:"
	booksKey      = "_books"
	markKey       = "_mark"

	formatVersion = 1
	counterSize   = 28
	entrySize     = 12
	receiptSize   = 8
	chargeSize    = 21
	// plainSize is that of a counter with the time that follows it in a field.
	plainSize = counterSize + 6

	briefVersion    = 2
	briefSize       = 14
	briefChargeSize = 9
	generationSize  = 3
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
func isWellFormed(value string, version byte, headSize, itemSize int) bool {
	return len(value) >= headSize && value[0] == version && (len(value)-headSize)%itemSize == 0
}

func readCounter(value string) (c store.Counter) {
	if !isWellFormed(value, formatVersion, counterSize, entrySize) {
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

func readReceipt(value string) (r store.Receipt) {
	isBrief := isWellFormed(value, briefVersion, briefSize, briefChargeSize+generationSize)
	if !isBrief && !isWellFormed(value, formatVersion, receiptSize, chargeSize) {
		return r
	}
	u := unpacker(value[1:])
	r.Expires, r.Settled = u.number(6), u.number(1) == 1
	if isBrief {
		at := u.number(6)
		r.Charges = make([]store.Charge, len(u)/(briefChargeSize+generationSize))
		generations := u[len(r.Charges)*briefChargeSize:]
		for i := range r.Charges {
			r.Charges[i] = store.Charge{Tag: u.number(6), Amount: u.number(3), At: at, Generation: uint32(generations.number(3))}
		}
		return r
	}
	for u != "" {
		r.Charges = append(r.Charges, store.Charge{Tag: u.number(6), Amount: u.number(6), At: u.number(6), Generation: uint32(u.number(3))})
	}
	return r
}

// reply is what batch.lua answers.
type reply struct {
	now int64
	// refusals lists the numbers of the checks that were refused.
	refusals unpacker
	// valuesBefore is what each counter and receipt held before the batch. For a long log it is a
	// summary that gives the same answers.
	valuesBefore []string
}

// readReply reads the values of a number of keys, and uses buffer's memory for them. They follow each other with
// nothing between them. Most are plain, so the reply lists the sizes of only those that may not be.
func readReply(text string, keys int, buffer []string) (r reply, ok bool) {
	const refusalSize, sizeEntrySize = 3, 7
	in := fieldReader{rest: unpacker(text)}
	in.number(6) // The sequence number is for the script.
	r.now = in.number(6)
	refusals, sizeCount := in.number(3), in.number(3)
	r.refusals = in.take(refusals * refusalSize)
	sizes := slices.Repeat([]int32{plainSize}, keys)
	for list := in.take(sizeCount * sizeEntrySize); list != ""; {
		key, size := list.number(3), int32(list.number(4))
		if key < 1 || key > int64(keys) || size < 0 {
			return r, false
		}
		sizes[key-1] = size
	}
	r.valuesBefore = buffer[:0]
	for _, size := range sizes {
		value := string(in.take(int64(size)))
		if len(value) == plainSize {
			value = value[:counterSize]
		}
		r.valuesBefore = append(r.valuesBefore, value)
	}
	return r, !in.cutShort && !in.more()
}
