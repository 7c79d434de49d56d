package simulate

import (
	"cmp"
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// caddyLine is the part of a line of Caddy's JSON access log that a check needs.
type caddyLine struct {
	// Time is when the request ended. It and Duration are numbers or text, as Caddy was told.
	Time     jsontext.Value `json:"ts"`
	Duration jsontext.Value `json:"duration"`
	// Logger tells the access log from the error log, which describes a failed request a second time.
	Logger  string `json:"logger"`
	User    string `json:"user_id"`
	Status  int    `json:"status"`
	Request struct {
		// Caddy has had three fields for the client. The first is the newest, and heeds its trusted proxies.
		ClientIP   string              `json:"client_ip"`
		RemoteIP   string              `json:"remote_ip"`
		RemoteAddr string              `json:"remote_addr"`
		Method     string              `json:"method"`
		Host       string              `json:"host"`
		URI        string              `json:"uri"`
		Headers    map[string][]string `json:"headers"`
	} `json:"request"`
}

func parseCaddy(text []byte) (entry logEntry, err error) {
	line, err := decodeJSON[caddyLine](text)
	if err != nil {
		return entry, err
	}
	request := &line.Request
	if request.Method == "" || (line.Logger != "" && !strings.HasPrefix(line.Logger, "http.log.access")) {
		return entry, errors.New("it is not an entry of the access log")
	}
	entry = logEntry{
		time:   caddyTime(string(line.Time)).Add(-caddyDuration(string(line.Duration))),
		client: cmp.Or(request.ClientIP, request.RemoteIP, request.RemoteAddr), user: line.User, allHeaders: request.Headers != nil,
	}
	entry.Method, entry.Host, entry.Target, entry.Status = request.Method, request.Host, request.URI, line.Status
	for name, values := range request.Headers {
		for _, value := range values {
			entry.setHeader(name, value)
		}
	}
	return entry, nil
}

// caddyTime reads each time format that Caddy has a name for. It gives the zero time for any other.
func caddyTime(value string) time.Time {
	value = strings.Trim(value, `"`)
	if number, err := strconv.ParseFloat(value, 64); err == nil {
		// The number counts seconds, milliseconds or nanoseconds, and only one of those gives a sane year.
		const secondsInYear5000 = 1e11
		for _, perSecond := range [...]float64{1, 1e3, 1e9} {
			if seconds := number / perSecond; seconds > 0 && seconds < secondsInYear5000 {
				return time.UnixMicro(int64(math.Round(seconds * 1e6)))
			}
		}
	}
	for _, layout := range [...]string{time.RFC3339, "2006-01-02T15:04:05Z0700", "02/Jan/2006:15:04:05 -0700", "2006/01/02 15:04:05"} {
		if at, err := time.Parse(layout, value); err == nil {
			return at
		}
	}
	return time.Time{}
}

// caddyDuration reads seconds, which are the default, or text such as "1.5ms". A whole number is in a
// unit that the line does not give, so it counts as no time at all.
func caddyDuration(value string) time.Duration {
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && strings.Contains(value, ".") {
		return time.Duration(seconds * float64(time.Second))
	}
	duration, _ := time.ParseDuration(strings.Trim(value, `"`))
	return duration
}
