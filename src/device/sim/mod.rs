//! A simulated GPU: a sparse memory file, and the accounting of a small aperture.

mod handle;
mod module;

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    path::Path,
    ptr::NonNull,
    sync::{Arc, Mutex},
    time::Duration,
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

pub use self::handle::{Call, Counts, Sim, SimBuilder};
use super::{
    Aperture, Caching, CopyOp, Device, DeviceInfo, HostBlock, Memory, QueuedWork, RawEvent,
    RawStream, Segment,
    ledger::Ledger,
    scatter::{Loading, Module, Rect},
};
use crate::{
    error::{Error, Result},
    free_list::FreeList,
    process::{ForkGeneration, TeardownErrors, lock},
    range,
    stats::Bar1,
};

/// The device address of the file's first byte. No host pointer is this high.
const BASE: u64 = 1 << 60;
/// The piece in which the simulated engine fills and copies.
const ENGINE_PIECE: u64 = 1 << 20;

/// The ledger's column for what a simulator has pinned.
const PINNED: u8 = 0;

/// Joins one of the ledgers on the file of a shared aperture.
fn join_ledger(path: &Path, first_column: u8) -> io::Result<Ledger> {
    Ledger::join(
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?,
        first_column,
    )
}

/// The count, the delay and the planned failures of one kind of call.
#[derive(Default)]
struct CallState {
    made: u64,
    failing: Range<u64>,
    delay: (Duration, Duration),
}

#[derive(Default)]
struct State {
    counts: Counts,
    addresses: FreeList,
    allocations: BTreeMap<u64, Segment>,
    last_id: u64,
    tenant: u64,
    largest_pin: Option<u64>,
    calls: HashMap<Call, CallState>,
}

impl State {
    fn call_state(&mut self, call: Call) -> &mut CallState {
        self.calls.entry(call).or_default()
    }

    fn allocation(&self, address: u64) -> Option<&Segment> {
        let (_, segment) = self.allocations.range(..=address).next_back()?;
        segment.range.contains(&address).then_some(segment)
    }
}

pub(crate) struct Simulator {
    /// A forked child has the same file but its own copy of the state, so it must not use either.
    generation: ForkGeneration,
    settings: SimBuilder,
    info: DeviceInfo,
    file: File,
    shared: Option<Ledger>,
    state: Mutex<State>,
    /// Held through the delays of pins, maps, unmaps and unpins.
    driver: Mutex<()>,
    teardown: Arc<TeardownErrors>,
}

impl Simulator {
    fn new(settings: SimBuilder, shared: Option<Ledger>) -> Result<Self> {
        // Spare addresses keep fragmentation from looking like a lack of memory.
        let addresses = 4 * settings.memory;
        let file = File::from(
            memfd_create("gdr-window-sim", MemfdFlags::CLOEXEC)
                .map_err(|errno| Error::call("memfd_create", errno))?,
        );
        file.set_len(addresses)
            .map_err(|error| Error::call("sizing the simulated memory", error))?;
        let is_a4000 = (settings.memory, settings.pinnable, settings.can_pin)
            == (16 << 30, Bar1::A4000.pinnable, true);
        let name = if is_a4000 {
            "simulated RTX A4000"
        } else {
            "simulated GPU"
        }
        .into();
        let mut state = State {
            addresses: FreeList::new(settings.page),
            ..State::default()
        };
        state.addresses.free(0, BASE..BASE + addresses);
        let aperture = Aperture::of(Some(settings.bar1_size()), settings.memory);
        let info = DeviceInfo {
            name,
            memory: settings.memory,
            page: settings.page,
            aperture,
            has_batch_call: true,
            simulated: true,
        };
        Ok(Self {
            generation: ForkGeneration::current(),
            settings,
            info,
            file,
            shared,
            state: Mutex::new(state),
            driver: Mutex::default(),
            teardown: Arc::default(),
        })
    }

