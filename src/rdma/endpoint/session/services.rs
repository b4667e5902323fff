//! The peer's requests on one connection, which this end serves.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use super::{
    traffic::{Open, Traffic, class_of},
    turns::FlowId,
};
use crate::rdma::{
    endpoint::{
        exposures::{Exposed, Exposures},
        inbox::{Inbox, Reservation},
        marks::{Held, are_reached},
    },
    error::{Error, Result},
    memory::Packed,
    protocol::wire::{Body, MAX_LETTER, MAX_OPEN, MAX_OPEN_BYTES, MAX_SMALL, Order, Refusal},
    transport::tcp::Storage,
};

enum Stage {
    /// It waits for its arrays' marks, or for room for its answer.
    Waiting,
    /// A refusal means that its flow has been stopped.
    Flowing(Option<Refusal>),
    /// It waits for the caller to commit its notification.
    Moved,
}

/// Fields drop in order, so the arrays are let go before their exposures.
struct Service {
    packed: Option<Arc<Packed>>,
    /// The exposure of each part.
    exposures: Vec<Arc<Exposed>>,
    stage: Stage,
    is_read: bool,
    len: u64,
    letter_len: usize,
    /// The bytes of a small write.
    bytes: Vec<u8>,
    notification: Option<Reservation>,
}

impl Service {
    fn is_ready(&self) -> Result<bool> {
        let is_ready = |is_ready, exposed: &Arc<Exposed>| {
            Ok(is_ready && are_reached(&exposed.exposure.marks)?)
        };
        self.exposures.iter().try_fold(true, is_ready)
    }

    /// Carries out a small request and returns the bytes for its answer, or begins a large one.
    fn begin(&mut self, id: u64, traffic: &mut Traffic) -> Result<Option<Vec<u8>>> {
        self.is_ready()?;
        let packed = self.packed.clone().unwrap_or_default();
        if self.len <= MAX_SMALL && self.is_read {
            let mut bytes = vec![0; self.len as usize];
            return packed.read(0, &mut bytes).map(|()| Some(bytes));
        } else if self.len <= MAX_SMALL {
            return packed
                .write(0, &mem::take(&mut self.bytes))
                .map(|()| Some(Vec::new()));
        }
        packed.check()?;
        if self.is_read {
            traffic.flows.send(FlowId::Theirs(id), packed);
            traffic.mail.send(id, Body::Ready);
        } else {
            traffic.flows.receive(FlowId::Theirs(id), packed);
        }
        self.stage = Stage::Flowing(None);
        Ok(None)
    }
}

fn failed(error: Error) -> Refusal {
    Refusal::Failed {
        reason: error.to_string(),
    }
}

fn answer(id: u64, refusal: Option<Refusal>, traffic: &mut Traffic) {
    traffic.mail.send(id, Body::Ended { refusal });
}

pub(super) struct Services {
    services: HashMap<u64, Service>,
    held: Held,
    due: VecDeque<u64>,
    /// The requests for our names that have no answer yet.
    lists: VecDeque<u64>,
    open: [Open; 2],
    exposures: Arc<Exposures>,
    inbox: Arc<Inbox>,
}

impl Services {
    pub fn new(exposures: Arc<Exposures>, inbox: Arc<Inbox>) -> Self {
        Self {
            services: HashMap::new(),
            held: Held::default(),
            due: VecDeque::new(),
            lists: VecDeque::new(),
            open: Default::default(),
            exposures,
            inbox,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty()
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.held.next_look()
    }

    pub fn handle_request(
        &mut self,
        id: u64,
        mut order: Order,
        letter_len: usize,
        traffic: &mut Traffic,
    ) -> Result<()> {
        let len = order.check()?;
        let open = self.open[class_of(len)];
        // Short letters pass long ones, so the bytes may add up in another order than the caller's.
        if open.count == MAX_OPEN
            || open.bytes + letter_len > MAX_OPEN_BYTES + MAX_LETTER
            || self.services.contains_key(&id)
        {
            return Err(Error::protocol(
                "it has too many requests open, or two with one number",
            ));
        }
        let admitted = self
            .exposures
            .admit(&order.parts, order.is_read)
            .and_then(|exposures| {
                let notification = order.message.take().map(|message| {
                    self.inbox
                        .reserve(message)
                        .ok_or(Refusal::TooManyNotifications)
                });
                Ok((exposures, notification.transpose()?))
            });
        let (exposures, notification) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => {
                traffic.count(None, false);
                answer(id, Some(refusal), traffic);
                return Ok(());
            }
        };
        let mut packed = Packed::default();
        for (part, exposed) in order.parts.into_iter().zip(&exposures) {
            packed.push(exposed.exposure.array.clone(), part.rows);
        }
        let service = Service {
            packed: Some(Arc::new(packed)),
            exposures,
            stage: Stage::Waiting,
            is_read: order.is_read,
            len,
            letter_len,
            bytes: order.bytes,
            notification,
        };
        if matches!(service.is_ready(), Ok(false)) {
            self.held.push(id);
        } else {
            self.due.push_back(id);
        }
        self.open[class_of(len)].add(letter_len);
        self.services.insert(id, service);
        Ok(())
    }

