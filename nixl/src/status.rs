//! NIXL's status codes, and which error gives which.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gdr_window::{
    ErrorKind,
    rdma::{self, agent::Error},
};

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Status {
    InProgress = 1,
    Success = 0,
    InvalidParameter = -2,
    BackendFailed = -3,
    NotFound = -4,
    NotAllowed = -6,
    Unsupported = -9,
    /// This tells NIXL, or the server above it, to forget the peer's metadata.
    RemoteDisconnected = -10,
    Cancelled = -11,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        let cause = match error {
            Error::Unreachable { .. } => return Self::RemoteDisconnected,
            Error::UnknownAgent(_) | Error::UnknownRegion | Error::Deregistered(_) => {
                return Self::NotFound;
            }
            Error::Endpoint(cause) => cause.reason(),
        };
        match cause {
            rdma::Error::ReadOnly { .. } => Self::NotAllowed,
            rdma::Error::Cancelled => Self::Cancelled,
            rdma::Error::RowOutOfBounds { .. } => Self::InvalidParameter,
            rdma::Error::Gpu(cause) if cause.kind() == ErrorKind::InvalidInput => {
                Self::InvalidParameter
            }
            _ => Self::BackendFailed,
        }
    }
}

/// Runs one of NIXL's calls, and logs its failure. `action` follows "cannot". No panic gets past.
pub fn run(action: &str, call: impl FnOnce() -> Result<Status, Error>) -> Status {
    let logged = || {
        call().unwrap_or_else(|error| {
            tracing::error!("GDRW cannot {action}: {error}");
            Status::from(&error)
        })
    };
    catch_unwind(AssertUnwindSafe(logged)).unwrap_or(Status::BackendFailed)
}
