//! The `SIGSEGV` handler. All that runs in it is async-signal-safe.
//!
//! The program may replace our handler with one that passes faults on to ours, and then we install
//! ours again on top of that. Each installation has an entry point of its own, which knows the
//! action beneath it. So a fault goes down through the program's handlers once, whether they call
//! the handler that they replaced or put it back.
#![allow(unsafe_code)]

use std::{
    array,
    ffi::{c_int, c_void},
    io, iter, mem, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
};

use libc::{SIGSEGV, sigaction, siginfo_t, ucontext_t};

use super::{queue, ranges};

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

macro_rules! entry_points {
    ($($index:literal)*) => { [$(entry_point::<$index>),*] };
}

static ENTRY_POINTS: [Handler; ENTRIES] = entry_points!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
const ENTRIES: usize = 16;

/// The action that each entry point replaced. It is null until that one has been installed.
static REPLACED: [AtomicPtr<Replaced>; ENTRIES] =
    [const { AtomicPtr::new(ptr::null_mut()) }; ENTRIES];
/// The entry point that was installed last.
static LATEST: AtomicUsize = AtomicUsize::new(ENTRIES - 1);

fn replaced_by(entry: usize) -> Option<&'static Replaced> {
    // SAFETY: the pointer is null, or that of a value which is never freed.
    unsafe { REPLACED[entry].load(SeqCst).as_ref() }
}