    pub fn handle_list(&mut self, id: u64) -> Result<()> {
        if self.lists.len() == MAX_OPEN {
            return Err(Error::protocol("it has too many requests open"));
        }
        self.lists.push_back(id);
        Ok(())
    }

    pub fn handle_commit(&mut self, id: u64, traffic: &mut Traffic) -> Result<()> {
        match self.services.get(&id) {
            Some(Service {
                stage: Stage::Moved,
                ..
            }) => {
                self.end(id, None, traffic);
                Ok(())
            }
            _ => Err(Error::protocol("it commits a request out of turn")),
        }
    }

    /// Ends a request with this refusal, as soon as the link has finished with its memory. One that
    /// has ended already is ignored.
    pub fn stop(&mut self, id: u64, refusal: Refusal, traffic: &mut Traffic) {
        match self.services.get_mut(&id).map(|service| &mut service.stage) {
            Some(Stage::Flowing(cause)) => {
                cause.get_or_insert(refusal);
                traffic.flows.stop(FlowId::Theirs(id));
            }
            Some(_) => self.end(id, Some(refusal), traffic),
            None => {}
        }
    }

    /// Stops every request that uses an exposure.
    pub fn withdraw(&mut self, withdrawn: &Arc<Exposed>, traffic: &mut Traffic) {
        let user = |(&id, service): (&u64, &Service)| {
            let part = service
                .exposures
                .iter()
                .position(|exposed| Arc::ptr_eq(exposed, withdrawn))?;
            Some((id, part as u32))
        };
        for (id, part) in Vec::from_iter(self.services.iter().filter_map(user)) {
            traffic.recall(FlowId::Theirs(id));
            self.stop(id, Refusal::Withdrawn { part }, traffic);
        }
    }

    /// Takes the end of a request's flow.
    pub fn handle_ended(&mut self, id: u64, is_whole: bool, traffic: &mut Traffic) {
        let Some(Service {
            stage: Stage::Flowing(cause),
            packed,
            ..
        }) = self.services.get_mut(&id)
        else {
            return;
        };
        // Only a caller that has given up leaves a grant void.
        let refusal = cause.take().or((!is_whole).then_some(Refusal::Cancelled));
        match refusal.or_else(|| packed.as_ref()?.check().err().map(failed)) {
            None => self.report_moved(id, Vec::new(), traffic),
            refusal => self.end(id, refusal, traffic),
        }
    }

    fn report_moved(&mut self, id: u64, bytes: Vec<u8>, traffic: &mut Traffic) {
        traffic.mail.send(id, Body::Moved { bytes });
        match self.services.get_mut(&id) {
            Some(service) if service.notification.is_some() => {
                service.stage = Stage::Moved;
                service.packed = None;
                service.exposures.clear();
            }
            _ => self.end(id, None, traffic),
        }
    }

    /// Says a request's last word. If it has succeeded, its notification is delivered first.
    fn end(&mut self, id: u64, refusal: Option<Refusal>, traffic: &mut Traffic) {
        let Some(mut service) = self.services.remove(&id) else {
            return;
        };
        self.open[class_of(service.len)].remove(service.letter_len);
        traffic.recalls.remove(&FlowId::Theirs(id));
        traffic.count(refusal.is_none().then_some(service.len), !service.is_read);
        if let Some(notification) = service.notification.take().filter(|_| refusal.is_none()) {
            notification.deliver(&traffic.contact);
        }
        answer(id, refusal, traffic);
    }

    /// Lets the requests go on whose marks have been reached, or have failed.
    pub fn release(&mut self) {
        let is_free = |id| {
            !matches!(
                self.services.get(&id).map(Service::is_ready),
                Some(Ok(false))
            )
        };
        self.due.extend(self.held.take_free(is_free));
        // Those that have been cancelled must not pile up while the peer takes no letters.
        if self.due.len() > 4 * MAX_OPEN {
            self.due.retain(|id| self.services.contains_key(id));
        }
    }

    /// Begins the requests whose turn it is, as far as there is room for their answers.
    pub fn serve(&mut self, traffic: &mut Traffic) {
        traffic.mail.begin_turn();
        while traffic.mail.has_room()
            && let Some(id) = self.due.pop_front()
        {
            let waiting = self
                .services
                .get_mut(&id)
                .filter(|service| matches!(service.stage, Stage::Waiting));
            match waiting.map(|service| service.begin(id, traffic)) {
                Some(Ok(Some(bytes))) => self.report_moved(id, bytes, traffic),
                Some(Err(error)) => self.end(id, Some(failed(error)), traffic),
                Some(Ok(None)) | None => {}
            }
        }
        traffic.mail.begin_turn();
        while traffic.mail.has_room()
            && !traffic.mail.has_long_letter()
            && let Some(id) = self.lists.pop_front()
        {
            let names = self.exposures.list();
            traffic.mail.send(id, Body::Names { names });
        }
    }
}
