package browser_test

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/testenv"
)

// The widths of a desk's window and of a small phone's.
const (
	desk  = 1280
	phone = 320
)

// browser is the one Chromium in which every test has a tab.
var browser struct {
	start sync.Once
	ctx   context.Context
	err   error
	quit  func()
}

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // The tests mostly wait for the page's next refresh. A flag given still wins.
	code := m.Run()
	if browser.quit != nil {
		browser.quit()
	}
	os.Exit(code)
}

func startBrowser(program string) {
	// chromedp adds --no-sandbox when, and only when, it runs as root.
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(program), chromedp.StartTimeout(testenv.Patience), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
	)
	allocator, quit := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeFirstTab := chromedp.NewContext(allocator)
	browser.ctx, browser.quit = ctx, func() { closeFirstTab(); quit() }
	browser.err = chromedp.Do(ctx, chromedp.Navigate("about:blank"))
}

// page is the dashboard in headless Chromium.
type page struct {
	t   *testing.T
	tab context.Context

	mu      sync.Mutex
	console []chromedp.ConsoleMessage
}

// openPage fails the test if the page writes to the console, as it does for an exception or a breach
// of the content policy. The browser's own lines about failed requests are for [page.failedRequests].
func openPage(t *testing.T, address string) *page {
	t.Helper()
	program := testenv.Program(t, "chromium")
	browser.start.Do(func() { startBrowser(program) })
	testenv.Must(t, browser.err)
	tab, closeTab := chromedp.NewContext(browser.ctx)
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
		listening.Wait()
		for _, message := range p.console {
			if message.Source != "network" {
				t.Errorf("in the console: %v", message)
			}
		}
	})
	// Every tab must count as visible, or the page would refresh only twice a minute.
	_, err := chromedp.Call(tab, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	testenv.Must(t, err)
	p.do(chromedp.EmulateViewport(desk, 900), chromedp.Navigate(address))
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
	for deadline := time.Now().Add(testenv.Patience); ; time.Sleep(250 * time.Millisecond) {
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

// follow clicks the first link with this text in an element.
func (p *page) follow(selector, text string) {
	p.t.Helper()
	p.shows(selector+" a", text)
	evaluate[bool](p, `[...document.querySelectorAll(%q)].find(a => a.textContent === %q).click(), true`, selector+" a", text)
}

// search types into the search box, and sends it.
func (p *page) search(text string) {
	p.t.Helper()
	evaluate[bool](p, `document.forms.search.q.value = %q, document.forms.search.requestSubmit(), true`, text)
}

// find opens the link that an alert about the subject carries.
func (p *page) find(subject string) {
	p.t.Helper()
	evaluate[string](p, `location.hash = %q`, "#/find/"+strings.ReplaceAll(url.QueryEscape(subject), "+", "%20"))
}

// copyCommand presses the first command's button in an element, and returns what was copied.
func (p *page) copyCommand(selector string) string {
	p.t.Helper()
	evaluate[bool](p, `document.oncopy = () => { window.copied = getSelection().toString() }, window.copied = "", true`)
	p.press(selector + " .copy")
	p.shows(selector+" .copy", "Copied")
	return evaluate[string](p, `window.copied`)
}

// isSound fails the test if callers' text has become markup, or the page does not fit a phone or a desk.
func (p *page) isSound() {
	p.t.Helper()
	if n := evaluate[int](p, `document.querySelectorAll("main :is(img, script, i, u), main :not(.key) > b").length`); n != 0 {
		p.t.Errorf("callers' text became %d elements", n)
	}
	p.fits(phone)
	p.fits(desk)
}

// tap sends the events of a finger that touches an element at a share of its width, and is lifted.
func (p *page) tap(selector string, share float64) {
	p.t.Helper()
	evaluate[bool](p, `{
		const element = document.querySelector(%q), box = element.getBoundingClientRect()
		for (const type of ["pointerdown", "pointerup", "pointerout", "pointerleave"]) {
			element.dispatchEvent(new PointerEvent(type, {bubbles: true, pointerType: "touch", clientX: box.left + %v * box.width}))
		}
	}; true`, selector, share)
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

func lacking(text string, pieces []string) (missing []string) {
	for _, piece := range pieces {
		if !strings.Contains(text, piece) {
			missing = append(missing, piece)
		}
	}
	return missing
}
