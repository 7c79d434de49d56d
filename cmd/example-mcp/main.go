// Command example-mcp is a small courier MCP server that Weir protects. It serves stdio, or
// streamable HTTP with --http.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

type settings struct {
	nats, http string
	timeout    time.Duration
	local      subjects.Check
	tokens     tokenTable
	proxies    []string
}

func main() {
	s := settings{tokens: tokenTable{}}
	flag.StringVar(&s.nats, "nats", nats.DefaultURL, "`URL` of Weir's NATS")
	flag.DurationVar(&s.timeout, "timeout", time.Second, "how long a check may take before it is decided without Weir")
	flag.StringVar(&s.local.User, "user", "ada", "who calls over stdio")
	flag.StringVar(&s.local.Tenant, "tenant", "slovan", "the tenant of that user")
	flag.StringVar(&s.http, "http", "", "serve streamable HTTP on this `address` instead of stdio")
	flag.Func("token", "a bearer token to accept, as `SECRET:USER:TENANT[:SCOPE,...]`; repeat for more", s.tokens.add)
	flag.Func("trusted-proxies", "`CIDRs` whose X-Forwarded-For is believed, with commas between them", func(list string) error {
		s.proxies = append(s.proxies, strings.Split(list, ",")...)
		return nil
	})
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, s)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) && !errors.Is(err, http.ErrServerClosed) {
		fmt.Fprintln(os.Stderr, "example-mcp:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, s settings) error {
	if s.http != "" && len(s.tokens) == 0 {
		return errors.New("--http needs at least one --token")
	}
	nc, err := nats.Connect(s.nats, nats.MaxReconnects(-1))
	if err != nil {
		return fmt.Errorf("connect to NATS (is `weir serve` running?): %w", err)
	}
	defer nc.Close()
	weir, err := client.New(nc, client.Config{Timeout: s.timeout})
	if err != nil {
		return err
	}
	if s.http == "" {
		local := func(context.Context, *mcp.CallToolRequest) subjects.Check { return s.local }
		return newServer(weir, local).Run(ctx, &mcp.StdioTransport{})
	}
	handler, err := newHandler(weir, s.tokens, s.proxies)
	if err != nil {
		return err
	}
	server := &http.Server{Addr: s.http, Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	return server.ListenAndServe()
}
