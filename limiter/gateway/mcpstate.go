package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"sync"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/gateway/internal/mcpwire"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/mcpcall"
)

const (
	// maxMCPBodyBytes is the bound that the official servers have by default.
	maxMCPBodyBytes = 4 << 20
	// A body is read whole before anything is charged. So only so many bodies that are past
	// smallMCPBodyBytes are read at once, and one client gets only some of those places.
	smallMCPBodyBytes       = 64 << 10
	maxLargeBodies          = 32
	maxLargeBodiesPerClient = 8
	// maxToolsWithOwnIntent bounds what is remembered of the server's tools.
	maxToolsWithOwnIntent = 10_000
)

// mcpState is what a replica remembers between MCP requests. It outlives a reload of the policy.
type mcpState struct {
	guard       mcpcall.SessionGuard
	rounds      mcpcall.Rounds[struct{}]
	ownIntent   toolSet
	largeBodies bodyPlaces
}

// readMessages reads and parses the request's body, or rejects the request.
func (m *mcpRequest) readMessages() (messages []*mcpwire.Message, batch, ok bool) {
	if err := mcpwire.CheckEncoding(m.r.Header); err != nil {
		return nil, false, m.reject(http.StatusUnsupportedMediaType, err.Error())
	}
	var body bytes.Buffer
	bounded := http.MaxBytesReader(m.w, m.r.Body, maxMCPBodyBytes)
	_, err := body.ReadFrom(io.LimitReader(bounded, smallMCPBodyBytes))
	if err == nil && body.Len() == smallMCPBodyBytes {
		address, _ := netip.ParseAddr(m.Check.IP) // The gateway wrote it.
		if !m.mcp.largeBodies.take(check.ClientNetwork(address)) {
			m.w.Header().Set("Retry-After", "1")
			m.w.Header().Set("Connection", "close") // Otherwise net/http would wait for the rest of the body.
			return nil, false, m.reject(http.StatusTooManyRequests, "too many large MCP requests are being sent at once")
		}
		defer m.mcp.largeBodies.giveBack(check.ClientNetwork(address))
		_, err = body.ReadFrom(bounded)
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, false, m.reject(http.StatusRequestEntityTooLarge, fmt.Sprintf("an MCP request may have up to %d bytes", maxMCPBodyBytes))
	}
	if err != nil {
		return nil, false, m.reject(upstream.WhyUnreadable(m.r))
	}
	if messages, batch, err = mcpwire.Parse(body.Bytes()); err != nil {
		return nil, false, m.reject(http.StatusBadRequest, err.Error())
	}
	return messages, batch, true
}

// bodyPlaces counts the large bodies that are being read.
type bodyPlaces struct {
	mu       sync.Mutex
	total    int
	byClient map[netip.Prefix]int
}

func (p *bodyPlaces) take(client netip.Prefix) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.total >= maxLargeBodies || p.byClient[client] >= maxLargeBodiesPerClient {
		return false
	}
	if p.byClient == nil {
		p.byClient = map[netip.Prefix]int{}
	}
	p.total++
	p.byClient[client]++
	return true
}

func (p *bodyPlaces) giveBack(client netip.Prefix) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.total--
	p.byClient[client]--
	if p.byClient[client] == 0 {
		delete(p.byClient, client)
	}
}

// toolSet holds the tools that the server has listed with an intent argument of their own.
type toolSet struct {
	mu    sync.Mutex
	tools map[routeTool]bool
}

type routeTool struct{ route, tool string }

func (s *toolSet) set(route, tool string, member bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tools == nil {
		s.tools = map[routeTool]bool{}
	}
	if !member {
		delete(s.tools, routeTool{route, tool})
	} else if len(s.tools) < maxToolsWithOwnIntent {
		s.tools[routeTool{route, tool}] = true
	}
}

func (s *toolSet) has(route, tool string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tools[routeTool{route, tool}]
}
