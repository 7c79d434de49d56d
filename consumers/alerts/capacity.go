package alerts

// allowance shares a bounded number of places among tenants. The places go to whoever asks first.
// Once they are gone, a tenant that has none still gets one, until as many tenants have a place as
// there are places. So one tenant cannot keep the others out, and fewer than twice the number are taken.
type allowance struct {
	places int
	taken  int
	// byTenant has how many places each tenant holds, and largest is the tenant that holds the most.
	byTenant map[string]int
	largest  string
}

func newAllowance(places int) *allowance {
	return &allowance{places: places, byTenant: map[string]int{}}
}

func (a *allowance) hasRoomFor(tenant string) bool {
	return a.taken < a.places || (a.byTenant[tenant] == 0 && len(a.byTenant) < a.places)
}

func (a *allowance) take(tenant string) {
	a.taken++
	a.byTenant[tenant]++
	if a.byTenant[tenant] > a.byTenant[a.largest] {
		a.largest = tenant
	}
}

// overflow records that a subject was turned away or forgotten for lack of room, until on-call is told.
type overflow struct {
	happened bool
	// tenant is the one that had the most subjects. It is empty if that is not known.
	tenant string
}

// overflowReporter is anything that embeds an overflow.
type overflowReporter interface {
	takeOverflow() (tenant string, overflowed bool)
}

// takeOverflow returns what was recorded since the last call.
func (o *overflow) takeOverflow() (tenant string, overflowed bool) {
	taken := *o
	*o = overflow{}
	return taken.tenant, taken.happened
}
