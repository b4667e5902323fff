//! CUDA streams, and waiting for their work.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    device::{self, Device, Event, RawStream},
    error::{Error, Result},
    process::ProcessLocal,
};

/// How long a wait polls without sleeping, as CUDA's own waits do for any length of time.
const SPIN: Duration = Duration::from_millis(10);

/// A borrowed CUDA stream of the GPU's primary context. With the `cudarc` feature, a
/// `&CudaStream` or `&Arc<CudaStream>` converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Stream<'a> {
    pub(super) raw: RawStream,
    _owner: PhantomData<&'a ()>,
}

impl<'a> Stream<'a> {
    /// CUDA's legacy default stream. A simulated GPU takes this or any other, and has no work on
    /// it.
    pub const DEFAULT: Self = Self {
        raw: 0,
        _owner: PhantomData,
    };

    /// Borrows a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    ///
    /// The stream must not be destroyed while this value is in use.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self {
            raw: stream.expose_provenance(),
            _owner: PhantomData,
        }
    }

    /// Fails if the stream is capturing a graph. Its work would not run, and waiting would fail the
    /// capture.
    pub(super) fn refuse_if_capturing(self, device: &dyn Device) -> Result<()> {
        // SAFETY: a `Stream` is live for its lifetime.
        if !unsafe { device.is_capturing(self.raw) }? {
            return Ok(());
        }
        Err(Error::Call {
            call: "following the stream",
            cause: io::Error::other(
                "it takes part in the capture of a CUDA graph, which cannot hold our copies",
            ),
            remedy: "make the call before the capture or after it",
        })
    }

    pub(super) fn wait(self, device: &dyn Device) -> Result<()> {
        self.refuse_if_capturing(device)?;
        // SAFETY: a `Stream` is live for its lifetime.
        unsafe { device.wait_stream(self.raw) }
    }

    /// Returns the stream's work, or `None` if it is idle.
    pub(super) fn work(self, device: &Arc<dyn Device>) -> Result<Option<StreamWork<'a>>> {
        self.refuse_if_capturing(&**device)?;
        // SAFETY: a `Stream` is live for its lifetime.
        if unsafe { device.is_idle(self.raw) }? {
            return Ok(None);
        }
        Ok(Some(StreamWork {
            stream: self,
            end: ProcessLocal::new(None),
            device: ProcessLocal::new(device.clone()),
        }))
    }

    /// Marks the end of the work that the stream has now.
    pub(super) fn mark(self, device: &Arc<dyn Device>) -> Result<StreamMark> {
        if self.work(device)?.is_none() {
            return Ok(StreamMark(None));
        }
        let end = Event::new(device)?;
        // SAFETY: a `Stream` is live for its lifetime.
        unsafe { end.record(self.raw) }?;
        Ok(StreamMark(Some(ProcessLocal::new(Arc::new((
            end,
            false.into(),
        ))))))
    }
}

/// The end of the work that a stream had at one moment. From [`Gpu::mark`](crate::Gpu::mark). It
/// may outlive the stream, and clones are handles to the same mark.
#[derive(Clone, derive_more::Debug)]
#[debug("StreamMark")]
pub struct StreamMark(
    /// The event, and whether it has been seen to be done. An idle stream needs none.
    Option<ProcessLocal<Arc<(Event, AtomicBool)>>>,
);

impl StreamMark {
    /// Says whether that work has ended. It never blocks.
    ///
    /// # Errors
    ///
    /// The work failed.
    pub fn is_reached(&self) -> Result<bool> {
        let Some(marked) = &self.0 else {
            return Ok(true);
        };
        let (end, is_done) = &**marked.get()?;
        if !is_done.load(Relaxed) && end.is_done()? {
            is_done.store(true, Relaxed);
        }
        Ok(is_done.load(Relaxed))
    }
}

/// Work on a stream that has not ended yet. From [`Buffer::work_on`](crate::Buffer::work_on).
#[derive(derive_more::Debug)]
#[debug("StreamWork({stream:?})")]
pub struct StreamWork<'a> {
    stream: Stream<'a>,
    /// It follows the work, and is recorded by the first wait.
    end: ProcessLocal<Option<Event>>,
    device: ProcessLocal<Arc<dyn Device>>,
}

impl StreamWork<'_> {
    /// Waits for up to `timeout`, and says whether the work has ended. Work that is queued after
    /// the first wait has begun does not count. It polls without sleeping for 10 ms, and then
    /// sleeps between polls, for a hundredth of the time that it has waited.
    ///
    /// # Errors
    ///
    /// The work failed, or the stream has begun to capture a graph.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        let device = self.device.get()?;
        let end = match &mut *self.end {
            Some(end) => end,
            none => {
                self.stream.refuse_if_capturing(&**device)?;
                let end = Event::new(device)?;
                // SAFETY: a `Stream` is live for its lifetime.
                unsafe { end.record(self.stream.raw) }?;
                none.insert(end)
            }
        };
        let started = Instant::now();
        loop {
            let waited = started.elapsed();
            if end.is_done()? {
                return Ok(true);
            } else if waited >= timeout {
                // An event on the default stream also follows the later work of streams that
                // synchronise with it.
                // SAFETY: a `Stream` is live for its lifetime.
                return unsafe {
                    Ok(
                        !device.is_capturing(self.stream.raw)?
                            && device.is_idle(self.stream.raw)?,
                    )
                };
            } else if waited < SPIN {
                thread::yield_now();
            } else {
                thread::sleep((waited / 100).min(timeout - waited));
            }
        }
    }
}

/// A CUDA stream that is destroyed when dropped. From
/// [`Gpu::create_stream`](crate::Gpu::create_stream).
#[derive(derive_more::Debug)]
#[debug("OwnedStream({:?})", self.as_raw())]
pub struct OwnedStream(pub(super) ProcessLocal<device::OwnedStream>);

impl OwnedStream {
    /// Returns its `CUstream`, which is null on a simulated GPU.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.raw())
    }
}

impl<'a> From<&'a OwnedStream> for Stream<'a> {
    fn from(stream: &'a OwnedStream) -> Self {
        Self {
            raw: stream.0.raw(),
            _owner: PhantomData,
        }
    }
}
