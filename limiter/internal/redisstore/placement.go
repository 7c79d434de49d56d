package redisstore

import (
	"cmp"
	"fmt"
	"hash/crc32"

	"github.com/weir/weir/limiter/internal/store"
)

// The ways in which keys can be placed in a cluster.
const (
	// ByKey chooses each key's partition by its name alone, and each partition's slot by its number.
	ByKey = "key"
	// Spread keeps a tenant's keys in one partition, and spaces the partitions evenly over the slots.
	Spread = "spread"
)

const clusterSlots = 16384

// placement says which partition each key is in, and which slot each partition is in. Stored state
// depends on both, so neither may change in any release.
type placement struct {
	partitions int
	spread     bool
}

func newPlacement(name, mode string, partitions int) (placement, error) {
	switch {
	case name != "" && name != ByKey && name != Spread:
		return placement{}, fmt.Errorf("redis placement: %q is neither %s nor %s", name, ByKey, Spread)
	case name == Spread && mode != Cluster:
		return placement{}, fmt.Errorf("redis placement: %s is only for cluster mode", Spread)
	}
	return placement{partitions: partitions, spread: name == Spread}, nil
}

// ofGate puts every timetable in one partition, since one script has to find a turn that suits all of a call's rules.
func (p placement) ofGate(gate *store.Gate) int {
	if gate.GivesTurns() {
		return 0
	}
	return p.ofKey(gate.Key, gate.Tenant)
}

func (p placement) ofReceipt(op *store.Op) int { return p.ofKey(op.ID, op.ReceiptTenant) }

func (p placement) ofKey(key, tenant string) int {
	if p.spread {
		key = cmp.Or(tenant, key)
	}
	return int(crc32.ChecksumIEEE([]byte(key)) % uint32(p.partitions))
}

// hashTags returns the text that each partition's keys end in, from which a cluster finds their slot.
func (p placement) hashTags() []string {
	tags := make([]string, p.partitions)
	if !p.spread {
		for i := range tags {
			tags[i] = fmt.Sprintf("{%d}", i)
		}
		return tags
	}
	// Each partition takes the slot in the middle of its equal share of them all. However many masters
	// divide the slots into equal ranges, each then has as many partitions as any other, give or take one.
	wanted := map[int]int{}
	for i := range tags {
		wanted[(2*i+1)*clusterSlots/(2*p.partitions)] = i
	}
	// The tag is the first that hashes to that slot. It holds the number of partitions, so that after a
	// change of that number no partition finds the keys, or the marks of a restore, that another left.
	for try := 0; len(wanted) > 0; try++ {
		tag := fmt.Sprintf("%d.%d", p.partitions, try)
		slot := slotOf(tag)
		if i, found := wanted[slot]; found {
			tags[i] = "{" + tag + "}"
			delete(wanted, slot)
		}
	}
	return tags
}

// slotOf returns the slot of a hash tag, which Redis takes from its CRC-16/XMODEM.
func slotOf(tag string) int {
	const polynomial = 0x1021
	var crc uint16
	for i := range len(tag) {
		crc ^= uint16(tag[i]) << 8
		for range 8 {
			crc = crc<<1 ^ polynomial*(crc>>15)
		}
	}
	return int(crc % clusterSlots)
}
