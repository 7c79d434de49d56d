package simulate

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// combinedParser reads the common and the combined log format, as nginx, Apache and Traefik write them:
//
//	192.0.2.7 - ada [04/Jan/2027:09:30:00 +0100] "GET /a HTTP/1.1" 200 512 "referrer" "agent" "forwarded for"
//
// All that follows the status may be missing, and more fields may follow.
type combinedParser struct {
	// Most lines have the time of the line before, and parsing a time is slow.
	lastTimeText string
	lastTime     time.Time
}

var errNotCombined = errors.New(`it does not have the form ADDRESS - USER [TIME] "REQUEST" STATUS`)

func (p *combinedParser) parse(line []byte, entry *logEntry) (err error) {
	// A user's name may have spaces and brackets, but not a bare quote.
	start, rest, _ := bytes.Cut(line, []byte(`] "`))
	bracket := bytes.LastIndexByte(start, '[')
	request, rest, closed := cutQuoted(rest)
	if bracket < 0 || !closed || len(rest) == 0 {
		return errNotCombined
	}
	if bytes.IndexByte(rest, '\r') >= 0 {
		return errCarriageReturn
	}
	if entry.time, err = p.parseTime(start[bracket+1:]); err != nil {
		return err
	}
	if entry.client, entry.Host, entry.user, err = splitCaller(string(bytes.TrimSpace(start[:bracket]))); err != nil {
		return err
	}

	// A connection that sent nothing, or something else than HTTP, is logged too.
	method, target, _ := strings.Cut(unescape(string(request)), " ")
	if version := strings.LastIndex(target, " HTTP/"); version >= 0 {
		target = target[:version]
	}
	if strings.ContainsFunc(method, func(r rune) bool { return r < '-' || r > 'z' }) {
		return errNoRequest
	}
	entry.Method, entry.Target = method, strings.TrimSpace(target)
	status, _, _ := bytes.Cut(bytes.TrimSpace(rest), []byte(" "))
	entry.Status, _ = strconv.Atoi(string(status)) // Traefik writes a dash if there is none.
	entry.setHeader("X-Forwarded-For", forwardedFor(rest))
	return nil
}

func (p *combinedParser) parseTime(text []byte) (time.Time, error) {
	if len(text) > 0 && string(text) == p.lastTimeText {
		return p.lastTime, nil
	}
	for _, layout := range [...]string{"2/Jan/2006:15:04:05 -0700", time.RFC3339} {
		if at, err := time.Parse(layout, string(text)); err == nil {
			p.lastTimeText, p.lastTime = string(text), at.UTC()
			return p.lastTime, nil
		}
	}
	return time.Time{}, errors.New("its time is not like 04/Jan/2027:09:30:00 +0100")
}

var errUnknownFields = errors.New("the fields before its time are not ADDRESS - USER, or HOST ADDRESS - USER")

// splitCaller reads the fields before the time: the client, a dash and the user. Apache's vhost_combined
// puts the host before them, and Traefik's client may be a list. Any other field there is an error, since
// nothing says which address is the client's, or where the user begins.
func splitCaller(text string) (client, host, user string, err error) {
	client, rest := cutClient(text)
	if !strings.HasPrefix(rest, "- ") {
		host = client
		client, rest = cutClient(rest)
	}
	user, dashed := strings.CutPrefix(rest, "- ")
	if user = strings.TrimSpace(user); user == `""` { // This is how Apache writes an empty name.
		user = ""
	}
	hasFurtherField := user != "-" && slices.Contains(strings.Fields(user), "-")
	if !dashed || hasFurtherField || isAddress(host) || strings.Contains(host, ",") || isAddress(user) {
		return "", "", "", errUnknownFields
	}
	return client, host, unescape(user), nil
}

func isAddress(text string) bool {
	if len(text) < len("::") || !strings.ContainsAny(text, ".:") { // This spares most lines the making of an error.
		return false
	}
	_, err := netip.ParseAddr(strings.Trim(text, `[]"`))
	return err == nil
}

// cutClient cuts at the first space that does not follow a comma.
func cutClient(text string) (client, rest string) {
	for i := 1; i < len(text); i++ {
		if text[i] == ' ' && text[i-1] != ',' {
			return text[:i], strings.TrimLeft(text[i:], " ")
		}
	}
	return text, ""
}

// cutQuoted cuts at the quote that ends a field, whose opening quote is already gone. Apache writes a
// quote in a field as \", and Traefik as it is, so only one before a space or the end counts.
func cutQuoted(text []byte) (field, rest []byte, closed bool) {
	for from := 0; ; {
		quote := bytes.IndexByte(text[from:], '"')
		if quote < 0 {
			return nil, nil, false
		}
		field, from = text[:from+quote], from+quote+1
		backslashes := len(field) - len(bytes.TrimRight(field, `\`))
		if rest = text[from:]; backslashes%2 == 0 && (len(rest) == 0 || rest[0] == ' ') {
			return field, rest, true
		}
	}
}

// forwardedFor returns the quoted field that directly follows the referrer and the user agent, which
// is where the configuration that comes with nginx logs X-Forwarded-For.
func forwardedFor(afterRequest []byte) string {
	_, rest, _ := bytes.Cut(afterRequest, []byte(`"`))
	for range 2 {
		var quoted bool
		_, rest, _ = cutQuoted(rest)
		if rest, quoted = bytes.CutPrefix(rest, []byte(` "`)); !quoted {
			return ""
		}
	}
	field, _, _ := cutQuoted(rest)
	return string(field)
}

// unescape undoes the \xHH of nginx and Apache, and Apache's \" and \\. It keeps any other backslash.
func unescape(text string) string {
	if !strings.Contains(text, `\`) {
		return text
	}
	var plain []byte
	for len(text) > 0 {
		if strings.HasPrefix(text, `\x`) || strings.HasPrefix(text, `\"`) || strings.HasPrefix(text, `\\`) {
			if value, _, rest, err := strconv.UnquoteChar(text, '"'); err == nil {
				plain, text = append(plain, byte(value)), rest
				continue
			}
		}
		plain, text = append(plain, text[0]), text[1:]
	}
	return string(plain)
}
