//! A descriptor that a waker makes readable, for C's event loops.

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    task::{Wake, Waker},
};

use rustix::event::{EventfdFlags, eventfd};

use super::status::Result;
use crate::{Error, process::ProcessLocal};

struct Counter(OwnedFd);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        // The write fails only if the counter is full, and then the descriptor is readable already.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// A forked child shares the descriptor's counter, and must leave it alone. Clones are handles to
/// the same descriptor.
#[derive(Clone)]
pub(super) struct EventFd(ProcessLocal<Arc<Counter>>);

impl EventFd {
    /// One that is readable at first.
    pub fn new() -> Result<Self> {
        let fd = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|cause| {
            Error::Call {
                call: "eventfd",
                cause: cause.into(),
                remedy: "close some files, or raise `ulimit -n`",
            }
        })?;
        Ok(Self(ProcessLocal::new(Arc::new(Counter(fd)))))
    }

    pub fn raw(&self) -> c_int {
        self.0.0.as_raw_fd()
    }

    pub fn waker(&self) -> Result<Waker> {
        Ok(self.0.get()?.clone().into())
    }

    /// Makes it unreadable until it is next woken.
    pub fn reset(&self) -> Result<()> {
        // The read fails only if the counter is zero already.
        _ = rustix::io::read(&self.0.get()?.0, &mut [0; 8]);
        Ok(())
    }
}