    /// Returns the simulator as a newly opened device. It outlives its openings, and an earlier
    /// one's teardown failure is not the new one's.
    pub fn open(self: &Arc<Self>) -> Result<Arc<dyn Device>> {
        self.generation.check()?;
        _ = self.teardown.take();
        Ok(self.clone())
    }

    /// Runs `work` on the state. In a forked child, whose copy of the lock may be held for ever, it
    /// does nothing and returns `None`.
    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.generation
            .check()
            .ok()
            .map(|()| work(&mut lock(&self.state)))
    }

    pub fn can_pin(&self) -> bool {
        self.settings.can_pin
    }

    pub fn has_pin_cap(&self) -> bool {
        self.settings.pin_cap
    }

    /// The file and offset that hold a device address.
    pub fn backing(&self, address: u64) -> (&File, u64) {
        (&self.file, address - BASE)
    }

    /// Counts a call on `bytes`, and delays or fails it as scripted.
    fn begin_call(&self, call: Call, bytes: u64) -> io::Result<()> {
        let mut state = lock(&self.state);
        let call_state = state.call_state(call);
        let fails = call_state.failing.contains(&call_state.made);
        call_state.made += 1;
        let (fixed, per_mib) = call_state.delay;
        drop(state);
        let scaled =
            Duration::try_from_secs_f64(per_mib.as_secs_f64() * bytes as f64 / f64::from(1 << 20));
        let delay = fixed.saturating_add(scaled.unwrap_or(Duration::MAX));
        if !delay.is_zero() {
            let _turn = matches!(call, Call::Pin | Call::Map | Call::Unmap | Call::Unpin)
                .then(|| lock(&self.driver));
            std::thread::sleep(delay);
        }
        if fails {
            Err(io::Error::from_raw_os_error(libc::EIO))
        } else {
            Ok(())
        }
    }

    fn tear_down(&self, name: &'static str, call: Call, bytes: u64) {
        self.teardown.record(
            self.begin_call(call, bytes)
                .map_err(|error| Error::call(name, error)),
        );
    }

    fn containing(&self, address: u64, len: u64) -> Result<Segment> {
        let refuse = |reason| Error::NotDeviceMemory {
            address,
            len,
            reason,
        };
        let segment = lock(&self.state).allocation(address).cloned();
        let segment = segment.ok_or_else(|| {
            refuse(
                "the simulator does not know it, so it is a host pointer or has been freed".into(),
            )
        })?;
        match segment.range.end - address {
            left if left < len => Err(refuse(format!("its allocation ends after {left} bytes"))),
            _ => Ok(segment),
        }
    }

    fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: `out` is valid for its length.
        unsafe { self.read_raw(address, out.as_mut_ptr(), out.len() as u64) }
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` is valid for its length.
        unsafe { self.write_raw(address, bytes.as_ptr(), bytes.len() as u64) }
    }

    /// Like a real copy engine, this makes no reference to host memory, which a NIC may be writing.
    ///
    /// # Safety
    ///
    /// `dst` must be valid for writes of `len` bytes.
    unsafe fn read_raw(&self, address: u64, dst: *mut u8, len: u64) -> Result<()> {
        // SAFETY: `file_io` asks only for parts of those `len` bytes.
        self.file_io(
            "reading simulated memory",
            address,
            len,
            |fd, done, left, offset| unsafe { libc::pread(fd, dst.add(done).cast(), left, offset) },
        )
    }

    /// # Safety
    ///
    /// `src` must be valid for reads of `len` bytes.
    unsafe fn write_raw(&self, address: u64, src: *const u8, len: u64) -> Result<()> {
        // SAFETY: `file_io` asks only for parts of those `len` bytes.
        self.file_io(
            "writing simulated memory",
            address,
            len,
            |fd, done, left, offset| unsafe {
                libc::pwrite(fd, src.add(done).cast(), left, offset)
            },
        )
    }

    /// Repeats a positioned read or write until `len` bytes at a device address have moved. `call`
    /// gets the descriptor, the bytes done, the bytes left and the file offset.
    fn file_io(
        &self,
        operation: &'static str,
        address: u64,
        len: u64,
        call: impl Fn(RawFd, usize, usize, i64) -> isize,
    ) -> Result<()> {
        self.containing(address, len)?;
        let mut done = 0;
        let len = len as usize;
        while done < len {
            match call(
                self.file.as_raw_fd(),
                done,
                len - done,
                (address - BASE) as i64 + done as i64,
            ) {
                moved @ 1.. => done += moved as usize,
                _ => return Err(Error::call(operation, io::Error::last_os_error())),
            }
        }
        Ok(())
    }

    /// Takes aperture space for whole pages of one allocation. A full aperture gives `ENOMEM`.
    pub fn pin(self: &Arc<Self>, range: Range<u64>) -> io::Result<Pin> {
        let len = range::len(&range);
        self.begin_call(Call::Pin, len)?;
        if range::cover(&range, self.info.page) != range
            || self.containing(range.start, len).is_err()
        {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        self.take_space(&mut lock(&self.state), len)?;
        Ok(Pin {
            sim: self.clone(),
            range,
        })
    }

    /// Writes `len` bytes at `address`, asking `source` for each piece by its offset.
    fn write_pieces(
        &self,
        address: u64,
        len: u64,
        source: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut piece = vec![0; len.min(ENGINE_PIECE) as usize];
        (0..len).step_by(ENGINE_PIECE as usize).try_for_each(|at| {
            let piece = &mut piece[..(len - at).min(ENGINE_PIECE) as usize];
            source(at, piece).and_then(|()| self.write(address + at, piece))
        })
    }

    fn begin_copy(&self, len: u64) -> Result<()> {
        self.begin_call(Call::Copy, len)
            .map_err(|error| Error::call("the simulated copy", error))
    }

    /// # Safety
    ///
    /// The host side, if any, must be valid for `len` bytes.
    unsafe fn copy(&self, op: CopyOp, address: u64, len: u64) -> Result<()> {
        match op {
            // SAFETY: the caller's promise.
            CopyOp::Write(src) => unsafe { self.write_raw(address, src, len) },
            // SAFETY: as above.
            CopyOp::Read(dst) => unsafe { self.read_raw(address, dst, len) },
            CopyOp::Fill(byte) => self.write_pieces(address, len, |_, piece| {
                piece.fill(byte);
                Ok(())
            }),
            CopyOp::CopyFrom(src) => {
                self.write_pieces(address, len, |at, piece| self.read(src + at, piece))
            }
        }
    }

    /// Copies the rectangles from the last to the first, since no real GPU keeps their order.
    ///
    /// # Safety
    ///
    /// Their host sides must be valid.
    unsafe fn copy_rects(&self, is_read: bool, rects: &[Rect]) -> Result<()> {
        let mut runs = rects.iter().rev().flat_map(Rect::runs);
        // SAFETY: the caller's promise.
        runs.try_for_each(|run| unsafe { self.copy(run.op(is_read), run.address, run.len()) })
    }

    /// Returns the aperture's figures, and what all simulators on it have pinned.
    fn aperture(&self, state: &State) -> (Bar1, u64) {
        let pinned = state.counts.pinned
            + self
                .shared
                .as_ref()
                .map_or(0, |ledger| ledger.sum_of_others(PINNED));
        let total = self.settings.bar1_size();
        let used = state.tenant.saturating_add(pinned);
        let free = (total - Bar1::DRIVER_OWN).saturating_sub(used);
        let counted = if self.settings.pin_cap { used } else { 0 };
        let pinnable = free.min(self.settings.pinnable.saturating_sub(counted));
        (
            Bar1 {
                total,
                free,
                pinnable,
                largest_free: free.min(state.largest_pin.unwrap_or(free)),
            },
            pinned,
        )
    }

    /// Takes `len` bytes of the aperture. If it has no room for them, the error is `ENOMEM`.
    fn take_space(&self, state: &mut State, len: u64) -> io::Result<()> {
        let mut take = || {
            let (bar1, pinned_by_all) = self.aperture(state);
            if len > bar1.largest_free || (self.settings.pin_cap && len > bar1.pinnable) {
                return Err(io::Error::from_raw_os_error(libc::ENOMEM));
            }
            let counts = &mut state.counts;
            self.shared
                .iter()
                .try_for_each(|ledger| ledger.set(PINNED, counts.pinned, counts.pinned + len))?;
            counts.pinned += len;
            counts.pins += 1;
            counts.peak_pinned = counts.peak_pinned.max(counts.pinned);
            counts.peak_pinned_by_all = counts.peak_pinned_by_all.max(pinned_by_all + len);
            Ok(())
        };
        match &self.shared {
            Some(ledger) => ledger.in_turn(take)?,
            None => take(),
        }
    }

    fn return_space(&self, state: &mut State, len: u64) -> io::Result<()> {
        let counts = &mut state.counts;
        counts.pinned -= len;
        counts.pins -= 1;
        self.shared
            .iter()
            .try_for_each(|ledger| ledger.set(PINNED, counts.pinned + len, counts.pinned))
    }
}

/// Simulated BAR1 space.
pub(crate) struct Pin {
    sim: Arc<Simulator>,
    range: Range<u64>,
}

impl Pin {
    /// Accounts for a CPU mapping of this pin.
    pub fn count_mapping(self) -> io::Result<MappedPin> {
        self.sim.begin_call(Call::Map, range::len(&self.range))?;
        lock(&self.sim.state).counts.mappings += 1;
        Ok(MappedPin(self))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let len = range::len(&self.range);
        self.sim.tear_down("the simulated unpin", Call::Unpin, len);
        let returned = self.sim.return_space(&mut lock(&self.sim.state), len);
        self.sim
            .teardown
            .record(returned.map_err(|error| Error::call("fcntl", error)));
    }
}

pub(crate) struct MappedPin(Pin);

impl Drop for MappedPin {
    fn drop(&mut self) {
        self.0.sim.tear_down(
            "the simulated unmap",
            Call::Unmap,
            range::len(&self.0.range),
        );
        lock(&self.0.sim.state).counts.mappings -= 1;
    }
}

struct Allocation(Arc<Simulator>, Range<u64>);

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self(sim, range) = &*self;
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        sim.tear_down("the simulated free", Call::Free, range::len(range));
        let punched = fallocate(&sim.file, hole, range.start - BASE, range::len(range));
        sim.teardown
            .record(punched.map_err(|errno| Error::call("fallocate", errno)));
        let mut state = lock(&sim.state);
        state.allocations.remove(&range.start);
        state.addresses.free(0, range.clone());
        state.counts.allocated -= range::len(range);
    }
}

struct LockedHost(Arc<Simulator>, MmapRaw);

impl Drop for LockedHost {
    fn drop(&mut self) {
        lock(&self.0.state).counts.page_locked -= self.1.len() as u64;
    }
}

/// The engine does its work at once, so streams and events have nothing to track.
impl Device for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn teardown(&self) -> &Arc<TeardownErrors> {
        &self.teardown
    }

    fn bar1(&self) -> Option<Bar1> {
        self.with_state(|state| self.aperture(state).0)
    }

    fn ledger(&self) -> Option<Ledger> {
        join_ledger(self.settings.shared.as_ref()?, Ledger::WINDOWS).ok()
    }

    fn alloc(self: Arc<Self>, len: u64) -> Result<Memory> {
        self.begin_call(Call::Alloc, len)
            .map_err(|error| Error::call("the simulated allocation", error))?;
        let mut state = lock(&self.state);
        let total = self.info.memory;
        let free = total - state.counts.allocated;
        let pages = len
            .checked_next_multiple_of(self.info.page)
            .filter(|&pages| pages <= free);
        let Some((_, whole)) = pages.and_then(|pages| state.addresses.take(pages)) else {
            return Err(Error::OutOfMemory {
                requested: len,
                free,
                total,
                stats: Box::default(),
            });
        };
        state.last_id += 1;
        state.counts.allocated += range::len(&whole);
        let segment = Segment {
            range: whole.clone(),
            id: state.last_id,
            pinnable: self.settings.can_pin,
        };
        state.allocations.insert(whole.start, segment.clone());
        drop(state);
        Ok(Memory {
            range: whole.start..whole.start + len,
            segments: vec![segment],
            owner: Some(Box::new(Allocation(self, whole))),
            is_adopted: false,
        })
    }

    fn describe(&self, range: &Range<u64>) -> Result<Vec<Segment>> {
        Ok(vec![self.containing(range.start, range::len(range))?])
    }

    /// Its allocations are whole pin units.
    fn describe_around(&self, range: &Range<u64>) -> Result<Vec<Segment>> {
        self.describe(range)
    }

    fn reserved_around(&self, _: u64) -> Option<Range<u64>> {
        None
    }

    fn caching(&self) -> Caching {
        Caching::Cached
    }

    fn allocation_id(&self, address: u64) -> Option<u64> {
        lock(&self.state)
            .allocation(address)
            .map(|segment| segment.id)
    }

    fn admits_kernel(&self, _: u64, _: bool) -> bool {
        true
    }

    fn with_context(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn context_failure(&self) -> Option<String> {
        None
    }

    fn alloc_page_locked(self: Arc<Self>, len: usize) -> Result<HostBlock> {
        let refuse = |error: io::Error| Error::PageLock {
            requested: len as u64,
            cause: error.to_string(),
        };
        self.begin_call(Call::PageLock, len as u64)
            .map_err(refuse)?;
        let map = MmapRaw::from(MmapOptions::new().len(len).map_anon().map_err(refuse)?);
        let start = NonNull::new(map.as_mut_ptr())
            .ok_or_else(|| refuse(io::ErrorKind::OutOfMemory.into()))?;
        lock(&self.state).counts.page_locked += len as u64;
        Ok(HostBlock {
            start,
            len,
            _owner: Box::new(LockedHost(self, map)),
        })
    }

    fn is_page_locked(&self, _: u64, _: u64) -> bool {
        false
    }

    fn export_dma_buf(&self, _: &Range<u64>, _: super::DmaBufMapping) -> io::Result<OwnedFd> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "a simulated GPU has no dma-buf",
        ))
    }

    fn flush_peer_writes(&self) -> Result<bool> {
        Ok(true)
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(0)
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(0)
    }

    fn queued_work(self: Arc<Self>) -> Option<Arc<dyn QueuedWork>> {
        None
    }

    fn load_module(self: Arc<Self>, _: Loading) -> Result<Option<Box<dyn Module>>> {
        Ok(Some(Box::new(module::SimulatedModule(self))))
    }

    unsafe fn submit(&self, _: RawStream, op: CopyOp, address: u64, len: u64) -> Result<()> {
        self.begin_copy(len)?;
        // SAFETY: the caller's promise.
        unsafe { self.copy(op, address, len) }
    }

    unsafe fn submit_rects(
        &self,
        _: RawStream,
        is_read: bool,
        rects: &[Rect],
        _: bool,
    ) -> Result<()> {
        self.begin_copy(rects.iter().map(Rect::len).sum())?;
        // SAFETY: the caller's promise.
        unsafe { self.copy_rects(is_read, rects) }
    }

    unsafe fn wait_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn is_idle(&self, _: RawStream) -> Result<bool> {
        Ok(true)
    }

    unsafe fn is_capturing(&self, _: RawStream) -> Result<bool> {
        Ok(false)
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn record(&self, _: RawEvent, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn poll_event(&self, _: RawEvent, _: bool) -> Result<bool> {
        Ok(true)
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }
}
