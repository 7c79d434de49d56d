package client_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

// These stand for what an application already has.
var ctx = context.Background()

// timeout is long so that a busy machine cannot change the output. An application would use a second.
const timeout = time.Minute

func askModel(context.Context) (tokens int64) { return 1200 }

func push(context.Context) { fmt.Println("pushing events") }

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	natsURL := service.URL

	nc, err := nats.Connect(natsURL, nats.MaxReconnects(-1))
	must(err)
	defer nc.Close()
	weir, err := client.New(nc, client.Config{Timeout: timeout})
	must(err)
	for range 2 {
		decision, err := weir.Check(ctx, subjects.Check{Resource: "data-export", User: "ada", Tenant: "slovan"})
		must(err)
		if decision.Allowed {
			fmt.Println("allowed")
		} else {
			fmt.Println(decision.Reason, "for", decision.RetryAfterMS, "ms")
		}
	}
	// Output:
	// allowed
	// limited for 3600000 ms
}

func ExampleClient_Reserve() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir := service.Client

	reservation, err := weir.Reserve(ctx, subjects.Check{Resource: "ask", User: "ada", Units: map[string]int64{"tokens": 4000}})
	must(err)
	if reservation.Decision.Allowed {
		used := askModel(ctx)
		must(reservation.Settle(ctx, client.Usage{Units: map[string]int64{"tokens": used}}))
	}

	now, err := weir.Peek(ctx, subjects.Check{Resource: "ask", User: "ada", Units: map[string]int64{"tokens": 0}})
	must(err)
	fmt.Println(reservation.Decision.Remaining, "tokens left after reserving, and", now.Remaining, "after settling")
	// Output: 46000 tokens left after reserving, and 48800 after settling
}

func ExampleClient_Acquire() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir := service.Client

	lease, err := weir.Acquire(ctx, subjects.Check{Resource: "sse", User: "ada"})
	must(err)
	defer lease.Release()
	if lease.Decision.Allowed {
		push(lease.Context()) // The context ends if the lease is lost.
	}
	fmt.Println(lease.Decision.Remaining, "more streams may be opened")
	// Output:
	// pushing events
	// 9 more streams may be opened
}

// Weir needs no client library.
func Example_plainNATS() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	nc := service.NATS

	reply, err := nc.Request("ratelimit.v1.check", []byte(`{"resource": "data-export", "user": "ada"}`), timeout)
	if err != nil {
		return // Weir cannot be reached. Log that, and let the call through.
	}
	var answer struct {
		Allowed bool
		Error   *struct{ Message string }
	}
	must(json.Unmarshal(reply.Data, &answer))
	if answer.Error != nil {
		log.Print("the check is wrong: ", answer.Error.Message)
	}
	fmt.Println("go ahead:", answer.Allowed)
	// Output: go ahead: true
}

func pay(context.Context) { fmt.Println("paying") }

func ExampleClient_Wait() {
	t, end := testenv.ForExample()
	defer end()
	weir := limitertest.Start(t, "rules: [{name: payments, match: {resource: pay}, per: [], limit: 80/second, wait: 30s}]").Client

	decision, err := weir.Wait(ctx, subjects.Check{Resource: "pay"})
	must(err)
	if decision.Allowed {
		pay(ctx)
	}
	// Output: paying
}
