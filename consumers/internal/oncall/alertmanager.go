package oncall

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

const (
	alertmanagerPath = "/api/v2/alerts"
	// Alertmanager forgets its alerts when it restarts, and resolves those that it stops hearing of.
	alertmanagerReminder = 30 * time.Second
	alertmanagerValidity = 5 * time.Minute
)

type alertmanagerAlert struct {
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
	StartsAt    time.Time         `json:"startsAt"`
	EndsAt      time.Time         `json:"endsAt"`
}

// Alertmanager sends to one instance, given by its base URL.
func Alertmanager(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	if err != nil {
		return nil, err
	}
	endpoint.Path = strings.TrimSuffix(strings.TrimRight(endpoint.Path, "/"), alertmanagerPath)
	return &Target{
		Name: "alertmanager " + strings.ToLower(endpoint.Host) + endpoint.Path, MinSeverity: policy.Low,
		url: endpoint.JoinPath(alertmanagerPath), reminder: alertmanagerReminder, encode: encodeAlertmanager,
	}, nil
}

// encodeAlertmanager keeps whatever may change out of the labels, which are the alert's identity.
func encodeAlertmanager(alert alertadmin.Alert) ([]byte, error) {
	now := time.Now()
	posted := alertmanagerAlert{
		Labels:      map[string]string{"alertname": alert.Name, "subject": alert.Subject, "severity": string(alert.Severity), "source": "weir"},
		Annotations: map[string]string{"summary": alert.Summary, "count": strconv.FormatInt(alert.Count, 10), "rule": alert.Rule, "tenant": alert.Tenant},
		StartsAt:    alert.Since, EndsAt: now,
	}
	if len(alert.Group) > 0 {
		posted.Labels["storm"] = "true"
	}
	if posted.StartsAt.After(now) { // Another process's clock is ahead, and an alert may not end before it starts.
		posted.StartsAt = now
	}
	if alert.Status == alertadmin.Firing {
		posted.EndsAt = now.Add(alertmanagerValidity)
	}
	return json.Marshal([]alertmanagerAlert{posted})
}
