package client_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// What an application already has.
var (
	ctx      context.Context
	nc       *nats.Conn
	weir     *client.Client
	askModel func(context.Context) (tokens int64)
	push     func(context.Context)
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	nc, err := nats.Connect(nats.DefaultURL, nats.MaxReconnects(-1))
	must(err)
	weir, err := client.New(nc, client.Config{})
	must(err)
	decision, err := weir.Check(ctx, subjects.Check{Resource: "data-export", User: "ada", Tenant: "slovan"})
	must(err)
	if !decision.Allowed {
		fmt.Println(decision.Reason, "for", decision.RetryAfterMS, "ms")
	}
}

func ExampleClient_Reserve() {
	reservation, err := weir.Reserve(ctx, subjects.Check{Resource: "ask", User: "ada", Units: map[string]int64{"tokens": 4000}})
	must(err)
	if reservation.Decision.Allowed {
		must(reservation.Settle(ctx, client.Usage{Units: map[string]int64{"tokens": askModel(ctx)}}))
	}
}

func ExampleClient_Acquire() {
	lease, err := weir.Acquire(ctx, subjects.Check{Resource: "sse", User: "ada"})
	must(err)
	defer lease.Release()
	if lease.Decision.Allowed {
		push(lease.Context()) // The context ends if the lease is lost.
	}
}

// Weir needs no client library.
func Example_plainNATS() {
	reply, err := nc.Request("ratelimit.v1.check", []byte(`{"resource": "data-export", "user": "ada"}`), time.Second)
	if err != nil {
		return // Weir cannot be reached: let the call through, and log it.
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
}
