package redisstore

import (
	"encoding/binary"

	"github.com/weir/weir/limiter/internal/store"
)

// The stored format, which counters.lua writes. Numbers are little-endian, of 3 or 6 bytes.
const (
	keyPrefix     = "counter:rate_limit:"
	receiptPrefix = "_id:"
	lanePrefix    = "_lane:"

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

// wellFormed says whether a value is a head and whole items in this version. Like the script, the
// readers take anything else for an absent key, so a damaged value locks nobody out.
func wellFormed(value string, headSize, itemSize int) bool {
	return len(value) >= headSize && value[0] == formatVersion && (len(value)-headSize)%itemSize == 0
}

func readCounter(value string) (c store.Counter) {
	if !wellFormed(value, counterSize, entrySize) {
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
	if !wellFormed(value, receiptSize, chargeSize) {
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
	// held is what each key after the lane held before the batch.
	held []string
}

// firstPlace is that of the first key after the lane, as Lua counts.
const firstPlace = 2

func readReply(text string, held []string) (r reply, ok bool) {
	const headSize, refusalSize, oddSize = 18, 3, 7
	u := unpacker(text)
	if len(u) < headSize {
		return r, false
	}
	u.number(6) // The sequence number is for the script.
	r.now, r.held = u.number(6), held
	refusals, odd := refusalSize*int(u.number(3)), oddSize*int(u.number(3))
	if refusals+odd > len(u) {
		return r, false
	}
	r.refusals, u = u[:refusals], u[refusals:]
	sizes, u := u[:odd], u[odd:]
	for u != "" || sizes != "" {
		size := counterSize
		if next := sizes; next != "" && int(next.number(3)) == firstPlace+len(r.held) {
			size, sizes = int(next.number(4)), sizes[oddSize:]
		}
		if size > len(u) {
			return r, false
		}
		r.held, u = append(r.held, string(u[:size])), u[size:]
	}
	return r, true
}
