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

mod error;
mod heap;
mod piece;

use std::sync::{Arc, Mutex};

use self::heap::Heap;
pub use self::{
    error::{Error, Usage},
    piece::{Piece, PieceLease},
};
use crate::{
    Gpu,
    process::{ProcessLocal, lock},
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
    pub fn alignment(self, bytes: u64) -> Self {
        Self {
            alignment: bytes,
            ..self
        }
    }

    /// The most that the pool's buffers may add up to. A real GPU rounds each up to 2 MiB.
    pub fn cap(self, bytes: u64) -> Self {
        Self {
            cap: Some(bytes),
            ..self
        }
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
