package app

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/policy"
)

// pollInterval is how often the file is read. Unlike file-system events, reading also sees an
// editor's rename and a Kubernetes ConfigMap's swapped symbolic link.
const pollInterval = 250 * time.Millisecond

// policyFile is the policy in force, which it hands to every role when the file changes.
type policyFile struct {
	path        string // empty for a preset
	text        []byte
	parsed      *policy.Policy
	log         *zap.Logger
	valid       prometheus.Gauge
	subscribers []chan []byte
}

func loadPolicy(cfg *Config, log *zap.Logger, metrics prometheus.Registerer) (*policyFile, error) {
	f := &policyFile{path: cfg.Policy, log: log, valid: promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
		Name: "weir_policy_valid", Help: "0 while the policy file is wrong and an older policy is in force.",
	})}
	var text []byte
	var err error
	if f.path != "" {
		text, err = os.ReadFile(f.path)
	} else {
		preset := cmp.Or(cfg.Preset, policy.Platform)
		_, err = policy.Preset(preset)
		text = []byte("extends: " + preset)
	}
	if err != nil {
		return nil, fmt.Errorf("policy: %w", err)
	}
	if err := f.adopt(text); err != nil {
		return nil, fmt.Errorf("%s is not a valid policy:\n%w", f.path, err)
	}
	if os.Getenv(policy.SimpleLimitVariable) != "" && f.parsed.Preset != policy.Simple {
		log.Warn(policy.SimpleLimitVariable + " is set but unused: only the simple preset reads it")
	}
	return f, nil
}

func (f *policyFile) subscribe() <-chan []byte {
	updates := make(chan []byte, 1)
	f.subscribers = append(f.subscribers, updates)
	return updates
}

func (f *policyFile) adopt(text []byte) error {
	parsed, err := policy.Parse(text)
	if err != nil {
		return err
	}
	f.text, f.parsed = text, parsed
	f.valid.Set(1)
	for _, warning := range parsed.Warnings {
		f.log.Warn("policy: " + warning.String())
	}
	for _, updates := range f.subscribers {
		select {
		case <-updates: // A role that has not taken the last text needs only this one.
		default:
		}
		updates <- text
	}
	return nil
}

// watch reloads the file until ctx ends or a role fails. A changed file has to read the same twice
// running, so that one half written is not taken for the policy.
func (f *policyFile) watch(ctx context.Context, reload <-chan os.Signal, failed <-chan error) error {
	var poll <-chan time.Time
	if f.path != "" {
		poll = time.Tick(pollInterval)
	} else {
		reload = nil
	}
	for tried, previous := f.text, f.text; ; {
		asked := false
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-reload:
			asked = true
		case <-poll:
		}
		text, err := os.ReadFile(f.path)
		if asked || (bytes.Equal(text, previous) && !bytes.Equal(text, tried)) {
			f.reload(text, err)
			tried = text
		}
		previous = text
	}
}

func (f *policyFile) reload(text []byte, err error) {
	if err == nil {
		err = f.adopt(text)
	}
	if err != nil {
		f.valid.Set(0)
		f.log.Error("the policy file is wrong; keeping the old policy", zap.String("file", f.path), zap.Error(err))
		return
	}
	f.log.Info("policy reloaded", zap.String("file", f.path), zap.Int("rules", len(f.parsed.Rules)))
}
