package simulate

import (
	"cmp"
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// parseCaddy reads a line of Caddy's JSON access log.
func parseCaddy(text []byte, entry *logEntry) error {
	var ended, duration, logger string
	var line jsonLine
	err := line.read(text, func(name string, value gjson.Result) {
		switch name {
		case "ts": // It and the duration are numbers or text, as Caddy was told.
			ended = value.Raw
		case "duration":
			duration = value.Raw
		case "logger":
			logger = line.string(name, value)
		case "user_id":
			entry.user = line.string(name, value)
		case "status":
			entry.Status, _ = strconv.Atoi(value.Raw) // Without one, a route's count is left out.
		case "request":
			readCaddyRequest(&line, value, entry)
		}
	})
	if err != nil {
		return err
	}
	// The error log describes a failed request a second time.
	if entry.Method == "" || (logger != "" && !strings.HasPrefix(logger, "http.log.access")) {
		return errors.New("it is not an entry of the access log")
	}
	entry.time = caddyTime(ended).Add(-caddyDuration(duration))
	return nil
}

func readCaddyRequest(line *jsonLine, request gjson.Result, entry *logEntry) {
	// Caddy has had three fields for the client. The first is the newest, and heeds its trusted proxies.
	var clientIP, remoteIP, remoteAddr string
	line.each("request", request, func(name string, value gjson.Result) {
		switch name {
		case "client_ip":
			clientIP = line.string(name, value)
		case "remote_ip":
			remoteIP = line.string(name, value)
		case "remote_addr":
			remoteAddr = line.string(name, value)
		case "method":
			entry.Method = line.string(name, value)
		case "host":
			entry.Host = line.string(name, value)
		case "uri":
			entry.Target = line.string(name, value)
		case "headers":
			entry.allHeaders = value.IsObject()
			line.each(name, value, func(header string, values gjson.Result) {
				line.eachString(name, values, func(value string) { entry.setHeader(header, value) })
			})
		}
	})
	entry.client = cmp.Or(clientIP, remoteIP, remoteAddr)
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
