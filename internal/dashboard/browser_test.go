package dashboard_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/testenv"
)

// page is the dashboard in headless Chromium.
type page struct {
	t   *testing.T
	tab context.Context

	mu      sync.Mutex
	console []chromedp.ConsoleMessage
}

// openPage fails the test if the page writes to the console, as it does for an exception or a breach
// of the content policy. The browser's own lines about failed requests are for [page.failedRequests].
func openPage(t *testing.T, url string) *page {
	t.Helper()
	// chromedp adds --no-sandbox when, and only when, it runs as root.
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(testenv.Program(t, "chromium")), chromedp.StartTimeout(testenv.Patience), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
	)
	browser, quit := chromedp.NewExecAllocator(context.Background(), options...)
	tab, closeTab := chromedp.NewContext(browser)
	p := &page{t: t, tab: tab}
	messages := chromedp.Console(tab)
	var listening sync.WaitGroup
	listening.Go(func() {
		for message, err := range messages {
			if err != nil {
				return
			}
			p.mu.Lock()
			p.console = append(p.console, message)
			p.mu.Unlock()
		}
	})
	t.Cleanup(func() {
		closeTab()
		quit()
		listening.Wait()
		for _, message := range p.console {
			if message.Source != "network" {
				t.Errorf("in the console: %v", message)
			}
		}
	})
	p.do(chromedp.EmulateViewport(1280, 900), chromedp.Navigate(url))
	return p
}

func (p *page) failedRequests() (urls []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, message := range p.console {
		if message.Source == "network" {
			urls = append(urls, message.URL)
		}
	}
	return urls
}

func (p *page) do(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.tab, testenv.Patience)
	defer cancel()
	testenv.Must(p.t, chromedp.Do(ctx, steps...))
}

func evaluate[T any](p *page, script string, args ...any) T {
	p.t.Helper()
	value, err := chromedp.Run(p.tab, chromedp.Evaluate[T](fmt.Sprintf(script, args...)))
	testenv.Must(p.t, err)
	return value
}

// text is what a reader sees in the elements, with one space wherever there is any.
func (p *page) text(selector string) string {
	p.t.Helper()
	text := evaluate[string](p, `[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText).join(" ")`, selector)
	return strings.Join(strings.Fields(text), " ")
}

// shows waits until the elements have all the pieces of text.
func (p *page) shows(selector string, pieces ...string) {
	p.t.Helper()
	for deadline := time.Now().Add(testenv.Patience); ; time.Sleep(100 * time.Millisecond) {
		text := p.text(selector)
		if missing := lacking(text, pieces); len(missing) == 0 {
			return
		} else if time.Now().After(deadline) {
			p.t.Fatalf("%s lacks %q. It shows:\n%s", selector, missing, text)
		}
	}
}

func (p *page) hides(selector, piece string) {
	p.t.Helper()
	if text := p.text(selector); strings.Contains(text, piece) {
		p.t.Errorf("%s shows %q:\n%s", selector, piece, text)
	}
}

// press uses the keyboard, which unlike a click cannot miss while the page is being refreshed.
func (p *page) press(selector string) {
	p.t.Helper()
	p.do(chromedp.Focus(chromedp.CSS(selector)), chromedp.KeyEvent(" "))
}

// explain fills in the form with pairs of a field and its text, and sends it.
func (p *page) explain(fields ...string) {
	p.t.Helper()
	evaluate[bool](p, `document.forms.check.reset(), true`)
	for i := 0; i < len(fields); i += 2 {
		evaluate[string](p, `document.forms.check.elements[%q].value = %q`, fields[i], fields[i+1])
	}
	p.press("#check button")
}

// fits fails the test if anything sticks out of the window, or out of its panel.
func (p *page) fits(width int64) {
	p.t.Helper()
	p.do(chromedp.EmulateViewport(width, 800))
	overflowing := evaluate[[]string](p, `[document.documentElement, ...document.querySelectorAll(".panel, .figure")]
		.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)`)
	if len(overflowing) > 0 {
		p.t.Errorf("at %d pixels, these overflow: %v", width, overflowing)
	}
}
