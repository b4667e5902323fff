//! Back ends: what makes a slot, and undoes it on drop.
#![allow(unsafe_code)]

mod driver;
mod gdrcopy;
mod mapping;
mod self_test;
mod sim;

use std::{fmt, ops::Range, str::FromStr, sync::Arc};

use self::self_test::Proven;
use crate::{
    device::{Device, Segment, cuda::Cuda, sim::Simulator},
    error::Error,
    process::report,
};

/// A way to map GPU memory for the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// libgdrapi 2.3 or later. Maps any RDMA-capable device memory, including `cudaMalloc`'s.
    Gdrcopy,
    /// The stock NVIDIA driver, 525 or later, with no module and no root. Maps exportable
    /// `cuMemCreate` memory, which is what [`Gpu::alloc`](crate::Gpu::alloc) gives.
    Driver,
    /// The [simulator](crate::sim).
    Sim,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gdrcopy => "gdrcopy",
            Self::Driver => "driver",
            Self::Sim => "sim",
        })
    }
}

/// Takes the displayed names, in any letter case.
impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [Self::Gdrcopy, Self::Driver, Self::Sim];
        let found = known.into_iter().find(|backend| backend.to_string().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| Error::invalid("back end", format!("{name:?} is not gdrcopy, driver or sim")))
    }
}

/// How to reach a slot, as plain numbers that the window can hand out without a lock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Translation {
    /// Added, wrapping, to a device address to give the CPU's or the NIC's address.
    pub(crate) address_offset: u64,
    /// A NIC's lkey and rkey.
    pub(crate) keys: u64,
}

impl Translation {
    /// For a slot whose byte at `device` is reached at `reached`.
    pub(crate) fn new(device: u64, reached: u64) -> Self {
        Self { address_offset: reached.wrapping_sub(device), keys: 0 }
    }

    #[inline]
    pub(crate) fn translate(self, device: u64) -> u64 {
        device.wrapping_add(self.address_offset)
    }
}

/// A mapping or a registration. Dropping it returns its BAR1 space, and must not panic.
pub(crate) trait Slot: Send {
    fn translation(&self) -> Translation;

    /// The library and handle, if gdrcopy made the slot. Baselines copy with its routines.
    fn gdrcopy(&self) -> Option<(&gdrcopy_sys::Gdrapi, gdrcopy_sys::gdr_mh_t)> {
        None
    }
}

/// Why a slot was not made.
pub(crate) enum MapError {
    /// There is no room now, for the reason given. A smaller slot or an eviction may help.
    Full(String),
    Failed(Error),
}

impl From<Error> for MapError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Makes the slots of one buffer. The memory must outlive the source and its slots.
pub(crate) trait Source: Send + Sync {
    /// Makes a slot for whole pages that touch one allocation. It reaches at least the buffer's
    /// bytes in those pages. Must not panic.
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError>;
}

/// Whether slots can be written. The driver spends real BAR1 space on read-only ones even where it
/// keeps all memory mapped, which lets a large-BAR card show a small one's behaviour.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
}

/// An open back end.
trait Mapper: Send + Sync {
    /// A source for memory in these allocations, or why this back end cannot map it.
    fn attach(self: Arc<Self>, segments: &[Segment], access: Access) -> Result<Arc<dyn Source>, String>;
}

/// An open back end, or the reason why it is not.
type Opened = Result<Arc<dyn Mapper>, String>;

/// The back ends of one GPU, in order of preference.
pub(crate) struct Backends(Vec<(Backend, Opened)>);

impl Backends {
    pub(crate) fn real(cuda: &Arc<Cuda>) -> Self {
        let device: Arc<dyn Device> = cuda.clone();
        let opened = [(Backend::Gdrcopy, gdrcopy::open(cuda)), (Backend::Driver, driver::open(cuda))];
        Self(
            opened
                .map(|(backend, mapper)| (backend, mapper.and_then(|mapper| Proven::open(mapper, &device))))
                .into(),
        )
    }

    pub(crate) fn simulated(sim: &Arc<Simulator>) -> Self {
        Self(vec![(Backend::Sim, sim::open(sim))])
    }

    /// Each back end, with the reason if it did not open.
    pub(crate) fn status(&self) -> impl Iterator<Item = (Backend, Result<(), String>)> {
        self.0.iter().map(|(backend, mapper)| (*backend, mapper.as_ref().map(drop).map_err(String::clone)))
    }

    /// The first back end that takes the memory, or why each was passed over.
    pub(crate) fn attach(
        &self,
        segments: &[Segment],
        only: Option<Backend>,
        access: Access,
    ) -> Result<(Backend, Arc<dyn Source>), String> {
        let mut reasons = Vec::new();
        for (backend, mapper) in self.0.iter().filter(|(backend, _)| only.is_none_or(|only| only == *backend))
        {
            match mapper.clone().and_then(|mapper| mapper.attach(segments, access)) {
                Ok(source) => return Ok((*backend, source)),
                Err(reason) => {
                    report(|| tracing::debug!(%backend, reason, "fallback: back end passed over"));
                    reasons.push(format!("{backend}: {reason}"));
                }
            }
        }
        Err(reasons.join(". "))
    }
}
