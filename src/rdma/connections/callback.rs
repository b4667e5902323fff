//! The caller's code that hears of each range of a transfer as it is delivered.

use std::{io, ops::Range};

use crate::rdma::error::{Error, Result};

type Function<'a> = Box<dyn FnMut(Range<u64>) -> io::Result<()> + 'a>;

#[derive(Default)]
pub(super) struct Callback<'a>(Option<Function<'a>>);

impl<'a> Callback<'a> {
    pub fn new(function: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        Self(Some(Box::new(function)))
    }

    /// Calls it with `offsets` moved up by `start`, unless they are empty.
    pub fn call(&mut self, start: u64, offsets: Range<u64>) -> Result<()> {
        match &mut self.0 {
            Some(function) if !offsets.is_empty() => {
                function(start + offsets.start..start + offsets.end)
                    .map_err(|cause| Error::Callback { cause })
            }
            _ => Ok(()),
        }
    }
}
