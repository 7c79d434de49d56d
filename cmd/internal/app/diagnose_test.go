package app

import (
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/doctor"
	"github.com/weir/weir/internal/httpserver"
	"github.com/weir/weir/internal/testenv"
)

func TestTheVersionOfNATSIsJudgedForTheRolesThatRun(t *testing.T) {
	for _, c := range []struct {
		role, version string
		inCluster     bool
		want          doctor.Level
	}{
		{"limiter", "2.9.10", false, doctor.OK},
		{"outbound", "2.9.10", false, doctor.Failure},
		{"outbound", "2.10.0", false, doctor.OK},
		{"outbound", "2.10.0", true, doctor.Warning},
	} {
		cfg := Config{Roles: []string{c.role}}
		if got := cfg.diagnoseVersion(c.version, c.inCluster); len(got) != 1 || got[0].Level != c.want {
			t.Errorf("%+v: %q", c, got)
		}
	}
}

func TestACertificateNearItsEndIsReported(t *testing.T) {
	certificate := testenv.NewCertificate(t)
	cfg := Config{TLS: httpserver.TLSFlags{Cert: certificate.File, Key: certificate.KeyFile}}
	expiry := certificate.TLS.Certificates[0].Leaf.NotAfter
	for left, want := range map[time.Duration]doctor.Level{time.Hour: doctor.OK, time.Minute: doctor.Warning, -time.Minute: doctor.Failure} {
		if got := cfg.diagnoseCertificate(expiry.Add(-left)); got[0].Level != want {
			t.Errorf("with %v left: %q", left, got)
		}
	}
}
