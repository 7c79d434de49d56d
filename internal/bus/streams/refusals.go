package streams

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// These are error codes of JetStream that its client library does not name.
const (
	codeAccountLimit        jetstream.ErrorCode = 10002
	codeNoSuitablePeers     jetstream.ErrorCode = 10005
	codeNoResources         jetstream.ErrorCode = 10023
	codeNoStorage           jetstream.ErrorCode = 10047
	codeInvalidConfig       jetstream.ErrorCode = 10052
	codeReplicasNeedCluster jetstream.ErrorCode = 10074
	codeMaxBytesRequired    jetstream.ErrorCode = 10113
	codeStreamTooLarge      jetstream.ErrorCode = 10122
)

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, api.ErrorCode)
}

// explain adds what an operator must know to mend a failure to open a stream.
func explain(err error, nc *nats.Conn, stream string, maxBytes int64, replicas int) error {
	if lacksStorage(err) && maxBytes > 0 {
		return fmt.Errorf("needs %d bytes (%d MiB) of free JetStream storage for each copy (copies: %d); "+
			"raise the server's max_file_store or the account's limits, or set --storage: %w", maxBytes, maxBytes>>20, max(replicas, 1), err)
	}
	if IsAbsent(err) {
		return fmt.Errorf("%w; enable JetStream for the account or, behind a leaf node, give its domain as --nats-domain", err)
	}
	// NATS does not answer a request that the user may not send. It only tells the connection.
	denial := nc.LastError()
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(denial, nats.ErrPermissionViolation) &&
		strings.Contains(denial.Error(), "."+stream+`"`) {
		return fmt.Errorf("%w: %w", err, denial)
	}
	return err
}

// IsAbsent says whether a call failed because the account has no JetStream in the domain that was asked.
func IsAbsent(err error) bool {
	return errors.Is(err, nats.ErrNoResponders) || hasCode(err, jetstream.JSErrCodeJetStreamNotEnabled, jetstream.JSErrCodeJetStreamNotEnabledForAccount)
}

func lacksStorage(err error) bool {
	// A cluster reports a lack of storage as a lack of servers on which to place the stream.
	return hasCode(err, codeNoStorage, codeNoResources, codeAccountLimit, codeStreamTooLarge) ||
		(hasCode(err, codeNoSuitablePeers) && strings.Contains(err.Error(), "insufficient storage"))
}

// IsWriteConflict says whether a write failed because another came first. A replicated bucket has a
// second code for that, and the client library does not map it to one error on every path.
func IsWriteConflict(err error) bool {
	return hasCode(err, jetstream.JSErrCodeStreamWrongLastSequence, jetstream.JSErrCodeStreamWrongLastSequenceConstant)
}
