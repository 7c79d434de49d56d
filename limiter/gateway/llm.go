package gateway

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/weir/weir/limiter/gateway/internal/llm"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

const (
	// shortWait is the longest wait after which a provider's SDK is left to try again by itself.
	shortWait = time.Minute
	// maxReasoningModels bounds how many models a replica remembers to reason unasked.
	maxReasoningModels = 1024
)

// serveLLM serves a request to a model provider's API.
func (a *admission) serveLLM(match route.Match) {
	switch endpoint := llm.EndpointOf(a.r); endpoint {
	case llm.Uncountable:
		a.reject(http.StatusForbidden, "Weir cannot count what this request spends; it passes chat/completions, responses, embeddings and messages")
	case llm.Free:
		a.servePlain(match)
	default:
		body := a.holdBody(match.Check.IP)
		defer body.release()
		if call := a.admitCall(match, endpoint, body); call != nil {
			call.pass()
		}
	}
}

// admitCall reserves what a call needs, and makes the request ready to be passed on. It returns nil if it has
// answered the request.
func (a *admission) admitCall(match route.Match, endpoint llm.Endpoint, body *heldBody) *modelCall {
	if !a.readWhole(body, llm.MaxBodyBytes) || !a.decompress(body) {
		return nil
	}
	a.bodyInMemory = true
	request, err := llm.Parse(endpoint, body.data)
	if err != nil {
		a.reject(http.StatusBadRequest, err.Error())
		return nil
	}
	attrs := map[string]string{}
	maps.Copy(attrs, match.Check.Attrs)
	attrs[subjects.ModelAttr] = request.Model
	match.Check.Attrs = attrs
	call := a.newModelCall(match.Check, request.Call)
	if !a.takeLeaseFor(match) || !call.open() {
		return nil
	}
	a.passOn(body, request.Rewrite(call.limit))
	a.r.Header.Del("Content-Encoding")
	a.r.Header.Set("Accept-Encoding", "identity") // A decompressor for each open stream would take much memory.
	return call
}

// decompress replaces a whole body by what it holds, within the same bounds.
func (a *admission) decompress(body *heldBody) bool {
	if a.r.Header["Content-Encoding"] == nil {
		return true
	}
	plain, err := llm.Decompress(a.r.Header, bytes.NewReader(body.data))
	if err == nil {
		defer plain.Close()
		body.data, body.whole, body.rest = nil, false, plain
		err = body.fill(llm.MaxBodyBytes+1, func([]byte) bool { return false })
		body.arrived()
	}
	switch {
	case errors.Is(err, llm.ErrEncoding):
		return a.reject(http.StatusUnsupportedMediaType, err.Error())
	case errors.Is(err, errNoRoom), body.evicted.Load():
		a.w.Header().Set("Retry-After", "1")
		return a.reject(http.StatusTooManyRequests, errNoRoom.Error())
	case err != nil:
		return a.reject(http.StatusBadRequest, "the body is not compressed as its Content-Encoding says")
	case len(body.data) > llm.MaxBodyBytes:
		return a.reject(http.StatusRequestEntityTooLarge, fmt.Sprintf("the body may have up to %d bytes", llm.MaxBodyBytes))
	}
	return true
}

// pass sends an admitted call to the provider, and its reply back.
func (c *modelCall) pass() {
	runsToEnd := c.whole || c.HidesInput
	if runsToEnd { // The provider bills for what cannot be seen from here, and says how much only at the end.
		defer c.outliveClient(nil)()
	}
	defer func() {
		if c.r.Context().Err() != nil { // The provider may have the prompt, although it has not answered.
			c.Settle(c.Prompt, false)
		}
		c.Settle(llm.Usage{}, false)
	}()
	c.forward(func(response *http.Response) error {
		if response.StatusCode >= http.StatusMultipleChoices {
			c.Settle(llm.Usage{}, false)
			return nil
		}
		if err := llm.Follow(c.Call, response, c); err != nil {
			c.Settle(c.opening.usage, false)
			return err
		}
		if runsToEnd {
			response.Body = readToEnd{response.Body}
		}
		return nil
	})
}

// answersAsProvider says whether the client is likely to be a model provider's SDK, which shows the cause of an
// error only if that has the provider's own form.
func (a *admission) answersAsProvider() bool {
	return a.upstream != nil && a.rules.routes.IsLLM(route.Request{Method: a.r.Method, Host: a.r.Host, Target: a.r.RequestURI})
}

func (a *admission) writeProblem(status int, detail string) {
	if a.answersAsProvider() {
		llm.Problem{Status: status, Message: detail}.Write(a.w, a.r)
	} else {
		httpcall.Problem(a.w, status, detail)
	}
}

func (a *admission) writeRefusal(decision *subjects.Decision) {
	if !a.answersAsProvider() {
		httpcall.Refuse(a.w, decision)
		return
	}
	httpcall.SetHeaders(a.w.Header(), decision)
	status, _ := httpcall.Refusal(decision)
	wait := time.Duration(decision.RetryAfterMS) * time.Millisecond
	message := mcpcall.Explain(cmp.Or(a.asked, new(subjects.Check)), decision)
	llm.Problem{Status: status, Message: message, Lasting: wait == 0 || wait > shortWait}.Write(a.w, a.r)
}
