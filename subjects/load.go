package subjects

// LoadSubject takes a [Load]. It is published, not requested: every limiter hears it, and none replies.
const LoadSubject = Prefix + "load"

// Load says how one process of a service has done since its last report, about a second ago. The
// policy's adaptive section lowers limits while a service is slow or failing.
type Load struct {
	Service string `json:"service"`
	// Calls is how many calls ended, and Failed is how many of those the service failed to serve.
	Calls  int64 `json:"calls"`
	Failed int64 `json:"failed"`
	// LatencyMS is the 90th percentile of how long those calls took.
	LatencyMS float64 `json:"latency_ms"`
}
