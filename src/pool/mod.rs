//! Small buffers that share allocations and slots: flags, doorbells and descriptors.
//!
//! Each [`Gpu::alloc`] costs 2 MiB of a real GPU's memory, and a page of the budget while it is
//! mapped. A [`Pool`] packs many [`Piece`]s into one such buffer.
//!
//! ```
//! use gdr_window::{Gpu, MIB, sim::Sim};
//!
//! let gpu = Gpu::builder().sim(&Sim::new()?).open()?;
//! let pool = gpu.pool().cap(4 * MIB).build()?;
//!
//! let (mail, doorbell) = (pool.alloc_guarded(1000)?, pool.alloc(4)?);
//! mail.write_at(0, b"hello")?;
//! doorbell.lease(..)?.publish_u32(0, 1)?;
//! // Give `mail.device_ptr()` to a kernel, and wait for it.
//! mail.free()?; // fails if the kernel wrote just outside the piece
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod heap;
mod piece;

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use self::heap::Heap;
pub use self::piece::{Piece, PieceLease};
use crate::{
    Gpu,
    process::{ProcessLocal, lock},
    stats::size,
};

impl Gpu {
    /// Starts a pool of small buffers: aligned to 512 bytes, and with no cap.
    pub fn pool(&self) -> PoolBuilder {
        PoolBuilder {
            gpu: self.clone(),
            alignment: 512,
            cap: None,
        }
    }
}

/// Sets up a [`Pool`]. Every setting is optional.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    gpu: Gpu,
    alignment: u64,
    cap: Option<u64>,
}

impl PoolBuilder {
    /// What each piece's device address is a multiple of: a power of two from 8 to 65,536.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.alignment = bytes;
        self
    }

    /// The most that the pool's buffers may add up to. A real GPU rounds each up to 2 MiB.
    pub fn cap(mut self, bytes: u64) -> Self {
        self.cap = Some(bytes);
        self
    }

    /// Makes the pool, which allocates nothing until its first piece.
    ///
    /// # Errors
    ///
    /// The alignment is out of range, or the cap is less than it.
    pub fn build(self) -> crate::Result<Pool> {
        let Self {
            gpu,
            alignment,
            cap,
        } = self;
        gpu.handle.get()?;
        if !alignment.is_power_of_two() || !(8..=65_536).contains(&alignment) {
            let reason = format!("{alignment} is not a power of two from 8 to 65536");
            return Err(crate::Error::invalid("alignment", reason));
        }
        if let Some(cap) = cap.filter(|&cap| cap < alignment) {
            let reason =
                format!("{cap} bytes hold no piece; give at least the alignment, {alignment}");
            return Err(crate::Error::invalid("cap", reason));
        }
        Ok(Pool {
            heap: ProcessLocal::new(Arc::new(Mutex::new(Heap::new(gpu, alignment, cap)))),
        })
    }
}

/// Hands out [`Piece`]s of a few shared buffers, from any thread. Clones are handles to the same
/// pool, and its pieces keep it alive.
///
/// It grows by 2 MiB at a time, or by what a longer piece needs. Of the buffers that fall empty it
/// keeps one of 2 MiB, and frees the rest at once.
#[derive(Clone, derive_more::Debug)]
#[debug("Pool")]
pub struct Pool {
    heap: ProcessLocal<Arc<Mutex<Heap>>>,
}

impl Pool {
    /// Takes a zeroed piece. One that fits a GPU page, with its guards if any, lies within one.
    ///
    /// # Errors
    ///
    /// The cap leaves no room, or the GPU has no memory.
    pub fn alloc(&self, len: u64) -> Result<Piece, Error> {
        Piece::new(self.heap.get().map_err(Error::without_usage)?, len, false)
    }

    /// [`alloc`](Self::alloc) with a 512-byte guard that touches each end of the piece. A kernel or
    /// a NIC that writes there is found out by [`Piece::check`], and when the piece is freed.
    ///
    /// # Errors
    ///
    /// As for `alloc`.
    pub fn alloc_guarded(&self, len: u64) -> Result<Piece, Error> {
        Piece::new(self.heap.get().map_err(Error::without_usage)?, len, true)
    }

    /// What the pool holds. All zero in a forked child.
    pub fn usage(&self) -> Usage {
        let Ok(mut heap) = self.heap.get().map(|heap| lock(heap)) else {
            return Usage::default();
        };
        heap.reclaim_retired();
        heap.usage
    }
}

/// What a [`Pool`] holds. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Live pieces.
    pub pieces: u64,
    /// What they take, with their guards and padding. A dropped piece counts for as long as it
    /// waits for kernels.
    pub used: u64,
    /// The highest that `used` has been.
    pub peak_used: u64,
    /// What the pool's buffers add up to. The cap limits this.
    pub allocated: u64,
    /// Pieces that were freed or dropped with a damaged guard.
    pub overruns: u64,
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = size(self.used);
        let allocated = size(self.allocated);
        let peak = size(self.peak_used);
        write!(
            f,
            "{} pieces use {used} of the pool's {allocated}, peak {peak}",
            self.pieces
        )?;
        if self.overruns > 0 {
            write!(f, "; {} overruns", self.overruns)?;
        }
        Ok(())
    }
}

/// Why a piece could not be taken, or failed its check.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No free range is long enough, and the cap forbids another buffer.
    #[error(
        "cannot take {requested} bytes from the pool: with guards and padding they need {needed} in one range, which its cap of {cap} bytes does not leave; raise the cap, or free pieces (`Piece::free_now` does not wait for queued kernels) [{usage}]"
    )]
    #[non_exhaustive]
    Full {
        /// The length asked for.
        requested: u64,
        /// That length with guards and padding.
        needed: u64,
        /// The pool's cap.
        cap: u64,
        /// What the pool holds.
        usage: Usage,
    },

    /// Something wrote to a piece's guards.
    #[error(
        "{damaged} guard bytes of the {len}-byte piece at {address:#x} were overwritten, the first at offset {offset}; check the lengths given to the kernels and NICs that write it [{usage}]"
    )]
    #[non_exhaustive]
    Overrun {
        /// The piece's device address.
        address: u64,
        /// Its length.
        len: u64,
        /// The lowest damaged byte, counted from the piece's start: negative in the front guard.
        offset: i64,
        /// How many bytes differ, in both guards.
        damaged: u64,
        /// What the pool holds.
        usage: Usage,
    },

    /// An allocation or a copy failed, the piece is still leased, or this is a forked child.
    #[error("{cause} [{usage}]")]
    #[non_exhaustive]
    Gpu {
        /// What failed.
        cause: crate::Error,
        /// What the pool holds.
        usage: Usage,
    },
}

impl Error {
    /// For a forked child, which must not take the pool's lock.
    fn without_usage(cause: crate::Error) -> Self {
        Self::Gpu {
            cause,
            usage: Usage::default(),
        }
    }
}
