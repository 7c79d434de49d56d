package simulate

import (
	"cmp"
	"errors"
	"strconv"
	"strings"
	"time"
)

// parseTraefik reads a line of Traefik's JSON access log, in which each header is a member of its own.
func parseTraefik(text []byte, entry *logEntry) error {
	var startUTC, startLocal, peer string
	line := jsonLine{text: string(text)}
	err := line.eachOfLine(func(name string) {
		switch name {
		case "StartUTC":
			startUTC = line.string(name)
		case "StartLocal":
			startLocal = line.string(name)
		case "ClientHost":
			entry.client = line.string(name)
		case "ClientAddr":
			peer = line.string(name)
		case "ClientUsername":
			entry.user = line.string(name)
		case "RequestMethod":
			entry.Method = line.string(name)
		case "RequestHost":
			entry.Host = line.string(name)
		case "DownstreamStatus":
			entry.Status, _ = strconv.Atoi(line.raw()) // Without one, a route's count is left out.
		case "RequestPath":
			entry.Target = line.string(name)
		default:
			if header, isHeader := strings.CutPrefix(name, "request_"); isHeader {
				entry.setHeader(header, line.string("request_*"))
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
