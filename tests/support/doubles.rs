//! Builds the C doubles of libcuda, the kernel driver, libgdrapi and verbs, and runs tests on them.
//!
//! The dynamic linker reads `LD_LIBRARY_PATH` only when a process starts, so a test that needs
//! the doubles runs again in a child process, which also gives it fresh knobs and counters.
//! `tests/doubles/README.md` lists those, and has an example.
#![allow(unsafe_code, reason = "the doubles are controlled through C functions")]

use std::cell::Cell;
use std::ffi::{CStr, CString, OsString, c_char, c_int, c_long, c_uint, c_void};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;
use std::{env, mem, thread};

unsafe extern "C" {
    safe fn alarm(seconds: c_uint) -> c_uint;
    safe fn flock(fd: c_int, operation: c_int) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Tells a child which of its test's runs it is for.
const CHILD_VARIABLE: &str = "DOUBLE_CHILD_RUN";
const STARTED: &str = "double: the test body started";
const FINISHED: &str = "double: the test body finished";

/// Which libraries a process finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// libcuda alone.
    CudaOnly,
    /// libcuda and libgdrapi 2.3.
    Gdrapi23,
    /// libcuda and libgdrapi 2.6.
    Gdrapi26,
    /// libcuda, and the kernel driver of this branch.
    Driver(u32),
}

/// The branches of the kernel driver that the double models.
pub const BRANCHES: [u32; 4] = [525, 550, 570, 580];

impl Setup {
    /// The folders to put in `LD_LIBRARY_PATH`. Builds the doubles if they are out of date.
    pub fn folders(self) -> Vec<PathBuf> {
        let names: &[&str] = match self {
            Self::CudaOnly | Self::Driver(_) => &["cuda"],
            Self::Gdrapi23 => &["cuda", "gdrapi-2.3"],
            Self::Gdrapi26 => &["cuda", "gdrapi-2.6"],
        };
        names.iter().map(|name| built().join(name)).collect()
    }

    /// A value for `LD_LIBRARY_PATH`: the folders, then this process's own path.
    pub fn library_path(self) -> OsString {
        library_path(self.folders())
    }
}

fn library_path(folders: Vec<PathBuf>) -> OsString {
    let own = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let own = env::split_paths(&own).filter(|path| !path.as_os_str().is_empty());
    env::join_paths(folders.into_iter().chain(own)).expect("no folder has a colon")
}

/// The newest branch of the kernel driver, for what does not differ between branches.
pub fn driver() -> Doubles {
    Doubles::new(Setup::Driver(580))
}

/// The newest libgdrapi.
pub fn gdrcopy() -> Doubles {
    Doubles::new(Setup::Gdrapi26)
}

/// The environment of a process that runs against the doubles.
#[derive(Clone, Debug)]
#[must_use]
pub struct Doubles {
    setup: Option<Setup>,
    has_nic: bool,
    knobs: Vec<String>,
    variables: Vec<(String, String)>,
    time_limit: c_uint,
}

impl Doubles {
    /// One GPU like an RTX A4000, with every knob at its default.
    pub fn new(setup: Setup) -> Self {
        let doubles = Self {
            setup: Some(setup),
            ..Self::none()
        };
        let Setup::Driver(branch) = setup else {
            return doubles;
        };
        let library = built().join("cuda/libcuda.so.1");
        doubles.knob("rm_branch", branch.into()).env(
            "LD_PRELOAD",
            library.to_str().expect("the target folder's name is text"),
        )
    }

    /// No doubles, for a test that only needs a process of its own.
    pub fn none() -> Self {
        Self {
            setup: None,
            has_nic: false,
            knobs: Vec::new(),
            variables: Vec::new(),
            time_limit: 300,
        }
    }

    /// Adds the double of libibverbs, librdmacm and libmlx5, which needs their headers to build.
    /// It links to the libcuda double, so [`Self::none`] becomes [`Setup::CudaOnly`].
    pub fn with_nic(self) -> Self {
        Self {
            setup: self.setup.or(Some(Setup::CudaOnly)),
            has_nic: true,
            ..self
        }
    }

    /// Sets a knob from the start of the process.
    pub fn knob(mut self, name: &str, value: i64) -> Self {
        self.knobs.push(format!("{name}={value}"));
        self
    }

    /// Sets an environment variable, such as `CUDA_VISIBLE_DEVICES`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Sets the seconds after which a test body is ended by `SIGALRM`.
    pub fn time_limit(mut self, seconds: u32) -> Self {
        self.time_limit = seconds;
        self
    }

