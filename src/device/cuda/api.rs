//! The CUDA driver calls that we use, with plain integer types.
//!
//! cudarc's own bindings panic on a missing library or symbol, return an enum that a newer
//! driver's codes do not fit, and change shape with the application's version feature.

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_void},
    io,
    sync::OnceLock,
};

use libloading::Library;

use crate::{
    error::{Error, Result},
    process::{BlockedSignals, PerProcess, address_space_error},
};

pub(super) const INVALID_VALUE: i32 = 1;
pub(super) const OUT_OF_MEMORY: i32 = 2;
const NOT_INITIALIZED: i32 = 3;
const STUB_LIBRARY: i32 = 34;
const NO_DEVICE: i32 = 100;
pub(super) const NOT_FOUND: i32 = 500;
pub(super) const NOT_READY: i32 = 600;
pub(super) const NOT_SUPPORTED: i32 = 801;
pub(super) const CAPTURE_UNSUPPORTED: i32 = 900;
/// The default stream was used while a stream that synchronises with it is capturing.
pub(super) const CAPTURE_IMPLICIT: i32 = 906;

/// The `CUmemAllocationHandleType` of a descriptor.
pub(super) const POSIX_FD: u32 = 1;

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Location {
    pub kind: u32,
    pub id: i32,
}

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
pub(super) struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub flags: u32,
}

/// `CUmemcpyAttributes`.
#[derive(Default)]
#[repr(C)]
pub(super) struct BatchAttributes {
    pub access_order: u32,
    pub hints: [Location; 2],
    pub flags: u32,
}

/// The fields of `CUDA_MEMCPY2D` that describe its source, or its destination.
#[derive(Default)]
#[repr(C)]
pub(super) struct Side2d {
    pub origin: [u64; 2],
    pub kind: u32,
    pub host: u64,
    pub device: u64,
    pub array: usize,
    pub pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct Copy2d {
    pub from: Side2d,
    pub to: Side2d,
    pub width: u64,
    pub height: u64,
}
const _: () = assert!(size_of::<Copy2d>() == 128);

/// `CUipcMemHandle`. NVIDIA documents it as 64 opaque bytes; these are the fields seen on branch
/// 580.
#[derive(Default)]
#[repr(C)]
pub(crate) struct IpcHandle {
    _start: u64,
    pub process: u32,
    _after_process: u32,
    /// The allocation's length.
    pub len: u64,
    _after_len: u32,
    /// Where the allocation starts in its block.
    pub offset: u32,
    _after_offset: u64,
    pub block_id: u32,
    _after_block_id: u32,
    pub client: u32,
    pub object: u32,
    _end: u64,
}
const _: () = assert!(size_of::<IpcHandle>() == 64);

/// A call that did not return success.
#[derive(Clone, Copy)]
pub(super) struct CudaError {
    pub call: &'static str,
    pub code: i32,
}

impl CudaError {
    /// Whether the context runs no more work after this error, and gives it for every later call.
    /// Those are the errors of uncorrectable memory and links, and the faults of kernels.
    pub fn is_sticky(self) -> bool {
        matches!(
            self.code,
            214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721
        )
    }

