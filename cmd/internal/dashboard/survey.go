package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
)

// Survey asks the roles how they are, and returns what they have answered when ctx ends, if not before.
func (d *Dashboard) Survey(ctx context.Context) *problems.Facts {
	f := new(problems.Facts)
	var all sync.WaitGroup
	all.Go(func() { f.Limiters = convert(d.replicas.read(ctx), answering) })
	all.Go(func() { f.Roster = d.roster.read(ctx) })
	all.Go(func() { f.Gateways = d.gateways.read(ctx) })
	all.Go(func() {
		if f.Alerts = d.alerts.read(ctx); f.Alerts.Data != nil && f.Alerts.Data.FiringTotal > 0 {
			f.ChangesOf = changesOf(d.changes.read(ctx).Current())
		}
	})
	all.Go(func() {
		f.Webhooks = convert(d.webhooks.read(ctx), func(w *webhooks) admin.Queues { return w.Queues })
		if f.Cleared = d.cleared(); f.Webhooks.Trouble != "" {
			f.Stranded = d.stranded.read(ctx)
		}
	})
	all.Wait()
	f.Now = time.Now()
	return f
}

// answering returns the limiters that answered the latest poll.
func answering(replicas *[]replica) (statuses []admin.LimiterStatus) {
	for _, r := range *replicas {
		if !r.Silent {
			r.Services = r.tallies
			statuses = append(statuses, r.LimiterStatus)
		}
	}
	return statuses
}

// headline is green only if every role has been heard from, and nothing is left to deal with.
func headline(f *problems.Facts, list []problems.Problem) finding {
	open, worst := 0, plain
	for _, p := range list {
		if p.DealtWith != "" {
			continue
		}
		open++
		tones := map[policy.Severity]tone{policy.Critical: bad, policy.High: bad, policy.Medium: warn}
		if t := cmp.Or(tones[p.Severity], plain); p.SilencedUntil.IsZero() && worstFirst(t, worst) < 0 {
			worst = t
		}
	}
	switch {
	case open == 1:
		return finding{Tone: worst, Label: "1 thing needs attention"}
	case open > 1:
		return finding{Tone: worst, Label: fmt.Sprint(open, " things need attention")}
	case !f.Complete():
		return finding{Tone: plain, Label: "Asking the deployment…"}
	case f.Alerts.Data != nil && f.Alerts.Data.CatchingUp:
		return finding{plain, "Nothing needs attention so far", "The alerts role is still catching up on events, so more may fire."}
	case len(list) > 0:
		return finding{Tone: good, Label: "Nothing needs attention"}
	default:
		return finding{good, "Nothing needs attention", "No alert is firing, and every process that Weir knows of is running."}
	}
}

// storeFigure sums up where the limiters keep their counts.
func storeFigure(f *problems.Facts, list []problems.Problem) finding {
	limiters := f.Limiters.Current()
	if limiters == nil {
		return finding{plain, "–", "no answer"}
	}
	all := admin.Plural(len(*limiters), "limiter")
	failing := len(slices.DeleteFunc(slices.Clone(*limiters), func(l admin.LimiterStatus) bool { return l.Store.Up }))
	switch {
	case failing > 0:
		return finding{bad, "Failing", fmt.Sprintf("on %d of %s", failing, all)}
	case slices.ContainsFunc(list, func(p problems.Problem) bool { return p.Name == problems.LimitersSplit }):
		return finding{bad, "Not shared", "the " + all + " count apart"}
	case (*limiters)[0].Store.Kind == "memory":
		return finding{good, "Healthy", "in memory, " + all}
	default:
		return finding{good, "Healthy", "Redis, " + all}
	}
}

// firstChecks returns a command that sends a check through each open door, while no limiter has decided any.
func firstChecks(f *problems.Facts, scheme string) []admin.Offer {
	limiters := f.Limiters.Current()
	if limiters == nil || slices.ContainsFunc(*limiters, func(l admin.LimiterStatus) bool { return len(l.Services) > 0 }) {
		return nil
	}
	offers := []admin.Offer{{Text: "Over NATS:", Command: "weir check hello --user ada"}}
	doors := map[admin.Entry]string{}
	for _, gateway := range *cmp.Or(f.Gateways.Current(), new([]admin.GatewayStatus)) {
		for entry, address := range gateway.Addresses {
			if entry != admin.API || !gateway.APIOff {
				doors[entry] = address
			}
		}
	}
	// url also says whether other machines can connect, in which case the API wants its token.
	url := func(address string) (text string, open bool) {
		bound, _ := netip.ParseAddrPort(address) // It is that of a listener.
		if bound.Addr().IsUnspecified() {
			address = net.JoinHostPort("localhost", fmt.Sprint(bound.Port()))
		}
		return scheme + "://" + address, !bound.Addr().IsLoopback()
	}
	if address := doors[admin.API]; address != "" {
		base, open := url(address)
		command := "curl " + admin.Argument(base+"/v1/check") + ` --json '{"resource": "hello", "user": "ada"}'`
		if open {
			command += ` -H "Authorization: Bearer $WEIR_GATEWAY_TOKEN"`
		}
		offers = append(offers, admin.Offer{Text: "Through the HTTP API:", Command: command})
	}
	if address := doors[admin.Proxy]; address != "" {
		base, _ := url(address)
		offers = append(offers, admin.Offer{Text: "Through the proxy:", Command: "curl -i " + admin.Argument(base+"/")})
	}
	return offers
}
