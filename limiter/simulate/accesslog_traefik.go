package simulate

import (
	"bytes"
	"cmp"
	"errors"
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// traefikParser reads Traefik's JSON access log. It walks through a line's members, since each header
// is a member of its own, and decoding some thirty of them into a map is several times slower.
type traefikParser struct {
	line    bytes.Buffer
	decoder jsontext.Decoder
}

func (p *traefikParser) parse(line []byte) (entry logEntry, err error) {
	var startUTC, startLocal, peer string
	wellFormed := p.eachMember(line, func(name []byte, value jsontext.Value) {
		switch string(name) {
		case "StartUTC":
			startUTC = unquoted(value)
		case "StartLocal":
			startLocal = unquoted(value)
		case "ClientHost":
			entry.client = unquoted(value)
		case "ClientAddr":
			peer = unquoted(value)
		case "ClientUsername":
			entry.user = unquoted(value)
		case "RequestMethod":
			entry.Method = unquoted(value)
		case "RequestHost":
			entry.Host = unquoted(value)
		case "DownstreamStatus":
			entry.Status, _ = strconv.Atoi(string(value)) // Without one, a route's count is left out.
		case "RequestPath":
			entry.Target = unquoted(value)
		default:
			if header, isHeader := bytes.CutPrefix(name, []byte("request_")); isHeader {
				entry.setHeader(string(header), unquoted(value))
			}
		}
	})
	if !wellFormed {
		return entry, notJSON(line)
	}
	if entry.Method == "" {
		return entry, errors.New("it has no RequestMethod")
	}
	entry.client = cmp.Or(entry.client, peer)
	if entry.time, err = time.Parse(time.RFC3339, cmp.Or(startUTC, startLocal)); err != nil {
		return entry, errNotRFC3339
	}
	return entry, nil
}

// eachMember visits each member whose value is a string or a number, and says whether the line is one JSON object.
func (p *traefikParser) eachMember(line []byte, visit func(name []byte, value jsontext.Value)) bool {
	p.line.Reset()
	p.line.Write(line)
	p.decoder.Reset(&p.line, asServersWrite)
	if opening, err := p.decoder.ReadToken(); err != nil || opening.Kind() != '{' {
		return false
	}
	for p.decoder.PeekKind() == '"' {
		quoted, err := p.decoder.ReadValue()
		if err != nil {
			return false
		}
		// The decoder's copy of the name does not outlast its next read. Traefik's names have no escapes.
		nameEnd := int(p.decoder.InputOffset())
		name := line[nameEnd-len(quoted)+1 : nameEnd-1]
		value, err := p.decoder.ReadValue()
		if err != nil {
			return false
		}
		if value.Kind() == '"' || value.Kind() == '0' {
			visit(name, value)
		}
	}
	_, err := p.decoder.ReadToken()
	return err == nil && int(p.decoder.InputOffset()) == len(line)
}

func unquoted(value jsontext.Value) string {
	var scratch [128]byte
	text, _ := jsontext.AppendUnquote(scratch[:0], value) // It replaces broken UTF-8, and reports only that.
	return string(text)
}
