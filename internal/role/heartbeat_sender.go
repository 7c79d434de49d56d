package role

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/retry"
)

// fullFor is how long a thing is reported as full after it was last found so. Without this delay,
// one that hovers at its bound would page again and again.
const fullFor = time.Minute

// Heart publishes the heartbeats of one replica. A nil *Heart ignores reports of trouble, so a test
// of one part of a role need not start one.
type Heart struct {
	nc      *nats.Conn
	cancel  context.CancelFunc
	running sync.WaitGroup
	// policyProblem may be nil.
	policyProblem func() string

	mu    sync.Mutex
	state Heartbeat
	full  map[string]foundFull // by Full.What
	// announced holds the subscriptions that service discovery lists.
	announced []*nats.Subscription
}

type foundFull struct {
	Full
	at time.Time
}

// StartHeart sends heartbeats and answers service discovery until [Heart.Stop]. If replica is empty, it makes up a name.
func StartHeart(nc *nats.Conn, role, replica string) *Heart {
	return startHeart(nc, role, replica, nil)
}

func startHeart(nc *nats.Conn, role, replica string, policyProblem func() string) *Heart {
	host, _ := os.Hostname() // Without a host name, the process is named by its id alone.
	replica = cmp.Or(replica, host+"-"+strings.ToLower(rand.Text()[:6]))
	ctx, cancel := context.WithCancel(context.Background())
	s := &Heart{
		nc: nc, cancel: cancel, policyProblem: policyProblem, full: map[string]foundFull{},
		state: Heartbeat{
			Role: role, Replica: replica, Process: fmt.Sprintf("%s:%d", host, os.Getpid()), Started: time.Now().UTC(),
			Format: Format, FailingTargets: map[string]string{},
		},
	}
	stopDiscovery := s.answerDiscovery()
	s.running.Go(func() {
		defer stopDiscovery()
		for {
			s.Beat()
			if retry.Sleep(ctx, HeartbeatInterval) != nil {
				return
			}
		}
	})
	return s
}

// Beat sends a heartbeat now.
func (s *Heart) Beat() {
	if s != nil {
		s.publish(s.message(time.Now()))
	}
}

// Replica returns the name of this run of the role.
func (s *Heart) Replica() string { return s.state.Replica }

// Process returns HOST:PID.
func (s *Heart) Process() string { return s.state.Process }

// SetPolicy records the digest of the policy in force.
func (s *Heart) SetPolicy(digest string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Policy = digest
}

// Stop sends a last heartbeat, which says that the replica is stopping on purpose.
func (s *Heart) Stop() {
	if s == nil {
		return
	}
	s.cancel()
	s.running.Wait()
	last := s.message(time.Now())
	last.Stopping = true
	s.publish(last)
}

// SetProblem records why the replica cannot work, or with nil that it works again. The error's text
// goes into a page, so it must hold no secret.
func (s *Heart) SetProblem(problem error) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Problem = ""
	if problem != nil {
		s.state.Problem = shorten(problem.Error())
	}
}

// ReportFull records that a shared thing is full now. Call it each time that the thing turns
// something away: it does not wait for NATS, and the report ends a minute after the last call.
func (s *Heart) ReportFull(full Full) {
	if s == nil {
		return
	}
	full = Full{What: shorten(full.What), Holder: shorten(full.Holder), Effect: shorten(full.Effect)}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.full[full.What]; known || len(s.full) < MaxFull {
		s.full[full.What] = foundFull{full, time.Now()}
	}
}

// SetTargetProblem records why an on-call target takes no pages, or with nil that it takes them again.
func (s *Heart) SetTargetProblem(target string, problem error) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.state.FailingTargets, target)
	if problem != nil {
		s.state.FailingTargets[target] = shorten(problem.Error())
	}
}

// message returns the replica's state at a time.
func (s *Heart) message(now time.Time) Heartbeat {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.full, func(_ string, found foundFull) bool { return now.Sub(found.at) >= fullFor })
	message := s.state
	if s.policyProblem != nil {
		message.PolicyProblem = shorten(s.policyProblem())
	}
	message.FailingTargets = maps.Clone(s.state.FailingTargets)
	for _, what := range slices.Sorted(maps.Keys(s.full)) {
		message.Full = append(message.Full, s.full[what].Full)
	}
	return message
}

func (s *Heart) publish(message Heartbeat) {
	if !s.nc.IsConnected() {
		return // The client would keep the heartbeat, and send it when it is out of date.
	}
	data, _ := json.Marshal(message)         // Plain fields always encode.
	_ = s.nc.Publish(HeartbeatSubject, data) // The next heartbeat makes up for a lost one.
}

// shorten also puts a list of errors on one line.
func shorten(text string) string {
	text = strings.ReplaceAll(text, "\n", "; ")
	return strings.ToValidUTF8(text[:min(len(text), maxTextBytes)], "")
}
