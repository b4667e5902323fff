//! cudarc's slices, streams and kernel arguments.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, LaunchArgs, PushKernelArg};

use super::{buffer::Buffer, gpu::Gpu, stream::Stream};
use crate::{
    device::Device,
    error::{Error, Rejected, Result},
    process::{lock, spawn_thread},
    state::Origin,
};

impl<'a> From<&'a CudaStream> for Stream<'a> {
    fn from(stream: &'a CudaStream) -> Self {
        // SAFETY: the borrow keeps the stream alive.
        unsafe { Self::from_raw(stream.cu_stream().cast()) }
    }
}

impl<'a> From<&'a Arc<CudaStream>> for Stream<'a> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self::from(&**stream)
    }
}

/// Passes the buffer's [device pointer](Buffer::device_ptr). cudarc does not track this use, so
/// call [`Buffer::wait_for`] before you read what the kernel wrote.
// SAFETY: the argument is a `u64` that lives in the buffer, which outlives the launch arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b Buffer> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer) -> &mut Self {
        self.arg(buffer.state.give_out_address())
    }
}

/// An adopted slice. cudarc makes its context current in every call, its drop included.
struct Adopted<T: Pod> {
    slice: Mutex<Option<CudaSlice<T>>>,
    device: Arc<dyn Device>,
}

impl<T: Pod> Drop for Adopted<T> {
    fn drop(&mut self) {
        let Some(slice) = lock(&self.slice).take() else {
            return;
        };
        let device = self.device.clone();
        let stream = slice.stream().clone();
        // SAFETY: the closure keeps the stream alive.
        let is_capturing =
            move || unsafe { device.is_capturing(Stream::from(&stream).raw) }.unwrap_or(false);
        let device = self.device.clone();
        let mut slice = Some(slice);
        let mut free = move || device.with_context(&mut || slice = None);
        if !is_capturing() {
            return free();
        }
        // cudarc frees on the slice's stream, which would fail the capture.
        _ = spawn_thread("gdr-free", 1 << 20, move || {
            while is_capturing() {
                thread::sleep(Duration::from_millis(5));
            }
            free();
        });
    }
}

impl Gpu {
    /// Takes a cudarc slice, after waiting for the work that uses it and for its stream.
    /// [`Buffer::into_slice`] gives it back.
    ///
    /// cudarc allocates from a stream-ordered pool. Only the `driver` back end maps that, with the
    /// help of a [seccomp filter](crate::GpuBuilder::seccomp).
    ///
    /// # Errors
    ///
    /// The slice is not this GPU's device memory, its work failed, or its stream is capturing a
    /// graph. The slice comes back with the error.
    ///
    /// A buffer reads and writes any bytes, so the element type must be plain data, with no padding
    /// and no pointer:
    ///
    /// ```compile_fail,E0277
    /// # fn demo(gpu: &gdr_window::Gpu, padded: gdr_window::cudarc::driver::CudaSlice<(u8, u32)>) {
    /// gpu.adopt(padded);
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0277
    /// # fn demo(gpu: &gdr_window::Gpu, pointers: gdr_window::cudarc::driver::CudaSlice<*const u8>) {
    /// gpu.adopt(pointers);
    /// # }
    /// ```
    pub fn adopt<T: Pod>(&self, mut slice: CudaSlice<T>) -> Result<Buffer, Rejected<CudaSlice<T>>> {
        let described = self.handle.get().and_then(|handle| {
            Stream::from(slice.stream()).refuse_if_capturing(&*handle.gpu.device)?;
            let stream = slice.stream().clone();
            let mut settled = Ok(0);
            handle.gpu.device.with_context(&mut || {
                let address = slice.device_ptr_mut(&stream).0;
                settled = stream.synchronize().map(|()| address);
            });
            let address = settled.map_err(|error| {
                Error::call("waiting for the slice's stream", io::Error::other(error))
            })?;
            self.describe(address, slice.num_bytes() as u64)
        });
        match described {
            Ok(mut memory) => {
                let device = self.handle.gpu.device.clone();
                memory.owner = Some(Box::new(Adopted {
                    slice: Mutex::new(Some(slice)),
                    device,
                }));
                Ok(Buffer::new(&self.handle, memory, Origin::Slice))
            }
            Err(error) => Err(Rejected {
                error,
                value: slice,
            }),
        }
    }
}

impl Buffer {
    /// Gives back the slice that [`Gpu::adopt`] took, with every write flushed and no slot left.
    ///
    /// # Errors
    ///
    /// The buffer did not come from a slice of `T`, or a clone, lease, swap or NIC range of it
    /// lives. It comes back with the error.
    pub fn into_slice<T: Pod>(self) -> Result<CudaSlice<T>, Rejected<Self>> {
        let taken = self.state.get().and_then(|state| {
            let wrong = || {
                Error::invalid(
                    "conversion",
                    format!(
                        "the buffer was not adopted from a CudaSlice<{}>",
                        std::any::type_name::<T>()
                    ),
                )
            };
            let adopted = state
                .memory
                .owner
                .as_ref()
                .and_then(|owner| owner.downcast_ref::<Adopted<T>>())
                .ok_or_else(wrong)?;
            if let count @ 1.. = Arc::strong_count(state) - 1 {
                return Err(Error::InUse {
                    operation: "give the slice back",
                    count,
                    users: "clones, leases, swaps or NIC ranges",
                });
            }
            state.prepare(&state.range)?;
            lock(&adopted.slice).take().ok_or_else(wrong)
        });
        taken.map_err(|error| Rejected { error, value: self })
    }
}