    pub fn cause(self) -> String {
        let mut name = std::ptr::null();
        if let Some(Ok(api)) = API.get().get() {
            // SAFETY: the call stores a pointer to a static string, or a null one.
            _ = unsafe { api.cuGetErrorName(self.code, &mut name) };
        }
        let name = if name.is_null() {
            c"unknown"
        } else {
            // SAFETY: as above.
            unsafe { CStr::from_ptr(name) }
        };
        format!("CUDA error {} ({})", self.code, name.to_string_lossy())
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        let limited = (error.code == OUT_OF_MEMORY)
            .then(|| address_space_error(format!("call {}", error.call)));
        limited
            .flatten()
            .unwrap_or_else(|| Self::call(error.call, io::Error::other(error.cause())))
    }
}

/// Declares the functions. An `#[optional]` one may be missing, and then calling it gives an error.
macro_rules! api {
    ($($(#[$optional:ident])? $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)*
        }

        #[allow(non_snake_case)]
        impl Api {
            fn resolve(library: &'static Library) -> Result<Self, &'static str> {
                Ok(Self { $($name: {
                    // SAFETY: each type is that of the function in CUDA 12, and the library stays
                    // loaded.
                    let function = unsafe { library.get(concat!(stringify!($name), "\0").as_bytes()) }.ok();
                    if function.is_none() && stringify!($($optional)?).is_empty() {
                        return Err(stringify!($name));
                    }
                    function.map(|function| *function)
                },)* })
            }

            $(
                #[inline]
                #[allow(clippy::too_many_arguments)]
                pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), CudaError> {
                    // SAFETY: the caller keeps the CUDA function's contract.
                    match self.$name.map_or(NOT_FOUND, |function| unsafe { function($($argument),*) }) {
                        0 => Ok(()),
                        code => Err(CudaError { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

api! {
    cuInit(flags: u32);
    cuGetErrorName(code: i32, name: &mut *const c_char);
    cuDriverGetVersion(version: &mut i32);
    cuDeviceGetCount(count: &mut i32);
    cuDeviceGet(device: &mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut u8, len: i32, device: i32);
    cuDeviceGetPCIBusId(id: *mut u8, len: i32, device: i32);
    cuDeviceTotalMem_v2(bytes: &mut u64, device: i32);
    cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: &mut usize, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    #[optional]
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, is_active: &mut i32);
    cuCtxGetCurrent(context: &mut usize);
    cuCtxPushCurrent_v2(context: usize);
    cuCtxPopCurrent_v2(context: &mut usize);
    cuCtxSynchronize();
    #[optional]
    cuCtxRecordEvent(context: usize, event: usize);
    cuMemGetInfo_v2(free: &mut u64, total: &mut u64);
    cuMemAlloc_v2(address: &mut u64, len: u64);
    cuMemFree_v2(address: u64);
    #[optional]
    cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    #[optional]
    cuIpcGetMemHandle(handle: &mut IpcHandle, address: u64);
    cuMemGetAllocationGranularity(bytes: &mut u64, properties: &AllocationProperties, option: u32);
    cuMemCreate(handle: &mut u64, len: u64, properties: &AllocationProperties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemAddressReserve(address: &mut u64, len: u64, alignment: u64, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, len: u64);
    cuMemMap(address: u64, len: u64, offset: u64, handle: u64, flags: u64);
    cuMemUnmap(address: u64, len: u64);
    cuMemSetAccess(address: u64, len: u64, access: &Access, count: usize);
    cuMemRetainAllocationHandle(handle: &mut u64, address: u64);
    cuMemGetAllocationPropertiesFromHandle(properties: &mut AllocationProperties, handle: u64);
    cuMemExportToShareableHandle(fd: &mut i32, handle: u64, kind: u32, flags: u64);
    cuMemGetHandleForAddressRange(fd: &mut i32, address: u64, len: u64, kind: u32, flags: u64);
    cuMemGetAddressRange_v2(base: &mut u64, len: &mut u64, address: u64);
    cuPointerGetAttribute(value: &mut u64, attribute: u32, address: u64);
    cuPointerSetAttribute(value: &u32, attribute: u32, address: u64);
    cuMemHostAlloc(start: &mut *mut c_void, len: usize, flags: u32);
    cuMemFreeHost(start: usize);
    cuStreamCreate(stream: &mut usize, flags: u32);
    cuStreamSynchronize(stream: usize);
    cuStreamQuery(stream: usize);
    cuStreamIsCapturing(stream: usize, status: &mut u32);
    cuStreamDestroy_v2(stream: usize);
    cuEventCreate(event: &mut usize, flags: u32);
    cuEventRecord(event: usize, stream: usize);
    cuEventQuery(event: usize);
    cuEventSynchronize(event: usize);
    cuEventDestroy_v2(event: usize);
    cuMemcpyHtoDAsync_v2(dst: u64, src: *const u8, len: u64, stream: usize);
    cuMemcpyDtoHAsync_v2(dst: *mut u8, src: u64, len: u64, stream: usize);
    cuMemcpyDtoDAsync_v2(dst: u64, src: u64, len: u64, stream: usize);
    cuMemsetD8Async(dst: u64, byte: u8, len: u64, stream: usize);
    #[optional]
    cuMemcpy2DAsync_v2(copy: &Copy2d, stream: usize);
    #[optional]
    cuMemcpyBatchAsync(
        dsts: *const u64, srcs: *const u64, lens: *const u64, count: usize,
        attributes: &BatchAttributes, firsts: &usize, sets: usize, failed: &mut usize, stream: usize
    );
    #[optional]
    cuMemcpyBatchAsync_v2(
        dsts: *const u64, srcs: *const u64, lens: *const u64, count: usize,
        attributes: &BatchAttributes, firsts: &usize, sets: usize, stream: usize
    );
    #[optional]
    cuLinkCreate_v2(option_count: u32, options: usize, values: usize, linker: &mut usize);
    #[optional]
    cuLinkAddData_v2(
        linker: usize, kind: u32, data: *const u8, len: usize, name: usize,
        option_count: u32, options: usize, values: usize
    );
    #[optional]
    cuLinkComplete(linker: usize, code: &mut *const c_void, len: &mut usize);
    #[optional]
    cuLinkDestroy(linker: usize);
    #[optional]
    cuModuleLoadData(module: &mut usize, code: *const c_void);
    #[optional]
    cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char);
    #[optional]
    cuModuleUnload(module: usize);
    #[optional]
    cuLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: usize, arguments: *const *const c_void, extra: usize
    );
    #[optional]
    cuGraphCreate(graph: &mut usize, flags: u32);
    #[optional]
    cuGraphDebugDotPrint(graph: usize, path: *const c_char, flags: u32);
    #[optional]
    cuGraphDestroy(graph: usize);
    cuFlushGPUDirectRDMAWrites(target: u32, scope: u32);
}

enum Unusable {
    NoLibrary(String),
    NoSymbol(&'static str),
}

static API: PerProcess<OnceLock<Result<Api, Unusable>>> = PerProcess::new();

impl Api {
    /// Loads libcuda, and does not initialise it. The library is never unloaded.
    pub(super) fn load() -> Result<&'static Self> {
        let loaded = API.get().get_or_init(|| {
            // SAFETY: libcuda's initialisers have no preconditions.
            let library = unsafe { Library::new("libcuda.so.1") }.map_err(|error| {
                Unusable::NoLibrary(error.source().unwrap_or(&error).to_string())
            })?;
            Self::resolve(Box::leak(Box::new(library))).map_err(Unusable::NoSymbol)
        });
        loaded.as_ref().map_err(|unusable| match unusable {
            Unusable::NoLibrary(reason) => Error::NoGpu {
                reason: reason.clone(),
            },
            Unusable::NoSymbol(call) => Error::Call {
                call,
                cause: io::Error::other("libcuda.so.1 has no such function"),
                remedy: "install NVIDIA driver 525 or later",
            },
        })
    }

    /// Loads and initialises CUDA, which makes no context.
    pub(super) fn get() -> Result<&'static Self> {
        let api = Self::load()?;
        // libcuda's threads inherit the mask, and a program cannot block its signals there later.
        let _blocked = BlockedSignals::asynchronous();
        // SAFETY: it may be called any number of times, from any thread.
        match unsafe { api.cuInit(0) } {
            Ok(()) => Ok(api),
            Err(error) if matches!(error.code, NO_DEVICE | STUB_LIBRARY) => Err(Error::NoGpu {
                reason: error.cause(),
            }),
            Err(error) if error.code == NOT_INITIALIZED => Err(Error::Call {
                call: error.call,
                cause: io::Error::other(error.cause()),
                remedy: "CUDA does not work in a process that was forked after its parent had started it; \
                         if this is not one, run `gdr-window doctor`",
            }),
            Err(error) => Err(error.into()),
        }
    }

    /// A pointer's attribute, or `None` if CUDA does not know the pointer. Needs no context.
    #[inline]
    pub(super) fn pointer(&self, attribute: Pointer, address: u64) -> Option<u64> {
        let mut value = 0;
        // SAFETY: each attribute that we ask for is an integer of at most eight bytes.
        unsafe { self.cuPointerGetAttribute(&mut value, attribute as u32, address) }
            .ok()
            .map(|()| value)
    }
}

/// The `CUpointer_attribute` values that we use.
#[derive(Clone, Copy)]
pub(super) enum Pointer {
    Context = 1,
    MemoryType = 2,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    Ordinal = 9,
    HasIpcHandle = 10,
    RangeStart = 11,
    RangeSize = 12,
    HandleTypes = 14,
    IsRdmaCapable = 15,
    AccessFlags = 16,
    Pool = 17,
    BlockSize = 18,
    BlockStart = 19,
    BlockId = 20,
}
