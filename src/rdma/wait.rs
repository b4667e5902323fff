//! Sleeping on descriptors, and waking or cancelling a sleeper from another thread.

use std::{
    collections::BTreeSet,
    io, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Wake, Waker},
    time::Instant,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::error::{Error, Result};
use crate::process::{ProcessLocal, lock};

/// Describes a failed system call that needs a descriptor or kernel memory.
pub(super) fn system<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| {
        crate::Error::Call {
            call,
            cause: cause.into(),
            remedy: "check `ulimit -n`",
        }
        .into()
    }
}

fn new_eventfd() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(system("eventfd"))
}

/// Makes an eventfd readable. That can fail only if it is readable already.
fn signal(eventfd: &OwnedFd) {
    _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

/// Ends waits from another thread, or from a signal handler. Give it to
/// [`Options::canceller`](super::Options::canceller). Clones are handles to the same one.
///
/// Once it is cancelled it stays so: each call that would wait, now or later, gives
/// [`Error::Cancelled`]. A transfer or a frame that is under way fails, which ends its connection.
#[derive(Clone, derive_more::Debug)]
#[debug("Canceller(cancelled: {})", self.is_cancelled())]
pub struct Canceller(ProcessLocal<Arc<(AtomicBool, OwnedFd)>>);

impl Canceller {
    /// One that has not been cancelled.
    ///
    /// # Errors
    ///
    /// The process has no descriptor left.
    pub fn new() -> Result<Self> {
        Ok(Self(ProcessLocal::new(Arc::new((
            false.into(),
            new_eventfd()?,
        )))))
    }

    /// Cancels. It takes no lock and allocates nothing, so a signal handler may call it.
    pub fn cancel(&self) {
        if let Ok((is_cancelled, eventfd)) = self.0.get().map(Arc::as_ref) {
            is_cancelled.store(true, SeqCst);
            signal(eventfd);
        }
    }

    fn is_cancelled(&self) -> bool {
        self.0.0.load(SeqCst)
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }

    pub(super) fn check(canceller: Option<&Self>) -> Result<()> {
        if canceller.is_some_and(Self::is_cancelled) {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }
}

/// A set of tokens that have been woken, with a descriptor that can be read while it has any.
pub(super) struct Notifier {
    eventfd: OwnedFd,
    woken: Mutex<BTreeSet<u64>>,
}

struct TokenWaker(Arc<Notifier>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake(self.1);
    }
}

impl Notifier {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            eventfd: new_eventfd()?,
            woken: Mutex::default(),
        }))
    }

    pub fn waker(self: &Arc<Self>, token: u64) -> Waker {
        Arc::new(TokenWaker(self.clone(), token)).into()
    }

    pub fn wake(&self, token: u64) {
        let mut woken = lock(&self.woken);
        if woken.is_empty() {
            signal(&self.eventfd);
        }
        woken.insert(token);
    }

    pub fn take(&self) -> BTreeSet<u64> {
        let mut woken = lock(&self.woken);
        if !woken.is_empty() {
            _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
        mem::take(&mut *woken)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

/// Returns the earlier of two deadlines, where `None` is never.
pub(super) fn earlier(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    first.into_iter().chain(second).min()
}

pub(super) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Sleeps until a descriptor can be read or `deadline` has passed. A signal only makes the sleep
/// short.
pub(super) fn sleep<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) {
    let mut watched: Vec<_> = descriptors
        .into_iter()
        .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
        .collect();
    let left = deadline
        .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    _ = poll(&mut watched, left.as_ref());
}

/// What a thread needs to block on one connection.
pub(super) struct Sleeper {
    notifier: Arc<Notifier>,
    pub waker: Waker,
    canceller: Option<Canceller>,
}

impl Sleeper {
    pub fn new(canceller: Option<Canceller>) -> Result<Self> {
        let notifier = Notifier::new()?;
        Ok(Self {
            waker: notifier.waker(0),
            notifier,
            canceller,
        })
    }

    pub fn check_cancelled(&self) -> Result<()> {
        Canceller::check(self.canceller.as_ref())
    }

    /// [`sleep`] that its waker or its canceller ends too.
    pub fn sleep(&self, descriptors: &[BorrowedFd<'_>], deadline: Option<Instant>) {
        let own = self
            .canceller
            .iter()
            .map(Canceller::descriptor)
            .chain([self.notifier.descriptor()]);
        sleep(descriptors.iter().copied().chain(own), deadline);
        self.notifier.take();
    }
}
