//! The ioctls of NVIDIA's resource manager (RM), as laid out from driver branch 525 on.
//!
//! NVIDIA publishes these in open-gpu-kernel-modules but does not promise to keep them. An ioctl
//! can fail by itself; RM's own errors leave it at zero and appear in a `status` field.

use std::{fs::File, io, os::fd::AsRawFd};

pub(super) const ROOT_CLIENT: u32 = 0x41;
pub(super) const DEVICE: u32 = 0x80;
pub(super) const SUBDEVICE: u32 = 0x2080;

/// Eight words: the GPU's id in, its device instance out in word 2.
pub(super) const GET_ID_INFO: u32 = 0x205;
/// The descriptor in; the device instance, and from 545 the MIG instance, before the object count.
pub(super) const GET_EXPORT_OBJECT_INFO: u32 = 0x3D08;
/// The descriptor, the parent, 128 handles, 128 one-byte types, and a 16-bit count and index.
pub(super) const IMPORT_OBJECTS: u32 = 0x3D0C;
pub(super) const IMPORT_WORDS: usize = 163;
pub(super) const IMPORT_TYPES: usize = 130;
pub(super) const VIDEO_MEMORY: u32 = 1;
/// A count, then pairs of index and value. The number of pairs differs between branches.
pub(super) const FB_GET_INFO: u32 = 0x2080_1303;
pub(super) const FB_INFO_PAIRS: [usize; 4] = [128, 57, 55, 54];
pub(super) const BAR1_KIB: u32 = 0x05;
pub(super) const BAR1_FREE_KIB: u32 = 0x1D;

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
escape!(Map = 0x4E, 56 { client: u32, device: u32, memory: u32, _pad: u32, offset: u64, len: u64, token: u64, status: u32, flags: u32, fd: i32, _end: u32 });
escape!(Unmap = 0x4F, 32 { client: u32, device: u32, memory: u32, _pad: u32, token: u64, status: u32, flags: u32 });
escape!(Cards = 0xC8, 2304 { cards: [Card; 32] });
escape!(
    /// Command `'2'` asks for the version. Up to branch 525 the text comes back empty.
    Version = 0xD2, 72 { command: u32, reply: u32, text: [[u8; 32]; 2] }
);

#[derive(Default)]
#[repr(C)]
pub(super) struct Card {
    pub(super) valid: u8,
    _pad: [u8; 3],
    pub(super) domain: u32,
    pub(super) bus: u8,
    pub(super) slot: u8,
    _ids: [u8; 6],
    pub(super) gpu_id: u32,
    _apertures: [u32; 9],
    pub(super) minor: u32,
    _name: [u8; 12],
}

/// # Safety
///
/// A pointer among the parameters must be valid for what the call reads and writes there.
pub(super) unsafe fn ioctl<T: Escape>(control: &File, mut parameters: T) -> io::Result<T> {
    const READ_WRITE: u64 = 3 << 30;
    let request = READ_WRITE | (size_of::<T>() as u64) << 16 | u64::from(b'F') << 8 | T::NUMBER;
    // SAFETY: the driver copies exactly `size_of::<T>()` bytes in and out, and any bytes are a
    // valid `T`. The caller answers for pointers.
    while unsafe { libc::ioctl(control.as_raw_fd(), request as _, &raw mut parameters) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(parameters)
}
