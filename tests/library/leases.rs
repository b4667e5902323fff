//! What leases promise, on the simulator: one pointer, fair waiting, small holdings and ownership.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::Duration,
};

use gdr_window::{Buffer, Error, GIB, Gpu, KIB, LeaseRequest, Limit, MIB, Result, Route, sim::Sim};

use crate::support::kit::{
    PAGE, eventually, pattern, read, refused, round_trip, sound_nic, windowed,
};

const LONG: Duration = Duration::from_secs(60);

/// Opens a GPU on which CPU leases may hold 12 of 16 pages.
fn sixteen_pages(timeout: Duration) -> (Sim, Gpu, Buffer) {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim)
        .budget(16 * PAGE)
        .timeout(timeout)
        .open()
        .unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    (sim, gpu, buffer)
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

/// A request that has been polled once, and had to wait.
struct Waiting<L> {
    request: LeaseRequest<L>,
    waker: Waker,
    woken: mpsc::Receiver<()>,
}

impl<L> Waiting<L> {
    #[track_caller]
    fn new(request: LeaseRequest<L>) -> Self {
        let (signal, woken) = mpsc::channel();
        let mut waiting = Self {
            request,
            waker: Arc::new(Signal(signal)).into(),
            woken,
        };
        assert!(waiting.poll().is_pending(), "the request did not wait");
        waiting
    }

    fn poll(&mut self) -> Poll<Result<L>> {
        Pin::new(&mut self.request).poll(&mut Context::from_waker(&self.waker))
    }

    /// Polls as an event loop does: only after a wake-up.
    fn finish(&mut self) -> Result<L> {
        loop {
            self.woken.recv_timeout(LONG).expect("the request is woken");
            if let Poll::Ready(lease) = self.poll() {
                return lease;
            }
        }
    }
}

#[test]
fn a_contiguous_lease_is_one_pointer_whatever_was_mapped_or_leased_before() {
    let (sim, gpu, buffer) = sixteen_pages(Duration::ZERO);
    for (history, seed) in [&[][..], &[1], &[2], &[2, 1], &[0, 3]].into_iter().zip(1..) {
        for keep_leases in [false, true] {
            gpu.trim();
            let earlier = history
                .iter()
                .map(|page| buffer.lease(page * PAGE..=page * PAGE).unwrap());
            let _earlier: Vec<_> = earlier.filter(|_| keep_leases).collect();
            let lease = buffer.lease_contiguous(PAGE + 1..PAGE + 128 * KIB).unwrap();
            let bytes = pattern(2 * seed + u8::from(keep_leases), lease.len());
            // SAFETY: the lease is this long, and nothing else writes there.
            unsafe { lease.as_mut_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
            lease.flush().unwrap();
            assert!(
                lease.views().count() == 1
                    && read(&buffer, Route::Engine, PAGE + 1, lease.len()) == bytes
            );
        }
    }
    assert!(sim.counts().peak_pinned <= 16 * PAGE);
    assert!(
        buffer
            .lease_contiguous(5..5)
            .unwrap()
            .as_mut_ptr()
            .is_null()
    );
}

#[test]
fn overlapping_contiguous_leases_each_count_against_the_budget() {
    let (sim, gpu, buffer) = sixteen_pages(Duration::ZERO);
    let first = buffer.lease_contiguous(..6 * PAGE).unwrap();
    let second = buffer.lease_contiguous(3 * PAGE..9 * PAGE).unwrap();
    assert_eq!(
        (gpu.stats().leased, sim.counts().pinned),
        (12 * PAGE, 12 * PAGE)
    );
    first.store_u32(4 * PAGE, 7).unwrap();
    assert_eq!(second.load_u32(PAGE).unwrap(), 7);
    // One that lies within another costs nothing, and one that does not is refused.
    buffer.try_lease_contiguous(PAGE..5 * PAGE).unwrap();
    let error = buffer.try_lease_contiguous(2 * PAGE..7 * PAGE).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Leased {
                limit: Limit::Budget,
                ..
            }
        ),
        "{error}"
    );
    drop(first);
    round_trip(&buffer, Route::Window, 0, 2 * MIB);
}

#[test]
fn small_leases_that_keep_coming_do_not_starve_the_longest_one() {
    let gpu = windowed(&Sim::new().unwrap()).timeout(LONG).open().unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    let stop = AtomicBool::new(false);
    let taken = AtomicU64::new(0);
    let keep_leasing = |offset: u64| {
        while !stop.load(Relaxed) {
            let _lease = buffer.lease(offset..offset + 64).unwrap();
            taken.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(1));
        }
    };
    thread::scope(|scope| {
        (0..8).for_each(|index| _ = scope.spawn(move || keep_leasing(512 * MIB + index * MIB)));
        let longest = (1..=5).try_for_each(|_| {
            let before = taken.load(Relaxed);
            eventually("the small leases had their turn", || {
                taken.load(Relaxed) > before + 16
            });
            buffer.lease(1..1 + gpu.max_lease_len()).map(drop)
        });
        stop.store(true, Relaxed);
        longest.unwrap();
    });
}

