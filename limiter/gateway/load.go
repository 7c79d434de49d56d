package gateway

import (
	"net/http"
	"time"

	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
)

// reportingLoad makes an exchange report how the app answers, if the policy asks for that. It returns the
// request to pass on.
func (a *admission) reportingLoad(options *upstream.Options) *http.Request {
	service := a.rules.policy.Gateway.ReportLoad
	// What bypasses the rules, such as a health check, cannot be limited, and would make the app look faster.
	if service == "" || a.shown.Bypass != "" || a.lease != nil {
		return a.r
	}
	timed, request := httpcall.StartTiming(a.r, func(took time.Duration, failed bool) { a.rules.client.ReportCall(service, took, failed) })
	respond, undelivered := options.Respond, options.Undelivered
	options.Respond = func(response *http.Response) error {
		timed.End(response.StatusCode)
		return respond(response)
	}
	options.Undelivered = func(status int, detail string) {
		timed.End(status)
		undelivered(status, detail)
	}
	return request
}
