package httpcall

import (
	"context"
	"io"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

func TestWhatTheClientDoesIsNotTheServicesLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body, upload := io.Pipe()
		go func() {
			time.Sleep(time.Minute)
			upload.Close()
		}()
		ctx, hangUp := context.WithCancel(t.Context())
		reported := 0
		timed, request := StartTiming(httptest.NewRequestWithContext(ctx, "POST", "/", body), func(took time.Duration, failed bool) {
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
