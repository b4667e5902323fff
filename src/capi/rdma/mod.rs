//! Sending and receiving. Without the `rdma` feature the functions exist, and say so.
#![cfg_attr(
    not(feature = "rdma"),
    allow(unused, reason = "the bodies are compiled out")
)]

/// A closure with this body, or one that fails if the feature is off.
#[cfg(feature = "rdma")]
macro_rules! with_rdma {
    ($body:expr) => {
        || $body
    };
}
#[cfg(not(feature = "rdma"))]
macro_rules! with_rdma {
    ($body:expr) => {
        || {
            Err(crate::capi::status::Failure::new(
                crate::capi::status::GDRW_ERROR_UNSUPPORTED,
                "this library was built without RDMA; use `make install FEATURES=rdma`",
            ))
        }
    };
}

mod options;
mod reports;

mod frames;
mod ring;
mod server;
mod transfers;
