//! Keeps a CPU slot resident for the length of one copy.

use std::{ops::Range, time::Duration};

use super::{
    Region, SlotId, TableGuard, Window,
    copy_plan::{Miss, Step},
    fast_path::SlotInfo,
    mapping::{Attempt, Refusal},
    queue::Need,
    region::RawRegion,
    sync::{self, Deferral},
};
use crate::{
    backend::{Cpu, MapError, User},
    error::Result,
    range,
};

/// Keeps a CPU slot resident for one copy. An evictor may be waiting for it, so a thread that has
/// one must call nothing of the window that waits.
pub(crate) struct SlotGuard<'a> {
    window: &'a Window,
    id: SlotId,
    shard: usize,
    info: SlotInfo,
    /// After a miss, it keeps the events back until the copy has ended.
    deferral: Option<Deferral>,
}

impl SlotGuard<'_> {
    #[inline]
    pub(crate) fn info(&self) -> &SlotInfo {
        &self.info
    }
}

impl Drop for SlotGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.window.fast_path.leave(self.id, self.shard) {
            // Taking the lock ensures that the evictor has either not looked yet or is asleep.
            drop(self.window.lock());
            self.window.slots_changed.notify_all();
        }
    }
}

impl Window {
    /// Returns a guard, and whether the slot is open for this region.
    #[inline]
    fn enter(&self, region: &RawRegion, id: SlotId) -> (SlotGuard<'_>, bool) {
        let shard = sync::shard();
        let open = self.fast_path.enter(id, shard, region.id);
        (
            SlotGuard {
                window: self,
                id,
                shard,
                info: self.fast_path.info(id),
                deferral: None,
            },
            open,
        )
    }

