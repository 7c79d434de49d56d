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
	"sync"
	"time"

	"github.com/gofrs/flock"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/feed"
)

const (
	// folderVersion is that of the folder's layout and of its records.
	folderVersion = 1
	positionFile  = "position.json"
	lockFile      = "writer.lock"
	// maxOpenDays is how many days' recent ids are held. Only around midnight is it more than one.
	maxOpenDays = 2
	// finishTime is how long a clean stop goes on writing the events that are waiting.
	finishTime = 2 * time.Second
)

// Files is the sink that writes one file a day. It acknowledges events by storing its position in
// the stream beside them, so a folder is complete by itself, whatever NATS remembers of it.
type Files struct {
	auditlog.Folder
	// KeepDays, unless zero, is how many whole days a file is kept after its day has ended.
	KeepDays int
	Now      func() time.Time

	days         map[time.Time]*dayFile
	acknowledged feed.Position
}

type storedPosition struct {
	Version int `json:"version"`
	feed.Position
}

// Consume implements [Sink]. If another process is writing to the folder, it waits its turn.
func (f *Files) Consume(ctx context.Context, in *Intake) error {
	var held *flock.Flock
	if in.insist(ctx, func() (err error) { held, f.acknowledged, err = f.open(); return err }) != nil {
		return nil // Only being stopped ends the wait.
	}
	defer held.Close()

	ctx, cancel := context.WithCancel(ctx)
	var pruning sync.WaitGroup
	defer pruning.Wait()
	defer cancel()
	pruning.Go(func() {
		for awake := true; awake; awake = feed.Sleep(ctx, time.Hour) {
			if err := f.prune(); err != nil {
				in.log.Error("old audit files cannot be removed", zap.Error(err))
			}
		}
	})
	write := func(ctx context.Context, batch []feed.Message) error { return f.write(ctx, in, batch) }
	if err := in.events.Follow(ctx, f.acknowledged, write); err != nil || !in.events.JS.Conn().IsConnected() {
		return err
	}
	// A limiter in this process has just published its last events.
	finishing, stop := context.WithTimeout(context.WithoutCancel(ctx), finishTime)
	defer stop()
	_, _ = in.events.CatchUp(finishing, new(f.acknowledged), write) // What is left is written after the next start.
	return nil
}

func (f *Files) write(ctx context.Context, in *Intake, batch []feed.Message) error {
	records, err := in.records(ctx, batch)
	if err != nil {
		return err
	}
	return in.insist(ctx, func() error {
		written, err := f.append(records)
		if in.written.Add(float64(written)); err != nil {
			return err
		}
		return f.acknowledge(batch[len(batch)-1].Position)
	})
}

func (f *Files) path(name string) string { return filepath.Join(string(f.Folder), name) }

// open takes the folder's lock, which lasts until it is closed.
func (f *Files) open() (*flock.Flock, feed.Position, error) {
	if err := os.MkdirAll(string(f.Folder), 0o750); err != nil {
		return nil, feed.Position{}, err
	}
	held := flock.New(f.path(lockFile), flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o640))
	if locked, err := held.TryLock(); !locked {
		return nil, feed.Position{}, cmp.Or(err, fmt.Errorf("another audit process is writing to %s", f.Folder))
	}
	after, err := f.position()
	if err != nil {
		held.Close()
	}
	return held, after, err
}

func (f *Files) position() (feed.Position, error) {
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
func (f *Files) append(records []auditlog.Record) (written int, err error) {
	byDay := map[time.Time][]auditlog.Record{}
	for _, record := range records {
		day := record.Timestamp.Truncate(auditlog.Day)
		byDay[day] = append(byDay[day], record)
	}
	for day, records := range byDay {
		if f.days[day] == nil {
			if f.days == nil || len(f.days) == maxOpenDays {
				f.days = map[time.Time]*dayFile{}
			}
			f.days[day] = &dayFile{path: f.File(day)}
		}
		added, err := f.days[day].append(records)
		if err != nil {
			return written, err
		}
		written += added
	}
	return written, nil
}

func (f *Files) acknowledge(position feed.Position) error {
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
	f.acknowledged = position
	return syncFolder(string(f.Folder))
}

func (f *Files) prune() error {
	if f.KeepDays == 0 {
		return nil
	}
	days, err := f.Days()
	for _, day := range days {
		if !f.Now().Before(day.AddDate(0, 0, 1+f.KeepDays)) {
			err = errors.Join(err, os.Remove(f.File(day)))
		}
	}
	return err
}
