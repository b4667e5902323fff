//! Busy processes with default settings on one simulated RTX A4000: how soon each gets its share of
//! BAR1, and how much stays free. Every figure is simulated.

mod common;

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use common::Result;
use gdr_window::{Gpu, MIB, Route, sim::Sim};

/// What an idle A4000 has free, and its default budget.
const FREE: u64 = 252 * MIB;
const BUDGET: u64 = 188 * MIB;
/// How long the processes are watched after the last has started.
const WATCH: Duration = Duration::from_secs(8);

/// Scans a buffer that is larger than BAR1, and answers each line of input with its figures.
fn be_busy(aperture: &Path) -> Result {
    let sim = Sim::builder()
        .pin_cap(false)
        .shared_aperture(aperture)
        .build()?;
    let gpu = Gpu::builder().sim(&sim).open()?;
    let buffer = gpu.alloc(260 * MIB)?;
    let bytes = vec![1; 65 << 20];
    thread::spawn(move || {
        let mut offsets = (0..buffer.len()).step_by(bytes.len()).cycle();
        let outcome = offsets
            .try_for_each(|offset| buffer.write_via(Route::Window, offset, &bytes).map(drop));
        eprintln!("a busy process failed: {outcome:?}");
        std::process::exit(1)
    });
    io::stdin().lines().try_for_each(|_| {
        Ok(writeln!(
            io::stdout(),
            "{} {}",
            gpu.stats().mapped,
            sim.counts().peak_pinned_by_all
        )?)
    })
}

struct Busy {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Busy {
    fn start(aperture: &Path) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command
            .arg("busy")
            .arg(aperture)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            answers: BufReader::new(child.stdout.take().ok_or("no pipe")?),
            child,
        })
    }

    /// Returns what it holds now, and the most that it has seen all the processes hold.
    fn figures(&mut self) -> Result<(u64, u64)> {
        let mut line = String::new();
        writeln!(self.child.stdin.as_ref().ok_or("no pipe")?)?;
        self.answers.read_line(&mut line)?;
        let (mapped, peak) = line
            .trim()
            .split_once(' ')
            .ok_or("a busy process has ended")?;
        Ok((mapped.parse()?, peak.parse()?))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn run(count: u64, gap: Duration) -> Result {
    let aperture = tempfile::NamedTempFile::new()?;
    let mut all = Vec::new();
    for index in 0..count {
        thread::sleep(if index == 0 { Duration::ZERO } else { gap });
        all.push(Busy::start(aperture.path())?);
    }
    // The last moment at which some process held less than half of an equal share.
    let started = Instant::now();
    let share = BUDGET / count;
    let mut settled = Duration::ZERO;
    let mut least = u64::MAX;
    let mut peak = 0;
    while started.elapsed() < WATCH {
        for process in &mut all {
            let (mapped, by_all) = process.figures()?;
            if mapped < share / 2 {
                settled = started.elapsed();
            }
            if started.elapsed() > Duration::from_secs(5) {
                least = least.min(mapped);
            }
            peak = peak.max(by_all);
        }
        thread::sleep(Duration::from_millis(20));
    }
    all.truncate(1);
    // A scan's window is full once it is within one slot of its limit.
    let alone = Instant::now();
    while all[0].figures()?.0 < BUDGET - 4 * MIB && alone.elapsed() < WATCH {
        thread::sleep(Duration::from_millis(20));
    }
    println!(
        "  {count} processes, started {gap:?} apart: each has half a share after {settled:.1?}; the least after 5 s is \
         {:.2} of an equal share; {:.1} MiB stayed free; one left alone has the full default after {:.1?}",
        least as f64 / share as f64,
        (FREE - peak) as f64 / MIB as f64,
        alone.elapsed(),
    );
    Ok(())
}

fn main() -> Result {
    if let [role, aperture] = &Vec::from_iter(env::args_os().skip(1))[..]
        && role == "busy"
    {
        return be_busy(Path::new(aperture));
    }
    println!("simulated RTX A4000");
    for (count, gap) in [(2, 1500), (3, 0), (5, 1500), (8, 0), (8, 1500)] {
        run(count, Duration::from_millis(gap))?;
    }
    Ok(())
}
