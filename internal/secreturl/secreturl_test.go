package secreturl

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"
)

func TestAWellFormedURLIsShownAsItsSchemeAndHosts(t *testing.T) {
	for raw, want := range map[string]string{
		"redis://:p%2Fw@cache:6379/0":                 "redis://cache:6379",
		"nats://ada:p@ss@[::1]:4222":                  "nats://[::1]:4222",
		"token@nats:4222":                             "nats:4222",
		"redis://s1?master_name=main&password=secret": "redis://s1",
		"redis://s1?password=se@cret":                 "redis://...",
		"mongodb://ada:secret@a:1,b/audit?w=1":        "mongodb://a:1,b",
		"https://hooks.example/services/secret":       "https://hooks.example",
		"https://hooks.example/team@tenant/secret":    "https://...",
		"unix:///run/redis.sock":                      "unix://",
	} {
		if got, err := Redact(raw), Check(raw); got != want || err != nil {
			t.Errorf("%s: got %s, %v; want %s", raw, got, err, want)
		}
	}
}

func TestAnUnescapedPasswordIsRefusedWithAdvice(t *testing.T) {
	for _, password := range []string{"abc/def", "123/def", "abc?def", "123?def", "abc?d=ef", "123#def", "abc%zz", "abc def", "abc@x/def"} {
		raw := "redis://:" + password + "@cache"
		if got, err := Redact(raw), Check(raw); got != "redis://..." || !errors.Is(err, ErrUnescaped) {
			t.Errorf("%s: got %s, %v", raw, got, err)
		}
	}
}

func TestCauseDropsTheURL(t *testing.T) {
	err := fmt.Errorf("post: %w", &url.Error{Op: "Post", URL: "https://hooks.example/secret", Err: errors.New("refused")})
	if got := Cause(err).Error(); got != "refused" {
		t.Errorf("got %s", got)
	}
}

func FuzzNoPartOfAPasswordIsShown(f *testing.F) {
	for _, middle := range []string{"", "/", "@", "?a=", "#", ",", "://", "\n"} {
		f.Add(middle)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		raw := "redis://ada:777" + middle + "888@cache:6379"
		if shown := fmt.Sprint(Redact(raw), Check(raw)); strings.Contains(shown, "777") || strings.Contains(shown, "888") {
			t.Errorf("%q is shown as %s", raw, shown)
		}
	})
}
