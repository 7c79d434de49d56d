package adaptive

import (
	"cmp"
	"encoding/json"
	"maps"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
)

const (
	// A replica sends news after each step, and at least every newsInterval. One that has sent none for
	// peerTimeout is taken to be gone. These go by the real clock.
	newsInterval = 400 * time.Millisecond
	peerTimeout  = 3 * newsInterval
)

// news is what one replica tells the others.
type news struct {
	Replica string         `json:"replica"`
	Used    map[string]use `json:"used,omitempty"`
	// States is sent by the leader only.
	States map[string]state `json:"states,omitempty"`
	// Started is when it began to adapt limits.
	Started time.Time `json:"started"`

	heard time.Time
}

// peers is what a replica knows of the others. The roster would not do: it is seconds slower to miss a leader.
type peers struct {
	rpc.Peers
	started, told time.Time
	latest        map[string]*news
}

func newPeers(nc *nats.Conn, replica string) peers {
	return peers{Peers: rpc.NewPeers(nc, "adaptive", replica), started: time.Now(), latest: map[string]*news{}}
}

// leads says whether the replica of that name is the oldest that is alive.
func (p *peers) leads(replica string) bool {
	maps.DeleteFunc(p.latest, func(_ string, n *news) bool { return time.Since(n.heard) > peerTimeout })
	for _, n := range p.latest {
		if p.isElder(n, replica) {
			return false
		}
	}
	return true
}

// isElder says whether the sender of the news started before this replica.
func (p *peers) isElder(n *news, replica string) bool {
	return cmp.Or(n.Started.Compare(p.started.Round(0)), cmp.Compare(n.Replica, replica)) < 0
}

// totalUse adds what the other replicas admit to this one's.
func (p *peers) totalUse(name string, own use) float64 {
	for _, n := range p.latest {
		own.Rates, own.Leases = own.Rates+n.Used[name].Rates, max(own.Leases, n.Used[name].Leases)
	}
	return max(own.Rates, own.Leases)
}

func (a *Adapter) tellPeers(changed, leads bool) {
	if !changed && time.Since(a.peers.told) < newsInterval {
		return
	}
	a.peers.told = time.Now()
	n := news{Replica: a.Replica, Started: a.peers.started, Used: map[string]use{}, States: map[string]state{}}
	for name, e := range *a.entries.Load() {
		n.Used[name] = e.used
		if leads {
			n.States[name] = e.state
		}
	}
	text, _ := json.Marshal(n) // No number in it can be infinite.
	a.peers.Tell(text)         // The next news replaces any that is lost.
}

func (a *Adapter) hearPeer(msg *nats.Msg) {
	n := &news{heard: time.Now()}
	if json.Unmarshal(msg.Data, n) != nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.peers.latest[n.Replica] = n
	if !a.peers.isElder(n, a.Replica) {
		return
	}
	for name, s := range n.States {
		if e := (*a.entries.Load())[name]; e != nil && s.Factor > 0 && s.Factor <= 1 {
			e.set(s)
		}
	}
}
