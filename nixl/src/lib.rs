//! The NIXL back end `GDRW`. NIXL calls the C++ class in `cpp/`, which calls `calls`, which
//! converts arguments and errors for `gdr_window::rdma::agent`.
#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

// From the bottom layer up. Each uses only those before it.
mod log;
mod release;
mod status;

mod calls;
mod entry;
