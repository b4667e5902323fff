//! Keeps a CPU slot resident for the length of one copy.

use std::{ops::Range, time::Duration};

use super::{
    Region, SlotId, TableGuard, Window,
    attempt::{Attempt, Refusal},
    copy_plan::{Miss, Step},
    fast_path::SlotInfo,
    queue::Need,
    sync::Deferral,
};
use crate::{
    backend::{Cpu, MapError},
    error::Result,
    range,
};

/// Keeps a CPU slot resident for one copy. An evictor may be waiting for it, so a thread that has
/// one must call nothing of the window that waits.
pub(crate) struct SlotGuard<'a> {
    window: &'a Window,
    pub(super) id: SlotId,
    pub(super) shard: usize,
    info: SlotInfo,
    /// After a miss, it keeps the events back until the copy has ended.
    deferral: Option<Deferral>,
}

impl<'a> SlotGuard<'a> {
    /// Wraps a slot that this thread has just entered on `shard`.
    #[inline]
    pub(super) fn new(window: &'a Window, id: SlotId, shard: usize) -> Self {
        Self {
            window,
            id,
            shard,
            info: window.fast_path.info(id),
            deferral: None,
        }
    }

    /// Maps the slot that holds `at`, and guards it.
    #[inline(never)]
    pub(super) fn after_miss(
        window: &'a Window,
        region: &Region<Cpu>,
        at: u64,
        span: &Range<u64>,
        timeout: Duration,
    ) -> Result<Self> {
        let deferral = Deferral::new();
        let mut attempt = Attempt::new(window, timeout);
        let miss = Miss {
            region: &region.raw,
            at,
            span,
            is_read_ahead: false,
            max_slot: attempt.max_slot,
        };
        let (mut table, found) = make_resident(window, miss, &mut attempt, &deferral);
        attempt.leave_queue(window, &mut table);
        // Slots are closed only under the lock, so this one is open.
        let guard = found.map(|id| window.enter(&region.raw, id).0);
        if guard.is_ok() {
            attempt.count_request(window, &mut table);
        }
        drop(table);
        let mut guard = guard?;
        window.record_use(guard.id, &guard.info.range, at, span);
        guard.deferral = Some(deferral);
        Ok(guard)
    }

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

fn make_resident<'a>(
    window: &'a Window,
    mut miss: Miss,
    attempt: &mut Attempt,
    deferral: &Deferral,
) -> (TableGuard<'a>, Result<SlotId>) {
    let mut table = window.lock();
    loop {
        table = window.regrow_if_due(table);
        let step = miss.plan(&mut table, &window.fast_path);
        attempt.missed |= !matches!(step, Step::Use(_));
        table = match step {
            Step::Use(id) => return (table, Ok(id)),
            Step::Unmap(closed) => window.unmap(table, closed),
            Step::Wait => window.wait_for_slots(table),
            Step::Blocked(limit) => match attempt.next_look(window, &table, window.page(), limit) {
                Ok(deadline) => {
                    attempt.join_queue(window, &mut table, Need::Copy);
                    window.wait_in_queue(table, deadline, deferral)
                }
                Err(error) => return (table, Err(error)),
            },
            Step::Map(id, pages) => {
                let (table, shortage) = match window.map(table, miss.region, id, &pages, false) {
                    (table, Ok(())) => return (table, Ok(id)),
                    (table, Err(MapError::Failed(error))) => return (table, Err(error)),
                    (table, Err(MapError::Refused(shortage))) => (table, shortage),
                };
                let refusal = Refusal::new(&table, range::len(&pages), window.page(), shortage);
                let (table, pause) = attempt.back_off(window, table, refusal);
                miss.max_slot = attempt.max_slot;
                match pause {
                    Ok(pause) => window.pause(table, pause),
                    Err(error) => return (table, Err(error)),
                }
            }
        };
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
