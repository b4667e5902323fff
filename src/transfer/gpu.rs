//! What every handle to one GPU in this process shares.

use std::{
    io,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::process::{Resource, getrlimit};

use super::{
    costs::Costs,
    host_memory::HostMemory,
    staging::Staging,
    workers::{STACK, Workers},
};
use crate::{
    backend::Backends,
    device::{
        Device,
        cuda::{Cuda, Identity},
        sim::Simulator,
    },
    error::{Error, Limit, Result},
    process::{PerProcess, lock, report},
    range::floor,
    stats::{Bar1, Stats, size},
    window::{Config, Limits, Window},
};

/// A cap on slots whatever their size: each takes a mapping or a NIC's key.
const MAX_SLOTS: u64 = 4096;
/// How long an unused slot stays on a small BAR, where other programs need the space.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// With two, one slot is unmapped while the next is mapped, which matters where pins are slow.
const BACKGROUND_THREADS: usize = 2;

/// Which GPU to open.
#[derive(Clone)]
pub(crate) enum Hardware {
    Real(u32),
    Simulated(Arc<Simulator>),
}

impl Hardware {
    fn open(&self) -> Result<(Backends, Arc<dyn Device>)> {
        Ok(match self {
            Self::Real(index) => {
                let cuda = Cuda::open(Identity::of(*index)?)?;
                (Backends::real(&cuda), cuda)
            }
            Self::Simulated(sim) => (Backends::simulated(sim), sim.open()?),
        })
    }
}

/// The settings that belong to the window, and so to the first handle that opens a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WindowSettings {
    pub(crate) budget: Option<u64>,
    pub(crate) idle_timeout: Option<Option<Duration>>,
}

impl WindowSettings {
    /// The budget in whole pages. An aperture that cannot be read is taken to be a small one.
    pub(crate) fn budget(&self, page: u64, bar1: Option<Bar1>) -> Result<u64> {
        match self.budget {
            Some(budget) if budget < page => Err(Error::BudgetTooSmall { budget, page }),
            // No aperture comes near the cap, which keeps sums of addresses and sizes from overflowing.
            Some(budget) => Ok(floor(budget.min(1 << 56), page)),
            None => Ok(floor(bar1.unwrap_or(Bar1::A4000).spare(), page).max(page)),
        }
    }
}

/// Fields drop in order: threads and staging, then back ends, then the device.
pub(crate) struct GpuState {
    pub(super) workers: Workers,
    pub(super) staging: Staging,
    pub(crate) host_memory: HostMemory,
    pub(crate) window: Arc<Window>,
    pub(crate) backends: Backends,
    pub(crate) device: Arc<dyn Device>,
    pub(super) costs: Costs,
    pub(super) allocated: AtomicU64,
    pub(crate) engine_bytes: AtomicU64,
    idle_timeout: Option<Duration>,
    /// The background threads, and last the one that wakes lease requests. Each starts when first needed.
    threads: Mutex<[Option<JoinHandle<()>>; BACKGROUND_THREADS + 1]>,
}

/// The open GPUs, by CUDA number or by the simulator's address.
type OpenGpus = Vec<((bool, usize), Weak<GpuState>)>;
static OPEN: PerProcess<Mutex<OpenGpus>> = PerProcess::new();

impl GpuState {
    /// Opens a GPU, or returns it if it is open already, so that the process has one budget there.
    pub(crate) fn open(hardware: &Hardware, settings: WindowSettings) -> Result<Arc<Self>> {
        let key = match hardware {
            Hardware::Real(index) => (false, *index as usize),
            Hardware::Simulated(sim) => (true, Arc::as_ptr(sim).addr()),
        };
        let mut open = lock(OPEN.get());
        open.retain(|(_, gpu)| gpu.strong_count() > 0);
        if let Some(gpu) = open.iter().filter(|(other, _)| *other == key).find_map(|(_, gpu)| gpu.upgrade()) {
            drop(open);
            return gpu.check_agrees(settings).map(|()| gpu);
        }
        let gpu = Arc::new(Self::new(hardware, settings)?);
        open.push((key, Arc::downgrade(&gpu)));
        Ok(gpu)
    }

