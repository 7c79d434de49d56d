// Package redisconn turns the settings for Redis into a client, for the limiter and for `weir doctor`.
package redisconn

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"
	"unicode"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/weir/weir/internal/secreturl"
)

// The ways in which Redis can be deployed.
const (
	Single   = "single"
	Cluster  = "cluster"
	Sentinel = "sentinel"
)

// DefaultPrefix begins every key, unless another is set. It is a stored format.
const DefaultPrefix = "counter:rate_limit:"

// KeyPrefix returns what keys begin with under a setting. It ends in a colon, so that the prefixes
// "app" and "app2" cannot make the same key.
func KeyPrefix(setting string) (string, error) {
	// Braces would choose the slot of a cluster, and the others are patterns in an ACL.
	if strings.ContainsAny(setting, `{}*?[]\`) || strings.ContainsFunc(setting, unicode.IsSpace) {
		return "", fmt.Errorf(`the prefix %q must have no space, and none of {}*?[]\`, setting)
	}
	if setting == "" {
		return DefaultPrefix, nil
	}
	return strings.TrimSuffix(setting, ":") + ":", nil
}

// Config says how to reach Redis. Every field but TLS is required.
type Config struct {
	URL, Mode string
	// TLS replaces the default settings of a rediss:// URL.
	TLS *tls.Config
	// DialTimeout bounds the making of a connection, and CallTimeout one read or write on it.
	DialTimeout, CallTimeout time.Duration
}

// errURL stands in for the errors of go-redis, which quote the part of the URL that they could not
// read. That part can be a part of a password.
var errURL = errors.New("the URL must be redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE][?OPTION=VALUE], or the same with rediss://, " +
	"and have only options that go-redis knows for this mode; in an option's value, write & as %26 and # as %23")

// New makes a client, which connects when it is first used. The library's own retries are off, so that
// the caller alone decides what to send again.
func New(cfg Config) (redis.UniversalClient, error) {
	url, err := checkedURL(cfg)
	if err != nil {
		return nil, err
	}
	noNotifications := &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	switch cfg.Mode {
	case Single:
		o, err := redis.ParseURL(url)
		if err != nil {
			return nil, errURL
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.DialTimeout, cfg.CallTimeout, cfg.CallTimeout
		o.TLSConfig, o.Dialer = connectionSettings(cfg, o.TLSConfig)
		o.MaintNotificationsConfig = noNotifications
		return redis.NewClient(o), nil
	case Cluster:
		o, err := redis.ParseClusterURL(url)
		if err != nil {
			return nil, errURL
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.DialTimeout, cfg.CallTimeout, cfg.CallTimeout
		o.TLSConfig, o.Dialer = connectionSettings(cfg, o.TLSConfig)
		o.MaintNotificationsConfig = noNotifications
		return redis.NewClusterClient(o), nil
	case Sentinel:
		o, err := redis.ParseFailoverURL(url)
		if err != nil {
			return nil, errURL
		}
		if o.MasterName == "" {
			return nil, errors.New("a Sentinel URL needs ?master_name=NAME")
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.DialTimeout, cfg.CallTimeout, cfg.CallTimeout
		o.TLSConfig, o.Dialer = connectionSettings(cfg, o.TLSConfig)
		return redis.NewFailoverClient(o), nil
	}
	return nil, fmt.Errorf("the mode %q is none of single, cluster and sentinel", cfg.Mode)
}

// checkedURL returns the URL with a scheme. Its error holds no part of the URL.
func checkedURL(cfg Config) (string, error) {
	url := cfg.URL
	if err := secreturl.Check(url); err != nil {
		return "", err
	}
	if _, afterPassword, found := strings.Cut(url, "password="); found && strings.Contains(afterPassword, "#") {
		return "", errURL // The library would cut the password short at the #, without a word.
	}
	if !strings.Contains(url, "://") {
		url = "redis://" + url
	}
	if cfg.TLS != nil && !strings.HasPrefix(strings.ToLower(url), "rediss://") {
		return "", errors.New("certificates are given, but the URL does not start with rediss://")
	}
	return url, nil
}

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

// connectionSettings returns the TLS settings to use, given those that the URL implies, and a dialer
// that uses them.
func connectionSettings(cfg Config, fromURL *tls.Config) (*tls.Config, dialer) {
	secure := cfg.TLS
	if secure == nil && fromURL != nil {
		secure = fromURL
		secure.ServerName = "" // Each node is verified under the name that it is dialled by.
	}
	dial := redis.NewDialer(&redis.Options{DialTimeout: cfg.DialTimeout, TLSConfig: secure})
	return secure, func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			unused, _ := net.Pipe()
			return failedConn{Conn: unused, err: err}, nil //nolint:nilerr // The connection reports it.
		}
		return conn, nil
	}
}

// failedConn reports a failed dial when it is first used. After a few dials that return an error,
// go-redis dials only once a second, which would hide from the probes that Redis is back.
type failedConn struct {
	net.Conn
	err error
}

func (c failedConn) Read([]byte) (int, error)  { return 0, c.err }
func (c failedConn) Write([]byte) (int, error) { return 0, c.err }

// NeededCommands are those that the limiter sends, or that its scripts call. KEY stands for one of its keys.
var NeededCommands = []string{
	"evalsha digest 1 KEY", "time", "info", "mget KEY", "set KEY value", "del KEY", "pttl KEY", "pexpire KEY 1",
	"hmget KEY field", "hset KEY field value", "hdel KEY field", "hlen KEY", "hscan KEY 0",
	"zadd KEY 1 member", "zrem KEY member", "zscore KEY member", "zcard KEY", "zrange KEY 0 1", "zcount KEY 0 1", "zremrangebyrank KEY 0 1",
}

// ErrTooOld is the error of [Denied] for a server that cannot tell.
var ErrTooOld = errors.New("the server is older than Redis 7, which Weir needs")

// askACL returns the names of the commands in ARGV that the user may not run, and runs none of them. Trying
// a command instead would leave a denial in the ACL log, which operators watch for intruders. A command that
// a provider has removed raises an error. That counts as denied, except for INFO, which has a stand-in.
const askACL = `
if not redis.acl_check_cmd then return false end
local denied = {}
for i = 1, #ARGV do
  local words = {}
  for word in string.gmatch(ARGV[i], '%S+') do words[#words + 1] = word == 'KEY' and KEYS[1] or word end
  local known, may = pcall(redis.acl_check_cmd, unpack(words))
  if (known and not may) or (not known and words[1] ~= 'info') then denied[#denied + 1] = words[1] end
end
return denied`

// Denied returns the names of the commands that the client's user may not run on a key, which is not touched.
func Denied(ctx context.Context, client redis.Scripter, key string, commands []string) ([]string, error) {
	var args []any
	for _, command := range commands {
		args = append(args, command)
	}
	denied, err := client.Eval(ctx, askACL, []string{key}, args...).StringSlice()
	if errors.Is(err, redis.Nil) {
		return nil, ErrTooOld
	}
	return denied, err
}

// Advice says how to grant the commands that [Denied] returned, on the keys with a prefix.
func Advice(prefix string, denied []string) string {
	return fmt.Sprintf("give the user ~%s* +%s", prefix, strings.Join(denied, " +"))
}
