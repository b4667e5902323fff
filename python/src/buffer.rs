//! The class `Buffer`.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use dlpark::python::ExportRequest;
use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyTuple},
};

use crate::{
    arguments::{self, ByteCount, descriptor, range_within, stream_handle},
    arrays::{Array, new_bytes, wait_for_handle},
    errors::OrRaise,
    export,
    handle::Handle,
    lease::Lease,
    memory::Memory,
};

/// A range of GPU memory, from `adopt` or `Gpu.alloc`. Offsets and lengths are in bytes.
///
/// Every call works from any thread, and has ended on the GPU when it returns. None waits for your kernels:
/// call `wait_for` with their stream first. `from_dlpack` of PyTorch, CuPy or JAX takes a buffer as one
/// dimension of uint8, and that array keeps the memory alive.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Buffer {
    handle: Handle<Memory>,
    /// A consumer of the CUDA array interface holds only this object, so `close` must leave it the memory.
    shown_by_interface: OnceLock<Arc<Memory>>,
    /// The length in bytes.
    #[pyo3(get)]
    nbytes: u64,
    /// Whether the array that was adopted may not be changed.
    #[pyo3(get)]
    readonly: bool,
}

impl Buffer {
    pub fn new(memory: Arc<Memory>) -> Self {
        let (nbytes, readonly) = (memory.buffer.len(), memory.is_read_only);
        Self { handle: Handle::new(memory), shown_by_interface: OnceLock::new(), nbytes, readonly }
    }

    pub fn memory(&self) -> PyResult<Arc<Memory>> {
        self.handle.get("buffer")
    }

    /// Returns `nbytes` from `offset` on, or all the rest.
    fn range(&self, offset: ByteCount, nbytes: Option<ByteCount>) -> PyResult<Range<u64>> {
        let rest = self.nbytes.saturating_sub(offset.0);
        range_within(self.nbytes, offset.0, nbytes.map_or(rest, |nbytes| nbytes.0))
    }

    fn fill(&self, py: Python, offset: u64, out: &mut [u8], route: &str) -> PyResult<()> {
        let (memory, route) = (self.memory()?, arguments::route(route)?);
        let buffer = memory.for_reading(py)?;
        py.detach(|| buffer.read_via(route, offset, out)).map(drop).or_raise()
    }
}

#[pymethods]
impl Buffer {
    /// The device address of the first byte, for kernels.
    #[getter]
    fn device_ptr(&self, py: Python) -> PyResult<u64> {
        self.memory()?.expose(py)
    }

    /// Copy the bytes of a contiguous host array to `offset`. Its element type does not matter.
    ///
    /// The route "window" is CPU stores through BAR1, "engine" is the GPU's copy engine, and "auto" is
    /// whichever is faster.
    #[pyo3(signature = (offset, data, *, route="auto"))]
    fn write(&self, py: Python, offset: ByteCount, data: &Bound<PyAny>, route: &str) -> PyResult<()> {
        let (memory, route, data) = (self.memory()?, arguments::route(route)?, Array::on_host(data)?);
        let (buffer, bytes) = (memory.for_writing(py)?, data.bytes());
        py.detach(|| buffer.write_via(route, offset.0, bytes)).map(drop).or_raise()
    }

