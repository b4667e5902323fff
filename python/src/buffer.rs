//! The class `Buffer`.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use dlpark::python::ExportRequest;
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyBytes, PyDict, PyTuple},
};

use crate::{
    arguments::{self, ByteCount, range_within},
    arrays::{Array, Role, new_bytes},
    errors::{Error, OrRaise},
    export,
    files::Descriptor,
    handle::Handle,
    lease::Lease,
    memory::{Memory, SharedMemory},
    rows::rows,
    streams::{self, stream_handle},
};

/// A range of GPU memory, from `adopt` or `Gpu.alloc`. Offsets and lengths are in bytes.
///
/// Every call works from any thread, and has ended on the GPU when it returns. A copy first waits
/// for the current stream of the array that was adopted, or of the library that the buffer was
/// exported to. Its `wait` overrides the one given to `adopt` or `alloc`. `lease`, `flush` and a
/// lease's own calls never wait.
///
/// `from_dlpack` of PyTorch, CuPy or JAX takes a buffer as one dimension of uint8, and that array
/// keeps the memory alive.
#[pyclass(frozen, weakref, module = "gdr_window")]
pub struct Buffer {
    handle: Handle<Py<SharedMemory>>,
    /// A consumer of the CUDA array interface holds only this object, so `close` must leave it the
    /// memory.
    shown_by_interface: OnceLock<Py<SharedMemory>>,
    /// Whether a copy waits for the current stream, unless it is told otherwise.
    waits: bool,
    /// The length in bytes.
    #[pyo3(get)]
    nbytes: u64,
    /// Whether the array that was adopted may not be changed.
    #[pyo3(get)]
    readonly: bool,
}

impl Buffer {
    pub fn new(py: Python, memory: Arc<Memory>, waits: bool) -> PyResult<Self> {
        Ok(Self::of_shared(Py::new(py, SharedMemory(memory))?, waits))
    }

    fn of_shared(shared: Py<SharedMemory>, waits: bool) -> Self {
        let memory = &shared.get().0;
        Self {
            nbytes: memory.buffer.len(),
            readonly: memory.is_read_only,
            waits,
            shown_by_interface: OnceLock::new(),
            handle: Handle::new(Arc::new(shared)),
        }
    }

    /// Returns another buffer of the same memory.
    pub fn alias(&self, py: Python, waits: bool) -> PyResult<Self> {
        Ok(Self::of_shared(self.shared(py)?, waits))
    }

    fn shared(&self, py: Python) -> PyResult<Py<SharedMemory>> {
        Ok(self.handle.get("buffer")?.clone_ref(py))
    }

    pub fn waits(&self, asked: Option<bool>) -> bool {
        asked.unwrap_or(self.waits)
    }

    pub fn memory(&self) -> PyResult<Arc<Memory>> {
        Ok(self.handle.get("buffer")?.get().0.clone())
    }

    /// Returns `nbytes` from `offset` on, or all the rest.
    fn range(&self, offset: ByteCount, nbytes: Option<ByteCount>) -> PyResult<Range<u64>> {
        let rest = self.nbytes.saturating_sub(offset.0);
        range_within(
            self.nbytes,
            offset.0,
            nbytes.map_or(rest, |nbytes| nbytes.0),
        )
    }

    fn fill(
        &self,
        py: Python,
        offset: u64,
        out: &mut [u8],
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let memory = self.memory()?;
        let route = arguments::route(route)?;
        range_within(self.nbytes, offset, out.len() as u64)?;
        let _held = memory.for_reading(py, self.waits(wait))?;
        py.detach(|| memory.buffer.read_via(route, offset, out))
            .map(drop)
            .or_raise()
    }
}

#[pymethods]
impl Buffer {
    /// The device address of the first byte, for kernels.
    #[getter]
    fn device_ptr(&self, py: Python) -> PyResult<u64> {
        self.memory()?.give_out_address(py)
    }

    /// Copy the bytes of a contiguous host array to `offset`. Its element type does not matter.
    ///
    /// The route "window" is CPU stores through BAR1, "engine" is the GPU's copy engine, and "auto"
    /// is whichever is faster.
    #[pyo3(signature = (offset, data, *, route="auto", wait=None))]
    fn write(
        &self,
        py: Python,
        offset: ByteCount,
        data: &Bound<PyAny>,
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let memory = self.memory()?;
        let route = arguments::route(route)?;
        let data = Array::on_host(data, Role::Source)?;
        let bytes = data.bytes();
        range_within(self.nbytes, offset.0, bytes.len() as u64)?;
        let _held = memory.for_writing(py, self.waits(wait))?;
        py.detach(|| memory.buffer.write_via(route, offset.0, bytes))
            .map(drop)
            .or_raise()
    }

