//! The `SIGSEGV` handler. All that runs in it is async-signal-safe.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io, mem, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
};

use libc::{SIGSEGV, sigaction, siginfo_t, sigset_t, ucontext_t};

use super::{queue, ranges};

/// The action that ours replaced. It is null until ours is installed.
static PREVIOUS: AtomicPtr<sigaction> = AtomicPtr::new(ptr::null_mut());
/// Whether that action was for one signal only, and has had it.
static PREVIOUS_IS_SPENT: AtomicBool = AtomicBool::new(false);

fn all_signals() -> sigset_t {
    // SAFETY: a set is plain integers, and the call only fills it.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigfillset(&raw mut signals);
        signals
    }
}

/// Keeps the program's signals off this thread. A fault of its own still ends the process.
pub(super) fn block_asynchronous_signals() {
    // SAFETY: the call changes only this thread's mask.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &all_signals(), ptr::null_mut()) };
}

/// Installs the handler, once for a process and its forked children. The caller holds a lock.
pub(super) fn install() -> io::Result<()> {
    if !PREVIOUS.load(SeqCst).is_null() {
        return Ok(());
    }
    // SAFETY: an action is plain integers. `PREVIOUS` is set before our handler can run, and is never freed.
    unsafe {
        let previous = Box::leak(Box::new(mem::zeroed()));
        let mut ours: sigaction = mem::zeroed();
        ours.sa_sigaction = handle as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        // Another handler must not interrupt the wait: it could touch a mapping, or jump out.
        ours.sa_mask = all_signals();
        if libc::sigaction(SIGSEGV, ptr::null(), previous) == 0 {
            PREVIOUS.store(previous, SeqCst);
            if libc::sigaction(SIGSEGV, &raw const ours, ptr::null_mut()) == 0 {
                return Ok(());
            }
            PREVIOUS.store(ptr::null_mut(), SeqCst);
        }
    }
    Err(io::Error::last_os_error())
}

/// Returns the address of the instruction that faulted, and a hash of the general registers.
fn state_at_fault(context: &ucontext_t) -> (usize, u64) {
    let machine = &context.uc_mcontext;
    #[cfg(target_arch = "x86_64")]
    let (instruction, registers) = {
        let last = libc::REG_RIP as usize;
        (machine.gregs[last] as u64, machine.gregs[..last].iter().map(|&register| register as u64))
    };
    #[cfg(target_arch = "aarch64")]
    let (instruction, registers) = (machine.pc, machine.regs.iter().copied());
    let mix = |hash: u64, register: u64| (hash.rotate_left(5) ^ register).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (instruction as usize, registers.fold(instruction, mix))
}

extern "C" fn handle(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel, or a handler that passes the signal on to us, gives valid pointers. `errno` is
    // this thread's own.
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
            pass_on(is_fault, info, context);
        }
    }
}

/// Does with a signal what would have been done without our handler.
///
/// # Safety
///
/// The pointers must be those that the handler was given.
unsafe fn pass_on(is_fault: bool, info: *mut siginfo_t, context: *mut c_void) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    // SAFETY: `PREVIOUS` was set before the handler was installed, and its flags give its function's type.
    unsafe {
        let previous = &*PREVIOUS.load(SeqCst);
        let has_flag = |flag| previous.sa_flags & flag != 0;
        let is_spent = has_flag(libc::SA_RESETHAND) && PREVIOUS_IS_SPENT.swap(true, SeqCst);
        match if is_spent { libc::SIG_DFL } else { previous.sa_sigaction } {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_IGN | libc::SIG_DFL => {
                // A fault comes again when we return, and then ends the process with its true address.
                libc::signal(SIGSEGV, libc::SIG_DFL);
                if !is_fault {
                    libc::raise(SIGSEGV);
                }
            }
            function => {
                let mut own = previous.sa_mask;
                if !has_flag(libc::SA_NODEFER) {
                    libc::sigaddset(&raw mut own, SIGSEGV);
                }
                let mut mask = (*context.cast::<ucontext_t>()).uc_sigmask;
                for signal in (1..=64).filter(|&signal| libc::sigismember(&raw const own, signal) == 1) {
                    libc::sigaddset(&raw mut mask, signal);
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
                if has_flag(libc::SA_SIGINFO) {
                    mem::transmute::<usize, WithInfo>(function)(SIGSEGV, info, context);
                } else {
                    mem::transmute::<usize, Plain>(function)(SIGSEGV);
                }
            }
        }
    }
}
