//! Claims on slots that last as long as the user likes.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Window, budget,
    fast_path::Place,
    miss::LAST_TRIES,
    plan::{Purpose, Request},
    region::Region,
    sync,
};
use crate::{
    error::{Error, Result},
    range::{self, cover},
};

/// Keeps one slot resident until it is dropped. The region must outlive it.
pub(crate) struct Claim {
    window: Arc<Window>,
    cell: usize,
    place: Place,
}

impl Claim {
    #[inline]
    pub(crate) fn place(&self) -> &Place {
        &self.place
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let window = &*self.window;
        let mut table = window.lock();
        let had_none = table.queues.is_empty();
        if let Some(victim) = table.drop_lease(&window.cells, self.cell) {
            table = window.undo(table, vec![victim]);
        }
        drop(table);
        window.changed.notify_all();
        window.watch_idle(had_none);
    }
}

impl Window {
    /// The longest lease that fits wherever it starts; or one page, if a lease may hold only one.
    pub(crate) fn max_lease_len(&self) -> u64 {
        (budget::lease_cap(self.budget(), self.page()) - self.page()).max(self.page())
    }

    /// Refuses a range that no lease could hold, or that runs past `end`.
    fn check_lease(&self, range: &Range<u64>, end: u64) -> Result<()> {
        let fits = cover(range, self.page()).start + budget::lease_cap(self.budget(), self.page());
        let (len, max) = (range::len(range), self.max_lease_len().min(fits.min(end) - range.start));
        if len > max { Err(Error::LeaseTooLong { len, max }) } else { Ok(()) }
    }

    fn claim(self: &Arc<Self>, request: Request, span: &Range<u64>, timeout: Duration) -> Result<Claim> {
        let at = request.need.start.max(span.start);
        let (table, cell) = self.obtain(request, timeout)?;
        let place = self.cells.place(cell);
        drop(table);
        self.note_use(cell, &place, at, span);
        Ok(Claim { window: self.clone(), cell, place })
    }

    /// Claims the slots of a range in order. A failure says whether it came after the first.
    ///
    /// Two leases that each waited with a part in hand could block each other. So only the first
    /// slot waits, and it waits until the budget has room for all of them.
    fn claim_all(
        self: &Arc<Self>,
        region: &Arc<Region>,
        range: &Range<u64>,
        mut timeout: Duration,
    ) -> Result<Vec<Claim>, (Error, bool)> {
        let (mut claims, mut at, mut claimed) = (Vec::new(), range.start, 0);
        while at < range.end {
            let request = Request { claimed, ..self.request(region, Purpose::Lease, &(at..at + 1), range) };
            let claim = self.claim(request, range, timeout).map_err(|error| (error, claimed > 0))?;
            claimed += range::len(&claim.place.range);
            (at, timeout) = (claim.place.range.end, Duration::ZERO);
            claims.push(claim);
        }
        Ok(claims)
    }

    /// Leases a range in as many slots as it takes, in order.
    pub(crate) fn lease(
        self: &Arc<Self>,
        region: &Arc<Region>,
        range: &Range<u64>,
        timeout: Duration,
    ) -> Result<Vec<Claim>> {
        self.check_lease(range, u64::MAX)?;
        let (started, mut cleared, mut refusals) = (Instant::now(), false, 0);
        let left = || timeout.saturating_sub(started.elapsed());
        loop {
            let pause = match self.claim_all(region, range, left()) {
                Ok(claims) => return Ok(claims),
                // Small slots in the range may have used up the count, where one large slot fits.
                Err((Error::Leased { .. }, true)) if !cleared => {
                    let mut table = self.lock();
                    let slots = table.overlapping(region, range).map(|(cell, _)| cell).collect();
                    let victims = table.condemn_all(&self.cells, slots);
                    drop(self.undo(table, victims));
                    cleared = true;
                    continue;
                }
                Err((Error::Leased { .. }, true)) if !left().is_zero() => 1,
                Err((Error::BarFull { .. }, true)) if !left().is_zero() && refusals < LAST_TRIES => {
                    refusals += 1;
                    1 << (refusals - 1)
                }
                Err((Error::Leased { requested, reason, stats, .. }, _)) => {
                    return Err(Error::Leased { requested, waited: started.elapsed(), reason, stats });
                }
                Err((error, _)) => return Err(error),
            };
            sync::sleep(left().min(Duration::from_millis(pause)));
        }
    }

    /// Leases a range, which must not be empty, as one slot.
    pub(crate) fn lease_whole(
        self: &Arc<Self>,
        region: &Arc<Region>,
        range: &Range<u64>,
        timeout: Duration,
    ) -> Result<Claim> {
        self.check_lease(range, region.segment(range.start).end)?;
        self.claim(self.request(region, Purpose::Lease, range, range), range, timeout)
    }

    /// Leases the slot with `at`, for a stream over `span`, and has the next ones made meanwhile.
    pub(crate) fn lease_next(
        self: &Arc<Self>,
        region: &Arc<Region>,
        at: u64,
        span: &Range<u64>,
        timeout: Duration,
    ) -> Result<Claim> {
        let claim = self.claim(self.request(region, Purpose::Piece, &(at..at + 1), span), span, timeout)?;
        self.read_ahead(region, claim.place.range.end, span);
        Ok(claim)
    }

    /// Whether a lease holds any of `range`.
    pub(crate) fn is_leased(&self, region: &Region, range: &Range<u64>) -> bool {
        self.lock().overlapping(region, range).any(|(_, entry)| entry.leases > 0)
    }
}
