package streams

import "github.com/nats-io/nats.go/jetstream"

// IsWriteConflict says whether a write failed because another came first. A replicated bucket has a
// second code for that, and the client library does not map it to one error on every path.
func IsWriteConflict(err error) bool {
	return hasCode(err, jetstream.JSErrCodeStreamWrongLastSequence, jetstream.JSErrCodeStreamWrongLastSequenceConstant)
}
