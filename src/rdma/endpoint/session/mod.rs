//! One of an endpoint's connections, driven one step at a time. Nothing here waits for the peer.
//!
//! `calls` has our requests and `services` the peer's. They speak in letters, and `flows` moves the
//! bytes of the large ones.

mod turns;

mod flows;
mod traffic;

mod call;
mod calls;
mod services;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

pub(super) use self::call::Call;
use self::{calls::Calls, flows::Flows, services::Services, traffic::Traffic, turns::FlowId};
use super::{
    completion::Promise,
    contact::Contact,
    exposures::{Exposed, Exposures},
    inbox::Inbox,
};
use crate::rdma::{
    connections::{Channel, LINGER, MAX_BATCH, Next, Received},
    counters::Meter,
    error::{Error, Result},
    memory::{Lender, RingAllowance},
    poll::has_passed,
    protocol::{
        MachineEvent, Mail, SendEvent, Timeouts,
        wire::{Body, Letter, Refusal},
    },
    settings::Settings,
    transport::NewLink,
};

/// What all of an endpoint's connections use.
pub(super) struct Common {
    pub settings: Settings,
    pub exposures: Arc<Exposures>,
    pub inbox: Arc<Inbox>,
    pub allowance: RingAllowance,
}

/// Fields drop in order, so the link stops before the memory is let go, and that before anyone
/// hears of it.
pub(super) struct Session {
    pub channel: Channel,
    traffic: Traffic,
    services: Services,
    calls: Calls,
    timeout: Duration,
    /// When the link last had an event.
    last_heard: Instant,
    /// This side is closing it, and waits until then for its last notifications to arrive.
    leaves_by: Option<Instant>,
    /// Why it is ending.
    cause: Option<Error>,
    ending: Promise<()>,
}

impl Session {
    pub fn new(number: u64, new: NewLink, meter: Meter, common: &Common) -> Self {
        let settings = &common.settings;
        let timeouts = Timeouts {
            handshake: settings.handshake_timeout(),
            idle: None,
            // The first eighth passes before the peer is asked whether it is there.
            transfer: settings.timeout - settings.timeout / 8,
        };
        let (promise, ending) = Promise::new();
        Self {
            traffic: Traffic {
                mail: Mail::default(),
                flows: Flows::new(Lender::pair(new.reach, settings, &common.allowance, &meter)),
                recalls: HashMap::new(),
                contact: Arc::new(Contact {
                    number,
                    info: new.info.clone(),
                    meter: meter.clone(),
                    cause: OnceLock::new(),
                    ending,
                }),
            },
            channel: Channel::new(new.link, new.info, timeouts, meter),
            services: Services::new(common.exposures.clone(), common.inbox.clone()),
            calls: Calls::default(),
            timeout: settings.timeout,
            last_heard: Instant::now(),
            leaves_by: None,
            cause: None,
            ending: promise,
        }
    }

    pub fn contact(&self) -> &Arc<Contact> {
        &self.traffic.contact
    }

    pub fn has_unfinished_calls(&self) -> bool {
        self.calls.has_unfinished()
    }

    pub fn is_notifying(&self) -> bool {
        self.calls.is_notifying()
    }

    pub fn submit(&mut self, id: u64, call: Call) {
        match self.leaves_by {
            Some(_) => call.abandon(&Error::Cancelled.into()),
            None => self.calls.add(id, call),
        }
    }

    pub fn cancel(&mut self, id: u64) {
        self.calls.cancel(id, &mut self.traffic);
    }

    pub fn withdraw(&mut self, exposed: &Arc<Exposed>) {
        self.services.withdraw(exposed, &mut self.traffic);
    }

    /// Begins to end it in good order.
    pub fn close(&mut self) {
        self.leaves_by
            .get_or_insert_with(|| Instant::now() + LINGER);
    }

    /// Begins to end it because of `error`.
    pub fn fail(&mut self, error: Error) {
        if self.channel.is_open() {
            let error = self.channel.explain(error);
            if !matches!(error, Error::Closed) {
                self.channel.meter.count(|counters| counters.failures += 1);
            }
            self.channel.fail(&error);
            self.cause = Some(error);
        }
    }

    /// Stops the link, lets go of all memory, and then fails the requests that are left.
    pub fn end(self) {
        let Self {
            channel,
            traffic,
            services,
            calls,
            cause,
            ending,
            ..
        } = self;
        let contact = traffic.contact.clone();
        drop((channel, traffic, services));
        if let Some(cause) = cause {
            _ = contact.cause.set(cause.into());
        }
        calls.abandon(contact.cause());
        ending.keep(Ok(()));
    }

    /// Does what can be done now, and says how to wait for the next step.
    pub fn step(&mut self) -> Next {
        if !self.channel.is_open() {
            return self.channel.step_closing();
        }
        self.step_open().unwrap_or_else(|error| {
            // The peer's last letters may have completed requests.
            self.settle_flows();
            self.fail(error);
            Next::Again
        })
    }

