package gateway

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"io"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/limiter/gateway/internal/mcpwire"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

const (
	// maxTools bounds what is remembered of the server's tools.
	maxTools = 10_000
	// toolLife is how long a tool that has been replaced may still be charged as the old one was.
	toolLife = 10 * time.Second
	// listTimeout and maxListPages bound the proxy's own listing of the tools.
	listTimeout  = 5 * time.Second
	maxListPages = 100
)

// toolCatalog remembers what the server has said of its tools, in its replies to tools/list.
type toolCatalog struct {
	mu    sync.Mutex
	tools map[serverTool]listedTool
}

// mcpServer tells apart the servers whose tools may share a name. One route can lead to several upstreams, and one
// upstream can serve several hosts.
type mcpServer struct {
	upstream *upstream.Upstream
	route    string
	// host is a digest, since the client chooses its length.
	host [sha256.Size]byte
}

func (m *mcpRequest) server() mcpServer {
	return mcpServer{m.upstream, m.Route.Path, sha256.Sum256([]byte(m.r.Host))}
}

type serverTool struct {
	server mcpServer
	tool   string
}

type listedTool struct {
	mcpwire.Traits
	at time.Time
}

// learn keeps the other tools, since a server may list different ones to different callers.
func (c *toolCatalog) learn(server mcpServer, tools map[string]mcpwire.Traits, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tools == nil || len(c.tools) >= maxTools {
		c.tools = map[serverTool]listedTool{} // Those that are still called are asked for again.
	}
	for name, traits := range tools {
		c.tools[serverTool{server, name}] = listedTool{traits, now}
	}
}

// lookUp takes a tool that was never listed for one that writes.
func (c *toolCatalog) lookUp(server mcpServer, tool string) listedTool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tools[serverTool{server, tool}]
}

// traitsOf says what the server declares of a call's tool. A client may have listed the tools long ago, or
// through another replica. So if the answer could change the call or its charge, the proxy asks for itself.
func (m *mcpRequest) traitsOf(call *mcpwire.Message, check subjects.Check) mcpwire.Traits {
	known := m.mcp.tools.lookUp(m.server(), call.Call.Tool)
	if m.Now().Sub(known.at) < toolLife || m.listed || !m.dependsOnTraits(check) {
		return known.Traits
	}
	m.listed = true
	if m.mcp.guard.IsFree(m.r.Context(), m.rules.client, mcpcall.Listing, &m.Check) {
		m.listTools(call)
	}
	return m.mcp.tools.lookUp(m.server(), call.Call.Tool).Traits
}

func (m *mcpRequest) dependsOnTraits(check subjects.Check) bool {
	read, write := check, check
	read.Operation, write.Operation = mcpcall.Operation(true), mcpcall.Operation(false)
	return mcpcall.IsAgent(&check) || (check.Operation == "" && !m.rules.routes.ChargedAlike(read, write))
}

// listTools asks in the session, and with the credentials, of the call. If that fails, what is known stands.
func (m *mcpRequest) listTools(call *mcpwire.Message) {
	if refusal, err := m.peekAtKey(); refusal != nil || err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(m.r.Context(), listTimeout)
	defer cancel()
	cursor := ""
	for range maxListPages {
		if cursor = m.listPage(ctx, call.ListRequest("weir-"+rand.Text(), cursor)); cursor == "" {
			return
		}
	}
}

func (m *mcpRequest) listPage(ctx context.Context, message []byte) (nextCursor string) {
	request := m.r.Clone(ctx)
	request.Body, request.ContentLength, request.TransferEncoding = io.NopCloser(bytes.NewReader(message)), int64(len(message)), nil
	maps.DeleteFunc(request.Header, func(name string, _ []string) bool {
		return name == "Accept-Encoding" || name == "Expect" || name == "Mcp-Name" || strings.HasPrefix(name, "Mcp-Param-")
	})
	request.Header.Set("Mcp-Method", mcpwire.ListTools)
	response, err := m.upstream.Ask(request, m.forwarding())
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	original := response.Body
	held := m.bodies.roomFor(m.Check.IP)
	defer held.release()
	editor := mcpwire.Editor{Hold: held.grow, Listed: func(tools map[string]mcpwire.Traits, cursor string) {
		m.mcp.tools.learn(m.server(), tools, m.Now())
		nextCursor = cursor
		original.Close() // A server may leave its stream of events open.
	}}
	if editor.Edit(response) == nil {
		_, _ = io.Copy(io.Discard, response.Body)
	}
	return nextCursor
}
