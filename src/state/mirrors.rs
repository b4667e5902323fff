//! Host addresses that mirror a range of device addresses, so that a mapping is one pointer over
//! many slots.
//!
//! A sliding mapping has a mirror to itself. Fixed mappings of the same memory share one and lease
//! its slots, so what they have in common takes BAR1 space once. The driver lets a piece of BAR1 be
//! mapped only whole, so they have those host addresses in common too.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use super::GpuState;
use crate::{
    backend::{
        Backing, Cpu, CpuSource, MapError, Overlap, Placement, Reservation, Slot, Source,
        Translation,
    },
    device::{Device, Memory},
    error::{Error, Result},
    intervals::IntervalIndex,
    process::{address_space_error, lock},
    range,
    window::{Layout, LeasedSlots, MIN_SCAN_SLOT, Region, Shape},
};

/// A fixed mapping of the whole budget has up to this many slots. A slot stays whole until the last
/// mapping of it has gone, so this bounds what a small mapping keeps of a large one.
const SLOTS_IN_BUDGET: u64 = 64;

/// Physical memory that can be mapped.
pub(crate) struct Mappable {
    pub range: Range<u64>,
    /// The range, and the addresses around it that an overlapping mapping may want.
    surroundings: Range<u64>,
    backings: Vec<Backing>,
    source: Arc<dyn CpuSource>,
}

impl Mappable {
    /// Asks CUDA about the memory, which its mappings then need not do.
    pub fn new(device: &dyn Device, memory: &Memory, source: Arc<dyn CpuSource>) -> Self {
        let range = memory.range.clone();
        let backings = source.backings(memory);
        let ends = [memory.segments.first(), memory.segments.last()]
            .into_iter()
            .flatten();
        let reservations = ends.filter_map(|segment| device.reserved_around(segment.range.start));
        let around = backings
            .iter()
            .map(|backing| backing.range.clone())
            .chain(reservations);
        let around = around.fold(range.clone(), |all, more| range::hull(&all, &more));
        // A reservation may be far larger than any memory that could be mapped in it.
        let reach =
            range.start.saturating_sub(device.info().memory)..range.end + device.info().memory;
        Self {
            surroundings: range::intersect(&around, &reach),
            range,
            backings,
            source,
        }
    }

    fn source_within(&self, reservation: &Arc<Reservation>) -> Result<Arc<dyn Source<Cpu>>> {
        let untested = || Error::NoWindow {
            reasons: "the back end has had no room in BAR1 for its self-test".into(),
        };
        self.source
            .placed(Placement::Within(reservation.clone()))
            .ok_or_else(untested)
    }
}

fn reserve(gpu: &GpuState, range: &Range<u64>, slides: bool) -> Result<Arc<Reservation>> {
    Reservation::new(range::cover(range, gpu.window.page()), slides)
        .map(Arc::new)
        .map_err(|error| {
            address_space_error("reserve addresses for a mapping".into())
                .unwrap_or(Error::call("mmap", error))
        })
}

/// A range of host addresses, and the region whose slots lie in it.
pub(crate) struct Mirror {
    pub region: Region<Cpu>,
    pub reservation: Arc<Reservation>,
    gpu: Arc<GpuState>,
}

impl Mirror {
    fn new(
        gpu: &Arc<GpuState>,
        reservation: Arc<Reservation>,
        cuts: Vec<u64>,
        source: Arc<dyn Source<Cpu>>,
    ) -> Self {
        let range = reservation.pages.clone();
        let layout = Layout {
            range,
            allocation_boundaries: Vec::new(),
            cuts,
            cached: reservation.slides,
        };
        Self {
            region: gpu.window.add_region(layout, source),
            reservation,
            gpu: gpu.clone(),
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.gpu.window.remove_region(&self.region);
    }
}

/// What one mapping holds.
pub(crate) enum Mirrored {
    Sliding(Mirror),
    /// Fields drop in order, so the slots are released while their region is open.
    Fixed {
        _slots: LeasedSlots<Cpu>,
        shared: Arc<SharedMirror>,
    },
}

impl Mirrored {
    pub fn sliding(gpu: &Arc<GpuState>, memory: &Mappable) -> Result<Self> {
        let reservation = reserve(gpu, &memory.range, true)?;
        let source = memory.source_within(&reservation)?;
        Ok(Self::Sliding(Mirror::new(
            gpu,
            reservation,
            Vec::new(),
            source,
        )))
    }

    /// Leases all of the memory, and waits up to `timeout` for room.
    pub fn fixed(gpu: &Arc<GpuState>, memory: &Mappable, timeout: Duration) -> Result<Self> {
        let (shared, backings) = SharedMirror::join(gpu, memory)?;
        let newcomer = Arc::new(Newcomer {
            pages: range::cover(&memory.range, gpu.window.page()),
            source: memory.source_within(&shared.mirror.reservation)?,
            backings,
        });
        lock(&shared.newcomers.0).push(newcomer.clone());
        let slots = gpu.window.lease(
            &shared.mirror.region,
            &memory.range,
            Shape::Scattered,
            timeout,
        );
        lock(&shared.newcomers.0).retain(|other| !Arc::ptr_eq(other, &newcomer));
        Ok(Self::Fixed {
            _slots: slots?,
            shared,
        })
    }

