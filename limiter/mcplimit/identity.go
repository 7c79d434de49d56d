package mcplimit

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// FromToken is the identity in a verified token: its UserID (or else "sub") and Scopes, and from its
// Extra the entries "tenant", "tier", "api_key" and "jti" (the token's id). A nil token is anonymous.
func FromToken(token *auth.TokenInfo) subjects.Check {
	if token == nil {
		return subjects.Check{}
	}
	claim := func(name string) string {
		switch value := token.Extra[name].(type) {
		case nil:
			return ""
		case float64: // A number from JSON, which fmt would write with an exponent.
			return strconv.FormatFloat(value, 'f', -1, 64)
		default:
			return fmt.Sprint(value)
		}
	}
	return subjects.Check{
		User: cmp.Or(token.UserID, claim("sub")), Scopes: token.Scopes,
		Tenant: claim("tenant"), Tier: claim("tier"), APIKey: claim("api_key"), Token: claim("jti"),
	}
}

// identifyByToken is the default for [Config.Identify].
func identifyByToken(ctx context.Context, request *mcp.CallToolRequest) subjects.Check {
	if request.Extra == nil {
		// Over the older SSE transport, the token is that of the request that opened the session.
		identity := FromToken(auth.TokenInfoFromContext(ctx))
		if cmp.Or(identity.APIKey, identity.User, identity.Token) == "" {
			identity.User = "local"
		}
		return identity
	}
	identity := FromToken(request.Extra.TokenInfo)
	// A token may lack an id, and even a user. Its fingerprint then gives it limits of its own.
	credentials := strings.Fields(request.Extra.Header.Get("Authorization"))
	if request.Extra.TokenInfo != nil && identity.Token == "" && len(credentials) == 2 {
		identity.Token = check.Fingerprint(credentials[1])
	}
	return identity
}
