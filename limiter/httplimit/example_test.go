package httplimit_test

import (
	"cmp"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"time"

	"github.com/go-chi/chi/v5"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

// These stand for what an application already has.
var hello = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") })

func signedIn(*http.Request) (user, tenant string) { return "ada", "slovan" }

func passwordIsRight(r *http.Request) bool { return r.PostFormValue("password") == "right" }

func cors(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", "https://app.example")
		next.ServeHTTP(w, r)
	})
}

// show serves a GET, and prints the response's status and the given headers.
func show(handler http.Handler, path string, headers ...string) {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, path, nil))
	fmt.Println(response.Code)
	for _, name := range headers {
		fmt.Printf("%s: %s\n", name, response.Header().Get(name))
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, mux := service.Client, http.NewServeMux()
	mux.Handle("GET /people/{id}", hello)

	limiter, err := httplimit.New(weir, httplimit.Config{
		Exempt:         []string{"/health", "/static/"},
		TrustedProxies: []string{"10.0.0.0/8"},
		Identify: func(r *http.Request) subjects.Check {
			user, tenant := signedIn(r)
			return subjects.Check{User: user, Tenant: tenant}
		},
	})
	must(err)
	api := limiter.Handler(mux)

	show(api, "/people/bo", "X-RateLimit-Resource", "X-RateLimit-Limit", "X-RateLimit-Remaining", "RateLimit-Policy")
	// Output:
	// 200
	// X-RateLimit-Resource: GET /people/{id}
	// X-RateLimit-Limit: 600
	// X-RateLimit-Remaining: 599
	// RateLimit-Policy: "ip-authenticated";q=600;w=60
}

// Other middleware goes outside the limiter, which can then see the mux and its routes.
func ExampleLimiter_Handler_middleware() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	limiter, err := httplimit.New(service.Client, httplimit.Config{})
	must(err)
	mux := http.NewServeMux()
	mux.Handle("GET /export", hello)

	api := cors(http.StripPrefix("/v1", limiter.Handler(mux)))

	show(api, "/v1/export", "X-RateLimit-Resource", "Access-Control-Allow-Origin")
	// Output:
	// 200
	// X-RateLimit-Resource: GET /export
	// Access-Control-Allow-Origin: https://app.example
}

// With a router other than ServeMux, Identify names the route.
func ExampleLimiter_Handler_chi() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, router := service.Client, chi.NewRouter()
	router.Route("/v1", func(v1 chi.Router) { v1.Get("/people/{id}", hello) })

	limiter, err := httplimit.New(weir, httplimit.Config{Identify: func(r *http.Request) subjects.Check {
		pattern := router.Find(chi.NewRouteContext(), r.Method, cmp.Or(r.URL.RawPath, r.URL.Path))
		if pattern == "" {
			return subjects.Check{Resource: "http"}
		}
		return subjects.Check{Resource: r.Method + " " + pattern}
	}})
	must(err)
	api := limiter.Handler(router)

	show(api, "/v1/people/a%2Fb", "X-RateLimit-Resource")
	// Output:
	// 200
	// X-RateLimit-Resource: GET /v1/people/{id}
}

func ExampleLimiter_Stream() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	limiter, err := httplimit.New(service.Client, httplimit.Config{})
	must(err)
	app, events := http.NewServeMux(), hello

	app.Handle("GET /events", limiter.Stream(events))

	show(app, "/events", "X-RateLimit-Resource")
	// Output:
	// 200
	// X-RateLimit-Resource: sse
}

func ExampleSettle() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, app := service.Client, http.NewServeMux()

	logins, err := httplimit.New(weir, httplimit.Config{Identify: func(r *http.Request) subjects.Check {
		return subjects.Check{Resource: "auth.login", Account: r.PostFormValue("email"), Units: map[string]int64{"failures": 1}}
	}})
	must(err)
	app.Handle("POST /login", logins.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !passwordIsRight(r) {
			http.Error(w, "wrong e-mail or password", http.StatusUnauthorized)
			return
		}
		if err := httplimit.Settle(r.Context(), client.Usage{Units: map[string]int64{"failures": 0}}); err != nil {
			log.Print(err)
		}
	})))

	for _, password := range []string{"right", "1", "2", "3", "4", "5", "6"} {
		request := httptest.NewRequest(http.MethodPost, "/login", nil)
		request.PostForm = url.Values{"email": {"ada@example.org"}, "password": {password}}
		response := httptest.NewRecorder()
		app.ServeHTTP(response, request)
		fmt.Print(response.Code, " ")
		service.Advance(time.Minute)
	}
	// Output: 200 401 401 401 401 401 429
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

	retrying := &http.Client{Transport: &httplimit.Transport{Attempts: 4}}
	response, err := retrying.Get(api.URL)
	must(err)
	defer response.Body.Close()
	fmt.Println(response.Status)
	// Output: 200 OK
}
