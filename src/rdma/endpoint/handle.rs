//! What an endpoint, its peers and its requests share. The endpoint lives as long as any of them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{
    completion::{Completion, Promise},
    exposures::Exposures,
    inbox::Inbox,
    session::Common,
    worker::{Command, Commands, Worker},
};
use crate::{
    process::spawn_thread,
    rdma::{
        counters::Meter,
        error::{Result, system},
        memory::RingAllowance,
        settings::Settings,
        transport::Port,
    },
};

/// CUDA's calls, wakers and a `tracing` subscriber run on the worker's thread.
const STACK_SIZE: usize = 2 << 20;

pub(super) struct Handle {
    pub commands: Arc<Commands>,
    pub exposures: Arc<Exposures>,
    pub inbox: Arc<Inbox>,
    pub meter: Meter,
    last_id: AtomicU64,
    /// It is set once the worker has let go of everything.
    ended: Arc<Completion<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Handle {
    /// Starts the worker.
    pub fn start(port: Option<Box<dyn Port>>, settings: &Settings) -> Result<Self> {
        let exposures = Arc::new(Exposures::new());
        let inbox = Arc::<Inbox>::default();
        let meter = Meter::default();
        let common = Common {
            settings: settings.clone(),
            exposures: exposures.clone(),
            inbox: inbox.clone(),
            allowance: RingAllowance::default(),
        };
        let (ending, ended) = Promise::new();
        let worker = Worker::new(port, common, meter.clone(), ending)?;
        let commands = worker.commands.clone();
        let thread = spawn_thread("gdr-endpoint", STACK_SIZE, || worker.run());
        Ok(Self {
            commands,
            exposures,
            inbox,
            meter,
            last_id: AtomicU64::new(0),
            ended,
            thread: Some(thread.map_err(system("pthread_create"))?),
        })
    }

    /// Returns a number for a new request.
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed)
    }

    pub fn close(&self) {
        _ = self.commands.push(Command::Close);
        self.ended.wait(Duration::MAX);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (promise, patience) = Promise::new();
        _ = self.commands.push(Command::Leave(promise));
        // The worker itself may drop the last handle, with a waker or an array's owner.
        let is_other = |worker: &JoinHandle<()>| worker.thread().id() != thread::current().id();
        let Some(worker) = self.thread.take().filter(is_other) else {
            return;
        };
        let patience = patience.wait(Duration::MAX).and_then(Result::ok);
        if self
            .ended
            .wait(*patience.unwrap_or(&Duration::MAX))
            .is_some()
        {
            _ = worker.join();
        }
    }
}
