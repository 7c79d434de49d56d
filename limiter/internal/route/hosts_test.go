package route_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/limiter/internal/route"
)

func TestARouteWithoutAHostHoldsOnEveryHost(t *testing.T) {
	const (
		login = "{path: POST /login, resource: login}, "
		shop  = "{path: shop.test/, resource: shop, upstream: 'http://shop'}, "
		rules = `
rules:
  - {name: login, match: {resource: login}, per: [ip], limit: 5/hour}
  - {name: shop, match: {resource: shop}, per: [ip], limit: 5/hour}`
	)
	for routes, cases := range map[string]map[string]string{
		login + shop: {
			"POST /login": "login", "POST /login/": "shop login", "POST /LOGIN": "shop login", "POST /a/../login": "shop login",
			"GET /login": "shop", "POST /a": "shop",
		},
		login + "{path: POST shop.test/, resource: shop}":                    {"POST /login": "login"},
		login + "{path: 'shop.test/{page}', resource: shop}":                 {"POST /login": "login", "POST /a": "shop"},
		login + "{path: POST shop.test/login, resource: shop}":               {"POST /login": "shop"},
		login + "{path: shop.test/login, resource: shop}":                    {"POST /login": "shop login", "POST /login/": "shop login"},
		shop + "{path: /, resource: login}":                                  {"POST /a": "shop"},
		shop + "{path: '/{all...}', resource: login}":                        {"POST /a": "shop"},
		shop + "{path: '/{$}', resource: login}":                             {"POST /": "login", "POST /a": "shop"},
		shop + "{path: /a/, resource: login}":                                {"POST /a/b": "login", "POST /a": "shop login"},
		shop + "{path: /a/, upstream: 'http://other'}":                       {"POST /a/b": "shop"},
		shop + "{path: /a/, resource: login, upstream: 'http://shop'}":       {"POST /a/b": "login"},
		"{path: shop.test/, upstream: 'http://a'}, {path: /, resource: all}": {"POST /a": "all"},
		"{path: shop.test/a/, resource: shop}, {path: '/{x}/b', resource: login}": {
			"POST /a/b": "shop login", "POST /a/c": "shop", "POST /c/b": "login",
		},
	} {
		table := newTable(t, "gateway: {routes: ["+routes+"]}"+rules)
		for line, want := range cases {
			method, target, _ := strings.Cut(line, " ")
			got := charged(table, route.Request{Method: method, Host: "Shop.test.:80", Target: target}, ada)
			if got = strings.NewReplacer(" read", "", " write", "", ",", "").Replace(got); got != want {
				t.Errorf("%s under %s: got %q, want %q", line, routes, got, want)
			}
		}
	}
}

func TestAModelRouteWithoutAHostIsKnownOnEveryHost(t *testing.T) {
	table := newTable(t, "gateway: {routes: [{path: /v1/, llm: true}, {path: shop.test/, resource: shop}]}")
	for target, want := range map[string]bool{"/v1/messages": true, "/cart": false} {
		if got := table.IsLLM(route.Request{Method: "POST", Host: "shop.test", Target: target}); got != want {
			t.Errorf("%s: got %t", target, got)
		}
	}
}
