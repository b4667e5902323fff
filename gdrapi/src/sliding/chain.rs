//! The actions for `SIGSEGV` that ours has replaced, to which it passes the faults that are not its own.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io, iter, mem, ptr,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use libc::{SIGSEGV, sigaction, siginfo_t, ucontext_t};

/// Returns the action that is installed now. It is async-signal-safe.
pub(super) fn current_action() -> io::Result<sigaction> {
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

pub(super) struct Replaced {
    action: sigaction,
    /// Whether the action was for one signal only, and has had it.
    is_spent: AtomicBool,
    /// Whether the program has installed the same function again since. A fault that comes here has been there.
    is_superseded: AtomicBool,
    /// The action that we replaced before this one.
    earlier: Option<&'static Replaced>,
}

impl Replaced {
    /// Adds an action to the chain. It is never freed, since a handler may be reading it.
    pub(super) fn push(action: sigaction, earlier: Option<&'static Self>) -> &'static Self {
        for same in
            Self::chain(earlier).filter(|other| other.action.sa_sigaction == action.sa_sigaction)
        {
            same.is_superseded.store(true, SeqCst);
        }
        let earlier = Self::chain(earlier).find(|other| !other.is_superseded());
        let (is_spent, is_superseded) = Default::default();
        Box::leak(Box::new(Self {
            action,
            is_spent,
            is_superseded,
            earlier,
        }))
    }

    fn chain(first: Option<&'static Self>) -> impl Iterator<Item = &'static Self> {
        iter::successors(first, |replaced| replaced.earlier)
    }

    pub(super) fn is_superseded(&self) -> bool {
        self.is_superseded.load(SeqCst)
    }

    fn has_flag(&self, flag: c_int) -> bool {
        self.action.sa_flags & flag != 0
    }

    /// Does with a signal what would have been done without the installation of ours that replaced `first`. It is
    /// async-signal-safe.
    ///
    /// # Safety
    ///
    /// The pointers must be those that the handler was given.
    pub(super) unsafe fn pass_on(
        first: Option<&'static Self>,
        is_fault: bool,
        info: *mut siginfo_t,
        context: *mut c_void,
    ) {
        // The program may have put a handler on top again since we last looked. It has had this signal too.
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
                    // A fault comes again when we return, and then ends the process with its true address.
                    libc::signal(SIGSEGV, libc::SIG_DFL);
                    if !is_fault {
                        libc::raise(SIGSEGV);
                    }
                }
                Some((next, _)) => next.call(info, context),
            }
        }
    }

    /// Calls the action's function, with the signals blocked that the kernel would have blocked for it.
    ///
    /// # Safety
    ///
    /// The action must have a function, and the pointers must be those that the handler was given.
    unsafe fn call(&self, info: *mut siginfo_t, context: *mut c_void) {
        type Plain = extern "C" fn(c_int);
        type WithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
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
                mem::transmute::<usize, WithInfo>(self.action.sa_sigaction)(SIGSEGV, info, context);
            } else {
                mem::transmute::<usize, Plain>(self.action.sa_sigaction)(SIGSEGV);
            }
        }
    }
}
