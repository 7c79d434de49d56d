package testenv

import (
	"testing"

	"go.uber.org/goleak"
)

// RunAndFindLeaks runs a package's tests, and fails them if a goroutine is left running. It ends the process.
//
// Now and then a NATS server that is shut down leaves the file store of a stream open. Those two
// goroutines belong to the test's server and not to Weir, so they are ignored.
func RunAndFindLeaks(m *testing.M, options ...goleak.Option) {
	const server = "github.com/nats-io/nats-server/v2/server"
	goleak.VerifyTestMain(m, append(options,
		goleak.IgnoreAnyFunction(server+".(*fileStore).flushStreamStateLoop"),
		goleak.IgnoreAnyFunction(server+"/ats.Register.func1"),
	)...)
}
