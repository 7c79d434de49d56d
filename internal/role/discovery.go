package role

import (
	"cmp"
	"encoding/json"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/weir/weir/subjects"
)

// A replica answers NATS's service discovery with the types of package micro, but not with its service,
// which takes a lock for each request. The totals are those that the subscriptions keep anyway.

const serviceName = "weir"

var (
	// notInName matches what NATS's tools do not allow in the name of an endpoint or the id of a replica.
	notInName = regexp.MustCompile(`[^\w-]`)
	// releaseVersion matches a module's version, unless the build has none.
	releaseVersion = regexp.MustCompile(`^v(\d+\.\d+\.\d+.*)`)
)

// DiscoverySubjects returns the subjects on which a replica answers service discovery.
func DiscoverySubjects(replica string) (all []string) {
	for _, verb := range []string{"PING", "INFO", "STATS"} {
		everyService := micro.APIPrefix + "." + verb
		all = append(all, everyService, everyService+"."+serviceName, everyService+"."+serviceName+"."+serviceID(replica))
	}
	return all
}

func serviceID(replica string) string { return notInName.ReplaceAllString(replica, "_") }

// Announce lists a subscription in service discovery, for as long as it lasts.
func (s *Heart) Announce(sub *nats.Subscription) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announced = append(slices.DeleteFunc(s.announced, func(old *nats.Subscription) bool { return !old.IsValid() }), sub)
}

// answerDiscovery answers until the function that it returns is called.
func (s *Heart) answerDiscovery() (stop func()) {
	var subs []*nats.Subscription
	for _, subject := range DiscoverySubjects(s.state.Replica) {
		if sub, err := s.nc.Subscribe(subject, s.describe); err == nil { // It fails only on a closed connection.
			subs = append(subs, sub)
		}
	}
	return func() {
		for _, sub := range subs {
			_ = sub.Unsubscribe() // So does this.
		}
	}
}

func (s *Heart) describe(msg *nats.Msg) {
	s.mu.Lock()
	state, announced := s.state, slices.Clone(s.announced)
	s.mu.Unlock()
	slices.SortFunc(announced, func(a, b *nats.Subscription) int { return cmp.Compare(a.Subject, b.Subject) })

	identity := micro.ServiceIdentity{
		Name: serviceName, ID: serviceID(state.Replica), Version: version(), Metadata: map[string]string{"role": state.Role, "process": state.Process},
	}
	info := micro.Info{ServiceIdentity: identity, Type: micro.InfoResponseType, Description: "Weir's " + state.Role + " role", Endpoints: []micro.EndpointInfo{}}
	stats := micro.Stats{ServiceIdentity: identity, Type: micro.StatsResponseType, Started: state.Started, Endpoints: []*micro.EndpointStats{}}
	for _, sub := range announced {
		requests, err := sub.Delivered()
		if err != nil { // The subscription has ended.
			continue
		}
		at := slices.IndexFunc(info.Endpoints, func(e micro.EndpointInfo) bool { return e.Subject == sub.Subject })
		if at < 0 { // A subject whose requests are answered side by side has several subscriptions.
			name := notInName.ReplaceAllString(strings.TrimPrefix(sub.Subject, subjects.Prefix), "-")
			at, info.Endpoints = len(info.Endpoints), append(info.Endpoints, micro.EndpointInfo{Name: name, Subject: sub.Subject, QueueGroup: sub.Queue})
			stats.Endpoints = append(stats.Endpoints, &micro.EndpointStats{Name: name, Subject: sub.Subject, QueueGroup: sub.Queue})
		}
		stats.Endpoints[at].NumRequests += int(requests)
	}
	replies := map[string]any{"PING": micro.Ping{ServiceIdentity: identity, Type: micro.PingResponseType}, "INFO": info, "STATS": stats}
	text, _ := json.Marshal(replies[strings.Split(msg.Subject, ".")[1]]) // Plain fields always encode.
	_ = msg.Respond(text)                                                // If this cannot be sent, the replica goes unlisted.
}

// version is the program's, in the form of SemVer that discovery requires.
func version() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		if match := releaseVersion.FindStringSubmatch(build.Main.Version); match != nil {
			return match[1]
		}
	}
	return "0.0.0"
}
