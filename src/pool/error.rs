//! A pool's figures, and the errors that carry them.

use std::fmt;

use crate::stats::size;

/// What a [`Pool`](super::Pool) holds. Sizes are in bytes.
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
    pub(super) fn without_usage(cause: crate::Error) -> Self {
        Self::Gpu {
            cause,
            usage: Usage::default(),
        }
    }
}