    /// Makes any program run against the doubles.
    pub fn apply<'c>(&self, command: &'c mut Command) -> &'c mut Command {
        if let Some(setup) = self.setup {
            let mut folders = setup.folders();
            folders.extend(self.has_nic.then(|| built_verbs().to_owned()));
            command
                .env("LD_LIBRARY_PATH", library_path(folders))
                .env("DOUBLE_KNOBS", self.knobs.join(","))
                .env_remove("CUDA_VISIBLE_DEVICES");
        }
        command.envs(self.variables.iter().cloned())
    }

    /// Runs `body` in a child process, and panics unless it returns there.
    ///
    /// Call this on the test's own thread, as often as needed. The child repeats the test from
    /// its start, skipping the other bodies, so the code around them must be repeatable.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce()) {
        let Some(child) = self.run_in_child(body) else {
            return;
        };
        let finished = String::from_utf8_lossy(&child.stdout).contains(FINISHED);
        assert!(
            child.status.success() && finished,
            "{}",
            self.report("failed", &child)
        );
    }

    /// Runs `body` like [`Self::run`]. It must leave the doubles with nothing held, nothing shared
    /// with other processes and no rule broken.
    #[track_caller]
    pub fn run_cleanly(&self, body: impl FnOnce()) {
        self.run(|| {
            body();
            assert_clean();
        });
    }

    /// Runs `body` like [`Self::run`], and panics unless the child dies with `message` on its
    /// standard error.
    #[track_caller]
    pub fn run_expecting_death(&self, message: &str, body: impl FnOnce()) {
        let Some(child) = self.run_in_child(body) else {
            return;
        };
        let said = String::from_utf8_lossy(&child.stderr).contains(message);
        let complaint = format!("did not die with {message:?}");
        assert!(
            child.status.code().is_none() && said,
            "{}",
            self.report(&complaint, &child)
        );
    }

    /// Returns the child's output in the parent, and `None` in a child.
    #[track_caller]
    fn run_in_child(&self, body: impl FnOnce()) -> Option<Output> {
        thread_local!(static RUNS: Cell<u32> = const { Cell::new(0) });
        let run = RUNS.replace(RUNS.get() + 1).to_string();

        if let Ok(wanted) = env::var(CHILD_VARIABLE) {
            if wanted == run {
                alarm(self.time_limit);
                println!("{STARTED}");
                body();
                println!("{FINISHED}");
            }
            return None;
        }

        // The test harness names each test's thread after the test.
        let thread = thread::current();
        let test = thread.name().expect("called on the test's own thread");
        let child = self
            .apply(&mut Command::new(
                env::current_exe().expect("the test binary has a path"),
            ))
            .args([
                test,
                "--exact",
                "--include-ignored",
                "--nocapture",
                "--test-threads=1",
            ])
            .env(CHILD_VARIABLE, run)
            .stdin(Stdio::null())
            .output()
            .expect("the test binary starts");
        let started = String::from_utf8_lossy(&child.stdout).contains(STARTED);
        assert!(
            started,
            "{}",
            self.report(&format!("did not run `{test}`"), &child)
        );
        Some(child)
    }

    fn report(&self, complaint: &str, child: &Output) -> String {
        format!(
            "the child {complaint} ({})\n{self:?}\n--- stdout\n{}--- stderr\n{}",
            child.status,
            String::from_utf8_lossy(&child.stdout),
            String::from_utf8_lossy(&child.stderr),
        )
    }
}

/// Whether this is a test body that runs against the doubles, and not on a real GPU.
pub fn are_in_use() -> bool {
    env::var_os("DOUBLE_KNOBS").is_some()
}

/// Turns a knob, from within a test body. Panics if there is none of that name.
#[track_caller]
pub fn set(name: &str, value: i64) {
    type Set = unsafe extern "C" fn(*const c_char, c_long) -> c_int;
    let c_name = CString::new(name).expect("a name has no NUL");
    // SAFETY: `double.h` declares the function with this type, and it only reads the string.
    let result = unsafe {
        mem::transmute::<*mut c_void, Set>(control(c"double_set"))(c_name.as_ptr(), value)
    };
    assert_eq!(result, 0, "the doubles have no knob `{name}`");
}

/// Reads a counter, from within a test body. Panics if there is none of that name.
#[track_caller]
pub fn count(name: &str) -> u64 {
    type Count = unsafe extern "C" fn(*const c_char) -> c_long;
    let c_name = CString::new(name).expect("a name has no NUL");
    // SAFETY: `double.h` declares the function with this type, and it only reads the string.
    let result =
        unsafe { mem::transmute::<*mut c_void, Count>(control(c"double_count"))(c_name.as_ptr()) };
    let Ok(value) = u64::try_from(result) else {
        panic!("the doubles have no counter `{name}`")
    };
    value
}

/// Makes the `nth` call of `function` from now return `code`, once. The next call is number 1.
#[track_caller]
pub fn fail(function: &str, nth: i64, code: i64) {
    set(&format!("code.{function}"), code);
    set(&format!("times.{function}"), 1);
    set(&format!("fail.{function}"), nth);
}

/// What the process still holds of the doubles, and its broken rules, by counter.
pub fn left() -> Vec<(String, u64)> {
    let names = [
        "violations",
        "allocations",
        "device_bytes",
        "handles",
        "reservations",
        "segments",
        "streams",
        "modules",
        "events",
        "host_locked_bytes",
        "gdr_connections",
        "pins",
        "mappings",
        "rm_clients",
        "rm_objects",
        "rm_grants",
        "rm_maps",
        "rm_windows",
        "nic_ids",
        "nic_channels",
        "nic_domains",
        "nic_cqs",
        "nic_qps",
        "nic_regions",
    ];
    let names = names
        .map(String::from)
        .into_iter()
        .chain((0..8).map(|gpu| format!("retains.{gpu}")));
    names
        .map(|name| (name.clone(), count(&name)))
        .filter(|(_, value)| *value > 0)
        .collect()
}

