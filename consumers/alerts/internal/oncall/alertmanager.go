package oncall

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/secreturl"
)

const (
	alertmanagerPath = "/api/v2/alerts"
	// Alertmanager forgets its alerts when it restarts, and resolves each at the end time that it was
	// last given. So a firing alert is posted again at every alertmanagerReminder, and each post says
	// that it ends after alertmanagerValidity.
	alertmanagerReminder = 30 * time.Second
	alertmanagerValidity = 5 * time.Minute
	// alertmanagerSkew is how far our clock may be ahead of Alertmanager's. It takes an alert that ends
	// in its own future to be still firing, so a resolution is dated this much early.
	alertmanagerSkew = time.Minute
)

type alertmanagerAlert struct {
	Labels       map[string]string `json:"labels"`
	Annotations  map[string]string `json:"annotations"`
	StartsAt     time.Time         `json:"startsAt"`
	EndsAt       time.Time         `json:"endsAt"`
	GeneratorURL string            `json:"generatorURL,omitempty"`
}

// Alertmanager returns the target for one instance of Alertmanager, given by its base URL.
func Alertmanager(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	if err != nil {
		return nil, err
	}
	// The path becomes part of the target's name, so it must not be the rest of a password.
	if strings.Contains(endpoint.Path+endpoint.RawQuery+endpoint.Fragment, "@") {
		return nil, secreturl.ErrUnescaped
	}
	endpoint.Path = strings.TrimSuffix(strings.TrimRight(endpoint.Path, "/"), alertmanagerPath)
	return &Target{
		Name: "alertmanager " + strings.ToLower(endpoint.Host) + endpoint.Path, MinSeverity: policy.Low,
		url: endpoint.JoinPath(alertmanagerPath), remindEvery: alertmanagerReminder,
		encode: func(alert admin.Alert) ([]byte, error) { return encodeAlertmanager(alert, time.Now()) },
	}, nil
}

// encodeAlertmanager writes the body of a post. Alertmanager identifies an alert by its labels, so
// whatever may change while the alert fires goes in the annotations.
func encodeAlertmanager(alert admin.Alert, now time.Time) ([]byte, error) {
	posted := alertmanagerAlert{
		Labels:      map[string]string{"alertname": alert.Name, "subject": alert.Subject, "severity": string(alert.Severity), "source": "weir"},
		Annotations: map[string]string{"summary": alert.Summary, "count": strconv.FormatInt(alert.Count, 10), "rule": alert.Rule, "tenant": alert.Tenant},
		StartsAt:    alert.Since, EndsAt: now.Add(-alertmanagerSkew), GeneratorURL: alert.Link,
	}
	if len(alert.Group) > 0 {
		posted.Labels["storm"] = "true"
	}
	if alert.Status == admin.Firing {
		posted.EndsAt = now.Add(alertmanagerValidity)
	}
	if posted.StartsAt.After(posted.EndsAt) { // Alertmanager refuses an alert that ends before it starts.
		posted.StartsAt = posted.EndsAt
	}
	return json.Marshal([]alertmanagerAlert{posted})
}
