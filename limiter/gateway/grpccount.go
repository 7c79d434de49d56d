package gateway

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// This file tells a route's count how a gRPC call ended, since nearly every such call has the HTTP status 200.

// grpcStatuses is the HTTP status that google.rpc.Code gives for each code. For any other it is 500.
var grpcStatuses = map[codes.Code]int{
	codes.OK: 200, codes.InvalidArgument: 400, codes.FailedPrecondition: 400, codes.OutOfRange: 400, codes.Unauthenticated: 401,
	codes.PermissionDenied: 403, codes.NotFound: 404, codes.AlreadyExists: 409, codes.Aborted: 409, codes.ResourceExhausted: 429,
	codes.Canceled: 499, codes.Unimplemented: 501, codes.Unavailable: 503, codes.DeadlineExceeded: 504,
}

var grpcTimeUnits = map[byte]string{'H': "h", 'M': "m", 'S': "s", 'm': "ms", 'u': "us", 'n': "ns"}

// callDeadline is when a gRPC client has told the app to give up. A call that fails after that is as one whose client
// left, or a short deadline would be a way to hang up for free. It is zero if there is none.
type callDeadline struct{ at time.Time }

func (d callDeadline) hasPassed() bool { return !d.at.IsZero() && time.Now().After(d.at) }

func (a *admission) grpcDeadline() callDeadline {
	if len(a.counted) == 0 || !hasGRPCType(a.r.Header) {
		return callDeadline{}
	}
	given := a.r.Header.Get("Grpc-Timeout")
	if given == "" {
		return callDeadline{}
	}
	timeout, err := time.ParseDuration(given[:len(given)-1] + grpcTimeUnits[given[len(given)-1]])
	if err != nil {
		return callDeadline{}
	}
	return callDeadline{time.Now().Add(timeout)}
}

func hasGRPCType(header http.Header) bool {
	return strings.HasPrefix(header.Get("Content-Type"), "application/grpc")
}

// settleCountBy settles as soon as a response's status is known. That of gRPC is in the header if the call failed at
// once, and otherwise in the trailer. A call that breaks off before its trailer keeps its units.
func (a *admission) settleCountBy(response *http.Response, deadline callDeadline) {
	if len(a.counted) == 0 || response.StatusCode != http.StatusOK || !hasGRPCType(response.Header) {
		a.settleCount(response.StatusCode)
		return
	}
	settle := func(header http.Header) {
		if status := statusOfGRPC(header); status == http.StatusOK || !deadline.hasPassed() {
			a.settleCount(status)
		}
	}
	if response.Header.Get("Grpc-Status") != "" {
		settle(response.Header)
		return
	}
	response.Body = &trailedBody{response.Body, func() { settle(response.Trailer) }}
}

func statusOfGRPC(header http.Header) int {
	given := header.Get("Grpc-Status")
	if given == "" {
		return http.StatusOK // gRPC-Web has its trailer in the body, which is not read.
	}
	code, err := strconv.ParseUint(given, 10, 32)
	if status, known := grpcStatuses[codes.Code(code)]; known && err == nil {
		return status
	}
	return http.StatusInternalServerError
}

// trailedBody calls a function once the trailer has come, and before the client gets it.
type trailedBody struct {
	io.ReadCloser
	ended func()
}

func (b *trailedBody) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	if errors.Is(err, io.EOF) {
		b.ended()
	}
	return n, err
}
