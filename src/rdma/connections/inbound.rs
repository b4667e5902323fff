//! The receiving direction of a connection: its memory, and its transfer or frame stream.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::channel::{Channel, Report};
use crate::{
    range,
    rdma::{
        error::{Error, Result},
        memory::{Frame, FrameRing, Parts, Producer},
        protocol::{ArrivedFrame, Offer, ReceiveEvent, wire::FRAME_ALIGNMENT},
    },
};

/// The shortest and the longest pause between two looks at a kernel's count, while a sender waits
/// for it.
const DOORBELL_PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

pub(super) enum InboundEvent {
    Offered(Offer),
    StreamRequested {
        tag: u64,
    },
    /// These offsets of the transfer are visible to kernels. The driver must call `confirm` next.
    Arrived(Range<u64>),
    Frame(Frame),
}

enum Work {
    None,
    /// `delivered` is `None` until the first bytes have arrived.
    Transfer {
        offer: Offer,
        delivered: Option<u64>,
    },
    Stream {
        producer: Producer,
        sender_waiting_since: Option<Instant>,
    },
}

/// What the sender has reported, and the consumer has yet to hear of.
#[derive(Default)]
struct Batch {
    written: Vec<Range<u64>>,
    passed: Option<u64>,
    frames: Vec<ArrivedFrame>,
}

/// Fields drop in order: the memory is let go, and only then is the ring free.
pub(super) struct Inbound {
    pub parts: Box<dyn Parts>,
    work: Work,
    batch: Batch,
}

impl Inbound {
    pub fn new(parts: Box<dyn Parts>) -> Self {
        Self {
            parts,
            work: Work::None,
            batch: Batch::default(),
        }
    }

    /// Takes the transfer that is offered. `parts` must have begun a payload of its length.
    pub fn accept(&mut self, channel: &mut Channel, offer: Offer, has_verdict: bool) {
        channel.machine.receiving.accept(has_verdict);
        self.work = Work::Transfer {
            offer,
            delivered: None,
        };
    }

    /// Answers the request for a frame stream. After an error the request still stands.
    pub fn offer_ring(&mut self, channel: &mut Channel, ring: &FrameRing) -> Result<()> {
        let (producer, found) = ring.attach(&channel.waker)?;
        self.parts.begin(ring.payload()?, true)?;
        channel.machine.receiving.offer_ring(&found);
        self.work = Work::Stream {
            producer,
            sender_waiting_since: None,
        };
        Ok(())
    }

    pub fn fills(&self, ring: &FrameRing) -> bool {
        matches!(&self.work, Work::Stream { producer, .. } if producer.fills(ring))
    }

    pub fn is_in_transfer(&self) -> bool {
        matches!(self.work, Work::Transfer { .. })
    }

    /// Restates a failure as that of the transfer that is under way, if one is.
    pub fn describe(&self, error: Error) -> Error {
        match self.work {
            Work::Transfer { offer, delivered } => {
                error.during_transfer(delivered.unwrap_or(0), offer.len)
            }
            _ => error,
        }
    }

    /// Tells the sender of the bytes that have arrived. If they were the transfer's last, it
    /// revokes the grants and runs `publish` first, and returns the report.
    pub fn confirm(
        &mut self,
        channel: &mut Channel,
        publish: impl FnOnce() -> crate::Result<()>,
    ) -> Result<Option<Report>> {
        let Work::Transfer {
            offer: Offer { len, tag },
            delivered,
        } = self.work
        else {
            return Ok(None);
        };
        let report = (delivered == Some(len)).then(|| channel.report(len, tag, self.parts.path()));
        if report.is_some() {
            self.parts.finish(true);
            publish()?;
            self.work = Work::None;
        }
        channel.machine.receiving.confirm();
        channel.transmit();
        Ok(report)
    }

    /// Lets go of all memory. The link must have been stopped.
    pub fn clear(&mut self) {
        self.parts.clear();
        self.work = Work::None;
    }

