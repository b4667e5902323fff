//! When our kernel is loaded, and how a chunk is laid out for it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    launcher::Launcher,
    workload::{EngineCosts, Workload},
};
use crate::{
    device::{
        Device,
        scatter::{Loading, MAX_RECTS, Module, Rect},
    },
    error::{Error, Result},
    process::{Deferral, lock, report},
};

/// Compiling the kernel takes 3 to 100 ms. So it is loaded only once batches have lost this many
/// nanoseconds for want of it.
const WORTH_LOADING: u64 = 5_000_000;
/// The most bytes in one entry of the kernel's table. A warp copies one entry at a time, so larger
/// ones would leave too few warps at work to fill the link.
const ENTRY_BYTES: u32 = 2048;

/// The kernel that scatters and gathers. Fields drop in order: the launches, then their code.
pub(crate) struct Kernel {
    /// It is set at the first launch, and is `None` if its streams or its memory were refused.
    launcher: OnceLock<Option<Launcher>>,
    module: OnceLock<Box<dyn Module>>,
    device: Arc<dyn Device>,
    /// It is held while the kernel is loaded, and says whether that has ever failed.
    has_failed: Mutex<bool>,
    /// The nanoseconds that batches have lost since loading was last tried.
    lost: AtomicU64,
    bytes: AtomicU64,
}

fn report_fallback(error: &Error) {
    let error = error.to_string();
    report(move || tracing::warn!(%error, "fallback: no kernel, so batches use the engine"));
}

/// Cuts a rectangle into entries for the table.
fn entries(rect: &Rect) -> impl Iterator<Item = Rect> {
    let height = (ENTRY_BYTES / rect.width).max(1);
    let firsts = (0..rect.height).step_by(height as usize);
    firsts.flat_map(move |first| {
        let band = rect.band(first, height);
        let starts = (0..band.width).step_by(ENTRY_BYTES as usize);
        starts.map(move |start| Rect {
            address: band.address + u64::from(start),
            host: band.host + u64::from(start),
            width: ENTRY_BYTES.min(band.width - start),
            ..band
        })
    })
}

/// Writes the kernel's table into `room`, or returns `None` if it does not fit.
fn write_table<'a>(rects: &[Rect], room: &'a mut [u8]) -> Option<&'a [Rect]> {
    // SAFETY: a rectangle has no padding, and any bytes are one.
    let (_, table, _) = unsafe { room.align_to_mut::<Rect>() };
    let mut count = 0;
    let mut push = |entry| {
        *table.get_mut(count)? = entry;
        count += 1;
        Some(())
    };
    for rect in rects {
        if rect.len() <= ENTRY_BYTES.into() {
            push(*rect)?;
        } else {
            entries(rect).try_for_each(&mut push)?;
        }
    }
    (count <= MAX_RECTS).then(|| &table[..count])
}

impl Kernel {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            launcher: OnceLock::new(),
            module: OnceLock::new(),
            device,
            has_failed: Mutex::new(false),
            lost: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
        }
    }

    /// How many bytes it has moved.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The caller must hold `has_failed`.
    fn load_when(&self, when: Loading) -> Result<()> {
        if self.module.get().is_none()
            && let Some(module) = self.device.clone().load_module(when)?
        {
            self.module.get_or_init(|| module);
        }
        Ok(())
    }

    /// Loads the kernel, whatever that has to wait for.
    pub fn load(&self) -> Result<()> {
        let _turn = lock(&self.has_failed);
        self.load_when(Loading::Always)
    }

    /// Loads it for copies that can do without. So this does not wait for another thread's attempt,
    /// and a failure is logged once and is final.
    pub fn try_load(&self, when: Loading) {
        let _deferral = Deferral::new();
        if let Ok(mut has_failed) = self.has_failed.try_lock()
            && !*has_failed
        {
            *has_failed = self.load_when(when).inspect_err(report_fallback).is_err();
        }
    }

    /// Whether the kernel is the better choice for this work, and is likely to start.
    pub(super) fn suits(&self, workload: &Workload, costs: EngineCosts) -> bool {
        let is_ready =
            |launcher: &Option<Launcher>| launcher.as_ref().is_some_and(Launcher::is_ready);
        self.module.get().is_some()
            && workload.saved_by_kernel(costs).is_some()
            && self.launcher.get().is_none_or(is_ready)
    }

    /// Loads the kernel if that is worthwhile and holds nobody up. This comes before a batch has
    /// queued anything, since its own copies would make the GPU look busy.
    pub(super) fn prepare_for(&self, workload: &Workload, costs: EngineCosts) {
        if self.module.get().is_none()
            && let Some(saved) = workload.saved_by_kernel(costs)
            && self.lost.fetch_add(saved, Relaxed) + saved >= WORTH_LOADING
        {
            self.lost.store(0, Relaxed);
            self.try_load(Loading::IfIdle);
        }
    }

    /// Copies the rectangles and waits for that, if the kernel can start within `patience`.
    /// Otherwise it returns `false`, and the caller must copy them all.
    ///
    /// # Safety
    ///
    /// Both sides of each rectangle must be valid during the call. Their host sides and `room`,
    /// which gets the table, must be in a staging buffer.
    pub(super) unsafe fn copy(
        &self,
        is_read: bool,
        rects: &[Rect],
        room: &mut [u8],
        patience: Duration,
    ) -> bool {
        // The fallback's event must not run while other threads wait for the launcher.
        let _deferral = Deferral::new();
        let new_launcher = || {
            Launcher::new(&self.device)
                .inspect_err(report_fallback)
                .ok()
        };
        if let Some(module) = self.module.get()
            && let Some(launcher) = self.launcher.get_or_init(new_launcher)
            && let Some(table) = write_table(rects, room)
            // SAFETY: the caller's promise.
            && unsafe { launcher.run(&**module, is_read, table, patience) }
        {
            self.bytes
                .fetch_add(rects.iter().map(Rect::len).sum(), Relaxed);
            return true;
        }
        false
    }
}
