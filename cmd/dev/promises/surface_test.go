package promises

import (
	"fmt"
	"regexp"
	"strings"
)

// surface is what programs can see of running replicas: routes, metrics and the fields of replies.
type surface struct{ routes, metrics, fields []string }

// readOnlyRequests change nothing, so the release and this checkout answer them from the same state.
var readOnlyRequests = [][2]string{
	{"peek", `{"resource": "fixed_window", "user": "ada", "headers": true, "detail": true}`},
	{"peek", `{"resource": "login", "user": "mallory", "headers": true, "detail": true}`},
	{"admin.explain", `{"check": {"resource": "sliding_log", "user": "ada", "tenant": "slovan"}}`},
	{"admin.status", `{}`},
	{"admin.policy", `{}`},
	{"admin.tier.list", `{}`},
	{"admin.limit.list", `{}`},
	{"admin.block.list", `{}`},
	{"admin.webhook.queues", `{}`},
	{"admin.webhook.dead", `{}`},
	{"admin.alerts.status", `{}`},
	{"admin.audit.search", `{"tenant": "slovan"}`},
}

var (
	series = regexp.MustCompile(`(?m)^(weir_\w+)(?:\{(.*)\})? `)
	label  = regexp.MustCompile(`(\w+)="`)
)

// observe returns as much of the replicas' surface as the manual shows.
func (d *deployment) observe(replicas map[string]replica, manual string) (s surface) {
	for _, route := range []string{"GET /health", "GET /ready", "GET /metrics", "GET /"} {
		status, _ := d.http(replicas["limiter"], route)
		s.routes = append(s.routes, fmt.Sprint(route, " answering ", status))
	}
	for role, r := range replicas {
		_, page := d.http(r, "GET /metrics")
		for _, match := range series.FindAllStringSubmatch(page, -1) {
			if !shows(manual, match[1]) {
				continue
			}
			s.metrics = append(s.metrics, role+" "+match[1])
			for _, name := range label.FindAllStringSubmatch(match[2], -1) {
				s.metrics = append(s.metrics, role+" "+match[1]+" by "+name[1])
			}
		}
	}
	for _, request := range readOnlyRequests {
		s.fields = append(s.fields, fieldsOf(manual, request[0], d.ask("operator", request[0], request[1]))...)
	}
	return s
}

// fieldsOf lists the path and the type of every value in decoded JSON whose name the manual shows.
func fieldsOf(manual, path string, value any) (fields []string) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			if shows(manual, name) {
				fields = append(fields, fieldsOf(manual, path+" "+name, member)...)
			}
		}
	case []any:
		for _, element := range value {
			fields = append(fields, fieldsOf(manual, path+"[]", element)...)
		}
	default:
		fields = append(fields, fmt.Sprintf("%s, a %s", path, strings.Replace(fmt.Sprintf("%T", value), "float64", "number", 1)))
	}
	return fields
}
