//! The endpoint's own thread, which serves its port and all of its connections in turn.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::{Arc, Mutex},
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use super::{
    completion::{Promise, SPIN},
    contact::Contact,
    exposures::Exposed,
    session::{Call, Common, Session},
};
use crate::{
    process::{lock, report},
    rdma::{
        connections::{LINGER, Next, Ration},
        counters::Meter,
        error::{Error, Result},
        poll::{self, Canceller, Interest, Reactor},
        transport::{NewLink, Port},
    },
};

/// The tokens of the port and of the commands. Those of connections count up from them.
const PORT: u64 = 0;
const COMMANDS: u64 = 1;
/// How many handshakes may end in one round.
const MAX_ARRIVALS: usize = 8;

pub(super) enum Command {
    /// Takes over a link that has been dialled.
    Add(NewLink, Meter, Promise<Arc<Contact>>),
    Submit(u64, Call),
    Cancel(Arc<Contact>, u64),
    Withdraw(Arc<Exposed>),
    Disconnect(Arc<Contact>),
    Close,
    /// Closes once the requests of this end have ended. The promise says how long to wait for that.
    Leave(Promise<Duration>),
}

/// The commands that the worker has yet to take. It is `None` once the worker has ended.
pub(super) struct Commands {
    queue: Mutex<Option<Vec<Command>>>,
    waker: Waker,
}

impl Commands {
    pub fn push(&self, command: Command) -> Result<()> {
        match &mut *lock(&self.queue) {
            Some(queue) => queue.push(command),
            None => return Err(Error::EndpointClosed),
        }
        self.waker.wake_by_ref();
        Ok(())
    }
}

#[derive(PartialEq)]
enum Phase {
    Open,
    /// Every handle has gone, and requests are running on.
    Leaving,
    Closing,
}

/// Fields drop in order, so `_ended` tells only once all else has gone.
pub(super) struct Worker {
    sessions: HashMap<u64, Session>,
    /// The connections that want another step at once.
    busy: BTreeSet<u64>,
    last_token: u64,
    port: Option<Box<dyn Port>>,
    ration: Ration,
    reactor: Reactor,
    phase: Phase,
    meter: Meter,
    common: Common,
    pub commands: Arc<Commands>,
    _ended: Promise<()>,
}

impl Worker {
    pub fn new(
        port: Option<Box<dyn Port>>,
        common: Common,
        meter: Meter,
        ended: Promise<()>,
    ) -> Result<Self> {
        let mut reactor = Reactor::new()?;
        if let Some(port) = &port {
            reactor.watch(PORT, &[Interest::readable(port.descriptor())])?;
        }
        if let Some(canceller) = &common.settings.canceller {
            reactor.watch(COMMANDS, &[Interest::readable(canceller.descriptor())])?;
        }
        Ok(Self {
            sessions: HashMap::new(),
            busy: BTreeSet::new(),
            last_token: COMMANDS,
            port,
            ration: Ration::default(),
            commands: Arc::new(Commands {
                queue: Mutex::new(Some(Vec::new())),
                waker: reactor.waker(COMMANDS),
            }),
            reactor,
            phase: Phase::Open,
            meter,
            common,
            _ended: ended,
        })
    }

    pub fn run(mut self) {
        let mut last_active = Instant::now();
        while self.phase != Phase::Closing || !self.sessions.is_empty() {
            let mut due = self.reactor.take_due();
            if due.remove(&COMMANDS) {
                self.take_commands();
            }
            if due.remove(&PORT) {
                self.take_arrivals();
            }
            due.append(&mut self.busy);
            due.into_iter().for_each(|token| self.step(token));
            if self.phase == Phase::Leaving && !self.has_unfinished_calls() {
                self.close();
            } else if !self.busy.is_empty() {
                last_active = Instant::now();
            } else if last_active.elapsed() < SPIN {
                thread::yield_now();
            } else if self.phase != Phase::Closing || !self.sessions.is_empty() {
                poll::sleep([Interest::readable(self.reactor.descriptor())], None);
            }
        }
    }

    fn has_unfinished_calls(&self) -> bool {
        self.sessions.values().any(Session::has_unfinished_calls)
    }

