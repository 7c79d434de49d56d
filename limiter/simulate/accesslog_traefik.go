package simulate

import (
	"cmp"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// parseTraefik reads a line of Traefik's JSON access log, in which each header is a member of its own.
func parseTraefik(text []byte, entry *logEntry) error {
	var startUTC, startLocal, peer string
	var line jsonLine
	err := line.read(text, func(name string, value gjson.Result) {
		switch name {
		case "StartUTC":
			startUTC = line.string(name, value)
		case "StartLocal":
			startLocal = line.string(name, value)
		case "ClientHost":
			entry.client = line.string(name, value)
		case "ClientAddr":
			peer = line.string(name, value)
		case "ClientUsername":
			entry.user = line.string(name, value)
		case "RequestMethod":
			entry.Method = line.string(name, value)
		case "RequestHost":
			entry.Host = line.string(name, value)
		case "DownstreamStatus":
			entry.Status, _ = strconv.Atoi(value.Raw) // Without one, a route's count is left out.
		case "RequestPath":
			entry.Target = line.string(name, value)
		default:
			if header, isHeader := strings.CutPrefix(name, "request_"); isHeader {
				entry.setHeader(header, line.string("request_*", value))
			}
		}
	})
	if err != nil {
		return err
	}
	if entry.Method == "" {
		return errors.New("it has no RequestMethod")
	}
	entry.client = cmp.Or(entry.client, peer)
	if entry.time, err = time.Parse(time.RFC3339, cmp.Or(startUTC, startLocal)); err != nil {
		return errNotRFC3339
	}
	return nil
}
