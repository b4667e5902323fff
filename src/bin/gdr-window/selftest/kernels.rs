//! Launching the kernels of `kernels.ptx`, and talking to the one that polls.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use cudarc::{
    driver::{CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg, sys::CUresult},
    nvrtc::Ptx,
};
use gdr_window::{Buffer, Lease, Route};

use super::harness::{Harness, skip};
use crate::pattern::Pattern;

/// When the polling kernel ends by itself: sooner than a display's watchdog would end it.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const PAYLOAD_WORDS: u32 = 64;

const FLAG: u64 = 0;
const SUM: u64 = 128;
const ANSWER: u64 = 132;
const STATE: u64 = 136;
const RUNNING: u32 = 1;

pub fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from_le_bytes(*word))
}

pub struct Kernels {
    add_index: CudaFunction,
    echo: CudaFunction,
}

impl Kernels {
    pub fn load(harness: &Harness) -> Result<Self> {
        let module = match harness
            .cuda()?
            .load_module(Ptx::from_src(include_str!("kernels.ptx")))
        {
            Err(DriverError(
                code @ (CUresult::CUDA_ERROR_NOT_SUPPORTED
                | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND),
            )) => return skip(format!("this driver loads no PTX ({code:?})")),
            module => module.context("loading the kernels")?,
        };
        Ok(Self {
            add_index: module.load_function("add_index")?,
            echo: module.load_function("echo")?,
        })
    }

    /// Sets each 32-bit word of `target` to that of `source` plus its index, and waits for that.
    pub fn add_index(
        &self,
        stream: &Arc<CudaStream>,
        target: &Buffer,
        source: &Buffer,
    ) -> Result<()> {
        let words = u32::try_from(target.len().min(source.len()) / 4)?;
        let mut launch = stream.launch_builder(&self.add_index);
        launch.arg(target).arg(source).arg(&words);
        // SAFETY: the arguments are the kernel's, and both buffers hold `words` until it has ended.
        unsafe { launch.launch(LaunchConfig::for_num_elems(words)) }?;
        Ok(target.wait_for(stream)?)
    }

    /// Starts the polling kernel, and returns once it runs.
    pub fn echo(&self, harness: &Harness, stream: &Arc<CudaStream>, rounds: u32) -> Result<Echo> {
        let (mailbox, payload) = (
            harness.gpu.alloc(256)?,
            harness.gpu.alloc(4 * u64::from(PAYLOAD_WORDS))?,
        );
        harness.verifier.write(&mailbox, 0, &[0; 256])?;
        let echo = Echo {
            mailbox: mailbox.lease(..)?,
            payload,
            stream: stream.clone(),
            round: 0,
        };
        let nanos = TIME_LIMIT.as_nanos() as u64;
        let mut launch = stream.launch_builder(&self.echo);
        launch
            .arg(&mailbox)
            .arg(&echo.payload)
            .arg(&PAYLOAD_WORDS)
            .arg(&rounds)
            .arg(&nanos);
        // SAFETY: the arguments are the kernel's, and `echo` keeps both buffers until it has ended.
        unsafe {
            launch.launch(LaunchConfig {
                grid_dim: (1, 1, 1),
                block_dim: (1, 1, 1),
                shared_mem_bytes: 0,
            })
        }?;
        echo.mailbox
            .wait_u32(STATE, RUNNING, TIME_LIMIT)
            .context("the window never saw the kernel start")?;
        Ok(echo)
    }
}

/// A kernel that polls a flag, for some rounds or until its time is up.
pub struct Echo {
    mailbox: Lease,
    payload: Buffer,
    stream: Arc<CudaStream>,
    round: u32,
}

impl Echo {
    pub fn is_running(&self) -> Result<bool> {
        Ok(self.mailbox.load_u32(STATE)? == RUNNING)
    }

    /// Writes a payload to one buffer, publishes a flag in another, and checks the kernel's sum.
    pub fn round_trip(&mut self) -> Result<()> {
        self.round += 1;
        let (round, mut bytes) = (self.round, [0; 4 * PAYLOAD_WORDS as usize]);
        Pattern(round.into()).fill(0, &mut bytes);
        self.payload.write_via(Route::Window, 0, &bytes)?;
        self.mailbox.publish_u32(FLAG, round)?;
        self.mailbox
            .wait_u32(ANSWER, round, TIME_LIMIT)
            .with_context(|| format!("the kernel did not answer flag {round}"))?;
        let sum = words(&bytes).fold(0, u32::wrapping_add);
        ensure!(
            self.mailbox.load_u32(SUM)? == sum,
            "the kernel saw flag {round} before its data"
        );
        Ok(())
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        // The kernel must end before its memory goes. A failure here shows again at close.
        _ = self.stream.synchronize();
    }
}
