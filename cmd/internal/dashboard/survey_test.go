package dashboard

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/problems"
)

func TestNoFirstCheckIsOfferedThroughAGatewayThatTakesNone(t *testing.T) {
	var facts problems.Facts
	facts.Limiters.Data = &[]admin.LimiterStatus{{}}
	facts.Gateways.Data = &[]admin.GatewayStatus{
		{Addresses: map[admin.Entry]string{admin.API: "0.0.0.0:8470"}},
		{Addresses: map[admin.Entry]string{admin.API: "0.0.0.0:8473"}, APIOff: true},
	}
	offers := firstChecks(&facts, "http")
	if len(offers) != 2 || !strings.HasPrefix(offers[1].Command, "curl http://localhost:8470/v1/check ") {
		t.Errorf("got %+v", offers)
	}
}
