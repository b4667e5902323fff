//! The extension module beneath the Python package `gdr_window`. It converts arguments and errors,
//! and uses only the public Rust API.
//!
//! The doc comments of what Python sees become its docstrings. `gdr_window/_native.pyi` has the
//! types.
#![deny(unsafe_code)]

// From the bottom layer up. Each uses only those before it.
mod errors;
mod exit;

mod arguments;
mod files;
mod handle;
mod open_gpus;
mod pairs;
mod rows;
mod streams;

mod arrays;

mod memory;

mod export;
mod lease;

mod buffer;

mod functions;
mod gpu;
mod network;

/// The compiled part of `gdr_window`. Import its names from there.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        buffer::Buffer,
        errors::Error,
        functions::{adopt, copy},
        gpu::Gpu,
        lease::Lease,
        network::{Doorbell, Endpoint, Notification, Peer, Request},
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