/// Panics if anything is [`left`].
#[track_caller]
pub fn assert_clean() {
    // Memory that waited for queued work is freed by a thread, which may hold the context a little
    // longer.
    for _ in (0..5000).take_while(|_| !left().is_empty()) {
        thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(left(), [], "the doubles are not clean");
}

/// Finds one of the libcuda double's control functions. The library is never unloaded.
#[track_caller]
fn control(name: &CStr) -> *mut c_void {
    const RTLD_NOW: c_int = 2;
    assert!(
        env::var_os(CHILD_VARIABLE).is_some(),
        "only a test body can control the doubles"
    );
    // SAFETY: the name is a C string. In a child it is the double, which any process may load.
    let library = unsafe { dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW) };
    assert!(!library.is_null(), "the libcuda double does not load");
    // SAFETY: `library` is an open handle, and the name is a C string.
    let function = unsafe { dlsym(library, name.as_ptr()) };
    assert!(!function.is_null(), "libcuda.so.1 is not the double");
    function
}

const FLAGS: &[&str] = &[
    "-std=c11",
    "-D_GNU_SOURCE",
    "-O1",
    "-g",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    "-Wl,-z,defs,-z,nodelete,-Bsymbolic",
];

/// The folder of the built doubles, apart from that of verbs.
fn built() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| build_once(&["common", "cuda", "rm", "gdrapi"], build))
}

/// The folder of the built verbs double.
fn built_verbs() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let libcuda = built().join("cuda/libcuda.so.1");
        build_once(&["common", "verbs"], |folder| {
            compile(&["verbs"], folder, "libibverbs.so.1", &[libcuda.into()]);
            for name in ["librdmacm.so.1", "libmlx5.so.1"] {
                symlink("libibverbs.so.1", folder.join(name)).expect("the link is new");
            }
        })
    })
}

/// Returns a folder that `build` has filled. Its name is a hash of the sources of `parts`.
fn build_once(parts: &[&str], build: impl FnOnce(&Path)) -> PathBuf {
    const LOCK_EX: c_int = 2;
    let mut hasher = DefaultHasher::new();
    FLAGS.hash(&mut hasher);
    for file in parts.iter().flat_map(|part| sources(part)) {
        fs::read(file)
            .expect("the source is readable")
            .hash(&mut hasher);
    }
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR")).join("doubles");
    let folder = parent.join(format!("{:016x}", hasher.finish()));
    if folder.exists() {
        return folder;
    }

    // One process builds while the others wait. The folder appears whole or not at all.
    fs::create_dir_all(&parent).expect("the target folder is writable");
    let lock = File::create(parent.join("lock")).expect("the target folder is writable");
    assert_eq!(
        flock(lock.as_raw_fd(), LOCK_EX),
        0,
        "cannot lock {}",
        parent.display()
    );
    if !folder.exists() {
        let partial = parent.join("partial");
        if partial.exists() {
            fs::remove_dir_all(&partial).expect("an interrupted build can be removed");
        }
        build(&partial);
        fs::rename(partial, &folder).expect("the finished build moves into place");
    }
    folder
}

fn build(folder: &Path) {
    let libcuda = compile(
        &["cuda", "rm"],
        &folder.join("cuda"),
        "libcuda.so.1",
        &["-ldl".into()],
    );
    symlink("libcuda.so.1", folder.join("cuda/libcuda.so")).expect("the link is new");
    for minor in [3, 6] {
        let extra = [
            format!("-DGDRAPI_MINOR={minor}").into(),
            libcuda.clone().into(),
        ];
        compile(
            &["gdrapi"],
            &folder.join(format!("gdrapi-2.{minor}")),
            "libgdrapi.so.2",
            &extra,
        );
    }
}

fn compile(parts: &[&str], folder: &Path, soname: &str, extra: &[OsString]) -> PathBuf {
    fs::create_dir_all(folder).expect("the target folder is writable");
    let library = folder.join(soname);
    let files = ["common"]
        .iter()
        .chain(parts)
        .flat_map(|part| sources(part));
    let output = Command::new("cc")
        .args(FLAGS)
        .arg(format!("-Wl,-soname,{soname}"))
        .arg("-o")
        .arg(&library)
        .args(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")))
        .args(extra)
        .output()
        .expect("the doubles need a C compiler named `cc`");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "cannot build {soname}:\n{errors}");
    library
}

fn sources(part: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/doubles")
        .join(part);
    let entries = fs::read_dir(folder).expect("the doubles' sources are in the package");
    let mut files: Vec<_> = entries
        .map(|entry| entry.expect("a readable folder").path())
        .collect();
    files.sort();
    files
}
