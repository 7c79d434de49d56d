package app

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/secreturl"
)

// DefaultNATS is the URL at which the weir commands look for a running service.
const DefaultNATS = "nats://127.0.0.1:4222"

// printBanner says what is running at which address, and suggests a command to try. It shows no secret.
func (s *service) printBanner() {
	line := func(label, format string, args ...any) {
		fmt.Fprintf(s.host.Out, "  %-9s "+format+"\n", append([]any{label}, args...)...)
	}
	inForce := s.policy.parsed.Load()
	natsURL := broker.Redact(s.addresses.NATS)
	runsLimiter := slices.Contains(s.cfg.Roles, limiterRole)

	fmt.Fprintln(s.host.Out, "Weir is running.")
	line("Roles", "%s", strings.Join(s.cfg.Roles, ", "))
	if s.cfg.NATS == "" {
		line("NATS", "%s (embedded, with JetStream in %s)", natsURL, s.cfg.Data)
	} else {
		line("NATS", "%s", natsURL)
	}
	if runsLimiter && s.cfg.Redis != "" {
		line("Counters", "%s (%s)", secreturl.Redact(s.cfg.Redis), check.Name(s.cfg.RedisMode))
	} else if runsLimiter {
		line("Counters", "in memory, and saved in %s; --redis shares them between replicas", s.cfg.Data)
	}
	source := s.cfg.Policy
	if source == "" {
		source = "preset " + inForce.Preset
	}
	line("Policy", "%s (rules: %d)", source, len(inForce.Rules))
	routes := "/health, /ready, /metrics"
	if !s.http.dashboardOff {
		routes = "dashboard, " + routes
	}
	line("HTTP", "%s (%s)", s.addresses.HTTP, routes)
	s.describeGateway(line)
	if !runsLimiter {
		return
	}

	if s.cfg.NATS != "" && s.cfg.Redis == "" {
		s.host.Logger.Warn("counters are in memory: without --redis, each replica counts alone")
	}
	try := "weir check mcp.tool.send_message --user ada --tenant slovan"
	if inForce.Preset == policy.Platform || inForce.Preset == policy.Simple {
		try += " -n 61" // Both presets allow 60 of these a minute, so the last one is refused.
	}
	if natsURL != DefaultNATS {
		try += " --nats " + natsURL
	}
	fmt.Fprintf(s.host.Out, "\nTry:\n  %s\n\n", try)
}
