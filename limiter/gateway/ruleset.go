package gateway

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/identity"
	"github.com/weir/weir/limiter/internal/route"
)

// ruleset is all that the gateway makes from one version of the policy. A request uses one ruleset
// from start to end, so a reload never gives it half of each.
type ruleset struct {
	policy     *policy.Policy
	client     *client.Client
	routes     *route.Table
	identifier *identity.Identifier
	addresses  *httpcall.AddressResolver
	keys       *followedKeys
	apps       apps
}

// followedKeys is a key set that is being refreshed. It passes from one ruleset to the next for as
// long as the policy names the same source, so that a reload during an outage loses no keys.
type followedKeys struct {
	set  *identity.KeySet // nil when the policy names none
	stop context.CancelFunc
	// problem is why no token could be verified after the last fetch, if that was so.
	problem atomic.Pointer[error]
}

// adopt puts a policy in force.
func (g *gateway) adopt(text []byte) error {
	p, err := policy.Parse(text)
	if err != nil {
		return fmt.Errorf("policy: %w", err)
	}
	next := &ruleset{policy: p, routes: route.NewTable(p)}
	next.client, err = client.New(g.NATS, client.Config{
		Limiter: g.Limiter, Timeout: g.Bounds.Check, FailClosed: p.Gateway.OnUnreachable == policy.FailClosed, OnUnreachable: g.limiterUnreachable,
		FailClosedForKeys: p.Gateway.RejectsUnknownKeys(),
	})
	if err != nil {
		return err
	}
	next.addresses = httpcall.NewAddressResolver(p.Gateway.TrustedProxies, p.Gateway.AddressHeader, slog.New(zapslog.NewHandler(g.Logger.Core())))
	previous := g.current.Load()
	if next.apps, err = g.openApps(p, next.routes, previous); err != nil {
		return err
	}
	if previous != nil && previous.policy.Gateway.JWT.JWKS == p.Gateway.JWT.JWKS {
		next.keys = previous.keys
	} else if next.keys, err = g.followKeys(p.Gateway.JWT); err != nil {
		return err
	}
	if jwt := p.Gateway.JWT; jwt.JWKS == "" && g.JWTSecret == "" && !jwt.IsDefault() {
		g.Logger.Warn("no token can be verified: the policy has no gateway.jwt.jwks, and --jwt-secret is not set")
	}
	next.identifier = identity.New(identity.Config{
		Policy: p, Keys: next.keys.set, Secret: g.JWTSecret, Now: g.Now, Rejected: g.tokenRejected, Unfilled: g.claimUnfilled,
	})

	g.current.Store(next)
	g.reportKeysInUse()
	if previous != nil && previous.keys != next.keys {
		previous.keys.stop()
	}
	return nil
}

// followKeys reads the keys once before it returns. A file that cannot be read is a mistake, and so an
// error. A URL that does not answer is an outage, which must not keep the app from being served.
func (g *gateway) followKeys(jwt policy.JWT) (*followedKeys, error) {
	if jwt.JWKS == "" {
		return &followedKeys{stop: func() {}}, nil
	}
	keys := new(followedKeys)
	set := identity.NewKeySet(jwt.JWKS, g.Now, func(state identity.KeySetState) {
		var problem error
		if state.Err != nil {
			g.warnings.warn("cannot read the key set", zap.Int("keys_in_use", state.Keys), zap.Error(state.Err))
		}
		// This pages on-call, but leaves the replica ready, so that the app is still served.
		if state.Keys == 0 && jwt.JWKSIsURL() {
			problem = fmt.Errorf("every token is anonymous, since gateway.jwt.jwks has never been read: %w", state.Err)
		}
		keys.problem.Store(&problem)
		g.reportKeysInUse()
	})
	set.Refresh(g.background)
	if err := set.State().Err; err != nil && !jwt.JWKSIsURL() {
		return nil, fmt.Errorf("policy: gateway: jwt: jwks: %w", err)
	}
	ctx, stop := context.WithCancel(g.background)
	go set.Follow(ctx)
	keys.set, keys.stop = set, stop
	return keys, nil
}

// reportKeysInUse tells on-call the state of the key set in force. One that has been replaced may still
// finish a fetch, and one of a wrong policy is fetched and never used, so neither may speak for itself.
func (g *gateway) reportKeysInUse() {
	g.reportingKeys.Lock()
	defer g.reportingKeys.Unlock()
	var problem error
	if rules := g.current.Load(); rules != nil && rules.keys.problem.Load() != nil {
		problem = *rules.keys.problem.Load()
	}
	g.Heart.SetProblem(problem)
}

func (g *gateway) limiterUnreachable(err error) {
	g.counts.unanswered.Add(1)
	g.warnings.warn("no limiter answers, so on_unreachable decides", zap.Error(err))
}

func (g *gateway) tokenRejected(err error) {
	g.counts.rejectedTokens.Add(1)
	g.warnings.warn("a token did not verify, so it names nobody", zap.String("cause", fmt.Sprintf("%.200v", err)))
}

func (g *gateway) claimUnfilled(field, claim string, everFilled bool) {
	g.counts.unfilledClaims[field].Add(1)
	if !everFilled {
		g.warnings.warn("no token so far has given a "+field+"; check gateway.jwt.claims", zap.String("claim", claim))
	}
}

// trusts says whether a peer is one of the policy's trusted proxies.
func (s *ruleset) trusts(peer netip.Addr) bool { return s.addresses.Trusts(peer) }

// mayAsk says whether a peer may ask about requests that are not its own.
func (s *ruleset) mayAsk(peer netip.Addr) bool { return peer.IsLoopback() || s.trusts(peer) }
