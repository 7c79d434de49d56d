package limiter_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestWithoutRedisARestartKeepsCountsIDsBlocksAndLeases(t *testing.T) {
	t.Parallel()
	d := deploy(t, `rules:
  - {name: export, match: {resource: export}, per: user, limit: 1/hour}
  - {name: login, match: {resource: login}, per: user, limit: 1/second, block: 1h}
  - {name: tokens, match: {resource: chat}, per: user, unit: tokens, algorithm: fixed_window, limit: 50000/day, meter: true}
  - {name: streams, match: {resource: stream}, per: user, algorithm: concurrency, limit: 1, ttl: 1h}
`, func(d *deployment) { d.config.Dir = t.TempDir() })
	const reservation = `{"resource":"chat","user":"ada","id":"1","units":{"tokens":50000}}`
	d.admit(1, by("ada", "export"))
	d.admit(1, by("ada", "login"))
	d.expect("check", by("ada", "login"), refused)
	d.admit(1, reservation)
	d.expect("lease.acquire", `{"resource":"stream","user":"ada","id":"1"}`, allowed)

	d.stop()
	d.at(time.Minute)
	d.addReplica()

	for check, subject := range map[string]string{
		by("ada", "export"): "check", by("ada", "login"): "check", `{"resource":"chat","user":"ada","units":{"tokens":1}}`: "check",
		`{"resource":"stream","user":"ada","id":"2"}`: "lease.acquire",
	} {
		if got := d.decide(subject, check); got.Reason != subjects.Limited && got.Reason != subjects.Blocked {
			t.Errorf("%s got %+v", check, got)
		}
	}
	var reply struct{ Settled bool }
	testenv.Must(t, json.Unmarshal([]byte(d.send("settle", settle(reservation, `"units":{"tokens":100}`))), &reply))
	if left := d.decide("check", `{"resource":"chat","user":"ada","units":{"tokens":1}}`).Remaining; !reply.Settled || left != 49_899 {
		t.Errorf("settled: %v, with %d left", reply.Settled, left)
	}
}
