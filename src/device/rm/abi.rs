//! The ioctls of NVIDIA's resource manager (RM), as laid out from driver branch 525 on.
//!
//! NVIDIA publishes these in open-gpu-kernel-modules but does not promise to keep them. An ioctl
//! can fail by itself; RM's own errors leave it at zero and appear in a `status` field.

use std::{fs::File, io, os::fd::AsRawFd};

pub(super) const ROOT_CLIENT: u32 = 0x41;
pub(super) const DEVICE: u32 = 0x80;
pub(super) const SUBDEVICE: u32 = 0x2080;
pub(super) const CONFIDENTIAL_COMPUTING: u32 = 0xCB33;

/// The indices of [`FbInfo`].
pub(super) const BAR1_KIB: u32 = 0x05;
pub(super) const BAR1_FREE_KIB: u32 = 0x1D;
pub(super) const BAR1_LARGEST_FREE_KIB: u32 = 0x1F;

/// The indices of [`SurfaceInfo`], and the values that they give.
pub(super) const SURFACE_ATTRIBUTES: u32 = 1;
pub(super) const COMPRESSED: u32 = 2;
pub(super) const SURFACE_SIZE_IN_4_KIB: u32 = 7;
pub(super) const SURFACE_ADDRESS_SPACE: u32 = 9;
pub(super) const VIDEO_MEMORY: u32 = 2;

/// An index of [`GpuInfo`]. It gives one of the two values while the GPU is split into MIG
/// instances.
pub(super) const MIG_MODE: u32 = 0x2A;
pub(super) const MIG_ON: [u32; 2] = [1, 4];

pub(super) const INSUFFICIENT_RESOURCES: u32 = 0x1A;
pub(super) const INVALID_PARENT: u32 = 0x36;
pub(super) const NO_MEMORY: u32 = 0x51;
pub(super) const NOT_SUPPORTED: u32 = 0x56;

/// The parameters of ioctl number `NUMBER`: plain integers, with no implicit padding.
pub(super) trait Escape: Sized {
    const NUMBER: u64;
}

