// Package traceparent carries a caller's trace on a NATS request, in the header that W3C Trace Context
// defines. Callers' packages import it, so it uses nothing of OpenTelemetry but the API.
package traceparent

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/trace"
)

const (
	// Name is the header that holds the trace of a whole request.
	Name = "traceparent"
	// batchName is the header that holds the traces of single checks in a batch. Its value is like
	// "0=TRACEPARENT,7=TRACEPARENT", with each check's place in the batch.
	batchName = "Weir-Traceparents"
)

// Of returns the traceparent of the context's span, or "" if it has none that is being recorded.
func Of(ctx context.Context) string {
	span := trace.SpanContextFromContext(ctx)
	if !span.IsSampled() || !span.IsValid() {
		return ""
	}
	return "00-" + span.TraceID().String() + "-" + span.SpanID().String() + "-01"
}

// Header returns the header that carries the context's trace, or nil.
func Header(ctx context.Context) nats.Header {
	if parent := Of(ctx); parent != "" {
		return nats.Header{Name: {parent}}
	}
	return nil
}

// BatchHeader returns the header that carries the trace of each of count checks, or nil if none has one.
func BatchHeader(count int, contextOf func(index int) context.Context) nats.Header {
	var entries []string
	for index := range count {
		if parent := Of(contextOf(index)); parent != "" {
			entries = append(entries, strconv.Itoa(index)+"="+parent)
		}
	}
	if entries == nil {
		return nil
	}
	return nats.Header{batchName: {strings.Join(entries, ",")}}
}

// Request sends a request with an optional header, such as those of this package. If the header makes it
// too large, or the server takes no headers, it goes without, because they must not change what succeeds.
func Request(ctx context.Context, nc *nats.Conn, subject string, data []byte, header nats.Header) (*nats.Msg, error) {
	if header != nil {
		reply, err := nc.RequestMsgWithContext(ctx, &nats.Msg{Subject: subject, Data: data, Header: header})
		if !errors.Is(err, nats.ErrMaxPayload) && !errors.Is(err, nats.ErrHeadersNotSupported) {
			return reply, err
		}
	}
	return nc.RequestWithContext(ctx, subject, data)
}

// In returns the traceparent of a whole request, or "". NATS keeps the letter case of a header's name,
// and libraries differ in the case that they write.
func In(header nats.Header) string {
	for name, values := range header {
		if strings.EqualFold(name, Name) && len(values) > 0 {
			return values[0]
		}
	}
	return ""
}

// InBatch returns the traceparents of a batch's checks by their places. It reads no more than most entries.
func InBatch(header nats.Header, most int) map[int]string {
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
