package dashboard

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

// denialMemory is how long a subject is left alone after NATS has denied it. NATS logs every denial.
const denialMemory = 5 * time.Minute

var (
	errNotAllowed = errors.New("NATS does not let this process publish on")
	deniedSubject = regexp.MustCompile(`Publish to "([^"]+)"`)
)

// denials knows on which subjects NATS does not let the dashboard publish. NATS reports a denial to
// the connection and not to the request, which would otherwise wait until it timed out and then look
// like a role that is stuck.
type denials struct {
	// quiet keeps denials out of the log until someone has opened the page.
	quiet atomic.Bool

	mu        sync.Mutex
	bySubject map[string]*permission
}

// permission is what is known of one subject.
type permission struct {
	// untilDenied is cancelled when NATS denies the subject.
	untilDenied context.Context
	deny        context.CancelFunc
	deniedAt    time.Time
	// logged says that a denial has been logged, which happens once for each subject.
	logged bool
}

// watchDenials puts itself before the connection's error handler.
func watchDenials(nc *nats.Conn) *denials {
	d := &denials{bySubject: map[string]*permission{}}
	d.quiet.Store(true)
	logError := nc.ErrorHandler()
	nc.SetErrorHandler(func(nc *nats.Conn, sub *nats.Subscription, err error) {
		if skip := d.record(err); !skip && logError != nil {
			logError(nc, sub, err)
		}
	})
	return d
}

// record ends the requests that an error denies, and says whether to leave it out of the log.
func (d *denials) record(err error) (skip bool) {
	match := deniedSubject.FindStringSubmatch(err.Error())
	if match == nil || !errors.Is(err, nats.ErrPermissionViolation) {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.bySubject[match[1]]
	if p == nil {
		return false
	}
	p.deny()
	skip = p.logged || d.quiet.Load()
	p.deniedAt, p.logged = time.Now(), p.logged || !skip
	return skip
}

// watch returns a context that is cancelled once NATS denies the subject, or already if it did so lately.
func (d *denials) watch(subject string) context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.bySubject[subject]
	if p == nil {
		p = &permission{}
		d.bySubject[subject] = p
	}
	if p.untilDenied == nil || (p.untilDenied.Err() != nil && time.Since(p.deniedAt) > denialMemory) {
		p.untilDenied, p.deny = context.WithCancel(context.Background())
	}
	return p.untilDenied
}

// ifAllowed is the dashboard's [admin.Caller]. It returns errNotAllowed as soon as NATS denies the subject.
func (d *Dashboard) ifAllowed(ctx context.Context, subject string, send func(context.Context, *nats.Conn) error) (err error) {
	untilDenied := d.denials.watch(subject)
	if untilDenied.Err() == nil {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		defer context.AfterFunc(untilDenied, cancel)()
		err = send(ctx, d.nc)
	}
	if untilDenied.Err() != nil {
		return fmt.Errorf("%w %s", errNotAllowed, subject)
	}
	return err
}
