//! Lets a CPU or an RDMA NIC reach a GPU buffer of any size through a small BAR1.
//!
//! An RTX A4000 has 16 GB of memory behind only 256 MiB of BAR1. This library keeps a window of
//! *slots* (pinned and mapped pieces of buffers) within one hard *budget* for each GPU, and slides
//! it on demand. Each copy takes the faster of two [routes](Route): through that window, or by the
//! GPU's copy engine.
//!
//! ```
//! use gdr_window::{GIB, Gpu};
//!
//! # let sim = gdr_window::sim::Sim::new()?;
//! let gpu = Gpu::builder().device(0)
//! #   .sim(&sim)
//!     .open()?;
//! let buffer = gpu.alloc(8 * GIB)?;
//! buffer.write_at(5 * GIB + 3, b"any offset, any length, any thread")?;
//!
//! let doorbell = buffer.lease(0..64)?; // resident until dropped
//! doorbell.publish_u32(0, 1)?; // flush the writes so far, then store the flag once
//! println!("{}", gpu.stats());
//! # Ok::<(), gdr_window::Error>(())
//! ```
//!
//! Start at [`Gpu`] and [`Buffer`]. [`Lease`] gives the lowest latency, [`ContiguousLease`] one
//! pointer, and [`LeaseRequest`] a wait that does not block. [`Buffer::write_rows`] and [`strided`]
//! copy scattered data. [`nic`] serves RDMA, and [`sim`] lets you test without a GPU. Sort errors
//! by their [`kind`](Error::kind).
//!
//! # Ordering
//!
//! A write is fenced before it returns, so a kernel launched afterwards sees it, and so does a
//! read by any route. For a kernel that is already running, or a NIC, call [`Buffer::flush`] or
//! use [`Lease::publish_u32`]. To see what your own kernels wrote, call [`Buffer::wait_for`] with
//! their stream. Overlapping writes from two threads give unspecified bytes and nothing worse.
//!
//! # Forks
//!
//! In a forked child, calls on inherited handles give [`Error::Forked`] and drops do nothing.
#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::print_stdout,
        clippy::print_stderr
    )
)]

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("gdr-window runs on Linux, on x86-64 and 64-bit Arm");

// From the bottom layer up. Each uses only those before it.
mod stats;

mod error;

mod process;
mod range;
mod unavailable;

mod free_list;
mod intervals;
mod running_median;

mod device;

mod copy;

mod backend;

mod engine;
mod window;

mod state;

mod route;

mod api;

pub mod pool;
pub mod probe;
#[cfg(feature = "rdma")]
pub mod rdma;

#[cfg(feature = "capi")]
mod capi;

#[cfg(feature = "cudarc")]
pub use {bytemuck, cudarc};

pub use self::{
    api::{
        batch::Row,
        buffer::Buffer,
        builder::GpuBuilder,
        cursor::Cursor,
        gpu::Gpu,
        lease::{Awaited, ContiguousLease, Lease, LeaseRequest, Leases, View},
        nic,
        stream::{OwnedStream, Stream, StreamMark, StreamWork},
        strided,
        swap::{HostBuffer, Swap},
    },
    backend::Backend,
    error::{Error, ErrorKind, Limit, Rejected, Result},
    state::Route,
    stats::{Bar1, Stats},
};

/// A simulated small-BAR GPU, for testing without hardware. The library never picks it by itself.
pub mod sim {
    pub use crate::device::sim::{Call, Counts, Sim, SimBuilder};
}

// What only our own front ends need. It may change in any release.
#[doc(hidden)]
pub use api::{instruments, mapping};

/// What our own front ends need to behave well in someone else's process.
#[doc(hidden)]
pub mod guest {
    pub use crate::process::{BlockedSignals, Uncancellable, fence_all_threads, spawn_thread};
}

/// 1,024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB.
pub const MIB: u64 = 1 << 20;
/// 1,024 MiB.
pub const GIB: u64 = 1 << 30;

/// The settings of a property test that tries the same cases in every run.
#[cfg(test)]
fn seeded(seed: u64) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Has the README's example compiled as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
