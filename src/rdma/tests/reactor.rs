//! The reactor's descriptor, as a caller that polls for edges sees it.

use std::{
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::event::epoll;

use crate::rdma::{reactor::Reactor, wait::Notifier};

/// Watches a descriptor as tokio does, so it hears of each change only once.
pub(super) struct Edges(OwnedFd);

impl Edges {
    pub(super) fn of(descriptor: BorrowedFd) -> Self {
        let outer = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&outer, descriptor, epoll::EventData::new_u64(0), flags).unwrap();
        Self(outer)
    }

    /// Returns whether an edge has come within `timeout`.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        let mut room = [MaybeUninit::uninit()];
        let timeout = timeout.try_into().unwrap();
        let has_edge = || Ok(epoll::wait(&self.0, &mut room, Some(&timeout))?.0.len() == 1);
        rustix::io::retry_on_intr(has_edge).unwrap()
    }
}

#[test]
fn each_round_that_leaves_ready_descriptors_gives_a_new_edge() {
    let mut reactor = Reactor::new().unwrap();
    let edges = Edges::of(reactor.descriptor());
    let notifiers: Vec<_> = (0..300).map(|_| Notifier::new().unwrap()).collect();
    for (token, notifier) in (0..).zip(&notifiers) {
        reactor.watch(token, [notifier.descriptor()]).unwrap();
        notifier.wake(0);
    }
    let mut served = 0;
    while edges.wait(Duration::ZERO) {
        served += reactor
            .take_due()
            .iter()
            .map(|&token| notifiers[token as usize].take().len())
            .sum::<usize>();
    }
    assert_eq!(served, notifiers.len());
}
