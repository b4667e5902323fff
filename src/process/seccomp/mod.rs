//! Reads, and may refuse, the ioctls that a short-lived thread of our own makes to NVIDIA's driver.
//!
//! That thread alone gets a seccomp filter, which reports those ioctls to the thread that started
//! it and allows every other call. The filter ends with its thread.
#![allow(unsafe_code)]

mod trial;

use std::{
    io, mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
    sync::mpsc,
    thread,
};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
};

pub(crate) use self::trial::{Refusal, check_allowed, is_shortage};
use super::BlockedSignals;

/// The type byte of the driver's ioctls.
const DRIVER_IOCTLS: u8 = b'F';

/// What becomes of an ioctl that has been read.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// It goes on to the driver. This needs Linux 5.5.
    Allow,
    /// It fails with `EPERM`, and the driver never sees it.
    Refuse,
}

fn check(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into())
        .filter(|&result| result >= 0)
        .ok_or_else(io::Error::last_os_error)
}

/// Makes this thread's ioctls to the driver wait for an answer through the returned listener.
fn install_filter() -> io::Result<OwnedFd> {
    let step = |code: u32, k: u32, skip_if_false: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let request = mem::offset_of!(libc::seccomp_data, args) + size_of::<u64>();
    let mut steps = [
        step(
            BPF_LD | BPF_W | BPF_ABS,
            mem::offset_of!(libc::seccomp_data, nr) as u32,
            0,
        ),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_ioctl as u32, 4),
        step(BPF_LD | BPF_W | BPF_ABS, request as u32, 0),
        step(BPF_ALU | BPF_AND | BPF_K, 0xFF00, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, u32::from(DRIVER_IOCTLS) << 8, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: each call changes only this thread, and reads no more than the program that it is
    // given. The last one returns a new descriptor.
    unsafe {
        check(libc::prctl(
            libc::PR_SET_NO_NEW_PRIVS,
            1_u64,
            0_u64,
            0_u64,
            0_u64,
        ))?;
        let operation = libc::SECCOMP_SET_MODE_FILTER;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let listener = check(libc::syscall(
            libc::SYS_seccomp,
            operation,
            flags,
            &raw const program,
        ))?;
        Ok(OwnedFd::from_raw_fd(listener as i32))
    }
}

/// Shows one waiting ioctl to `on_ioctl`, and answers it with the verdict.
fn answer(listener: &OwnedFd, on_ioctl: &mut impl FnMut(u8, &[u8]) -> Verdict) -> io::Result<()> {
    // SAFETY: the two seccomp requests take these structs of plain integers. The ioctl's number
    // gives the size of its parameters, and its caller keeps them valid until we answer.
    unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        check(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &raw mut call,
        ))?;
        let [_, request, address, ..] = call.data.args;
        let size = (request >> 16 & 0x3FFF) as usize;
        let parameters = match address as usize {
            0 => &[],
            address => std::slice::from_raw_parts(ptr::with_exposed_provenance(address), size),
        };
        let (error, flags) = match on_ioctl(request as u8, parameters) {
            Verdict::Allow => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Verdict::Refuse => (-libc::EPERM, 0),
        };
        let mut reply = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error,
            flags,
        };
        check(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &raw mut reply,
        ))
        .map(drop)
    }
}

/// Answers ioctls until `running` can be read. Dropping the listener fails any later one.
fn supervise(
    listener: OwnedFd,
    running: &io::PipeReader,
    mut on_ioctl: impl FnMut(u8, &[u8]) -> Verdict,
) -> io::Result<()> {
    loop {
        let mut events = [
            PollFd::new(&listener, PollFlags::IN),
            PollFd::new(running, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut events, None))?;
        if !events[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        // A call that a debugger or a stop signal has interrupted is withdrawn, and comes again.
        match answer(&listener, &mut on_ioctl) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {
                return Err(error);
            }
            _ => {}
        }
    }
}

/// Runs `work` on a new thread. For each of its ioctls to the driver, `on_ioctl` gets the number
/// and the parameters on this thread, and gives the verdict.
///
/// Ask [`check_allowed`] first.
pub(crate) fn watch_ioctls<T: Send>(
    work: impl FnOnce() -> T + Send,
    on_ioctl: impl FnMut(u8, &[u8]) -> Verdict,
) -> io::Result<T> {
    let (running, working) = io::pipe()?;
    let (send_listener, listener) = mpsc::channel();
    thread::scope(|scope| {
        // On the new thread, a signal would end an ioctl while this one is reading its parameters.
        let blocked = BlockedSignals::all();
        let thread = thread::Builder::new()
            .name("gdr-seccomp".into())
            .spawn_scoped(scope, move || {
                _ = send_listener.send(install_filter()?);
                let result = work();
                // A child that was forked meanwhile has the pipe too, so closing it would not be
                // enough.
                _ = io::Write::write(&mut &working, &[0]);
                Ok(result)
            })?;
        drop(blocked);
        let supervised = listener
            .recv()
            .map_or(Ok(()), |listener| supervise(listener, &running, on_ioctl));
        let result = thread
            .join()
            .unwrap_or_else(|_| Err(io::Error::other("the filtered thread panicked")));
        supervised.and(result)
    })
}
