//! The rings through which a connection stages its bytes, and the order in which their space is
//! used.

use std::{io, sync::Arc};

use memmap2::{Advice, MmapMut};

use super::{
    link::Nic,
    protocol::Part,
    ring::{self, Ring},
};
use crate::{Error, Gpu, Result, range};

/// Parts start at multiples of this, which suits the copy engine.
const ALIGNMENT: u64 = 256;

/// Hands out a ring's space in turn. It comes back in the same order.
pub(super) struct Space {
    /// The whole ring, cut down to three aligned thirds.
    whole: Part,
    head: u64,
    used: u64,
}

impl Space {
    fn new(whole: Part) -> Self {
        Self {
            whole: Part {
                len: range::floor(whole.len, 3 * ALIGNMENT),
                ..whole
            },
            head: 0,
            used: 0,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.used == 0
    }

    /// Takes room for up to `len` bytes, and returns it with its offset in the ring. A part is at
    /// most a third of the ring, so that one can be filled and one emptied while another is on the
    /// wire.
    pub fn take(&mut self, len: u64) -> Option<(u64, Part)> {
        let start = if self.is_unused() { 0 } else { self.head };
        let len = len.min(self.whole.len / 3).min(self.whole.len - start);
        let taken = len.next_multiple_of(ALIGNMENT);
        if self.used + taken > self.whole.len {
            return None;
        }
        self.head = (start + taken) % self.whole.len;
        self.used += taken;
        let part = Part {
            len,
            address: self.whole.address + start,
            ..self.whole
        };
        Some((start, part))
    }

    /// Takes back the oldest part, which has `len` bytes.
    pub fn give_back(&mut self, len: u64) {
        self.used -= len.next_multiple_of(ALIGNMENT);
    }
}

/// Returns how much more BAR1 a connection may hold for speed alone: for a ring in GPU memory, or
/// for slots beyond its first. That leaves a quarter of the leases' share, so that peers which hang
/// or stay idle cannot take all of it from the others.
pub(super) fn spare_room(gpu: &Gpu) -> u64 {
    (gpu.max_lease_len() / 4 * 3).saturating_sub(gpu.leased_by_nics())
}

/// A ring between the NIC and the copy engine.
pub(super) struct Staging {
    pub ring: Ring,
    pub space: Space,
}

impl Staging {
    fn new(ring: Ring) -> Self {
        Self {
            space: Space::new(ring.whole),
            ring,
        }
    }

    /// A ring of at most `len` bytes in GPU memory.
    pub fn in_gpu(gpu: &Gpu, len: u64, nic: &Arc<dyn Nic>) -> Result<Self> {
        let wanted = len.min(gpu.max_lease_len() / 2);
        let spare = spare_room(gpu);
        if spare < wanted / 2 {
            let reason = "other connections hold the part of the budget that rings may take";
            return Err(Error::invalid("budget for a ring", reason));
        }
        ring::retry_with_half(wanted.min(spare), |len| Ring::in_gpu(gpu, len, nic.clone()))
            .map(Self::new)
    }

    /// A ring of at most `len` bytes in page-locked host memory.
    pub fn in_host(gpu: &Gpu, len: u64, nic: &Arc<dyn Nic>) -> Result<Self> {
        Ring::in_host_memory_of(gpu, len, &**nic).map(Self::new)
    }

    /// The one in GPU memory if it can be had, and else the one in host memory.
    pub fn best_available(gpu: &Gpu, len: u64, nic: &Arc<dyn Nic>) -> Result<Self> {
        ring::or_in_host(Self::in_gpu(gpu, len, nic), || Self::in_host(gpu, len, nic))
    }
}

/// A ring of ordinary memory, through which a sender's host bytes go. It needs no GPU.
///
/// Fields drop in order, so the memory is deregistered before it is unmapped.
pub(super) struct HostStaging {
    _registration: Box<dyn Send>,
    memory: MmapMut,
    pub space: Space,
}

impl HostStaging {
    /// A ring of at most `len` bytes. The NIC must be one that only reads.
    pub fn new(len: u64, nic: &dyn Nic) -> Result<Self> {
        ring::retry_with_half(len, |len| {
            Self::exactly(len, nic).map_err(ring::host_registration_failed)
        })
    }

    #[allow(unsafe_code)]
    fn exactly(len: u64, nic: &dyn Nic) -> io::Result<Self> {
        let mut memory = MmapMut::map_anon(len as usize)?;
        // Before Linux 5.12, a fork would leave the NIC with the child's copy of these pages.
        memory.advise(Advice::DontFork)?;
        let address = memory.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: a sender's NIC never writes, and the mapping outlives the registration.
        let (lkey, rkey, _registration) = unsafe { nic.register_host(address, len) }?;
        Ok(Self {
            _registration,
            memory,
            space: Space::new(Part {
                len,
                address,
                lkey,
                rkey,
            }),
        })
    }

    /// Fills a part that was taken at `start`.
    pub fn fill(&mut self, start: u64, len: u64, reader: &mut dyn io::Read) -> io::Result<()> {
        reader.read_exact(&mut self.memory[start as usize..][..len as usize])
    }
}
