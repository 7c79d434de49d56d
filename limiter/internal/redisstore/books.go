package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

// This file implements [store.Shared]. upkeep.lua describes its keys.

//go:embed upkeep.lua
var upkeepSource string

var upkeepScript = redis.NewScript(upkeepSource)

var errDamagedEntry = errors.New("an entry in a book of metered use is damaged")

func (p *partition) key(name string) string { return p.prefix + name + p.suffix }

// upkeep runs a function of upkeep.lua. It fails at once during an outage, and never begins one.
func (p *partition) upkeep(ctx context.Context, book string, args ...any) (reply []string, err error) {
	if outage := p.outage.Load(); outage != nil {
		return nil, outage.Err
	}
	err = p.roundTrip(ctx, func(ctx context.Context) error {
		keys := []string{p.key(markKey), p.key(booksKey), p.key(bookPrefix + book)}
		reply, err = runScript(ctx, p.client, upkeepScript, keys, args...).StringSlice()
		return err
	})
	return reply, err
}

// KeepBooks implements [store.Shared].
func (s *Store) KeepBooks(keeper store.Bookkeeper) {
	for i, p := range s.partitions {
		p.openPage.Store(new(func() store.Page { return keeper.Open(i, p.outages.Load()) }))
	}
}

// Forget implements [store.Shared].
func (s *Store) Forget(ctx context.Context, partition int, book string, through int64) error {
	for {
		more, err := s.partitions[partition].upkeep(ctx, book, "forget", book, through)
		if err != nil || len(more) == 0 {
			return err
		}
	}
}

// CloseAbandoned implements [store.Shared].
func (s *Store) CloseAbandoned(ctx context.Context, partition int, after time.Duration) ([]string, error) {
	p := s.partitions[partition]
	books, err := p.upkeep(ctx, "", "abandoned", after.Milliseconds())
	for _, book := range books {
		if _, err := p.upkeep(ctx, book, "close"); err != nil {
			return nil, err
		}
	}
	return books, err
}

// ReadFirstPage implements [store.Shared]. If another process forgets the page meanwhile, only a part of it
// is read. That is harmless, since the whole has then been published under the same number.
func (s *Store) ReadFirstPage(ctx context.Context, partition int, book string, visit func([]store.Use)) (number int64, err error) {
	for read := 0; ; {
		entries, err := s.partitions[partition].upkeep(ctx, book, "read", read)
		if err != nil || len(entries) == 0 {
			return number, err
		}
		for _, entry := range entries {
			page, uses, ok := readEntry(entry)
			if !ok {
				return 0, errDamagedEntry
			}
			if number != 0 && page != number {
				return number, nil
			}
			number = page
			visit(uses)
		}
		read += len(entries)
	}
}

// Inspect implements [store.Shared].
func (s *Store) Inspect(ctx context.Context, partition int) (store.Condition, error) {
	p := s.partitions[partition]
	p.inspecting.Lock()
	defer p.inspecting.Unlock()
	mark, err := p.upkeep(ctx, "", "inspect", p.seenIncident, p.seenLooks, rand.Text())
	if err != nil {
		return store.Condition{}, err
	}
	p.seenIncident, p.seenLooks = mark[1], mark[2]
	return store.Condition{Damage: store.Damage(mark[0]), Incident: mark[1]}, nil
}

// MarkWhole implements [store.Shared].
func (s *Store) MarkWhole(ctx context.Context, partition int, since store.Condition) error {
	_, err := s.partitions[partition].upkeep(ctx, "", "markWhole", since.Incident)
	return err
}

func isBilled(op *store.Op) bool {
	gates := op.BilledGates()
	for i := range gates {
		if gates[i].Bill != "" {
			return true
		}
	}
	return false
}

// An entry of a book is a stored format. It begins with what Go knows before the script runs:
//
//   - the version, the page, and the sender's key and batch number, which make the entry unique;
//   - the accounts, each a gate's bill and counter;
//   - a line for each metered gate: its operation's number and kind, its account and its amount. Unless
//     that is a check, the gate's tag and the operation's KeepMS follow.
//
// batch.lua adds the outcome: the time, the generation of each account's counter, the checks that were
// not charged, and for each other operation that changed anything, the charges that it replaced or saved.

