package alerts

import (
	"net/url"
	"strings"

	"github.com/weir/weir/internal/admin"
)

// dashboardLink returns the address of the dashboard's page for an alert's subject, or "" if the
// dashboard's URL is not known. A group page and a test page are about nobody, so they lead to the front page.
func dashboardLink(dashboardURL string, alert *admin.Alert) string {
	switch {
	case dashboardURL == "":
		return ""
	case len(alert.Group) > 0 || alert.Name == admin.TestAlert:
		return dashboardURL + "/"
	}
	// QueryEscape leaves no character that could end a link in a chat message. It writes a space as a
	// plus, which only a query string reads as a space.
	return dashboardURL + "/#/find/" + strings.ReplaceAll(url.QueryEscape(alert.Subject), "+", "%20")
}
