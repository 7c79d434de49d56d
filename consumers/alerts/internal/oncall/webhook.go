package oncall

import (
	"encoding/json"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

// Webhook returns a target that gets each alert as the JSON of an [alertadmin.Alert].
func Webhook(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{
		Name: "webhook", MinSeverity: policy.Low, url: endpoint,
		encode: func(alert admin.Alert) ([]byte, error) { return json.Marshal(alert) },
	}, err
}