    /// A drop does not wait for requests that run on. But the process may be about to exit, so it
    /// gives notifications time to arrive.
    fn patience_to_leave(&self) -> Duration {
        if !self.has_unfinished_calls() {
            Duration::MAX
        } else if self.sessions.values().any(Session::is_notifying) {
            LINGER
        } else {
            Duration::ZERO
        }
    }

    fn stop_listening(&mut self) {
        if let Some(port) = self.port.take() {
            self.reactor
                .forget(PORT, &[Interest::readable(port.descriptor())]);
        }
    }

    fn close(&mut self) {
        self.phase = Phase::Closing;
        self.stop_listening();
        if let Some(canceller) = &self.common.settings.canceller {
            self.reactor
                .forget(COMMANDS, &[Interest::readable(canceller.descriptor())]);
        }
        self.sessions.values_mut().for_each(Session::close);
        self.busy.extend(self.sessions.keys());
    }

    /// Returns a connection that has not ended, and gives it a turn.
    fn session(&mut self, contact: &Contact) -> Option<&mut Session> {
        self.busy.insert(contact.number);
        self.sessions.get_mut(&contact.number)
    }

    fn take_commands(&mut self) {
        let commands = lock(&self.commands.queue).as_mut().map(mem::take);
        for command in commands.into_iter().flatten() {
            match command {
                Command::Add(link, meter, added) if self.phase == Phase::Open => {
                    added.keep(Ok(self.add(link, meter)))
                }
                Command::Add(..) => {}
                Command::Submit(id, call) => match self.session(&call.contact) {
                    Some(session) => session.submit(id, call),
                    None => {
                        let cause = call.contact.cause().clone();
                        call.abandon(&cause)
                    }
                },
                Command::Cancel(contact, id) => {
                    _ = self.session(&contact).map(|session| session.cancel(id))
                }
                Command::Disconnect(contact) => _ = self.session(&contact).map(Session::close),
                Command::Withdraw(exposed) => {
                    self.sessions
                        .values_mut()
                        .for_each(|session| session.withdraw(&exposed));
                    self.busy.extend(self.sessions.keys());
                }
                Command::Close => self.close(),
                Command::Leave(patience) => {
                    self.stop_listening();
                    if self.phase == Phase::Open {
                        self.phase = Phase::Leaving;
                    }
                    patience.keep(Ok(self.patience_to_leave()));
                }
            }
        }
        if Canceller::check(self.common.settings.canceller.as_ref()).is_err() {
            self.close();
        }
    }

    fn take_arrivals(&mut self) {
        for _ in 0..MAX_ARRIVALS {
            let Some(port) = &mut self.port else { return };
            match port.next(self.sessions.len()) {
                Ok(None) => return,
                Ok(Some((_, Ok(link)))) => _ = self.add(link, self.meter.child()),
                Ok(Some((peer, Err(error)))) => {
                    self.meter.count(|counters| counters.failures += 1);
                    if self.ration.allows(&error, Instant::now()) {
                        report(move || tracing::warn!(%peer, %error, "a handshake has failed"));
                    }
                }
                Err(error) => {
                    report(move || tracing::error!(%error, "the endpoint has stopped listening"));
                    self.stop_listening();
                }
            }
        }
        self.reactor.wake(PORT);
    }

    fn add(&mut self, link: NewLink, meter: Meter) -> Arc<Contact> {
        self.last_token += 1;
        let token = self.last_token;
        let mut session = Session::new(token, link, meter, &self.common);
        session.channel.set_waker(self.reactor.waker(token));
        let contact = session.contact().clone();
        self.sessions.insert(token, session);
        self.busy.insert(token);
        contact
    }

    fn step(&mut self, token: u64) {
        let Some(session) = self.sessions.get_mut(&token) else {
            return;
        };
        match session.step() {
            Next::Again => {
                self.busy.insert(token);
                return;
            }
            Next::Sleep(deadline) => {
                match self.reactor.watch(token, &session.channel.interests()) {
                    Ok(()) => return self.reactor.set_deadline(token, deadline),
                    Err(error) => session.fail(error),
                }
            }
            Next::Stopped => {}
        }
        if let Some(session) = self.sessions.remove(&token) {
            self.reactor.forget(token, &session.channel.interests());
            session.end();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let unread = lock(&self.commands.queue).take();
        drop(unread);
        self.common.exposures.close();
        self.common.inbox.close();
    }
}