// entryDraft is the part of an entry that Go packs. Its memory is used again for each batch.
type entryDraft struct {
	text, accounts, lines packed
	// accountKeys holds the index in KEYS of each account's counter, or 0 if that is in another partition.
	accountKeys packed
	// lastAccount holds, by the index of a key, the latest account of that counter.
	lastAccount []draftAccount
}

type draftAccount struct {
	bill   string
	number int64
}

// draftEntry follows [sender.pack], whose numbers of the keys it uses.
func (s *sender) draftEntry(page int64, ops []store.Op) {
	d := &s.entry
	d.accounts, d.lines, d.accountKeys = d.accounts[:0], d.lines[:0], d.accountKeys[:0]
	d.lastAccount = slices.Grow(d.lastAccount[:0], len(s.keys.names)+1)[:len(s.keys.names)+1]
	clear(d.lastAccount)
	accounts := int64(0)
	for i := range ops {
		op := &ops[i]
		for j, gates := 0, op.BilledGates(); j < len(gates); j++ {
			gate, key := &gates[j], 0
			if gate.Bill == "" {
				continue
			}
			if op.Elsewhere == nil {
				key = s.opKeys[i].counters[j]
			}
			last := &d.lastAccount[key]
			if last.bill != gate.Bill || key == 0 {
				*last = draftAccount{gate.Bill, accounts}
				d.accounts, d.accountKeys = d.accounts.text(gate.Bill).text(gate.CounterKey()), d.accountKeys.number(3, int64(key))
				accounts++
			}
			amount := gate.Amount
			if op.Kind == store.Check || op.Kind == store.SaveReceipt {
				amount += gate.Uncounted
			}
			d.lines = append(d.lines.number(3, int64(i+1)), byte(op.Kind)).number(3, last.number).number(6, amount)
			if op.Kind != store.Check {
				d.lines = d.lines.number(6, gate.Tag()).number(6, op.KeepMS)
			}
		}
	}
	d.text = append(d.text[:0], formatVersion).number(6, page).text(s.key).number(6, s.sequence).section(d.accounts).section(d.lines)
}

// readEntry returns the page of an entry, and the use that [store.AppendUse] gave the process that wrote it.
func readEntry(entry string) (page int64, uses []store.Use, ok bool) {
	r := fieldReader{rest: unpacker(entry)}
	version, page := r.number(1), r.number(6)
	_, _ = r.text(), r.number(6)
	accountList, lines, now := r.section(), r.section(), r.number(6)
	generations, unchargedList, replacedList := r.section(), r.section(), r.section()

	var accounts []store.Use
	for accountList.more() {
		use := store.Use{Bill: accountList.text(), Counter: accountList.text(), CheckedMS: now}
		if use.Generation = uint32(generations.number(3)); use.Generation != 0 {
			use.CountedMS = now
		}
		accounts = append(accounts, use)
	}
	uncharged, replaced, expiries := map[int64]bool{}, map[int64]map[int64]store.Charge{}, map[int64]int64{}
	for unchargedList.more() {
		uncharged[unchargedList.number(3)] = true
	}
	for replacedList.more() {
		op, receipt := replacedList.number(3), readReceipt(replacedList.text())
		replaced[op], expiries[op] = store.ChargesByTag(receipt.Charges), receipt.Expires
	}
	for lines.more() {
		op, kind, number := lines.number(3), store.Kind(lines.number(1)), lines.number(3)
		if number >= int64(len(accounts)) {
			return 0, nil, false
		}
		use, changed := accounts[number], !uncharged[op]
		if use.Amount = lines.number(6); kind != store.Check {
			charge, found := replaced[op][lines.number(6)]
			if savedMS := expiries[op] - lines.number(6); kind == store.SaveReceipt {
				_, changed = replaced[op]
				use.Admit(0, charge)
			} else {
				changed = found
				use.Replace(charge, savedMS)
			}
		}
		if changed && use.Amount != 0 {
			uses = append(uses, use)
		}
	}
	cutShort := r.cutShort || accountList.cutShort || lines.cutShort || generations.cutShort || unchargedList.cutShort || replacedList.cutShort
	return page, uses, version == formatVersion && !cutShort
}
