// Package httpserver holds what Weir's listeners share: a certificate that follows its files, and the
// tests by which they decide who may use them.
package httpserver

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

// reloadInterval is the least time between two readings of the files.
const reloadInterval = time.Second

// TLSFlags names the files. The flags are made from its struct tags.
type TLSFlags struct {
	Cert string `group:"TLS" name:"tls-cert" placeholder:"FILE" help:"Certificate for every HTTP and gRPC listener, reloaded when it changes."`
	Key  string `group:"TLS" name:"tls-key" placeholder:"FILE" help:"Key of the certificate."`
}

// Load reads the files. It returns nil if the flags name none.
func (f TLSFlags) Load() (*tls.Certificate, error) {
	if f.Cert == "" && f.Key == "" {
		return nil, nil
	}
	if f.Cert == "" || f.Key == "" {
		return nil, errors.New("--tls-cert and --tls-key go together")
	}
	pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	return &pair, nil
}

// Config returns the settings for a listener, or nil if the flags name no files. A new connection gets
// the certificate that is in the files then. While they are wrong, as they are when only one of the two
// has been replaced, it gets the last good one. A gauge says when the one in use expires.
func (f TLSFlags) Config(logger *zap.Logger, metrics prometheus.Registerer) (*tls.Config, error) {
	first, err := f.Load()
	if first == nil {
		return nil, err
	}
	var current atomic.Pointer[tls.Certificate]
	current.Store(first)
	reloads, complaints := rate.Sometimes{Interval: reloadInterval}, rate.Sometimes{Interval: time.Minute}
	reload := func() {
		latest, err := f.Load()
		if err != nil {
			complaints.Do(func() { logger.Error("the certificate's files are wrong; keeping the old certificate", zap.Error(err)) })
		} else if old := current.Swap(latest); !old.Leaf.Equal(latest.Leaf) {
			logger.Info("certificate reloaded", zap.Time("expires", latest.Leaf.NotAfter))
		}
	}
	served := func() *tls.Certificate {
		reloads.Do(reload)
		return current.Load()
	}
	// A scrape looks at the files too, since Prometheus keeps its connection and may be the only client.
	metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_tls_certificate_expiry_timestamp_seconds", Help: "When the certificate that new connections get expires, in Unix time.",
	}, func() float64 { return float64(served().Leaf.NotAfter.Unix()) }))
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return served(), nil },
	}, nil
}

// WrapTLS makes a listener speak TLS, unless config is nil. It offers the preferred protocols, and then HTTP/1.1.
func WrapTLS(listener net.Listener, config *tls.Config, preferred ...string) net.Listener {
	if config == nil {
		return listener
	}
	config = config.Clone()
	config.NextProtos = slices.Concat(preferred, []string{"http/1.1"})
	return tls.NewListener(listener, config)
}

// ErrorLog returns the log for an HTTP server's own errors. Anyone who can connect can fail a
// handshake, so it shows those failures only once a minute.
func ErrorLog(logger *zap.Logger) *log.Logger {
	return log.New(&errorWriter{logger: logger, handshakes: rate.Sometimes{Interval: time.Minute}}, "", 0)
}

type errorWriter struct {
	logger     *zap.Logger
	handshakes rate.Sometimes
}

func (w *errorWriter) Write(line []byte) (int, error) {
	warn := func() { w.logger.Warn(strings.TrimSpace(string(line))) }
	if bytes.HasPrefix(line, []byte("http: TLS handshake error")) {
		w.handshakes.Do(warn)
	} else {
		warn()
	}
	return len(line), nil
}