    fn step_open(&mut self) -> Result<Next> {
        if let Some(by) = self.leaves_by
            && (!self.calls.is_notifying() || has_passed(Some(by)))
        {
            return self.leave(by + LINGER);
        }
        let has_read = self.read()?;
        self.settle_flows();
        self.services.release();
        self.calls.release();
        if self.traffic.mail.takes_turns() {
            self.services.serve(&mut self.traffic);
            self.calls.send(&mut self.traffic);
        }
        let Traffic { mail, flows, .. } = &mut self.traffic;
        let max_write_len = self.channel.max_write_len();
        flows.grant(mail, &self.channel.waker)?;
        flows.write(
            &mut self.channel.machine,
            max_write_len,
            &self.channel.waker,
        )?;
        let had_work = !self.channel.machine.outbox().is_empty();
        let has_posted = self.channel.transmit_with(mail)
            || had_work && self.channel.machine.outbox().is_empty();

        let now = Instant::now();
        if has_read {
            self.last_heard = now;
        }
        let deadlines = [
            self.check_recalls(now)?,
            self.ping_if_silent(now),
            self.leaves_by,
            self.calls.next_look(),
            self.services.next_look(),
            self.traffic.flows.tidy(now),
        ];
        if has_read || has_posted {
            return self.channel.check_time().map(|_| Next::Again);
        }
        Ok(match self.channel.rest()? {
            Next::Sleep(deadline) => {
                Next::Sleep(deadlines.into_iter().chain([deadline]).flatten().min())
            }
            next => next,
        })
    }

    /// Takes no more of the peer's letters, and says goodbye behind our last answers. So the peer
    /// knows exactly which of its notifications have been given.
    fn leave(&mut self, deadline: Instant) -> Result<Next> {
        self.channel.transmit_with(&mut self.traffic.mail);
        if !self.traffic.mail.has_short_letter() {
            self.channel.leave(LINGER);
            return Ok(Next::Again);
        }
        // What the peer sends meanwhile would keep its descriptor ready.
        while self.channel.receive()?.is_some() && !has_passed(Some(deadline)) {}
        if has_passed(Some(deadline)) {
            return Err(Error::Cancelled);
        }
        Ok(Next::Sleep(Some(
            deadline.min(Instant::now() + LINGER / 100),
        )))
    }

    /// Takes the link's events, and says whether there were any.
    fn read(&mut self) -> Result<bool> {
        for count in 0..MAX_BATCH {
            match self.channel.receive()? {
                None => return Ok(count > 0),
                Some(Received::Mail(fragment, bytes)) => {
                    if let Some((letter, len)) = self.traffic.mail.receive(fragment, &bytes)? {
                        self.handle_letter(letter, len)?;
                    }
                }
                Some(Received::Handled(event)) => match event {
                    None | Some(MachineEvent::Greeted) => {}
                    Some(MachineEvent::Filled { is_void }) => {
                        self.traffic.flows.handle_filled(is_void)?
                    }
                    Some(MachineEvent::Sending(SendEvent::PartWritten)) => {
                        self.traffic.flows.handle_written()
                    }
                    Some(_) => {
                        return Err(Error::protocol(
                            "it offers an endpoint a transfer or frames",
                        ));
                    }
                },
            }
            self.settle_flows();
        }
        Ok(true)
    }

    fn handle_letter(&mut self, Letter { id, body }: Letter, len: usize) -> Result<()> {
        let traffic = &mut self.traffic;
        match body {
            Body::Request(order) => self.services.handle_request(id, order, len, traffic)?,
            Body::List => self.services.handle_list(id)?,
            Body::Commit => self.services.handle_commit(id, traffic)?,
            Body::Cancel => self.services.stop(id, Refusal::Cancelled, traffic),
            Body::Grant {
                is_read,
                len,
                address,
                rkey,
            } => {
                let id = if is_read {
                    FlowId::Theirs(id)
                } else {
                    FlowId::Ours(id)
                };
                traffic.flows.handle_grant(id, len, address, rkey)?
            }
            answer => self.calls.handle(id, answer, traffic)?,
        }
        Ok(())
    }

    /// Tells the requests whose flows have ended.
    fn settle_flows(&mut self) {
        while let Some((id, is_whole)) = self.traffic.flows.next_ended() {
            match id {
                FlowId::Ours(id) => self.calls.handle_ended(id, is_whole, &mut self.traffic),
                FlowId::Theirs(id) => self.services.handle_ended(id, is_whole, &mut self.traffic),
            }
        }
    }

    /// Only stopping the link gets memory back from a peer that has stalled. So this fails once the
    /// program has waited too long for that, and otherwise returns when it will have.
    fn check_recalls(&self, now: Instant) -> Result<Option<Instant>> {
        let Some(&since) = self.traffic.recalls.values().min() else {
            return Ok(None);
        };
        let patience = (self.timeout / 10).clamp(LINGER, 5 * LINGER);
        let deadlines = [
            since.max(self.last_heard).checked_add(patience),
            since.checked_add(self.timeout),
        ];
        match deadlines.into_iter().flatten().min() {
            Some(deadline) if deadline <= now => Err(Error::Unresponsive {
                waited: now - since,
            }),
            deadline => Ok(deadline),
        }
    }

    /// While requests are open, asks a silent peer whether it is there. Returns when it next would.
    fn ping_if_silent(&mut self, now: Instant) -> Option<Instant> {
        let machine = &mut self.channel.machine;
        if self.calls.is_empty() && self.services.is_empty() || machine.is_pinging() {
            return None;
        }
        let due = self.last_heard.checked_add(self.timeout / 8)?;
        if due <= now {
            machine.ping();
        }
        Some(due).filter(|&due| due > now)
    }
}
