//! The sending direction of a connection: its memory, and its transfer or frame.

use std::{io, ops::Range};

use super::channel::Channel;
use crate::{
    range,
    rdma::{
        error::{Error, Result},
        memory::Parts,
        protocol::{Part, SendEvent},
    },
};

pub(super) enum OutboundEvent {
    /// These offsets of the transfer are in the receiver's buffer.
    Delivered(Range<u64>),
    /// The transfer has passed the receiver's check.
    Approved,
    /// The receiver does not want the transfer or the frame stream, or has found the transfer bad.
    Refused(Error),
}

pub(super) struct Outbound {
    pub parts: Box<dyn Parts>,
    /// The offsets of the payload that have yet to be given to the machine.
    remaining: Range<u64>,
    /// How much of the transfer that is under way has been delivered, if one is.
    delivered: Option<u64>,
}

impl Outbound {
    pub fn new(parts: Box<dyn Parts>) -> Self {
        Self {
            parts,
            remaining: 0..0,
            delivered: None,
        }
    }

    /// Begins a transfer. `parts` must have begun a payload of this length.
    pub fn offer(&mut self, channel: &mut Channel, len: u64, tag: u64) {
        self.remaining = 0..len;
        self.delivered = Some(0);
        channel.meter.count(|counters| counters.requests += 1);
        channel.machine.sending.offer(len, tag);
        channel.transmit();
    }

    /// Ends a transfer that has had its last answer.
    pub fn end_transfer(&mut self) {
        self.delivered = None;
    }

    /// Begins a frame in the same way if there is room for it, and says whether it has.
    pub fn begin_frame(&mut self, channel: &mut Channel, len: u64, tag: u64) -> bool {
        let has_begun = channel.machine.sending.begin_frame(len, tag);
        if has_begun {
            self.remaining = 0..len;
            channel.meter.count(|counters| {
                counters.requests += 1;
                counters.bytes_sent += len;
            });
        }
        channel.transmit();
        has_begun
    }

    /// Restates a failure as that of the transfer that is under way, if one is.
    pub fn describe(&self, error: Error) -> Error {
        match self.delivered {
            Some(delivered) => error.during_transfer(delivered, self.remaining.end),
            None => error,
        }
    }

    /// Gives the machine the parts that it wants, and posts their writes. A payload that is a
    /// reader's needs that `reader`.
    pub fn supply(
        &mut self,
        channel: &mut Channel,
        mut reader: Option<&mut dyn io::Read>,
    ) -> Result<()> {
        while channel.machine.sending.wants_part()
            && let Some(part) = self.take(channel, &mut reader)?
        {
            self.remaining.start += part.len;
            channel.machine.sending.supply(part);
            channel.transmit();
        }
        Ok(())
    }

    fn take(
        &mut self,
        channel: &Channel,
        reader: &mut Option<&mut dyn io::Read>,
    ) -> Result<Option<Part>> {
        match reader {
            Some(reader) => self.parts.take_from(*reader, range::len(&self.remaining)),
            None => self.parts.take(self.remaining.start, &channel.waker),
        }
    }

    pub fn handle(&mut self, channel: &Channel, event: SendEvent) -> Option<OutboundEvent> {
        match event {
            SendEvent::PartWritten => {
                self.parts.retire(u64::MAX);
                None
            }
            SendEvent::Delivered(end) => {
                let delivered = self.delivered.replace(end).unwrap_or(0)..end;
                channel
                    .meter
                    .count(|counters| counters.bytes_sent += range::len(&delivered));
                Some(OutboundEvent::Delivered(delivered))
            }
            SendEvent::Approved => Some(OutboundEvent::Approved),
            SendEvent::Refused(reason) => {
                channel.meter.count(|counters| counters.failures += 1);
                Some(OutboundEvent::Refused(
                    reason.map_or(Error::Declined, |reason| Error::Refused { reason }),
                ))
            }
        }
    }
}
