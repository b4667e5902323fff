//! Serves raw loads and stores in sliding mappings.
//!
//! An access to an absent page raises `SIGSEGV`. Mapping a slot takes locks and allocates, which a signal
//! handler must not do. So the handler only queues the fault and sleeps, and a server thread maps the slot.

mod handler;
mod history;
mod queue;
mod ranges;

use std::{
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use gdr_window::mapping::Mapping;

pub use self::ranges::is_served;
use self::{
    history::History,
    queue::{Fault, Queue},
    ranges::ServedRange,
};
use crate::{
    failure::{Failure, Result, is_lack_of_room},
    lock,
};

/// With several, one fault that has to keep its slot for a while does not hold up the rest.
const THREADS: usize = 4;
/// How long an access waits for BAR1 space before it counts as a real fault.
const PATIENCE: Duration = Duration::from_secs(30);

/// Returns the offset of a host address in a mapping, if it is in there.
#[inline]
pub fn offset_in(mapping: &Mapping, address: usize) -> Option<u64> {
    Some(address.wrapping_sub(mapping.as_mut_ptr().addr()) as u64).filter(|&offset| offset < mapping.len())
}

/// Makes a forked child treat its parent's sliding mappings as absent. It is async-signal-safe.
pub fn forget_parent() {
    ranges::clear();
    queue::clear();
}

#[derive(Default)]
pub struct FaultServer {
    mappings: Mutex<Vec<Arc<Mapping>>>,
    queue: Queue,
    history: Mutex<History>,
    threads: Mutex<usize>,
}

/// Has a mapping's faults served until it is dropped.
pub struct Served {
    server: &'static FaultServer,
    mapping: Arc<Mapping>,
    _range: ServedRange,
}

impl Drop for Served {
    fn drop(&mut self) {
        lock(&self.server.mappings).retain(|other| !Arc::ptr_eq(other, &self.mapping));
    }
}

impl FaultServer {
    /// Serves a mapping's faults. The first call starts the threads and installs the handler.
    pub fn serve(&'static self, mapping: Arc<Mapping>) -> Result<Served> {
        let mut threads = lock(&self.threads);
        while *threads < THREADS {
            let started =
                thread::Builder::new().name("gdr-fault".into()).stack_size(1 << 20).spawn(|| self.run());
            started.map_err(|error| {
                Failure::new(libc::ENOMEM, format!("cannot start a thread: {error}; check `ulimit -u`"))
            })?;
            *threads += 1;
        }
        handler::install()
            .map_err(|error| Failure::new(libc::EIO, format!("cannot handle SIGSEGV: {error}")))?;
        let start = mapping.as_mut_ptr().addr();
        let _range = ServedRange::new(start..start + mapping.len() as usize)?;
        lock(&self.mappings).push(mapping.clone());
        Ok(Served { server: self, mapping, _range })
    }

    fn run(&self) {
        // A handler of the program's that ran here and touched a mapping could wait for this very thread.
        handler::block_asynchronous_signals();
        loop {
            if let Err(failure) = self.resolve(self.queue.next()) {
                failure.log("an access to a sliding mapping");
            }
        }
    }

    /// Maps what a fault needs, and lets its thread go on. A fault that is dropped counts as a real one.
    fn resolve(&self, fault: Fault) -> Result<()> {
        let (addresses, hold) =
            lock(&self.history).record(fault.thread(), fault.registers(), fault.address());
        let is_needed =
            |mapping: &&Arc<Mapping>| addresses.iter().any(|&at| offset_in(mapping, at).is_some());
        let offsets =
            |mapping: &Mapping| addresses.iter().filter_map(|&at| offset_in(mapping, at)).collect::<Vec<_>>();
        let (address, mut fault, started) = (fault.address(), Some(fault), Instant::now());
        loop {
            // They are looked up for each try, since an unmap waits for us to let go of its mapping.
            let mappings: Vec<_> = lock(&self.mappings).iter().filter(is_needed).cloned().collect();
            // One instruction may need slots of two mappings. Those of the other are mapped first, but not held.
            let (own, others): (Vec<_>, Vec<_>) =
                mappings.iter().partition(|mapping| offset_in(mapping, address).is_some());
            let Some(own) = own.first() else { return Ok(()) };
            others.iter().for_each(|other| _ = other.with_resident(&offsets(other), || ()));
            let resume = || {
                fault.take().into_iter().for_each(Fault::resume);
                thread::sleep(hold);
            };
            match own.with_resident(&offsets(own), resume) {
                Err(error) if is_lack_of_room(&error) && started.elapsed() < PATIENCE => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}
