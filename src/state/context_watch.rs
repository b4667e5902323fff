//! Tells a wait for a flag that the GPU's context has failed, so that no kernel will set the flag.
//!
//! Only a CUDA call can tell, and the thread that waits must not make one. Another thread's
//! `cuMemFree` holds up every call until the running kernels have ended, and a kernel may need that
//! very thread's answer to end. So a thread of our own asks, and only while something waits.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{
    copy::STACK,
    device::Device,
    error::{Error, Result},
    process::{lock, report, spawn_thread},
};

/// The least time between two questions to CUDA.
const PERIOD: Duration = Duration::from_millis(10);

struct Shared {
    device: Arc<dyn Device>,
    /// CUDA's error. A context never recovers from it.
    failure: OnceLock<String>,
    is_stopping: AtomicBool,
}

impl Shared {
    fn run(&self) {
        while !self.is_stopping.load(Relaxed) {
            if let Some(cause) = self.device.context_failure() {
                self.failure.get_or_init(|| cause);
                return;
            }
            thread::sleep(PERIOD);
            thread::park();
        }
    }
}

pub(crate) struct ContextWatch {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl ContextWatch {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        Self {
            shared: Arc::new(Shared {
                device,
                failure: OnceLock::new(),
                is_stopping: AtomicBool::new(false),
            }),
            thread: Mutex::new(None),
        }
    }

    /// Has CUDA asked soon, and does not wait for its answer.
    pub fn refresh(&self) {
        let mut thread = lock(&self.thread);
        if let Some(thread) = &*thread {
            return thread.thread().unpark();
        }
        let shared = self.shared.clone();
        match spawn_thread("gdr-context", 4 * STACK, move || shared.run()) {
            Ok(started) => *thread = Some(started),
            Err(error) => {
                report(move || tracing::warn!(%error, "fallback: a crashed kernel goes unseen"))
            }
        }
    }

    /// Fails if the context is known to have failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared.failure.get().map_or(Ok(()), |cause| {
            Err(Error::ContextFailed {
                cause: cause.clone(),
            })
        })
    }
}

impl Drop for ContextWatch {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}
