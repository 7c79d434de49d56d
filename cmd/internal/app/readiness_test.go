package app

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/testenv"
)

// startFakeNATS starts a server that greets clients with these members in its INFO, and answers pings.
func startFakeNATS(t *testing.T, info string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				fmt.Fprintf(conn, "INFO {%s}\r\n", info)
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					if lines.Text() == "PING" {
						fmt.Fprint(conn, "PONG\r\n")
					}
				}
			}()
		}
	}()
	return "nats://" + listener.Addr().String()
}

// idleRoles is a service in which every role has started and does nothing.
type idleRoles struct {
	*readiness
	health map[string]func(error)
	logs   *observer.ObservedLogs
}

func startIdleRoles(t *testing.T, info string) idleRoles {
	core, logs := observer.New(zap.WarnLevel)
	s := &service{host: Host{Logger: zap.New(core)}, policy: new(policyFile), addresses: Addresses{NATS: startFakeNATS(t, info)}}
	t.Cleanup(s.stop)
	roles := idleRoles{newReadiness(roleSpecs, s.storageProblem, prometheus.NewRegistry()), map[string]func(error){}, logs}
	for _, status := range roles.roles {
		status.spec.run = func(ctx context.Context, env roleEnv) error {
			roles.health[status.spec.name] = env.Health
			env.Ready()
			<-ctx.Done()
			return nil
		}
		testenv.Must(t, s.startRole(t.Context(), status))
	}
	return roles
}

func (r idleRoles) expect(t *testing.T, target string, status int, line string) {
	t.Helper()
	response := httptest.NewRecorder()
	r.ServeHTTP(response, httptest.NewRequest(http.MethodGet, target, nil))
	if response.Code != status || !strings.Contains(response.Body.String(), line+"\n") {
		t.Errorf("%s answered %d %q, want %d %q", target, response.Code, response.Body, status, line)
	}
}

func TestReadyNamesTheRoleThatCannotWork(t *testing.T) {
	roles := startIdleRoles(t, `"version": "2.15.0"`)
	roles.health["audit"](errors.Join(errors.New("disk full"), errors.New("no leader")))
	roles.expect(t, "/ready", http.StatusServiceUnavailable, "audit: disk full; no leader")
	roles.expect(t, "/ready?role=limiter", http.StatusOK, "ready")
	roles.expect(t, "/ready?role=limitr", http.StatusNotFound, "does not run that role")
	roles.health["audit"](nil)
	roles.expect(t, "/ready", http.StatusOK, "ready")
}

func TestARoleIsNotReadyOnTooOldANATS(t *testing.T) {
	roles := startIdleRoles(t, `"version": "2.9.10"`)
	roles.expect(t, "/ready", http.StatusServiceUnavailable, "alerts: needs NATS 2.10.0 or later, and the server is 2.9.10")
	roles.expect(t, "/ready?role=limiter", http.StatusOK, "ready")
	roles.expect(t, "/ready?role=audit", http.StatusOK, "ready")
	if roles.logs.FilterMessageSnippet("too old").Len() == 0 {
		t.Error("nothing was logged on connecting")
	}
}

func TestOnlyAClusterOlderThanAdvisedIsWarnedOf(t *testing.T) {
	for info, wantWarning := range map[string]bool{
		`"version": "2.10.29", "cluster": "east"`:     true,
		`"version": "2.12.2-RC.1", "cluster": "east"`: true,
		`"version": "2.12.15", "cluster": "east"`:     false,
		`"version": "custom", "cluster": "east"`:      false,
		`"version": "2.10.29"`:                        false,
	} {
		roles := startIdleRoles(t, info)
		roles.expect(t, "/ready", http.StatusOK, "ready")
		if warned := roles.logs.FilterMessageSnippet("older than advised").Len() > 0; warned != wantWarning {
			t.Errorf("%s: logged %v", info, roles.logs.All())
		}
	}
}
