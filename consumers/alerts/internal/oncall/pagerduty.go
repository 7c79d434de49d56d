package oncall

import (
	"encoding/json"
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

// PagerDutyURL is the endpoint of Events API v2 in the US region.
const PagerDutyURL = "https://events.pagerduty.com/v2/enqueue"

const maxPagerDutySummary = 1024

var (
	pagerDutyKey = regexp.MustCompile(`^[[:alnum:]]{32}$`)
	mentionsKey  = regexp.MustCompile(`(?i)(routing|service|integration)[ _]key`)

	errKeyShape = errors.New("the PagerDuty key is not 32 letters and digits; it must be the integration key of an Events API v2 integration, not an API key")
)

var pagerDutySeverities = map[policy.Severity]string{
	policy.Low: "info", policy.Medium: "warning", policy.High: "error", policy.Critical: "critical",
}

type pagerDutyEvent struct {
	RoutingKey string            `json:"routing_key"`
	Action     string            `json:"event_action"`
	DedupKey   string            `json:"dedup_key"`
	Payload    *pagerDutyPayload `json:"payload,omitempty"`
	Links      []pagerDutyLink   `json:"links,omitempty"`
}

type pagerDutyLink struct {
	Href string `json:"href"`
	Text string `json:"text"`
}

type pagerDutyPayload struct {
	Summary   string      `json:"summary"`
	Source    string      `json:"source"`
	Severity  string      `json:"severity"`
	Timestamp time.Time   `json:"timestamp"`
	Class     string      `json:"class"`
	Details   admin.Alert `json:"custom_details"`
}

// PagerDuty returns the target for Events API v2, which takes about 120 calls a minute for a key.
func PagerDuty(address, key string) (*Target, error) {
	endpoint, err := parseURL(address)
	if err != nil {
		return nil, err
	}
	key = strings.TrimSpace(key)
	target := &Target{
		Name: "pagerduty", MinSeverity: policy.High, url: endpoint, minInterval: time.Minute / 120,
		encode:     func(alert admin.Alert) ([]byte, error) { return encodePagerDuty(key, alert) },
		blamesPage: pagerDutyBlamesPage,
	}
	if !pagerDutyKey.MatchString(key) {
		// Other services take the same API with keys of their own, so only PagerDuty is sure to refuse it.
		target.warning = errKeyShape
		target.sureToFail = strings.HasSuffix(strings.ToLower(endpoint.Hostname()), ".pagerduty.com")
	}
	return target, nil
}

// pagerDutyBlamesPage reads an answer such as 400, which PagerDuty gives both to a wrong key and to
// a wrong event. The page is at fault only if the answer lists errors, and none is about the key.
func pagerDutyBlamesPage(body []byte) bool {
	var answer struct{ Errors []string }
	return json.Unmarshal(body, &answer) == nil && len(answer.Errors) > 0 && !mentionsKey.Match(body)
}

// encodePagerDuty writes the body of a post. PagerDuty finds the incident that a resolution closes by
// its dedup_key, and the incident may have been opened by an earlier release, so that key must never change.
func encodePagerDuty(key string, alert admin.Alert) ([]byte, error) {
	event := pagerDutyEvent{
		RoutingKey: key, Action: "resolve",
		DedupKey: "weir/" + alert.Name + "/" + digest(alert.Subject, strconv.FormatBool(len(alert.Group) > 0)),
	}
	if alert.Status == admin.Firing {
		event.Action, event.Payload = "trigger", &pagerDutyPayload{
			Summary: Truncate(alert.Name+": "+alert.Summary, maxPagerDutySummary), Source: "weir",
			Severity: pagerDutySeverities[alert.Severity], Timestamp: alert.Since, Class: alert.Name, Details: alert,
		}
		if alert.Link != "" {
			event.Links = []pagerDutyLink{{Href: alert.Link, Text: "Weir's dashboard"}}
		}
	}
	return json.Marshal(event)
}
