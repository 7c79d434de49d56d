package client

import (
	"strconv"
	"strings"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/plainjson"
	"github.com/weir/weir/subjects"
)

// decodeReply reads the reply to one check. It reads the usual decisions without reflection, and leaves
// the others to the full decoder.
func decodeReply(data []byte, into *checkReply) (err error) {
	s := replyScanner{plainjson.NewScanner(string(data))}
	if s.readDecision(into); !s.Finished() {
		*into, err = decode[checkReply](data, nil)
	}
	return err
}

// decodeReplies reads the reply to a batch, and gives each check its part.
func decodeReplies(data []byte, checks []*pendingCheck) error {
	parts, ok := compact.Parts(data, len(checks)+1)
	if !ok || len(parts) != len(checks) {
		return errNotFromWeir
	}
	var decisions compact.DecisionReader
	for i, part := range parts {
		into := &checks[i].decoded
		if compact.Is(part) {
			ok = decisions.Read(part, (*subjects.Decision)(&into.decisionFields))
		} else {
			ok = decodeReply(part, into) == nil
		}
		if !ok {
			return errNotFromWeir
		}
	}
	return nil
}

type replyScanner struct{ plainjson.Scanner }

func (s *replyScanner) readDecision(d *checkReply) {
	s.Members(func(name string) {
		switch name {
		case "allowed":
			d.Allowed = s.flag()
		case "reason":
			d.Reason = subjects.Reason(s.text())
		case "rule":
			d.Rule = s.text()
		case "resource":
			d.Resource = s.text()
		case "limit":
			d.Limit = s.number()
		case "remaining":
			d.Remaining = s.number()
		case "reset":
			d.Reset = s.number()
		case "retry_after_ms":
			d.RetryAfterMS = s.number()
		case "headers":
			d.Headers = map[string]string{}
			s.Members(func(header string) { d.Headers[strings.Clone(header)] = s.text() })
		case "key":
			d.Key = s.key()
		default:
			s.GiveUp()
		}
	})
}

func (s *replyScanner) key() *subjects.Key {
	key := new(subjects.Key)
	s.Members(func(name string) {
		switch name {
		case "id":
			key.ID = s.text()
		case "tenant":
			key.Tenant = s.text()
		case "user":
			key.User = s.text()
		default:
			s.GiveUp()
		}
	})
	return key
}

func (s *replyScanner) flag() bool {
	value := s.Value()
	if value != "true" && value != "false" {
		s.GiveUp()
	}
	return value == "true"
}

func (s *replyScanner) number() int64 {
	number, err := strconv.ParseInt(s.Value(), 10, 64)
	if err != nil {
		s.GiveUp()
	}
	return number
}

// text returns a copy, so that a caller who keeps a decision does not keep the whole reply.
func (s *replyScanner) text() string { return strings.Clone(s.Text()) }
