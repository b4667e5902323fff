//! cudarc's slices, streams and kernel arguments.
#![allow(unsafe_code)]

use std::{
    io,
    iter::FusedIterator,
    marker::PhantomData,
    sync::{Arc, Mutex},
};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, LaunchArgs, PushKernelArg};

use super::{buffer::Buffer, gpu::Gpu, stream::Stream};
use crate::{
    device::Device,
    error::{Error, Rejected, Result},
    process::lock,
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

/// Passes the buffer's device pointer. cudarc does not track this use, so keep the buffer until the
/// kernel has ended, and call [`Buffer::wait_for`] before you read what it wrote.
// SAFETY: the argument is a `u64` that lives in the buffer, which outlives the launch arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b Buffer> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer) -> &mut Self {
        self.arg(&buffer.state.range.start)
    }
}

/// Tells whether `T` is `Copy`, without a bound that would break generic callers.
///
/// `Fuse` stops calling an iterator that has ended, unless that is a `FusedIterator`, which this probe
/// is only for a `Copy` type. If the standard library dropped that shortcut, the answer would be no.
fn is_copy<T>() -> bool {
    struct Probe<T>(bool, PhantomData<T>);

    impl<T> Iterator for Probe<T> {
        type Item = ();

        fn next(&mut self) -> Option<()> {
            std::mem::replace(&mut self.0, true).then_some(())
        }
    }

    impl<T: Copy> FusedIterator for Probe<T> {}

    let mut probe = Probe::<T>(false, PhantomData).fuse();
    probe.next().or_else(|| probe.next()).is_some()
}

/// Refuses an element type that arbitrary bytes could make invalid.
///
/// `Option<T>` is no larger than `T` if the compiler knows a bit pattern that is not a `T`. A cell
/// hides such patterns from that test, but no type that contains a cell is `Copy`.
fn check_element<T>() -> Result<()> {
    let name = std::any::type_name::<T>();
    let doubt = if size_of::<Option<T>>() == size_of::<T>() {
        format!("not all are a valid {name}; use a slice of integers")
    } else if !is_copy::<T>() {
        format!("{name} is not `Copy`, so not all may be valid; derive `Copy`, or use `Gpu::adopt_owned`")
    } else {
        return Ok(());
    };
    Err(Error::invalid("element type", format!("a buffer takes any bytes, but {doubt}")))
}

/// An adopted slice. cudarc makes its context current in every call, its drop included.
struct Adopted<T> {
    slice: Mutex<Option<CudaSlice<T>>>,
    device: Arc<dyn Device>,
}

impl<T> Drop for Adopted<T> {
    fn drop(&mut self) {
        self.device.with_context(&mut || *lock(&self.slice) = None);
    }
}

impl Gpu {
    /// Takes a cudarc slice, after waiting for the work that uses it and for its stream.
    /// [`Buffer::into_slice`] gives it back.
    ///
    /// cudarc allocates from a stream-ordered pool. Only the `driver` back end maps that, with the help of
    /// a [seccomp filter](crate::GpuBuilder::seccomp).
    ///
    /// # Errors
    ///
    /// The slice is not this GPU's device memory, or its work failed. Or `T` is not plain data: it
    /// must be `Copy`, and any bytes must be a valid `T`, which rules out `bool` and `Cell<bool>`. The
    /// slice comes back with the error.
    pub fn adopt<T: 'static>(&self, mut slice: CudaSlice<T>) -> Result<Buffer, Rejected<CudaSlice<T>>> {
        let described = self.handle.get().and_then(|handle| {
            check_element::<T>()?;
            let (stream, mut settled) = (slice.stream().clone(), Ok(0));
            handle.gpu.device.with_context(&mut || {
                let address = slice.device_ptr_mut(&stream).0;
                settled = stream.synchronize().map(|()| address);
            });
            let address = settled
                .map_err(|error| Error::call("waiting for the slice's stream", io::Error::other(error)))?;
            self.describe(address, slice.num_bytes() as u64)
        });
        match described {
            Ok(mut memory) => {
                let device = self.handle.gpu.device.clone();
                memory.owner = Some(Box::new(Adopted { slice: Mutex::new(Some(slice)), device }));
                Ok(Buffer::new(&self.handle, memory, false))
            }
            Err(error) => Err(Rejected { error, value: slice }),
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
    pub fn into_slice<T: 'static>(self) -> Result<CudaSlice<T>, Rejected<Self>> {
        let taken = self.state.get().and_then(|state| {
            let wrong = || {
                Error::invalid(
                    "conversion",
                    format!("the buffer was not adopted from a CudaSlice<{}>", std::any::type_name::<T>()),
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

#[cfg(test)]
mod tests {
    use std::{cell::Cell, num::NonZeroU8, sync::atomic::AtomicBool};

    use super::*;

    #[test]
    fn only_plain_data_may_be_adopted() {
        let accepted = [check_element::<u8>(), check_element::<f64>(), check_element::<[(u8, i32); 3]>()];
        assert!(accepted.iter().all(Result::is_ok), "{accepted:?}");
        let refused = [
            check_element::<bool>(),
            check_element::<(u32, NonZeroU8)>(),
            check_element::<Cell<bool>>(),
            check_element::<[(u32, Cell<char>); 2]>(),
            check_element::<AtomicBool>(),
        ];
        assert!(refused.iter().all(Result::is_err), "{refused:?}");
    }
}
