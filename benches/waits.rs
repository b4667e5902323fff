//! How late a wait for a kernel returns, by `Lease::wait_u32` and by `cuStreamSynchronize`, which
//! is what `cudaStreamSynchronize` calls.
//!
//! A kernel runs for a set time, and then sets a flag and ends. A second thread polls that flag
//! without a pause. The delay is the time from when that thread sees the flag until the wait
//! returns.
//!
//! It needs a real GPU: `GDR_WINDOW_DEVICE=0 cargo bench --bench waits`. Its last kernel crashes on
//! purpose.

mod common;
#[path = "../tests/support/cuda.rs"]
mod cuda;

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use common::{Result, cpu_seconds, spread};
use cuda::{Context, address};
use gdr_window::{ErrorKind, Lease};

/// `step` runs for `nanos`, stores `value` to the flag, and then stores to `last`.
const PTX: &std::ffi::CStr = c"
.version 6.0
.target sm_60
.address_size 64
.visible .entry step(.param .u64 p_flag, .param .u64 p_value, .param .u64 p_nanos, .param .u64 p_last)
{
    .reg .pred %early;
    .reg .u64 %flag, %value, %last, %now, %end;
    ld.param.u64 %flag, [p_flag];
    ld.param.u64 %value, [p_value];
    ld.param.u64 %end, [p_nanos];
    ld.param.u64 %last, [p_last];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
RUN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra RUN;
    st.volatile.global.u64 [%flag], %value;
    membar.sys;
    st.volatile.global.u64 [%last], %value;
    ret;
}";

/// The length of a step in milliseconds, and how many are timed.
const STEPS: [(u64, u64); 5] = [(1, 100), (8, 50), (50, 10), (200, 5), (1000, 3)];
/// The address of nothing, by which a kernel crashes.
const BAD_ADDRESS: u64 = 8;
/// `CUDA_ERROR_NOT_READY`.
const NOT_READY: i32 = 600;

struct Rig {
    lease: Lease,
    flag: u64,
    kernel: u64,
    stream: u64,
    value: u32,
}

/// What one step has measured.
struct Step {
    /// When the observer saw the flag, and when the wait returned.
    seen: Instant,
    returned: Instant,
    /// The CPU time of the wait, in seconds.
    cpu: f64,
}

impl Step {
    fn delay(&self) -> f64 {
        self.returned
            .saturating_duration_since(self.seen)
            .as_secs_f64()
    }
}

/// Polls an idle stream of its own without a pause, and returns when CUDA first reports a failure
/// there.
fn first_report_of_failure() -> Instant {
    // A failed context may refuse to be released, so this thread keeps it.
    std::mem::forget(Context::of(0));
    let stream = cuda::get("cuStreamCreate", &[1]);
    while matches!(cuda::status("cuStreamQuery", &[stream]), 0 | NOT_READY) {}
    Instant::now()
}

impl Rig {
    /// Runs one step, and waits for it with `wait`.
    fn step(
        &mut self,
        length: Duration,
        last: u64,
        wait: impl Fn(&Self) -> Result,
    ) -> Result<Step> {
        self.value += 1;
        let rig = &*self;
        let ready = Barrier::new(2);
        thread::scope(|scope| {
            let observer = scope.spawn(|| {
                ready.wait();
                while rig.lease.load_u32(0).is_ok_and(|found| found != rig.value) {}
                Instant::now()
            });
            ready.wait();
            cuda::launch(
                rig.kernel,
                rig.stream,
                &[rig.flag, rig.value.into(), length.as_nanos() as u64, last],
            );
            let cpu_before = cpu_seconds();
            wait(rig)?;
            let returned = Instant::now();
            let cpu = cpu_seconds() - cpu_before;
            let seen = observer.join().map_err(|_| "the observer panicked")?;
            Ok(Step {
                seen,
                returned,
                cpu,
            })
        })
    }

    fn wait_for_flag(&self) -> Result {
        Ok(self
            .lease
            .wait_u32(0, self.value, Duration::from_secs(10))?)
    }

    fn wait_for_stream(&self) -> Result {
        cuda::call("cuStreamSynchronize", &[self.stream]);
        Ok(())
    }

    fn wait_for_crash(&self) -> Result {
        match self
            .lease
            .wait_u32(0, self.value + 1, Duration::from_secs(10))
        {
            Err(error) if error.kind() == ErrorKind::ContextFailed => Ok(()),
            other => Err(format!("the wait did not see the crash: {other:?}").into()),
        }
    }
}

fn main() -> Result {
    if !common::has_gpu_0() {
        return Ok(());
    }
    let _context = Context::of(0);
    let gpu = common::builder().open()?;
    let buffer = gpu.alloc(16)?;
    buffer.fill(.., 0)?;
    let module = cuda::get("cuModuleLoadData", &[address(PTX)]);
    let mut rig = Rig {
        lease: buffer.lease(..)?,
        flag: buffer.device_ptr(),
        kernel: cuda::get("cuModuleGetFunction", &[module, address(c"step")]),
        stream: cuda::get("cuStreamCreate", &[1]),
        value: 0,
    };
    let last = rig.flag + 8;
    rig.step(Duration::from_millis(10), last, Rig::wait_for_flag)?;

    println!(
        "{}: the median and the longest delay in µs, and the share of a core",
        gpu.name()
    );
    for (millis, steps) in STEPS {
        let length = Duration::from_millis(millis);
        let mut rounds = Vec::new();
        for _ in 0..steps {
            rounds.push([
                rig.step(length, last, Rig::wait_for_flag)?,
                rig.step(length, last, Rig::wait_for_stream)?,
            ]);
        }
        print!("  {millis:4} ms");
        for (column, name) in ["wait_u32", "cuStreamSynchronize"].into_iter().enumerate() {
            let [_, median, longest] =
                spread(rounds.iter().map(|round| round[column].delay() * 1e6));
            let [_, share, _] = spread(
                rounds
                    .iter()
                    .map(|round| round[column].cpu / length.as_secs_f64()),
            );
            print!("; {name} {median:.1}, {longest:.1}, {:.0}%", share * 100.0);
        }
        println!();
    }
    let watcher = thread::spawn(first_report_of_failure);
    // After this long the wait sleeps for its longest pauses.
    let crash = rig.step(
        Duration::from_millis(1500),
        BAD_ADDRESS,
        Rig::wait_for_crash,
    )?;
    let reported = watcher.join().map_err(|_| "the watcher panicked")?;
    println!(
        "  a wait of 1.5 s ended {:.0} ms after its kernel crashed, and {:.0} ms after CUDA first reported that",
        crash.delay() * 1e3,
        crash
            .returned
            .saturating_duration_since(reported)
            .as_secs_f64()
            * 1e3
    );
    Ok(())
}
