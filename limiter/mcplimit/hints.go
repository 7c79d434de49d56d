package mcplimit

import (
	"context"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// hintsLife is how long a tool that is replaced may still be charged by its old hint.
const hintsLife = 10 * time.Second

// hints remembers which of one server's tools are read-only. The SDK shows its tools only through
// tools/list, which is asked in-process.
type hints struct {
	list mcp.MethodHandler

	mu       sync.Mutex
	readOnly map[string]bool
	listed   time.Time
}

// operation is write for a tool that is not listed, since that is the stricter.
func (h *hints) operation(ctx context.Context, call *mcp.CallToolRequest) string {
	h.mu.Lock()
	readOnly, known := h.readOnly[call.Params.Name]
	fresh := time.Since(h.listed) < hintsLife
	h.mu.Unlock()
	if !known || !fresh {
		readOnly = h.refresh(ctx, call)[call.Params.Name]
	}
	if readOnly {
		return "read"
	}
	return "write"
}

func (h *hints) refresh(ctx context.Context, call *mcp.CallToolRequest) map[string]bool {
	readOnly := map[string]bool{}
	for cursor := ""; ; {
		request := &mcp.ListToolsRequest{Session: call.Session, Extra: call.Extra, Params: &mcp.ListToolsParams{Cursor: cursor}}
		result, err := h.list(ctx, "tools/list", request)
		page, _ := result.(*mcp.ListToolsResult)
		if err != nil || page == nil {
			return readOnly
		}
		for _, tool := range page.Tools {
			readOnly[tool.Name] = tool.Annotations != nil && tool.Annotations.ReadOnlyHint
		}
		if cursor = page.NextCursor; cursor == "" {
			break
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.readOnly, h.listed = readOnly, time.Now()
	return readOnly
}
