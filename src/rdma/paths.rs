//! Chooses the path of each part: by the mode, by cost, and by what can be had at the moment.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    costs::{Costs, PartMode},
    direct::{Direct, WhenFull},
    error::{Error, Result},
    link::{Nic, Path},
    ring::all_failed,
    settings::{Mode, Settings},
    staging::{HostStaging, Staging, spare_room},
};
use crate::{Buffer, ErrorKind, Gpu, nic::NicRange, process::report, range};

/// A path that has failed is tried again after a pause, which doubles from the first of these to
/// the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];

/// When a path that has failed is next tried.
#[derive(Default)]
struct Retry(Option<(Instant, Duration)>);

impl Retry {
    fn is_due(&self) -> bool {
        self.0
            .is_none_or(|(failed_at, pause)| failed_at.elapsed() >= pause)
    }

    fn postpone(&mut self) {
        let pause = self.0.map_or(PAUSES[0], |(_, pause)| 2 * pause);
        self.0 = Some((Instant::now(), pause.min(PAUSES[1])));
    }
}

/// A range that is being sent or received: a transfer, a frame that is sent, or a ring of frames.
pub(super) struct Payload {
    pub len: u64,
    /// The buffer and where the range starts in it, unless the caller has registered the range.
    pub buffer: Option<(Buffer, u64)>,
    pub direct: Option<Direct>,
    /// The time that its registrations and copies have taken.
    pub spent: Duration,
    begun: Instant,
    is_ring: bool,
    /// When a ring that slides next tries to be registered whole.
    whole_retry: Retry,
    chosen: PartMode,
    /// The mode of its latest part, and whether any part has had the mode that was not chosen.
    latest: PartMode,
    has_fallen_back: bool,
    may_stage: bool,
    /// Why it may not be staged, if staging has failed.
    staging_error: Option<crate::Error>,
}

impl Payload {
    fn new(len: u64, chosen: PartMode) -> Self {
        Self {
            len,
            buffer: None,
            direct: None,
            spent: Duration::ZERO,
            begun: Instant::now(),
            is_ring: false,
            whole_retry: Retry::default(),
            chosen,
            latest: chosen,
            has_fallen_back: false,
            may_stage: false,
            staging_error: None,
        }
    }
}

pub(super) struct Paths {
    pub staging: Option<Staging>,
    pub host: Option<HostStaging>,
    pub nic: Arc<dyn Nic>,
    /// The GPU on which the staging ring is made.
    gpu: Option<Gpu>,
    mode: Mode,
    ring_len: u64,
    costs: Costs,
    direct_retry: Retry,
    gpu_ring_retry: Retry,
}

impl Paths {
    pub fn new(nic: Arc<dyn Nic>, gpu: Option<Gpu>, settings: &Settings, costs: Costs) -> Self {
        Self {
            staging: None,
            host: None,
            nic,
            gpu,
            mode: settings.mode,
            ring_len: settings.ring_len,
            costs,
            direct_retry: Retry::default(),
            gpu_ring_retry: Retry::default(),
        }
    }

    fn describe(&self, buffer: &Buffer, range: Range<u64>, in_auto: PartMode) -> Result<Payload> {
        buffer.state.get()?;
        let can_stage = self.gpu.as_ref().is_some_and(|gpu| gpu.owns(buffer));
        let chosen = match self.mode {
            Mode::Auto if can_stage => in_auto,
            Mode::Auto | Mode::Direct => PartMode::Direct,
            Mode::Staged | Mode::Host if can_stage => PartMode::Staged,
            Mode::Staged | Mode::Host => {
                return Err(Error::invalid(
                    "buffer",
                    "only a buffer of the connection's own GPU can be staged",
                ));
            }
        };
        Ok(Payload {
            buffer: Some((buffer.clone(), range.start)),
            may_stage: can_stage && self.mode != Mode::Direct,
            ..Payload::new(range::len(&range), chosen)
        })
    }

    /// Describes a checked range that is moved once.
    pub fn transfer(&mut self, buffer: &Buffer, range: Range<u64>) -> Result<Payload> {
        let cheaper = self.costs.choose(range::len(&range));
        self.describe(buffer, range, cheaper)
    }

    /// Describes a checked range that is filled lap after lap.
    pub fn ring(&self, buffer: &Buffer, range: Range<u64>) -> Result<Payload> {
        Ok(Payload {
            is_ring: true,
            ..self.describe(buffer, range, PartMode::Direct)?
        })
    }

    /// Describes a range that the caller has registered. Another protection domain's keys could
    /// name other memory in this one, so such a range is refused.
    pub fn registered(&self, registered: &NicRange) -> Result<Payload> {
        if !registered.is_open_to(&*self.nic) {
            return Err(Error::invalid(
                "NIC range",
                "it was not registered with this connection's `registrar()`",
            ));
        }
        Ok(Payload {
            direct: Some(Direct::new(registered.clone())),
            ..Payload::new(registered.len(), PartMode::Direct)
        })
    }

    /// Returns how a payload's latest part travelled. Host bytes have no payload.
    pub fn path_of(&self, payload: Option<&Payload>) -> Path {
        match (payload.map(|payload| payload.latest), &self.staging) {
            (None, _) => Path::HostRing,
            (Some(PartMode::Staged), Some(staging)) => staging.ring.path(),
            _ => self.nic.latest_path().unwrap_or(Path::Pointer),
        }
    }