/// Installs the handler, unless it is in place. The caller holds a lock.
pub(super) fn install() -> io::Result<()> {
    let current = current_action()?;
    if ENTRY_POINTS
        .iter()
        .any(|&entry_point| entry_point as usize == current.sa_sigaction)
    {
        return Ok(());
    }
    let latest = LATEST.load(SeqCst);
    let oldest_first: [usize; ENTRIES] = array::from_fn(|age| (latest + 1 + age) % ENTRIES);
    let is_free = |&entry: &usize| replaced_by(entry).is_none_or(Replaced::is_superseded);
    let entry = oldest_first.into_iter().find(is_free).ok_or_else(|| {
        io::Error::other(format!(
            "the program has replaced our handler with {ENTRIES} different ones"
        ))
    })?;
    let replaced = Replaced::push(current, replaced_by(latest));
    REPLACED[entry].store(ptr::from_ref(replaced).cast_mut(), SeqCst);
    LATEST.store(entry, SeqCst);

    // SAFETY: an action is plain integers. The entry point has the type that the flags name, and
    // what it passes faults to has been set.
    let is_installed = unsafe {
        let mut ours: sigaction = mem::zeroed();
        ours.sa_sigaction = ENTRY_POINTS[entry] as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigfillset(&raw mut ours.sa_mask);
        libc::sigaction(SIGSEGV, &raw const ours, ptr::null_mut()) == 0
    };
    if is_installed {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Returns the address of the instruction that faulted, and a hash of the general registers.
fn state_at_fault(context: &ucontext_t) -> (usize, u64) {
    let machine = &context.uc_mcontext;
    #[cfg(target_arch = "x86_64")]
    let instruction = machine.gregs[libc::REG_RIP as usize] as u64;
    #[cfg(target_arch = "x86_64")]
    let registers = machine.gregs[..libc::REG_RIP as usize]
        .iter()
        .map(|&register| register as u64);
    #[cfg(target_arch = "aarch64")]
    let instruction = machine.pc;
    #[cfg(target_arch = "aarch64")]
    let registers = machine.regs.iter().copied();
    let mix = |hash: u64, register: u64| {
        (hash.rotate_left(5) ^ register).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    };
    (instruction as usize, registers.fold(instruction, mix))
}

extern "C" fn entry_point<const ENTRY: usize>(
    _: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel, or a handler that passes the signal on to us, gives valid pointers.
    unsafe { handle(ENTRY, info, context) }
}

/// # Safety
///
/// The pointers must be those that a handler of `SIGSEGV` was given.
unsafe fn handle(entry: usize, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the caller's promise. `errno` is this thread's own.
    unsafe {
        let errno = *libc::__errno_location();
        // A signal that a program has sent carries no address.
        let is_fault = (*info).si_code > 0;
        let address = (*info).si_addr().addr();
        let (instruction, registers) = state_at_fault(&*context.cast());
        // No slot is executable, so a jump into a mapping would fault for ever.
        let is_ours = is_fault && ranges::is_served(address) && !ranges::is_served(instruction);
        let is_resolved = is_ours && queue::submit_and_wait(address, registers);
        *libc::__errno_location() = errno;
        if !is_resolved {
            Replaced::pass_on(replaced_by(entry), is_fault, info, context);
        }
    }
}

/// Returns the action that is installed now. It is async-signal-safe.
fn current_action() -> io::Result<sigaction> {
    // SAFETY: an action is plain integers, and the call only stores one.
    unsafe {
        let mut action = mem::zeroed();
        let is_read = libc::sigaction(SIGSEGV, ptr::null(), &raw mut action) == 0;
        if is_read {
            Ok(action)
        } else {
            Err(io::Error::last_os_error())
        }
    }
}

/// An action for `SIGSEGV` that ours has replaced, to which it passes the faults that are not its
/// own.
struct Replaced {
    action: sigaction,
    /// Whether the action was for one signal only, and has had it.
    is_spent: AtomicBool,
    /// Whether the program has installed the same function again since. A fault that comes here has
    /// been there.
    is_superseded: AtomicBool,
    /// The action that we replaced before this one.
    earlier: Option<&'static Replaced>,
}

impl Replaced {
    /// Adds an action to the chain. It is never freed, since a handler may be reading it.
    fn push(action: sigaction, earlier: Option<&'static Self>) -> &'static Self {
        for same in
            Self::chain(earlier).filter(|other| other.action.sa_sigaction == action.sa_sigaction)
        {
            same.is_superseded.store(true, SeqCst);
        }
        let earlier = Self::chain(earlier).find(|other| !other.is_superseded());

        Box::leak(Box::new(Self {
            action,
            is_spent: AtomicBool::new(false),
            is_superseded: AtomicBool::new(false),
            earlier,
        }))
    }

    fn chain(first: Option<&'static Self>) -> impl Iterator<Item = &'static Self> {
        iter::successors(first, |replaced| replaced.earlier)
    }

    fn is_superseded(&self) -> bool {
        self.is_superseded.load(SeqCst)
    }

    fn has_flag(&self, flag: c_int) -> bool {
        self.action.sa_flags & flag != 0
    }

    /// Does with a signal what would have been done without the installation of ours that replaced
    /// `first`. It is async-signal-safe.
    ///
    /// # Safety
    ///
    /// The pointers must be those that the handler was given.
    unsafe fn pass_on(
        first: Option<&'static Self>,
        is_fault: bool,
        info: *mut siginfo_t,
        context: *mut c_void,
    ) {
        // The program may have put a handler on top again since we last looked. It has had this
        // signal too.
        let on_top = current_action().map(|action| action.sa_sigaction).ok();
        let next = Self::chain(first).find(|replaced| {
            !replaced.is_superseded() && Some(replaced.action.sa_sigaction) != on_top
        });
        let next = next.filter(|next| {
            !(next.has_flag(libc::SA_RESETHAND) && next.is_spent.swap(true, SeqCst))
        });
        // SAFETY: the caller's promise. The other calls change only what becomes of this signal.
        unsafe {
            match next.map(|next| (next, next.action.sa_sigaction)) {
                Some((_, libc::SIG_IGN)) if !is_fault => {}
                None | Some((_, libc::SIG_IGN | libc::SIG_DFL)) => {
                    // A fault comes again when we return, and then ends the process with its true
                    // address.
                    libc::signal(SIGSEGV, libc::SIG_DFL);
                    if !is_fault {
                        libc::raise(SIGSEGV);
                    }
                }
                Some((next, _)) => next.call(info, context),
            }
        }
    }

    /// Calls the action's function, with the signals blocked that the kernel would have blocked for
    /// it.
    ///
    /// # Safety
    ///
    /// The action must have a function, and the pointers must be those that the handler was given.
    unsafe fn call(&self, info: *mut siginfo_t, context: *mut c_void) {
        type Plain = extern "C" fn(c_int);

        // SAFETY: the caller's promise, and the action's flags give its function's type.
        unsafe {
            let mut own = self.action.sa_mask;
            if !self.has_flag(libc::SA_NODEFER) {
                libc::sigaddset(&raw mut own, SIGSEGV);
            }
            let mut mask = (*context.cast::<ucontext_t>()).uc_sigmask;
            for signal in (1..=64).filter(|&signal| libc::sigismember(&raw const own, signal) == 1)
            {
                libc::sigaddset(&raw mut mask, signal);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
            if self.has_flag(libc::SA_SIGINFO) {
                mem::transmute::<usize, Handler>(self.action.sa_sigaction)(SIGSEGV, info, context);
            } else {
                mem::transmute::<usize, Plain>(self.action.sa_sigaction)(SIGSEGV);
            }
        }
    }
}
