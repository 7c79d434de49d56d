package testenv

import (
	"net"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"
)

// Redis is a real redis-server that keeps nothing on disk. It keeps its address when it is restarted.
type Redis struct {
	*Process
	URL     string
	Address string
	Client  *redis.Client

	t    testing.TB
	args []string
}

// StartRedis starts a server with further command-line settings.
func StartRedis(t testing.TB, settings ...string) *Redis {
	t.Helper()
	r := &Redis{t: t, Address: FreeAddress(t)}
	r.URL = "redis://" + r.Address
	r.args = slices.Concat(settings, []string{"--bind", "127.0.0.1", "--port", r.Port(), "--save", ""})
	r.Start()
	r.Client = redis.NewClient(&redis.Options{Addr: r.Address})
	t.Cleanup(func() { r.Client.Close() })
	return r
}

// Port is the port that the server listens on.
func (r *Redis) Port() string {
	_, port, _ := net.SplitHostPort(r.Address) // A listener's address always splits.
	return port
}

// Start starts a killed server again, empty.
func (r *Redis) Start() {
	r.t.Helper()
	r.Process = Start(r.t, Program(r.t, "redis-server"), r.args...)
	r.AwaitListening(r.t, r.Address)
}
