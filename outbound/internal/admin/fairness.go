package admin

import (
	"fmt"
	"sync"
)

// A worker has up to maxRequests unfinished on each subject that concerns one webhook. Such a request can
// take seconds, so one tenant may have only maxPerTenant of them.
const maxRequests, maxPerTenant = 512, 64

// perTenantLimit counts each tenant's unfinished requests. The zero value is ready to use.
type perTenantLimit struct {
	mu         sync.Mutex
	unfinished map[string]int
}

func (l *perTenantLimit) begin(tenant string) (done func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unfinished[tenant] >= maxPerTenant {
		return nil, fmt.Errorf("this tenant has %d such requests under way; ask again", maxPerTenant)
	}
	if l.unfinished == nil {
		l.unfinished = map[string]int{}
	}
	l.unfinished[tenant]++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.unfinished[tenant]--; l.unfinished[tenant] == 0 {
			delete(l.unfinished, tenant)
		}
	}, nil
}
