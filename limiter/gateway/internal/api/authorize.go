package api

import (
	"net/http"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/httpserver"
)

// authorize decides who may use the API. It trusts the identities in a check, so whoever may use it
// can spend anyone's limits.
func (a *API) authorize(w http.ResponseWriter, r *http.Request) error {
	switch {
	case a.cfg.Token != "" && httpserver.HasToken(r, a.cfg.Token):
		return nil
	case a.cfg.Token != "":
		w.Header().Set("WWW-Authenticate", "Bearer")
		return rpc.Errorf(unauthorized, `send the value of --gateway-token in the header "Authorization: Bearer TOKEN"`)
	case !a.cfg.Loopback:
		return rpc.Errorf(forbidden, "the API is off, because --gateway is not a loopback address and --gateway-token is not set")
	case !httpserver.IsLocal(r):
		return rpc.Errorf(forbidden, "without --gateway-token, the API answers only as localhost or a loopback address, and not through a proxy")
	case a.crossOrigin.Check(r) != nil:
		return rpc.Errorf(forbidden, "without --gateway-token, the API does not answer a web page of another origin")
	}
	return nil
}
