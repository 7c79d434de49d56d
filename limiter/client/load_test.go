package client

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/subjects"
)

func TestASecondOfCallsIsOneReport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan subjects.Load, 10)
		collector := loadCollector{send: func(load subjects.Load) { reports <- load }}
		for i := range 100 {
			collector.add("api", time.Duration(100-i)*time.Millisecond, i < 7)
		}
		if got, want := <-reports, (subjects.Load{Service: "api", Calls: 100, Failed: 7, LatencyMS: 90}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
		// The slow calls come last, so they are seen only if the sample covers the whole second.
		for i := range 50_000 {
			collector.add("api", time.Duration(i/35_000)*time.Second, false)
		}
		if got := <-reports; got.Calls != 50_000 || got.LatencyMS != 1000 {
			t.Errorf("got %+v", got)
		}
	})
}
