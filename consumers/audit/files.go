package audit

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// folderVersion is the version of the folder's layout and of its records.
	folderVersion = 1
	positionFile  = "position.json"
	lockFile      = "writer.lock"
	// maxOpenDays is for how many days the latest ids are kept in memory. Two are needed around midnight.
	maxOpenDays = 2
	// finishTime is how long a clean stop goes on writing the events that are waiting.
	finishTime = 2 * time.Second
)

// Files is the sink that writes one file a day. It keeps its position in the event stream in the
// same folder, and not in NATS, so a folder that is moved or restored carries on from where it was.
type Files struct {
	auditlog.Folder
	// KeepDays, unless zero, is how many whole days a file is kept after its day has ended.
	KeepDays int
	// DayBytes is the size at which a day's file keeps only totals. The default is [DefaultDayBytes].
	DayBytes int64
	Now      func() time.Time

	days        map[time.Time]*dayFile
	lastWritten feed.Position
}

type storedPosition struct {
	Version int `json:"version"`
	feed.Position
}

// errFolderInUse means that another process holds the folder's lock.
var errFolderInUse = errors.New("another audit process is writing to the folder")

// Consume implements [Sink]. If another process is writing to the folder, it waits its turn.
func (f *Files) Consume(ctx context.Context, in *Intake) error {
	var lock *flock.Flock
	err := in.retryUntilDone(ctx, func() (err error) {
		lock, err = f.open()
		return err
	})
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}
	defer lock.Close()

	ctx, cancel := context.WithCancel(ctx)
	var maintaining sync.WaitGroup
	defer maintaining.Wait()
	defer cancel()
	maintaining.Go(func() { f.maintainHourly(ctx, in.log) })

	write := func(ctx context.Context, batch []feed.Message) error { return f.write(ctx, in, batch) }
	if err := in.events.Follow(ctx, f.lastWritten, write); err != nil || !in.events.JS.Conn().IsConnected() {
		return err
	}
	// The role is stopping. A limiter in the same process has just published its last events.
	finishing, stop := context.WithTimeout(context.WithoutCancel(ctx), finishTime)
	defer stop()
	_, _ = in.events.CatchUp(finishing, new(f.lastWritten), write) // What is left is written after the next start.
	return nil
}

// write puts a batch on disk, and then stores the position of its last event.
func (f *Files) write(ctx context.Context, in *Intake, batch []feed.Message) error {
	entries := in.entries(ctx, batch)
	return in.retryUntilDone(ctx, func() error {
		written, err := f.append(entries, in.heart)
		in.written.Add(float64(written))
		if err != nil {
			return err
		}
		return f.storePosition(batch[len(batch)-1].Position)
	})
}

func (f *Files) path(name string) string { return filepath.Join(string(f.Folder), name) }

// open takes the folder's lock, which lasts until it is closed, and reads the stored position.
func (f *Files) open() (*flock.Flock, error) {
	if err := os.MkdirAll(string(f.Folder), 0o750); err != nil {
		return nil, err
	}
	lock := flock.New(f.path(lockFile), flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o640))
	locked, err := lock.TryLock()
	if !locked {
		return nil, cmp.Or(err, fmt.Errorf("%s: %w", f.Folder, errFolderInUse))
	}
	if f.lastWritten, err = f.readPosition(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func (f *Files) readPosition() (feed.Position, error) {
	var stored storedPosition
	data, err := os.ReadFile(f.path(positionFile))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return stored.Position, nil
	case err == nil && (json.Unmarshal(data, &stored) != nil || stored.Version != folderVersion):
		err = fmt.Errorf("%s is damaged, or is not of version %d", f.path(positionFile), folderVersion)
	}
	return stored.Position, err
}

// append puts the records that are new on disk, and says how many those were.
func (f *Files) append(entries []entry, heart *role.Heart) (written int, err error) {
	byDay := map[time.Time][]entry{}
	for _, e := range entries {
		day := e.Timestamp.Truncate(auditlog.Day)
		byDay[day] = append(byDay[day], e)
	}
	for day, entries := range byDay {
		if f.days[day] == nil {
			if f.days == nil || len(f.days) == maxOpenDays {
				f.days = map[time.Time]*dayFile{}
			}
			f.days[day] = &dayFile{path: f.File(day), dayBytes: cmp.Or(f.DayBytes, DefaultDayBytes)}
		}
		added, folded, err := f.days[day].append(entries)
		if err != nil {
			return written, err
		}
		written += added
		if len(folded) > 0 {
			largest := slices.MaxFunc(folded, func(a, b auditlog.Record) int { return cmp.Compare(a.Count, b.Count) })
			heart.ReportFull(role.Full{
				What: "day", Holder: cmp.Or(largest.Principal, role.TenantHolder(largest.TenantID)),
				Effect: "The day's audit file is filling. Whoever has taken most of it gets totals instead of records.",
			})
		}
	}
	return written, nil
}

// syncFolder makes the names of a folder's files last through a power cut. Windows cannot sync a folder.
func syncFolder(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

// storePosition replaces the position's file by a rename, so that a crash leaves the old or the new one.
func (f *Files) storePosition(position feed.Position) error {
	data, err := json.Marshal(storedPosition{folderVersion, position})
	if err != nil {
		return err
	}
	draft, err := os.OpenFile(f.path(positionFile+".new"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o640)
	if err != nil {
		return err
	}
	_, err = draft.Write(append(data, '\n'))
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), f.path(positionFile)); err != nil {
		return err
	}
	f.lastWritten = position
	return syncFolder(string(f.Folder))
}

func (f *Files) maintainHourly(ctx context.Context, log *zap.Logger) {
	for {
		if err := f.maintain(ctx); err != nil {
			log.Error("audit files cannot be indexed, or old ones removed", zap.Error(err))
		}
		if retry.Sleep(ctx, time.Hour) != nil {
			return
		}
	}
}

// maintain removes the days whose retention has ended, and indexes the others.
func (f *Files) maintain(ctx context.Context) error {
	days, err := f.Days()
	for _, day := range days {
		if expired := f.KeepDays > 0 && !f.Now().Before(day.AddDate(0, 0, 1+f.KeepDays)); expired {
			err = errors.Join(err, f.RemoveDay(day))
		} else {
			err = errors.Join(err, f.UpdateIndex(ctx, day))
		}
	}
	return err
}
