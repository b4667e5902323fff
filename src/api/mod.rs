//! The public handles. Each checks its arguments and that it is not in a forked child.

pub(crate) mod buffer;
pub(crate) mod cursor;
pub(crate) mod environment;
mod files;
pub(crate) mod gpu;
pub mod instruments;
#[cfg(feature = "cudarc")]
mod interop;
pub(crate) mod lease;
pub mod mapping;
pub mod nic;
pub(crate) mod stream;
pub(crate) mod swap;
