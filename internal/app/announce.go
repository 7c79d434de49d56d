package app

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/broker"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// DefaultNATS is where the commands look for a service.
const DefaultNATS = "nats://127.0.0.1:4222"

// announce says what is running where, and gives a command to try.
func (s *service) announce() {
	line := func(label, format string, args ...any) {
		fmt.Fprintf(s.host.Out, "  %-9s "+format+"\n", append([]any{label}, args...)...)
	}
	natsURL, limiting := broker.Redact(s.addresses.NATS), slices.Contains(s.cfg.Roles, limiterRole)

	fmt.Fprintln(s.host.Out, "Weir is running.")
	line("Roles", "%s", strings.Join(s.cfg.Roles, ", "))
	if s.cfg.NATS == "" {
		line("NATS", "%s (embedded, with JetStream in %s)", natsURL, s.cfg.Data)
	} else {
		line("NATS", "%s", natsURL)
	}
	if limiting && s.cfg.Redis != "" {
		address, _, _ := strings.Cut(s.cfg.Redis, "?") // A Sentinel URL has passwords in its query.
		line("Counters", "%s (%s)", broker.Redact(address), check.Name(s.cfg.RedisMode))
	} else if limiting {
		line("Counters", "in memory; --redis shares them between replicas")
	}
	source := s.cfg.Policy
	if source == "" {
		source = "preset " + s.policy.parsed.Preset
	}
	line("Policy", "%s (rules: %d)", source, len(s.policy.parsed.Rules))
	routes := "/health, /ready, /metrics"
	if !s.web.dashboardOff {
		routes = "dashboard, " + routes
	}
	line("HTTP", "%s (%s)", s.addresses.HTTP, routes)
	if !limiting {
		return
	}

	if s.cfg.NATS != "" && s.cfg.Redis == "" {
		s.host.Logger.Warn("counters are in memory: without --redis, each replica counts alone")
	}
	try := "weir check mcp.tool.send_message --user ada --tenant slovan"
	if s.policy.parsed.Preset == policy.Platform || s.policy.parsed.Preset == policy.Simple {
		try += " -n 61"
	}
	if natsURL != DefaultNATS {
		try += " --nats " + natsURL
	}
	fmt.Fprintf(s.host.Out, "\nTry:\n  %s\n\n", try)
}
