package admin

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy"
)

func pagerOf(t *testing.T, text string) *PolicyPager {
	t.Helper()
	p, err := policy.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return NewPolicyPager(p)
}

func TestAPolicyThatFitsIsOnePage(t *testing.T) {
	pager := pagerOf(t, "extends: platform")
	page, err := pager.PolicyPage(Source{}, "", 1<<20)
	if err != nil || page.Next != "" || sizeOf(page) != sizeOf(pager.Policy.Document()) {
		t.Errorf("got %d rules, next %q, %v", len(page.Rules), page.Next, err)
	}
}

func TestPagesOfDifferentPoliciesAreNotMixed(t *testing.T) {
	first, err := pagerOf(t, "extends: platform").PolicyPage(Source{}, "", 4096)
	if err != nil {
		t.Fatal(err)
	}
	for after, want := range map[string]string{first.Next: "the policy has changed", "x": "bad_request", "x.-1": "bad_request"} {
		if _, err := pagerOf(t, "extends: simple").PolicyPage(Source{}, after, 4096); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("after %q: got %v, want %s", after, err, want)
		}
	}
}
