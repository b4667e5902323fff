//! The library's errors.

use std::{io, time::Duration};

use crate::stats::{Bar1, Stats, size};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message gives the figures, the cause and a remedy. To decide what to do
/// about an error, use [`kind`](Self::kind).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A range does not fit what it was applied to. No byte has moved.
    #[error(
        "cannot {operation} {len} bytes at offset {offset}{}: there are only {size} bytes; check the offset and length", .row.map(|row| format!(" in row {row}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfBounds {
        /// What was asked.
        operation: &'static str,
        /// Where the range starts.
        offset: u64,
        /// Its length.
        len: u64,
        /// The length of the buffer, lease or view.
        size: u64,
        /// Which row of a batch it was, counted from zero.
        row: Option<usize>,
    },

    /// A single load or store would not be naturally aligned.
    #[error(
        "cannot access a {width}-byte word at offset {offset}: its device address {address:#x} must be a multiple of {width}"
    )]
    #[non_exhaustive]
    Misaligned {
        /// The offset that was given.
        offset: u64,
        /// The device address at that offset.
        address: u64,
        /// The word's size in bytes.
        width: u64,
    },

    /// An argument or a setting makes no sense.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The argument or setting.
        what: &'static str,
        /// What is wrong, and what would be right.
        reason: String,
    },

    /// The budget holds no GPU page.
    #[error("a budget of {budget} bytes is less than one GPU page; give at least {page} bytes ({})", size(*.page))]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The budget that was given.
        budget: u64,
        /// This GPU's BAR1 page size.
        page: u64,
    },

    /// The machine has no NVIDIA driver, or no visible GPU.
    #[error(
        "no NVIDIA GPU can be used: {reason}; install the driver, check CUDA_VISIBLE_DEVICES, and start a container with `--gpus all`"
    )]
    #[non_exhaustive]
    NoGpu {
        /// What the loader or CUDA said.
        reason: String,
    },

    /// There are GPUs, but not this one.
    #[error(
        "cannot open GPU {index}: CUDA sees {count}, numbered from 0; check the number and CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchGpu {
        /// The number that was given.
        index: u32,
        /// How many GPUs are visible.
        count: u32,
    },

    /// The GPU has too little free memory.
    #[error("cannot allocate {requested} bytes ({}): the GPU has {} free of {}; {} [{stats}]", size(*.requested), size(*.free), size(*.total), memory_remedy(*.requested, *.free, *.total, .stats))]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for.
        requested: u64,
        /// The GPU's free memory.
        free: u64,
        /// All its memory.
        total: u64,
        /// What this process holds.
        stats: Box<Stats>,
    },

    /// The process ran into its address-space limit. GPU memory is not the cause.
    #[error("cannot {operation}: the process's address space is limited to {} (`ulimit -v {}`), and CUDA counts device addresses against it; raise the limit or use a smaller buffer", size(*.limit), .limit / 1024)]
    #[non_exhaustive]
    AddressSpace {
        /// What was tried, with its size.
        operation: String,
        /// `RLIMIT_AS` in bytes.
        limit: u64,
    },

    /// Host memory could not be page-locked. GPU memory is not the cause.
    #[error(
        "page-locking {requested} bytes of host memory failed ({cause}); ask for less, or use ordinary memory, which `read_at` and `write_at` take at any size"
    )]
    #[non_exhaustive]
    PageLock {
        /// The bytes asked for.
        requested: u64,
        /// What the driver said.
        cause: String,
    },

    /// The range is not plain device memory of this GPU.
    #[error(
        "cannot adopt {len} bytes at {address:#x}: {reason}; pass device memory of this GPU, from `Gpu::alloc`, cudaMalloc or cuMemCreate"
    )]
    #[non_exhaustive]
    NotDeviceMemory {
        /// The pointer that was given.
        address: u64,
        /// The length that was given.
        len: u64,
        /// What is there instead.
        reason: String,
    },

    /// Adopted memory was freed or replaced while its buffer lived.
    #[error(
        "the memory adopted at {address:#x} has been freed; drop a buffer before freeing its memory, and adopt a new allocation anew"
    )]
    #[non_exhaustive]
    Freed {
        /// The start of the allocation.
        address: u64,
    },

    /// No back end can map this memory. The `auto` and `engine` routes still copy.
    #[error(
        "this memory cannot be mapped through BAR1 ({reasons}); allocate with `Gpu::alloc`, or copy with the auto route, which needs no window"
    )]
    #[non_exhaustive]
    NoWindow {
        /// Why each back end was passed over.
        reasons: String,
    },

    /// The driver gave no space, even after every unleased slot was unmapped.
    #[error("cannot pin {requested} bytes: {cause}; {} [{stats}]", pin_remedy(*.requested, *.limit, .bar1, .stats))]
    #[non_exhaustive]
    BarFull {
        /// The smallest slot that would have served.
        requested: u64,
        /// The refusal, in the driver's words.
        cause: String,
        /// What ran out.
        limit: Limit,
        /// The aperture at that moment, if the driver tells.
        bar1: Option<Bar1>,
        /// What this process holds.
        stats: Box<Stats>,
    },

    /// Live leases stand in the way.
    #[error(
        "cannot map {requested} bytes after waiting {waited:.1?}: {reason}; drop a lease or {} [{stats}]", .limit.remedy()
    )]
    #[non_exhaustive]
    Leased {
        /// The bytes asked for.
        requested: u64,
        /// How long the call waited for a lease to be dropped.
        waited: Duration,
        /// How the leases are in the way.
        reason: &'static str,
        /// The limit that they have reached.
        limit: Limit,
        /// What this process holds.
        stats: Box<Stats>,
    },

    /// One lease cannot be this long.
    #[error(
        "cannot lease {len} bytes at once: the most here is {max}; take the range piece by piece with `leases`, or {}", .limit.remedy()
    )]
    #[non_exhaustive]
    LeaseTooLong {
        /// The length asked for.
        len: u64,
        /// The longest lease that can start there.
        max: u64,
        /// What sets that length.
        limit: Limit,
    },

    /// Something else still uses what was to be closed or given back.
    #[error("cannot {operation}: it is still used by {count} {users}; drop them first")]
    #[non_exhaustive]
    InUse {
        /// What was asked.
        operation: &'static str,
        /// How many users there are.
        count: usize,
        /// What they are.
        users: &'static str,
    },

    /// A call into CUDA, the driver, gdrcopy, a registrar or the system failed.
    #[error("{call} failed: {cause}; {remedy}")]
    #[non_exhaustive]
    Call {
        /// The call.
        call: &'static str,
        /// Its error.
        cause: io::Error,
        /// What to try.
        remedy: &'static str,
    },

    /// A copy failed after some of it was done.
    #[error("only the first {done} of {len} bytes are known to be copied: {cause}")]
    #[non_exhaustive]
    Partial {
        /// This many bytes from the start are done. Later bytes may or may not be.
        done: u64,
        /// The length of the copy.
        len: u64,
        /// What stopped it.
        cause: Box<Error>,
    },

    /// The handle was inherited through `fork`.
    #[error(
        "this handle belongs to the parent process: GPU mappings do not survive fork; exec, or open the GPU only after forking"
    )]
    Forked,

    /// A flag did not take the awaited value in time, or a counter did not reach it.
    #[error(
        "the word at offset {offset} is {found:#x}, not {expected:#x}, after {waited:.1?}; check that its kernel is running, or allow more time"
    )]
    #[non_exhaustive]
    TimedOut {
        /// The word's offset in its lease.
        offset: u64,
        /// The value that was waited for.
        expected: u64,
        /// The last value that was read.
        found: u64,
        /// How long the call waited.
        waited: Duration,
    },

    /// The GPU's primary context has failed, so none of its kernels will run again.
    #[error(
        "the GPU's context has failed with {cause}, as it does when a kernel crashes, so none of its kernels runs any more; find the fault with compute-sanitizer, and restart the process"
    )]
    #[non_exhaustive]
    ContextFailed {
        /// CUDA's error.
        cause: String,
    },

    /// A file could not be read or written. This comes as the cause of a
    /// [`Partial`](Self::Partial).
    #[error("cannot {operation} the file at offset {offset}: {cause}; {}", file_remedy(.cause))]
    #[non_exhaustive]
    File {
        /// Either "read" or "write".
        operation: &'static str,
        /// The first offset in the file that failed.
        offset: u64,
        /// The system's error, or `UnexpectedEof` for a file that is too short.
        cause: io::Error,
    },
}

