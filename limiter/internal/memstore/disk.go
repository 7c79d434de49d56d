package memstore

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/klauspost/compress/s2"

	"github.com/weir/weir/limiter/internal/store"
)

// The file is a series of gob values of the type []record, in an S2 stream for its checksums. It begins with
// all that the store held, and each further value is what had changed at one moment. So wherever a kill cuts it
// short, a check's counters, its receipt and its bill are either all there or all missing.
//
// Every later release has to read it. Gob goes by the names of fields, also of those in the package store.
type record struct {
	Key, Tenant string
	// Expires is 0 for an entry that has been removed.
	Expires, ProtectedUntil, Worth int64
	IsQuota, Pinned                bool
	Counter                        store.Counter
	Receipt                        *store.Receipt
	Leases                         []lease

	// A record without a key changes the queue of bills: it removes some from the front, and adds some.
	BillsRemoved int
	BillsAdded   [][]byte
}

const (
	// recordsAtOnce are copied in one hold of the store's lock while the whole store is written.
	recordsAtOnce = 2048
	// slackRecords keeps the file of a small store from being written anew at every turn.
	slackRecords = 100_000
	// billBytesPerRecord is how many bytes of bills take about as much of the file as a record.
	billBytesPerRecord = 32
)

// ErrDamaged means that a file could be read only up to some point. The store has what came before it.
var ErrDamaged = errors.New("the saved counts are damaged")

// Disk keeps a copy of a store in a file, together with the bills for its counts that are not stored elsewhere
// yet. It does not read them.
type Disk struct {
	store *Store
	path  string
	lock  *flock.Flock

	mu sync.Mutex
	// file is nil until the whole store has been written, and again after a failure.
	file       *os.File
	compressor *s2.Writer
	encoder    *gob.Encoder
	// records counts those in the file.
	records int
	bills   [][]byte
}

// OpenDisk fills an empty store from a folder. Processes that are given the same folder each take a file of
// their own. With [ErrDamaged] it returns a Disk that can be used.
func OpenDisk(s *Store, dir string, now time.Time) (*Disk, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	for n := 1; ; n++ {
		name := filepath.Join(dir, strconv.Itoa(n))
		d := &Disk{store: s, path: name + ".v1", lock: flock.New(name + ".lock")}
		locked, err := d.lock.TryLock()
		if err != nil {
			return nil, err
		}
		if !locked {
			continue
		}
		if err = d.load(now.UnixMilli()); err != nil && !errors.Is(err, ErrDamaged) {
			return nil, errors.Join(err, d.lock.Close())
		}
		return d, err
	}
}

func (d *Disk) load(now int64) error {
	file, err := os.Open(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	for decoder := gob.NewDecoder(s2.NewReader(file)); ; {
		var records []record
		err := decoder.Decode(&records)
		_, unreadable := errors.AsType[*fs.PathError](err)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case unreadable:
			return err
		case err != nil:
			return fmt.Errorf("%w, or their last write was cut short: %s: %w", ErrDamaged, d.path, err)
		}
		if last := len(records) - 1; last >= 0 && records[last].Key == "" {
			d.bills = append(d.bills[min(records[last].BillsRemoved, len(d.bills)):], records[last].BillsAdded...)
			records = records[:last]
		}
		d.store.restore(records, now)
	}
}

// Bills returns those of the last save, which may have been an earlier process's.
func (d *Disk) Bills() [][]byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.bills)
}

// Save returns once the disk has the bills, and all that the store held when it was called. The bills are
// a queue: since the last call, some may have left at its front, and others joined at its end.
func (d *Disk) Save(bills [][]byte) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	changes, complete := d.store.takeChanges()
	removed := slices.IndexFunc(d.bills, func(bill []byte) bool { return len(bills) > 0 && bytes.Equal(bill, bills[0]) })
	if removed < 0 {
		removed = len(d.bills)
	}
	if added := bills[len(d.bills)-removed:]; removed+len(added) > 0 {
		changes = append(changes, record{BillsRemoved: removed, BillsAdded: added})
	}
	d.bills = bills
	switch {
	case d.file == nil || !complete || d.records > 2*(d.store.Stats().Size+weightOf(bills))+slackRecords:
		err = d.rewrite()
	case len(changes) > 0:
		err = d.append(changes)
	}
	if err != nil {
		d.closeFile()
	}
	return err
}

