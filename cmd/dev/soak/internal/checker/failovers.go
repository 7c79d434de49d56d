package checker

import (
	"slices"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// failovers tells which replies of Redis a failover may have undone. It is what keeps the bounds tight:
// a fault excuses only the requests that the markers cannot vouch for.
type failovers []redisServer

type redisServer struct {
	// doubtful holds the times in which a write to this server may have been lost.
	doubtful []history.Span
	// replies holds the times at which it answered a Weir, in order.
	replies []time.Duration
}

func failoversOf(h *history.History) (servers failovers) {
	for name, markers := range h.Markers {
		server := redisServer{replies: h.RedisReplies[name]}
		for i := 1; i < len(markers); i++ {
			if !nothingLostBetween(markers[i-1], markers[i]) {
				server.doubtful = append(server.doubtful, history.Span{From: markers[i-1].From, To: markers[i].To})
			}
		}
		servers = append(servers, server)
	}
	return servers
}

// nothingLostBetween says that a server either took no writes between two markers in a row, or that all
// of them were kept.
func nothingLostBetween(first, second history.Marker) bool {
	if second.To-first.From >= history.FailoverDelay {
		return false // The server may have changed its role twice, unseen.
	}
	if !second.Written {
		return !first.Written
	}
	return second.Survived && (first.Survived || !first.Written)
}

// kept says that whatever Redis wrote for a request, between its sending and its reply, is still there.
func (f failovers) kept(request history.Span) bool {
	for _, server := range f {
		next, _ := slices.BinarySearch(server.replies, request.From)
		mayHaveAnswered := next < len(server.replies) && server.replies[next] <= request.To
		if mayHaveAnswered && slices.ContainsFunc(server.doubtful, request.Overlaps) {
			return false
		}
	}
	return true
}

// acceptedForGood says that Redis accepted the attempt, and that no failover undid it.
func (f failovers) acceptedForGood(attempt history.Attempt) bool {
	return attempt.AcceptedExactly() && f.kept(attempt.Span)
}
