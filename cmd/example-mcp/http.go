package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

// newHandler verifies the token first, so that the limiter knows who is calling.
func newHandler(weir *client.Client, accepted tokenTable, proxies []string) (http.Handler, error) {
	limiter, err := httplimit.New(weir, httplimit.Config{
		Service:        service,
		TrustedProxies: proxies,
		Identify: func(r *http.Request) subjects.Check {
			return mcplimit.FromToken(auth.TokenInfoFromContext(r.Context()))
		},
	})
	if err != nil {
		return nil, err
	}
	server := newServer(weir, nil)
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true})
	verify := auth.RequireBearerToken(accepted.verify, &auth.RequireBearerTokenOptions{AllowMissingExpiration: true})
	return verify(limiter.MCP(handler)), nil
}

// tokenTable holds the bearer tokens that the server accepts, where a real one would verify JWTs. It is
// keyed by hash, so the time that a look-up takes says nothing about a secret.
type tokenTable map[[sha256.Size]byte]*auth.TokenInfo

func (t tokenTable) add(text string) error {
	parts := strings.SplitN(text, ":", 4)
	if len(parts) < 3 || slices.Contains(parts, "") {
		return errors.New("must be SECRET:USER:TENANT[:SCOPE,...]")
	}
	info := &auth.TokenInfo{UserID: parts[1], Extra: map[string]any{"tenant": parts[2]}}
	if len(parts) == 4 {
		info.Scopes = strings.Split(parts[3], ",")
	}
	t[sha256.Sum256([]byte(parts[0]))] = info
	return nil
}

func (t tokenTable) verify(_ context.Context, secret string, _ *http.Request) (*auth.TokenInfo, error) {
	if info, ok := t[sha256.Sum256([]byte(secret))]; ok {
		return info, nil
	}
	return nil, auth.ErrInvalidToken
}
