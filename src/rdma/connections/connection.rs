//! One end of a connection, driven one step at a time. Nothing here waits for the peer.

use std::{collections::VecDeque, io, time::Duration};

use super::{
    channel::{Channel, LINGER, MAX_BATCH, Next, Received, Report},
    inbound::{Inbound, InboundEvent},
    outbound::{Outbound, OutboundEvent},
};
use crate::{
    Gpu,
    rdma::{
        counters::Meter,
        error::{Error, Result},
        memory,
        poll::{self, earlier},
        protocol::{MachineEvent, Timeouts},
        settings::Settings,
        transport::NewLink,
    },
};

pub(super) enum ConnectionEvent {
    Greeted,
    Inbound(InboundEvent),
    Outbound(OutboundEvent),
}

/// Fields drop in order, so the link stops before the memory is let go.
pub(super) struct Connection {
    pub channel: Channel,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// What the driver has yet to act on. It must take all of it before the next step.
    pub events: VecDeque<ConnectionEvent>,
    /// Why the connection has ended, until the driver takes it.
    pub failure: Option<Error>,
}

impl Connection {
    pub fn new(new: NewLink, gpu: Option<&Gpu>, settings: &Settings, meter: Meter) -> Self {
        let timeouts = Timeouts {
            handshake: settings.handshake_timeout(),
            idle: settings.idle_timeout,
            transfer: settings.timeout,
        };
        let [sending, receiving] = memory::parts(new.reach, gpu, settings, &meter);
        Self {
            channel: Channel::new(new.link, new.info, timeouts, meter),
            inbound: Inbound::new(receiving),
            outbound: Outbound::new(sending),
            events: VecDeque::new(),
            failure: None,
        }
    }

    /// Refuses the transfer or the frame stream that is waiting for an answer or a verdict.
    pub fn refuse(&mut self, reason: Option<&str>) {
        self.channel.meter.count(|counters| counters.failures += 1);
        self.channel.machine.receiving.refuse(reason);
        self.channel.transmit();
    }

    /// Does `Inbound::confirm`, and ends the connection if that fails.
    pub fn confirm(&mut self, publish: impl FnOnce() -> crate::Result<()>) -> Option<Report> {
        let confirmed = self.inbound.confirm(&mut self.channel, publish);
        confirmed.map_err(|error| self.fail(error)).ok()?
    }

    /// Begins to end the connection because of `error`.
    pub fn fail(&mut self, error: Error) {
        if self.channel.is_open() {
            let error = self.channel.explain(error);
            let error = self.outbound.describe(self.inbound.describe(error));
            if !matches!(error, Error::Closed) && self.channel.machine.is_greeted() {
                self.channel.meter.count(|counters| counters.failures += 1);
            }
            self.channel.fail(&error);
            self.failure = Some(error);
        }
    }

    /// Begins to end the connection, in good order unless a transfer is coming in. What has been
    /// sent gets up to `linger` to arrive.
    pub fn close(&mut self, linger: Duration) {
        if self.inbound.is_in_transfer() {
            self.fail(Error::Cancelled);
        } else {
            self.channel.leave(linger);
        }
    }

    /// Stops the link now, and lets go of all memory.
    pub fn stop(&mut self) {
        self.channel.stop();
        self.inbound.clear();
        self.outbound.parts.clear();
    }

    /// Blocks until a connection that is no longer open has stopped.
    pub fn finish_closing(&mut self) {
        loop {
            match self.rest() {
                Next::Again => {}
                Next::Sleep(deadline) => _ = poll::sleep(self.channel.interests(), deadline),
                Next::Stopped => return,
            }
        }
    }

    /// Posts as much of the payload that is being sent as can be. It may come from `reader`.
    pub fn feed(&mut self, reader: Option<&mut dyn io::Read>) {
        if self.channel.is_open()
            && let Err(error) = self.outbound.supply(&mut self.channel, reader)
        {
            self.fail(error);
        }
    }

    /// Does what can be done now, and says whether anything has happened. If not, `rest` follows.
    pub fn advance(&mut self) -> bool {
        self.channel.is_open()
            && self.advance_open().unwrap_or_else(|error| {
                self.fail(error);
                true
            })
    }

    /// Says how to wait for the next step. The channel's waker also ends that wait.
    pub fn rest(&mut self) -> Next {
        if !self.channel.is_open() {
            let next = self.channel.step_closing();
            if matches!(next, Next::Stopped) {
                self.stop();
            }
            return next;
        }
        match self.channel.rest() {
            Ok(Next::Sleep(deadline)) => Next::Sleep(earlier(
                deadline,
                self.inbound.next_look_at_doorbell(&self.channel),
            )),
            Ok(next) => next,
            Err(error) => {
                self.fail(error);
                Next::Again
            }
        }
    }

    fn advance_open(&mut self) -> Result<bool> {
        if let Some(event) = self.inbound.answer(&mut self.channel)? {
            self.events.push_back(ConnectionEvent::Inbound(event));
            return Ok(true);
        }
        // The frames that came before a failure are whole, so they are delivered first.
        let read = self.read();
        self.inbound.deliver(&self.channel, |event| {
            self.events.push_back(ConnectionEvent::Inbound(event))
        })?;
        let has_read = read?;
        if has_read && !self.inbound.is_in_transfer() {
            self.inbound.answer(&mut self.channel)?;
        }
        self.outbound.supply(&mut self.channel, None)?;
        self.channel.transmit();
        // A peer that talks without a pause must not escape its timeouts.
        if has_read && self.events.is_empty() {
            self.channel.check_time()?;
        }
        Ok(has_read)
    }

    /// Takes the link's events, up to the first that the driver must act on, and says whether there
    /// were any.
    fn read(&mut self) -> Result<bool> {
        for count in 0..MAX_BATCH {
            let event = match self.channel.receive()? {
                None => return Ok(count > 0),
                Some(Received::Mail(..) | Received::Handled(Some(MachineEvent::Filled { .. }))) => {
                    return Err(Error::protocol(
                        "it speaks of requests, as only endpoints do",
                    ));
                }
                Some(Received::Handled(event)) => event,
            };
            self.events.extend(event.and_then(|event| {
                match event {
                    MachineEvent::Greeted => Some(ConnectionEvent::Greeted),
                    MachineEvent::Filled { .. } => None,
                    MachineEvent::Receiving(event) => self
                        .inbound
                        .handle(&self.channel, event)
                        .map(ConnectionEvent::Inbound),
                    MachineEvent::Sending(event) => self
                        .outbound
                        .handle(&self.channel, event)
                        .map(ConnectionEvent::Outbound),
                }
            }));
            if !self.events.is_empty() || self.inbound.is_batch_full() {
                break;
            }
        }
        Ok(true)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close(LINGER);
        self.finish_closing();
    }
}
