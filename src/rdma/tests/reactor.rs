//! The reactor's descriptor, as a caller that polls for edges sees it.

use std::mem::MaybeUninit;

use rustix::event::{Timespec, epoll};

use crate::rdma::{reactor::Reactor, wait::Notifier};

#[test]
fn each_round_that_leaves_ready_descriptors_gives_a_new_edge() {
    let (mut reactor, outer) = (
        Reactor::new().unwrap(),
        epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(),
    );
    let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(
        &outer,
        reactor.descriptor(),
        epoll::EventData::new_u64(0),
        edges,
    )
    .unwrap();
    let notifiers: Vec<_> = (0..300).map(|_| Notifier::new().unwrap()).collect();
    for (token, notifier) in (0..).zip(&notifiers) {
        reactor.watch(token, [notifier.descriptor()]).unwrap();
        notifier.wake(0);
    }
    let (mut room, mut served) = ([MaybeUninit::uninit()], 0);
    while !epoll::wait(&outer, &mut room, Some(&Timespec::default()))
        .unwrap()
        .0
        .is_empty()
    {
        served += reactor
            .take_due()
            .iter()
            .map(|&token| notifiers[token as usize].take().len())
            .sum::<usize>();
    }
    assert_eq!(served, notifiers.len());
}
