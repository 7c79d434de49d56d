package mcplimit

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/internal/mcpcall"
)

const (
	// catalogLife is how long a tool that has been replaced may still be charged as the old one was.
	catalogLife = 10 * time.Second
	// searchInterval is the least time between two listings that look for an unknown name. Callers
	// can make up names, and a listing costs the server far more than a refusal does.
	searchInterval = time.Second
)

// toolCatalog remembers what one server's tools declare. The SDK shows its tools only through
// tools/list, which the catalog calls within the process.
type toolCatalog struct {
	server mcp.MethodHandler

	// listing is held while the tools are listed, so that concurrent calls share one listing.
	listing    sync.Mutex
	searchedAt time.Time

	mu       sync.Mutex
	tools    map[string]toolTraits
	listedAt time.Time
}

// toolTraits is what the middleware needs to know of a tool.
type toolTraits struct {
	readOnly bool
	// hasOwnIntent says whether the tool itself has an argument named intent.
	hasOwnIntent func() bool
}

// unlistedTool is the cautious guess at a tool: it writes, and its arguments are left alone.
var unlistedTool = toolTraits{hasOwnIntent: func() bool { return true }}

// lookUp returns the traits of the tool that a request calls.
func (c *toolCatalog) lookUp(ctx context.Context, request *mcp.CallToolRequest) toolTraits {
	name := request.Params.Name
	if traits, known, fresh := c.remembered(name); known && fresh {
		return traits
	}
	c.listing.Lock()
	defer c.listing.Unlock()
	switch _, known, fresh := c.remembered(name); {
	case !fresh:
		listed := c.list(ctx, request)
		c.mu.Lock()
		c.tools, c.listedAt = listed, time.Now()
		c.mu.Unlock()
	case !known && time.Since(c.searchedAt) >= searchInterval:
		listed := c.list(ctx, request)
		c.searchedAt = time.Now()
		// The other tools are kept, since a server may list different ones to different callers.
		c.mu.Lock()
		maps.Copy(c.tools, listed)
		c.mu.Unlock()
	}
	traits, _, _ := c.remembered(name)
	return traits
}

func (c *toolCatalog) remembered(name string) (traits toolTraits, known, fresh bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	traits, known = c.tools[name]
	if !known {
		traits = unlistedTool
	}
	return traits, known, time.Since(c.listedAt) < catalogLife
}

// list reads every page of tools/list as the caller of request. After an error it returns what it has.
func (c *toolCatalog) list(ctx context.Context, request *mcp.CallToolRequest) map[string]toolTraits {
	// The listing serves every caller, so one caller's cancellation must not cut it short.
	ctx = context.WithoutCancel(ctx)
	tools, cursor := map[string]toolTraits{}, ""
	for {
		params := &mcp.ListToolsParams{Cursor: cursor}
		result, err := c.server(ctx, "tools/list", &mcp.ListToolsRequest{Session: request.Session, Extra: request.Extra, Params: params})
		page, _ := result.(*mcp.ListToolsResult)
		if err != nil || page == nil {
			return tools
		}
		for _, tool := range page.Tools {
			tools[tool.Name] = toolTraits{
				readOnly:     tool.Annotations != nil && tool.Annotations.ReadOnlyHint,
				hasOwnIntent: sync.OnceValue(func() bool { return withIntent(tool) == tool }),
			}
		}
		if page.NextCursor == "" {
			return tools
		}
		cursor = page.NextCursor
	}
}

// declareIntent returns a copy of a page of tools/list in which each tool has the intent argument.
func declareIntent(page *mcp.ListToolsResult) *mcp.ListToolsResult {
	declared := *page
	declared.CacheScope = "private" // The page is no longer the same for every caller.
	declared.Tools = make([]*mcp.Tool, len(page.Tools))
	for i, tool := range page.Tools {
		declared.Tools[i] = withIntent(tool)
	}
	return &declared
}

// withIntent returns a copy of the tool that declares the intent argument, or the tool itself if it
// already has an argument of that name.
func withIntent(tool *mcp.Tool) *mcp.Tool {
	own, _ := json.Marshal(tool.InputSchema) // A schema that does not encode is left as it is.
	schema, added := mcpcall.DeclareIntent(own)
	if !added {
		return tool
	}
	declared := *tool
	declared.InputSchema = schema
	return &declared
}
