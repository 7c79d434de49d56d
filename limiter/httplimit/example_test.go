package httplimit_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/subjects"
)

// What an application already has.
var (
	mux             *http.ServeMux
	events          http.Handler
	weir            *client.Client
	limiter         *httplimit.Limiter
	signedIn        func(*http.Request) (user, tenant string)
	passwordIsRight func(*http.Request) bool
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	nc, err := nats.Connect(nats.DefaultURL, nats.MaxReconnects(-1))
	must(err)
	weir, err := client.New(nc, client.Config{})
	must(err)
	limiter, err := httplimit.New(weir, httplimit.Config{
		Exempt:         []string{"/health", "/static/"},
		TrustedProxies: []string{"10.0.0.0/8"},
		Identify: func(r *http.Request) subjects.Check {
			user, tenant := signedIn(r)
			return subjects.Check{User: user, Tenant: tenant}
		},
	})
	must(err)
	http.Handle("/", limiter.Handler(mux))
}

func ExampleLimiter_Stream() {
	http.Handle("GET /events", limiter.Stream(events))
}

func ExampleSettle() {
	logins, err := httplimit.New(weir, httplimit.Config{Identify: func(r *http.Request) subjects.Check {
		return subjects.Check{Resource: "auth.login", Account: r.PostFormValue("email"), Units: map[string]int64{"failures": 1}}
	}})
	must(err)
	http.Handle("POST /login", logins.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !passwordIsRight(r) {
			http.Error(w, "wrong e-mail or password", http.StatusUnauthorized)
			return
		}
		if err := httplimit.Settle(r.Context(), client.Usage{Units: map[string]int64{"failures": 0}}); err != nil {
			log.Print(err)
		}
	})))
}

func ExampleTransport() {
	var refuseOnce sync.Once
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		refuseOnce.Do(func() {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		})
	}))
	defer api.Close()

	patient := &http.Client{Transport: &httplimit.Transport{Attempts: 4}}
	response, err := patient.Get(api.URL)
	must(err)
	defer response.Body.Close()
	fmt.Println(response.Status)
	// Output: 200 OK
}
