//! libibverbs and librdmacm, through sideway.

mod events;
mod messages;
mod queue_pair;
mod registrar;
mod setup;

use std::{error, io, iter};

pub use self::registrar::{Access, Verbs};
pub(super) use self::{
    queue_pair::QueuePairLink,
    setup::{ListeningId, connect},
};
use super::error::Error;

/// sideway names the operation in its error, and keeps the system's reason further down.
fn system_cause(error: &dyn error::Error) -> io::Error {
    let root = iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    io::Error::other(root.to_string())
}

fn failed<E: error::Error>(call: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Call { call, cause: system_cause(&error) }
}
