package oncall

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
)

const wellFormedKey = "0123456789abcdef0123456789abcdef"

func TestPagerDutyDropsAPageOnlyIfItsAnswerBlamesThePage(t *testing.T) {
	for answer, wantDropped := range map[string]bool{
		"":                    false,
		"Invalid routing key": false,
		`{"status":"invalid event","errors":["Length of 'routing_key' is incorrect (should be 32 characters)"]}`: false,
		`{"status":"invalid event","errors":["'payload.summary' is missing or blank"]}`:                          true,
	} {
		target, err := PagerDuty(serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, answer, http.StatusBadRequest) }), wellFormedKey)
		testenv.Must(t, err)
		refused, ok := errors.AsType[refusal](target.post(t.Context(), newClient(), adaFiring))
		if !ok || refused.pageAtFault != wantDropped {
			t.Errorf("%q gave %+v", answer, refused)
		}
	}
}

// This test only builds targets, and posts nothing.
func TestAPagerDutyKeyOfTheWrongShapeIsNoticed(t *testing.T) {
	for _, c := range []struct {
		url, key           string
		warned, sureToFail bool
	}{
		{PagerDutyURL, wellFormedKey + "\n", false, false},
		{PagerDutyURL, "u+restApiKey_20chars", true, true},
		{"http://127.0.0.1/compatible", "its-own-kind", true, false},
	} {
		target, err := PagerDuty(c.url, c.key)
		testenv.Must(t, err)
		if (target.warning != nil) != c.warned || target.sureToFail != c.sureToFail {
			t.Errorf("%+v: the warning is %v, and sureToFail is %v", c, target.warning, target.sureToFail)
		}
	}
}

func TestAnUnescapedPasswordIsRefusedWithAdvice(t *testing.T) {
	for _, password := range []string{"s3c/r3t", "s3c#r3t", "s3c?r3t", "s3c%r3t", "s3c r3t", "337/r3t", "337?r3t", "337#r3t"} {
		_, err := Alertmanager("http://weir:" + password + "@127.0.0.1")
		if err == nil || !strings.Contains(err.Error(), "%2F") || strings.Contains(err.Error(), password[:3]) || strings.Contains(err.Error(), "r3t") {
			t.Errorf("%s gave: %v", password, err)
		}
	}
}

func TestAFailedPostShowsNoPartOfTheURL(t *testing.T) {
	untrusted := httptest.NewTLSServer(http.NotFoundHandler())
	t.Cleanup(untrusted.Close)
	echoing := serve(t, func(w http.ResponseWriter, r *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprintf(conn, "%s\r\n", r.URL)
		conn.Close()
	})
	for base, want := range map[string]string{
		"http://" + testenv.FreeAddress(t): "refused",
		untrusted.URL:                      "certificate",
		echoing:                            "HTTP answer",
	} {
		target, err := Webhook(base + "/s3cr3t")
		testenv.Must(t, err)
		got := fmt.Sprint(target.post(t.Context(), newClient(), adaFiring))
		if !strings.Contains(got, want) || strings.Contains(got, "s3cr3t") || strings.Contains(got, target.url.Port()) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	unresolved := &url.Error{Op: "Post", Err: &net.DNSError{Name: "s3cr3t.example", Err: "no such host"}}
	if got := withoutSecrets(unresolved).Error(); strings.Contains(got, "s3cr3t") {
		t.Errorf("got %s", got)
	}
}

func TestARealAlertmanagerResolvesAtOnceThoughOurClockIsAhead(t *testing.T) {
	t.Parallel()
	program, address, folder := testenv.Program(t, "prometheus-alertmanager"), testenv.FreeAddress(t), t.TempDir()
	config := filepath.Join(folder, "alertmanager.yml")
	testenv.Must(t, os.WriteFile(config, []byte("{route: {receiver: nobody}, receivers: [{name: nobody}]}"), 0o600))
	testenv.Start(t, program, "--config.file", config, "--storage.path", folder, "--web.listen-address", address, "--cluster.listen-address=").
		AwaitListening(t, address)
	endpoint := "http://" + address + alertmanagerPath

	const ahead = 10 * time.Second
	for _, age := range []time.Duration{0, time.Hour} {
		alert := adaFiring
		alert.Subject, alert.Since = age.String(), time.Now().Add(ahead-age)
		for _, alert.Status = range []string{admin.Firing, admin.Resolved} {
			body, err := encodeAlertmanager(alert, time.Now().Add(ahead))
			testenv.Must(t, err)
			posted, err := http.Post(endpoint, "application/json", bytes.NewReader(body))
			testenv.Must(t, err)
			posted.Body.Close()
			listed, err := http.Get(endpoint)
			testenv.Must(t, err)
			firing, _ := io.ReadAll(listed.Body)
			listed.Body.Close()
			if bytes.Contains(firing, []byte(alert.Name)) != (alert.Status == admin.Firing) {
				t.Errorf("after a post that is %s and %v old, Alertmanager lists %s", alert.Status, age, firing)
			}
		}
	}
}
