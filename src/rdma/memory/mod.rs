//! The memory at this end of a transfer, a frame stream or a request, and how a link reaches it.
//!
//! The state machine knows only positions, and asks for the memory behind them one *part* at a
//! time. For a NIC a part is registered, and for TCP it is lent.

mod array;
mod frames;
mod host_array;
mod lender;
mod lent;
mod packed;
mod registered;
mod ring;
mod storage;

use std::{
    io,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
};

pub use self::{
    array::Array,
    frames::{Frame, FrameRing, FrameRingBuilder},
    host_array::HostArray,
    ring::Ring,
};
pub(super) use self::{
    frames::Producer,
    lender::{Cursor, Lender, Loan},
    packed::Packed,
    registered::RingAllowance,
    ring::MIN_LEN as MIN_RING_LEN,
    storage::Borrowed,
};
use self::{lent::LentParts, registered::RegisteredParts};
use super::{
    counters::Meter,
    error::{Error, Result},
    protocol::Part,
    settings::Settings,
    transport::{Path, Reach, tcp::Storage},
};
use crate::{
    Buffer, Gpu, MIB,
    nic::{NicRange, Registrar},
    range,
};

/// The sender reports the end of each grant, which shows that it is still there. So no part is
/// longer than the longest slots.
const MAX_PART_LEN: u64 = 32 * MIB;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Send,
    Receive,
}

/// The bytes of a transfer, of a frame that is sent, or of a ring of frames.
pub(super) enum Payload {
    /// A checked range of a buffer.
    Gpu(Buffer, Range<u64>),
    /// A range that the caller has registered with the connection's registrar.
    Registered(NicRange),
    /// So many bytes of host memory.
    Host(Arc<dyn Storage>, u64),
    /// So many bytes of a reader, which the driver gives to `take_from`.
    Reader(u64),
}

impl Payload {
    pub fn len(&self) -> u64 {
        match self {
            Self::Gpu(_, range) => range::len(range),
            Self::Registered(registered) => registered.len(),
            Self::Host(_, len) | Self::Reader(len) => *len,
        }
    }

    /// Refuses a buffer of another process, and a range of another registrar, whose keys could name
    /// other memory here.
    fn check(&self, registrar: &dyn Registrar) -> Result<()> {
        match self {
            Self::Gpu(buffer, _) => Ok(buffer.state.get().map(drop)?),
            Self::Registered(registered) if !registered.is_open_to(registrar) => {
                Err(Error::invalid(
                    "NIC range",
                    "it was not registered with this connection's `registrar()`",
                ))
            }
            _ => Ok(()),
        }
    }
}

/// The parts of one direction of one connection. They are retired in the order in which they were
/// taken.
pub(super) trait Parts: Send {
    fn registrar(&self) -> Arc<dyn Registrar>;

    /// Sets what the next parts come from. With `is_ring`, it is filled lap after lap.
    fn begin(&mut self, payload: Payload, is_ring: bool) -> Result<()>;

    /// Checks that the payload's first part can be had. The peer is not involved, and may keep us
    /// waiting for long, so this holds nothing that others need.
    fn poll_ready(&mut self, waker: &Waker) -> Poll<Result<()>>;

    /// Returns the part at `position`; or `None` until one has been retired, or the waker is
    /// called.
    fn take(&mut self, position: u64, waker: &Waker) -> Result<Option<Part>>;

    /// Returns a part that is filled with up to `len` bytes of `reader`, or `None` until one has
    /// been retired.
    fn take_from(&mut self, reader: &mut dyn io::Read, len: u64) -> Result<Option<Part>>;

    /// Makes positions that the peer has written visible in the payload, to kernels too.
    fn settle(&mut self, written: &Range<u64>) -> Result<()>;

    /// Lets go of the oldest part, if it ends at or before `position`, and says whether it has.
    fn retire(&mut self, position: u64) -> bool;

    /// Whether the link may be using the payload's own memory.
    fn holds_payload(&self) -> bool;

    /// Returns how the payload's latest part travelled.
    fn path(&self) -> Path;

    /// Ends the payload, none of whose own memory the link may still use. Only one that `was_moved`
    /// says anything about the costs.
    fn finish(&mut self, was_moved: bool);

    /// Lets go of everything. The link must have been stopped.
    fn clear(&mut self);
}

/// Returns the parts for sending, and those for receiving. A staging ring is made on `gpu`.
pub(super) fn parts(
    reach: Reach,
    gpu: Option<&Gpu>,
    settings: &Settings,
    meter: &Meter,
) -> [Box<dyn Parts>; 2] {
    match reach {
        Reach::Nic { sources, targets } => {
            [(Role::Send, sources), (Role::Receive, targets)].map(|(role, nic)| {
                Box::new(RegisteredParts::new(role, nic, gpu, settings, meter)) as _
            })
        }
        Reach::Copying(regions) => [Role::Send, Role::Receive]
            .map(|role| Box::new(LentParts::new(role, regions.clone(), settings)) as _),
    }
}
