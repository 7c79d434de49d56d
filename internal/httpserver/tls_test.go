package httpserver

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
)

func TestTheGaugeFollowsTheServedCertificateWithoutAHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, metrics := testenv.NewCertificate(t), prometheus.NewRegistry()
		_, err := TLSFlags{Cert: first.File, Key: first.KeyFile}.Config(zap.NewNop(), metrics)
		testenv.Must(t, err)
		expectExpiryOf := func(served testenv.Certificate) {
			t.Helper()
			time.Sleep(2 * reloadInterval)
			families, err := metrics.Gather()
			testenv.Must(t, err)
			got, want := families[0].GetMetric()[0].GetGauge().GetValue(), served.TLS.Certificates[0].Leaf.NotAfter.Unix()
			if name := families[0].GetName(); name != "weir_tls_certificate_expiry_timestamp_seconds" || int64(got) != want {
				t.Errorf("%s is %.0f, want %d", name, got, want)
			}
		}
		expectExpiryOf(first)

		second := testenv.NewCertificate(t)
		testenv.Must(t, os.Rename(second.File, first.File))
		expectExpiryOf(first) // The old key does not fit the new certificate.
		testenv.Must(t, os.Rename(second.KeyFile, first.KeyFile))
		expectExpiryOf(second)
	})
}
