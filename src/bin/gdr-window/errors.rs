//! The command's own errors, and how it sorts those of the library.

use std::io;

use anyhow::Result;
use gdr_window::{Error, ErrorKind, Limit};

/// A flag that is wrong, or flags that make no sense together. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(pub String);

/// Why a check does not apply.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Skip(reason.into()).into())
}

fn library_error(error: &anyhow::Error) -> Option<&Error> {
    // A cursor wraps the library's error in an `io::Error`.
    let from_cursor = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
    error.downcast_ref().or_else(from_cursor)
}

/// Whether a failure is the library's, and of this kind.
pub fn has_kind(error: &anyhow::Error, kind: ErrorKind) -> bool {
    library_error(error).map(Error::kind) == Some(kind)
}

/// Whether a failure comes from a lack of BAR1 space, which other programs can cause at any time.
pub fn is_bar1_busy(error: &anyhow::Error) -> bool {
    let limit = library_error(error).and_then(Error::limit);
    has_kind(error, ErrorKind::NoRoom) && matches!(limit, Some(Limit::Bar1 | Limit::Share))
}

pub fn is_bad_usage(error: &anyhow::Error) -> bool {
    error.is::<BadUsage>() || matches!(error.downcast_ref(), Some(Error::BudgetTooSmall { .. }))
}
