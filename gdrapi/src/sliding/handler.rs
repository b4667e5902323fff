//! The `SIGSEGV` handler. All that runs in it is async-signal-safe.
//!
//! The program may replace our handler with one that passes faults on to ours, and then we install ours again on top
//! of that. Each installation has an entry point of its own, which knows the action beneath it. So a fault goes down
//! through the program's handlers once, whether they call the handler that they replaced or put it back.
#![allow(unsafe_code)]

use std::{
    array,
    ffi::{c_int, c_void},
    io, mem, ptr,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst},
};

use libc::{SIGSEGV, sigaction, siginfo_t, ucontext_t};

use super::{
    chain::{Replaced, current_action},
    queue, ranges,
};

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
    REPLACED[entry].store(
        ptr::from_ref(Replaced::push(current, replaced_by(latest))).cast_mut(),
        SeqCst,
    );
    LATEST.store(entry, SeqCst);

    // SAFETY: an action is plain integers. The entry point has the type that the flags name, and what it passes
    // faults to has been set.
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
    let (instruction, registers) = {
        let last = libc::REG_RIP as usize;
        (
            machine.gregs[last] as u64,
            machine.gregs[..last]
                .iter()
                .map(|&register| register as u64),
        )
    };
    #[cfg(target_arch = "aarch64")]
    let (instruction, registers) = (machine.pc, machine.regs.iter().copied());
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
        let (is_fault, address) = ((*info).si_code > 0, (*info).si_addr().addr());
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
