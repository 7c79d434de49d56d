package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
)

func TestThePoliciesAreValid(t *testing.T) {
	for _, text := range []string{adaptivePolicy, fixedPolicy} {
		if p, err := policy.Parse([]byte(text)); err != nil || len(p.Warnings) > 0 {
			t.Errorf("%s\n%v", text, err)
		}
	}
}

func TestEachMissedTargetIsAnError(t *testing.T) {
	for want, spoil := range map[string]func(*call){
		"<nil>":            func(*call) {},
		"90th percentile":  func(c *call) { c.took = latencyTarget },
		"capacity is used": func(c *call) { c.status += 229 * min(1, int(c.sent/time.Second%3)) },
		"swings":           func(c *call) { c.limit += 60 * int(c.sent/time.Second%2) },
		"spared":           func(c *call) { c.spared, c.status = c.sent == 0, min(int(c.sent), 200) },
		"not back":         func(c *call) { c.limit -= 10 * int(c.sent/phaseLength) },
	} {
		var calls []call
		for at := time.Duration(0); at < 3*phaseLength; at += 10 * time.Millisecond {
			calls = append(calls, call{sent: at, took: workTime, status: 200, limit: 100})
			if at/phaseLength == 1 && at%(30*time.Millisecond) != 0 {
				calls[len(calls)-1].status = 429
			}
			spoil(&calls[len(calls)-1])
		}
		if got := fmt.Sprint(checkTargets(calls)); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
