//! Another process that keeps CPUs busy, as a user's own work would.

use std::{
    env, hint,
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    thread,
};

use anyhow::{Context, Result};

const THREADS: usize = 8;

/// The body of that process. It ends when its standard input closes, so it cannot outlive the
/// benchmark.
pub fn keep_busy() -> Result<()> {
    for _ in 0..THREADS {
        thread::Builder::new()
            .spawn(|| (0..u64::MAX).for_each(|turn| _ = hint::black_box(turn)))?;
    }
    writeln!(io::stdout())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

/// The process runs until this is dropped.
pub(super) struct BusyProcess(Child);

impl BusyProcess {
    /// Returns once all of its threads have started.
    pub fn start() -> Result<Self> {
        let child = Command::new(env::current_exe()?)
            .arg("keep-busy")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut process = Self(child);
        let output = process.0.stdout.as_mut();
        output
            .context("it has no standard output")?
            .read_exact(&mut [0])?;
        Ok(process)
    }
}

impl Drop for BusyProcess {
    /// Waiting closes its standard input first.
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}
