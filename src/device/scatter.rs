//! What the engine and our kernel are given for a scattered copy, and how a launch is withdrawn.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::{CopyOp, RawStream};
use crate::error::Result;

/// How many blocks of threads a launch has, unless its table needs more. Each takes one
/// multiprocessor. More are slower, because the GPU makes their fences one after another.
const USUAL_BLOCKS: usize = 4;
const MAX_BLOCKS: usize = 8;
pub(crate) const WARPS_PER_BLOCK: usize = 32;
/// A warp fetches one rectangle for each of its threads.
const RECTS_PER_BLOCK: usize = WARPS_PER_BLOCK * 32;
pub(crate) const MAX_RECTS: usize = MAX_BLOCKS * RECTS_PER_BLOCK;
/// The driver reads a shorter write with the CPU, and copies it into its own commands.
pub(crate) const INLINED_BELOW: usize = 32 << 10;

/// A rectangle: `height` runs of `width` bytes, which start `pitch` bytes apart on the GPU and lie
/// side by side on the host. The kernel reads this layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(16))]
pub(crate) struct Rect {
    pub address: u64,
    pub host: u64,
    pub pitch: u64,
    pub width: u32,
    pub height: u32,
}

impl Rect {
    pub fn of_run(address: u64, host: u64, width: u32) -> Self {
        Self {
            address,
            host,
            pitch: 0,
            width,
            height: 1,
        }
    }

    pub fn len(&self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    /// How many bytes each of the kernel's threads moves at a time.
    pub fn unit(&self) -> u64 {
        let bits = self.address | self.host | self.pitch | u64::from(self.width);
        1 << (bits | 16).trailing_zeros()
    }

    /// Returns up to `height` of its runs, from the one numbered `first`.
    pub fn band(&self, first: u32, height: u32) -> Self {
        Self {
            address: self.address + u64::from(first) * self.pitch,
            host: self.host + u64::from(first) * u64::from(self.width),
            height: height.min(self.height - first),
            ..*self
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = Self> {
        (0..self.height).map(|run| self.band(run, 1))
    }

    pub fn op(&self, is_read: bool) -> CopyOp {
        let host = std::ptr::with_exposed_provenance_mut(self.host as usize);
        if is_read {
            CopyOp::Read(host)
        } else {
            CopyOp::Write(host)
        }
    }
}

/// The words in page-locked memory through which a launch is followed and withdrawn.
///
/// Each block stores that it is running, makes a fence, and then loads whether the gate is open. It
/// copies only if so. The host withdraws in the opposite order: it closes the gate, and then loads
/// the states. So either the block sees that it is not wanted, or the host sees that it is running
/// and waits until it has left.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Gate {
    is_open: AtomicU32,
    _rest_of_line: [u32; 15],
    states: [AtomicU32; MAX_BLOCKS],
}

/// How far one block of a launch has come. The kernel stores these numbers.
#[derive(Clone, Copy)]
pub(crate) enum BlockState {
    Queued = 0,
    Running = 1,
    Left = 2,
}

impl Gate {
    /// Readies the gate for a launch. No block of an earlier one may be queued or running.
    pub fn open(&self) {
        for state in &self.states {
            state.store(BlockState::Queued as u32, SeqCst);
        }
        self.is_open.store(1, SeqCst);
    }

    /// From now on, a block that does not show as running copies nothing.
    pub fn close(&self) {
        self.is_open.store(0, SeqCst);
    }

    /// Returns how many of the first `blocks` are in a state.
    pub fn count(&self, blocks: usize, wanted: BlockState) -> usize {
        let states = self.states[..blocks].iter();
        states
            .filter(|state| state.load(SeqCst) == wanted as u32)
            .count()
    }

    /// Does what one block of the kernel does, with `copy` as its work.
    pub fn run_block(&self, block: usize, copy: impl FnOnce()) {
        self.states[block].store(BlockState::Running as u32, SeqCst);
        if self.is_open.load(SeqCst) != 0 {
            copy();
        }
        self.states[block].store(BlockState::Left as u32, SeqCst);
    }
}

/// One launch of the kernel. Its table and its gate are in page-locked memory.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    /// At most [`MAX_RECTS`], of which none is empty.
    pub rects: &'a [Rect],
    pub is_read: bool,
    pub gate: &'a Gate,
}

impl Launch<'_> {
    pub fn blocks(&self) -> usize {
        let rects = self.rects.len();
        let useful = rects.div_ceil(WARPS_PER_BLOCK).min(USUAL_BLOCKS);
        useful.max(rects.div_ceil(RECTS_PER_BLOCK))
    }
}

/// When the kernel may be loaded. Loading waits for every kernel that is running, and holds up all
/// threads' CUDA calls meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    Always,
    /// Only if opening the GPU has just created its context, and no work has been seen there.
    IfNew,
    /// Only if the context is seen to have no work, in a way that can fail no graph capture.
    IfIdle,
}

/// The kernel, once it is loaded. Dropping it waits for every kernel on the GPU.
pub(crate) trait Module: Send + Sync {
    /// # Safety
    ///
    /// The stream must be live. The gate must stay until the stream is idle. The table and both
    /// sides of each rectangle must stay valid until every block has left, or else the gate is
    /// closed and no block is running.
    unsafe fn launch(&self, stream: RawStream, launch: Launch) -> Result<()>;
}
