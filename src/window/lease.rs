//! Claims on slots that last as long as the user likes.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Window, budget, cells::Place, plan::Purpose, region::Region};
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

    fn claim(
        self: &Arc<Self>,
        region: &Arc<Region>,
        purpose: Purpose,
        need: Range<u64>,
        span: &Range<u64>,
        patience: Duration,
    ) -> Result<Claim> {
        let (table, cell) = self.obtain(self.request(region, purpose, &need, span), patience)?;
        let place = self.cells.place(cell);
        drop(table);
        self.note_use(cell, &place, need.start, span);
        Ok(Claim { window: self.clone(), cell, place })
    }

    /// Leases a range in as many slots as it takes, in order.
    pub(crate) fn lease(
        self: &Arc<Self>,
        region: &Arc<Region>,
        range: &Range<u64>,
        patience: Duration,
    ) -> Result<Vec<Claim>> {
        self.check_lease(range, u64::MAX)?;
        let started = Instant::now();
        let (mut claims, mut at) = (Vec::new(), range.start);
        while at < range.end {
            // Two leases that each waited with a part in hand could block each other. So only the
            // first slot waits, and it waits until there is room for all of them.
            let left = patience.saturating_sub(started.elapsed());
            let wait = if claims.is_empty() { left } else { Duration::ZERO };
            match self.claim(region, Purpose::Lease, at..at + 1, range, wait) {
                Ok(claim) => {
                    at = claim.place.range.end;
                    claims.push(claim);
                }
                Err(Error::Leased { .. }) if wait < left => {
                    (claims, at) = (Vec::new(), range.start);
                    std::thread::sleep(left.min(Duration::from_millis(1)));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(claims)
    }

    /// Leases a range, which must not be empty, as one slot.
    pub(crate) fn lease_whole(
        self: &Arc<Self>,
        region: &Arc<Region>,
        range: &Range<u64>,
        patience: Duration,
    ) -> Result<Claim> {
        self.check_lease(range, region.segment(range.start).end)?;
        self.claim(region, Purpose::Lease, range.clone(), range, patience)
    }

    /// Leases the slot with `at`, for a stream over `span`, and has the next ones made meanwhile.
    pub(crate) fn lease_next(
        self: &Arc<Self>,
        region: &Arc<Region>,
        at: u64,
        span: &Range<u64>,
        patience: Duration,
    ) -> Result<Claim> {
        let claim = self.claim(region, Purpose::Piece, at..at + 1, span, patience)?;
        self.read_ahead(region, claim.place.range.end, span);
        Ok(claim)
    }

    /// Whether a lease holds any of `range`.
    pub(crate) fn is_leased(&self, region: &Region, range: &Range<u64>) -> bool {
        self.lock().overlapping(region, range).any(|(_, entry)| entry.leases > 0)
    }
}
