package docker_test

import (
	"regexp"
	"slices"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/testenv"
)

func natsOptions(t *testing.T) *server.Options {
	for _, variable := range regexp.MustCompile(`NATS_\w+_PASSWORD`).FindAll(read(t, "nats.conf"), -1) {
		t.Setenv(string(variable), "unused")
	}
	options, err := server.ProcessConfigFile("nats.conf")
	testenv.Must(t, err)
	return options
}

func TestNATSDropsAFrozenReplicaAsSoonAsTheEmbeddedOneDoes(t *testing.T) {
	if o := natsOptions(t); o.PingInterval != broker.PingInterval || o.MaxPingsOut != broker.MaxPingsOut {
		t.Errorf("ping_interval is %s and ping_max is %d", o.PingInterval, o.MaxPingsOut)
	}
}

func TestAcksAndFlowControlAreAllowedInBothFormsOrInNeither(t *testing.T) {
	streams := regexp.MustCompile(`\b(WEIR_[A-Z_]+|KV_\w+)`).FindAllString(string(read(t, "nats.conf")), -1)
	granted := 0
	for _, user := range natsOptions(t).Users {
		may := func(subject string) bool {
			return slices.ContainsFunc(user.Permissions.Publish.Allow, func(allowed string) bool { return server.SubjectMatchesFilter(subject, allowed) })
		}
		for _, stream := range streams {
			for short, long := range map[string]string{
				"$JS.ACK." + stream + ".consumer.1.2.3.4.5": "$JS.ACK._.account." + stream + ".consumer.1.2.3.4.5",
				"$JS.FC." + stream + ".consumer.id":         "$JS.FC._.account." + stream + ".consumer.id",
			} {
				if may(short) != may(long) {
					t.Errorf("%s may publish on only one of %s and %s", user.Username, short, long)
				}
				if may(long) {
					granted++
				}
			}
			if other := "$JS.ACK.OTHER.consumer." + stream + ".2.3.4.5"; may(other) {
				t.Errorf("%s may acknowledge another stream's message on %s", user.Username, other)
			}
		}
	}
	if granted == 0 {
		t.Error("no user may acknowledge anything")
	}
}

func TestReplicasMayHandEachOtherMCPCalls(t *testing.T) {
	connect := startWithPermissions(t, true)
	for _, c := range []struct{ user, inbox, subject string }{
		{"caller", "_INBOX", "ratelimit.v1.round.a"}, {"gateway", "_WEIR.gateway", "ratelimit.v1.internal.round.a"},
	} {
		holder := connect(c.user, c.inbox)
		_, err := holder.QueueSubscribe(c.subject, "replicas", func(request *nats.Msg) { _ = request.Respond([]byte("call")) })
		testenv.Must(t, err)
		testenv.Must(t, holder.Flush())
		if answer, err := connect(c.user, c.inbox).Request(c.subject, nil, testenv.Patience); err != nil || string(answer.Data) != "call" {
			t.Errorf("%s got %v, %v", c.user, answer, err)
		}
	}
}
