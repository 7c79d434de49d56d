package loadreport_test

import (
	"context"
	"io"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/loadreport"
	"github.com/weir/weir/subjects"
)

func TestASecondOfCallsIsOneReport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan subjects.Load, 10)
		collector := loadreport.Collector{Send: func(load subjects.Load) { reports <- load }}
		for i := range 100 {
			collector.Add("api", time.Duration(100-i)*time.Millisecond, i < 7)
		}
		if got, want := <-reports, (subjects.Load{Service: "api", Calls: 100, Failed: 7, LatencyMS: 90}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
		// The slow calls come last, so they are seen only if the sample covers the whole second.
		for i := range 50_000 {
			collector.Add("api", time.Duration(i/35_000)*time.Second, false)
		}
		if got := <-reports; got.Calls != 50_000 || got.LatencyMS != 1000 {
			t.Errorf("got %+v", got)
		}
	})
}

func TestWhatTheClientDoesIsNotTheServicesLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body, upload := io.Pipe()
		go func() {
			time.Sleep(time.Minute)
			upload.Close()
		}()
		ctx, hangUp := context.WithCancel(t.Context())
		reported := 0
		timed, request := loadreport.Start(httptest.NewRequestWithContext(ctx, "POST", "/", body), func(took time.Duration, failed bool) {
			if reported++; took != time.Second || failed {
				t.Errorf("took %v, failed %v", took, failed)
			}
		})
		_, _ = io.Copy(io.Discard, request.Body)
		time.Sleep(time.Second)
		hangUp()
		timed.End(500)
		timed.End(500)
		if reported != 1 {
			t.Errorf("reported %d times", reported)
		}
	})
}
