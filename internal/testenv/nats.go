package testenv

import (
	"fmt"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/broker"
)

// NATS is a real NATS server with JetStream. It keeps its address when it is restarted.
type NATS struct {
	URL     string
	Address string

	t       testing.TB
	options *server.Options
	server  *server.Server
}

// StartNATS starts a server, after letting configure change its options.
func StartNATS(t testing.TB, configure ...func(*server.Options)) *NATS {
	t.Helper()
	n := &NATS{t: t, options: &server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true,
		JetStream: true, StoreDir: t.TempDir(), JetStreamMaxStore: 1 << 40, JetStreamMaxMemory: 1 << 30,
	}}
	for _, change := range configure {
		change(n.options)
	}
	if n.options.Port == server.RANDOM_PORT {
		n.options.Port = portOf(t, FreeAddress(t))
	}
	n.Start()
	n.Address = n.server.Addr().String()
	n.URL = "nats://" + n.Address
	t.Cleanup(n.Stop)
	return n
}

// StartNATSCluster starts three servers and waits until they have a JetStream leader.
func StartNATSCluster(t testing.TB) []*NATS {
	t.Helper()
	routes := make([]*url.URL, 3)
	for i := range routes {
		routes[i] = &url.URL{Scheme: "nats", Host: FreeAddress(t)}
	}
	nodes := make([]*NATS, len(routes))
	for i, route := range routes {
		nodes[i] = StartNATS(t, func(o *server.Options) {
			o.ServerName, o.Routes = fmt.Sprint("node", i), routes
			o.Cluster = server.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: portOf(t, route.Host)}
		})
	}
	Eventually(t, "a JetStream leader with every peer", func() bool {
		for _, node := range nodes {
			if len(node.server.JetStreamClusterPeers()) == len(nodes) {
				return true
			}
		}
		return false
	})
	return nodes
}

// StartLeafNode starts a hub whose JetStream has the domain, and a leaf node that has no JetStream of its own.
func StartLeafNode(t testing.TB, domain string) (leaf, hub *NATS) {
	t.Helper()
	address := FreeAddress(t)
	hub = StartNATS(t, func(o *server.Options) {
		o.ServerName, o.JetStreamDomain = "hub", domain
		o.LeafNode = server.LeafNodeOpts{Host: "127.0.0.1", Port: portOf(t, address)}
	})
	leaf = StartNATS(t, func(o *server.Options) {
		o.ServerName, o.JetStream = "leaf", false
		o.LeafNode.Remotes = []*server.RemoteLeafOpts{{URLs: []*url.URL{{Scheme: "nats-leaf", Host: address}}}}
	})
	nc := leaf.Connect()
	Eventually(t, "the link to the hub", func() bool {
		_, err := nc.Request("$JS."+domain+".API.INFO", nil, time.Second)
		return err == nil
	})
	return leaf, hub
}

func portOf(t testing.TB, address string) int {
	t.Helper()
	parsed, err := netip.ParseAddrPort(address)
	Must(t, err)
	return int(parsed.Port())
}

// URLs joins the servers' URLs with commas, as a NATS client takes them.
func URLs(nodes []*NATS) string {
	urls := make([]string, len(nodes))
	for i, node := range nodes {
		urls[i] = node.URL
	}
	return strings.Join(urls, ",")
}

// Start starts a stopped server again.
func (n *NATS) Start() {
	n.t.Helper()
	var err error
	n.server, err = server.NewServer(n.options.Clone())
	Must(n.t, err)
	n.server.Start()
	if !n.server.ReadyForConnections(Patience) {
		n.t.Fatal("NATS did not start")
	}
}

// Stop stops the server.
func (n *NATS) Stop() {
	n.server.Shutdown()
	n.server.WaitForShutdown()
}

// StopJetStream leaves the server running without JetStream, as one whose disk has failed does.
func (n *NATS) StopJetStream() {
	n.t.Helper()
	Must(n.t, n.server.ShutdownJetStream())
}

// RestartEmpty brings the server back without anything that it had stored.
func (n *NATS) RestartEmpty() {
	n.t.Helper()
	n.Stop()
	n.options.StoreDir += "/empty"
	n.Start()
}

// Leads says whether the server leads the stream.
func (n *NATS) Leads(stream string) bool {
	return n.server.JetStreamIsStreamLeader(server.DEFAULT_GLOBAL_ACCOUNT, stream)
}

// Connect opens a connection to this server.
func (n *NATS) Connect() *nats.Conn {
	n.t.Helper()
	return Connect(n.t, n.URL)
}

// Connect opens a connection with the settings that the service uses.
func Connect(t testing.TB, urls string) *nats.Conn {
	t.Helper()
	nc, err := broker.Connect(urls, broker.Access{}, zap.NewNop())
	Must(t, err)
	t.Cleanup(nc.Close)
	return nc
}
