package gateway_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
)

func TestTheProxyReportsTheAppsLoad(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {report_load: app}", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/broken" {
			time.Sleep(20 * time.Millisecond)
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	heard := testenv.HearLoad(t, d.nc)
	get(t, d.proxy+"/health").expect(200)
	get(t, d.proxy+"/").expect(200)
	get(t, d.proxy+"/broken").expect(500)
	d.app.Close()
	get(t, d.proxy+"/").expect(502)
	if got := heard(3); got.Service != "app" || got.Calls != 3 || got.Failed != 2 || got.LatencyMS < 20 {
		t.Errorf("got %+v", got)
	}
}
