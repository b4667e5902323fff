//! What a sender and a receiver share: the choice of path, and the order of teardown.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    time::Duration,
};

use super::{
    error::{Error, Result},
    link::Link,
    nic::{Nic, Path},
    parts::{Parts, Role},
    protocol::{Peer, Progress},
    ring::Ring,
    wire::ByeReason,
};
use crate::{Buffer, Gpu, nic::NicRange, process::report};

/// How one side lets its NIC reach its buffers. The two sides of a connection need not agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// `Direct` for each buffer whose first slot can be registered, and `Staged` for the others.
    /// A connection whose ring had to be in host memory stays staged.
    #[default]
    Auto,
    /// Slide a window of registrations over the buffer, or fail.
    Direct,
    /// Go through a [`Ring`] that is registered once. It suits many small transfers, since a
    /// direct transfer registers its range anew.
    Staged,
}

/// A finished transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Its length in bytes.
    pub len: u64,
    /// The sender's [tag](super::Outgoing::tag).
    pub tag: u64,
    /// How the bytes travelled on this side. It means nothing for an empty transfer.
    pub path: Path,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) mode: Mode,
    pub(super) ring_len: u64,
    pub(super) timeout: Duration,
}

/// A transfer's range, ready for the NIC.
pub(super) enum Prepared<'a> {
    /// The NIC reaches the buffer itself.
    Direct(NicRange),
    /// The bytes pass through the ring.
    Staged(&'a Buffer, Range<u64>),
}

/// Fields drop in order, so the link stops before the ring is deregistered.
pub(super) struct Endpoint {
    pub(super) peer: Peer,
    ring: Option<Ring>,
    pub(super) nic: Arc<dyn Nic>,
    gpu: Gpu,
    settings: Settings,
    /// Whether it was the peer that ended the connection, and in good order.
    closed: bool,
}

impl Endpoint {
    pub(super) fn new(link: Box<dyn Link>, nic: Arc<dyn Nic>, gpu: &Gpu, settings: Settings) -> Result<Self> {
        let peer = Peer::handshake(link, settings.timeout)?;
        Ok(Self { peer, ring: None, nic, gpu: gpu.clone(), settings, closed: false })
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.peer.is_open() { Ok(()) } else { Err(if self.closed { Error::Closed } else { Error::Ended }) }
    }

    /// Ends the connection because of `error`.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        self.peer.end(ByeReason::after(&error));
        self.ring = None;
        self.closed = matches!(error, Error::Closed);
        error
    }

    /// Chooses the path for a checked range. The peer is not involved, so a failure leaves
    /// the connection open.
    pub(super) fn prepare<'a>(&mut self, buffer: &'a Buffer, range: Range<u64>) -> Result<Prepared<'a>> {
        let nic_cannot_reach_gpu = self.ring.as_ref().is_some_and(|ring| ring.path() == Path::HostRing);
        if self.settings.mode != Mode::Staged && !nic_cannot_reach_gpu {
            // The first slot stays cached, and the next ones are registered meanwhile.
            let registered = buffer.register(range.clone(), self.nic.clone());
            match registered.and_then(|registered| {
                registered.leases(..).next().transpose().map(drop).map(|()| registered)
            }) {
                Ok(registered) => return Ok(Prepared::Direct(registered)),
                Err(
                    error @ (crate::Error::Call { .. }
                    | crate::Error::NoWindow { .. }
                    | crate::Error::BarFull { .. }),
                ) if self.settings.mode == Mode::Auto => {
                    report(move || tracing::info!(%error, "fallback: the transfer is staged"))
                }
                Err(error) => return Err(error.into()),
            }
        }
        if self.ring.is_none() {
            self.ring = Some(Ring::best_available(&self.gpu, self.settings.ring_len, self.nic.clone())?);
        }
        Ok(Prepared::Staged(buffer, range))
    }

    /// Takes a range that the caller has registered. Another protection domain's keys could name
    /// other memory in this one, so such a range is refused.
    pub(super) fn prepare_registered(&self, registered: &NicRange) -> Result<Prepared<'static>> {
        if !registered.is_open_to(&*self.nic) {
            let reason = "it was not registered with this connection's `registrar()`";
            return Err(crate::Error::invalid("NIC range", reason).into());
        }
        Ok(Prepared::Direct(registered.clone()))
    }

    /// Runs one side of a transfer. When it returns, what `prepare` registered is deregistered. If
    /// the transfer failed, the link was stopped first.
    pub(super) fn run(
        &mut self,
        role: Role,
        prepared: Prepared,
        progress: &mut Progress,
        side: impl FnOnce(&mut Peer, &mut Parts, &mut Progress) -> Result<()>,
    ) -> Result<Path> {
        let (ring_path, mut parts) = match (&prepared, &mut self.ring) {
            (Prepared::Direct(registered), _) => (None, Parts::direct(role, registered)),
            (Prepared::Staged(buffer, range), Some(ring)) => {
                (Some(ring.path()), Parts::staged(role, ring, buffer, range.clone()))
            }
            (Prepared::Staged(..), None) => return Err(Error::Ended),
        };
        // A callback's panic, too, must stop the link before the leases are dropped.
        let outcome = catch_unwind(AssertUnwindSafe(|| side(&mut self.peer, &mut parts, progress)));
        match &outcome {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.peer.end(ByeReason::after(error)),
            Err(_) => self.peer.end(Some(ByeReason::Cancelled)),
        }
        drop(parts);
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        outcome.map_err(|cause| self.fail(progress.failure(cause)))?;
        Ok(ring_path.or(self.nic.latest_path()).unwrap_or(Path::Pointer))
    }
}
