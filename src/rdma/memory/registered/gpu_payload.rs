//! A range of a buffer on its way through a NIC, and the choice between direct and staged for each
//! of its parts.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::{Duration, Instant},
};

use super::{
    costs::{Costs, PartMode},
    direct::{Direct, WhenFull},
    gpu_staging::{GpuStaging, spare_room},
    retry::Retry,
};
use crate::{
    Buffer, ErrorKind, Gpu,
    nic::{NicLease, NicRange},
    process::report,
    range,
    rdma::{
        counters::Meter,
        error::{Error, Result},
        memory::{Role, ring::all_failed},
        protocol::Part,
        settings::{Mode, Settings},
        transport::{Nic, Path},
    },
};

pub(super) enum GpuPart {
    /// The buffer itself. There is no lease where the whole range stays registered.
    Direct(Option<NicLease>),
    /// This offset in the staging ring.
    Staged(u64),
}

/// What one direction of a connection keeps from one payload to the next.
pub(super) struct GpuPaths {
    pub staging: GpuStaging,
    role: Role,
    nic: Arc<dyn Nic>,
    mode: Mode,
    costs: Costs,
    direct_retry: Retry,
    meter: Meter,
}

impl GpuPaths {
    pub fn new(
        role: Role,
        nic: &Arc<dyn Nic>,
        gpu: Option<&Gpu>,
        settings: &Settings,
        meter: &Meter,
    ) -> Self {
        Self {
            staging: GpuStaging::new(gpu.cloned(), nic.clone(), settings),
            role,
            nic: nic.clone(),
            mode: settings.mode,
            costs: Costs::new(role == Role::Receive),
            direct_retry: Retry::default(),
            meter: meter.clone(),
        }
    }

    /// Leaves the direct mode alone for a while, after a failure that staging gets round.
    fn postpone_direct(&mut self, error: crate::Error) {
        self.direct_retry.postpone_after(&error);
        self.meter.count(|counters| counters.retries += 1);
        report(move || tracing::info!(%error, "fallback: the bytes are staged"));
    }
}

/// Whether a payload's parts may be staged.
enum Staging {
    Forbidden,
    Allowed,
    /// It has failed for this reason, and is allowed again after a direct part.
    Failed(crate::Error),
}

pub(super) struct GpuPayload {
    len: u64,
    /// The buffer and where the range starts in it, unless the caller has registered the range.
    buffer: Option<(Buffer, u64)>,
    direct: Option<Direct>,
    staging: Staging,
    /// For a ring of frames, when it next tries to be registered whole.
    ring: Option<Retry>,
    chosen: PartMode,
    /// The mode of its latest part, and whether any part has had the mode that was not chosen.
    latest: PartMode,
    has_fallen_back: bool,
    begun: Instant,
    /// The time that its registrations and copies have taken.
    spent: Duration,
}

impl GpuPayload {
    fn of_len(len: u64, chosen: PartMode) -> Self {
        Self {
            len,
            buffer: None,
            direct: None,
            staging: Staging::Forbidden,
            ring: None,
            chosen,
            latest: chosen,
            has_fallen_back: false,
            begun: Instant::now(),
            spent: Duration::ZERO,
        }
    }

    pub fn new(
        buffer: Buffer,
        range: Range<u64>,
        is_ring: bool,
        paths: &mut GpuPaths,
    ) -> Result<Self> {
        let len = range::len(&range);
        let can_stage = paths.staging.serves(&buffer);
        let chosen = match paths.mode {
            Mode::Auto if can_stage && !is_ring => paths.costs.choose(len),
            Mode::Auto | Mode::Direct => PartMode::Direct,
            Mode::Staged | Mode::Host if can_stage => PartMode::Staged,
            Mode::Staged | Mode::Host => {
                return Err(Error::invalid(
                    "buffer",
                    "only a buffer of the connection's own GPU can be staged",
                ));
            }
        };
        Ok(Self {
            buffer: Some((buffer, range.start)),
            staging: if can_stage && paths.mode != Mode::Direct {
                Staging::Allowed
            } else {
                Staging::Forbidden
            },
            ring: is_ring.then(Retry::default),
            ..Self::of_len(len, chosen)
        })
    }

    pub fn registered(registered: NicRange) -> Self {
        let len = registered.len();
        Self {
            direct: Some(Direct::new(registered)),
            ..Self::of_len(len, PartMode::Direct)
        }
    }

    fn may_stage(&self) -> bool {
        matches!(self.staging, Staging::Allowed)
    }

