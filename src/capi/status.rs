//! Turning errors and panics into a code and a text.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::{Error, ErrorKind, pool, process::Uncancellable};

/// `GDRW_OK` or a `GDRW_ERROR_` code. Codes keep their values, and more may be added.
pub type gdrw_status = i32;

/// Success.
pub const GDRW_OK: gdrw_status = 0;
/// An argument is null or makes no sense.
pub const GDRW_ERROR_INVALID: gdrw_status = 1;
/// A range does not fit what it was applied to. No byte has moved.
pub const GDRW_ERROR_OUT_OF_BOUNDS: gdrw_status = 2;
/// A single load or store would not be naturally aligned.
pub const GDRW_ERROR_MISALIGNED: gdrw_status = 3;
/// The budget holds no GPU page.
pub const GDRW_ERROR_BUDGET_TOO_SMALL: gdrw_status = 4;
/// The machine has no NVIDIA driver, or no visible GPU.
pub const GDRW_ERROR_NO_GPU: gdrw_status = 5;
/// There are GPUs, but not this one.
pub const GDRW_ERROR_NO_SUCH_GPU: gdrw_status = 6;
/// The GPU has too little free memory.
pub const GDRW_ERROR_OUT_OF_MEMORY: gdrw_status = 7;
/// The process ran into `ulimit -v`.
pub const GDRW_ERROR_ADDRESS_SPACE: gdrw_status = 8;
/// Host memory could not be page-locked.
pub const GDRW_ERROR_PAGE_LOCK: gdrw_status = 9;
/// The range is not plain device memory of this GPU.
pub const GDRW_ERROR_NOT_DEVICE_MEMORY: gdrw_status = 10;
/// Adopted memory was freed while its buffer lived.
pub const GDRW_ERROR_FREED: gdrw_status = 11;
/// No back end can map this memory. The auto and engine routes still copy.
pub const GDRW_ERROR_NO_WINDOW: gdrw_status = 12;
/// The driver gave no BAR1 space, even after every unleased slot was unmapped.
pub const GDRW_ERROR_BAR_FULL: gdrw_status = 13;
/// Live leases stand in the way.
pub const GDRW_ERROR_LEASED: gdrw_status = 14;
/// One lease cannot be this long.
pub const GDRW_ERROR_LEASE_TOO_LONG: gdrw_status = 15;
/// Something else still uses what was to be closed or freed.
pub const GDRW_ERROR_IN_USE: gdrw_status = 16;
/// A call into CUDA, the driver, gdrcopy, a registrar or the system failed.
pub const GDRW_ERROR_CALL: gdrw_status = 17;
/// The handle was inherited through `fork`.
pub const GDRW_ERROR_FORKED: gdrw_status = 18;
/// A pool's cap leaves no room.
pub const GDRW_ERROR_POOL_FULL: gdrw_status = 19;
/// Something wrote to a piece's guards.
pub const GDRW_ERROR_OVERRUN: gdrw_status = 20;
/// This version of the library lacks the field that was set, or the driver does not offer the
/// function.
pub const GDRW_ERROR_UNSUPPORTED: gdrw_status = 21;
/// A bug in the library.
pub const GDRW_ERROR_INTERNAL: gdrw_status = 22;
/// The machine has no RDMA device, or lacks its libraries.
pub const GDRW_ERROR_NO_RDMA_DEVICE: gdrw_status = 23;
/// The address cannot be listened on.
pub const GDRW_ERROR_LISTEN: gdrw_status = 24;
/// No connection came about.
pub const GDRW_ERROR_CONNECT: gdrw_status = 25;
/// A flag did not get its value in time, or the peer did nothing for too long.
pub const GDRW_ERROR_TIMED_OUT: gdrw_status = 26;
/// The peer closed the connection in good order.
pub const GDRW_ERROR_CLOSED: gdrw_status = 27;
/// The connection was lost without a message from the peer.
pub const GDRW_ERROR_DISCONNECTED: gdrw_status = 28;
/// The peer said that it has given up.
pub const GDRW_ERROR_PEER_FAILED: gdrw_status = 29;
/// The peer speaks another version of the wire protocol.
pub const GDRW_ERROR_VERSION: gdrw_status = 30;
/// The two sides named ranges of different lengths.
pub const GDRW_ERROR_SIZE_MISMATCH: gdrw_status = 31;
/// The peer sent a message that is malformed, out of range or out of turn.
pub const GDRW_ERROR_PROTOCOL: gdrw_status = 32;
/// The NIC completed a work request in error.
pub const GDRW_ERROR_COMPLETION: gdrw_status = 33;
/// An earlier failure has ended this connection, or the endpoint is closed.
pub const GDRW_ERROR_ENDED: gdrw_status = 34;
/// A file is too short, or could not be read or written.
pub const GDRW_ERROR_FILE: gdrw_status = 35;
/// A canceller ended the wait; or a request was cancelled, or its connection closed from this side.
pub const GDRW_ERROR_CANCELLED: gdrw_status = 36;
/// The receiver does not want this transfer or frame stream, or the transfer has failed its check.
/// The text has the receiver's reason, if it gave one.
pub const GDRW_ERROR_DECLINED: gdrw_status = 37;
/// A sender was turned away, since the limit of connections has been reached.
pub const GDRW_ERROR_TOO_MANY_CONNECTIONS: gdrw_status = 38;
/// The GPU's context has failed, as it does when a kernel crashes.
pub const GDRW_ERROR_CONTEXT_FAILED: gdrw_status = 39;
/// The two ends hold different keys, or the handshake was altered on its way.
pub const GDRW_ERROR_WRONG_KEY: gdrw_status = 40;
/// The key's file cannot be read, made or trusted.
pub const GDRW_ERROR_KEY_FILE: gdrw_status = 41;
/// Traffic failed its integrity check, and none of it was used.
pub const GDRW_ERROR_TAMPERED: gdrw_status = 42;
/// The peer's machine or process has stopped answering. The connection has ended.
pub const GDRW_ERROR_UNRESPONSIVE: gdrw_status = 43;
/// A host's name has no address.
pub const GDRW_ERROR_RESOLVE: gdrw_status = 44;
/// One end insists on a transport that the other cannot or will not use.
pub const GDRW_ERROR_NO_TRANSPORT: gdrw_status = 45;
/// Nothing is exposed under this name, or it was withdrawn while the request was under way.
pub const GDRW_ERROR_NOT_EXPOSED: gdrw_status = 46;
/// A request would write to an array that peers may only read.
pub const GDRW_ERROR_READ_ONLY: gdrw_status = 47;
/// An endpoint cannot serve a request. The text has its reason, such as memory that was freed.
pub const GDRW_ERROR_UNSERVED: gdrw_status = 48;