macro_rules! escape {
    ($(#[$doc:meta])* $name:ident = $number:literal, $size:literal { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        #[derive(Default)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),* }
        impl Escape for $name { const NUMBER: u64 = $number; }
        const _: () = assert!(size_of::<$name>() == $size && $size == 0 $(+ size_of::<$type>())*);
    };
}

escape!(Free = 0x29, 16 { client: u32, parent: u32, object: u32, status: u32 });
escape!(Control = 0x2A, 32 { client: u32, object: u32, command: u32, flags: u32, parameters: u64, size: u32, status: u32 });
escape!(
    /// The status is in `size` up to branch 530. RM ignores the size, so both go in as zero.
    Alloc = 0x2B, 32 { client: u32, parent: u32, object: u32, class: u32, parameters: u64, size: u32, status: u32 }
);
escape!(Duplicate = 0x34, 28 { client: u32, parent: u32, object: u32, source_client: u32, source_object: u32, flags: u32, status: u32 });
escape!(Map = 0x4E, 56 { client: u32, device: u32, memory: u32, _pad: u32, offset: u64, len: u64, token: u64, status: u32, flags: u32, fd: i32, _end: u32 });
escape!(Unmap = 0x4F, 32 { client: u32, device: u32, memory: u32, _pad: u32, token: u64, status: u32, flags: u32 });
escape!(Cards = 0xC8, 2304 { cards: [Card; 32] });
escape!(
    /// Command `'2'` asks for the version. Up to branch 525 the text comes back empty.
    Version = 0xD2, 72 { command: u32, reply: u32, text: [[u8; 32]; 2] }
);

/// The parameters of a control call: plain integers, with no implicit padding.
pub(super) trait ControlParameters: Sized {
    const NAME: &str;
    const COMMAND: u32;

    fn zeroed() -> Self {
        // SAFETY: the type is plain integers.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! control {
    ($(#[$doc:meta])* $name:ident = $call:literal, $command:literal, $size:literal { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),* }
        impl ControlParameters for $name { const NAME: &str = $call; const COMMAND: u32 = $command; }
        const _: () = assert!(size_of::<$name>() == $size && $size == 0 $(+ size_of::<$type>())*);
    };
}

control!(IdInfo = "GET_ID_INFO", 0x205, 32 { gpu_id: u32, _flags: u32, device_instance: u32, _rest: [u32; 5] });
control!(
    /// The layout up to branch 535.
    OldExportInfo = "GET_EXPORT_OBJECT_INFO", 0x3D08, 76 { fd: i32, _device_instance: u32, objects: u16, _metadata: [u8; 66] }
);
control!(ExportInfo = "GET_EXPORT_OBJECT_INFO", 0x3D08, 80 { fd: i32, _device_instance: u32, _mig_instance: u32, objects: u16, _metadata: [u8; 66] });
control!(Import = "IMPORT_OBJECTS", 0x3D0C, 652 { fd: i32, parent: u32, handles: [u32; 128], _kinds: [u8; 128], count: u16, _first: u16 });
control!(
    /// Older branches have fewer entries, and refuse any size but their own.
    FbInfo = "FB_GET_INFO", 0x2080_1303, 1028 { count: u32, entries: [InfoEntry; 128] }
);
/// The sizes of [`FbInfo`] in the known branches, newest first.
pub(super) const FB_INFO_SIZES: [usize; 4] = [1028, 460, 444, 436];

control!(
    /// Questions about a memory object. `entries` is the address of `count` [`InfoEntry`] values.
    SurfaceInfo = "GET_SURFACE_INFO", 0x41_0110, 16 { count: u32, _pad: u32, entries: u64 }
);

control!(
    /// Questions about a GPU, laid out like [`SurfaceInfo`].
    GpuInfo = "GPU_GET_INFO", 0x2080_0101, 16 { count: u32, _pad: u32, entries: u64 }
);
control!(
    /// Older branches lack the last byte, and refuse any size but their own.
    ConfidentialInfo = "SYSTEM_GET_CAPABILITIES", 0xCB33_0101, 6 { _capabilities: [u8; 3], is_on: u8, _modes: [u8; 2] }
);

/// One question, and RM's answer.
#[repr(C)]
pub(super) struct InfoEntry {
    pub index: u32,
    pub value: u32,
}

/// The number of the ioctl by which libcuda lets other processes take an object. We never make it.
pub(crate) const SHARE: u8 = 0x35;

/// That ioctl's parameters.
#[derive(Clone, Copy, bytemuck::AnyBitPattern)]
#[repr(C)]
pub(crate) struct Share {
    pub client: u32,
    pub object: u32,
    _policy: [u32; 3],
    _status: u32,
}

/// The number of the ioctl by which libcuda exports a dma-buf. We never make it.
pub(crate) const EXPORT_DMA_BUF: u8 = 217;

/// That ioctl's parameters. `OPTIONS` is 0 up to branch 565, and 4 from 570.
#[repr(C)]
pub(crate) struct DmaBufExport<const OPTIONS: usize> {
    /// It is -1 for a new dma-buf.
    pub fd: i32,
    pub client: u32,
    pub total_objects: u32,
    pub objects: u32,
    pub first_index: u32,
    pub total_size: u64,
    _options: [u8; OPTIONS],
    pub handles: [u32; 128],
    pub offsets: [u64; 128],
    _sizes: [u64; 128],
    _status: u32,
}
const _: () = assert!(size_of::<DmaBufExport<0>>() == 2600 && size_of::<DmaBufExport<4>>() == 2608);

/// The parameters for allocating a device. Zeroed, they also serve for its first subdevice.
#[derive(Default)]
#[repr(C)]
pub(super) struct DeviceParameters {
    pub instance: u32,
    pub shared_client: u32,
    pub _rest: [u64; 6],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Card {
    pub valid: u8,
    _pad: [u8; 3],
    pub domain: u32,
    pub bus: u8,
    pub slot: u8,
    _ids: [u8; 6],
    pub gpu_id: u32,
    _apertures: [u32; 9],
    pub minor: u32,
    _name: [u8; 12],
}

/// # Safety
///
/// A pointer among the parameters must be valid for what the call reads and writes there.
pub(super) unsafe fn ioctl<T: Escape>(control: &File, mut parameters: T) -> io::Result<T> {
    const READ_WRITE: u64 = 3 << 30;
    let request = READ_WRITE | (size_of::<T>() as u64) << 16 | u64::from(b'F') << 8 | T::NUMBER;
    // SAFETY: the driver copies exactly `size_of::<T>()` bytes in and out, and any bytes are a
    // valid `T`. The caller vouches for any pointers.
    while unsafe { libc::ioctl(control.as_raw_fd(), request as _, &raw mut parameters) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(parameters)
}