    /// Runs a registration or a copy, and counts its time.
    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let started = Instant::now();
        let outcome = work(self);
        self.spent += started.elapsed();
        outcome
    }

    /// Checks that the first part can be had. Its slot then stays only in the window's cache.
    pub fn poll_ready(&mut self, paths: &mut GpuPaths, waker: &Waker) -> Poll<Result<()>> {
        if self.len > 0 {
            ready!(self.poll_mode(0, None, paths, waker))?;
            self.direct.as_mut().and_then(|direct| direct.take(0));
        }
        Poll::Ready(Ok(()))
    }

    /// Returns the part at `position`, which a sender's staging ring then holds. `held` is the
    /// length of the newest slot that the connection holds.
    pub fn take(
        &mut self,
        position: u64,
        held: Option<u64>,
        paths: &mut GpuPaths,
        waker: &Waker,
    ) -> Result<Option<(Part, GpuPart)>> {
        let offset = position % self.len;
        let Poll::Ready(mode) = self.poll_mode(offset, held, paths, waker)? else {
            return Ok(None);
        };
        if mode == PartMode::Direct {
            let taken = self.direct.as_mut().and_then(|direct| direct.take(offset));
            return Ok(taken.map(|(part, lease)| (part, GpuPart::Direct(lease))));
        }
        let Some((ring_offset, part)) = paths.staging.take(self.len - offset) else {
            return Ok(None);
        };
        self.timed(
            |this| match (paths.role, &this.buffer, paths.staging.ring()) {
                (Role::Send, Some((buffer, start)), Some(ring)) => ring.load(
                    ring_offset,
                    buffer,
                    start + offset..start + offset + part.len,
                ),
                _ => Ok(()),
            },
        )?;
        Ok(Some((part, GpuPart::Staged(ring_offset))))
    }

    /// Copies positions that have arrived at `ring_offset` of the staging ring into the buffer.
    pub fn unload(
        &mut self,
        ring_offset: u64,
        positions: &Range<u64>,
        paths: &mut GpuPaths,
    ) -> Result<()> {
        let from = ring_offset..ring_offset + range::len(positions);
        Ok(
            self.timed(|this| match (&this.buffer, paths.staging.ring()) {
                (Some((buffer, start)), Some(ring)) => {
                    ring.unload(from, buffer, start + positions.start % this.len)
                }
                _ => Ok(()),
            })?,
        )
    }

    /// Makes the NIC's writes to direct parts visible to kernels.
    pub fn flush(&self) -> Result<()> {
        Ok(self
            .direct
            .iter()
            .try_for_each(|direct| direct.registered.flush())?)
    }

    /// Returns how its latest part travelled.
    pub fn path(&self, paths: &GpuPaths) -> Path {
        let staged = paths
            .staging
            .path()
            .filter(|_| self.latest == PartMode::Staged);
        staged.or(paths.nic.latest_path()).unwrap_or(Path::Pointer)
    }

    /// Deregisters it, and learns what it has cost.
    pub fn finish(mut self, was_moved: bool, paths: &mut GpuPaths) {
        self.timed(|this| this.direct = None);
        if was_moved && self.may_stage() && !self.has_fallen_back {
            paths
                .costs
                .record(self.chosen, self.len, self.spent, self.begun.elapsed());
        }
    }

    /// Readies the part at `offset`, and returns its mode. Each mode that fails gives way to the
    /// other, if that is allowed and has not failed too.
    fn poll_mode(
        &mut self,
        offset: u64,
        held: Option<u64>,
        paths: &mut GpuPaths,
        waker: &Waker,
    ) -> Poll<Result<PartMode>> {
        let prefers_direct = self.chosen == PartMode::Direct && paths.direct_retry.is_due();
        if prefers_direct || !self.may_stage() {
            match ready!(self.timed(|this| this.poll_direct(offset, held, paths, waker))) {
                Ok(()) => return Poll::Ready(Ok(self.take_mode(PartMode::Direct, paths))),
                Err(error) if self.may_stage() && can_be_staged_after(&error) => {
                    paths.postpone_direct(error)
                }
                Err(error) => return Poll::Ready(Err(self.with_staging_failure(error).into())),
            }
        }
        // A stream always has grants open, so its ring moves only if they are left to run out.
        if self.ring.is_some() && paths.staging.waits_to_move() {
            return Poll::Pending;
        }
        match paths.staging.ready() {
            Ok(()) => Poll::Ready(Ok(self.take_mode(PartMode::Staged, paths))),
            Err(error) if paths.mode == Mode::Auto => {
                self.staging = Staging::Failed(error);
                self.poll_mode(offset, held, paths, waker)
            }
            Err(error) => Poll::Ready(Err(error.into())),
        }
    }

    fn take_mode(&mut self, mode: PartMode, paths: &mut GpuPaths) -> PartMode {
        if mode == PartMode::Direct {
            paths.direct_retry = Retry::default();
            if self.chosen == mode && matches!(self.staging, Staging::Failed(_)) {
                self.staging = Staging::Allowed;
            }
        }
        self.latest = mode;
        self.has_fallen_back |= mode != self.chosen;
        mode
    }

    fn with_staging_failure(&mut self, direct: crate::Error) -> crate::Error {
        match std::mem::replace(&mut self.staging, Staging::Forbidden) {
            Staging::Failed(staged) => all_failed([("direct", direct), ("staged", staged)]),
            _ => direct,
        }
    }

    /// It waits for room only while the connection holds no slot. So it never waits for itself,
    /// however far the window has shrunk.
    fn poll_direct(
        &mut self,
        offset: u64,
        held: Option<u64>,
        paths: &GpuPaths,
        waker: &Waker,
    ) -> Poll<crate::Result<()>> {
        let may_stage = self.may_stage();
        let is_resuming = self.direct.is_none() || self.latest == PartMode::Staged;
        if let (None, Some((buffer, start))) = (&self.direct, &self.buffer) {
            self.direct = Some(Direct::new(
                buffer.register(*start..start + self.len, paths.nic.clone())?,
            ));
        }
        let Some(direct) = &mut self.direct else {
            return Poll::Pending;
        };
        if let Some(whole_retry) = &mut self.ring
            && !direct.is_whole()
            && (is_resuming || offset == 0 && whole_retry.is_due())
        {
            whole_retry.postpone();
            direct.try_whole()?;
        }
        let when_full = match (held, &self.buffer) {
            (Some(len), Some((buffer, _)))
                if !direct.is_whole() && spare_room(&Gpu::of(buffer)) < len =>
            {
                return Poll::Pending;
            }
            (Some(_), _) => WhenFull::Defer,
            (None, _) if may_stage => WhenFull::Fail,
            (None, _) => WhenFull::Wait,
        };
        direct.poll_ready(offset, when_full, waker)
    }
}

/// Whether this failure to register a slot leaves the copy engine able to reach the buffer.
pub(super) fn can_be_staged_after(error: &crate::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NoRoom | ErrorKind::NoWindow | ErrorKind::Call
    )
}
