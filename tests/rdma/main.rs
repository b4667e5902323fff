//! Streams over real libibverbs. The ignored tests need Soft-RoCE: `.ci/rdma` runs them in a guest.
//! Those in `gpu` need an NVIDIA GPU, and no NIC.
#![cfg(feature = "rdma")]

#[cfg(feature = "cli")]
mod commands;
mod faults;
mod gpu;
mod ingest;
mod rig;
mod streams;
mod wire;
