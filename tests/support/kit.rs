//! Small tools that many tests share.

use std::{
    fmt::Debug,
    fs::File,
    io,
    os::unix::fs::FileExt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use gdr_window::{
    Buffer, Error, Gpu, GpuBuilder, KIB, Route,
    nic::{Piece, Registrar, Registration},
    sim::Sim,
};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

/// The page of a small aperture.
pub const PAGE: u64 = 64 * KIB;
/// Long enough that two workers feed the engine themselves, through their own staging buffers.
pub const STAGED: u64 = 13 << 20;

/// Bytes that differ with `seed`, and repeat at no power of two.
pub fn pattern(seed: u8, len: u64) -> Vec<u8> {
    let period: Vec<u8> = (0..65_521_u32)
        .map(|at| (at.wrapping_mul(0x9E37_79B9) >> 24) as u8 ^ seed)
        .collect();
    let mut bytes = period.repeat((len as usize).div_ceil(period.len()));
    bytes.truncate(len as usize);
    bytes
}

#[track_caller]
pub fn read(buffer: &Buffer, route: Route, offset: u64, len: u64) -> Vec<u8> {
    let mut out = vec![0; len as usize];
    buffer.read_via(route, offset, &mut out).unwrap();
    out
}

/// A temporary file with these bytes, whose position is at its start.
pub fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

pub fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// Writes by `route`, and checks the bytes both by it and by the engine.
#[track_caller]
pub fn round_trip(buffer: &Buffer, route: Route, offset: u64, len: u64) {
    let bytes = pattern(!read(buffer, Route::Engine, offset, 1)[0], len);
    buffer.write_via(route, offset, &bytes).unwrap();
    assert!(
        read(buffer, Route::Engine, offset, len) == bytes,
        "{route} wrote wrong bytes"
    );
    assert!(
        read(buffer, route, offset, len) == bytes,
        "{route} read wrong bytes"
    );
}

/// A simulated GPU that copies through the window, keeps idle slots, and does not wait.
pub fn windowed(sim: &Sim) -> GpuBuilder {
    Gpu::builder()
        .sim(sim)
        .route(Route::Window)
        .idle_timeout(None)
        .timeout(Duration::ZERO)
}

/// The error of a call that must fail with all of `words` in its message.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T, impl Into<Error>>, words: &[&str]) -> Error {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{words:?} are not all in: {error}"
    );
    error
}

/// Waits for something that another thread is to bring about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "it never came true that {what}"
        );
        thread::sleep(Duration::from_millis(1));
    }
}

/// Lowers a limit of this process, as `ulimit` would.
pub fn limit(resource: Resource, value: u64) {
    setrlimit(
        resource,
        Rlimit {
            current: Some(value),
            ..getrlimit(resource)
        },
    )
    .unwrap();
}

struct Calling<F>(F);

impl<F: Fn(&Piece) -> io::Result<Registration> + Send + Sync + 'static> Registrar for Calling<F> {
    fn register(&self, piece: &Piece) -> io::Result<Registration> {
        self.0(piece)
    }
}

/// A registrar made of a closure.
pub fn registrar(
    register: impl Fn(&Piece) -> io::Result<Registration> + Send + Sync + 'static,
) -> Arc<dyn Registrar> {
    Arc::new(Calling(register))
}

/// A registrar that always succeeds, with the keys 1 and 2.
pub fn sound_nic() -> Arc<dyn Registrar> {
    registrar(|piece| Ok(Registration::new(piece.address(), 1, 2, ())))
}

/// A forked child.
#[must_use]
pub struct Forked(Pid);

impl Forked {
    /// Runs `body` in a forked child, which drops what `body` owns; so does the parent, at once.
    /// Use it only where no other test runs in the process.
    pub fn run(body: impl FnOnce()) -> Self {
        // SAFETY: no other test holds a lock that the child needs, and the child never returns.
        unsafe {
            let Some(child) = Pid::from_raw(libc::fork()) else {
                libc::alarm(120);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into())
            };
            Self(child)
        }
    }

    /// Waits for it, and says whether `body` returned.
    #[must_use]
    pub fn succeeded(self) -> bool {
        waitpid(Some(self.0), WaitOptions::empty())
            .unwrap()
            .unwrap()
            .1
            .exit_status()
            == Some(0)
    }
}
