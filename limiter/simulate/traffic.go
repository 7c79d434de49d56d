package simulate

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/policy"
)

const (
	// maxDisorder is how many lines from its place in time a line may stand, and still be put there.
	// Servers write a line when its request ends, and replicas' recordings arrive in turns.
	maxDisorder = 50_000
	// maxShown is how many unreadable lines are described.
	maxShown = 5
)

// TrafficConfig says what to read.
type TrafficConfig struct {
	// Paths names the files, in any order. "-" stands for Stdin.
	Paths []string
	Stdin io.Reader
	// Format is one of [Formats].
	Format string
	// Draft and Current give the routes for an access log. Current may be nil.
	Draft, Current *policy.Policy
}

// Traffic merges files into one sequence of calls, in the order of their times. Its memory does not
// grow with the files.
type Traffic struct {
	cfg     TrafficConfig
	convert converter
	files   []*file
	// totalBytes is the size of all files as they are stored. It is 0 if a size is unknown.
	totalBytes       int64
	readBytes, lines atomic.Int64

	// Skipped, Unreadable and Err are to be read once [Traffic.Calls] has returned.

	// Skipped counts the unreadable lines, and Unreadable describes the first few.
	Skipped    int64
	Unreadable []string
	// Err is why the calls ended early.
	Err error
}

// OpenTraffic opens all the files. The traffic must be closed.
func OpenTraffic(cfg TrafficConfig) (*Traffic, error) {
	t := &Traffic{cfg: cfg}
	var err error
	if t.convert, err = newConverter(cfg.Format, cfg.Draft, cfg.Current); err != nil {
		return nil, err
	}
	sizesKnown := true
	for _, path := range cfg.Paths {
		f, err := openFile(path, cfg.Stdin, &t.readBytes)
		if err != nil {
			t.Close()
			return nil, err
		}
		t.files = append(t.files, f)
		t.totalBytes, sizesKnown = t.totalBytes+f.size, sizesKnown && f.size >= 0
	}
	if !sizesKnown {
		t.totalBytes = 0
	}
	return t, nil
}

// Close closes the files.
func (t *Traffic) Close() {
	for _, f := range t.files {
		f.close()
	}
}

// Progress says how many lines have been read, and what percentage of the files that is, or -1 if that
// is unknown. It may be called at any time, from any goroutine.
func (t *Traffic) Progress() (lines, percent int64) {
	if t.totalBytes == 0 {
		return t.lines.Load(), -1
	}
	return t.lines.Load(), min(100, 100*t.readBytes.Load()/t.totalBytes)
}

// Calls passes each call to yield. It reads ahead in another goroutine, so that reading and deciding
// each have a processor. It may be called once.
func (t *Traffic) Calls(ctx context.Context, yield func(Call) bool) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	batches := make(chan []numberedCall)
	go func() {
		defer close(batches)
		t.Err = t.read(ctx, batches)
	}()
	for {
		// A read from a pipe cannot be interrupted, so an early end does not wait for the goroutine.
		select {
		case <-ctx.Done():
			return
		case batch, open := <-batches:
			if !open || slices.ContainsFunc(batch, func(c numberedCall) bool { return !yield(Call{time.Unix(0, c.time), c.asked}) }) {
				return
			}
		}
	}
}

// numberedCall is a call as it is sorted. Calls of the same time keep the order of their lines.
type numberedCall struct {
	time, number int64
	asked        *Asked
}

func earlierFirst(a, b numberedCall) int {
	if a.time != b.time {
		return cmp.Compare(a.time, b.time)
	}
	return cmp.Compare(a.number, b.number)
}

// read merges the files by their next calls. Whenever it holds twice maxDisorder calls, it sorts them
// and sends the earlier half.
func (t *Traffic) read(ctx context.Context, batches chan<- []numberedCall) error {
	var unfinished byNextCall
	for _, f := range t.files {
		if err := t.advance(ctx, f); err != nil {
			return err
		}
		if f.next.Asked != nil {
			heap.Push(&unfinished, f)
		}
	}
	if len(unfinished) == 0 {
		return errors.New("there is nothing to simulate: the input is empty")
	}
	var held []numberedCall
	send := func(count int) {
		slices.SortFunc(held, earlierFirst)
		select {
		case batches <- slices.Clone(held[:count]):
		case <-ctx.Done():
		}
		held = slices.Delete(held, 0, count)
	}
	for number := int64(0); len(unfinished) > 0; number++ {
		f := unfinished[0]
		if held = append(held, numberedCall{f.next.Time.UnixNano(), number, f.next.Asked}); len(held) == 2*maxDisorder {
			send(maxDisorder)
		}
		if err := t.advance(ctx, f); err != nil {
			return err
		}
		if f.next.Asked == nil {
			heap.Pop(&unfinished)
		} else {
			heap.Fix(&unfinished, 0)
		}
	}
	send(len(held))
	return nil
}

// advance sets f.next to the file's next call, or to an empty one at its end.
func (t *Traffic) advance(ctx context.Context, f *file) error {
	hadCalls := f.next.Asked != nil
	// Until a line has been read, the first that was not is kept to explain why.
	var firstProblem, advice string
	for f.next = (Call{}); ctx.Err() == nil; {
		var call Call
		line, err := f.readLine()
		switch {
		case errors.Is(err, io.EOF) && (hadCalls || firstProblem == ""):
			return nil
		case errors.Is(err, io.EOF):
			return fmt.Errorf("%s has no line in the format %s (%s); %s", f.name, t.cfg.Format, firstProblem, advice)
		case err == nil:
			call, err = t.convert(line)
		case !errors.Is(err, errLineTooLong):
			return fmt.Errorf("%s: %w", f.name, err)
		}
		t.lines.Add(1)
		if err == nil {
			f.next = call
			return nil
		}
		if t.Skipped++; len(t.Unreadable) < maxShown {
			t.Unreadable = append(t.Unreadable, fmt.Sprintf("%s:%d: %.200v", f.name, f.lineNumber, err))
		}
		if !hadCalls && firstProblem == "" {
			firstProblem, advice = fmt.Sprintf("line %d: %.200v", f.lineNumber, err), adviceFor(line, t.cfg.Format)
		}
	}
	return ctx.Err()
}

// byNextCall is a heap of files, for container/heap.
type byNextCall []*file

func (h byNextCall) Len() int           { return len(h) }
func (h byNextCall) Less(i, j int) bool { return h[i].next.Time.Before(h[j].next.Time) }
func (h byNextCall) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }

func (h *byNextCall) Push(value any) {
	f, _ := value.(*file)
	*h = append(*h, f)
}

func (h *byNextCall) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
