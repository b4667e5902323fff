//! The objects behind `gdr_t`.
//!
//! They lie in one static array, so that a pointer can be checked without following it. A copy of
//! one, or a pointer from elsewhere, is never taken for a connection.

use std::{
    fs::File,
    os::fd::IntoRawFd,
    process, ptr,
    sync::atomic::{
        AtomicI32, AtomicU32, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use crate::failure::{Failure, Result};

const MAX_CONNECTIONS: usize = 4096;

/// gdrcopy's own tests read this as their private struct, which is shorter and starts with a
/// descriptor.
#[repr(C, align(64))]
pub struct Connection {
    descriptor: AtomicI32,
    /// The process that opened it, or zero if it is closed.
    process: AtomicU32,
}

static CONNECTIONS: [Connection; MAX_CONNECTIONS] = [const {
    Connection {
        descriptor: AtomicI32::new(0),
        process: AtomicU32::new(0),
    }
}; MAX_CONNECTIONS];

/// One descriptor serves all connections. Nothing is done with it.
fn descriptor() -> i32 {
    static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
    if DESCRIPTOR.load(Relaxed) < 0 {
        DESCRIPTOR.store(
            File::open("/dev/null").map_or(-1, File::into_raw_fd),
            Relaxed,
        );
    }
    DESCRIPTOR.load(Relaxed)
}

impl Connection {
    /// Entries are taken in turn, so that a closed connection's is reused as late as possible.
    pub fn open() -> Result<&'static Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        for _ in 0..MAX_CONNECTIONS {
            let entry = &CONNECTIONS[NEXT.fetch_add(1, Relaxed) % MAX_CONNECTIONS];
            let claim = entry
                .process
                .compare_exchange(0, process::id(), SeqCst, Relaxed);
            if claim.is_ok() {
                entry.descriptor.store(descriptor(), Relaxed);
                return Ok(entry);
            }
        }
        let text = format!("{MAX_CONNECTIONS} connections are open; close some");
        Err(Failure::new(libc::EMFILE, text))
    }

    /// Returns the open connection at an address. It may be one that a forked child has inherited.
    pub fn at(address: *const Self) -> Result<&'static Self> {
        let index = address.addr().wrapping_sub(CONNECTIONS.as_ptr().addr()) / size_of::<Self>();
        let found = CONNECTIONS
            .get(index)
            .filter(|&entry| ptr::eq(entry, address) && entry.process.load(SeqCst) != 0);
        found.ok_or_else(|| Failure::invalid("the gdr_t is not from gdr_open, or has been closed"))
    }

    /// Fails if this process did not open it, or has closed it.
    pub fn check_ours(&self) -> Result<()> {
        match self.process.load(SeqCst) {
            0 => Err(Failure::invalid("the gdr_t has been closed")),
            opener if opener == process::id() => Ok(()),
            _ => Err(Failure::new(
                libc::EACCES,
                "the gdr_t belongs to the parent process; call gdr_open after the fork",
            )),
        }
    }

    pub fn close(&self) {
        self.process.store(0, SeqCst);
    }
}