    /// Gives the sender all the room and the grants that there are. It returns an event only for an
    /// empty transfer, which has arrived as soon as it is accepted.
    pub fn answer(&mut self, channel: &mut Channel) -> Result<Option<InboundEvent>> {
        match &mut self.work {
            Work::None => return Ok(None),
            Work::Transfer { offer, delivered } if offer.len == 0 => {
                *delivered = Some(0);
                return Ok(Some(InboundEvent::Arrived(0..0)));
            }
            Work::Transfer { .. } => {}
            Work::Stream { producer, .. } => {
                channel.machine.receiving.release(producer.take_freed()?);
                channel.machine.receiving.send_credit();
                channel.transmit();
            }
        }
        while let Some(position) = channel.machine.receiving.wants_part()
            && let Some(part) = self.parts.take(position, &channel.waker)?
        {
            channel.machine.receiving.supply(part);
            channel.transmit();
        }
        Ok(None)
    }

    /// Takes an event of the machine. Progress only joins the batch, until `deliver`.
    pub fn handle(&mut self, channel: &Channel, event: ReceiveEvent) -> Option<InboundEvent> {
        match event {
            ReceiveEvent::Offered(offer) => {
                channel.meter.count(|counters| counters.requests += 1);
                Some(InboundEvent::Offered(offer))
            }
            ReceiveEvent::StreamRequested { tag } => Some(InboundEvent::StreamRequested { tag }),
            ReceiveEvent::Progress {
                written,
                passed,
                frame,
            } => {
                match self.batch.written.last_mut() {
                    _ if written.is_empty() => {}
                    // Only the earlier frame's own padding lies between, so one copy or flush
                    // serves both.
                    Some(last) if written.start - last.end < FRAME_ALIGNMENT => {
                        last.end = written.end
                    }
                    _ => self.batch.written.push(written),
                }
                self.batch.passed = Some(passed);
                self.batch.frames.extend(frame);
                None
            }
        }
    }

    /// Whether the batch must be delivered before the next message is read.
    pub fn is_batch_full(&self) -> bool {
        self.is_in_transfer() && self.batch.passed.is_some()
    }

    /// Makes what was written visible to kernels, and only then tells the consumer.
    pub fn deliver(&mut self, channel: &Channel, mut tell: impl FnMut(InboundEvent)) -> Result<()> {
        let Batch {
            written,
            passed: Some(passed),
            frames,
        } = std::mem::take(&mut self.batch)
        else {
            return Ok(());
        };
        for written in &written {
            self.parts.settle(written)?;
        }
        while self.parts.retire(passed) {}
        match &mut self.work {
            Work::None => {}
            Work::Transfer { delivered, .. } => {
                let arrived = delivered.replace(passed).unwrap_or(0)..passed;
                channel
                    .meter
                    .count(|counters| counters.bytes_received += range::len(&arrived));
                tell(InboundEvent::Arrived(arrived));
            }
            Work::Stream {
                producer,
                sender_waiting_since,
            } => {
                *sender_waiting_since = None;
                let published = producer.publish(&frames, self.parts.path())?;
                channel.meter.count(|counters| {
                    counters.requests += frames.len() as u64;
                    counters.bytes_received += frames.iter().map(|frame| frame.len).sum::<u64>();
                });
                published
                    .into_iter()
                    .map(InboundEvent::Frame)
                    .for_each(tell);
            }
        }
        Ok(())
    }

    /// A kernel cannot wake us, so its count is polled, but only while the sender waits for it.
    pub fn next_look_at_doorbell(&mut self, channel: &Channel) -> Option<Instant> {
        let Work::Stream {
            producer,
            sender_waiting_since,
        } = &mut self.work
        else {
            return None;
        };
        (producer.has_doorbell() && channel.machine.receiving.is_sender_waiting()).then(|| {
            let now = Instant::now();
            now + ((now - *sender_waiting_since.get_or_insert(now)) / 8)
                .clamp(DOORBELL_PAUSES[0], DOORBELL_PAUSES[1])
        })
    }
}
