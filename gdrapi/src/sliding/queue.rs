//! Hands faults from the signal handler to the server threads. The handler's side takes no lock and
//! allocates nothing: each request lies on its own thread's stack.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ptr::{self, NonNull},
    sync::{
        Mutex,
        atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst},
    },
};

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

/// Sleeps while a word has `value`, or wakes `value` of its sleepers.
fn futex(word: *const AtomicU32, operation: i32, value: u32) {
    // SAFETY: the kernel checks the address, and changes no memory for these two operations.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word,
            operation | libc::FUTEX_PRIVATE_FLAG,
            value,
            ptr::null::<libc::timespec>(),
        )
    };
}

/// Has a server map the slot at `address`, and says whether it did. It is async-signal-safe.
///
/// `registers` is a hash of the thread's registers at the fault.
pub(super) fn submit_and_wait(address: usize, registers: u64) -> bool {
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
    futex(&ARRIVALS, libc::FUTEX_WAKE, 1);
    while request.answer.load(SeqCst) == WAITING {
        futex(&request.answer, libc::FUTEX_WAIT, WAITING);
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
        futex(word, libc::FUTEX_WAKE, 1);
    }
}

/// The servers' side: the faults that they have taken and not yet begun, the oldest first.
#[derive(Default)]
pub(super) struct Queue(Mutex<VecDeque<Fault>>);

impl Queue {
    /// Waits for a fault. They are served in the order of their arrival.
    pub(super) fn next(&self) -> Fault {
        loop {
            let (arrivals, mut faults) = (ARRIVALS.load(SeqCst), lock(&self.0));
            let (place, mut latest) = (faults.len(), LATEST.swap(ptr::null_mut(), SeqCst));
            while let Some(request) = NonNull::new(latest) {
                let fault = Fault { request, answer: NOT_SERVED };
                latest = fault.request().earlier.load(SeqCst);
                faults.insert(place, fault);
            }
            if let Some(fault) = faults.pop_front() {
                return fault;
            }
            drop(faults);
            futex(&ARRIVALS, libc::FUTEX_WAIT, arrivals);
        }
    }
}
