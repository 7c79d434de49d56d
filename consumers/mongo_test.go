package consumers_test

import (
	"context"
	"testing"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

// mongod is a real server. It keeps its address and its data when it is restarted.
type mongod struct {
	*testenv.Process
	t                 *testing.T
	uri, port, folder string
}

func startMongo(t *testing.T) *mongod {
	t.Helper()
	m := &mongod{t: t, port: testenv.FreePort(t), folder: t.TempDir()}
	m.uri = "mongodb://127.0.0.1:" + m.port + "/platform"
	m.start()
	return m
}

func (m *mongod) start() {
	m.t.Helper()
	m.Process = testenv.Start(m.t, testenv.Program(m.t, "mongod"),
		"--bind_ip=127.0.0.1", "--port", m.port, "--dbpath", m.folder, "--nounixsocket", "--wiredTigerCacheSizeGB=0.25", "--quiet")
	m.AwaitListening(m.t, "127.0.0.1:"+m.port)
}

func TestMongoIsWaitedForAndSharedWithThePlatform(t *testing.T) {
	t.Parallel()
	server, d := startMongo(t), deploy(t, "")
	client, err := mongo.Connect(options.Client().ApplyURI(server.uri))
	testenv.Must(t, err)
	defer client.Disconnect(context.Background()) //nolint:errcheck // The test is over.
	collection := client.Database("platform").Collection("auditLog")
	_, err = collection.InsertOne(t.Context(), bson.M{"action": "admin", "timestamp": testenv.Epoch, "note": "the platform's own"})
	testenv.Must(t, err)

	auditRole := d.startAudit(audit.Config{MongoURI: server.uri})
	d.publishHits("a")
	d.expectIDs("a")
	document, err := collection.FindOne(t.Context(), bson.M{"id": "a"}).Raw()
	testenv.Must(t, err)
	expectGolden(t, "mongo-version1.json", document.String()+"\n")
	auditRole.awaitMetric("weir_audit_records_total 1")

	server.Kill()
	d.publishHits("b", "a", "c")
	auditRole.awaitMetric("weir_audit_sink_up 0")
	auditRole.stop()
	server.start()
	for range 2 {
		d.startAudit(audit.Config{MongoURI: server.uri})
	}
	d.publishHits("d")
	poll(t, "four records, beside the platform's", func() bool {
		count, _ := collection.CountDocuments(t.Context(), bson.M{})
		return count == 5
	})
	d.expectIDs("a b c d")

	// The first of these is a record of the first release, which has no principal.
	_, err = collection.InsertMany(t.Context(), []bson.M{
		{"_id": "e", "id": "e", "action": "rate_limited", "timestamp": testenv.Epoch, "count": 1, "personId": "ada", "rule": "old"},
		{"_id": "f", "id": "f", "action": "admin", "timestamp": testenv.Epoch, "count": 1, "addressFingerprint": events.AddressFingerprint("::1")},
	})
	testenv.Must(t, err)
	expectEqual(t, ids(d.search(auditlog.Query{Principal: "user:ada"})), "a b c d e")
	expectEqual(t, ids(d.search(auditlog.Query{Principal: "::1"})), "f")
	expectEqual(t, ids(d.search(auditlog.Query{Rule: "old"})), "e")
}
