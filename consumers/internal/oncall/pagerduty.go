package oncall

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

// PagerDutyURL is the endpoint of Events API v2 in the US region.
const PagerDutyURL = "https://events.pagerduty.com/v2/enqueue"

const maxPagerDutySummary = 1024

var pagerDutySeverities = map[policy.Severity]string{
	policy.Low: "info", policy.Medium: "warning", policy.High: "error", policy.Critical: "critical",
}

type pagerDutyEvent struct {
	RoutingKey string            `json:"routing_key"`
	Action     string            `json:"event_action"`
	DedupKey   string            `json:"dedup_key"`
	Payload    *pagerDutyPayload `json:"payload,omitempty"`
}

type pagerDutyPayload struct {
	Summary   string           `json:"summary"`
	Source    string           `json:"source"`
	Severity  string           `json:"severity"`
	Timestamp time.Time        `json:"timestamp"`
	Class     string           `json:"class"`
	Details   alertadmin.Alert `json:"custom_details"`
}

// PagerDuty sends to Events API v2, which takes about 120 calls a minute for a key.
func PagerDuty(address, key string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{
		Name: "pagerduty", MinSeverity: policy.High, url: endpoint, pace: time.Minute / 120,
		encode: func(alert alertadmin.Alert) ([]byte, error) { return encodePagerDuty(strings.TrimSpace(key), alert) },
	}, err
}

func encodePagerDuty(key string, alert alertadmin.Alert) ([]byte, error) {
	event := pagerDutyEvent{
		RoutingKey: key, Action: "resolve",
		DedupKey: "weir/" + alert.Name + "/" + digest(alert.Subject, strconv.FormatBool(len(alert.Group) > 0)),
	}
	if alert.Status == alertadmin.Firing {
		event.Action, event.Payload = "trigger", &pagerDutyPayload{
			Summary: Clip(alert.Name+": "+alert.Summary, maxPagerDutySummary), Source: "weir",
			Severity: pagerDutySeverities[alert.Severity], Timestamp: alert.Since, Class: alert.Name, Details: alert,
		}
	}
	return json.Marshal(event)
}
