//! An application's own CUDA calls, on the double or on a real driver.
#![allow(dead_code, reason = "each test binary uses a part of this module")]

use std::sync::LazyLock;

use gdr_window::{Buffer, Gpu, MIB, Result};
use libloading::Library;

/// The unit of virtual-memory allocations.
pub const GRANULE: u64 = 2 * MIB;

/// Calls a function whose arguments are all integers or pointers, and returns its code.
pub fn status(name: &str, arguments: &[u64]) -> i32 {
    type Call = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> i32;
    // SAFETY: libcuda's initialisers have no preconditions.
    static CUDA: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: six such arguments travel in registers, where a callee ignores those that it does not
    // take. Each test passes what its function needs.
    unsafe { CUDA.get::<Call>(name).unwrap()(a, b, c, d, e, f) }
}

#[track_caller]
pub fn call(name: &str, arguments: &[u64]) {
    assert_eq!(status(name, arguments), 0, "{name} failed");
}

pub fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}

/// Calls a function whose first argument is where its result goes.
#[track_caller]
pub fn get(name: &str, arguments: &[u64]) -> u64 {
    let mut result = 0_u64;
    call(name, &[&[address(&raw mut result)], arguments].concat());
    result
}

pub fn current_context() -> u64 {
    get("cuCtxGetCurrent", &[])
}

/// A GPU's primary context, current on this thread until it is dropped.
pub struct Context(u64);

impl Context {
    pub fn of(device: u64) -> Self {
        call("cuInit", &[0]);
        call("cuCtxPushCurrent_v2", &[get("cuDevicePrimaryCtxRetain", &[device])]);
        Self(device)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        get("cuCtxPopCurrent_v2", &[]);
        call("cuDevicePrimaryCtxRelease_v2", &[self.0]);
    }
}

/// Adopts memory that the test keeps, or frees to see what happens.
pub fn adopt(gpu: &Gpu, pointer: u64, len: u64) -> Result<Buffer> {
    // SAFETY: the tests own what they adopt, and free nothing during a call or under a lease.
    unsafe { gpu.adopt_raw(pointer, len) }
}

pub fn upload(pointer: u64, bytes: &[u8]) {
    call("cuMemcpyHtoD_v2", &[pointer, address(bytes), bytes.len() as u64]);
}

pub fn download(pointer: u64, len: u64) -> Vec<u8> {
    let mut out = vec![0_u8; len as usize];
    call("cuMemcpyDtoH_v2", &[address(out.as_mut_ptr()), pointer, len]);
    out
}

/// Memory from `cuMemAlloc`.
pub struct Plain(pub u64);

impl Plain {
    pub fn new(len: u64) -> Self {
        Self(get("cuMemAlloc_v2", &[len]))
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        call("cuMemFree_v2", &[self.0]);
    }
}

/// A reservation on GPU 0 with one exportable allocation in each granule, as PyTorch makes.
pub struct Segments {
    pub start: u64,
    count: u64,
}

impl Segments {
    pub fn new(count: u64) -> Self {
        let segments = Self { start: get("cuMemAddressReserve", &[count * GRANULE]), count };
        (0..count).for_each(|index| segments.map(index));
        segments
    }

    fn map(&self, index: u64) {
        // Pinned, with a POSIX descriptor, on device 0, RDMA-capable; and read-write for device 0.
        let (properties, access) = ([1_u32, 1, 1, 0, 0, 0, 0x100, 0], [1_u32, 0, 3]);
        let (at, handle) =
            (self.start + index * GRANULE, get("cuMemCreate", &[GRANULE, address(&properties)]));
        call("cuMemMap", &[at, GRANULE, 0, handle]);
        call("cuMemRelease", &[handle]);
        call("cuMemSetAccess", &[at, GRANULE, address(&access), 1]);
    }

    fn unmap(&self, index: u64) {
        call("cuMemUnmap", &[self.start + index * GRANULE, GRANULE]);
    }

    /// Frees one segment, and puts a new allocation at its address.
    pub fn replace(&self, index: u64) {
        self.unmap(index);
        self.map(index);
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        (0..self.count).for_each(|index| self.unmap(index));
        call("cuMemAddressFree", &[self.start, self.count * GRANULE]);
    }
}
