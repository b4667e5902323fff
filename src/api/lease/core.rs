//! The one lease core, beneath both CPU and NIC leases. It owns its slots and what they belong to.

use std::{
    borrow::Cow,
    ops::{Range, RangeBounds},
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use crate::{
    backend::{Cpu, Kind},
    copy::{HostData, VolatileSlice},
    error::{Error, ErrorKind, Result},
    process::ProcessLocal,
    range,
    route::mapped,
    state::BufferState,
    window::{LeasedSlots, QueuedLease, Region, Shape},
};

/// How often a request that does not block looks whether a swap of its range has ended.
const SWAP_POLL: Duration = Duration::from_millis(1);

/// What leases are taken from: a buffer for the CPU, or a registered range for a NIC.
pub(crate) trait Leasable: Send + Sync + 'static {
    type Kind: Kind;

    fn buffer(&self) -> &BufferState;
    /// The device addresses that leases' offsets count in.
    fn span(&self) -> &Range<u64>;
    /// The first call may wait up to `timeout` for a page of BAR1.
    fn region(&self, timeout: Duration) -> Result<&Region<Self::Kind>>;

    /// Runs when a span has been leased, before the lease is handed out.
    fn on_lease(&self, _span: &Range<u64>) -> Result<()> {
        Ok(())
    }

    /// How long its blocking calls wait.
    fn timeout(&self) -> Duration {
        self.buffer().handle.settings.timeout
    }
}

impl Leasable for BufferState {
    type Kind = Cpu;

    fn buffer(&self) -> &BufferState {
        self
    }

    fn span(&self) -> &Range<u64> {
        &self.range
    }

    fn region(&self, timeout: Duration) -> Result<&Region<Cpu>> {
        Ok(&self.cpu(timeout)?.region)
    }
}

/// A public handle's state.
pub(crate) type Parent<P> = ProcessLocal<Arc<P>>;

/// Fields drop in order, so the slots are released while their region is open.
pub(crate) struct LeaseCore<P: Leasable> {
    pub slots: LeasedSlots<P::Kind>,
    /// The leased device addresses.
    pub span: Range<u64>,
    pub parent: Arc<P>,
}

impl<P: Leasable> LeaseCore<P> {
    fn new(parent: &Arc<P>, span: Range<u64>, slots: Result<LeasedSlots<P::Kind>>) -> Result<Self> {
        let slots = slots.map_err(|error| parent.buffer().gpu().with_stats(error))?;
        parent.on_lease(&span)?;
        Ok(Self {
            slots,
            span,
            parent: parent.clone(),
        })
    }

    /// Leases a checked range of device addresses, and waits up to `timeout` for room.
    pub fn take(
        parent: &Parent<P>,
        span: Range<u64>,
        shape: Shape,
        timeout: Duration,
    ) -> Result<Self> {
        let buffer = parent.get()?.buffer();
        buffer.prepare(&span)?;
        let slots = buffer
            .gpu()
            .window
            .lease(parent.region(timeout)?, &span, shape, timeout);
        Self::new(parent, span, slots)
    }

    /// Where it starts in its parent.
    pub fn offset(&self) -> u64 {
        self.span.start - self.parent.span().start
    }
}

impl LeaseCore<BufferState> {
    /// The mapped parts of a checked range of the lease.
    #[inline]
    pub(super) fn parts(&self, span: Range<u64>) -> impl Iterator<Item = VolatileSlice<'_>> {
        mapped::leased(&self.slots, span)
    }

    #[inline]
    pub(super) fn copy(&self, offset: u64, mut data: HostData) -> Result<()> {
        let span = range::locate(data.verb(), &self.span, offset, data.len())?;
        for part in self.parts(span) {
            data.take(part.len() as u64).copy(part);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn word(
        &self,
        operation: &'static str,
        offset: u64,
        width: u64,
    ) -> Result<VolatileSlice<'_>> {
        let span = range::locate(operation, &self.span, offset, width)?;
        let address = span.start;
        self.parts(span)
            .next()
            .filter(|_| address % width == 0)
            .ok_or(Error::Misaligned {
                offset,
                address,
                width,
            })
    }
}

/// A request that is polled. Fields drop in order, so it leaves the queue while its region is open.
pub(crate) struct Request<P: Leasable> {
    queued: QueuedLease<P::Kind>,
    span: Range<u64>,
    parent: Arc<P>,
}

impl<P: Leasable> Request<P> {
    pub fn new(parent: &Parent<P>, span: Range<u64>, shape: Shape) -> Result<Self> {
        let region = parent.get()?.region(Duration::ZERO)?;
        let gpu = parent.buffer().gpu();
        let queued = QueuedLease::new(&gpu.window, region, &span, shape, parent.timeout())?;
        gpu.start_waking_thread()?;
        Ok(Self {
            queued,
            span,
            parent: Arc::clone(parent),
        })
    }

    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<LeaseCore<P>>> {
        let buffer = self.parent.buffer();
        buffer.check_live(&self.span)?;
        if !buffer.swaps.have_ended(&self.span)? {
            self.queued.wake_after(SWAP_POLL, waker);
            return Poll::Pending;
        }
        self.queued
            .poll(waker)
            .map(|slots| LeaseCore::new(&self.parent, self.span.clone(), slots))
    }
}

/// Leases a range slot by slot, and ends at its first error.
#[derive(derive_more::Debug)]
#[debug("{} bytes left", span.end - at)]
pub(crate) struct LeaseIter<'a, P> {
    parent: Cow<'a, Parent<P>>,
    span: Range<u64>,
    /// The device address of the next piece.
    at: u64,
    /// The error of a range that was refused, until it has been returned.
    error: Option<Error>,
}

impl<'a, P: Leasable> LeaseIter<'a, P> {
    pub fn new(parent: &'a Parent<P>, range: impl RangeBounds<u64>) -> Self {
        let (span, error) = match range::resolve("lease", parent.span(), range) {
            Ok(span) => (span, None),
            Err(error) => (0..0, Some(error)),
        };
        Self {
            parent: Cow::Borrowed(parent),
            at: span.start,
            span,
            error,
        }
    }

    pub fn into_owned(self) -> LeaseIter<'static, P> {
        LeaseIter {
            parent: Cow::Owned(self.parent.into_owned()),
            span: self.span,
            at: self.at,
            error: self.error,
        }
    }

    /// Leases the next piece. Without `wait`, a lack of room does not end the iteration.
    pub fn next(&mut self, wait: bool) -> Option<Result<LeaseCore<P>>> {
        if self.at == self.span.end {
            return self.error.take().map(Err);
        }
        let piece = self.lease_piece(if wait {
            self.parent.timeout()
        } else {
            Duration::ZERO
        });
        self.at = match &piece {
            Ok(piece) => piece.span.end,
            Err(error) if !wait && error.kind() == ErrorKind::NoRoom => self.at,
            Err(_) => self.span.end,
        };
        Some(piece)
    }

    fn lease_piece(&self, timeout: Duration) -> Result<LeaseCore<P>> {
        let parent = self.parent.get()?;
        let at = self.at;
        let region = parent.region(timeout)?;
        let buffer = parent.buffer();
        buffer.check_live(&(at..at + 1))?;
        let slots = buffer
            .gpu()
            .window
            .lease(region, &self.span, Shape::Next(at), timeout);
        let end = slots
            .iter()
            .flat_map(LeasedSlots::slots)
            .last()
            .map_or(at, |slot| slot.info.range.end);
        let span = at..end.min(self.span.end);
        buffer.prepare(&span)?;
        LeaseCore::new(parent, span, slots)
    }
}
