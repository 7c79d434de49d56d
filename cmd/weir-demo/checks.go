package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// runawayUser is the script that earns the first alert.
const runawayUser = "import-script"

var (
	getPerson     = subjects.Check{Service: "registry-mcp", Operation: "read", Resource: "mcp.tool.get_person"}
	searchPeople  = subjects.Check{Service: "registry-mcp", Operation: "search", Resource: "mcp.tool.search_people"}
	listActivity  = subjects.Check{Service: "activity-mcp", Operation: "read", Resource: "mcp.tool.list_activities"}
	createComment = subjects.Check{Service: "activity-mcp", Operation: "write", Resource: "mcp.tool.create_comment"}
	readInbox     = subjects.Check{Service: "courier-mcp", Operation: "read", Resource: "mcp.tool.read_inbox"}
	sendMessage   = subjects.Check{Service: "courier-mcp", Operation: "write", Resource: "mcp.tool.send_message"}
	login         = subjects.Check{Service: "auth", Resource: "auth.login"}

	// everyday is what members do, with the commoner calls listed more often.
	everyday = []subjects.Check{getPerson, getPerson, getPerson, searchPeople, listActivity, listActivity, listActivity, readInbox, sendMessage}
)

// checks is four clubs' members, and a few callers that overdo it. Addresses are those kept for documentation.
func (p platform) checks() []activity {
	member := func(tenant string) func() subjects.Check {
		return func() subjects.Check {
			check, n := everyday[rand.N(len(everyday))], 1+rand.N(200)
			check.Tenant, check.User, check.IP = tenant, fmt.Sprintf("%s-%d", tenant, n), fmt.Sprint("192.0.2.", n)
			return check
		}
	}
	caller := func(check subjects.Check, tenant, user string, scopes ...string) func() subjects.Check {
		check.Tenant, check.User, check.Scopes = tenant, user, scopes
		return func() subjects.Check { return check }
	}
	visitor := func(network string, addresses int) func() subjects.Check {
		return func() subjects.Check {
			check := login
			check.IP = fmt.Sprint(network, 1+rand.N(addresses))
			return check
		}
	}
	return []activity{
		{perSecond: 26, swing: 0.4, period: 47 * time.Second, do: p.check(member("slovan"))},
		{perSecond: 14, swing: 0.6, period: 19 * time.Second, do: p.check(member("spartak"))},
		{perSecond: 9, swing: 0.3, period: 29 * time.Second, do: p.check(member("tatran"))},
		{perSecond: 5, swing: 0.5, period: 13 * time.Second, do: p.checkOverHTTP(member("dukla"))},
		{perSecond: 3, swing: 0.5, period: 23 * time.Second, do: p.check(visitor("192.0.2.", 200))},

		{perSecond: 14, swing: 0.9, period: 37 * time.Second, do: p.check(caller(createComment, "slovan", runawayUser))},
		{perSecond: 0.7, do: p.check(caller(createComment, "spartak", "spartak-coach"))},
		{perSecond: 1.5, swing: 0.5, period: 31 * time.Second, do: p.check(caller(searchPeople, "dukla", "scouting-agent", "mcp.ai_agent"))},
		{perSecond: 1, swing: 0.8, period: 17 * time.Second, do: p.check(visitor("198.51.100.", 1))}, // guessing passwords
		{perSecond: 0.5, do: p.check(visitor("203.0.113.", 200))},                                    // blocked by on-call

		{perSecond: 1, swing: 0.5, period: 21 * time.Second, do: p.askModel("coach-mini", member("slovan"))},
		{perSecond: 1, do: p.askModel("coach-large", member("dukla"))}, // spends its month's budget

		{perSecond: 25, do: p.reportSlowCourier},
	}
}

func (p platform) check(next func() subjects.Check) func(context.Context, int) error {
	return func(ctx context.Context, _ int) error {
		_, err := p.limits.Check(ctx, next())
		return err
	}
}

// askModel reserves an estimate of a call's tokens and settles what it used, as an MCP server does. Weir prices them.
func (p platform) askModel(model string, next func() subjects.Check) func(context.Context, int) error {
	return func(ctx context.Context, _ int) error {
		check := next()
		check.Service, check.Operation, check.Resource = "coach-mcp", "read", "mcp.tool.ask_coach"
		check.Attrs, check.Units = map[string]string{subjects.ModelAttr: model}, map[string]int64{subjects.InputTokens: 6000, subjects.OutputTokens: 2000}
		reservation, err := p.limits.Reserve(ctx, check)
		if err != nil {
			return err
		}
		used := map[string]int64{subjects.InputTokens: 2000, subjects.CachedInputTokens: 4000, subjects.OutputTokens: 500 + rand.Int64N(1000)}
		return reservation.Settle(ctx, client.Usage{Units: used})
	}
}

// checkOverHTTP sends checks through the gateway, as a program without a NATS client does.
func (p platform) checkOverHTTP(next func() subjects.Check) func(context.Context, int) error {
	return func(ctx context.Context, _ int) error {
		body, err := json.Marshal(next())
		if err != nil {
			return err
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+p.gateway+"/v1/check", bytes.NewReader(body))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", "application/json")
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		_, _ = io.Copy(io.Discard, response.Body) // A connection is reused only once its reply has been read.
		return response.Body.Close()
	}
}

// reportSlowCourier reports calls that are slow for about two minutes, and then quick for one.
func (p platform) reportSlowCourier(_ context.Context, turn int) error {
	const turnsInAMinute = 25 * 60
	took := 840 * time.Millisecond
	if turn/turnsInAMinute%3 == 2 {
		took = 90 * time.Millisecond
	}
	p.limits.ReportCall(readInbox.Service, took, false)
	return nil
}