    pub fn mirror(&self) -> &Mirror {
        match self {
            Self::Sliding(mirror) => mirror,
            Self::Fixed { shared, .. } => &shared.mirror,
        }
    }
}

/// While these live, a shared mirror knows what memory is at their addresses.
type KeptBackings = Arc<[Arc<Backing>]>;

/// A fixed mapping that is being made.
struct Newcomer {
    pages: Range<u64>,
    source: Arc<dyn Source<Cpu>>,
    backings: KeptBackings,
}

/// The source of a shared mirror's slots. Each is mapped for a newcomer, and all of those agree on
/// the memory.
#[derive(Default)]
struct Newcomers(Mutex<Vec<Arc<Newcomer>>>);

impl Source<Cpu> for Newcomers {
    fn map(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let found = lock(&self.0)
            .iter()
            .find(|newcomer| range::contains(&newcomer.pages, &pages))
            .cloned();
        let newcomer = found.ok_or_else(|| Error::invalid("mapping", "it is being dropped"))?;
        Ok(Box::new(SharedSlot {
            slot: newcomer.source.map(pages)?,
            _backings: newcomer.backings.clone(),
        }))
    }

    fn overlap(&self) -> Overlap {
        Overlap::Forbidden
    }
}

/// Fields drop in order, so the mirror knows the slot's memory for as long as that is mapped.
struct SharedSlot {
    slot: Box<dyn Slot>,
    _backings: KeptBackings,
}

impl Slot for SharedSlot {
    fn translation(&self) -> Translation {
        self.slot.translation()
    }
}

/// The physical memory that a mirror's slots and newcomers have, by its first address. A mapping
/// outlives the free of its memory, so equal addresses do not mean equal memory. The live entries
/// do not overlap.
#[derive(Default)]
struct KnownBackings(BTreeMap<u64, Weak<Backing>>);

impl KnownBackings {
    /// Returns the last live entry that overlaps a range.
    fn overlapping(&mut self, range: &Range<u64>) -> Option<Arc<Backing>> {
        loop {
            let (&start, entry) = self.0.range(..range.end).next_back()?;
            match entry.upgrade() {
                Some(backing) => return (backing.range.end > range.start).then_some(backing),
                None => self.0.remove(&start),
            };
        }
    }

    /// Counts how many of these are known. Returns `None` if other memory is at the addresses of
    /// any.
    fn count_known(&mut self, backings: &[Backing]) -> Option<usize> {
        backings
            .iter()
            .try_fold(0, |count, backing| match self.overlapping(&backing.range) {
                Some(known) => (*known == *backing).then_some(count + 1),
                None => Some(count),
            })
    }

    /// Keeps a backing that has passed `count_known` known for as long as the result lives.
    fn keep(&mut self, backing: &Backing) -> Arc<Backing> {
        self.overlapping(&backing.range).unwrap_or_else(|| {
            let new = Arc::new(backing.clone());
            self.0.insert(backing.range.start, Arc::downgrade(&new));
            new
        })
    }
}

/// The mirror of some fixed mappings.
pub(crate) struct SharedMirror {
    mirror: Mirror,
    number: u64,
    newcomers: Arc<Newcomers>,
    backings: Mutex<KnownBackings>,
}

/// A GPU's shared mirrors, by their numbers.
#[derive(Default)]
pub(super) struct SharedMirrors {
    by_address: IntervalIndex<u64>,
    by_number: HashMap<u64, Weak<SharedMirror>>,
    last_number: u64,
}

impl SharedMirror {
    fn new(gpu: &Arc<GpuState>, memory: &Mappable, all: &mut SharedMirrors) -> Result<Arc<Self>> {
        // `ulimit -v` may leave room only for the mapping itself.
        let reservation = reserve(gpu, &memory.surroundings, false)
            .or_else(|_| reserve(gpu, &memory.range, false))?;
        let slot = (gpu.window.budget() / SLOTS_IN_BUDGET)
            .next_power_of_two()
            .max(MIN_SCAN_SLOT);
        let cuts = reservation.pages.clone().step_by(slot as usize).collect();
        let newcomers = Arc::<Newcomers>::default();
        all.last_number += 1;
        all.by_address.insert(&reservation.pages, all.last_number);
        let shared = Arc::new(Self {
            mirror: Mirror::new(gpu, reservation, cuts, newcomers.clone()),
            number: all.last_number,
            newcomers,
            backings: Mutex::default(),
        });
        all.by_number.insert(shared.number, Arc::downgrade(&shared));
        Ok(shared)
    }

    /// Finds the mirror that knows the most of this memory and has no other in its place, or else
    /// makes one. The memory has its place there for as long as the returned backings live.
    fn join(gpu: &Arc<GpuState>, memory: &Mappable) -> Result<(Arc<Self>, KeptBackings)> {
        // These outlive the lock, since the last drop of a mirror takes it.
        let mut nearby: Vec<Arc<Self>> = Vec::new();
        let mut all = lock(&gpu.mirrors);
        let numbers = all.by_address.overlapping(&memory.range);
        nearby.extend(numbers.filter_map(|number| all.by_number.get(&number)?.upgrade()));
        let best = nearby
            .iter()
            .filter(|shared| range::contains(&shared.mirror.reservation.pages, &memory.range))
            .filter_map(|shared| {
                Some((
                    lock(&shared.backings).count_known(&memory.backings)?,
                    shared,
                ))
            })
            .max_by_key(|&(known, shared)| (known, Reverse(shared.number)));
        let shared = match best {
            Some((_, shared)) => shared.clone(),
            None => Self::new(gpu, memory, &mut all)?,
        };
        let kept = memory
            .backings
            .iter()
            .map(|backing| lock(&shared.backings).keep(backing))
            .collect();
        Ok((shared, kept))
    }
}

impl Drop for SharedMirror {
    fn drop(&mut self) {
        let mut all = lock(&self.mirror.gpu.mirrors);
        all.by_address
            .remove(&self.mirror.reservation.pages, self.number);
        all.by_number.remove(&self.number);
    }
}
