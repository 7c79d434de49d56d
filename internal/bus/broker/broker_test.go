package broker

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/secreturl"
)

func TestANonLoopbackAddressNeedsAuthentication(t *testing.T) {
	for _, listen := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		for _, cfg := range []Config{{Listen: listen}, {Listen: listen, User: "ada"}} {
			if _, err := Start(cfg); err == nil || !strings.Contains(err.Error(), "--nats-token") {
				t.Errorf("%+v: got %v", cfg, err)
			}
		}
	}
}

func TestTheEmbeddedServerChecksCredentialsAndReportsABusyPort(t *testing.T) {
	b, err := Start(Config{Listen: "127.0.0.1:0", Dir: t.TempDir(), Token: "secret", Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer b.Stop()
	if _, err := Dial(b.URL(), Access{Token: "wrong"}); err == nil || Unreachable(err) {
		t.Errorf("a wrong token got %v", err)
	}
	nc, err := Dial(b.URL(), Access{Token: "secret"})
	if err != nil {
		t.Fatal(err)
	}
	nc.Close()
	_, err = Start(Config{Listen: strings.TrimPrefix(b.URL(), "nats://"), Dir: t.TempDir(), Logger: zap.NewNop()})
	if err == nil || !strings.Contains(err.Error(), "address already in use") {
		t.Errorf("a second server got %v", err)
	}
}

func TestTwoServersNeverShareAFolder(t *testing.T) {
	cfg := Config{Listen: "127.0.0.1:0", Dir: filepath.Join(t.TempDir(), "new"), Logger: zap.NewNop()}
	for range 2 { // The folder is free again once its server has stopped.
		b, err := Start(cfg)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := Start(cfg); err == nil || !strings.Contains(err.Error(), "another Weir is using it") {
			t.Errorf("a second server got %v", err)
		}
		b.Stop()
	}
}

func TestRedactKeepsOnlyTheAddresses(t *testing.T) {
	if got := Redact("nats://ada:p@ss@a:1, token@b:2,tls://c:3,wss://d/?key=secret"); got != "nats://a:1,b:2,tls://c:3,wss://d" {
		t.Errorf("got %s", got)
	}
}

func TestAnUnescapedSecretIsRefusedAndNeverShown(t *testing.T) {
	for _, secret := range []string{"777/888", "777x/888", "777?888", "777#888", "777,888", "777%zz888", "777 888"} {
		urls := "nats://ada:" + secret + "@127.0.0.1:1"
		if err := CheckURLs(urls); !errors.Is(err, secreturl.ErrUnescaped) {
			t.Fatalf("%s: got %v", urls, err)
		}
		_, err := Dial(urls, Access{})
		if shown := fmt.Sprint(err, Redact(urls)); !errors.Is(err, secreturl.ErrUnescaped) || strings.Contains(shown, "777") || strings.Contains(shown, "888") {
			t.Errorf("%s is shown as %s", urls, shown)
		}
	}
}

func TestTheEmbeddedServerSyncsEverySecond(t *testing.T) {
	b, err := Start(Config{Listen: "127.0.0.1:0", Dir: t.TempDir(), Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer b.Stop()
	if interval := b.server.JetStreamConfig().SyncInterval; interval != time.Second {
		t.Errorf("a power cut would lose %v of writes", interval)
	}
}