#[test]
fn later_waiters_do_not_starve_the_longest_lease_when_leases_outlast_the_grace_period() {
    let (_, gpu, buffer) = sixteen_pages(LONG);
    let stop = AtomicBool::new(false);
    let taken = AtomicU64::new(0);
    let keep_leasing = |index: u64| {
        while !stop.load(Relaxed) {
            let _lease = buffer
                .lease((8 + index) * MIB..(8 + index) * MIB + 2 * PAGE)
                .unwrap();
            // The times differ, so that the leases do not end together.
            let turn = taken.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(250 + turn * 97 % 250));
        }
    };
    thread::scope(|scope| {
        (0..16).for_each(|index| _ = scope.spawn(move || keep_leasing(index)));
        eventually("the small leases take turns", || taken.load(Relaxed) > 12);
        let longest = buffer.lease(1..1 + gpu.max_lease_len()).map(drop);
        stop.store(true, Relaxed);
        longest.unwrap();
    });
}

#[test]
fn a_request_that_cannot_be_served_does_not_hold_others_back_for_ever() {
    let (_, gpu, buffer) = sixteen_pages(LONG);
    let held = buffer.lease(MIB..MIB + 1).unwrap();
    let mut large = Waiting::new(buffer.request_lease(1..1 + gpu.max_lease_len()));
    // The holder needs a second lease before it lets go of the first.
    drop((buffer.lease(2 * MIB..2 * MIB + 1).unwrap(), held));
    assert_eq!(large.finish().unwrap().len(), gpu.max_lease_len());
}

#[test]
fn small_leases_in_a_filled_buffer_hold_only_their_pages() {
    let gpu = windowed(&Sim::new().unwrap()).open().unwrap();
    let buffer = gpu.alloc(180 * MIB).unwrap();
    buffer.fill(.., 1).unwrap();
    let leases: Vec<_> = (0..45)
        .map(|index| buffer.lease(index * 4 * MIB..index * 4 * MIB + 8).unwrap())
        .collect();
    assert_eq!(gpu.stats().leased, 45 * PAGE);
    let unrelated = gpu.alloc(128 * MIB).unwrap().lease(..).unwrap();
    assert!(
        leases
            .iter()
            .all(|lease| lease.load_u32(4).unwrap() == 0x0101_0101)
    );
    assert_eq!(gpu.stats().leased, 45 * PAGE + unrelated.len());
}

#[test]
fn a_small_lease_does_not_keep_the_slot_of_a_large_one() {
    let sim = Sim::new().unwrap();
    let gpu = windowed(&sim).open().unwrap();
    let buffer = gpu.alloc(GIB).unwrap();
    for (small, pages) in [
        (PAGE..PAGE + 8, 1),
        (PAGE - 4..2 * PAGE + 4, 3),
        (MIB..2 * MIB, 16),
    ] {
        gpu.trim();
        let large = buffer.lease(..128 * MIB).unwrap();
        let lease = buffer.lease(small.clone()).unwrap();
        assert_eq!(gpu.stats().leased, 128 * MIB + pages * PAGE);
        large.store_u32(small.start, 7).unwrap();
        drop(large);
        gpu.trim();
        assert_eq!([sim.counts().pinned, gpu.stats().leased], [pages * PAGE; 2]);
        assert_eq!(lease.load_u32(0).unwrap(), 7);
        // Its slot now counts against the share like any other.
        assert!(
            buffer
                .try_lease(512 * MIB..512 * MIB + gpu.max_lease_len() + 1 - pages * PAGE)
                .is_ok()
        );
        assert!(
            buffer
                .try_lease(512 * MIB + 1..512 * MIB + 1 + gpu.max_lease_len())
                .is_err()
        );
    }
}

#[test]
fn leases_inside_another_take_nothing_from_the_share_and_leave_room_for_copies() {
    let (_, gpu, buffer) = sixteen_pages(Duration::ZERO);
    let _large = buffer.lease(..6 * PAGE).unwrap();
    for _ in 0..2 {
        let _inside: Vec<_> = (0..6)
            .map(|page| buffer.lease(page * PAGE..=page * PAGE).unwrap())
            .collect();
        let _other = buffer.lease(MIB..MIB + 6 * PAGE).unwrap();
        let nic = sound_nic();
        let _nic = buffer.register(.., nic).unwrap().lease(..2 * PAGE).unwrap();
        // One of the six has a slot of its own, and the others share.
        assert_eq!(gpu.stats().leased, 15 * PAGE);
        round_trip(&buffer, Route::Window, 2 * MIB, MIB);
    }
}

