//! The class `Lease`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use gdr_window::{Awaited, Error};
use pyo3::{
    PyTraverseError, PyVisit,
    exceptions::PyOverflowError,
    prelude::*,
    types::{PyBytes, PyTuple},
};

use crate::{
    arguments::{self, ByteCount, range_within, unsigned},
    arrays::{Array, Role, new_bytes},
    errors::OrRaise,
    handle::Handle,
    memory::{Memory, SharedMemory},
    streams::SIGNAL_PERIOD,
};

// Beside a busy Python thread, getting the GIL back takes 5 ms. So short calls keep it.
/// The longest copy that keeps the GIL. Reading this much takes about 20 µs.
const COPY_WITH_GIL: usize = 16 << 10;
/// How long a wait keeps the GIL.
const WAIT_WITH_GIL: Duration = Duration::from_micros(20);

struct Leased {
    lease: gdr_window::Lease,
    shared: Py<SharedMemory>,
}

impl Leased {
    #[inline]
    fn memory(&self) -> &Memory {
        &self.shared.get().0
    }

    #[inline]
    fn checked<T>(&self, py: Python, access: impl FnOnce(&gdr_window::Lease) -> T) -> PyResult<T> {
        let _held = self.memory().hold(py)?;
        self.lease.check_memory().or_raise()?;
        Ok(access(&self.lease))
    }
}

/// A range of a buffer that stays mapped until the lease is closed. It comes from `Buffer.lease`,
/// and keeps the buffer's memory alive.
///
/// Its calls check that the memory is still its array's, go straight to it, and never wait for a
/// stream. Offsets count from the lease's start, in bytes. A word's device address must be a
/// multiple of its size.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Lease {
    handle: Handle<Leased>,
    /// Where the lease starts in its buffer.
    #[pyo3(get)]
    offset: u64,
    /// The length in bytes.
    #[pyo3(get)]
    nbytes: u64,
}

fn word32(value: &Bound<PyAny>) -> PyResult<u32> {
    unsigned::<_, PyOverflowError>(value, "a 32-bit word", u32::MAX)
}

fn word64(value: &Bound<PyAny>) -> PyResult<u64> {
    unsigned::<_, PyOverflowError>(value, "a 64-bit word", u64::MAX)
}

/// Runs a copy of `len` bytes, without the GIL if it is long.
fn run_copy(
    py: Python,
    len: usize,
    copy: impl FnOnce() -> gdr_window::Result<()> + Send,
) -> gdr_window::Result<()> {
    if len > COPY_WITH_GIL {
        py.detach(copy)
    } else {
        copy()
    }
}

impl Lease {
    pub fn new(lease: gdr_window::Lease, shared: Py<SharedMemory>) -> Self {
        Self {
            offset: lease.offset(),
            nbytes: lease.len(),
            handle: Handle::new(Arc::new(Leased { lease, shared })),
        }
    }

    /// Runs an access, after checking that the memory has not been freed or replaced.
    #[inline]
    fn reading<T>(&self, py: Python, access: impl FnOnce(&gdr_window::Lease) -> T) -> PyResult<T> {
        self.handle.get("lease")?.checked(py, access)
    }

    /// Does that for a write.
    #[inline]
    fn writing(
        &self,
        py: Python,
        write: impl FnOnce(&gdr_window::Lease) -> gdr_window::Result<()>,
    ) -> PyResult<()> {
        let leased = self.handle.get("lease")?;
        leased.memory().check_writable()?;
        leased.checked(py, write)?.or_raise()?;
        leased.memory().record_write(py)
    }

    fn fill(&self, py: Python, offset: u64, out: &mut [u8]) -> PyResult<()> {
        self.reading(py, |lease| {
            run_copy(py, out.len(), || lease.read_at(offset, out))
        })?
        .or_raise()
    }

    /// Waits for one period after another, until the word is as awaited or the time is up. Returns
    /// the word.
    fn wait(
        &self,
        py: Python,
        offset: u64,
        awaited: Awaited,
        timeout: Option<f64>,
    ) -> PyResult<u64> {
        let timeout = arguments::timeout(timeout)?;
        let started = Instant::now();
        let wait = |lease: &gdr_window::Lease, until| {
            lease.wait_since(offset, awaited, started, timeout.min(until))
        };
        let mut result = self.reading(py, |lease| wait(lease, WAIT_WITH_GIL))?;
        while let Err(Error::TimedOut { waited, .. }) = result
            && waited < timeout
        {
            py.check_signals()?;
            result = self.reading(py, |lease| {
                py.detach(|| wait(lease, waited + SIGNAL_PERIOD))
            })?;
        }
        result.or_raise()
    }
}

#[pymethods]
impl Lease {
    /// Return the 32-bit word at `offset`, by one load.
    fn load_u32(&self, py: Python, offset: ByteCount) -> PyResult<u32> {
        self.reading(py, |lease| lease.load_u32(offset.0))?
            .or_raise()
    }

    /// Return the 64-bit word at `offset`, by one load.
    fn load_u64(&self, py: Python, offset: ByteCount) -> PyResult<u64> {
        self.reading(py, |lease| lease.load_u64(offset.0))?
            .or_raise()
    }

