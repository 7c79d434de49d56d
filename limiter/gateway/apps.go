package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/route"
)

// apps is what stands behind the proxy under one policy.
type apps struct {
	// byAddress is keyed by a route's upstream. That of --upstream is under "".
	byAddress map[string]*upstream.Upstream
	// mcpRoutes holds the first MCP route of each app that has one, by the app's origin.
	mcpRoutes map[string]*policy.Route
}

// openApps keeps the connections and the health of each app that the previous policy had too.
func (g *gateway) openApps(p *policy.Policy, routes *route.Table, previous *ruleset) (apps, error) {
	opened := apps{map[string]*upstream.Upstream{}, map[string]*policy.Route{}}
	if g.Proxy == "" {
		return opened, nil
	}
	own := g.Proxy
	if listener := g.listeners[admin.Proxy]; listener != nil {
		own = listener.Addr().String()
	}
	open := func(key string) (err error) {
		switch {
		case opened.byAddress[key] != nil:
		case previous != nil && previous.apps.byAddress[key] != nil:
			opened.byAddress[key] = previous.apps.byAddress[key]
		default:
			opened.byAddress[key], err = g.pool.Open(g.background, cmp.Or(key, g.Upstream), own)
		}
		return err
	}
	if g.Upstream != "" {
		if err := open(""); err != nil {
			return opened, fmt.Errorf("--upstream: %w", err)
		}
	}
	for _, r := range p.Gateway.Routes {
		if r.Upstream == "" {
			continue
		}
		if err := open(r.Upstream); err != nil {
			return opened, fmt.Errorf("policy: gateway: routes: %s: upstream: %w", r.Path, err)
		}
	}
	if len(opened.byAddress) == 0 {
		return opened, errors.New("--proxy needs --upstream, the URL of the app, such as http://127.0.0.1:3000, or a route with an upstream")
	}
	for r, address := range routes.MCPRoutes {
		if app := opened.byAddress[address]; app != nil && opened.mcpRoutes[app.Origin()] == nil {
			opened.mcpRoutes[app.Origin()] = r
		}
	}
	return opened, nil
}

// upstreamStatus gives the totals of all the apps, with the health of the one that is worst off.
func (g *gateway) upstreamStatus() *admin.Upstream {
	byAddress := g.current.Load().apps.byAddress
	var status *admin.Upstream
	for _, address := range slices.Sorted(maps.Keys(byAddress)) {
		if next := byAddress[address].Status(); status == nil || next.Concern(time.Now()) > status.Concern(time.Now()) {
			status = &next
		}
	}
	return status
}
