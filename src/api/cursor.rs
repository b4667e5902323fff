//! `std::io` over a buffer.

use std::{
    io::{self, Read, Seek, SeekFrom, Write},
    sync::Arc,
};

use crate::{
    copy::HostData,
    error::{Error, Result},
    process::ProcessLocal,
    range, route,
    state::{BufferState, Route},
};

/// How long a sequential run must be before slots are mapped ahead of it.
const LEAST_SCAN: u64 = 256 << 10;

/// A position in a [`Buffer`](crate::Buffer), for `Read`, `Write` and `Seek`.
///
/// Nothing is buffered, so each read sees the bytes as they are then. For many small reads, wrap it
/// in a [`BufReader`](io::BufReader). `flush` is [`Buffer::flush`](crate::Buffer::flush), and a
/// write at the end is an error.
#[derive(derive_more::Debug)]
#[debug("Cursor(at {position})")]
pub struct Cursor<'a> {
    state: &'a ProcessLocal<Arc<BufferState>>,
    position: u64,
    /// Where the present sequential run began.
    run_start: u64,
    /// Where the run must get to before more slots are asked for.
    next_hint: u64,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(state: &'a ProcessLocal<Arc<BufferState>>) -> Self {
        Self {
            state,
            position: 0,
            run_start: 0,
            next_hint: 0,
        }
    }

    fn left(&self) -> u64 {
        range::len(&self.state.range).saturating_sub(self.position)
    }

    /// Copies at the position. A copy that fails midway counts as a short one.
    fn copy(&mut self, data: HostData) -> Result<usize> {
        let state = self.state.get()?;
        let len = data.len();
        let route = state.handle.settings.route;
        if route == Route::Window
            || (route == Route::Auto && !data.is_read() && route::suits_scan(state, len))
        {
            self.map_ahead(len);
        }
        match route::copy(state, route, self.position, data) {
            Ok(_) => Ok(len as usize),
            Err(Error::Partial { done, .. }) => Ok(done as usize),
            Err(error) => Err(error),
        }
    }

    /// Asks for slots to be mapped ahead, by as many bytes as the run has covered.
    fn map_ahead(&mut self, len: u64) {
        let run = self.position - self.run_start;
        let Some(region) = self.state.region() else {
            return;
        };
        if run < LEAST_SCAN || self.position < self.next_hint || len > self.left() {
            return;
        }
        let window = &self.state.gpu().window;
        let whole = &self.state.range;
        self.next_hint = self.position + (run / 2).min(window.budget() / 16).min(8 << 20);
        let at = whole.start + self.position;
        window.read_ahead(
            region,
            at,
            &(whole.start + self.run_start..whole.end.min(at + len + 2 * run)),
        );
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.state.get()?;
        let len = self.left().min(out.len() as u64) as usize;
        if len == 0 {
            return Ok(0);
        }
        let read = self.copy(HostData::Read(&mut out[..len]))?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Write for Cursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        // At the end of the buffer the whole write is passed on, so that its error has the right
        // figures.
        let len = match self.left() {
            0 => bytes.len(),
            left => bytes.len().min(left as usize),
        };
        let written = self.copy(HostData::Write(&bytes[..len]))?;
        self.position += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(route::flush(self.state.get()?)?)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(delta) => range::len(&self.state.range).checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        let outside = || {
            Error::invalid(
                "seek",
                format!(
                    "{to:?} from {} leads before the start or overflows",
                    self.position
                ),
            )
        };
        self.position = position.ok_or_else(outside)?;
        self.run_start = self.position;
        self.next_hint = 0;
        Ok(self.position)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        Ok(self.position)
    }
}
