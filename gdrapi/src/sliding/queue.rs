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
    // Another handler must not interrupt the wait: it could touch a mapping, or jump out. Ours is installed with
    // this mask, but the program's may have called it.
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

/// A request whose thread is waiting. Dropping it tells the thread that its fault is a real one.
pub(super) struct Fault {
    request: NonNull<Request>,
    answer: u32,
}

// SAFETY: the request's plain fields do not change, and the rest are atomics.
unsafe impl Send for Fault {}

impl Fault {
    fn request(&self) -> &Request {
        // SAFETY: its thread stays in `submit_and_wait`, with every signal blocked, until we answer.
        unsafe { self.request.as_ref() }
    }

    pub(super) fn address(&self) -> usize {
        self.request().address
    }

    pub(super) fn thread(&self) -> i32 {
        self.request().thread
    }

    pub(super) fn registers(&self) -> u64 {
        self.request().registers
    }

    /// Lets the thread try its instruction again.
    pub(super) fn resume(mut self) {
        self.answer = RESUMED;
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        let word = ptr::from_ref(&self.request().answer);
        self.request().answer.store(self.answer, SeqCst);
        // The request may be gone by now. Waking a word that nobody sleeps on does nothing.
        wake_one(word);
    }
}

/// The servers' side: the faults that they have taken and not yet begun.
#[derive(Default)]
pub(super) struct Queue(pub(super) Mutex<Turns<Fault>>);

/// Takes the requests that have arrived, the oldest first.
fn take_arrivals() -> impl Iterator<Item = Fault> {
    let (mut faults, mut latest) = (Vec::new(), LATEST.swap(ptr::null_mut(), SeqCst));
    while let Some(request) = NonNull::new(latest) {
        let fault = Fault {
            request,
            answer: NOT_SERVED,
        };
        latest = fault.request().earlier.load(SeqCst);
        faults.push(fault);
    }
    faults.into_iter().rev()
}

impl Queue {
    /// Waits for a fault that may be served.
    pub(super) fn next(&self, is_resident: impl Fn(usize) -> bool) -> Fault {
        loop {
            let arrivals = ARRIVALS.load(SeqCst);
            let mut turns = lock(&self.0);
            let now = Instant::now();
            take_arrivals().for_each(|fault| turns.push(fault.thread(), fault, now));
            if let Some(fault) = turns.pop(now, |fault| is_resident(fault.address())) {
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
