//! CUDA streams, and waiting for their work.
#![allow(unsafe_code)]

use std::{ffi::c_void, fmt, marker::PhantomData};

use super::{buffer::Buffer, gpu::Gpu};
use crate::{
    device::{self, RawStream},
    error::Result,
    process::ProcessLocal,
};

/// A borrowed CUDA stream of the GPU's primary context. With the `cudarc` feature, a
/// `&CudaStream` or `&Arc<CudaStream>` converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Stream<'a> {
    pub(super) raw: RawStream,
    _owner: PhantomData<&'a ()>,
}

impl Stream<'_> {
    /// CUDA's legacy default stream. A simulated GPU takes this or any other, and has no work on it.
    pub const DEFAULT: Self = Self { raw: 0, _owner: PhantomData };

    /// Borrows a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    ///
    /// The stream must not be destroyed while this value is in use.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self { raw: stream.expose_provenance(), _owner: PhantomData }
    }
}

/// A CUDA stream that is destroyed when dropped. From [`Gpu::create_stream`].
pub struct OwnedStream(ProcessLocal<device::OwnedStream>);

impl OwnedStream {
    /// Returns its `CUstream`, which is null on a simulated GPU.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.raw())
    }
}

impl<'a> From<&'a OwnedStream> for Stream<'a> {
    fn from(stream: &'a OwnedStream) -> Self {
        Self { raw: stream.0.raw(), _owner: PhantomData }
    }
}

impl fmt::Debug for OwnedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedStream").field(&self.as_raw()).finish()
    }
}

impl Gpu {
    /// Creates a stream that does not synchronise with the default stream.
    ///
    /// It is for libraries that do not tell their stream, but make one of yours wait for it, as DLPack's
    /// producers do. Give them this one, and then call [`Buffer::wait_for`] with it.
    ///
    /// # Errors
    ///
    /// CUDA refuses.
    #[doc(alias = "cuStreamCreate")]
    pub fn create_stream(&self) -> Result<OwnedStream> {
        Ok(OwnedStream(ProcessLocal::new(device::OwnedStream::new(&self.handle.get()?.gpu.device)?)))
    }
}

impl Buffer {
    /// Waits for the work queued on `stream` so far. After it, reads, leases and NICs see what that
    /// work wrote, and writes cannot disturb it.
    ///
    /// # Errors
    ///
    /// The stream's work failed.
    #[doc(alias = "synchronize")]
    pub fn wait_for<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<()> {
        let state = self.state.get()?;
        // SAFETY: a `Stream` is live for its lifetime.
        let waited = unsafe { state.gpu().device.wait_stream(stream.into().raw) };
        state.changes.record();
        waited
    }
}
