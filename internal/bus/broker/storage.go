package broker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
)

const (
	// floorInterval is how often the disk's free room is read, and recoveryInterval how often a JetStream whose
	// write has failed is checked for recovery.
	floorInterval, recoveryInterval = 100 * time.Millisecond, time.Second
	// maxFloor is the free room below which JetStream takes no new messages. A small disk's floor is an eighth of it.
	maxFloor = 128 << 20
	// minFreeBytes is how much room the disk must have before JetStream is started again. With
	// less, it would fail again at once.
	minFreeBytes = 4 << 20
)

// StorageProblem says why JetStream cannot store messages. It is nil while JetStream can.
func (b *Broker) StorageProblem() error {
	if cause := cmp.Or(b.writeFailure.Load(), b.belowFloor.Load()); cause != nil {
		return fmt.Errorf("the embedded NATS cannot write to %s: %w", b.cfg.Dir, *cause)
	}
	return nil
}

// watchStorage keeps JetStream from filling the disk, and brings it back if something else has, until ctx ends.
func (b *Broker) watchStorage(ctx context.Context) {
	floorTicks, recoveryTicks := time.Tick(floorInterval), time.Tick(recoveryInterval)
	for {
		select {
		case <-ctx.Done():
			return
		case <-floorTicks:
		case <-recoveryTicks:
			b.recoverFromFailedWrite()
		}
		b.keepFloor()
	}
}

// keepFloor has JetStream refuse new messages while the disk is nearly full. Unlike a write that fails, that leaves
// every stream whole: it can still be read, and messages can be deleted or expire.
func (b *Broker) keepFloor() {
	free, total, err := diskSpace(b.cfg.Dir)
	floor, wasBelow := min(total/8, maxFloor), b.belowFloor.Load() != nil
	if wasBelow {
		floor += floor / 4 // Otherwise the first few writes would stop it again.
	}
	isBelow := err == nil && free < floor
	if isBelow == wasBelow {
		return
	}
	var limits map[string]server.JetStreamAccountLimits
	var problem *error
	if isBelow {
		limits = map[string]server.JetStreamAccountLimits{"": {MaxStore: 1, MaxMemory: -1, MaxStreams: -1, MaxConsumers: -1, MaxAckPending: -1}}
		problem = new(fmt.Errorf("no space left but the last %d MiB, which it leaves free", floor>>20))
	}
	if b.server.GlobalAccount().UpdateJetStreamLimits(limits) != nil {
		return // JetStream has stopped, and writes nothing.
	}
	b.belowFloor.Store(problem)
	if isBelow {
		b.cfg.Logger.Error("JetStream refuses new messages until the disk has more room", zap.Error(b.StorageProblem()))
	} else {
		b.cfg.Logger.Info("the disk has room, and JetStream takes new messages again")
	}
}

// recoverFromFailedWrite restarts JetStream if the disk accepts writes again. A stream
// whose write has failed refuses every later one until it is opened anew. The rest of the server
// keeps running, so clients stay connected and checks are answered throughout.
func (b *Broker) recoverFromFailedWrite() {
	if !b.server.JetStreamEnabled() {
		// The server turns JetStream off by itself when it may not write to a file.
		b.writeFailure.CompareAndSwap(nil, new(errors.New("JetStream has stopped")))
	}
	if b.writeFailure.Load() == nil || tryWriting(b.cfg.Dir) != nil {
		return
	}
	if err := b.restartJetStream(); err != nil {
		b.writeFailure.Store(&err)
		b.cfg.Logger.Error("could not restart JetStream; trying again", zap.Error(err))
		return
	}
	b.cfg.Logger.Info("the disk accepts writes again, and JetStream has restarted")
}

func (b *Broker) restartJetStream() error {
	if err := b.server.ShutdownJetStream(); err != nil {
		return err
	}
	// The failure is cleared before the start, so that one that happens during the start is kept.
	b.writeFailure.Store(nil)
	b.belowFloor.Store(nil) // JetStream starts without the limit that keeps the floor.
	config := b.jetStream
	config.StoreDir = b.cfg.Dir // The server appended a subfolder to it, and would do so again.
	return b.server.EnableJetStream(&config)
}

// tryWriting writes minFreeBytes to a file in dir, and removes it. The bytes are random so that a
// file system that compresses needs the room too.
func tryWriting(dir string) error {
	file, err := os.Create(filepath.Join(dir, "write-test"))
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, rand.Reader, minFreeBytes)
	return errors.Join(err, file.Sync(), file.Close(), os.Remove(file.Name()))
}
