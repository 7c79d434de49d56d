package httplimit

import (
	"context"
	"time"
)

// SleepWith replaces the transport's sleeping.
func (t *Transport) SleepWith(sleep func(context.Context, time.Duration) error) { t.sleep = sleep }
