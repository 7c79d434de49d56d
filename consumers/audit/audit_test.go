package audit

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/dns"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

// srvLookup stands in for DNS throughout this package's tests, so that none asks a real server.
// While it is nil, DNS is down.
var srvLookup atomic.Pointer[func() []*net.SRV]

func TestMain(m *testing.M) {
	down := &net.DNSError{Err: "server misbehaving", IsTemporary: true}
	dns.DefaultResolver.LookupTXT = func(string) ([]string, error) { return nil, down }
	dns.DefaultResolver.LookupSRV = func(_, _, _ string) (string, []*net.SRV, error) {
		if lookup := srvLookup.Load(); lookup != nil {
			return "", (*lookup)(), nil
		}
		return "", nil, down
	}
	m.Run()
}

// runningSink is a sink that consumes the event stream of a NATS server of its own.
type runningSink struct {
	Sink
	t       *testing.T
	js      jetstream.JetStream
	problem atomic.Value
}

func startNATS(t *testing.T) jetstream.JetStream {
	js, _ := jetstream.New(testenv.StartNATS(t).Connect())
	_, err := js.CreateStream(t.Context(), events.Stream(1))
	testenv.Must(t, err)
	return js
}

func run(t *testing.T, js jetstream.JetStream, sink Sink) *runningSink {
	r := &runningSink{Sink: sink, t: t, js: js}
	r.problem.Store("")
	settings, err := role.Env{NATS: js.Conn()}.WithDefaults()
	testenv.Must(t, err)
	settings.Problems = role.NewProblems(func(err error) { r.problem.Store(fmt.Sprint(err)) })
	intake := newIntake(settings)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return sink.Consume(ctx, intake)
	})
	return r
}

func filesIn(folder string) *Files { return &Files{Folder: auditlog.Folder(folder), Now: time.Now} }

func (r *runningSink) publish(kind events.Type, data string) {
	_, err := r.js.Publish(r.t.Context(), kind.Subject(), []byte(data))
	testenv.Must(r.t, err)
}

func (r *runningSink) publishHit() {
	r.publish(events.Hit, `{"id":"a","type":"hit","time":"2027-01-04T00:00:00Z","count":7,"folded":true}`)
}

func (r *runningSink) awaitHit() {
	r.t.Helper()
	testenv.Eventually(r.t, "the record", func() bool {
		page, _ := r.Search(r.t.Context(), auditlog.Query{})
		return len(page.Records) == 1 && page.Records[0].Count == 7 && page.Records[0].Folded
	})
}

func (r *runningSink) awaitProblem(piece string) {
	r.t.Helper()
	testenv.Eventually(r.t, "a problem with "+piece, func() bool { return strings.Contains(r.problem.Load().(string), piece) })
}

const noProblem = "<nil>"

func TestASinkThatCannotWriteSaysWhyAndRecovers(t *testing.T) {
	t.Parallel()
	files := filesIn(t.TempDir())
	obstacle := files.File(testenv.Epoch)
	testenv.Must(t, os.Mkdir(obstacle, 0o700))
	r := run(t, startNATS(t), files)
	r.publishHit()
	r.awaitProblem("2027-01-04.jsonl: is a directory")
	testenv.Must(t, os.Remove(obstacle))
	r.awaitProblem(noProblem)
	r.awaitHit()
}

func TestWaitingForAnotherWriterIsNoProblem(t *testing.T) {
	t.Parallel()
	js, folder := startNATS(t), t.TempDir()
	first := run(t, js, filesIn(folder))
	first.publishHit()
	first.awaitHit()

	settings, err := role.Env{NATS: js.Conn()}.WithDefaults()
	testenv.Must(t, err)
	settings.Problems = role.NewProblems(func(err error) { t.Errorf("the problem is %v", err) })
	second := newIntake(settings)
	attempts := 0
	testenv.Must(t, second.retryUntilDone(t.Context(), func() error {
		if attempts++; attempts > 1 {
			return nil
		}
		_, err := filesIn(folder).open()
		return err
	}))
	if attempts != 2 {
		t.Error("the folder was opened twice")
	}
}

func TestAFloodOfUnreadableEventsEvictsNoOtherTypes(t *testing.T) {
	t.Parallel()
	js := startNATS(t)
	r := run(t, js, filesIn(t.TempDir()))
	r.publish(events.Admin, "before")
	for range streams.SetAside.MaxBytes/maxCopyBytes + 1 {
		r.publish(events.Hit, strings.Repeat("x", maxCopyBytes))
	}
	r.publish(events.Admin, "after")
	r.publishHit()
	r.awaitHit()

	stream, err := js.Stream(t.Context(), streams.SetAside.Name)
	testenv.Must(t, err)
	state := stream.CachedInfo().State
	for sequence, want := range map[uint64]string{state.FirstSeq: "before", state.LastSeq: "after"} {
		if msg, err := stream.GetMsg(t.Context(), sequence); err != nil || string(msg.Data) != want {
			t.Errorf("the act %q is gone: %v", want, err)
		}
	}
}