    fn check_agrees(&self, settings: WindowSettings) -> Result<()> {
        let budget = self.window.budget();
        if settings.budget.is_some() && settings.budget(self.window.page(), None)? != budget {
            let reason = format!(
                "this process has the GPU open with a budget of {}; give that, or none",
                size(budget)
            );
            return Err(Error::invalid("budget", reason));
        }
        if settings.idle_timeout.is_some_and(|timeout| timeout != self.idle_timeout) {
            let reason = format!(
                "this process has the GPU open with {:?}; give that, or do not set one",
                self.idle_timeout
            );
            return Err(Error::invalid("idle timeout", reason));
        }
        Ok(())
    }

    fn new(hardware: &Hardware, settings: WindowSettings) -> Result<Self> {
        let (backends, device) = hardware.open()?;
        let (page, bar1) = (device.info().page, device.bar1());
        let small = bar1.is_none_or(|bar1| bar1.total < device.info().memory);
        let idle_timeout = settings.idle_timeout.unwrap_or(small.then_some(IDLE_TIMEOUT));
        // gdrcopy's dma-buf mode holds a descriptor for each slot.
        let by_files = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |files| (files / 2).max(1));
        let (max_slots, slot_limit) =
            if by_files < MAX_SLOTS { (by_files, Limit::OpenFiles) } else { (MAX_SLOTS, Limit::SlotCount) };
        let (budget, probed) = (settings.budget(page, bar1)?, device.clone());
        let window = Window::new(Config {
            limits: Limits { page, budget, max_slots, slot_limit, memory: device.info().memory },
            idle_timeout,
            keep_headroom: settings.budget.is_none(),
            bar1: Box::new(move || probed.bar1()),
        });
        Ok(Self {
            workers: Workers::new(),
            staging: Staging::new(device.clone()),
            host_memory: HostMemory::new(device.clone()),
            window: Arc::new(window),
            backends,
            device,
            costs: Costs::new(),
            allocated: AtomicU64::new(0),
            engine_bytes: AtomicU64::new(0),
            idle_timeout,
            threads: Mutex::default(),
        })
    }

    fn start_thread(
        &self,
        index: usize,
        name: &str,
        body: impl FnOnce(&Window) + Send + 'static,
    ) -> io::Result<()> {
        let thread = &mut lock(&self.threads)[index];
        if thread.is_none() {
            let (window, builder) = (self.window.clone(), thread::Builder::new().stack_size(4 * STACK));
            *thread = Some(builder.name(name.into()).spawn(move || body(&window))?);
        }
        Ok(())
    }

    /// Starts the threads that read ahead and give idle slots back, unless they run already.
    pub(crate) fn start_background_threads(&self) {
        let start = |index| {
            self.start_thread(index, "gdr-background", move |window| window.run_background(index == 0))
        };
        if let Err(error) = (0..BACKGROUND_THREADS).try_for_each(start) {
            report(move || tracing::warn!(%error, "fallback: fewer read-ahead threads"));
        }
    }

    /// Starts the thread that wakes lease requests, unless it runs already.
    pub(crate) fn start_waking_thread(&self) -> Result<()> {
        let started = self.start_thread(BACKGROUND_THREADS, "gdr-wake", Window::wake_requests);
        started.map_err(|cause| Error::Call {
            call: "starting a thread",
            cause,
            remedy: "check `ulimit -u` and `ulimit -v`",
        })
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.window.stats();
        (stats.allocated, stats.engine_bytes) =
            (self.allocated.load(Relaxed), self.engine_bytes.load(Relaxed));
        self.staging.count(&mut stats);
        stats
    }

    /// Completes the statistics in an error from a layer that knows only some of them.
    #[cold]
    pub(crate) fn with_stats(&self, mut error: Error) -> Error {
        let inner = if let Error::Partial { cause, .. } = &mut error { cause } else { &mut error };
        if let Error::OutOfMemory { stats, .. } | Error::BarFull { stats, .. } | Error::Leased { stats, .. } =
            inner
        {
            **stats = self.stats();
        }
        error
    }
}

impl Drop for GpuState {
    fn drop(&mut self) {
        self.window.stop();
        // One of these threads comes here itself if a registrar's guard or a waker owned the last handle.
        let threads = std::mem::take(&mut *lock(&self.threads)).into_iter().flatten();
        threads
            .filter(|other| other.thread().id() != thread::current().id())
            .for_each(|other| _ = other.join());
    }
}
