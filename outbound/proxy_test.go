package outbound_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/subjects"
)

func TestWebhooksGoThroughTheProxyUnlessTheirAddressIsRefused(t *testing.T) {
	s, rec, proxy := newTestbed(t), newReceiver(t, nil), newReceiver(t, nil)
	s.startWorker(fastQueue, "proxy: "+strings.Replace(proxy.URL, "//", "//weir:password@", 1))
	s.send(subjects.Webhook{Tenant: "a", URL: strings.Replace(rec.URL, "127.0.0.1", "127.0.0.2", 1), ID: "refused"})
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL + "/in", ID: "allowed"})
	expectEqual(t, "reason", s.awaitDead(1)[0].Reason, "forbidden_address")
	expectEqual(t, "through the proxy", ids(proxy.all()), []string{"allowed"})
	request := proxy.all()[0].request
	expectEqual(t, "request", request.RequestURI+" "+request.Header.Get("Proxy-Authorization"), rec.URL+"/in Basic d2VpcjpwYXNzd29yZA==")
	expectEqual(t, "past the proxy", rec.count(), 0)
}