/// The general class of an [`Error`], which tells a caller what can be done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong.
    InvalidInput,
    /// A range does not fit what it was applied to.
    OutOfBounds,
    /// The window has no room now. The call may succeed once leases are dropped or other programs
    /// return BAR1 space. [`Error::limit`] says what ran out.
    NoRoom,
    /// One lease cannot be this long, so waiting would not help.
    TooLong,
    /// This memory cannot be mapped through BAR1.
    NoWindow,
    /// There is no such GPU, or none at all.
    NoGpu,
    /// GPU memory, page-locked host memory or address space has run out.
    OutOfMemory,
    /// Adopted memory has been freed or replaced.
    Freed,
    /// Something else still uses what was to be closed or given back.
    InUse,
    /// A wait for a flag or a counter has run out of time.
    TimedOut,
    /// The GPU's context has failed.
    ContextFailed,
    /// The handle belongs to the parent process.
    Forked,
    /// A file could not be read or written.
    File,
    /// A call into CUDA, the driver, gdrcopy, a registrar or the system has failed.
    Call,
}

/// The limit that stopped a lease or a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// The [budget](crate::GpuBuilder::budget), of which leases may hold three quarters.
    Budget,
    /// The space that the driver or the NIC can give, which may be less than the budget.
    Bar1,
    /// The window's fixed cap on slots: 4,096, or 16,384 with a [copy
    /// reserve](crate::GpuBuilder::copy_reserve).
    SlotCount,
    /// `ulimit -n`. Some slots need a descriptor, so the window keeps to half as many slots.
    OpenFiles,
    /// `ulimit -v`, or the kernel's cap on a process's mappings.
    AddressSpace,
    /// The end of an allocation. A NIC's slot, or one of gdrcopy's, cannot cross it.
    Allocation,
    /// There is room, but a request that has been waiting longer needs it.
    EarlierRequest,
    /// The part of a small BAR1 that other processes' windows leave, or the part of
    /// `GDR_WINDOW_BUDGET` that other copies of the library in this process leave.
    Share,
}

