package oncall

import (
	"encoding/json"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

// Webhook posts each alert as it is.
func Webhook(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{
		Name: "webhook", MinSeverity: policy.Low, url: endpoint,
		encode: func(alert alertadmin.Alert) ([]byte, error) { return json.Marshal(alert) },
	}, err
}