#[test]
fn a_lease_inside_another_needs_no_bar1_space() {
    let (sim, gpu, buffer) = sixteen_pages(LONG);
    let large = buffer.lease(..6 * PAGE).unwrap();
    sim.set_tenant(220 * MIB);
    buffer.try_lease(0..8).unwrap().store_u32(4, 9).unwrap();
    assert_eq!((large.load_u32(4).unwrap(), gpu.stats().refusals), (9, 1));
}

#[test]
fn cpu_and_nic_requests_are_woken_when_there_is_room() {
    let (_, _, buffer) = sixteen_pages(LONG);
    let blocker = buffer.lease(..11 * PAGE).unwrap();
    let nic = sound_nic();
    let mut cpu = Waiting::new(buffer.request_lease_contiguous(MIB..MIB + 2 * PAGE));
    let mut nic = Waiting::new(buffer.register(.., nic).unwrap().request_lease(..4 * PAGE));
    // The requests keep the buffer alive.
    drop((blocker, buffer));
    let lease = cpu.finish().unwrap();
    let registered = nic.finish().unwrap();
    assert_eq!(
        (lease.offset(), lease.views().count(), registered.rkey()),
        (MIB, 1, 2)
    );
    assert!(matches!(
        cpu.poll(),
        Poll::Ready(Err(Error::Invalid { .. }))
    ));
}

#[test]
fn a_request_is_woken_to_time_out_and_a_dropped_one_leaves_nothing() {
    let (_, gpu, buffer) = sixteen_pages(Duration::from_millis(500));
    let blocker = buffer.lease(..11 * PAGE).unwrap();
    let error = Waiting::new(buffer.request_lease(MIB..MIB + 2 * PAGE))
        .finish()
        .unwrap_err();
    assert!(
        matches!(error, Error::Leased { waited, .. } if waited.as_millis() >= 500),
        "{error}"
    );

    drop(Waiting::new(buffer.request_lease(MIB..MIB + 2 * PAGE)));
    buffer.try_lease(2 * MIB..2 * MIB + 1).unwrap();
    let mut outside = buffer.request_lease(GIB..GIB + 1);
    let outside = Pin::new(&mut outside).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(
        outside,
        Poll::Ready(Err(Error::OutOfBounds { .. }))
    ));
    drop((blocker, buffer));
    gpu.close().unwrap();
}

#[test]
fn a_request_that_is_not_polled_after_its_timeout_holds_nobody_back() {
    let (_, gpu, buffer) = sixteen_pages(Duration::from_millis(300));
    let held = buffer.lease(MIB..MIB + 1).unwrap();
    let _forgotten = Waiting::new(buffer.request_lease(1..1 + gpu.max_lease_len()));
    thread::sleep(Duration::from_millis(300));
    drop(held);
    buffer.try_lease(2 * MIB..2 * MIB + 1).unwrap();
}

#[test]
fn a_request_is_woken_when_a_window_that_shrank_meanwhile_grows_back() {
    let (sim, gpu, buffer) = sixteen_pages(Duration::MAX);
    let _kept = buffer.lease(MIB..=MIB).unwrap();
    let blocker = buffer.lease(..4 * PAGE).unwrap();
    let mut request = Waiting::new(buffer.request_lease(2 * MIB..2 * MIB + 8 * PAGE));
    sim.set_tenant(220 * MIB);
    let nic = sound_nic();
    assert!(matches!(
        buffer.register(.., nic).unwrap().try_lease(..8),
        Err(Error::BarFull { .. })
    ));
    assert!(gpu.stats().limit <= 5 * PAGE);
    sim.set_tenant(0);
    drop(blocker);
    assert_eq!(request.finish().unwrap().len(), 8 * PAGE);
}

#[test]
fn a_request_that_another_lease_widens_past_the_share_is_woken_when_that_lease_ends() {
    let (_, _, buffer) = sixteen_pages(Duration::MAX);
    let nic = sound_nic();
    let region = buffer.register(.., nic).unwrap();
    let overlapped = region.lease(..8 * PAGE).unwrap();
    let mut request = Waiting::new(region.request_lease(7 * PAGE..15 * PAGE));
    // It has stepped aside, since 15 pages can never be leased.
    region.try_lease(MIB..=MIB).unwrap();
    drop(overlapped);
    assert_eq!(request.finish().unwrap().len(), 8 * PAGE);
}