// rewrite replaces the file by one that has each entry once. The store goes on working meanwhile, and what it
// changes is added before the new file takes the old one's place.
func (d *Disk) rewrite() (err error) {
	d.closeFile()
	draft := d.path + ".new"
	if d.file, err = os.OpenFile(draft, os.O_CREATE|os.O_TRUNC|os.O_WRONLY, 0o600); err != nil {
		return err
	}
	defer os.Remove(draft) // After a failure, this gives the disk its room back.
	d.compressor = s2.NewWriter(d.file, s2.WriterConcurrency(1), s2.WriterBlockSize(64<<10))
	d.encoder, d.records = gob.NewEncoder(d.compressor), 0
	if err := d.store.eachRecord(d.write); err != nil {
		return err
	}
	changes, complete := d.store.takeChanges()
	if !complete {
		return errors.New("the disk cannot keep up with the changes")
	}
	if err := d.append(append(changes, record{BillsAdded: d.bills})); err != nil {
		return err
	}
	return os.Rename(draft, d.path)
}

func (d *Disk) write(records []record) error {
	for i := range records {
		d.records += 1 + weightOf(records[i].BillsAdded)
	}
	return d.encoder.Encode(records)
}

func weightOf(bills [][]byte) (records int) {
	for _, bill := range bills {
		records += len(bill) / billBytesPerRecord
	}
	return records
}

func (d *Disk) append(records []record) error {
	return errors.Join(d.write(records), d.compressor.Flush(), d.file.Sync())
}

func (d *Disk) closeFile() {
	if d.file != nil {
		d.file.Close()
		d.file = nil
	}
}

// Close saves the last changes, and leaves the file to the next process.
func (d *Disk) Close() error {
	err := d.Save(d.Bills())
	d.closeFile()
	return errors.Join(err, d.lock.Close())
}

// record returns a copy that shares no memory which the store changes.
func (e *entry) record() record {
	r := record{Key: e.key}
	if e.receipt != nil {
		r.Receipt = new(*e.receipt)
	}
	if e.weight == 0 {
		return r
	}
	r.Tenant, r.IsQuota, r.Pinned = e.owner.tenant, e.owner.hasQuotas, e.pinned
	r.Expires, r.ProtectedUntil, r.Worth = e.expires, e.protectedUntil, e.worth
	r.Counter = e.counter
	r.Counter.Log = slices.Clone(e.counter.Log)
	if e.leases != nil {
		for held := e.leases.order.Front(); held != nil; held = held.Next() {
			r.Leases = append(r.Leases, leaseOf(held))
		}
	}
	return r
}

// takeChanges returns what has changed since it was last called, and whether all of that was tracked.
func (s *Store) takeChanges() (records []record, complete bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	complete = s.counters.tracking && s.receipts.tracking
	records = make([]record, 0, len(s.counters.changes)+len(s.receipts.changes))
	for _, t := range []*table{s.counters, s.receipts} {
		for _, e := range t.changes {
			e.unsaved, records = false, append(records, e.record())
		}
		t.changes, t.tracking = nil, true
	}
	return records, complete
}

// eachRecord passes on every entry, and lets the store work during each call of visit. An entry that is added
// meanwhile may be left out, but is then among the changes.
func (s *Store) eachRecord(visit func([]record) error) error {
	records := make([]record, 0, recordsAtOnce)
	s.mu.Lock()
	for _, t := range []*table{s.counters, s.receipts} {
		for _, e := range t.byKey {
			if records = append(records, e.record()); len(records) < recordsAtOnce {
				continue
			}
			s.mu.Unlock()
			if err := visit(records); err != nil {
				return err
			}
			records = records[:0]
			s.mu.Lock()
		}
	}
	s.mu.Unlock()
	return visit(records)
}

// restore puts each record in the place of the entry with its key.
func (s *Store) restore(records []record, now int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range records {
		t := s.counters
		if r.Receipt != nil {
			t = s.receipts
		}
		if old := t.byKey[r.Key]; old != nil {
			t.remove(old)
		}
		s.opNumber++
		e := &entry{
			key: r.Key, owner: t.ownerOf(r.Tenant, r.IsQuota), counter: r.Counter, receipt: r.Receipt,
			protectedUntil: r.ProtectedUntil, worth: r.Worth, lastOp: s.opNumber, pinned: r.Pinned,
		}
		if r.Leases != nil {
			e.leases = newLeaseSet()
			for _, held := range r.Leases {
				e.leases.put(held)
			}
		}
		t.save(e, r.Expires, now)
	}
}
