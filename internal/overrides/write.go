package overrides

import (
	"cmp"
	"context"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/subjects"
)

// bounds says how many changes the bucket may hold. Operators' changes share total. Each kind may
// also always grow to reserved, so that a billing system that sets many tiers cannot stop on-call
// from blocking someone. Automatic blocks have reserved places of their own, and no part of total.
type bounds struct{ total, reserved int }

var defaultBounds = bounds{total: 100_000, reserved: 10_000}

// checkRoom returns a too_large error if the change is a new one and there is no room for it.
func (l *Live) checkRoom(change Change) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	switch {
	case l.byKey[change.key()] != nil:
		return nil
	case change.Automatic:
		if l.automatic >= l.bounds.reserved {
			return rpc.Errorf(subjects.TooLarge, "%d automatic blocks are in force, which is the most allowed", l.automatic)
		}
	case len(l.byKey)-l.automatic >= l.bounds.total && l.operatorsByKind[change.Kind] >= l.bounds.reserved:
		return rpc.Errorf(subjects.TooLarge, "%d live changes are in force, which is the most allowed", l.bounds.total)
	}
	return nil
}

// Put stores an operator's change in place of any with the same target. A tier's CycleDay, unless it is 0,
// becomes the tenant's day.
func (l *Live) Put(ctx context.Context, change Change) error {
	if err := l.checkRoom(change); err != nil {
		return err
	}
	if change.Kind == Tier {
		return l.putTier(ctx, change)
	}
	return l.act(ctx, change, func(d *draft) (verdict, error) {
		d.entry, d.act = entry{Change: change}, actOn(change, "set", change.Setting)
		return overwrite, nil
	})
}

func (l *Live) putTier(ctx context.Context, change Change) error {
	day := change.CycleDay
	change.CycleDay = 0
	if day != 0 {
		if err := l.checkRoom(cycleOf(change.Tenant)); err != nil {
			return err
		}
	}
	err := l.act(ctx, change, func(d *draft) (verdict, error) {
		if d.Change = change; day != 0 {
			d.SetsDay = &day
		}
		shown := change
		shown.CycleDay = cmp.Or(day, l.OwnCycleDay(change.Tenant))
		d.act = actOn(shown, "set", change.Setting)
		return replace, nil
	})
	if err == nil {
		l.followDay(ctx, change.Tenant)
	}
	return err
}

// PutAutomatic stores an automatic block, unless a block with the same target lasts at least as long.
// It returns the block that is now in force, and whether that is the new one.
func (l *Live) PutAutomatic(ctx context.Context, block Change) (inForce Change, stored bool, err error) {
	err = l.act(ctx, block, func(d *draft) (verdict, error) {
		if old := d.old; old != nil && (old.Until.IsZero() || !old.Until.Before(block.Until)) {
			inForce, stored = old.Change, d.inDoubt && old.Automatic && old.Since.Equal(block.Since)
			if !stored {
				d.act = events.Event{}
			}
			return leave, nil
		}
		d.Change, d.act, inForce, stored = block, actOn(block, "set", block.Setting), block, true
		return replace, l.checkRoom(block)
	})
	return inForce, stored && err == nil, err
}

// Remove removes the change that has the same target as like, and returns it. With a tenant's tier it also
// removes the cycle day that an operator set, which may be all that is left of a temporary tier.
func (l *Live) Remove(ctx context.Context, like Change) (removed Change, err error) {
	err = l.act(ctx, like, func(d *draft) (verdict, error) {
		found, inForce := like, d.old != nil && d.old.inForce(d.Since)
		if inForce {
			found = d.old.Change
		}
		if like.Kind == Tier {
			found.CycleDay = l.OwnCycleDay(like.Tenant)
		}
		switch gone := !inForce && found.CycleDay == 0; {
		case gone && d.inDoubt:
			return leave, nil
		case gone:
			return leave, rpc.Errorf(subjects.UnknownID, "no such %s is in force", like.Kind)
		}
		d.act = actOn(found, "unset", like.Setting)
		if removed = found; found.CycleDay == 0 && d.SetsDay == nil {
			return erase, nil
		}
		// A tier that has long expired stays behind, to say that the day is to go too.
		d.entry = entry{Change: Change{Kind: Tier, Setting: Setting{Tenant: like.Tenant}, Until: longAgo}, SetsDay: new(0)}
		return replace, nil
	})
	if err == nil && like.Kind == Tier {
		l.followDay(ctx, like.Tenant)
	}
	return removed, err
}
