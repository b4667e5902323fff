//! Serves raw loads and stores in sliding mappings.
//!
//! An access to an absent page raises `SIGSEGV`. Mapping a slot takes locks and allocates, which a
//! signal handler must not do. So the handler only queues the fault and sleeps, and a server thread
//! maps the slot.

mod handler;
mod history;
mod queue;
mod ranges;
mod turns;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use gdr_window::{guest::spawn_thread, mapping::Mapping};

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
    Some(address.wrapping_sub(mapping.as_mut_ptr().addr()) as u64)
        .filter(|&offset| offset < mapping.len())
}

/// Makes a forked child treat its parent's sliding mappings as absent. It is async-signal-safe.
pub fn forget_parent() {
    ranges::clear();
    queue::clear();
}

#[derive(Default)]
pub struct FaultServer {
    /// By their first address.
    mappings: Mutex<BTreeMap<usize, Arc<Mapping>>>,
    queue: Queue,
    history: Mutex<History>,
    threads: Mutex<usize>,
}

/// Has a mapping's faults served until it is dropped.
pub struct Served {
    server: &'static FaultServer,
    start: usize,
    _range: ServedRange,
}

impl Drop for Served {
    fn drop(&mut self) {
        lock(&self.server.mappings).remove(&self.start);
    }
}

impl FaultServer {
    /// Serves a mapping's faults. The first call starts the threads. Each installs the handler,
    /// unless it is in place.
    pub fn serve(&'static self, mapping: Arc<Mapping>) -> Result<Served> {
        let mut threads = lock(&self.threads);
        while *threads < THREADS {
            // These threads must take none of the program's signals. A handler that ran on one and
            // touched a mapping could wait for that very thread.
            spawn_thread("gdr-fault", 1 << 20, || self.run()).map_err(|error| {
                Failure::new(
                    libc::ENOMEM,
                    format!("cannot start a thread: {error}; check `ulimit -u`"),
                )
            })?;
            *threads += 1;
        }
        handler::install()
            .map_err(|error| Failure::new(libc::EIO, format!("cannot handle SIGSEGV: {error}")))?;
        let start = mapping.as_mut_ptr().addr();
        let _range = ServedRange::new(start..start + mapping.len() as usize);
        lock(&self.mappings).insert(start, mapping);
        Ok(Served {
            server: self,
            start,
            _range,
        })
    }

    fn run(&self) {
        loop {
            // A fault that is dropped counts as a real one. That may end the process, so the reason
            // comes first.
            let mut fault = self.queue.next(|address| self.is_resident(address));
            if let Err(failure) = self.resolve(&mut fault) {
                failure
                    .always_logged()
                    .log("an access to a sliding mapping");
            }
        }
    }

    /// Returns the mapping that holds a host address, and the offset in it.
    fn mapping_at(&self, address: usize) -> Option<(Arc<Mapping>, u64)> {
        let mappings = lock(&self.mappings);
        let (_, mapping) = mappings.range(..=address).next_back()?;
        offset_in(mapping, address).map(|offset| (mapping.clone(), offset))
    }

    fn is_resident(&self, address: usize) -> bool {
        self.mapping_at(address)
            .is_some_and(|(mapping, offset)| mapping.is_resident(offset))
    }

    /// Maps what a fault needs, and lets its thread go on.
    fn resolve(&self, fault: &mut Fault) -> Result<()> {
        let started = Instant::now();
        let (addresses, hold) =
            lock(&self.history).record(fault.thread, fault.registers, fault.address);
        let offsets = |mapping: &Mapping| {
            addresses
                .iter()
                .filter_map(|&at| offset_in(mapping, at))
                .collect::<Vec<_>>()
        };
        loop {
            // Mappings are looked up for each try, since an unmap waits for us to let go of its
            // own.
            let Some((own, _)) = self.mapping_at(fault.address) else {
                return Ok(());
            };
            // One instruction may need slots of two mappings. Those of the other are mapped first,
            // but not held.
            let elsewhere = addresses
                .iter()
                .filter(|&&at| offset_in(&own, at).is_none());
            for (other, _) in elsewhere.filter_map(|&at| self.mapping_at(at)) {
                _ = other.with_resident(&offsets(&other), || ());
            }
            let slots = own.slots_that_fit()?;
            let resume = || {
                self.queue.record_served(fault.thread, slots);
                fault.resume();
                thread::sleep(hold);
            };
            match own.with_resident(&offsets(&own), resume) {
                Err(error) if is_lack_of_room(&error) && started.elapsed() < PATIENCE => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}
