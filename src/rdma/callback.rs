//! The caller's code that hears of each range of a transfer as it is delivered.

use std::{
    io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use super::error::{Error, Result};

type Function<'a> = Box<dyn FnMut(Range<u64>) -> io::Result<()> + 'a>;

#[derive(Default)]
pub(super) struct Callback<'a>(Option<Function<'a>>);

impl<'a> Callback<'a> {
    pub fn new(function: impl FnMut(Range<u64>) -> io::Result<()> + 'a) -> Self {
        Self(Some(Box::new(function)))
    }

    /// Calls it, unless the range is empty. A panic is returned, so that the link can be stopped
    /// before it goes on.
    pub fn call(&mut self, range: Range<u64>) -> thread::Result<Result<()>> {
        let Some(function) = self.0.as_mut().filter(|_| !range.is_empty()) else {
            return Ok(Ok(()));
        };
        catch_unwind(AssertUnwindSafe(|| {
            function(range).map_err(|cause| Error::Callback { cause })
        }))
    }
}
