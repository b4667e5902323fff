//! Parts for a NIC. Each is a slot of the buffer itself or a piece of a staging ring.
//!
//! This module keeps the parts that the NIC may be using. `gpu_payload` chooses the kind of each
//! part of a buffer, by the `costs` and by what can be had. Host bytes are always staged.
//! `lender` does the same job for an endpoint's requests.

mod allowance;
mod costs;
mod direct;
mod gpu_payload;
mod gpu_staging;
mod host_staging;
mod lender;
mod retry;
mod space;

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
};

pub(crate) use self::allowance::RingAllowance;
pub(super) use self::lender::{NicLender, NicLoan, Slider};
use self::{
    gpu_payload::{GpuPart, GpuPaths, GpuPayload},
    host_staging::HostStaging,
};
use super::{Parts, Payload, Role};
use crate::{
    Gpu,
    nic::{NicLease, Registrar},
    range,
    rdma::{
        counters::Meter,
        error::{Error, Result},
        protocol::Part,
        settings::Settings,
        transport::{Nic, Path, tcp::Storage},
    },
};

/// A direct sender refills without a round trip, so one slot on the wire and one queued will do.
const SEND_DEPTH: usize = 2;

/// The memory that holds a part.
enum Backing {
    Gpu(GpuPart),
    /// This offset in the ring for host bytes.
    Host(u64),
}

/// A part that the NIC may be using.
struct Held {
    positions: Range<u64>,
    backing: Backing,
}

#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost each frame an allocation"
)]
enum Current {
    None,
    Gpu(GpuPayload),
    Host(Arc<dyn Storage>, u64),
    Reader,
}

/// Fields drop in order, so the leases go before their range.
pub(super) struct RegisteredParts {
    role: Role,
    held: VecDeque<Held>,
    current: Current,
    gpu_paths: GpuPaths,
    host_staging: HostStaging,
    nic: Arc<dyn Nic>,
}

impl RegisteredParts {
    pub fn new(
        role: Role,
        nic: Arc<dyn Nic>,
        gpu: Option<&Gpu>,
        settings: &Settings,
        meter: &Meter,
    ) -> Self {
        Self {
            role,
            held: VecDeque::new(),
            current: Current::None,
            gpu_paths: GpuPaths::new(role, &nic, gpu, settings, meter),
            host_staging: HostStaging::new(nic.clone(), settings.ring_len),
            nic,
        }
    }

    fn leases(&self) -> impl Iterator<Item = &NicLease> {
        self.held.iter().filter_map(|held| match &held.backing {
            Backing::Gpu(GpuPart::Direct(lease)) => lease.as_ref(),
            _ => None,
        })
    }

    fn hold(&mut self, position: u64, taken: Option<(Part, Backing)>) -> Option<Part> {
        let (part, backing) = taken?;
        self.held.push_back(Held {
            positions: position..position + part.len,
            backing,
        });
        Some(part)
    }
}

impl Parts for RegisteredParts {
    fn registrar(&self) -> Arc<dyn Registrar> {
        self.nic.clone()
    }

    fn begin(&mut self, payload: Payload, is_ring: bool) -> Result<()> {
        payload.check(&*self.nic)?;
        self.current = match payload {
            Payload::Gpu(buffer, range) => Current::Gpu(GpuPayload::new(
                buffer,
                range,
                is_ring,
                &mut self.gpu_paths,
            )?),
            Payload::Registered(registered) => Current::Gpu(GpuPayload::registered(registered)),
            Payload::Host(storage, len) => Current::Host(storage, len),
            Payload::Reader(_) => Current::Reader,
        };
        Ok(())
    }

    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>> {
        match &mut self.current {
            Current::Gpu(payload) => payload.poll_ready(&mut self.gpu_paths, waker),
            _ => Poll::Ready(self.host_staging.ready()),
        }
    }

    fn take(&mut self, position: u64, waker: &Waker) -> Result<Option<Part>> {
        if self.role == Role::Send && self.leases().count() >= SEND_DEPTH {
            return Ok(None);
        }
        let newest = self.leases().last().map(NicLease::len);
        let taken = match &mut self.current {
            Current::Gpu(payload) => payload
                .take(position, newest, &mut self.gpu_paths, waker)?
                .map(|(part, backing)| (part, Backing::Gpu(backing))),
            Current::Host(storage, len) => {
                let offset = position % *len;
                let load = |bytes: &mut [u8]| storage.read(offset, bytes);
                let taken = self
                    .host_staging
                    .take(*len - offset, (self.role == Role::Send).then_some(load))?;
                taken.map(|(ring_offset, part)| (part, Backing::Host(ring_offset)))
            }
            Current::None | Current::Reader => None,
        };
        Ok(self.hold(position, taken))
    }

    fn take_from(&mut self, reader: &mut dyn io::Read, len: u64) -> Result<Option<Part>> {
        let load = |bytes: &mut [u8]| {
            reader
                .read_exact(bytes)
                .map_err(|cause| Error::Callback { cause })
        };
        let taken = self.host_staging.take(len, Some(load))?;
        Ok(self.hold(
            0,
            taken.map(|(ring_offset, part)| (part, Backing::Host(ring_offset))),
        ))
    }

    fn settle(&mut self, written: &Range<u64>) -> Result<()> {
        let mut needs_flush = false;
        for Held { positions, backing } in &self.held {
            let piece = range::intersect(positions, written);
            if piece.is_empty() {
                continue;
            }
            let skipped = piece.start - positions.start;
            match (backing, &mut self.current) {
                (Backing::Gpu(GpuPart::Staged(ring_offset)), Current::Gpu(payload)) => {
                    payload.unload(ring_offset + skipped, &piece, &mut self.gpu_paths)?
                }
                (Backing::Host(ring_offset), Current::Host(storage, len)) => {
                    let offset = piece.start % *len;
                    self.host_staging.unload(
                        ring_offset + skipped,
                        &**storage,
                        offset..offset + range::len(&piece),
                    )?
                }
                _ => needs_flush = true,
            }
        }
        match &self.current {
            Current::Gpu(payload) if needs_flush => payload.flush(),
            _ => Ok(()),
        }
    }

    fn retire(&mut self, position: u64) -> bool {
        let is_due = self
            .held
            .front()
            .is_some_and(|held| held.positions.end <= position);
        if is_due && let Some(Held { positions, backing }) = self.held.pop_front() {
            match backing {
                Backing::Gpu(GpuPart::Staged(_)) => {
                    self.gpu_paths.staging.give_back(range::len(&positions))
                }
                Backing::Host(_) => self.host_staging.give_back(range::len(&positions)),
                Backing::Gpu(GpuPart::Direct(_)) => {}
            }
        }
        is_due
    }

    fn holds_payload(&self) -> bool {
        self.leases().next().is_some()
    }

    fn path(&self) -> Path {
        match &self.current {
            Current::Gpu(payload) => payload.path(&self.gpu_paths),
            _ => Path::HostRing,
        }
    }

    fn finish(&mut self, was_moved: bool) {
        if let Current::Gpu(payload) = std::mem::replace(&mut self.current, Current::None) {
            payload.finish(was_moved, &mut self.gpu_paths);
        }
    }

    fn clear(&mut self) {
        self.held.clear();
        self.current = Current::None;
        self.gpu_paths.staging.clear();
        self.host_staging.clear();
    }
}
