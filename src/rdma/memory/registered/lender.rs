//! The parts of requests for a NIC. A long run on a GPU goes directly, through registrations that
//! slide. All else is packed into a ring in host memory.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::{Duration, Instant},
};

use super::{
    allowance::{RingAllowance, Share},
    direct::{Direct, WhenFull},
    gpu_payload::can_be_staged_after,
    gpu_staging::spare_room,
    host_staging::HostStaging,
    retry::Retry,
};
use crate::{
    Buffer, Gpu, KIB, MIB,
    nic::{NicLease, NicRange},
    process::report,
    range,
    rdma::{
        counters::Meter,
        error::Result,
        memory::{Role, packed::Packed},
        protocol::Part,
        settings::{Mode, Settings},
        transport::{Nic, tcp::Storage},
    },
};

/// A ring that has not been used for this long is let go.
const IDLE: Duration = Duration::from_secs(1);

/// A slot, and the range whose flush covers it.
pub(crate) struct Slot {
    _lease: Option<NicLease>,
    registered: NicRange,
}

/// The long run that one request is sliding over.
#[derive(Default)]
pub(crate) struct Slider {
    /// What is left of the newest slot, and the position at which that starts.
    rest: Option<(u64, Part, Arc<Slot>)>,
    /// The run's registrations, and the position at which it starts.
    direct: Option<(u64, Direct)>,
}

pub(crate) enum NicLoan {
    Direct(Arc<Slot>),
    /// This offset in the ring.
    Packed(u64),
}

/// It belongs to one connection, so a peer that skips a write gets only its own earlier bytes.
struct PackingRing {
    staging: HostStaging,
    share: Share,
    loans: usize,
    last_used: Instant,
}

pub(crate) struct NicLender {
    role: Role,
    nic: Arc<dyn Nic>,
    /// A shorter run is packed, which takes less time than registering it.
    direct_from: u64,
    direct_retry: Retry,
    direct_loans: usize,
    newest_slot_len: u64,
    ring: Option<PackingRing>,
    max_ring_len: u64,
    allowance: RingAllowance,
    meter: Meter,
}

impl NicLender {
    pub(in crate::rdma::memory) fn new(
        role: Role,
        nic: Arc<dyn Nic>,
        settings: &Settings,
        allowance: &RingAllowance,
        meter: &Meter,
    ) -> Self {
        Self {
            role,
            nic,
            direct_from: match settings.mode {
                Mode::Auto => 8 * MIB,
                Mode::Direct => 64 * KIB,
                Mode::Staged | Mode::Host => u64::MAX,
            },
            direct_retry: Retry::default(),
            direct_loans: 0,
            newest_slot_len: 0,
            ring: None,
            max_ring_len: settings.ring_len,
            allowance: allowance.clone(),
            meter: meter.clone(),
        }
    }

    /// Lends the first of the `wanted` positions, and as many more as it can.
    pub fn lend(
        &mut self,
        packed: &Packed,
        slider: &mut Slider,
        mut wanted: Range<u64>,
        waker: &Waker,
    ) -> Result<Option<(Part, NicLoan)>> {
        let ahead = wanted.start..wanted.end.min(wanted.start + self.max_ring_len);
        match packed.long_run(&ahead, self.direct_from) {
            Some((run, ..)) if run.start > wanted.start => wanted.end = run.start,
            Some((run, buffer, offset)) if slider.rest.is_some() || self.direct_retry.is_due() => {
                packed.check_current(&(wanted.start..wanted.start + 1))?;
                match self.poll_slot(slider, wanted.start, &run, (buffer, offset), waker) {
                    Poll::Ready(Ok(())) => return Ok(self.lend_slot(slider, wanted, run.end)),
                    Poll::Ready(Err(error)) => self.fall_back(error)?,
                    Poll::Pending => return Ok(None),
                }
            }
            _ => {}
        }
        *slider = Slider::default();
        self.lend_ring(packed, wanted)
    }