    /// Set the 32-bit word at `offset`, by one store. A value that does not fit raises
    /// OverflowError.
    fn store_u32(&self, py: Python, offset: ByteCount, value: &Bound<PyAny>) -> PyResult<()> {
        let value = word32(value)?;
        self.writing(py, |lease| lease.store_u32(offset.0, value))
    }

    /// Set the 64-bit word at `offset`, by one store. A value that does not fit raises
    /// OverflowError.
    fn store_u64(&self, py: Python, offset: ByteCount, value: &Bound<PyAny>) -> PyResult<()> {
        let value = word64(value)?;
        self.writing(py, |lease| lease.store_u64(offset.0, value))
    }

    /// Flush, and then store a 32-bit flag. A kernel that sees the flag sees every write that had
    /// returned.
    fn publish_u32(&self, py: Python, offset: ByteCount, value: &Bound<PyAny>) -> PyResult<()> {
        let value = word32(value)?;
        self.writing(py, |lease| lease.publish_u32(offset.0, value))
    }

    /// Flush, and then store a 64-bit flag. A kernel that sees the flag sees every write that had
    /// returned.
    fn publish_u64(&self, py: Python, offset: ByteCount, value: &Bound<PyAny>) -> PyResult<()> {
        let value = word64(value)?;
        self.writing(py, |lease| lease.publish_u64(offset.0, value))
    }

    /// Wait until the 32-bit word at `offset` equals `value`, or raise TimeoutError after `timeout`
    /// seconds.
    ///
    /// Other threads run meanwhile, and Ctrl-C works. If a kernel crashes, it raises Error. The
    /// wait polls, so the flag must keep its value until it has been seen.
    #[pyo3(signature = (offset, value, timeout=None))]
    fn wait_u32(
        &self,
        py: Python,
        offset: ByteCount,
        value: &Bound<PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        self.wait(py, offset.0, Awaited::U32(word32(value)?), timeout)
            .map(drop)
    }

    /// Wait as `wait_u32` does, for a 64-bit word.
    #[pyo3(signature = (offset, value, timeout=None))]
    fn wait_u64(
        &self,
        py: Python,
        offset: ByteCount,
        value: &Bound<PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        self.wait(py, offset.0, Awaited::U64(word64(value)?), timeout)
            .map(drop)
    }

    /// Wait as `wait_u32` does, until a 32-bit counter has reached or passed `value`. Return the
    /// counter.
    ///
    /// The counter may wrap around. It has reached `value` if it is less than 2**31 ahead, modulo
    /// 2**32.
    #[pyo3(signature = (offset, value, timeout=None))]
    fn wait_at_least_u32(
        &self,
        py: Python,
        offset: ByteCount,
        value: &Bound<PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<u64> {
        self.wait(py, offset.0, Awaited::AtLeastU32(word32(value)?), timeout)
    }

    /// Wait as `wait_at_least_u32` does, for a 64-bit counter, which may be less than 2**63 ahead.
    #[pyo3(signature = (offset, value, timeout=None))]
    fn wait_at_least_u64(
        &self,
        py: Python,
        offset: ByteCount,
        value: &Bound<PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<u64> {
        self.wait(py, offset.0, Awaited::AtLeastU64(word64(value)?), timeout)
    }

    /// Copy the bytes of a contiguous host array to `offset`.
    fn write(&self, py: Python, offset: ByteCount, data: &Bound<PyAny>) -> PyResult<()> {
        let data = Array::on_host(data, Role::Source)?;
        let bytes = data.bytes();
        self.writing(py, |lease| {
            run_copy(py, bytes.len(), || lease.write_at(offset.0, bytes))
        })
    }

    /// Return `nbytes` bytes from `offset`. Past a few KiB, `Buffer.read` is faster.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: ByteCount,
        nbytes: ByteCount,
    ) -> PyResult<Bound<'py, PyBytes>> {
        range_within(self.nbytes, offset.0, nbytes.0)?;
        new_bytes(py, nbytes.0, |out| self.fill(py, offset.0, out))
    }

    /// Fill a contiguous host array with the bytes from `offset` on.
    fn read_into(&self, py: Python, offset: ByteCount, out: &Bound<PyAny>) -> PyResult<()> {
        let mut out = Array::on_host(out, Role::Destination)?;
        self.fill(py, offset.0, out.bytes_mut()?)
    }

    /// Return once every finished write to this GPU is visible to running kernels.
    fn flush(&self, py: Python) -> PyResult<()> {
        self.reading(py, |lease| lease.flush())?.or_raise()
    }

    /// End the lease. Later calls raise ValueError, and so does a wait in another thread.
    fn close(&self) {
        self.handle.close();
    }

    fn __enter__(this: Bound<Self>) -> PyResult<Bound<Self>> {
        this.get().handle.get("lease").map(|_| this)
    }

    #[pyo3(signature = (*_exception), text_signature = "($self, *exception)")]
    fn __exit__(&self, _exception: &Bound<PyTuple>) {
        self.close();
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(self.handle.peek().as_ref().map(|leased| &leased.shared))
    }

    fn __len__(&self) -> usize {
        self.nbytes as usize
    }

    fn __repr__(&self) -> String {
        format!(
            "<gdr_window.Lease of {} bytes at offset {}>",
            self.nbytes, self.offset
        )
    }
}
