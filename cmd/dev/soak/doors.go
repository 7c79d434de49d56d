package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"syscall"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

const (
	requestTimeout = 2 * time.Second
	maxAttempts    = 10
	// jwtSecret guards nothing but a rig on loopback.
	jwtSecret = "the key of the tokens of the soak test"
)

var resending = retry.Policy{First: 200 * time.Millisecond, Longest: 4 * time.Second}

// reply has the fields that matter of a decision, of a settlement's reply and of a webhook's.
type reply struct {
	Allowed   bool            `json:"allowed"`
	Settled   bool            `json:"settled"`
	WebhookID string          `json:"id"`
	Rule      string          `json:"rule"`
	Reason    subjects.Reason `json:"reason"`
	Duplicate bool            `json:"duplicate"`
	Degraded  bool            `json:"degraded"`
	Error     *subjects.Error `json:"error"`
}

// call sends a request through any one of the NATS nodes.
func call[Reply, Request any](ctx context.Context, l *load, subject string, request Request) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return rpc.Call[Reply](ctx, l.conns[rand.IntN(len(l.conns))], subject, request)
}

// oneShot never sends a request twice, which a client may do when it finds a kept connection dead.
var oneShot = &http.Client{Timeout: requestTimeout, Transport: &http.Transport{DisableKeepAlives: true}}

// post sends a request to any one of the gateways.
func (l *load) post(ctx context.Context, door history.Door, path, token string, body []byte) (status int, answer []byte, err error) {
	urls := l.gateways[door]
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, urls[rand.IntN(len(urls))]+path, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := oneShot.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(response.Body)
	return response.StatusCode, answer, err
}

func (l *load) callAPI(ctx context.Context, subject string, request any) (answer reply, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	status, body, err := l.post(ctx, history.API, "/v1/"+strings.TrimPrefix(subject, subjects.Prefix), "", body)
	if err != nil {
		return answer, err
	}
	var decoded reply
	switch err := json.Unmarshal(body, &decoded); {
	case err != nil:
		return answer, fmt.Errorf("status %d: %w", status, err)
	case decoded.Error != nil:
		return answer, decoded.Error
	case decoded.Degraded && !decoded.Allowed && decoded.Rule == "" && !decoded.Settled:
		return answer, errors.New("no limiter answered the gateway")
	}
	return decoded, nil
}

// attemptAtProxy counts a request as accepted if it reached the app, whatever its client was told.
func (l *load) attemptAtProxy(ctx context.Context, check history.Check) history.Attempt {
	sent, name := l.clock.Now(), fmt.Sprint(rand.Uint64())
	claims := jwt.MapClaims{"sub": check.User, "tenant": tenant, "exp": time.Now().Add(time.Hour).Unix()}
	token, _ := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(jwtSecret)) // It fails only for a key of another type.
	status, _, err := l.post(ctx, history.Proxy, "/app/"+check.Rule+"?"+name, token, nil)
	l.mu.Lock()
	defer l.mu.Unlock()
	attempt := history.Attempt{Span: history.Span{From: sent, To: l.clock.Now()}, Door: history.Proxy}
	switch {
	case l.reachedApp[name]:
		attempt.Outcome = history.Accepted
	case errors.Is(err, syscall.ECONNREFUSED):
		attempt.Outcome = history.NotSent
	case status == http.StatusTooManyRequests:
		attempt.Outcome = history.Limited
	default:
		attempt.Outcome, attempt.Detail = history.Unknown, fmt.Sprintf("status %d, error %v", status, err)
	}
	return attempt
}

// attempt sends a request over NATS or to the HTTP API.
func (l *load) attempt(ctx context.Context, door history.Door, subject string, request any) history.Attempt {
	sent := l.clock.Now()
	var answer reply
	var err error
	if door == history.API {
		answer, err = l.callAPI(ctx, subject, request)
	} else {
		answer, err = call[reply](ctx, l, subject, request)
	}
	return attemptOf(history.Span{From: sent, To: l.clock.Now()}, door, answer, err)
}

// attemptBatch sends checks in one message over NATS, and returns an attempt for each.
func (l *load) attemptBatch(ctx context.Context, checks []subjects.Check) (attempts []history.Attempt) {
	sent := l.clock.Now()
	answers, failure := call[[]reply](ctx, l, subjects.BatchSubject, checks)
	span := history.Span{From: sent, To: l.clock.Now()}
	for i := range checks {
		answer, err := reply{}, failure
		if err == nil {
			if answer = answers[i]; answer.Error != nil {
				err = answer.Error
			}
		}
		attempts = append(attempts, attemptOf(span, history.NATS, answer, err))
	}
	return attempts
}

func attemptOf(span history.Span, door history.Door, answer reply, err error) history.Attempt {
	attempt := history.Attempt{
		Span: span, Door: door,
		Duplicate: answer.Duplicate, Degraded: answer.Degraded, Detail: string(answer.Reason),
	}
	failure, answered := errors.AsType[*subjects.Error](err)
	switch {
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, nats.ErrReconnectBufExceeded), errors.Is(err, syscall.ECONNREFUSED):
		attempt.Outcome, attempt.Detail = history.NotSent, err.Error()
	case answered && failure.Code != subjects.Unavailable:
		attempt.Outcome, attempt.Detail = history.Refused, string(failure.Code)
	case err != nil:
		attempt.Outcome, attempt.Detail = history.Unknown, err.Error()
	case answer.Allowed, answer.Settled, answer.WebhookID != "":
		attempt.Outcome = history.Accepted
	case answer.Reason == subjects.Limited, answer.Reason == subjects.OverCapacity:
		attempt.Outcome = history.Limited
	default:
		attempt.Outcome = history.Refused
	}
	return attempt
}

// attemptUntilAnswered sends a request that is safe to repeat until Weir gives an answer that is not
// degraded, or the attempts run out. A caller that repeats sends an accepted request one more time.
func (l *load) attemptUntilAnswered(ctx context.Context, door history.Door, subject string, request any, habits habits) (attempts []history.Attempt) {
	nextPause := resending.Pauses()
	for {
		attempt := l.attempt(ctx, door, subject, request)
		attempts = append(attempts, attempt)
		answered := attempt.Outcome != history.Unknown && attempt.Outcome != history.NotSent
		pause := nextPause()
		switch {
		case attempt.Outcome == history.Accepted && habits.repeats:
			habits.repeats, pause = false, max(pause, habits.lateBy)
		case answered && !attempt.Degraded, attempt.Duplicate, len(attempts) >= maxAttempts:
			return attempts
		}
		if retry.Sleep(ctx, pause) != nil {
			return attempts
		}
	}
}
