//! Memory that a program names by its address alone.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
    ptr::{self, NonNull},
    sync::Mutex,
};

use super::error::{Error, Result};
use crate::{
    Gpu,
    device::scatter::Loading,
    process::{PerProcess, lock},
    rdma::{Array, HostArray, error::system},
};

/// Memory that an [`Agent`](super::Agent) can register. It pins nothing.
#[derive(Debug)]
pub struct Memory {
    pub(super) array: Array,
    pub(super) is_writable: bool,
}

impl<A: Into<Array>> From<A> for Memory {
    fn from(array: A) -> Self {
        Self {
            array: array.into(),
            is_writable: true,
        }
    }
}

impl Memory {
    /// Returns the address by which descriptors name its first byte.
    pub fn address(&self) -> u64 {
        self.array.location().1
    }

    /// Memory of the GPU that has this CUDA number.
    ///
    /// # Errors
    ///
    /// That GPU cannot be opened, or as for [`Gpu::adopt_raw`].
    ///
    /// # Safety
    ///
    /// As for `Gpu::adopt_raw`.
    pub unsafe fn on_gpu(device: u64, address: u64, len: u64) -> Result<Self> {
        let gpu = open(device)?;
        // SAFETY: the caller answers for the memory.
        Ok((&unsafe { gpu.adopt_raw(address, len) }?).into())
    }

    /// Host memory. Where the process may only read some of it, so may its peers.
    ///
    /// # Errors
    ///
    /// The process cannot read all of it.
    ///
    /// # Safety
    ///
    /// As for [`HostArray::from_raw`], until it has been deregistered.
    pub unsafe fn on_host(address: u64, len: u64) -> Result<Self> {
        let maps = File::open("/proc/self/maps").map_err(system("reading /proc/self/maps"))?;
        let lines = BufReader::new(maps).split(b'\n').map_while(Result::ok);
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
        let found = address
            .checked_add(len)
            .and_then(|end| is_writable(lines, address..end));
        let (Some(start), Some(is_writable)) =
            (start.or((len == 0).then(NonNull::dangling)), found)
        else {
            let reason = format!(
                "this process cannot read the {len} bytes at {address:#x}; check both figures, and register a GPU's memory as VRAM"
            );
            return Err(Error::invalid("host memory", reason));
        };
        let bytes = NonNull::slice_from_raw_parts(start, len as usize);
        // SAFETY: the caller answers for the memory, which is a destination only if it is writable.
        let array = (&unsafe { HostArray::from_raw(bytes, ()) }).into();
        Ok(Self { array, is_writable })
    }
}

/// Returns a GPU that stays open until the process exits, since closing it waits for every kernel.
fn open(device: u64) -> Result<Gpu> {
    static OPEN: PerProcess<Mutex<BTreeMap<u64, Gpu>>> = PerProcess::new();
    if let Some(gpu) = lock(OPEN.get()).get(&device) {
        return Ok(gpu.clone());
    }
    let index = u32::try_from(device)
        .map_err(|_| Error::invalid("GPU number", format!("no GPU has the number {device}")))?;
    let gpu = Gpu::builder().device(index).open()?;
    // A server registers its cache before it captures graphs, after which this is too late.
    if let Some(kernel) = gpu.handle.engine().kernel {
        kernel.try_load(Loading::IfIdle);
    }
    Ok(lock(OPEN.get()).entry(device).or_insert(gpu).clone())
}

/// Finds a range in the lines of `/proc/self/maps`. It gives `None` unless all of it is readable.
/// A copy would otherwise end the process, at a peer's request.
fn is_writable(lines: impl Iterator<Item = Vec<u8>>, mut rest: Range<u64>) -> Option<bool> {
    let mut is_writable = true;
    for line in lines {
        if rest.is_empty() {
            break;
        }
        let mut fields = line.split(|byte| b"- ".contains(byte));
        let mut address = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        let mapping = address()?..address()?;
        if mapping.end > rest.start {
            let rights = line.split(|&byte| byte == b' ').nth(1)?;
            if mapping.start > rest.start || !rights.starts_with(b"r") {
                return None;
            }
            is_writable &= rights.starts_with(b"rw");
            rest.start = mapping.end;
        }
    }
    rest.is_empty().then_some(is_writable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_the_least_rights_of_its_mappings() {
        // The kernel lists addresses again if their mappings merge during a reading.
        let maps = [
            "10-20 rw-p 0",
            "10-30 rw-p 0",
            "30-40 r--s 0",
            "40-50 ---p 0",
            "60-70 rw-p 0",
        ];
        for (range, expected) in [
            (0x18..0x30, Some(true)),
            (0x18..0x31, Some(false)),
            (0x60..0x70, Some(true)),
            (0x55..0x55, Some(true)),
            (0x0f..0x11, None),
            (0x38..0x41, None),
            (0x5f..0x61, None),
            (0x60..0x71, None),
        ] {
            let lines = maps.iter().map(|line| line.as_bytes().to_vec());
            assert_eq!(is_writable(lines, range.clone()), expected, "{range:x?}");
        }
    }
}
