package app

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/httpserver"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/limiter/gateway"
)

// Config is the settings of `weir serve`. The flags are made from its struct tags.
type Config struct {
	Policy string   `placeholder:"FILE" help:"Policy file, reloaded when it changes and on SIGHUP."`
	Preset string   `placeholder:"NAME" help:"Built-in policy: platform (the default), simple or bench."`
	Roles  []string `default:"all" help:"Any of limiter, broadcast, outbound, audit, alerts, usage, gateway."`
	HTTP   string   `name:"http" default:"127.0.0.1:8480" help:"Address of /health, /ready, /metrics and the dashboard."`
	Data   string   `default:"./weir-data" help:"Folder for the embedded JetStream, the audit log and, without Redis, the counts."`

	Dashboard DashboardConfig     `embed:""`
	Gateway   gateway.Flags       `embed:""`
	TLS       httpserver.TLSFlags `embed:""`

	Listen     string        `group:"NATS" default:"127.0.0.1:4222" help:"Address of the embedded NATS."`
	SyncAlways bool          `group:"NATS" help:"Make the embedded NATS sync every write to disk: slower, but a power cut loses nothing."`
	NATS       string        `group:"NATS" name:"nats" placeholder:"URL" help:"Use this NATS instead. Separate several URLs with commas."`
	Access     broker.Access `group:"NATS" embed:""`
	Replicas   int           `group:"NATS" default:"1" help:"Copies of each stream."`
	Storage    string        `group:"NATS" placeholder:"SIZE" help:"What all new streams may reserve together on each server, such as 2GiB."`

	Redis           string        `group:"Redis" placeholder:"URL" help:"Redis or Valkey URL. Without it, counters are in memory, with a copy in --data."`
	RedisMode       string        `group:"Redis" default:"single" help:"single, cluster or sentinel."`
	RedisPartitions int           `group:"Redis" default:"1" help:"Slots that counters spread over in a cluster. Only 1 is fully exact."`
	RedisPlacement  string        `group:"Redis" default:"key" help:"key, or spread to load a cluster's masters evenly and keep each tenant's counters together."`
	RedisPrefix     string        `group:"Redis" default:"counter:rate_limit:" help:"What every key begins with. Give each deployment that shares a Redis its own."`
	RedisCA         string        `group:"Redis" name:"redis-ca" placeholder:"FILE" help:"Certificate authority that signed the Redis server's certificate."`
	RedisCert       string        `group:"Redis" placeholder:"FILE" help:"Client certificate for Redis."`
	RedisKey        string        `group:"Redis" placeholder:"FILE" help:"Key of the client certificate."`
	StoreTimeout    time.Duration `group:"Redis" default:"250ms" help:"How long Redis may take before a check is decided without it."`
	MemoryCounters  int           `group:"Redis" default:"250000" help:"Most counters held in memory, without Redis or while it fails."`

	SecretsKey []string `group:"Webhooks" placeholder:"KEY" help:"Encrypt signing secrets with this key. While changing it, list both: the first encrypts."`

	Consumers ConsumerConfig `embed:""`
}

// validate refuses wrong settings. It also expands "all" in Roles, and sorts Roles into starting order.
func (c *Config) validate() error {
	var known, named []string
	for _, spec := range roleSpecs {
		known = append(known, spec.name)
	}
	for _, role := range c.Roles {
		role = check.Name(role)
		if role != "all" && !slices.Contains(known, role) {
			return fmt.Errorf("--roles: no role is named %q%s", role, suggest.Hint(role, known))
		}
		named = append(named, role)
	}
	c.Roles = slices.DeleteFunc(known, func(role string) bool {
		return !slices.Contains(named, role) && !slices.Contains(named, "all")
	})
	switch {
	case len(c.Roles) == 0:
		return errors.New("--roles: name at least one")
	case c.Policy != "" && c.Preset != "":
		return errors.New(`--policy and --preset do not go together; a file builds on a preset with "extends"`)
	case c.Dashboard.Token != "" && strings.TrimSpace(c.Dashboard.Token) == "":
		return errors.New("--dashboard-token: is only spaces")
	case c.Replicas < 1 || c.Replicas > 5:
		return errors.New("--replicas: must be from 1 to 5")
	case c.Replicas > 1 && c.NATS == "":
		return errors.New("--replicas: more than 1 needs a NATS cluster, given by --nats")
	case c.Access.Domain != "" && c.NATS == "":
		return errors.New("--nats-domain: the embedded NATS has no domain; give the leaf node or its hub as --nats")
	case c.StoreTimeout <= 0:
		return errors.New("--store-timeout: must be longer than zero")
	}
	return c.validateGateway()
}

// parseSize reads the value of a flag that takes a size. It returns 0 if the flag is not given.
func parseSize(flag, text string, least uint64) (int64, error) {
	if text == "" {
		return 0, nil
	}
	size, err := humanize.ParseBytes(strings.TrimSpace(text))
	switch {
	// The library drops commas, and would read 1,5GiB as 15GiB.
	case err != nil || size > math.MaxInt64 || strings.Contains(text, ","):
		return 0, fmt.Errorf("%s: %q is not a size such as 2GiB, 1.5GB or 512Mi", flag, text)
	case size < least:
		return 0, fmt.Errorf("%s: must be at least %dMiB", flag, least>>20)
	}
	return int64(size), nil
}

func (c *Config) storageBytes() (int64, error) {
	return parseSize("--storage", c.Storage, streams.MinBudget)
}
