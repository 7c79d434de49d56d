package oncall

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
)

func TestEachTargetGetsTheLinkWhereItShowsOne(t *testing.T) {
	alert := admin.Alert{Status: admin.Firing, Summary: "Next: weir status", Link: "https://w/#/find/a"}
	slack, _ := encodeSlack(alert)
	pagerDuty, _ := encodePagerDuty("key", alert)
	alertmanager, _ := encodeAlertmanager(alert, testenv.Epoch)
	for want, body := range map[string][]byte{
		`weir status\nhttps://w/#/find/a"`: slack, `"links":[{"href":"https://w/#/find/a"`: pagerDuty, `"generatorURL":"https://w/#/find/a"`: alertmanager,
	} {
		if !strings.Contains(string(body), want) {
			t.Errorf("%s lacks %s", body, want)
		}
	}
}
