//! The receiving end of a connection, driven one step at a time. Nothing here waits for the peer,
//! so both the event loop and the blocking receiver are built on it.

use std::{
    ops::Range,
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    connection::{Connection, LINGER, Next},
    error::{Error, Result},
    frames::{Frame, FrameRing, Producer},
    link::NewLink,
    parts::{Parts, Role},
    protocol::{ArrivedFrame, Offer, ReceiveEvent, ReceiveMachine, wire::FRAME_ALIGNMENT},
    settings::{Report, Settings},
    wait::earlier,
};
use crate::Gpu;

/// How many messages one step takes at most, so that a busy sender cannot keep the others waiting.
const MAX_BATCH: usize = 64;
/// The shortest and the longest pause between two looks at a kernel's count, while a sender waits
/// for it.
const DOORBELL_PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

pub(super) enum InboundEvent {
    Greeted,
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

/// What the sender has reported in one step.
#[derive(Default)]
struct Batch {
    written: Vec<Range<u64>>,
    passed: Option<u64>,
    frames: Vec<ArrivedFrame>,
    has_messages: bool,
}

/// Fields drop in order: the link stops, the memory is deregistered, and only then is the ring
/// free.
pub(super) struct Inbound {
    pub connection: Connection<ReceiveMachine>,
    pub parts: Parts,
    work: Work,
    /// Why the connection has ended, until the driver takes it.
    pub failure: Option<Error>,
}

impl Inbound {
    pub fn new(new: NewLink, gpu: &Gpu, settings: &Settings) -> Self {
        let machine = ReceiveMachine::new(settings.timeouts());
        Self {
            connection: Connection::new(new.link, machine, new.info),
            parts: Parts::new(Role::Receive, new.nic, Some(gpu.clone()), settings),
            work: Work::None,
            failure: None,
        }
    }

    /// Takes the transfer that is offered. `parts` must have begun a payload of its length.
    pub fn accept(&mut self, offer: Offer) {
        self.connection.machine.accept();
        self.work = Work::Transfer {
            offer,
            delivered: None,
        };
    }

    /// Refuses the transfer or the frame stream that is waiting for an answer.
    pub fn decline(&mut self) {
        self.connection.machine.decline();
        self.connection.transmit();
    }

    /// Answers the request for a frame stream. After an error the request still stands.
    pub fn offer_ring(&mut self, ring: &FrameRing, waker: &Waker) -> Result<()> {
        let (buffer, range) = ring.buffer_range()?;
        let payload = self.parts.paths.ring(buffer, range)?;
        let (producer, found) = ring.attach(waker)?;
        self.parts.begin(payload);
        self.connection.machine.offer_ring(&found);
        self.work = Work::Stream {
            producer,
            sender_waiting_since: None,
        };
        Ok(())
    }

    pub fn fills(&self, ring: &FrameRing) -> bool {
        matches!(&self.work, Work::Stream { producer, .. } if producer.fills(ring))
    }

    /// Tells the sender of the bytes that have arrived. If they were the transfer's last, it
    /// revokes the grants and runs `publish` first, and returns the report.
    pub fn confirm(&mut self, publish: impl FnOnce() -> crate::Result<()>) -> Option<Report> {
        let Work::Transfer {
            offer: Offer { len, tag },
            delivered,
        } = self.work
        else {
            return None;
        };
        let report = (delivered == Some(len)).then(|| Report {
            len,
            tag,
            path: self.parts.path(),
        });
        if report.is_some() {
            self.parts.finish(true);
            publish().map_err(|error| self.fail(error.into())).ok()?;
            self.work = Work::None;
        }
        self.connection.machine.confirm();
        self.connection.transmit();
        report
    }

    /// Begins to end the connection because of `error`.
    pub fn fail(&mut self, error: Error) {
        if self.connection.is_open() {
            let error = self.connection.explain(error);
            let error = match self.work {
                Work::Transfer { offer, delivered } => {
                    error.during_transfer(delivered.unwrap_or(0), offer.len)
                }
                _ => error,
            };
            self.connection.fail(&error);
            self.failure = Some(error);
        }
    }

    /// Begins to end the connection, in good order unless a transfer is under way.
    pub fn close(&mut self) {
        match self.work {
            Work::Transfer { .. } => self.fail(Error::Cancelled),
            _ => self.connection.leave(LINGER),
        }
    }

    /// Stops the link now, and lets go of all memory.
    pub fn stop(&mut self) {
        self.connection.stop();
        self.parts.clear();
        self.work = Work::None;
    }