    /// Has the slider hold the slot at `position` of a run, which starts at `offset` in its buffer.
    fn poll_slot(
        &mut self,
        slider: &mut Slider,
        position: u64,
        run: &Range<u64>,
        (buffer, offset): (&Buffer, u64),
        waker: &Waker,
    ) -> Poll<crate::Result<()>> {
        if slider.rest.is_some() {
            return Poll::Ready(Ok(()));
        }
        // It waits only for its own loans, so never for another peer.
        let when_full = match self.direct_loans {
            0 => WhenFull::Fail,
            _ if spare_room(&Gpu::of(buffer)) < self.newest_slot_len => return Poll::Pending,
            _ => WhenFull::Defer,
        };
        let (start, direct) = match &mut slider.direct {
            Some(direct) => direct,
            none => {
                let offsets = offset..offset + range::len(run);
                none.insert((
                    run.start,
                    Direct::new(buffer.register(offsets, self.nic.clone())?),
                ))
            }
        };
        ready!(direct.poll_ready(position - *start, when_full, waker))?;
        slider.rest = direct.take(position - *start).map(|(part, _lease)| {
            self.newest_slot_len = part.len;
            let registered = direct.registered.clone();
            (position, part, Arc::new(Slot { _lease, registered }))
        });
        self.direct_retry = Retry::default();
        Poll::Ready(Ok(()))
    }

    fn lend_slot(
        &mut self,
        slider: &mut Slider,
        wanted: Range<u64>,
        run_end: u64,
    ) -> Option<(Part, NicLoan)> {
        let (position, rest, slot) = slider.rest.take()?;
        let len = rest.len.min(range::len(&wanted));
        if len < rest.len {
            let rest = Part {
                len: rest.len - len,
                address: rest.address + len,
                ..rest
            };
            slider.rest = Some((position + len, rest, slot.clone()));
        } else if position + len == run_end {
            slider.direct = None;
        }
        self.direct_loans += 1;
        Some((Part { len, ..rest }, NicLoan::Direct(slot)))
    }

    /// Leaves registering alone for a while, if packing gets round this failure.
    fn fall_back(&mut self, error: crate::Error) -> Result<()> {
        if !can_be_staged_after(&error) {
            return Err(error.into());
        }
        self.direct_retry.postpone_after(&error);
        self.meter.count(|counters| counters.retries += 1);
        report(move || tracing::info!(%error, "fallback: the bytes are packed"));
        Ok(())
    }

    fn lend_ring(
        &mut self,
        packed: &Packed,
        wanted: Range<u64>,
    ) -> Result<Option<(Part, NicLoan)>> {
        let fair_len = self.allowance.fair_len();
        self.ring
            .take_if(|ring| ring.loans == 0 && ring.share.len > 2 * fair_len);
        let ring = self.ring.get_or_insert_with(|| {
            let share = self.allowance.take(self.max_ring_len);
            PackingRing {
                staging: HostStaging::new(self.nic.clone(), share.len),
                share,
                loans: 0,
                last_used: Instant::now(),
            }
        });
        let load = |bytes: &mut [u8]| packed.read(wanted.start, bytes);
        let taken = ring.staging.take(
            range::len(&wanted),
            (self.role == Role::Send).then_some(load),
        )?;
        ring.loans += usize::from(taken.is_some());
        Ok(taken.map(|(offset, part)| (part, NicLoan::Packed(offset))))
    }

    /// Makes `positions`, which the peer has written to a loan, visible in the arrays.
    pub fn settle(&self, loan: &NicLoan, packed: &Packed, positions: Range<u64>) -> Result<()> {
        match (loan, &self.ring) {
            (NicLoan::Direct(slot), _) => Ok(slot.registered.flush()?),
            (NicLoan::Packed(offset), Some(ring)) => {
                ring.staging.unload(*offset, packed, positions)
            }
            (NicLoan::Packed(_), None) => Ok(()),
        }
    }

    /// Takes back the oldest loan, which has `len` bytes.
    pub fn give_back(&mut self, loan: NicLoan, len: u64) {
        match (loan, &mut self.ring) {
            (NicLoan::Direct(_), _) => self.direct_loans -= 1,
            (NicLoan::Packed(_), Some(ring)) => {
                ring.staging.give_back(len);
                ring.loans -= 1;
                ring.last_used = Instant::now();
            }
            (NicLoan::Packed(_), None) => {}
        }
    }

    /// Lets go of an idle ring, and returns when it will be one.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        let due = |ring: &PackingRing| (ring.loans == 0).then(|| ring.last_used + IDLE);
        self.ring
            .take_if(|ring| due(ring).is_some_and(|due| due <= now));
        self.ring.as_ref().and_then(due)
    }
}
