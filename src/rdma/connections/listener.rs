//! Takes senders one at a time, and gives each a blocking receiver.

use std::{
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{event::Event, event_loop::EventLoop, receiver::Receiver};
use crate::{
    process::{ProcessLocal, lock, report},
    rdma::{
        counters::{Counters, Meter},
        error::{Error, Result, system},
        poll::{self, Interest, Sleeper, has_passed},
    },
};

/// Waits for senders. From [`Options::listen`](super::Options::listen). Its receivers may outlive
/// it.
///
/// Each receiver has memory keys of its own, so one sender's are no use to another.
#[derive(derive_more::Debug)]
#[debug("Listener({address})")]
pub struct Listener {
    event_loop: ProcessLocal<Mutex<EventLoop>>,
    /// A copy of the loop's descriptor, on which threads sleep without the lock.
    descriptor: OwnedFd,
    address: SocketAddr,
    meter: Meter,
}

impl Listener {
    pub(in crate::rdma) fn new(event_loop: EventLoop) -> Result<Self> {
        Ok(Self {
            descriptor: event_loop
                .descriptor()
                .try_clone_to_owned()
                .map_err(system("dup"))?,
            address: event_loop.address,
            meter: event_loop.meter.clone(),
            event_loop: ProcessLocal::new(Mutex::new(event_loop)),
        })
    }

    /// Returns the address that it listens on, with the port that it got if it asked for 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns what its handshakes and all of its receivers have done so far.
    pub fn counters(&self) -> Counters {
        self.meter.read()
    }

    /// Waits up to `max_wait` for a sender that proves the key. A handshake that takes longer goes
    /// on in the next call. One that fails is only counted and logged through `tracing`.
    ///
    /// # Errors
    ///
    /// None came, and then the listener can be used again; or the wait was cancelled.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, max_wait: Duration) -> Result<Receiver> {
        self.accept_with(max_wait, |peer, error| {
            report(move || tracing::warn!(%peer, %error, "a handshake has failed"));
        })
    }

    /// [`accept`](Self::accept) that tells `on_failure` of the handshakes that fail, as often as a
    /// server gives [`Event::HandshakeFailed`].
    ///
    /// # Errors
    ///
    /// As for `accept`.
    pub fn accept_with(
        &self,
        max_wait: Duration,
        mut on_failure: impl FnMut(SocketAddr, Error),
    ) -> Result<Receiver> {
        let event_loop = self.event_loop.get()?;
        let deadline = Instant::now().checked_add(max_wait);
        loop {
            let mut event_loop = lock(event_loop);
            let event = event_loop.poll()?;
            if let Some(Event::Connected { connection, .. }) = event
                && let Some(accepted) = event_loop.detach(connection)
            {
                let canceller = event_loop.settings.canceller.clone();
                drop(event_loop);
                match Sleeper::new(canceller) {
                    Ok(sleeper) => return Ok(Receiver::new(accepted, sleeper)),
                    Err(error) => on_failure(accepted.channel.info.peer, error),
                }
                continue;
            }
            drop(event_loop);
            if let Some(Event::HandshakeFailed { peer, error }) = event {
                on_failure(peer, error);
            }
            if has_passed(deadline) {
                return Err(Error::TimedOut {
                    awaited: "a sender to connect",
                    waited: max_wait,
                });
            }
            poll::sleep([Interest::readable(self.descriptor.as_fd())], deadline);
        }
    }
}