    /// Does what can be done now. `waker` is called when room for a slot, or in the ring, has come
    /// free.
    pub fn step(&mut self, waker: &Waker, events: &mut Vec<InboundEvent>) -> Next {
        if self.connection.is_open() {
            match self.step_open(waker, events) {
                Ok(next) => return next,
                Err(error) => self.fail(error),
            }
        }
        let next = self.connection.step_closing();
        if matches!(next, Next::Stopped) {
            self.stop();
        }
        next
    }

    fn step_open(&mut self, waker: &Waker, events: &mut Vec<InboundEvent>) -> Result<Next> {
        if let Work::Transfer {
            offer: Offer { len: 0, .. },
            delivered,
        } = &mut self.work
        {
            *delivered = Some(0);
            events.push(InboundEvent::Arrived(0..0));
            return Ok(Next::Again);
        }
        self.answer(waker)?;
        let mut batch = Batch::default();
        // The frames that came before a failure are whole, so they are delivered first.
        let outcome = self.read(&mut batch, events);
        self.deliver(&batch, events)?;
        outcome?;
        if batch.has_messages {
            if matches!(self.work, Work::Stream { .. }) {
                self.answer(waker)?;
            }
            // The link may have held our greeting back until now, and the driver may not come again
            // soon.
            self.connection.transmit();
            return Ok(Next::Again);
        }
        Ok(match self.connection.rest()? {
            Next::Sleep(deadline) => Next::Sleep(earlier(deadline, self.next_look_at_doorbell())),
            next => next,
        })
    }

    /// Gives the sender all the room and the grants that there are.
    fn answer(&mut self, waker: &Waker) -> Result<()> {
        let machine = &mut self.connection.machine;
        if let Work::Stream { producer, .. } = &mut self.work {
            machine.release(producer.take_freed()?);
            machine.send_credit();
        }
        self.connection.transmit();
        while let Some(position) = self.connection.machine.wants_part()
            && let Some(part) = self.parts.take(position, waker)?
        {
            self.connection.machine.supply(part);
            self.connection.transmit();
        }
        Ok(())
    }

    /// Takes messages, up to the first that the driver must act on.
    fn read(&mut self, batch: &mut Batch, events: &mut Vec<InboundEvent>) -> Result<()> {
        for _ in 0..MAX_BATCH {
            let Some(event) = self.connection.receive()? else {
                break;
            };
            batch.has_messages = true;
            match event {
                None => continue,
                Some(ReceiveEvent::Greeted) => events.push(InboundEvent::Greeted),
                Some(ReceiveEvent::Offered(offer)) => events.push(InboundEvent::Offered(offer)),
                Some(ReceiveEvent::StreamRequested { tag }) => {
                    events.push(InboundEvent::StreamRequested { tag })
                }
                Some(ReceiveEvent::Progress {
                    written,
                    passed,
                    frame,
                }) => {
                    match batch.written.last_mut() {
                        _ if written.is_empty() => {}
                        // Only the earlier frame's own padding lies between, so one copy or flush
                        // serves both.
                        Some(last) if written.start - last.end < FRAME_ALIGNMENT => {
                            last.end = written.end
                        }
                        _ => batch.written.push(written),
                    }
                    batch.passed = Some(passed);
                    batch.frames.extend(frame);
                    if matches!(self.work, Work::Stream { .. }) {
                        continue;
                    }
                }
            }
            break;
        }
        Ok(())
    }

    /// Makes what was written visible to kernels, and only then tells the consumer.
    fn deliver(&mut self, batch: &Batch, events: &mut Vec<InboundEvent>) -> Result<()> {
        let Some(passed) = batch.passed else {
            return Ok(());
        };
        for written in &batch.written {
            self.parts.settle(written)?;
        }
        self.parts.retire_to(passed);
        match &mut self.work {
            Work::None => {}
            Work::Transfer { delivered, .. } => {
                events.push(InboundEvent::Arrived(
                    delivered.replace(passed).unwrap_or(0)..passed,
                ));
            }
            Work::Stream {
                producer,
                sender_waiting_since,
            } => {
                *sender_waiting_since = None;
                let frames = producer.publish(&batch.frames, self.parts.path())?;
                events.extend(frames.into_iter().map(InboundEvent::Frame));
            }
        }
        Ok(())
    }

    /// A kernel cannot wake us, so its count is polled, but only while the sender waits for it.
    fn next_look_at_doorbell(&mut self) -> Option<Instant> {
        let Work::Stream {
            producer,
            sender_waiting_since,
        } = &mut self.work
        else {
            return None;
        };
        (producer.has_doorbell() && self.connection.machine.is_sender_waiting()).then(|| {
            let now = Instant::now();
            now + ((now - *sender_waiting_since.get_or_insert(now)) / 8)
                .clamp(DOORBELL_PAUSES[0], DOORBELL_PAUSES[1])
        })
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.close();
        self.connection.finish_closing();
    }
}
