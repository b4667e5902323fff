//! The public handles. Each checks its arguments and that it is not in a forked child.

pub(crate) mod batch;
pub(crate) mod buffer;
pub(crate) mod builder;
#[cfg(feature = "cudarc")]
mod cudarc;
pub(crate) mod cursor;
pub(crate) mod environment;
pub(crate) mod gpu;
#[doc(hidden)]
pub mod instruments;
pub(crate) mod lease;
#[doc(hidden)]
pub mod mapping;
pub mod nic;
pub(crate) mod stream;
pub mod strided;
pub(crate) mod swap;
