package oncall

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

// slackEscaper escapes Slack's markup. Without it, a tenant named <!channel> would notify everyone.
var slackEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

type slackMessage struct {
	Text        string `json:"text"`
	Markdown    bool   `json:"mrkdwn"`
	UnfurlLinks bool   `json:"unfurl_links"`
	UnfurlMedia bool   `json:"unfurl_media"`
}

// Slack returns the target for an incoming webhook, which takes about one message a second.
func Slack(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{Name: "slack", MinSeverity: policy.Low, url: endpoint, minInterval: time.Second, encode: encodeSlack}, err
}

func encodeSlack(alert admin.Alert) ([]byte, error) {
	text := fmt.Sprintf("[%s] %s (%s): %s", strings.ToUpper(alert.Status), alert.Name, alert.Severity, Truncate(alert.Summary, 3000))
	text = slackEscaper.Replace(text)
	if alert.Link != "" {
		text += "\n" + slackEscaper.Replace(alert.Link) // It has a line of its own, since a summary ends in a command.
	}
	return json.Marshal(slackMessage{Text: text})
}
