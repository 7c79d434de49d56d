package app

import (
	"context"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/weir/weir/cmd/internal/doctor"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/redisconn"
)

const (
	policyTopic      doctor.Topic = "Policy"
	certificateTopic doctor.Topic = "TLS certificate"
	versionTopic     doctor.Topic = "NATS version"
	redisTopic       doctor.Topic = "Redis"
)

// Diagnose says what would break a guarantee if Weir were run with these settings. It starts nothing and
// changes nothing. Its error is about flags that are wrong as they were written.
func Diagnose(ctx context.Context, cfg Config) ([]doctor.Finding, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	storage, err := cfg.storageBytes()
	if err != nil {
		return nil, err
	}
	parsed, findings := cfg.diagnosePolicy()
	findings = append(findings, cfg.diagnoseCertificate(time.Now())...)
	if cfg.NATS == "" {
		findings = append(findings, doctor.NATSServer.OK("is embedded, and Weir sets it up"))
		if len(cfg.SecretsKey) > 0 && slices.Contains(cfg.Roles, "outbound") {
			findings = append(findings, doctor.EmbeddedSecretsKey(cfg.SecretsKey))
		}
	} else {
		nats := cfg.natsDoctor(streams.Budget{Bytes: storage, Policy: func() *policy.Policy { return parsed }})
		nats.JudgeVersion = cfg.diagnoseVersion
		nats.Connections = len(cfg.Roles) + 1 // Each role has one, and so has the dashboard.
		findings = append(findings, nats.Check(ctx)...)
	}
	if cfg.Redis == "" && slices.Contains(cfg.Roles, limiterRole) {
		findings = append(findings, redisTopic.Warning("is not used, so each replica counts alone").MendBy("to run more than one, give each the same --nats and --redis"))
	}
	return append(findings, cfg.diagnoseRedis(ctx)...), ctx.Err()
}

// logDiagnosis logs what the doctor finds in NATS and Redis, once and in the background. The policy's
// warnings and the version of NATS are logged elsewhere, because they are judged again when they change.
func (s *service) logDiagnosis(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	log := s.host.Logger.Named("doctor")
	levels := map[doctor.Level]zapcore.Level{
		doctor.OK: zap.DebugLevel, doctor.NotChecked: zap.InfoLevel, doctor.Warning: zap.WarnLevel, doctor.Failure: zap.ErrorLevel,
	}
	report := func(findings []doctor.Finding) {
		for _, f := range findings {
			if ctx.Err() == nil { // A check that was cut short has found nothing.
				log.Log(levels[f.Level], f.Check+": "+f.Found, zap.String("finding", string(f.Level)), zap.String("mend", f.Mend))
			}
		}
	}
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		report(s.cfg.diagnoseCertificate(time.Now()))
		report(s.cfg.diagnoseRedis(ctx))
		if s.cfg.NATS != "" {
			report(s.cfg.natsDoctor(s.budget).Check(ctx))
		}
	}()
	s.stops = append(s.stops, func() {
		cancel()
		<-finished
	})
}

func (c *Config) natsDoctor(budget streams.Budget) doctor.NATS {
	nats := doctor.NATS{
		URL: c.NATS, Access: c.Access, Roles: c.Roles, Replicas: c.Replicas, SecretsKeys: c.SecretsKey, Budget: budget,
		AdminAPI: c.Gateway.AdminToken != "", Proxy: c.Gateway.Proxy != "",
	}
	if prefix, err := redisconn.KeyPrefix(c.RedisPrefix); err == nil && c.Redis != "" && slices.Contains(c.Roles, limiterRole) {
		nats.Layout = redisconn.Layout(prefix, c.RedisPartitions, check.Name(c.RedisPlacement))
	}
	return nats
}

// diagnosePolicy returns an empty policy for a wrong one, so that the other checks can go on.
func (c *Config) diagnosePolicy() (*policy.Policy, []doctor.Finding) {
	var parsed *policy.Policy
	text, err := c.policyText()
	if err == nil {
		parsed, err = policy.Parse(text)
	}
	if err != nil {
		return new(policy.Policy), []doctor.Finding{policyTopic.Failure("Weir would not start: %s", strings.ReplaceAll(err.Error(), "\n", "; "))}
	}
	findings := []doctor.Finding{policyTopic.OK("is valid (rules: %d)", len(parsed.Rules))}
	for _, warning := range c.reviewPolicy(parsed).Warnings {
		findings = append(findings, policyTopic.Warning("%s", warning))
	}
	return parsed, findings
}

func (c *Config) diagnoseCertificate(now time.Time) []doctor.Finding {
	pair, err := c.TLS.Load()
	if err != nil {
		return []doctor.Finding{certificateTopic.Failure("Weir would not start: %v", err)}
	}
	if pair == nil {
		return nil
	}
	from, until := pair.Leaf.NotBefore, pair.Leaf.NotAfter
	finding := certificateTopic.OK("is valid until %s", until.Format(time.RFC3339))
	switch {
	case now.Before(from) || now.After(until):
		finding = certificateTopic.Failure("is valid only from %s until %s, so clients refuse it", from.Format(time.RFC3339), until.Format(time.RFC3339)).
			MendBy("replace its files")
	case until.Sub(now) < until.Sub(from)/10:
		finding = certificateTopic.Warning("expires at %s", until.Format(time.RFC3339)).MendBy("replace its files")
	}
	return []doctor.Finding{finding}
}

func (c *Config) diagnoseVersion(version string, inCluster bool) (findings []doctor.Finding) {
	for _, spec := range roleSpecs {
		if !slices.Contains(c.Roles, spec.name) {
			continue
		}
		if err := spec.checkNATS(version); err != nil {
			findings = append(findings, versionTopic.Failure("%s %v", spec.name, err).MendBy("upgrade NATS, or leave the role out of --roles"))
		} else if inCluster && spec.advisedNATS.newerThan(version) {
			findings = append(findings, versionTopic.Warning("in a cluster of %s, a message that %s had no room for can fail for an hour when it is resent",
				version, spec.name).MendBy("upgrade NATS to %s or later", spec.advisedNATS))
		}
	}
	if len(findings) == 0 {
		findings = append(findings, versionTopic.OK("%s is new enough", version))
	}
	return findings
}

// diagnoseRedis finds nothing unless the process would use a Redis.
func (c *Config) diagnoseRedis(ctx context.Context) []doctor.Finding {
	if c.Redis == "" || !slices.Contains(c.Roles, limiterRole) {
		return nil
	}
	secure, err := c.redisTLS()
	if err != nil {
		return []doctor.Finding{redisTopic.Failure("Weir would not start: %v", err)}
	}
	prefix, err := redisconn.KeyPrefix(c.RedisPrefix)
	if err != nil {
		return []doctor.Finding{redisTopic.Failure("Weir would not start: %v", err)}
	}
	return doctor.Redis(ctx, redisconn.Config{URL: c.Redis, Mode: check.Name(c.RedisMode), TLS: secure}, prefix)
}