#[test]
fn a_request_waits_for_another_process_to_give_bar1_back() {
    let (sim, _, buffer) = sixteen_pages(LONG);
    sim.set_tenant(220 * MIB);
    let mut request = Waiting::new(buffer.request_lease(..8));
    sim.set_tenant(0);
    assert_eq!(request.finish().unwrap().len(), 8);
}

#[test]
fn a_wait_ends_with_the_flag_or_with_the_last_value_seen() {
    let (sim, _, buffer) = sixteen_pages(Duration::ZERO);
    let lease = buffer.lease(8..24).unwrap();
    let flag = 1 << 40 | 5_u64;
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(5));
            sim.write(buffer.device_ptr() + 16, &flag.to_le_bytes())
                .unwrap();
        });
        lease.wait_u64(8, flag, Duration::MAX).unwrap();
    });
    lease.wait_u32(8, 5, Duration::ZERO).unwrap();
    let error = refused(
        lease.wait_u64(8, 5, Duration::from_millis(3)),
        &["is 0x10000000005, not 0x5"],
    );
    assert!(matches!(error, Error::TimedOut { waited, .. } if waited.as_millis() >= 3));
    assert!(matches!(
        lease.wait_u64(4, 0, LONG),
        Err(Error::Misaligned { .. })
    ));
    assert!(matches!(
        lease.wait_u32(16, 0, LONG),
        Err(Error::OutOfBounds { .. })
    ));
}

#[test]
fn a_wait_for_a_counter_ends_at_or_past_its_value_across_the_wrap() {
    let (_sim, _, buffer) = sixteen_pages(Duration::ZERO);
    let lease = buffer.lease(..8).unwrap();
    // Each row has the awaited value, how far the counter is ahead of it, and whether that ends the
    // wait.
    let rows = [
        (5, 0, true),
        (5, 3, true),
        (5, -1, false),
        (-2, 4, true),
        (2, -4, false),
        (0, -1, false),
    ];
    for (value, ahead, has_reached) in rows {
        let counter: i64 = value + ahead;
        lease.store_u64(0, counter as u64).unwrap();
        let narrow = lease.wait_at_least_u32(0, value as u32, Duration::ZERO);
        let wide = lease.wait_at_least_u64(0, value as u64, Duration::ZERO);
        assert_eq!(
            narrow.ok(),
            has_reached.then_some(counter as u32),
            "{value} {ahead}"
        );
        assert_eq!(
            wide.ok(),
            has_reached.then_some(counter as u64),
            "{value} {ahead}"
        );
    }
    // Half of the way round, a 32-bit counter is behind. A 64-bit one is not.
    lease.store_u64(0, 1 << 31).unwrap();
    assert!(matches!(
        lease.wait_at_least_u32(0, 0, Duration::ZERO),
        Err(Error::TimedOut { .. })
    ));
    assert_eq!(
        lease.wait_at_least_u32(0, 1, Duration::ZERO).unwrap(),
        1 << 31
    );
    assert_eq!(
        lease.wait_at_least_u64(0, 0, Duration::ZERO).unwrap(),
        1 << 31
    );
}

/// Owns simulated memory, and reports how much is pinned when it is dropped.
struct Owner(Buffer, Sim, mpsc::Sender<u64>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.2.send(self.1.counts().pinned).unwrap();
    }
}

#[test]
fn an_owner_is_dropped_after_the_last_handle_and_slot_or_given_back() {
    let (sim, gpu, memory) = sixteen_pages(Duration::ZERO);
    let (sender, dropped) = mpsc::channel();
    let address = memory.device_ptr();
    let owner = Owner(memory, sim, sender);
    // SAFETY: a range past the allocation is refused.
    let owner = unsafe { gpu.adopt_owned(address, 2 * GIB, owner) }
        .unwrap_err()
        .value;
    // SAFETY: the owner keeps the memory allocated.
    let buffer = unsafe { gpu.adopt_owned(address, owner.0.len(), owner) }.unwrap();
    let shared = buffer.clone();
    let mut pieces = buffer.leases(..).into_owned();
    thread::spawn(move || shared.write_at(0, &[7; 8]).unwrap())
        .join()
        .unwrap();
    drop(buffer);
    let lease = pieces.next().unwrap().unwrap();
    drop(pieces);
    assert!(lease.load_u32(4).unwrap() == 0x0707_0707 && dropped.try_recv().is_err());
    drop(lease);
    assert_eq!(dropped.try_recv(), Ok(0));
    gpu.close().unwrap();
}
