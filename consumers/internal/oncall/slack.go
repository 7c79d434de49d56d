package oncall

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

// slackEscaper keeps a tenant named <!channel> from waking everyone.
var slackEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

type slackMessage struct {
	Text        string `json:"text"`
	Markdown    bool   `json:"mrkdwn"`
	UnfurlLinks bool   `json:"unfurl_links"`
	UnfurlMedia bool   `json:"unfurl_media"`
}

// Slack posts to an incoming webhook, which takes about one message a second.
func Slack(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{Name: "slack", MinSeverity: policy.Low, url: endpoint, pace: time.Second, encode: encodeSlack}, err
}

func encodeSlack(alert alertadmin.Alert) ([]byte, error) {
	text := fmt.Sprintf("[%s] %s (%s): %s", strings.ToUpper(alert.Status), alert.Name, alert.Severity, Clip(alert.Summary, 3000))
	return json.Marshal(slackMessage{Text: slackEscaper.Replace(text)})
}