func TestASetAsideStreamThatIsRefusedHoldsNothingUp(t *testing.T) {
	t.Parallel()
	js := startNATS(t)
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: streams.SetAside.Name, Subjects: []string{setAsideSubject}, MaxMsgSize: 1})
	testenv.Must(t, err)
	r := run(t, js, filesIn(t.TempDir()))
	r.publish(events.Hit, "unreadable")
	r.publishHit()
	r.awaitHit()
}

func TestMongoStartsWhileDNSIsDownAndTriesAgain(t *testing.T) {
	t.Parallel()
	sink, err := NewMongo("mongodb+srv://weir:hunter2@db.example.test/platform?srvMaxHosts=2")
	testenv.Must(t, err)
	r := run(t, startNATS(t), sink)
	r.awaitProblem("DNS gives no usable SRV record for mongodb+srv://db.example.test")
	if problem := r.problem.Load().(string); strings.Contains(problem, "hunter2") {
		t.Errorf("the password is in %q", problem)
	}
}

func TestMongoIsReachedOnceDNSIsBack(t *testing.T) {
	port := testenv.FreePort(t)
	testenv.Start(t, testenv.Program(t, "mongod"),
		"--bind_ip=127.0.0.1", "--port", port, "--dbpath", t.TempDir(), "--nounixsocket", "--wiredTigerCacheSizeGB=0.25", "--quiet",
	).AwaitListening(t, "127.0.0.1:"+port)
	// The driver wants a record's target to be within the domain of the name, which 127.0.0.1 is of this one.
	sink, err := NewMongo("mongodb+srv://db.0.0.1/?tls=false")
	testenv.Must(t, err)
	r := run(t, startNATS(t), sink)
	r.publishHit()
	r.awaitProblem("DNS")

	address, err := net.ResolveTCPAddr("tcp", "127.0.0.1:"+port)
	testenv.Must(t, err)
	srvLookup.Store(new(func() []*net.SRV { return []*net.SRV{{Target: "127.0.0.1", Port: uint16(address.Port)}} }))
	defer srvLookup.Store(nil)
	r.awaitProblem(noProblem)
	r.awaitHit()
}

func TestMongoURIs(t *testing.T) {
	t.Parallel()
	const advice = "percent-encoded"
	for uri, want := range map[string]string{
		"mongodb://weir:sec/ret@db":         advice,
		"mongodb://weir:sec@ret@db":         advice,
		"mongodb://weir:sec@ret/more@db":    advice,
		"mongodb://weir:sec@ret/a?b@db":     advice,
		"mongodb+srv://weir:sec@ret/x@db":   advice,
		"mongodb://weir:sec%ret@db":         "percent-encoding",
		"mongodb://weir:sec:ret@db":         "%3A",
		"mongodb://weir:secret":             "credentials go before it",
		"weir:secret@db":                    "must start with",
		"mongodb+srv://weir:secret@db:1":    "no port",
		"mongodb://db/?w=-1&appName=secret": "invalid option",
	} {
		_, err := NewMongo(uri)
		if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(text, "sec") || strings.Contains(text, "ret") {
			t.Errorf("%s: got %v, want %q and no secret", uri, err, want)
		}
	}
	for uri, want := range map[string]string{
		"mongodb://a,b:27018/platform?replicaSet=rs":       "platform",
		"mongodb://weir:a#b?c@db":                          "weir",
		"mongodb://weir:a%2Fb==@db/?appName=@account@":     "weir",
		"mongodb+srv://db.example.test/x?srvServiceName=y": "x",
	} {
		if sink, err := NewMongo(" " + uri + "\n"); err != nil || sink.database != want {
			t.Errorf("%s: got %+v, %v", uri, sink, err)
		}
	}
}

func TestOldDaysGoWithTheirIndexes(t *testing.T) {
	t.Parallel()
	files := filesIn(t.TempDir())
	files.KeepDays, files.Now = 2, func() time.Time { return testenv.Epoch.AddDate(0, 0, 3) }
	oneBlock := strings.Repeat(`{"timestamp":"2027-01-04T00:00:00Z"}`+"\n", 30_000)
	for _, day := range []time.Time{testenv.Epoch, testenv.Epoch.AddDate(0, 0, 1)} {
		testenv.Must(t, os.WriteFile(files.File(day), []byte(oneBlock), 0o600))
	}
	testenv.Must(t, files.UpdateIndex(t.Context(), testenv.Epoch))
	testenv.Must(t, files.maintain(t.Context()))
	indexes, err := os.ReadDir(files.path("index"))
	testenv.Must(t, err)
	if days, _ := files.Days(); len(days) != 1 || len(indexes) != 1 || indexes[0].Name() != "2027-01-05.json" {
		t.Errorf("%v and %v are left", days, indexes)
	}
}
