package main

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

const runAsServer = "EXAMPLE_MCP_TEST_SERVER"

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	if os.Getenv(runAsServer) != "" {
		main()
		return
	}
	m.Run()
}

type bearer string

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(b))
	return http.DefaultTransport.RoundTrip(r)
}

// eachTransport runs a test as the user ada of the tenant slovan.
func eachTransport(t *testing.T, test func(*testing.T, *limitertest.Weir, *mcp.ClientSession)) {
	t.Parallel()
	transports := map[string]func(*testing.T, *limitertest.Weir) mcp.Transport{
		"stdio": func(_ *testing.T, weir *limitertest.Weir) mcp.Transport {
			program := exec.Command(os.Args[0], "--nats", weir.URL, "--timeout", "1m")
			program.Env, program.Stderr = append(os.Environ(), runAsServer+"=1"), os.Stderr
			return &mcp.CommandTransport{Command: program}
		},
		"http": func(t *testing.T, weir *limitertest.Weir) mcp.Transport {
			accepted := tokenTable{}
			testenv.Must(t, accepted.add("secret:ada:slovan"))
			handler, err := newHandler(weir.Client, accepted, nil)
			testenv.Must(t, err)
			server := httptest.NewServer(handler)
			t.Cleanup(server.Close)
			return &mcp.StreamableClientTransport{Endpoint: server.URL, HTTPClient: &http.Client{Transport: bearer("secret")}}
		},
	}
	for name, transport := range transports {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			weir := limitertest.Start(t, "")
			session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport(t, weir), nil)
			testenv.Must(t, err)
			defer session.Close()
			test(t, weir, session)
		})
	}
}

func call(t *testing.T, session *mcp.ClientSession, tool string, arguments any) (text string, failed bool) {
	t.Helper()
	result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments})
	testenv.Must(t, err)
	return result.Content[0].(*mcp.TextContent).Text, result.IsError
}

func remaining(t *testing.T, weir *limitertest.Weir, check subjects.Check) int64 {
	t.Helper()
	decision, err := weir.Client.Peek(t.Context(), check)
	testenv.Must(t, err)
	return decision.Remaining
}

func TestThe61stMessageIsRefusedWithAWaitAfterWhichItSucceeds(t *testing.T) {
	eachTransport(t, func(t *testing.T, weir *limitertest.Weir, session *mcp.ClientSession) {
		hello := message{To: "bo", Text: "hello"}
		for i := range 60 {
			if text, failed := call(t, session, "send_message", hello); failed {
				t.Fatalf("message %d: %s", i+1, text)
			}
		}
		text, failed := call(t, session, "send_message", hello)
		stated := regexp.MustCompile(`Try again in (\d+) seconds`).FindStringSubmatch(text)
		if !failed || stated == nil {
			t.Fatalf("message 61: %s", text)
		}
		wait, err := time.ParseDuration(stated[1] + "s")
		testenv.Must(t, err)

		weir.Advance(wait - time.Second)
		if _, failed := call(t, session, "send_message", hello); !failed {
			t.Errorf("a message passed a second before the wait of %v was over", wait)
		}
		weir.Advance(time.Second)
		if text, failed := call(t, session, "send_message", hello); failed {
			t.Errorf("after %v: %s", wait, text)
		}
	})
}

func TestABroadcastTo500IsChargedOnce(t *testing.T) {
	eachTransport(t, func(t *testing.T, weir *limitertest.Weir, session *mcp.ClientSession) {
		notifications, err := weir.NATS.SubscribeSync(subjects.NotifyPrefix + "slovan.*")
		testenv.Must(t, err)
		tenant := subjects.Check{Resource: "any", Tenant: "slovan"}
		before := remaining(t, weir, tenant)
		fans := make([]string, 500)
		for i := range fans {
			fans[i] = fmt.Sprint("fan", i)
		}
		if text, _ := call(t, session, "broadcast", announcement{To: fans, Text: "we won"}); text != `{"recipients":500}` {
			t.Fatal(text)
		}
		told := map[string]bool{}
		for len(told) < len(fans) {
			msg, err := notifications.NextMsg(testenv.Patience)
			testenv.Must(t, err)
			var n subjects.Notification
			testenv.Must(t, json.Unmarshal(msg.Data, &n))
			if string(n.Payload) != `{"text":"we won"}` {
				t.Fatalf("got %s", msg.Data)
			}
			told[n.Recipient] = true
		}
		messages := 60 - remaining(t, weir, subjects.Check{Resource: "mcp.tool.send_message", User: "ada"})
		if calls := before - remaining(t, weir, tenant); calls != 1 || messages != 1 {
			t.Errorf("charged %d calls and %d messages, want one of each", calls, messages)
		}
	})
}

func TestASummaryIsChargedTheTokensItUsed(t *testing.T) {
	eachTransport(t, func(t *testing.T, weir *limitertest.Weir, session *mcp.ClientSession) {
		call(t, session, "summarize", document{Text: strings.Repeat("word ", 100)})
		left := remaining(t, weir, subjects.Check{Resource: "any", User: "ada", Units: map[string]int64{"tokens": 1}})
		if left != 50000-112 {
			t.Errorf("%d tokens are left, want 50000 less 112", left)
		}
	})
}
