//! CUDA's own ways of copying scattered blocks, which are the baselines of `copybw --block`.
#![allow(unsafe_code)]

use std::{ffi::c_void, sync::Arc};

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaStream, sys};
use gdr_window::{Buffer, Row};
use libloading::Library;

use crate::{bench::Direction, errors::skip, verifier::address};

const NOT_SUPPORTED: i32 = 801;
/// A `CUmemcpyAttributes` that asks for stream order, and gives no hint and no flag.
const ATTRIBUTES: [u32; 6] = [1, 0, 0, 0, 0, 0];

type Column = *const u64;
/// `cuMemcpyBatchAsync` as of CUDA 13.0, and as of 12.8. cudarc binds only the form of the version
/// that it was built for.
type BatchCall = unsafe extern "C" fn(
    Column,
    Column,
    Column,
    usize,
    &[u32; 6],
    &usize,
    usize,
    sys::CUstream,
) -> i32;
type OldBatchCall = unsafe extern "C" fn(
    Column,
    Column,
    Column,
    usize,
    &[u32; 6],
    &usize,
    usize,
    &mut usize,
    sys::CUstream,
) -> i32;

/// A table in the form that CUDA takes, for one host array.
pub(super) struct CudaBlocks<'a> {
    stream: Arc<CudaStream>,
    library: Library,
    on_host: Vec<u64>,
    on_device: Vec<u64>,
    lens: Vec<u64>,
    _memory: (&'a Buffer, &'a mut [u8]),
}

impl<'a> CudaBlocks<'a> {
    pub fn new(
        context: &Arc<CudaContext>,
        buffer: &'a Buffer,
        host: &'a mut [u8],
        rows: &[Row],
    ) -> Result<Self> {
        let start = host.as_mut_ptr().expose_provenance() as u64;
        let fits = |row: &Row| row.host_offset + row.len <= host.len() as u64;
        ensure!(rows.iter().all(fits), "a block is outside the host array");
        let on_device = rows
            .iter()
            .map(|row| address(buffer, row.buffer_offset, row.len as usize));
        Ok(Self {
            stream: context.new_stream()?,
            // SAFETY: the library is loaded already.
            library: unsafe { Library::new("libcuda.so.1") }?,
            on_host: rows.iter().map(|row| start + row.host_offset).collect(),
            on_device: on_device.collect::<Result<_>>()?,
            lens: rows.iter().map(|row| row.len).collect(),
            _memory: (buffer, host),
        })
    }

    /// Waits for the stream, whatever became of queueing.
    fn finish(&self, queued: Result<()>) -> Result<()> {
        let waited = self.stream.synchronize();
        queued.and(waited.map_err(Into::into))
    }

    /// Copies each block with a call of its own.
    pub fn copy_by_loop(&self, direction: Direction) -> Result<()> {
        let stream = self.stream.cu_stream();
        let mut blocks = self.on_host.iter().zip(&self.on_device).zip(&self.lens);
        let queued = blocks.try_for_each(|((&host, &device), &len)| {
            let host = std::ptr::with_exposed_provenance_mut::<c_void>(host as usize);
            // SAFETY: `new` has checked both sides, and `finish` waits while they are borrowed.
            let status = unsafe {
                match direction {
                    Direction::Write => {
                        sys::cuMemcpyHtoDAsync_v2(device, host, len as usize, stream)
                    }
                    Direction::Read => {
                        sys::cuMemcpyDtoHAsync_v2(host, device, len as usize, stream)
                    }
                }
            };
            Ok(status.result()?)
        });
        self.finish(queued)
    }

    fn queue_batch(&self, to: &[u64], from: &[u64], lens: &[u64]) -> Result<()> {
        let stream = self.stream.cu_stream();
        let count = lens.len();
        let [to, from, lens] = [to, from, lens].map(<[u64]>::as_ptr);
        // SAFETY: as in `copy_by_loop`. Each type is its function's, and each column has `count`
        // entries.
        let status = unsafe {
            if let Ok(call) = self.library.get::<BatchCall>("cuMemcpyBatchAsync_v2") {
                call(to, from, lens, count, &ATTRIBUTES, &0, 1, stream)
            } else if let Ok(call) = self.library.get::<OldBatchCall>("cuMemcpyBatchAsync") {
                call(to, from, lens, count, &ATTRIBUTES, &0, 1, &mut 0, stream)
            } else {
                NOT_SUPPORTED
            }
        };
        if status == NOT_SUPPORTED {
            return skip("cuMemcpyBatchAsync needs a driver for CUDA 12.8");
        }
        ensure!(status == 0, "cuMemcpyBatchAsync gave CUDA error {status}");
        Ok(())
    }

    /// Copies the blocks with one `cuMemcpyBatchAsync` for each `per_call` of them.
    pub fn copy_by_batches(&self, direction: Direction, per_call: usize) -> Result<()> {
        let (to, from) = match direction {
            Direction::Write => (&self.on_device, &self.on_host),
            Direction::Read => (&self.on_host, &self.on_device),
        };
        let sides = to.chunks(per_call).zip(from.chunks(per_call));
        let mut calls = sides.zip(self.lens.chunks(per_call));
        self.finish(calls.try_for_each(|((to, from), lens)| self.queue_batch(to, from, lens)))
    }
}
