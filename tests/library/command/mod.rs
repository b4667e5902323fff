//! The `gdr-window` command, as a user runs it. `tests/rdma` covers `send` and `recv`.

mod benchmarks;
pub mod conformance;
mod doctor;
