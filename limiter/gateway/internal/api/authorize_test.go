package api_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway/internal/api"
)

func TestWithoutATokenTheAPIIsOffUnlessItsPortIsOnLoopback(t *testing.T) {
	response := httptest.NewRecorder()
	api.New(api.Config{Count: func(admin.Outcome) {}}).ServeHTTP(response, httptest.NewRequest(http.MethodPost, "http://localhost/v1/check", nil))
	if response.Code != http.StatusForbidden || !strings.Contains(response.Body.String(), "the API is off") {
		t.Errorf("got %d %s", response.Code, response.Body)
	}
}