    /// Deregisters a payload, and learns what it has cost.
    pub fn finish(&mut self, mut payload: Payload, was_moved: bool) {
        let started = Instant::now();
        payload.direct = None;
        if was_moved && payload.may_stage && !payload.has_fallen_back {
            let own = payload.spent + started.elapsed();
            self.costs
                .record(payload.chosen, payload.len, own, payload.begun.elapsed());
        }
    }

    pub fn drop_rings(&mut self) {
        self.staging = None;
        self.host = None;
    }

    pub fn host_staging(&mut self) -> Result<&mut HostStaging> {
        let made = self
            .host
            .take()
            .map_or_else(|| HostStaging::new(self.ring_len, &*self.nic), Ok)?;
        Ok(self.host.insert(made))
    }

    /// Readies the part at `offset`, and returns its mode. `held` is the length of the newest slot
    /// that the connection holds.
    pub fn poll_mode(
        &mut self,
        payload: &mut Payload,
        offset: u64,
        held: Option<u64>,
        waker: &Waker,
    ) -> Poll<Result<PartMode>> {
        let mode = loop {
            if !payload.may_stage
                || payload.chosen == PartMode::Direct && self.direct_retry.is_due()
            {
                let started = Instant::now();
                let outcome = self.poll_direct(payload, offset, held, waker);
                payload.spent += started.elapsed();
                match outcome {
                    Poll::Pending => return Poll::Pending,
                    Poll::Ready(Ok(())) => break PartMode::Direct,
                    Poll::Ready(Err(error)) if payload.may_stage && can_be_staged_after(&error) => {
                        // Room comes and goes with other peers, so its lack never lengthens the
                        // pause.
                        self.direct_retry
                            .0
                            .take_if(|_| error.kind() == ErrorKind::NoRoom);
                        self.direct_retry.postpone();
                        report(move || tracing::info!(%error, "fallback: the bytes are staged"));
                    }
                    Poll::Ready(Err(error)) => {
                        let error = match payload.staging_error.take() {
                            Some(staging) => all_failed([("direct", error), ("staged", staging)]),
                            None => error,
                        };
                        return Poll::Ready(Err(error.into()));
                    }
                }
            }
            // A stream always has grants open, so its ring moves only if they are left to run out.
            if payload.is_ring
                && self
                    .staging_to_move()
                    .is_some_and(|staging| !staging.space.is_unused())
            {
                return Poll::Pending;
            }
            match self.ready_staging() {
                Ok(()) => break PartMode::Staged,
                Err(error) if self.mode == Mode::Auto => {
                    payload.may_stage = false;
                    payload.staging_error = Some(error);
                }
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        };
        if mode == PartMode::Direct {
            self.direct_retry = Retry::default();
            payload.may_stage |=
                payload.chosen == PartMode::Direct && payload.staging_error.take().is_some();
        }
        payload.latest = mode;
        payload.has_fallen_back |= mode != payload.chosen;
        Poll::Ready(Ok(mode))
    }

    fn poll_direct(
        &self,
        payload: &mut Payload,
        offset: u64,
        held: Option<u64>,
        waker: &Waker,
    ) -> Poll<crate::Result<()>> {
        let is_resuming = payload.direct.is_none() || payload.latest == PartMode::Staged;
        if let (None, Some((buffer, start))) = (&payload.direct, &payload.buffer) {
            payload.direct = Some(Direct::new(
                buffer.register(*start..start + payload.len, self.nic.clone())?,
            ));
        }
        let Some(direct) = &mut payload.direct else {
            return Poll::Pending;
        };
        if payload.is_ring
            && !direct.is_whole()
            && (is_resuming || offset == 0 && payload.whole_retry.is_due())
        {
            payload.whole_retry.postpone();
            direct.try_whole()?;
        }
        let when_full = match (held, &payload.buffer) {
            (Some(len), Some((buffer, _)))
                if !direct.is_whole() && spare_room(&Gpu::of(buffer)) < len =>
            {
                return Poll::Pending;
            }
            (Some(_), _) => WhenFull::Defer,
            (None, _) if payload.may_stage => WhenFull::Fail,
            (None, _) => WhenFull::Wait,
        };
        direct.poll_ready(offset, when_full, waker)
    }

    /// Returns the staging ring, if it is in host memory and it is time to try GPU memory again.
    fn staging_to_move(&self) -> Option<&Staging> {
        let is_due = self.mode != Mode::Host && self.gpu_ring_retry.is_due();
        self.staging
            .as_ref()
            .filter(|staging| is_due && staging.ring.path() == Path::HostRing)
    }

    /// Makes the staging ring, or moves it back to GPU memory after a passing failure.
    fn ready_staging(&mut self) -> crate::Result<()> {
        let Some(gpu) = &self.gpu else {
            return Err(crate::Error::invalid("buffer", "the connection has no GPU"));
        };
        let can_move = self
            .staging_to_move()
            .is_some_and(|staging| staging.space.is_unused());
        match &mut self.staging {
            None if self.mode == Mode::Host => {
                self.staging = Some(Staging::in_host(gpu, self.ring_len, &self.nic)?)
            }
            None => self.staging = Some(Staging::best_available(gpu, self.ring_len, &self.nic)?),
            Some(staging) if can_move => {
                if let Ok(better) = Staging::in_gpu(gpu, self.ring_len, &self.nic) {
                    report(|| tracing::info!("the ring has moved to GPU memory"));
                    *staging = better;
                }
            }
            Some(_) => return Ok(()),
        }
        self.gpu_ring_retry.postpone();
        Ok(())
    }
}

/// Whether this failure to register a slot leaves the copy engine able to reach the buffer.
fn can_be_staged_after(error: &crate::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NoRoom | ErrorKind::NoWindow | ErrorKind::Call
    )
}