    /// Return `nbytes` bytes from `offset`. The routes are those of `write`.
    #[pyo3(signature = (offset, nbytes, *, route="auto", wait=None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: ByteCount,
        nbytes: ByteCount,
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.range(offset, Some(nbytes))?;
        new_bytes(py, nbytes.0, |out| {
            self.fill(py, offset.0, out, route, wait)
        })
    }

    /// Fill a contiguous host array with the bytes from `offset` on. The routes are those of
    /// `write`.
    #[pyo3(signature = (offset, out, *, route="auto", wait=None))]
    fn read_into(
        &self,
        py: Python,
        offset: ByteCount,
        out: &Bound<PyAny>,
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let mut out = Array::on_host(out, Role::Destination)?;
        self.fill(py, offset.0, out.bytes_mut()?, route, wait)
    }

    /// Copy many ranges of a contiguous host array to the buffer, as if in order.
    ///
    /// `ranges` is an (n, 3) array of integers, or a list of triples. Each row is an offset in
    /// `data`, an offset in the buffer and a length, all in bytes. A bad row raises an error that
    /// gives its index, before any byte moves. The routes are those of `write`, and only "auto" may
    /// launch a kernel.
    #[pyo3(signature = (data, ranges, *, route="auto", wait=None))]
    fn write_batch(
        &self,
        py: Python,
        data: &Bound<PyAny>,
        ranges: &Bound<PyAny>,
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let memory = self.memory()?;
        let route = arguments::route(route)?;
        let rows = rows(ranges)?;
        let data = Array::on_host(data, Role::Source)?;
        let bytes = data.bytes();
        let _held = memory.for_writing(py, self.waits(wait))?;
        py.detach(|| memory.buffer.write_rows_via(route, bytes, &rows))
            .or_raise()
    }

    /// Copy many ranges of the buffer to a contiguous host array, as if in order.
    ///
    /// The rows are those of `write_batch`: an offset in `out`, an offset in the buffer and a
    /// length. Bytes of `out` that are in no row stay untouched.
    #[pyo3(signature = (out, ranges, *, route="auto", wait=None))]
    fn read_batch(
        &self,
        py: Python,
        out: &Bound<PyAny>,
        ranges: &Bound<PyAny>,
        route: &str,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let memory = self.memory()?;
        let route = arguments::route(route)?;
        let rows = rows(ranges)?;
        let mut out = Array::on_host(out, Role::Destination)?;
        let out = out.bytes_mut()?;
        let _held = memory.for_reading(py, self.waits(wait))?;
        py.detach(|| memory.buffer.read_rows_via(route, out, &rows))
            .or_raise()
    }

    /// Fill the buffer with the bytes of an open binary file from `file_offset` on. `offset` and
    /// `nbytes` choose a part of the buffer.
    ///
    /// Several threads read, and host memory stays bounded. The file's own position is neither used
    /// nor moved. A file that is too short raises EOFError, and one that cannot be read OSError.
    /// The exception's `done` is the number of bytes that were copied. Any offset and length work
    /// with O_DIRECT too.
    #[pyo3(
        signature = (file, file_offset, *, offset=ByteCount(0), nbytes=None, wait=None),
        text_signature = "($self, file, file_offset, *, offset=0, nbytes=None, wait=None)"
    )]
    fn copy_from_file(
        &self,
        file: &Bound<PyAny>,
        file_offset: ByteCount,
        offset: ByteCount,
        nbytes: Option<ByteCount>,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let py = file.py();
        let memory = self.memory()?;
        let range = self.range(offset, nbytes)?;
        let file = Descriptor::of(file)?;
        let _held = memory.for_writing(py, self.waits(wait))?;
        py.detach(|| memory.buffer.copy_from_file(range, &file, file_offset.0))
            .or_raise()
    }

    /// Write the buffer to an open binary file at `file_offset`, as `copy_from_file` reads one.
    ///
    /// A full disk raises OSError, whose `done` is the number of bytes that are known to be
    /// written. A file that is open for appending raises ValueError. With O_DIRECT, a part of a
    /// block at either end goes through the page cache, and the flag is cleared for just that
    /// write.
    #[pyo3(
        signature = (file, file_offset, *, offset=ByteCount(0), nbytes=None, wait=None),
        text_signature = "($self, file, file_offset, *, offset=0, nbytes=None, wait=None)"
    )]
    fn copy_to_file(
        &self,
        file: &Bound<PyAny>,
        file_offset: ByteCount,
        offset: ByteCount,
        nbytes: Option<ByteCount>,
        wait: Option<bool>,
    ) -> PyResult<()> {
        let py = file.py();
        let memory = self.memory()?;
        let range = self.range(offset, nbytes)?;
        let file = Descriptor::of(file)?;
        let _held = memory.for_reading(py, self.waits(wait))?;
        py.detach(|| memory.buffer.copy_to_file(range, &file, file_offset.0))
            .or_raise()
    }

    /// Keep `nbytes` bytes at `offset` mapped until the lease is closed, for the lowest latency.
    ///
    /// Leases may hold three quarters of the GPU's budget. If others leave no room, this waits for
    /// up to five seconds, and then raises Error.
    fn lease(&self, py: Python, offset: ByteCount, nbytes: ByteCount) -> PyResult<Lease> {
        let shared = self.shared(py)?;
        let range = self.range(offset, Some(nbytes))?;
        let memory = &shared.get().0;
        let _held = memory.hold(py)?;
        let lease = py.detach(|| memory.buffer.lease(range)).or_raise()?;
        Ok(Lease::new(lease, shared))
    }

    /// Wait for the work that is queued on a stream, so that reads see it and writes cannot disturb
    /// it.
    ///
    /// Pass a stream of PyTorch or CuPy, any object with `__cuda_stream__`, or the handle of a live
    /// stream. The handle 0 is the default stream.
    fn wait_for(&self, py: Python, stream: &Bound<PyAny>) -> PyResult<()> {
        streams::wait_for(py, &self.memory()?.buffer, stream_handle(stream)?)
    }

    /// Return once every finished write to this GPU, from any thread, is visible to running
    /// kernels.
    fn flush(&self, py: Python) -> PyResult<()> {
        let memory = self.memory()?;
        let _held = memory.hold(py)?;
        py.detach(|| memory.buffer.flush()).or_raise()
    }

    /// Let go of the memory. Later calls raise ValueError.
    ///
    /// Leases, exported arrays, requests and exposed names keep the memory for as long as they
    /// live. So does this object, once its CUDA array interface has been read.
    fn close(&self) {
        self.handle.close();
    }

    /// Close the buffer, and free its memory without waiting for the kernels that are queued. None
    /// may use it.
    ///
    /// This is for a program with a kernel that never ends, behind which the memory would otherwise
    /// stay. If a lease, an exported array or a call still holds the memory, this closes the buffer
    /// and raises Error.
    fn free_now(&self) -> PyResult<()> {
        let memory = self.handle.close().map(|shared| shared.get().0.clone());
        match memory.map(Arc::into_inner) {
            None => Ok(()),
            Some(Some(memory)) => memory.buffer.free_now().or_raise(),
            Some(None) => Err(Error::new_err(
                "cannot free the buffer: a lease, an exported array or a call still uses it; release those first",
            )),
        }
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
        let memory = self.memory()?;
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        export::dlpack(py, &memory, &request)
    }

    /// Return DLPack's number for CUDA, and the GPU's number.
    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        export::dlpack_device(&*self.memory()?)
            .map(|device| (device.device_type.0, device.device_id))
    }

    /// The memory as version 3 of the CUDA array interface describes it.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let shared = self.shared(py)?;
        export::cuda_array_interface(py, &shared.get().0)
            .inspect(|_| _ = self.shown_by_interface.set(shared))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(self.shown_by_interface.get())?;
        visit.call(self.handle.peek().as_deref())
    }

    fn __len__(&self) -> usize {
        self.nbytes as usize
    }

    fn __repr__(&self) -> String {
        let location = match self.memory().map(|memory| memory.index) {
            Ok(Some(index)) => format!("on GPU {index}"),
            Ok(None) => "on a simulated GPU".into(),
            Err(_) => "that is closed".into(),
        };
        format!("<gdr_window.Buffer of {} bytes {location}>", self.nbytes)
    }
}
