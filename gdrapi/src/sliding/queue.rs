//! Hands faults from the signal handler to the server threads. The handler's side takes no lock and
//! allocates nothing: each request lies on its own thread's stack.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    sync::{
        Mutex,
        atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use gdr_window::guest::BlockedSignals;

use super::turns::Turns;
use crate::lock;

const WAITING: u32 = 0;
const RESUMED: u32 = 1;
const NOT_SERVED: u32 = 2;

struct Request {
    address: usize,
    thread: i32,
    registers: u64,
    answer: AtomicU32,
    /// The request that arrived before this one.
    earlier: AtomicPtr<Request>,
}

/// The latest request that no server has taken.
static LATEST: AtomicPtr<Request> = AtomicPtr::new(ptr::null_mut());
/// Counts arrivals. The servers sleep on it.
static ARRIVALS: AtomicU32 = AtomicU32::new(0);

fn futex(word: *const AtomicU32, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
    let timeout = timeout.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel checks the address, and changes no memory to wait or to wake.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word,
            operation | libc::FUTEX_PRIVATE_FLAG,
            value,
            timeout,
        )
    };
}

fn sleep_while(word: &AtomicU32, value: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    });
    futex(word, libc::FUTEX_WAIT, value, timeout.as_ref());
}

fn wake_one(word: *const AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1, None);
}

/// Has a server map the slot at `address`, and says whether it did. It is async-signal-safe.
///
/// `registers` is a hash of the thread's registers at the fault.
pub(super) fn submit_and_wait(address: usize, registers: u64) -> bool {
    // Another handler must not interrupt the wait: it could touch a mapping, or jump out. Ours is
    // installed with this mask, but the program's may have called it.
    let _blocked = BlockedSignals::all();
    // SAFETY: the call takes no argument.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) } as i32;
    let request = Request {
        address,
        thread,
        registers,
        answer: AtomicU32::new(WAITING),
        earlier: AtomicPtr::default(),
    };
    _ = LATEST.fetch_update(SeqCst, SeqCst, |earlier| {
        request.earlier.store(earlier, SeqCst);
        Some(ptr::from_ref(&request).cast_mut())
    });
    ARRIVALS.fetch_add(1, SeqCst);
    wake_one(&ARRIVALS);
    while request.answer.load(SeqCst) == WAITING {
        sleep_while(&request.answer, WAITING, None);
    }
    request.answer.load(SeqCst) == RESUMED
}

pub(super) fn clear() {
    LATEST.store(ptr::null_mut(), SeqCst);
}

/// A request whose thread is waiting. Dropping it unanswered tells the thread that its fault is a
/// real one.
pub(super) struct Fault {
    pub(super) address: usize,
    pub(super) thread: i32,
    pub(super) registers: u64,
    /// The word that the thread sleeps on, until it has been answered.
    answer: Option<NonNull<AtomicU32>>,
}

// SAFETY: the pointer is to an atomic, which any thread may store to.
unsafe impl Send for Fault {}

impl Fault {
    /// Lets the thread try its instruction again.
    pub(super) fn resume(&mut self) {
        self.answer_with(RESUMED);
    }

    fn answer_with(&mut self, answer: u32) {
        if let Some(word) = self.answer.take() {
            // SAFETY: the thread stays in `submit_and_wait`, with every signal blocked, until this
            // store.
            unsafe { word.as_ref() }.store(answer, SeqCst);
            // The request may be gone by now. Waking a word that nobody sleeps on does nothing.
            wake_one(word.as_ptr());
        }
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.answer_with(NOT_SERVED);
    }
}

/// Takes the requests that have arrived, the oldest first.
fn take_arrivals() -> impl Iterator<Item = Fault> {
    let mut faults = Vec::new();
    let mut latest = LATEST.swap(ptr::null_mut(), SeqCst);
    // SAFETY: a request's thread stays in `submit_and_wait`, with every signal blocked, until we
    // answer.
    while let Some(request) = unsafe { latest.as_ref() } {
        latest = request.earlier.load(SeqCst);
        faults.push(Fault {
            address: request.address,
            thread: request.thread,
            registers: request.registers,
            answer: Some(NonNull::from(&request.answer)),
        });
    }
    faults.into_iter().rev()
}

/// The servers' side: the faults that they have taken and not yet begun.
#[derive(Default)]
pub(super) struct Queue(Mutex<Turns<Fault>>);

impl Queue {
    /// Records that a thread's fault has been served, and how many slots the window can hold.
    pub(super) fn record_served(&self, thread: i32, slots: u64) {
        lock(&self.0).record_served(thread, slots, Instant::now());
    }

    /// Waits for a fault that may be served.
    pub(super) fn next(&self, is_resident: impl Fn(usize) -> bool) -> Fault {
        loop {
            let arrivals = ARRIVALS.load(SeqCst);
            let mut turns = lock(&self.0);
            let now = Instant::now();
            take_arrivals().for_each(|fault| turns.push(fault.thread, fault, now));
            if let Some(fault) = turns.pop(now, |fault| is_resident(fault.address)) {
                // This may have been the only server that was watching the clock for the rest.
                if turns.has_waiting() {
                    wake_one(&ARRIVALS);
                }
                return fault;
            }
            let timeout = turns.next_change().map(|at| at - now);
            drop(turns);
            sleep_while(&ARRIVALS, arrivals, timeout);
        }
    }
}
