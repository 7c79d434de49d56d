package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/retry"
)

const (
	// recoveryInterval is how often a JetStream that cannot write is checked for recovery.
	recoveryInterval = time.Second
	// minFreeBytes is how much room the disk must have before JetStream is started again. With
	// less, it would fail again at once.
	minFreeBytes = 4 << 20
)

// StorageProblem says why JetStream cannot store messages. It is nil while JetStream can.
func (b *Broker) StorageProblem() error {
	if cause := b.writeFailure.Load(); cause != nil {
		return fmt.Errorf("the embedded NATS cannot write to %s: %w", b.cfg.Dir, *cause)
	}
	return nil
}

// recoverStorage restarts JetStream once the disk accepts writes again, until ctx ends. A stream
// whose write has failed refuses every later one until it is opened anew. The rest of the server
// keeps running, so clients stay connected and checks are answered throughout.
func (b *Broker) recoverStorage(ctx context.Context) {
	for retry.Sleep(ctx, recoveryInterval) == nil {
		if !b.server.JetStreamEnabled() {
			// The server turns JetStream off by itself when it may not write to a file.
			b.writeFailure.CompareAndSwap(nil, new(errors.New("JetStream has stopped")))
		}
		if b.StorageProblem() == nil || tryWriting(b.cfg.Dir) != nil {
			continue
		}
		if err := b.restartJetStream(); err != nil {
			b.writeFailure.Store(&err)
			b.cfg.Logger.Error("could not restart JetStream; trying again", zap.Error(err))
			continue
		}
		b.cfg.Logger.Info("the disk accepts writes again, and JetStream has restarted")
	}
}

func (b *Broker) restartJetStream() error {
	if err := b.server.ShutdownJetStream(); err != nil {
		return err
	}
	// The failure is cleared before the start, so that one that happens during the start is kept.
	b.writeFailure.Store(nil)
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
