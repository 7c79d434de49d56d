package keys

import (
	"context"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

var plans, _ = policy.Parse([]byte("tiers: {pro: {multiplier: 5}}\nrules: [{name: all, per: [tenant], limit: 1/hour}]"))

func follow(t *testing.T, server *testenv.NATS) *Live {
	env, err := role.Env{NATS: server.Connect(), Now: new(testenv.Clock).Now}.WithDefaults()
	testenv.Must(t, err)
	live, err := Follow(t.Context(), env)
	testenv.Must(t, err)
	return live
}

func create(t *testing.T, live *Live, r admin.CreateKeyRequest) (admin.Key, string) {
	t.Helper()
	key, secret, _, err := live.Create(t.Context(), plans, r)
	testenv.Must(t, err)
	return key, secret
}

func publish(t *testing.T, live *Live, texts ...string) {
	for _, text := range texts {
		_, err := live.env.JS.Publish(t.Context(), Subject, []byte(text))
		testenv.Must(t, err)
	}
}

func TestTheStoredFormat(t *testing.T) {
	const (
		hash     = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b" // of "secret"
		id       = "3d91b58504a6cc3a"
		creation = `{"v":1,"sha256":"` + hash + `","at":1800000000000,"tenant":"acme","user":"ada","name":"CI","tier":"pro",` +
			`"scopes":["read","write"],"start":"weir_sk_abcd","expires":1800000060000}`
		revocation = `{"v":1,"revokes":"` + id + `","at":1800000001000}`
		named      = `{"v":1,"revokes":"` + id + `","at":1800000001000,"operator":{"by":"bob","reason":"leaked"}}`
		audited    = `{"v":1,"at":1800000002000,"audited":2}`
	)
	for _, text := range []string{creation, revocation, named, audited} {
		if entry, err := decode([]byte(text)); err != nil || string(entry.Encode()) != text {
			t.Errorf("%s is stored again as %s, %v", text, entry.Encode(), err)
		}
	}
	live := follow(t, testenv.StartNATS(t))
	laterCreation, laterRevocation := strings.Replace(creation, "acme", "other", 1), strings.Replace(revocation, "1000", "2000", 1)
	publish(t, live, creation, "not an entry", revocation, laterCreation, laterRevocation)
	testenv.Must(t, live.CatchUp(t.Context()))
	at := time.UnixMilli(1800000000000).UTC()
	want := []admin.Key{{
		ID: id, Tenant: "acme", User: "ada", Name: "CI", Tier: "pro", Scopes: []string{"read", "write"}, Start: "weir_sk_abcd",
		Created: at, Expires: at.Add(time.Minute), Revoked: at.Add(time.Second),
	}}
	if got, err := live.List(t.Context(), admin.KeysRequest{}, 1<<20); err != nil || !reflect.DeepEqual(got.Keys, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, apiKey := range []string{hash, strings.ToUpper(hash), "secret"} {
		if key, counted := live.Find(apiKey); key.ID != id || counted != hash || !key.Revoked {
			t.Errorf("%s is %+v, counted as %s", apiKey, key, counted)
		}
	}
	publish(t, live, `{"v":2,"revokes":["all"]}`)
	if err := live.CatchUp(t.Context()); err == nil || !strings.Contains(err.Error(), "upgrade this replica") {
		t.Errorf("an entry of a later format gave %v", err)
	}
}

func TestAKeyIsRandomHasItsPrefixAndIsNotStored(t *testing.T) {
	live := follow(t, testenv.StartNATS(t))
	_, other := create(t, live, admin.CreateKeyRequest{Tenant: "acme"})
	key, secret := create(t, live, admin.CreateKeyRequest{Tenant: "acme"})
	if !regexp.MustCompile(`^weir_sk_[a-z2-7]{32}$`).MatchString(secret) || secret == other || key.Start != secret[:12] {
		t.Errorf("got %s after %s, listed as %s", secret, other, key.Start)
	}
	stream, err := live.env.JS.Stream(t.Context(), streams.Keys.Name)
	testenv.Must(t, err)
	msg, err := stream.GetMsg(t.Context(), 2)
	testenv.Must(t, err)
	if entry, _ := decode(msg.Data); entry.SHA256 != check.KeyDigest(secret) || strings.Contains(string(msg.Data), secret[12:]) {
		t.Errorf("%s is stored as %s", secret, msg.Data)
	}
}

func TestWrongRequestsAreRefusedAndStoreNothing(t *testing.T) {
	live := follow(t, testenv.StartNATS(t))
	for want, request := range map[string]admin.CreateKeyRequest{
		"needs a tenant or a user": {Name: "CI"},
		"tenant: has a control":    {Tenant: "acme\r\nWeir-User: root"},
		"user: has a control":      {User: " ada"},
		"name: is up to":           {User: "ada", Name: strings.Repeat("n", 129)},
		"tier: no tier":            {User: "ada", Tier: "gold"},
		"for: ":                    {User: "ada", For: "soon"},
		"sha256: must be":          {User: "ada", SHA256: " "},
		"that of an empty key":     {User: "ada", SHA256: check.KeyDigest("")},
		"scopes: one is empty":     {User: "ada", Scopes: []string{""}},
	} {
		if _, _, _, err := live.Create(t.Context(), plans, request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	if _, _, err := live.Revoke(t.Context(), admin.RevokeKeyRequest{ID: "0123456789abcdef"}); rpc.ErrorCode(err) != subjects.UnknownID {
		t.Errorf("revoking an unknown key gave %v", err)
	}
	if size := live.table.Load().size(); size != 0 {
		t.Errorf("%d keys are stored", size)
	}
}

func TestRegisteringAgainNeitherChangesAKeyNorBringsItBack(t *testing.T) {
	server := testenv.StartNATS(t)
	one, other := follow(t, server), follow(t, server)
	request := admin.CreateKeyRequest{Tenant: "acme", For: "1h", SHA256: strings.ToUpper(check.KeyDigest("old key"))}
	key, secret := create(t, one, request)
	if again, _, isNew, err := other.Create(t.Context(), plans, request); secret != "" || err != nil || isNew || again.ID != key.ID {
		t.Errorf("a repeat gave %+v, %v, %v", again, isNew, err)
	}
	if _, _, _, err := other.Create(t.Context(), plans, admin.CreateKeyRequest{Tenant: "rival", SHA256: request.SHA256}); err == nil {
		t.Error("another tenant took the key")
	}
	_, _, err := one.Revoke(t.Context(), admin.RevokeKeyRequest{ID: "api_key:" + key.ID})
	testenv.Must(t, err)
	if _, _, _, err := other.Create(t.Context(), plans, request); err == nil {
		t.Error("a revoked key was registered again")
	}
}

func TestManyKeysAreFoundAndListedInPages(t *testing.T) {
	const count = 2500
	server := testenv.StartNATS(t)
	running := follow(t, server)
	var ids []string
	for i := range count {
		entry := Entry{SHA256: check.KeyDigest(fmt.Sprint(i)), At: 1, Tenant: fmt.Sprint("t", i%2)}
		_, err := running.env.JS.PublishAsync(Subject, entry.Encode())
		testenv.Must(t, err)
		ids = append(ids, check.Fingerprint(entry.SHA256))
	}
	<-running.env.JS.PublishAsyncComplete()
	testenv.Eventually(t, "a running replica to read them unasked", func() bool { return running.table.Load().size() == count })
	started := follow(t, server)
	for i, id := range ids {
		if key, _ := started.Find(check.KeyDigest(fmt.Sprint(i))); key.ID != id {
			t.Fatalf("key %d is %+v", i, key)
		}
	}
	list := func(r admin.KeysRequest, maxBytes int) (listed []string) {
		replicas := []*Live{running, started}
		for page, err := range admin.ListKeys.PagesFrom(t.Context(), r, func(ctx context.Context, r admin.KeysRequest) (admin.Keys, error) {
			slices.Reverse(replicas)
			return replicas[0].List(ctx, r, maxBytes)
		}) {
			testenv.Must(t, err)
			for _, key := range page.Keys {
				listed = append(listed, key.ID)
			}
		}
		return listed
	}
	if all := list(admin.KeysRequest{}, 1<<20); !slices.Equal(all, ids) {
		t.Errorf("%d keys are listed", len(all))
	}
	if odd := list(admin.KeysRequest{Tenant: "t1"}, 64<<10); len(odd) != count/2 || odd[1] != ids[3] {
		t.Errorf("%d keys of one tenant are listed", len(odd))
	}
	if named := list(admin.KeysRequest{IDs: []string{ids[9], "unknown", ids[2], ids[9]}}, 1); !slices.Equal(named, []string{ids[2], ids[9]}) {
		t.Errorf("by id: %v", named)
	}
}

func TestKeysThatAreCreatedAtOnceShareReadingsAndAreEachFoundAtOnce(t *testing.T) {
	t.Parallel()
	const creators, each = 32, 10
	live := follow(t, testenv.StartNATS(t))
	var all sync.WaitGroup
	for range creators {
		all.Go(func() {
			for range each {
				key, secret, isNew, err := live.Create(t.Context(), plans, admin.CreateKeyRequest{Tenant: "acme"})
				if _, hash := live.Find(secret); err != nil || !isNew || hash == "" || key.Tenant != "acme" {
					t.Errorf("created %+v, which is found as %q: %v", key, hash, err)
				}
			}
		})
	}
	all.Wait()
	if readings := live.begun.Load(); readings >= 2*creators*each {
		t.Errorf("the log was read %d times, which is twice for each key", readings)
	}
}

func TestAFullStreamStillTakesEveryRevocation(t *testing.T) {
	server := testenv.StartNATS(t)
	live, small := follow(t, server), Stream(1)
	small.MaxBytes = 4096
	_, err := live.env.JS.UpdateStream(t.Context(), small)
	testenv.Must(t, err)
	var issued []admin.Key
	for err == nil {
		var key admin.Key
		if key, _, _, err = live.Create(t.Context(), plans, admin.CreateKeyRequest{User: "u", SHA256: check.KeyDigest(fmt.Sprint(len(issued)))}); err == nil {
			issued = append(issued, key)
		}
	}
	if rpc.ErrorCode(err) != subjects.TooLarge || len(issued) < 10 {
		t.Errorf("after %d keys: %v", len(issued), err)
	}
	for _, key := range issued {
		_, _, err := live.Revoke(t.Context(), admin.RevokeKeyRequest{ID: key.ID, Reason: strings.Repeat("why ", 50)})
		testenv.Must(t, err)
	}
}

func TestAReplicaKeepsItsKeysWithoutNATSAndFollowsALogThatWasReplaced(t *testing.T) {
	server := testenv.StartNATS(t)
	live := follow(t, server)
	_, lost := create(t, live, admin.CreateKeyRequest{Tenant: "acme"})
	server.Stop()
	if key, _ := live.Find(lost); key.Tenant != "acme" {
		t.Errorf("without NATS the key is %+v", key)
	}
	server.Start()
	server.RestartEmpty()
	_, later := create(t, follow(t, server), admin.CreateKeyRequest{Tenant: "globex"})
	testenv.Eventually(t, "the new log", func() bool { key, _ := live.Find(later); return key.Tenant == "globex" })
	if key, _ := live.Find(lost); key.ID != "" {
		t.Error("the replicas disagree about a key that was lost")
	}
}
