//! Finds out whether a thread may install our filter, at no risk to the process.
//!
//! A filter that the thread is under already may kill for any call that it does not expect, and
//! nothing tells what it would do. So a short-lived child process, which inherits that filter,
//! makes the calls first.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    fs, io,
    os::fd::IntoRawFd,
    ptr,
};

use memmap2::MmapOptions;
use rustix::{
    io::retry_on_intr,
    process::{Pid, Resource, WaitOptions, getrlimit, waitpid},
};

use super::{check, install_filter};
use crate::process::{BlockedSignals, spawn_thread};

/// From this version of Linux, a core dump spares the other processes that share the memory.
const DUMPS_ONE_PROCESS: (u32, u32) = (5, 16);
/// From this version, a fork leaves the parent every page that a device has pinned. From 5.9, that
/// is so for all but hugetlb pages.
const FORK_KEEPS_PINNED_PAGES: (u32, u32) = (5, 12);
const TRIAL_STACK: usize = 256 << 10;

/// Why a thread cannot have our filter.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(
        "installing a seccomp filter with a listener fails here, as it does under gVisor: {}",
        io::Error::from_raw_os_error(*.0)
    )]
    Failed(i32),
    #[error("the process is under a seccomp filter that would kill it for installing another")]
    Killed,
    #[error(
        "the process is under a seccomp filter, and this Linux is too old to try safely whether that allows \
         another; set GDR_WINDOW_SECCOMP=force if it allows `prctl` and `seccomp`, as Docker's default does"
    )]
    Untried,
}

/// The lines of `/proc/thread-self/status` that matter here. Each is `None` if Linux does not tell.
struct Status {
    mode: Option<u64>,
    /// Linux counts a thread's filters from 5.9 on.
    filters: Option<u64>,
    hugetlb_kib: Option<u64>,
}

impl Status {
    /// This reads a file, since a filter may kill even for the `prctl` that asks about filters.
    fn read() -> io::Result<Self> {
        let text = match fs::read("/proc/thread-self/status") {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if is_shortage(&error) => return Err(error),
            Err(_) => String::new(),
        };
        let number = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name))?;
            value.split_whitespace().next()?.parse().ok()
        };
        Ok(Self {
            mode: number("Seccomp:"),
            filters: number("Seccomp_filters:"),
            hugetlb_kib: number("HugetlbPages:"),
        })
    }
}

/// Whether an error is a lack of descriptors, threads or memory, which may pass.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM)
    )
}

/// Makes the system calls that are particular to a lookup. It allocates nothing and takes no lock.
fn install_and_use_filter() -> io::Result<()> {
    let listener = install_filter()?.into_raw_fd();
    let requests = [
        libc::SECCOMP_IOCTL_NOTIF_RECV,
        libc::SECCOMP_IOCTL_NOTIF_SEND,
    ];
    // SAFETY: with a null pointer each request fails at once, and the listener is ours to close.
    unsafe {
        // Before Linux 5.5, a request to receive waits before it looks at its pointer.
        for request in &requests[usize::from(linux_version() < (5, 5))..] {
            libc::syscall(libc::SYS_ioctl, listener, *request, ptr::null::<u8>());
        }
        libc::syscall(libc::SYS_close, listener);
    }
    Ok(())
}

fn linux_version() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_str().unwrap_or_default();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|text| text.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// What the child is told.
struct Child {
    core_limit: libc::rlimit64,
    shares_memory: bool,
}

impl Child {
    fn run(&self) -> io::Result<()> {
        // SAFETY: both calls change only this process, and the first reads only the limit. Being
        // dumpable is a property of the memory, so it is changed only in a copy.
        unsafe {
            let limit = &raw const self.core_limit;
            let old = ptr::null_mut::<libc::rlimit64>();
            check(libc::syscall(
                libc::SYS_prlimit64,
                0,
                libc::RLIMIT_CORE,
                limit,
                old,
            ))?;
            if !self.shares_memory {
                check(libc::prctl(
                    libc::PR_SET_DUMPABLE,
                    0_u64,
                    0_u64,
                    0_u64,
                    0_u64,
                ))?;
            }
        }
        install_and_use_filter()
    }