/// An error as C sees it.
#[derive(Default)]
pub(super) struct Failure {
    pub status: gdrw_status,
    pub text: CString,
    pub done: u64,
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: gdrw_status, text: impl Display) -> Self {
        Self {
            status,
            text: CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default(),
            done: 0,
        }
    }

    pub fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Error::invalid(what, reason).into()
    }
}

fn code(error: &Error) -> gdrw_status {
    match error.reason() {
        // These codes are finer than their kinds.
        Error::Misaligned { .. } => GDRW_ERROR_MISALIGNED,
        Error::BudgetTooSmall { .. } => GDRW_ERROR_BUDGET_TOO_SMALL,
        Error::NotDeviceMemory { .. } => GDRW_ERROR_NOT_DEVICE_MEMORY,
        Error::NoSuchGpu { .. } => GDRW_ERROR_NO_SUCH_GPU,
        Error::AddressSpace { .. } => GDRW_ERROR_ADDRESS_SPACE,
        Error::PageLock { .. } => GDRW_ERROR_PAGE_LOCK,
        Error::Leased { .. } => GDRW_ERROR_LEASED,
        _ => match error.kind() {
            ErrorKind::InvalidInput => GDRW_ERROR_INVALID,
            ErrorKind::OutOfBounds => GDRW_ERROR_OUT_OF_BOUNDS,
            ErrorKind::NoRoom => GDRW_ERROR_BAR_FULL,
            ErrorKind::TooLong => GDRW_ERROR_LEASE_TOO_LONG,
            ErrorKind::NoWindow => GDRW_ERROR_NO_WINDOW,
            ErrorKind::NoGpu => GDRW_ERROR_NO_GPU,
            ErrorKind::OutOfMemory => GDRW_ERROR_OUT_OF_MEMORY,
            ErrorKind::Freed => GDRW_ERROR_FREED,
            ErrorKind::InUse => GDRW_ERROR_IN_USE,
            ErrorKind::TimedOut => GDRW_ERROR_TIMED_OUT,
            ErrorKind::ContextFailed => GDRW_ERROR_CONTEXT_FAILED,
            ErrorKind::Forked => GDRW_ERROR_FORKED,
            ErrorKind::File => GDRW_ERROR_FILE,
            ErrorKind::Call => GDRW_ERROR_CALL,
        },
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let done = if let Error::Partial { done, .. } = error {
            done
        } else {
            0
        };
        Self {
            done,
            ..Self::new(code(&error), error)
        }
    }
}

impl From<pool::Error> for Failure {
    fn from(error: pool::Error) -> Self {
        let status = match &error {
            pool::Error::Full { .. } => GDRW_ERROR_POOL_FULL,
            pool::Error::Overrun { .. } => GDRW_ERROR_OVERRUN,
            pool::Error::Gpu { cause, .. } => code(cause),
        };
        Self::new(status, error)
    }
}

