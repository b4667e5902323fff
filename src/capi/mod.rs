//! The C interface. cbindgen makes `include/gdr_window.h` from it, with these items' comments.
//!
//! Each function is the Rust one of the same name, run inside [`status::run`]. A nullable pointer
//! is an `Option`, so `unsafe` is left for byte ranges, callbacks and structs that can grow.
#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod status;

mod event_fd;

mod gpu;

mod batch;
mod buffer;
mod lease;
mod nic;
mod pool;
mod rdma;
mod request;
