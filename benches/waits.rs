//! How late a wait for a kernel returns, by `Lease::wait_u32` and by `cuStreamSynchronize`, which is what
//! `cudaStreamSynchronize` calls.
//!
//! A kernel runs for a set time, and then sets a flag and ends. A second thread polls that flag without a pause. The
//! delay is the time from when that thread sees the flag until the wait returns.
//!
//! It needs a real GPU: `GDR_WINDOW_DEVICE=0 cargo bench --bench waits`. Its last kernel crashes on purpose.

mod common;
#[path = "../tests/support/cuda.rs"]
mod cuda;

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use common::{Result, spread};
use cuda::{Context, address};
use gdr_window::{Error, Lease};
use rustix::time::{ClockId, clock_gettime};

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

struct Rig {
    lease: Lease,
    flag: u64,
    kernel: u64,
    stream: u64,
    value: u32,
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl Rig {
    /// Runs one step. Returns the delay of `wait` and the CPU time that it took, in seconds.
    fn step(
        &mut self,
        length: Duration,
        last: u64,
        wait: impl Fn(&Self) -> Result,
    ) -> Result<[f64; 2]> {
        self.value += 1;
        let (rig, ready) = (&*self, Barrier::new(2));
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
            Ok([returned.saturating_duration_since(seen).as_secs_f64(), cpu])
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
            Err(Error::ContextFailed { .. }) => Ok(()),
            other => Err(format!("the wait did not see the crash: {other:?}").into()),
        }
    }
}

fn main() -> Result {
    if common::device() != Some(0) {
        println!("Skipped: set GDR_WINDOW_DEVICE=0, and choose the GPU with CUDA_VISIBLE_DEVICES.");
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
        let (length, mut rounds) = (Duration::from_millis(millis), Vec::new());
        for _ in 0..steps {
            rounds.push([
                rig.step(length, last, Rig::wait_for_flag)?,
                rig.step(length, last, Rig::wait_for_stream)?,
            ]);
        }
        print!("  {millis:4} ms");
        for (column, name) in ["wait_u32", "cuStreamSynchronize"].into_iter().enumerate() {
            let [_, median, longest] = spread(rounds.iter().map(|round| round[column][0] * 1e6));
            let [_, share, _] = spread(
                rounds
                    .iter()
                    .map(|round| round[column][1] / length.as_secs_f64()),
            );
            print!("; {name} {median:.1}, {longest:.1}, {:.0}%", share * 100.0);
        }
        println!();
    }
    // After this long the wait sleeps for its longest pauses.
    let [delay, _] = rig.step(
        Duration::from_millis(1500),
        BAD_ADDRESS,
        Rig::wait_for_crash,
    )?;
    println!(
        "  a wait of 1.5 s ended {:.0} ms after its kernel crashed",
        delay * 1e3
    );
    Ok(())
}