impl From<crate::rdma::Error> for Failure {
    fn from(error: crate::rdma::Error) -> Self {
        use crate::rdma::Error::*;
        let status = match error.reason() {
            NoDevice { .. } => GDRW_ERROR_NO_RDMA_DEVICE,
            Listen { .. } => GDRW_ERROR_LISTEN,
            Connect { .. } => GDRW_ERROR_CONNECT,
            TimedOut { .. } => GDRW_ERROR_TIMED_OUT,
            Closed => GDRW_ERROR_CLOSED,
            Disconnected => GDRW_ERROR_DISCONNECTED,
            PeerFailed { .. } => GDRW_ERROR_PEER_FAILED,
            Version { .. } => GDRW_ERROR_VERSION,
            SizeMismatch { .. } | LengthsDiffer { .. } => GDRW_ERROR_SIZE_MISMATCH,
            Protocol { .. } => GDRW_ERROR_PROTOCOL,
            Completion { .. } => GDRW_ERROR_COMPLETION,
            Ended | EndpointClosed => GDRW_ERROR_ENDED,
            Cancelled => GDRW_ERROR_CANCELLED,
            Declined | Refused { .. } => GDRW_ERROR_DECLINED,
            WrongKey { .. } => GDRW_ERROR_WRONG_KEY,
            KeyFile { .. } => GDRW_ERROR_KEY_FILE,
            Tampered => GDRW_ERROR_TAMPERED,
            Unresponsive { .. } => GDRW_ERROR_UNRESPONSIVE,
            Resolve { .. } => GDRW_ERROR_RESOLVE,
            NoTransport { .. } => GDRW_ERROR_NO_TRANSPORT,
            TooManyConnections { .. } => GDRW_ERROR_TOO_MANY_CONNECTIONS,
            NotExposed { .. } => GDRW_ERROR_NOT_EXPOSED,
            ReadOnly { .. } => GDRW_ERROR_READ_ONLY,
            RowOutOfBounds { .. } => GDRW_ERROR_OUT_OF_BOUNDS,
            Unserved { .. } => GDRW_ERROR_UNSERVED,
            Replaced => GDRW_ERROR_FREED,
            Call { .. } | Callback { .. } | Transfer { .. } | Request { .. } => GDRW_ERROR_CALL,
            Gpu(cause) => code(cause),
        };
        let done = if let Transfer { delivered, .. } = error {
            delivered
        } else {
            0
        };
        Self {
            done,
            ..Self::new(status, error)
        }
    }
}

thread_local! {
    static LAST: RefCell<Failure> = RefCell::default();
}

/// Runs the body of a C function. The thread is not cancelled meanwhile, no panic gets out, and a
/// failure becomes the thread's last.
#[inline]
pub(super) fn run(body: impl FnOnce() -> Result<()>) -> gdrw_status {
    let _uncancellable = Uncancellable::begin();
    run_brief(body)
}

/// Does that for a body that makes no system call, and so has no cancellation point. Disabling
/// cancellation would only slow it down.
#[inline]
pub(super) fn run_brief(body: impl FnOnce() -> Result<()>) -> gdrw_status {
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return GDRW_OK,
        Ok(Err(failure)) => failure,
        Err(_) => Failure::new(
            GDRW_ERROR_INTERNAL,
            "gdr-window panicked; report this as a bug",
        ),
    };
    let status = failure.status;
    // A thread that is exiting may have lost its storage already.
    _ = LAST.try_with(|last| last.replace(failure));
    status
}

/// The figures, cause and remedy of this thread's last failure, or "" if it has had none. Never
/// null. The text lasts until the thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().text.as_ptr())
        .unwrap_or(c"".as_ptr())
}

/// If this thread's last failure stopped a copy or a transfer midway, how many bytes from its start
/// are known to have arrived. Otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_last_error_done() -> u64 {
    LAST.try_with(|last| last.borrow().done).unwrap_or(0)
}

/// The version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn gdrw_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_text() -> String {
        LAST.with_borrow(|last| last.text.to_string_lossy().into_owned())
    }

    #[test]
    fn a_panic_becomes_a_code() {
        assert_eq!(run(|| panic!("a bug")), GDRW_ERROR_INTERNAL);
        assert!(last_text().contains("panicked"));
    }

    #[test]
    fn a_partial_copy_has_the_code_of_its_cause_and_its_progress() {
        assert_eq!(
            run(|| Err(Error::Freed { address: 1 }.after(70, 100).into())),
            GDRW_ERROR_FREED
        );
        assert_eq!(gdrw_last_error_done(), 70);
        assert_eq!(
            run(|| Err(Failure::invalid("name", "a\0b"))),
            GDRW_ERROR_INVALID
        );
        assert_eq!(
            (gdrw_last_error_done(), last_text()),
            (0, r"invalid name: a\0b".into())
        );
    }
}
