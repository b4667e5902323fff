//! Tells an event loop which requests have ended. The endpoint's thread rings it without the GIL.

use std::{
    io::{Read, Write},
    mem,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Wake, Waker},
};

use pyo3::prelude::*;

use super::request::Request;

/// `reader` has one byte while there are tokens.
struct Shared {
    tokens: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

impl Shared {
    fn tokens(&self) -> MutexGuard<'_, Vec<u64>> {
        self.tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Ring(Weak<Shared>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else {
            return;
        };
        let mut tokens = shared.tokens();
        if tokens.is_empty() {
            _ = (&shared.writer).write_all(&[0]);
        }
        tokens.push(self.1);
    }
}

/// Tells an event loop which requests have ended. It is not part of the package's interface.
#[pyclass(frozen, module = "gdr_window._native")]
pub struct Doorbell(Arc<Shared>);

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self(Arc::new(Shared {
            tokens: Mutex::default(),
            reader,
            writer,
        })))
    }

    /// Return the descriptor that can be read while `take` has tokens.
    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// Have `take` give this token once the request has ended.
    fn watch(&self, request: &Request, token: u64) {
        let waker = Waker::from(Arc::new(Ring(Arc::downgrade(&self.0), token)));
        let polled = Pin::new(&mut request.request.clone()).poll(&mut Context::from_waker(&waker));
        if polled.is_ready() {
            waker.wake();
        }
    }

    /// Return the tokens that have come since the last call.
    fn take(&self) -> PyResult<Vec<u64>> {
        let mut tokens = self.0.tokens();
        if !tokens.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(mem::take(&mut *tokens))
    }
}
