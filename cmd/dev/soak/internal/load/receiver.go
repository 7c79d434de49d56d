package load

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// failOnceSuffix ends the id of a webhook whose first delivery gets a 500, so that retries are tested too.
const failOnceSuffix = "-fail-once"

func (l *Load) receive() http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		timestamp, err := strconv.ParseInt(r.Header.Get("Webhook-Timestamp"), 10, 64)
		if err != nil {
			http.Error(w, "a webhook needs a timestamp", http.StatusBadRequest)
			return
		}
		id := r.Header.Get("Webhook-Id")
		l.mu.Lock()
		defer l.mu.Unlock()
		fail := strings.HasSuffix(id, failOnceSuffix) && !l.failedOnce[id]
		if fail {
			l.failedOnce[id] = true
			w.WriteHeader(http.StatusInternalServerError)
		}
		l.deliveries = append(l.deliveries, history.Delivery{
			Tenant: strings.TrimPrefix(r.URL.Path, "/"), ID: id, Arrived: l.clock.Now(), Timestamp: timestamp, Succeeded: !fail,
		})
	}
}
