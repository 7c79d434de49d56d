package trace

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	oteltrace "go.opentelemetry.io/otel/trace"
)

const (
	// HeaderName is the header that holds the trace of a whole request.
	HeaderName = "traceparent"
	// batchName is the header that holds the traces of single checks in a batch. Its value is like
	// "0=TRACEPARENT,7=TRACEPARENT", with each check's place in the batch.
	batchName = "Weir-Traceparents"
)

// ParentOf returns the traceparent of the context's span, or "" if it has none that is being recorded.
func ParentOf(ctx context.Context) string {
	span := oteltrace.SpanContextFromContext(ctx)
	if !span.IsSampled() || !span.IsValid() {
		return ""
	}
	return "00-" + span.TraceID().String() + "-" + span.SpanID().String() + "-01"
}

// Header returns the header that carries the context's trace, or nil.
func Header(ctx context.Context) nats.Header {
	if parent := ParentOf(ctx); parent != "" {
		return nats.Header{HeaderName: {parent}}
	}
	return nil
}

// BatchHeader returns the header that carries the trace of each of count checks, or nil if none has one.
func BatchHeader(count int, contextOf func(index int) context.Context) nats.Header {
	var entries []string
	for index := range count {
		if parent := ParentOf(contextOf(index)); parent != "" {
			entries = append(entries, strconv.Itoa(index)+"="+parent)
		}
	}
	if entries == nil {
		return nil
	}
	return nats.Header{batchName: {strings.Join(entries, ",")}}
}

// Send sends a request with an optional header, such as those of this package. If the header makes it
// too large, or the server takes no headers, it goes without, because they must not change what succeeds.
func Send(ctx context.Context, nc *nats.Conn, subject string, data []byte, header nats.Header) (*nats.Msg, error) {
	if header != nil {
		reply, err := nc.RequestMsgWithContext(ctx, &nats.Msg{Subject: subject, Data: data, Header: header})
		if !errors.Is(err, nats.ErrMaxPayload) && !errors.Is(err, nats.ErrHeadersNotSupported) {
			return reply, err
		}
	}
	return nc.RequestWithContext(ctx, subject, data)
}

// parentIn returns the traceparent of a whole request, or "". NATS keeps the letter case of a header's name,
// and libraries differ in the case that they write.
func parentIn(header nats.Header) string {
	for name, values := range header {
		if strings.EqualFold(name, HeaderName) && len(values) > 0 {
			return values[0]
		}
	}
	return ""
}

// parentsInBatch returns the traceparents of a batch's checks by their places. It reads no more than most entries.
func parentsInBatch(header nats.Header, most int) map[int]string {
	list := header.Get(batchName)
	if list == "" {
		return nil
	}
	parents := map[int]string{}
	for entry := range strings.SplitSeq(list, ",") {
		place, parent, _ := strings.Cut(entry, "=")
		if index, err := strconv.Atoi(place); err == nil {
			parents[index] = parent
		}
		if most--; most == 0 {
			break
		}
	}
	return parents
}