    /// Returns the exit status, which is zero or an errno.
    extern "C" fn main(child: *mut c_void) -> c_int {
        // SAFETY: the argument is a `Child`, whose owner is suspended until this process ends.
        let outcome = unsafe { &*child.cast::<Self>() }.run();
        outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0)
    }
}

/// Runs the trial in a child process. The child has no exit signal, so the program gets no
/// `SIGCHLD`, and its own `wait` does not see the child.
fn try_in_child(status: &Status) -> io::Result<Result<(), Refusal>> {
    let version = linux_version();
    // A limit of one byte stops a dump to a file, and also one to a program, which a limit of zero
    // does not.
    let hard_limit = getrlimit(Resource::Core).maximum.unwrap_or(u64::MAX);
    let core_limit = libc::rlimit64 {
        rlim_cur: hard_limit.min(1),
        rlim_max: hard_limit,
    };
    let shares_memory = version >= DUMPS_ONE_PROCESS && hard_limit > 0;
    // In an older fork, the parent's next store to a pinned page would move it away from the
    // device.
    let may_copy = version >= FORK_KEEPS_PINNED_PAGES
        || (status.filters.is_some() && status.hugetlb_kib == Some(0));
    if !shares_memory && !may_copy {
        return Ok(Err(Refusal::Untried));
    }

    let mut child = Child {
        core_limit,
        shares_memory,
    };
    let mut stack = MmapOptions::new().len(TRIAL_STACK).stack().map_anon()?;
    let flags = libc::CLONE_VFORK | if shares_memory { libc::CLONE_VM } else { 0 };
    // SAFETY: the child has a stack of its own, and makes only system calls. It runs none of the
    // program's signal handlers, since it inherits the mask. This thread is suspended until the
    // child has ended.
    let started = unsafe {
        let _blocked = BlockedSignals::all();
        let top = stack.as_mut_ptr_range().end;
        check(libc::clone(
            Child::main,
            top.cast(),
            flags,
            (&raw mut child).cast(),
        ))
    };
    let pid = Pid::from_raw(started? as i32);
    let options = WaitOptions::from_bits_retain(libc::__WCLONE as u32);
    let ended = retry_on_intr(|| waitpid(pid, options))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(Ok(())),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        None => Ok(Err(Refusal::Killed)),
    }
}

fn try_on_thread() -> io::Result<()> {
    let thread = spawn_thread("gdr-seccomp", TRIAL_STACK, install_and_use_filter)?;
    thread
        .join()
        .unwrap_or_else(|_| Err(io::Error::other("the filtered thread panicked")))
}

/// Says whether threads that this one starts may install our filter. With `trusts_filter`, a filter
/// that the thread is under is taken not to kill. An error is a shortage, and leaves the question
/// open.
pub(crate) fn check_allowed(trusts_filter: bool) -> io::Result<Result<(), Refusal>> {
    thread_local! {
        /// How many filters the thread had at its last trial, and the outcome. Filters are only
        /// ever added.
        static LAST_TRIAL: Cell<Option<(u64, Result<(), Refusal>)>> = const { Cell::new(None) };
    }
    let status = Status::read()?;
    if let Some((_, outcome)) = LAST_TRIAL
        .get()
        .filter(|&(filters, _)| status.filters == Some(filters))
    {
        return Ok(outcome);
    }
    let is_harmless = trusts_filter || status.mode == Some(0);
    let outcome = match if is_harmless {
        try_on_thread().map(Ok)
    } else {
        try_in_child(&status)
    } {
        Ok(outcome) => outcome,
        Err(error) if is_shortage(&error) => return Err(error),
        Err(error) => Err(Refusal::Failed(error.raw_os_error().unwrap_or(libc::EIO))),
    };
    LAST_TRIAL.set(status.filters.map(|filters| (filters, outcome)));
    Ok(outcome)
}