impl Limit {
    /// Says how leases have run into this limit.
    pub(crate) fn lease_reason(self) -> &'static str {
        match self {
            Self::Bar1 => "BAR1 is short, and leases hold all that they may of what is left",
            Self::SlotCount => "leases hold all that they may of the window's slots",
            Self::OpenFiles => {
                "leases hold all the slots that they may under the limit on open files"
            }
            Self::EarlierRequest => "an earlier request is waiting for the room",
            _ => "leases hold all of the budget that they may",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Budget => "raise the budget",
            Self::Bar1 => "stop other users of BAR1",
            Self::SlotCount => "keep small leases in shared pages, as a `Pool` does",
            Self::OpenFiles => "raise `ulimit -n`",
            Self::AddressSpace => "raise `ulimit -v` or the vm.max_map_count sysctl",
            Self::Allocation => {
                "stay within one allocation, as a NIC and the gdrcopy back end must"
            }
            Self::EarlierRequest => "wait for longer",
            Self::Share => "have the other processes drop theirs",
        }
    }
}

impl Error {
    /// Returns the class of this error. For a [`Partial`](Self::Partial), that is its cause's.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Partial { cause, .. } => cause.kind(),
            Self::Invalid { .. }
            | Self::Misaligned { .. }
            | Self::BudgetTooSmall { .. }
            | Self::NotDeviceMemory { .. } => ErrorKind::InvalidInput,
            Self::OutOfBounds { .. } => ErrorKind::OutOfBounds,
            Self::BarFull { .. } | Self::Leased { .. } => ErrorKind::NoRoom,
            Self::LeaseTooLong { .. } => ErrorKind::TooLong,
            Self::NoWindow { .. } => ErrorKind::NoWindow,
            Self::NoGpu { .. } | Self::NoSuchGpu { .. } => ErrorKind::NoGpu,
            Self::OutOfMemory { .. } | Self::AddressSpace { .. } | Self::PageLock { .. } => {
                ErrorKind::OutOfMemory
            }
            Self::Freed { .. } => ErrorKind::Freed,
            Self::InUse { .. } => ErrorKind::InUse,
            Self::TimedOut { .. } => ErrorKind::TimedOut,
            Self::ContextFailed { .. } => ErrorKind::ContextFailed,
            Self::Forked => ErrorKind::Forked,
            Self::File { .. } => ErrorKind::File,
            Self::Call { .. } => ErrorKind::Call,
        }
    }

    /// Returns the limit that was reached, if the kind is [`NoRoom`](ErrorKind::NoRoom) or
    /// [`TooLong`](ErrorKind::TooLong).
    pub fn limit(&self) -> Option<Limit> {
        match self.reason() {
            Self::BarFull { limit, .. }
            | Self::Leased { limit, .. }
            | Self::LeaseTooLong { limit, .. } => Some(*limit),
            _ => None,
        }
    }

    /// Returns the cause of a [`Partial`](Self::Partial), and any other error itself.
    pub fn reason(&self) -> &Self {
        match self {
            Self::Partial { cause, .. } => cause.reason(),
            _ => self,
        }
    }

    pub(crate) fn call(call: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::Call {
            call,
            cause: cause.into(),
            remedy: "run `gdr-window doctor` to check the machine",
        }
    }

    pub(crate) fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid {
            what,
            reason: reason.into(),
        }
    }

    /// Says in which row of a batch a range was out of bounds.
    pub(crate) fn in_row(mut self, index: usize) -> Self {
        if let Self::OutOfBounds { row, .. } = &mut self {
            *row = Some(index);
        }
        self
    }

    /// The cause alone, of an error that may also say how far a copy came.
    pub(crate) fn without_progress(self) -> Self {
        if let Self::Partial { cause, .. } = self {
            *cause
        } else {
            self
        }
    }

    /// Keeps how far a copy came only if that was counted in the order that the caller knows.
    pub(crate) fn with_progress_if(self, is_in_order: bool) -> Self {
        if is_in_order {
            self
        } else {
            self.without_progress()
        }
    }

    /// Restates a failure as that of a `len`-byte copy with `done` bytes before it.
    pub(crate) fn after(self, done: u64, len: u64) -> Self {
        match self {
            Self::Partial {
                done: more, cause, ..
            } => Self::Partial {
                done: done + more,
                len,
                cause,
            },
            cause if done == 0 => cause,
            cause => Self::Partial {
                done,
                len,
                cause: Box::new(cause),
            },
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.kind(), error.reason()) {
            (_, Error::File { cause, .. }) => cause.kind(),
            (ErrorKind::InvalidInput | ErrorKind::OutOfBounds, _) => io::ErrorKind::InvalidInput,
            (ErrorKind::NoWindow, _) => io::ErrorKind::Unsupported,
            (ErrorKind::NoRoom, _) => io::ErrorKind::ResourceBusy,
            (ErrorKind::TimedOut, _) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The driver's own allocations and a context or two. More than this is someone else's.
const OVERHEAD_MEMORY: u64 = 1 << 30;
/// The BAR1 that the driver maps for its own channels.
const OVERHEAD_BAR1: u64 = 16 << 20;

fn memory_remedy(requested: u64, free: u64, total: u64, stats: &Stats) -> String {
    let others = total.saturating_sub(free).saturating_sub(stats.allocated);
    if requested > total {
        "ask for a buffer that fits the GPU".into()
    } else if stats.pending_free > 0 {
        format!(
            "{} of dropped buffers wait for the GPU's queued work to end: if no kernel uses a buffer, free it at \
             once with `Buffer::free_now` (`gdrw_buffer_free_now` in C)",
            size(stats.pending_free)
        )
    } else if others > OVERHEAD_MEMORY {
        format!(
            "other processes or libraries hold {}: stop them (see `gdr-window doctor`) or ask for less",
            size(others)
        )
    } else {
        "drop a buffer or ask for less".into()
    }
}

fn file_remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        UnexpectedEof => "check the file's length, the offset and the size of the range",
        StorageFull | QuotaExceeded | WriteZero => "make room on its disk",
        FileTooLarge => "check `ulimit -f` and the file system's limit",
        NotSeekable => "a pipe or a socket has no offsets, so copy it through host memory",
        InvalidInput => "check that this kind of file allows such an offset and length",
        _ if cause.raw_os_error() == Some(libc::EBADF) => "open the file for that kind of access",
        _ => "check the file and its disk",
    }
}

