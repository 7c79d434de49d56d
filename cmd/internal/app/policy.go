package app

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/policy"
)

// pollInterval is how often the policy file is read. File-system events would miss an editor that
// saves by renaming, and a Kubernetes ConfigMap, which changes a symbolic link.
const pollInterval = 250 * time.Millisecond

// policyFile holds the policy in force, and sends its text to every role when the file changes.
type policyFile struct {
	path        string // empty for a preset
	text        []byte
	parsed      atomic.Pointer[policy.Policy]
	review      func(*policy.Policy) policy.Review
	log         *zap.Logger
	valid       prometheus.Gauge
	subscribers []chan []byte
	// wrong says why the file is not in force. It is nil while it is.
	wrong atomic.Pointer[string]
}

func loadPolicy(cfg *Config, log *zap.Logger, metrics prometheus.Registerer) (*policyFile, error) {
	f := &policyFile{path: cfg.Policy, review: cfg.reviewPolicy, log: log, valid: promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
		Name: "weir_policy_valid", Help: "0 while the policy file is wrong and an older policy is in force.",
	})}
	text, err := cfg.policyText()
	if err != nil {
		return nil, fmt.Errorf("policy: %w", err)
	}
	if err := f.apply(text); err != nil {
		return nil, fmt.Errorf("%s is not a valid policy:\n%w", f.path, err)
	}
	return f, nil
}

// policyText returns the text of the policy file, or a text that names the preset.
func (c *Config) policyText() ([]byte, error) {
	if c.Policy != "" {
		return os.ReadFile(c.Policy)
	}
	preset := cmp.Or(c.Preset, policy.Platform)
	_, err := policy.Preset(preset)
	return []byte("extends: " + preset), err
}

// reviewPolicy holds a policy up against the doors that it lists, or else those that the flags open. NATS and
// the HTTP API can meet any rule, and being open does not show that they are used, so they count only if no other does.
func (c *Config) reviewPolicy(p *policy.Policy) policy.Review {
	setup := policy.Setup{Doors: p.Doors, NoJWTSecret: c.Gateway.HasAddress() && c.Gateway.JWTSecret == ""}
	if len(setup.Doors) > 0 {
		return p.Review(setup)
	}
	if c.Gateway.Proxy != "" {
		setup.Doors = append(setup.Doors, policy.Proxy)
	} else if c.Gateway.API != "" && p.SetsUpGateway() {
		setup.Doors = append(setup.Doors, policy.ForwardAuth)
	}
	if c.Gateway.GRPC != "" {
		setup.Doors = append(setup.Doors, policy.Envoy)
	}
	return p.Review(setup)
}

// subscribe returns a channel that holds the newest policy text that its reader has not yet taken.
func (f *policyFile) subscribe() <-chan []byte {
	updates := make(chan []byte, 1)
	f.subscribers = append(f.subscribers, updates)
	return updates
}

// apply puts a text in force and sends it to the roles, unless it is not a valid policy.
func (f *policyFile) apply(text []byte) error {
	parsed, err := policy.Parse(text)
	if err != nil {
		return err
	}
	f.text = text
	f.parsed.Store(parsed)
	f.valid.Set(1)
	f.wrong.Store(nil)
	f.logReview(f.review(parsed))
	for _, updates := range f.subscribers {
		select {
		case <-updates: // The role has not taken the previous text, so this one replaces it.
		default:
		}
		updates <- text
	}
	return nil
}

func (f *policyFile) problem() string { return *cmp.Or(f.wrong.Load(), new("")) }

// logReview warns of each of the file's own rules, and gives all the preset's a single line.
func (f *policyFile) logReview(review policy.Review) {
	for _, warning := range review.Warnings {
		f.log.Warn("policy: " + warning.String())
	}
	var idle []string
	for _, rule := range review.IdlePresetRules {
		idle = append(idle, rule.Rule)
		f.log.Debug("policy: the preset's rule " + rule.Rule + " never counts through " + review.Where + ": " + rule.Why)
	}
	if len(idle) > 0 {
		f.log.Info("policy: some of the preset's rules never count through "+review.Where+"; --log-level debug says why", zap.Strings("rules", idle))
	}
}

// watch reloads the file until ctx ends or a role fails. A changed file is loaded only when two
// reads in a row agree, so that a half-written file is not taken for the policy.
func (f *policyFile) watch(ctx context.Context, reload <-chan os.Signal, failed <-chan error) error {
	var poll <-chan time.Time
	if f.path != "" {
		poll = time.Tick(pollInterval)
	} else {
		reload = nil
	}
	lastTried, lastRead := f.text, f.text
	for {
		signaled := false
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-reload:
			signaled = true
		case <-poll:
		}
		text, err := os.ReadFile(f.path)
		if signaled || (bytes.Equal(text, lastRead) && !bytes.Equal(text, lastTried)) {
			f.reload(text, err)
			lastTried = text
		}
		lastRead = text
	}
}

// reload takes the result of reading the file. If that or the policy is wrong, the old policy stays.
func (f *policyFile) reload(text []byte, err error) {
	if err == nil {
		err = f.apply(text)
	}
	if err != nil {
		f.valid.Set(0)
		f.wrong.Store(new(f.path + ": " + err.Error()))
		f.log.Error("the policy file is wrong; keeping the old policy", zap.String("file", f.path), zap.Error(err))
		return
	}
	f.log.Info("policy reloaded", zap.String("file", f.path), zap.Int("rules", len(f.parsed.Load().Rules)))
}
