//! Launching the kernel, and withdrawing a launch that does not start.
//!
//! A stream gets no launch until every block of its last one has run. A launch that is queued
//! behind one that cannot start would block a hardware queue, which the program's streams share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crossbeam::queue::ArrayQueue;

use crate::{
    device::{
        Device, HostBlock, OwnedStream,
        scatter::{BlockState, Gate, Launch, Module, Rect},
    },
    error::Result,
};

/// How many launches may run at once. One alone leaves the link idle while it starts and ends.
const STREAMS: usize = 5;
/// A launch may take this long to start on a GPU that has room for it.
const START_WITHIN: Duration = Duration::from_micros(300);

/// Streams are known by their numbers, and each has the gate of that number.
pub(super) struct Launcher {
    device: Arc<dyn Device>,
    streams: Vec<OwnedStream>,
    gates: HostBlock,
    free: ArrayQueue<usize>,
    /// The streams whose launches were withdrawn and may still be queued. The count includes those
    /// that a thread has taken out to look at.
    withdrawn: ArrayQueue<usize>,
    withdrawn_count: AtomicUsize,
}

impl Launcher {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let streams = (0..STREAMS).map(|_| OwnedStream::new(device));
        let launcher = Self {
            device: device.clone(),
            streams: streams.collect::<Result<_>>()?,
            gates: device
                .clone()
                .alloc_page_locked(size_of::<[Gate; STREAMS]>())?,
            free: ArrayQueue::new(STREAMS),
            withdrawn: ArrayQueue::new(STREAMS),
            withdrawn_count: AtomicUsize::new(0),
        };
        // SAFETY: the block is ours alone, and has this size. CUDA aligns it to at least 256 bytes.
        unsafe {
            launcher
                .gates
                .as_ptr()
                .cast::<[Gate; STREAMS]>()
                .write(Default::default())
        };
        for stream in 0..STREAMS {
            _ = launcher.free.push(stream);
        }
        Ok(launcher)
    }

    fn gate(&self, stream: usize) -> &Gate {
        // SAFETY: `new` put the gates there, and they change only through their atomics.
        let gates = unsafe { &*self.gates.as_ptr().cast::<[Gate; STREAMS]>() };
        &gates[stream]
    }

    /// Whether every withdrawn launch has come and gone. Until then the GPU is taken to be full.
    pub fn is_ready(&self) -> bool {
        while let Some(stream) = self.withdrawn.pop() {
            if !self.streams[stream].is_idle().unwrap_or(false) {
                _ = self.withdrawn.push(stream);
                return false;
            }
            _ = self.free.push(stream);
            self.withdrawn_count.fetch_sub(1, Relaxed);
        }
        self.withdrawn_count.load(Relaxed) == 0
    }

    /// Waits for a free stream, unless a launch is withdrawn meanwhile.
    fn take_stream(&self) -> Option<usize> {
        while self.withdrawn_count.load(Relaxed) == 0 {
            if let Some(stream) = self.free.pop() {
                return Some(stream);
            }
            thread::yield_now();
        }
        None
    }

    /// Waits until every block has left, and says whether they have. It gives up if one has not
    /// started in time, or the context has failed.
    fn await_blocks(&self, launch: &Launch, patience: Duration) -> bool {
        let blocks = launch.blocks();
        let started = Instant::now();
        while launch.gate.count(blocks, BlockState::Left) < blocks {
            if started.elapsed() > START_WITHIN + patience
                && (launch.gate.count(blocks, BlockState::Queued) > 0
                    || self.device.context_failure().is_some())
            {
                return false;
            }
            std::hint::spin_loop();
        }
        true
    }

    /// Returns once the launch copies nothing more, now or later.
    fn withdraw(&self, launch: &Launch) {
        launch.gate.close();
        while launch.gate.count(launch.blocks(), BlockState::Running) > 0
            && self.device.context_failure().is_none()
        {
            thread::yield_now();
        }
    }

    /// Has the kernel copy a table, and says whether it has. If not, it may have copied any part of
    /// it. A launch may start late by as much as `patience`.
    ///
    /// # Safety
    ///
    /// The table, and both sides of each rectangle, must be valid for the kernel during the call.
    pub unsafe fn run(
        &self,
        module: &dyn Module,
        is_read: bool,
        rects: &[Rect],
        patience: Duration,
    ) -> bool {
        let Some(stream) = self.take_stream() else {
            return false;
        };
        let launch = Launch {
            rects,
            is_read,
            gate: self.gate(stream),
        };
        launch.gate.open();
        // SAFETY: we own the stream, and our drop waits for it before the gate goes. On return,
        // every block has left or the launch is withdrawn.
        let launched = unsafe { module.launch(self.streams[stream].raw(), launch) };
        if launched.is_ok() && self.await_blocks(&launch, patience) {
            _ = self.free.push(stream);
            return true;
        }
        self.withdraw(&launch);
        self.withdrawn_count.fetch_add(1, Relaxed);
        _ = self.withdrawn.push(stream);
        false
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        for stream in &self.streams {
            self.device.teardown().record(stream.wait());
        }
    }
}
