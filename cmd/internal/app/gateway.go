package app

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway"
)

const gatewayRole = "gateway"

func runGateway(ctx context.Context, env roleEnv) error {
	return gateway.Run(ctx, gateway.Config{
		Flags: env.Config.Gateway, TLS: env.TLS, Limiter: *env.Limiter,
		Env:       env.Env,
		Listening: func(addresses map[admin.Entry]string) { env.Addresses.Gateway = addresses },
	})
}

// validateGateway drops the gateway from Roles when it has no address to serve.
func (c *Config) validateGateway() error {
	if err := c.Gateway.CheckTogether(); err != nil || c.Gateway.HasAddress() {
		return err
	}
	if slices.Equal(c.Roles, []string{gatewayRole}) {
		return errors.New("--roles gateway needs an address: --proxy, --gateway or --gateway-grpc")
	}
	c.Roles = slices.DeleteFunc(c.Roles, func(name string) bool { return name == gatewayRole })
	return nil
}

// describeGateway gives the banner a line for each of the gateway's ports.
func (s *service) describeGateway(line func(label, format string, args ...any)) {
	addresses := s.addresses.Gateway
	if address := addresses[admin.Proxy]; address != "" {
		line("Proxy", "%s (in front of %s)", httpURL(address, s.tls), cmp.Or(s.cfg.Gateway.Upstream, "the routes' upstreams"))
	}
	if address := addresses[admin.API]; address != "" {
		line("Gateway", "%s (HTTP API, forward auth)", httpURL(address, s.tls))
		if s.cfg.Gateway.AdminToken != "" {
			line("Admin", "%s/v1/admin/", strings.TrimSuffix(httpURL(address, s.tls), "/"))
		}
	}
	if address := addresses[admin.GRPC]; address != "" {
		line("Envoy", "%s (gRPC)", address)
	}
}