    /// Guards the slot that holds `at` if it is resident, without counting that as a use.
    #[inline]
    pub(crate) fn peek(&self, region: &Region<Cpu>, at: u64) -> Option<SlotGuard<'_>> {
        let (guard, open) = self.enter(&region.raw, region.raw.lookup(at)?);
        (open && guard.info.range.contains(&at)).then_some(guard)
    }

    /// Guards the slot that holds `at`, for a transfer over `span`, if it is resident. It takes no lock.
    #[inline]
    pub(crate) fn hit(
        &self,
        region: &Region<Cpu>,
        at: u64,
        span: &Range<u64>,
    ) -> Option<SlotGuard<'_>> {
        let guard = self.peek(region, at)?;
        self.fast_path.count_hit(guard.shard);
        self.record_use(guard.id, &guard.info.range, at, span);
        Some(guard)
    }

    /// Records that a transfer over `span` has come to `at` in a slot.
    #[inline]
    pub(super) fn record_use(&self, id: SlotId, slot: &Range<u64>, at: u64, span: &Range<u64>) {
        let visit = range::intersect(span, slot);
        let counts = at == visit.start && range::len(span) <= self.budget() / 2;
        self.fast_path.record_use(id, counts.then_some(visit));
    }

    /// Guards the slot that holds `at`, and maps it if need be. It waits up to `timeout` for leases
    /// to end or for BAR1 space.
    #[inline]
    pub(crate) fn acquire(
        &self,
        region: &Region<Cpu>,
        at: u64,
        span: &Range<u64>,
        timeout: Duration,
    ) -> Result<SlotGuard<'_>> {
        match self.hit(region, at, span) {
            Some(guard) => Ok(guard),
            None => self.miss(region, at, span, timeout),
        }
    }

    #[inline(never)]
    fn miss(
        &self,
        region: &Region<Cpu>,
        at: u64,
        span: &Range<u64>,
        timeout: Duration,
    ) -> Result<SlotGuard<'_>> {
        let (deferral, mut attempt) = (Deferral::new(), Attempt::new(self, timeout));
        let miss = Miss {
            region: &region.raw,
            at,
            span,
            is_read_ahead: false,
            max_slot: attempt.max_slot,
        };
        let (mut table, found) = self.make_resident(miss, &mut attempt, &deferral);
        self.leave_queue(&mut table, &mut attempt);
        // Slots are closed only under the lock, so this one is open.
        let guard = found.map(|id| self.enter(&region.raw, id).0);
        if guard.is_ok() {
            self.count_request(&mut table, &attempt);
        }
        drop(table);
        let mut guard = guard?;
        self.record_use(guard.id, &guard.info.range, at, span);
        guard.deferral = Some(deferral);
        Ok(guard)
    }

    fn make_resident(
        &self,
        mut miss: Miss,
        attempt: &mut Attempt,
        deferral: &Deferral,
    ) -> (TableGuard<'_>, Result<SlotId>) {
        let mut table = self.lock();
        loop {
            table = self.regrow_if_due(table);
            let step = table.plan_copy(&self.fast_path, &miss);
            attempt.missed |= !matches!(step, Step::Use(_));
            table = match step {
                Step::Use(id) => return (table, Ok(id)),
                Step::Unmap(closed) => self.unmap(table, closed),
                Step::Wait => self.wait_for_slots(table),
                Step::Blocked(limit) => match self.next_look(&table, attempt, self.page(), limit) {
                    Ok(deadline) => {
                        self.join_queue(&mut table, attempt, Need::Copy);
                        self.wait_in_queue(table, deadline, deferral)
                    }
                    Err(error) => return (table, Err(error)),
                },
                Step::Map(id, pages) => {
                    let (table, shortage) = match self.map(table, miss.region, id, &pages, false) {
                        (table, Ok(())) => return (table, Ok(id)),
                        (table, Err(MapError::Failed(error))) => return (table, Err(error)),
                        (table, Err(MapError::Refused(shortage))) => (table, shortage),
                    };
                    let refusal = Refusal::new(&table, range::len(&pages), self.page(), shortage);
                    let (table, pause) = self.back_off(table, attempt, refusal);
                    miss.max_slot = attempt.max_slot;
                    match pause {
                        Ok(pause) => self.pause(table, pause),
                        Err(error) => return (table, Err(error)),
                    }
                }
            };
        }
    }

    /// Sleeps with the lock released.
    pub(super) fn pause<'a>(&'a self, table: TableGuard<'a>, time: Duration) -> TableGuard<'a> {
        if time.is_zero() {
            return table;
        }
        drop(table);
        sync::sleep(time);
        self.lock()
    }

    /// Finds a CPU slot through which one read flushes every write so far. Of the slots whose memory can be
    /// revoked, only those of `own` are safe to read, since no other buffer's owner is held off by this call.
    pub(crate) fn slot_to_flush(&self, own: Option<&Region<Cpu>>) -> FlushSlot<'_> {
        let is_own = |region: &RawRegion| own.is_some_and(|own| own.raw.id == region.id);
        let mut table = self.lock();
        loop {
            let mut outcome = Some(FlushSlot::NoSlot);
            for (&id, entry) in table
                .entries
                .iter()
                .filter(|(_, entry)| entry.region.user == User::Cpu)
            {
                let region = &*entry.region;
                if region.is_revocable && !is_own(region) {
                    outcome = outcome.and(Some(FlushSlot::OnlyRevocable));
                } else if entry.is_resident() {
                    let (guard, _) = self.enter(region, id);
                    let at = entry.range.start.max(region.first_byte);
                    return FlushSlot::Readable {
                        guard,
                        at,
                        is_revocable: region.is_revocable,
                    };
                } else {
                    outcome = None;
                }
            }
            match outcome {
                Some(outcome) => return outcome,
                // A slot that is being unmapped may not have been flushed yet.
                None => table = self.wait_for_slots(table),
            }
        }
    }
}

/// What [`Window::slot_to_flush`] has found.
pub(crate) enum FlushSlot<'a> {
    /// A slot, and the device address of a byte that it maps.
    Readable {
        guard: SlotGuard<'a>,
        at: u64,
        is_revocable: bool,
    },
    /// There are slots, but reading any of them could fault.
    OnlyRevocable,
    /// Every CPU slot that the window had at the call has been unmapped.
    NoSlot,
}