fn pin_remedy(requested: u64, limit: Limit, bar1: &Option<Bar1>, stats: &Stats) -> String {
    let Some(bar1) = bar1.filter(|_| limit == Limit::Bar1) else {
        return format!("drop leases, or {}", limit.remedy());
    };
    let others = bar1
        .total
        .saturating_sub(bar1.free)
        .saturating_sub(stats.mapped);
    let remedy = if bar1.pinnable > OVERHEAD_BAR1 && bar1.free >= requested + Bar1::LEAST_HEADROOM {
        ", so it is fragmented or another limit applies: check `ulimit -l`".into()
    } else if others > OVERHEAD_BAR1 {
        format!(
            ", and other processes hold {}: stop them (see `gdr-window doctor`) or enable Resizable BAR",
            size(others)
        )
    } else {
        ": drop leases or enable Resizable BAR".into()
    };
    format!(
        "BAR1 has {} pinnable of {}{remedy}",
        size(bar1.pinnable),
        size(bar1.total)
    )
}

/// An error from a call that took a value, together with that value, so that nothing is lost.
#[derive(derive_more::Debug, thiserror::Error)]
#[non_exhaustive]
#[debug("{error:?}")]
#[error("{error}")]
pub struct Rejected<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given.
    pub value: T,
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_stopped_midway_is_sorted_by_its_cause() {
        let full = Error::BarFull {
            requested: 65536,
            cause: "refused".into(),
            limit: Limit::OpenFiles,
            bar1: None,
            stats: Box::default(),
        };
        let partial = full.after(5, 9);
        assert!(matches!(partial, Error::Partial { done: 5, .. }));
        assert!(matches!(partial.reason(), Error::BarFull { .. }));
        assert_eq!(partial.kind(), ErrorKind::NoRoom);
        assert_eq!(partial.limit(), Some(Limit::OpenFiles));
        assert_eq!(io::Error::from(partial).kind(), io::ErrorKind::ResourceBusy);
    }

    #[test]
    fn a_lease_that_can_never_fit_is_not_a_lack_of_room() {
        let error = Error::LeaseTooLong {
            len: 2,
            max: 1,
            limit: Limit::Budget,
        };
        assert_eq!(error.kind(), ErrorKind::TooLong);
        assert_eq!(error.limit(), Some(Limit::Budget));
        assert_eq!(Error::Forked.limit(), None);
    }
}
