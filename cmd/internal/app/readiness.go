package app

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// pingTimeout is how long NATS may take to answer when /ready is asked.
const pingTimeout = 2 * time.Second

var errNoNATS = errors.New("NATS does not answer")

// readiness serves /ready and the gauges that mirror it. Redis plays no part in it, because Weir
// answers checks without Redis.
type readiness struct {
	roles    []*roleStatus
	stopping atomic.Bool
}

// newReadiness tracks these roles, none of which has started yet. storageProblem says why JetStream
// cannot store.
func newReadiness(specs []roleSpec, storageProblem func() error, metrics prometheus.Registerer) *readiness {
	r := new(readiness)
	gauge := func(opts prometheus.GaugeOpts, roles ...*roleStatus) {
		promauto.With(metrics).NewGaugeFunc(opts, func() float64 {
			if r.stopping.Load() || slices.ContainsFunc(roles, func(role *roleStatus) bool { return role.problem() != nil }) {
				return 0
			}
			return 1
		})
	}
	for _, spec := range specs {
		role := &roleStatus{spec: spec, storageProblem: storageProblem}
		r.roles = append(r.roles, role)
		gauge(prometheus.GaugeOpts{Name: "weir_role_ready", Help: "1 while the role can work.", ConstLabels: prometheus.Labels{"role": spec.name}}, role)
	}
	gauge(prometheus.GaugeOpts{Name: "weir_ready", Help: "1 while every role can work. At 0, /ready says why."}, r.roles...)
	return r
}

// ServeHTTP answers 200, or 503 with a line for each role that cannot work. With ?role=NAME it
// judges that role alone.
func (r *readiness) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	roles := r.roles
	if name := request.URL.Query().Get("role"); name != "" {
		i := slices.IndexFunc(roles, func(role *roleStatus) bool { return strings.EqualFold(role.spec.name, name) })
		if i < 0 {
			http.Error(w, "this process does not run that role", http.StatusNotFound)
			return
		}
		roles = roles[i : i+1]
	}
	if r.stopping.Load() {
		http.Error(w, "stopping", http.StatusServiceUnavailable)
		return
	}
	ctx, cancel := context.WithTimeout(request.Context(), pingTimeout)
	defer cancel()
	var lines []string
	for _, role := range roles {
		err := role.problem()
		// A stalled connection still looks connected, so only a round trip can tell.
		if err == nil && role.conn.Load().FlushWithContext(ctx) != nil {
			err = errNoNATS
		}
		if err != nil {
			lines = append(lines, role.spec.name+": "+strings.ReplaceAll(err.Error(), "\n", "; "))
		}
	}
	if len(lines) > 0 {
		http.Error(w, strings.Join(lines, "\n"), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ready")
}

// roleStatus is what is known about whether one role can work.
type roleStatus struct {
	spec           roleSpec
	storageProblem func() error

	conn    atomic.Pointer[nats.Conn] // set before started is
	started atomic.Bool
	// health is what the role last said about itself.
	health atomic.Pointer[error]
}

func (s *roleStatus) setHealth(problem error) { s.health.Store(&problem) }

// problem says why the role cannot work, or is nil. Of several reasons it gives the one that is
// likely to have caused the others.
func (s *roleStatus) problem() error {
	if nc := s.conn.Load(); nc != nil {
		if !nc.IsConnected() {
			return errNoNATS
		}
		if err := s.spec.checkNATS(nc.ConnectedServerVersion()); err != nil {
			return err
		}
	}
	if err := s.storageProblem(); err != nil && s.spec.needsStorage {
		return err
	}
	if reported := s.health.Load(); reported != nil && *reported != nil {
		return *reported
	}
	if !s.started.Load() {
		return errors.New("starting")
	}
	return nil
}
