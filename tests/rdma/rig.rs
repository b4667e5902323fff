//! Buffers with known bytes, and the two processes of a test.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    process::{Child, ChildStdout, Command, Stdio},
    thread,
    time::Duration,
};

use gdr_window::{
    Buffer, Gpu, MIB,
    rdma::{Options, Receiver},
    sim::Sim,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::doubles::Doubles;

/// An emulated guest on a busy machine can stand still for many seconds.
pub const TIMEOUT: Duration = Duration::from_secs(120);
const MARGIN: u64 = 4096;
const MARK: u8 = 0xEE;
const ROLE: &str = "GDR_TEST_ROLE";
const READY: &str = "ready for the sender";

/// The guest's own address. Anywhere else it would be a stranger's, so this fails there.
pub fn address(port: u16) -> SocketAddr {
    let device = fs::read_to_string("/sys/class/infiniband/rxe0/parent");
    assert!(
        device.is_ok_and(|name| name.trim() == "rd0"),
        "this is not the guest of .ci/rdma"
    );
    (Ipv4Addr::new(192, 0, 2, 1), port).into()
}

pub fn options() -> Options {
    Options::new().timeout(TIMEOUT)
}

/// Signals this process through the calling thread, so that the thread goes no further. With
/// `kill`, the kernel may give `SIGSTOP` to another thread, and this one runs on until that one is
/// scheduled.
pub fn raise(signal: Signal) {
    signal_hook::low_level::raise(signal.as_raw()).unwrap();
}

/// Runs `body` in a process of its own, where no other test's pins or descriptors are counted.
pub fn alone(body: impl FnOnce()) {
    Doubles::none().time_limit(600).run(body);
}

/// What the kernel has pinned for this process's registrations, in KiB. Call it only under
/// [`alone`] or [`apart`].
pub fn vm_pin() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))
        .unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// Bytes that differ with every position. `range` starts at a multiple of 8.
pub fn bytes(range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start).next_multiple_of(8) as usize];
    for (word, index) in bytes
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(range.start / 8 + 1..)
    {
        *word = index.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes();
    }
    bytes.truncate((range.end - range.start) as usize);
    bytes
}

fn chunks(len: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len)
        .step_by(MIB as usize)
        .map(move |at| at..len.min(at + MIB))
}

/// One side's GPU, and a range with marked bytes on either side.
pub struct Side {
    pub sim: Sim,
    pub gpu: Gpu,
    pub buffer: Buffer,
    pub range: Range<u64>,
}

impl Side {
    pub fn new(budget: u64, offset: u64, len: u64) -> Self {
        Self::on(Sim::new().unwrap(), budget, offset, len)
    }

    pub fn on(sim: Sim, budget: u64, offset: u64, len: u64) -> Self {
        let gpu = Gpu::builder().sim(&sim).budget(budget).open().unwrap();
        let buffer = gpu.alloc(offset + len + MARGIN).unwrap();
        sim.write(buffer.device_ptr(), &vec![MARK; offset as usize])
            .unwrap();
        sim.write(buffer.device_ptr() + offset + len, &[MARK; MARGIN as usize])
            .unwrap();
        Self {
            sim,
            gpu,
            buffer,
            range: offset..offset + len,
        }
    }

    pub fn filled(self) -> Self {
        for chunk in chunks(self.range.end - self.range.start) {
            self.sim
                .write(
                    self.buffer.device_ptr() + self.range.start + chunk.start,
                    &bytes(chunk),
                )
                .unwrap();
        }
        self
    }

    fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        let mut out = vec![0; len as usize];
        self.sim
            .read(self.buffer.device_ptr() + offset, &mut out)
            .unwrap();
        out
    }

    /// Checks the first `len` bytes of the range, and the marks.
    pub fn check(&self, len: u64) {
        for chunk in chunks(len) {
            let found = self.read(self.range.start + chunk.start, chunk.end - chunk.start);
            assert!(found == bytes(chunk.clone()), "{chunk:?} is wrong");
        }
        let marks = [
            self.read(0, self.range.start),
            self.read(self.range.end, MARGIN),
        ];
        assert!(
            marks.concat().iter().all(|&byte| byte == MARK),
            "a byte outside the range has changed"
        );
    }

    /// For when the connection has gone.
    pub fn check_released(&self) {
        let stats = self.gpu.stats();
        assert!(self.sim.counts().peak_pinned <= stats.budget, "{stats}");
        assert_eq!(
            (stats.mapped, self.sim.counts().pinned, vm_pin()),
            (0, 0, 0),
            "{stats}"
        );
    }

    /// Listens, lets the sender's process start, and accepts it.
    pub fn accept(&self, options: Options, port: u16) -> Receiver {
        let listener = options.listen(&self.gpu, address(port)).unwrap();
        println!("{READY}");
        listener.accept(TIMEOUT).unwrap()
    }
}

/// A process of ours, which does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A command that runs the calling test again. The test harness names each test's thread after it.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(thread::current().name().unwrap());
    command.args(["--exact", "--ignored", "--nocapture"]);
    command
}

/// This test again, in a process that plays one side.
pub struct Player {
    process: Process,
    output: BufReader<ChildStdout>,
}

impl Player {
    fn start(role: &str) -> Self {
        let mut command = this_test();
        command.env(ROLE, role).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            output: BufReader::new(child.stdout.take().unwrap()),
            process: Process(child),
        }
    }

    pub fn expect_success(mut self) {
        let mut output = String::new();
        self.output.read_to_string(&mut output).unwrap();
        assert!(
            self.process.0.wait().unwrap().success() && output.contains(" 1 passed"),
            "{output}"
        );
    }
}

/// Runs each side of this test in a process of its own. In the first process it returns the two,
/// the receiver first; in those, it plays the side and returns `None`.
pub fn apart(receiver: impl FnOnce(), sender: impl FnOnce()) -> Option<[Player; 2]> {
    match env::var(ROLE).as_deref() {
        Ok("receiver") => receiver(),
        Ok(_) => sender(),
        Err(_) => {
            let mut first = Player::start("receiver");
            let mut lines = first.output.by_ref().lines();
            assert!(
                lines.any(|line| line.unwrap().contains(READY)),
                "the receiver did not listen"
            );
            return Some([first, Player::start("sender")]);
        }
    }
    None
}

/// `apart`, where both sides must pass.
pub fn both(receiver: impl FnOnce(), sender: impl FnOnce()) {
    apart(receiver, sender)
        .into_iter()
        .flatten()
        .for_each(Player::expect_success);
}
