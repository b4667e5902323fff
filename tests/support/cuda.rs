//! An application's own CUDA calls, on the double or on a real driver.
#![allow(
    dead_code,
    reason = "each test program and benchmark uses a part of this module"
)]

use std::{any::Any, sync::LazyLock};

use gdr_window::{Buffer, Gpu, MIB, Result};
use libloading::Library;

/// The unit of virtual-memory allocations.
pub const GRANULE: u64 = 2 * MIB;

/// A handle type, and two allocation flags, of `cuMemCreate`.
pub const POSIX_FD: u32 = 1;
pub const COMPRESSIBLE: u32 = 1;
pub const RDMA_CAPABLE: u32 = 0x100;

// SAFETY: libcuda's initialisers have no preconditions.
static CUDA: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls a function whose arguments are all integers or pointers, and returns its code.
pub fn status(name: &str, arguments: &[u64]) -> i32 {
    type Call = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> i32;
    let [a, b, c, d, e, f] =
        std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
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

/// Queues one thread of a kernel whose parameters each have 64 bits.
pub fn launch(kernel: u64, stream: u64, parameters: &[u64]) {
    launch_blocks(kernel, [1, 1], stream, parameters);
}

/// Queues so many blocks of so many threads.
pub fn launch_blocks(kernel: u64, [blocks, threads]: [u32; 2], stream: u64, parameters: &[u64]) {
    type Launch =
        unsafe extern "C" fn(u64, u32, u32, u32, u32, u32, u32, u32, u64, *const u64, u64) -> i32;
    let pointers = Vec::from_iter(parameters.iter().map(|parameter| address(parameter)));
    // SAFETY: that is the function's type, and the caller passes what its kernel needs.
    let status = unsafe {
        CUDA.get::<Launch>("cuLaunchKernel").unwrap()(
            kernel,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream,
            pointers.as_ptr(),
            0,
        )
    };
    assert_eq!(status, 0, "cuLaunchKernel failed");
}

pub fn current_context() -> u64 {
    get("cuCtxGetCurrent", &[])
}

/// A GPU's primary context, current on this thread until it is dropped.
pub struct Context(u64);

impl Context {
    pub fn of(device: u64) -> Self {
        call("cuInit", &[0]);
        call(
            "cuCtxPushCurrent_v2",
            &[get("cuDevicePrimaryCtxRetain", &[device])],
        );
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
    call(
        "cuMemcpyHtoD_v2",
        &[pointer, address(bytes), bytes.len() as u64],
    );
}

pub fn download(pointer: u64, len: u64) -> Vec<u8> {
    let mut out = vec![0_u8; len as usize];
    call(
        "cuMemcpyDtoH_v2",
        &[address(out.as_mut_ptr()), pointer, len],
    );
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

/// A reservation on GPU 0 with allocations of one size side by side, as PyTorch makes.
pub struct Segments {
    pub start: u64,
    count: u64,
    each: u64,
    /// `CUmemAllocationProp`, as words.
    properties: [u32; 8],
}

impl Segments {
    /// Allocations of one granule, with a POSIX descriptor and the RDMA flag.
    pub fn new(count: u64) -> Self {
        Self::with(count, GRANULE, POSIX_FD, RDMA_CAPABLE)
    }

    pub fn with(count: u64, each: u64, handle_types: u32, flags: u32) -> Self {
        // They are pinned, and on device 0.
        let properties = [1, handle_types, 1, 0, 0, 0, flags, 0];
        let segments = Self {
            start: get("cuMemAddressReserve", &[count * each]),
            count,
            each,
            properties,
        };
        (0..count).for_each(|index| segments.map(index));
        segments
    }

    fn map(&self, index: u64) {
        let at = self.start + index * self.each;
        let handle = get("cuMemCreate", &[self.each, address(&self.properties)]);
        call("cuMemMap", &[at, self.each, 0, handle]);
        call("cuMemRelease", &[handle]);
        self.set_writable(index, true);
    }

    /// Lets device 0 read one segment, and perhaps write it.
    pub fn set_writable(&self, index: u64, is_writable: bool) {
        let at = self.start + index * self.each;
        let access = [1_u32, 0, if is_writable { 3 } else { 1 }];
        call("cuMemSetAccess", &[at, self.each, address(&access), 1]);
    }

    fn unmap(&self, index: u64) {
        call("cuMemUnmap", &[self.start + index * self.each, self.each]);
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
        call("cuMemAddressFree", &[self.start, self.count * self.each]);
    }
}

/// Memory from the default stream-ordered pool.
pub struct Pooled(pub u64);

impl Pooled {
    pub fn new(len: u64) -> Self {
        let pooled = Self(get("cuMemAllocAsync", &[len, 0]));
        call("cuStreamSynchronize", &[0]);
        pooled
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        call("cuMemFreeAsync", &[self.0, 0]);
        call("cuStreamSynchronize", &[0]);
    }
}

/// A kind of device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Malloc,
    Pool,
    /// From `cuMemCreate`, with a descriptor handle.
    Exportable,
    /// From `cuMemCreate`, with no handle type and no RDMA flag.
    Private,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Malloc, Self::Pool, Self::Exportable, Self::Private];

    /// Allocates `len` bytes. Those from `cuMemCreate` are two allocations, if that is not too
    /// many.
    pub fn alloc(self, len: u64) -> Allocation {
        let count = if len > GRANULE { 2 } else { 1 };
        let segments = |types, flags| {
            Segments::with(
                count,
                len.div_ceil(count).next_multiple_of(GRANULE),
                types,
                flags,
            )
        };
        fn keep<T: Any>(owner: T, start: fn(&T) -> u64) -> (u64, Box<dyn Any>) {
            (start(&owner), Box::new(owner))
        }
        let (start, _owner) = match self {
            Self::Malloc => keep(Plain::new(len), |plain| plain.0),
            Self::Pool => keep(Pooled::new(len), |pooled| pooled.0),
            Self::Exportable => keep(segments(POSIX_FD, RDMA_CAPABLE), |segments| segments.start),
            Self::Private => keep(segments(0, 0), |segments| segments.start),
        };
        Allocation { start, len, _owner }
    }
}

/// Memory of any kind, which is freed when this is dropped.
pub struct Allocation {
    pub start: u64,
    pub len: u64,
    _owner: Box<dyn Any>,
}

impl Allocation {
    pub fn adopt(&self, gpu: &Gpu) -> Buffer {
        adopt(gpu, self.start, self.len).unwrap()
    }
}

/// The GPU's free memory, over all processes.
pub fn free_memory() -> u64 {
    let mut total = 0_u64;
    get("cuMemGetInfo_v2", &[address(&raw mut total)])
}
