//! Reads the parameters of one kind of ioctl, as a short-lived thread of our own makes it.
//!
//! That thread alone gets a seccomp filter, which reports the ioctl to the thread that started it and
//! allows every other call. The filter ends with its thread.
#![allow(unsafe_code)]

use std::{
    fs, io, mem,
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

/// Whether this thread is under a seccomp filter already.
///
/// Such a filter may kill the process for any call that it does not expect, even for the `prctl` that
/// asks about filters. So this reads a file.
pub(crate) fn has_filter() -> io::Result<bool> {
    let status = fs::read("/proc/thread-self/status")?;
    Ok(!status.split(|&byte| byte == b'\n').any(|line| line == b"Seccomp:\t0"))
}

fn check(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into()).filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

/// Makes this thread's ioctls of one type and number wait for an answer through the returned listener.
fn install_filter(ioctl: u16) -> io::Result<OwnedFd> {
    let step = |code: u32, k: u32, skip_if_false: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let request = mem::offset_of!(libc::seccomp_data, args) + size_of::<u64>();
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_ioctl as u32, 4),
        step(BPF_LD | BPF_W | BPF_ABS, request as u32, 0),
        step(BPF_ALU | BPF_AND | BPF_K, u16::MAX.into(), 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, ioctl.into(), 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: each call changes only this thread, and reads no more than the set or the program that it
    // is given. The last one returns a new descriptor.
    unsafe {
        // A signal would end the ioctl while the other thread is reading its parameters.
        let mut signals = mem::zeroed();
        libc::sigfillset(&raw mut signals);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, ptr::null_mut());
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64))?;
        let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        let listener = check(libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program))?;
        Ok(OwnedFd::from_raw_fd(listener as i32))
    }
}

/// Shows one waiting ioctl's parameters to `on_ioctl`, and lets the call go on.
fn answer(listener: &OwnedFd, on_ioctl: &mut impl FnMut(&[u8])) -> io::Result<()> {
    // SAFETY: the two seccomp requests take these structs of plain integers. The ioctl's number gives
    // the size of its parameters, and its caller keeps them valid until we let it go on.
    unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        check(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call))?;
        let [_, request, address, ..] = call.data.args;
        if address != 0 {
            let size = (request >> 16 & 0x3FFF) as usize;
            on_ioctl(std::slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), size));
        }
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        check(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply)).map(drop)
    }
}

/// Answers ioctls until `running` can be read. Dropping the listener fails any later one.
fn supervise(listener: OwnedFd, running: &io::PipeReader, mut on_ioctl: impl FnMut(&[u8])) -> io::Result<()> {
    loop {
        let mut events = [PollFd::new(&listener, PollFlags::IN), PollFd::new(running, PollFlags::IN)];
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

/// Runs `work` on a new thread. Before each of its ioctls whose type and number are `ioctl` goes
/// ahead, `on_ioctl` sees the parameters on this thread. It needs Linux 5.5.
///
/// Ask [`has_filter`] first.
pub(crate) fn watch_ioctls<T: Send>(
    ioctl: u16,
    work: impl FnOnce() -> T + Send,
    on_ioctl: impl FnMut(&[u8]),
) -> io::Result<T> {
    let ((running, working), (send_listener, listener)) = (io::pipe()?, mpsc::channel());
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("gdr-seccomp".into()).spawn_scoped(scope, move || {
            _ = send_listener.send(install_filter(ioctl)?);
            let result = work();
            // A child that was forked meanwhile has the pipe too, so closing it would not be enough.
            _ = io::Write::write(&mut &working, &[0]);
            Ok(result)
        })?;
        let supervised = listener.recv().map_or(Ok(()), |listener| supervise(listener, &running, on_ioctl));
        let result = thread.join().unwrap_or_else(|_| Err(io::Error::other("the filtered thread panicked")));
        supervised.and(result)
    })
}