    /// Return `nbytes` bytes from `offset`. The routes are those of `write`.
    #[pyo3(signature = (offset, nbytes, *, route="auto"))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: ByteCount,
        nbytes: ByteCount,
        route: &str,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.range(offset, Some(nbytes))?;
        new_bytes(py, nbytes.0, |out| self.fill(py, offset.0, out, route))
    }

    /// Fill a contiguous host array with the bytes from `offset` on. The routes are those of `write`.
    #[pyo3(signature = (offset, out, *, route="auto"))]
    fn read_into(&self, py: Python, offset: ByteCount, out: &Bound<PyAny>, route: &str) -> PyResult<()> {
        self.fill(py, offset.0, Array::on_host(out)?.bytes_mut()?, route)
    }

    /// Fill the buffer with the bytes of an open binary file from `file_offset` on. `offset` and `nbytes`
    /// choose a part of the buffer.
    ///
    /// Several threads read, and host memory stays bounded. The file's own position is neither used nor
    /// moved. A file that is too short raises EOFError, and one that cannot be read OSError. The exception's
    /// `done` is the number of bytes that were copied.
    #[pyo3(
        signature = (file, file_offset, *, offset=ByteCount(0), nbytes=None),
        text_signature = "($self, file, file_offset, *, offset=0, nbytes=None)"
    )]
    fn copy_from_file(
        &self,
        file: &Bound<PyAny>,
        file_offset: ByteCount,
        offset: ByteCount,
        nbytes: Option<ByteCount>,
    ) -> PyResult<()> {
        let (py, memory, range, file) =
            (file.py(), self.memory()?, self.range(offset, nbytes)?, descriptor(file)?);
        let buffer = memory.for_writing(py)?;
        py.detach(|| buffer.copy_from_file(range, file, file_offset.0)).or_raise()
    }

    /// Write the buffer to an open binary file at `file_offset`, in the way that `copy_from_file` reads.
    ///
    /// A full disk raises OSError, whose `done` is the number of bytes that are known to be written. A file that
    /// is open for appending raises ValueError.
    #[pyo3(
        signature = (file, file_offset, *, offset=ByteCount(0), nbytes=None),
        text_signature = "($self, file, file_offset, *, offset=0, nbytes=None)"
    )]
    fn copy_to_file(
        &self,
        file: &Bound<PyAny>,
        file_offset: ByteCount,
        offset: ByteCount,
        nbytes: Option<ByteCount>,
    ) -> PyResult<()> {
        let (py, memory, range, file) =
            (file.py(), self.memory()?, self.range(offset, nbytes)?, descriptor(file)?);
        let buffer = memory.for_reading(py)?;
        py.detach(|| buffer.copy_to_file(range, file, file_offset.0)).or_raise()
    }

    /// Keep `nbytes` bytes at `offset` mapped until the lease is closed, for the lowest latency.
    ///
    /// Leases may hold three quarters of the GPU's budget. If others leave no room, this waits for up to five
    /// seconds, and then raises Error.
    fn lease(&self, py: Python, offset: ByteCount, nbytes: ByteCount) -> PyResult<Lease> {
        let (memory, range) = (self.memory()?, self.range(offset, Some(nbytes))?);
        let buffer = memory.for_reading(py)?;
        Ok(Lease::new(py.detach(|| buffer.lease(range)).or_raise()?, memory))
    }

    /// Wait for the work that is queued on a stream, so that reads see it and writes cannot disturb it.
    ///
    /// Pass a stream of PyTorch or CuPy, any object with `__cuda_stream__`, or the handle of a live stream.
    /// The handle 0 is the default stream.
    fn wait_for(&self, py: Python, stream: &Bound<PyAny>) -> PyResult<()> {
        wait_for_handle(py, &self.memory()?.buffer, stream_handle(stream)?)
    }

    /// Return once every finished write, from any thread, is visible to running kernels.
    fn flush(&self, py: Python) -> PyResult<()> {
        let memory = self.memory()?;
        let buffer = memory.for_reading(py)?;
        py.detach(|| buffer.flush()).or_raise()
    }

    /// Let go of the memory. Later calls raise ValueError.
    ///
    /// Leases and exported arrays keep the memory for as long as they live. So does this object, once its CUDA
    /// array interface has been read.
    fn close(&self) {
        self.handle.close();
    }

    fn __enter__(this: Bound<Self>) -> PyResult<Bound<Self>> {
        this.get().memory().map(|_| this)
    }

    #[pyo3(signature = (*_exception), text_signature = "($self, *exception)")]
    fn __exit__(&self, _exception: &Bound<PyTuple>) {
        self.close();
    }

    /// Export the memory as a DLPack capsule, without a copy.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export::dlpack(py, &self.memory()?, &ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    /// Return DLPack's number for CUDA, and the GPU's number.
    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        export::dlpack_device(&*self.memory()?).map(|device| (device.device_type.0, device.device_id))
    }

    /// The memory as version 3 of the CUDA array interface describes it.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let memory = self.memory()?;
        export::cuda_array_interface(py, &memory).inspect(|_| _ = self.shown_by_interface.set(memory.clone()))
    }

    fn __len__(&self) -> usize {
        self.nbytes as usize
    }

    fn __repr__(&self) -> String {
        let place = match self.memory().map(|memory| memory.index) {
            Ok(Some(index)) => format!("on GPU {index}"),
            Ok(None) => "on a simulated GPU".into(),
            Err(_) => "that is closed".into(),
        };
        format!("<gdr_window.Buffer of {} bytes {place}>", self.nbytes)
    }
}
