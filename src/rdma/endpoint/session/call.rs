//! One request that this end has made.

use std::{mem, sync::Arc};

use super::{traffic::Traffic, turns::FlowId};
use crate::{
    StreamMark,
    rdma::{
        endpoint::{
            completion::Promise,
            contact::Contact,
            plan::{Label, Prepared, explain},
        },
        error::{Error, Result},
        memory::Packed,
        protocol::wire::{Body, Listing, MAX_FRAGMENT, MAX_SMALL},
        transport::tcp::Storage,
    },
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    Write,
    List,
}

/// How far the peer has come with a request.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unsent,
    Sent,
    /// It is ready for our grants.
    Ready,
    /// It has finished with the bytes.
    Moved,
    /// We have told it to give the notification, so it is too late to cancel the request.
    Committed,
    /// It has said its last word.
    Ended,
}

/// Fields drop in order, so the memory is let go before anyone hears that the request has ended.
pub(in crate::rdma::endpoint) struct Call {
    packed: Option<Arc<Packed>>,
    pub(super) marks: Vec<StreamMark>,
    /// The first letter, until it is sent.
    first: Option<Body>,
    kind: Kind,
    stage: Stage,
    pub(super) len: u64,
    pub(super) letter_len: usize,
    message_len: Option<usize>,
    /// Whether it has a message and no parts.
    pub(super) is_notification: bool,
    labels: Vec<Label>,
    is_flowing: bool,
    /// Whether this end has finished with all of the bytes.
    has_moved: bool,
    failure: Option<Error>,
    names: Vec<Listing>,
    /// Its hold on this shows that the connection is in use.
    pub contact: Arc<Contact>,
    promise: Option<Promise<Vec<Listing>>>,
}

impl Call {
    pub fn listing(contact: Arc<Contact>, promise: Promise<Vec<Listing>>) -> Self {
        Self {
            packed: None,
            marks: Vec::new(),
            first: Some(Body::List),
            kind: Kind::List,
            stage: Stage::Unsent,
            len: 0,
            letter_len: 0,
            message_len: None,
            is_notification: false,
            labels: Vec::new(),
            is_flowing: false,
            has_moved: true,
            failure: None,
            names: Vec::new(),
            contact,
            promise: Some(promise),
        }
    }

    pub fn new(prepared: Prepared, contact: Arc<Contact>, promise: Promise<Vec<Listing>>) -> Self {
        let Prepared {
            order,
            packed,
            labels,
            marks,
        } = prepared;
        Self {
            len: packed.len(),
            packed: Some(Arc::new(packed)),
            marks,
            kind: if order.is_read {
                Kind::Read
            } else {
                Kind::Write
            },
            message_len: order.message.as_ref().map(Vec::len),
            is_notification: order.message.is_some() && order.parts.is_empty(),
            first: Some(Body::Request(order)),
            labels,
            has_moved: false,
            ..Self::listing(contact, promise)
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.promise.is_none()
    }

    /// Whether the peer is done with it, or has never heard of it.
    pub(super) fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Unsent | Stage::Ended)
    }

    /// Whether all that is left of it is a notification.
    pub(super) fn is_notifying(&self) -> bool {
        !self.is_finished() && (self.is_notification || self.stage == Stage::Committed)
    }

    pub(super) fn is_unanswered(&self) -> bool {
        self.stage == Stage::Sent
    }

    /// Whether its message may be cut into fragments. Long and short letters pass each other.
    pub(super) fn has_long_message(&self) -> bool {
        self.message_len.is_some_and(|len| len as u64 > MAX_SMALL)
    }

    fn is_small(&self) -> bool {
        self.len <= MAX_SMALL
    }

    /// Sends its first letter. After an error, nothing has been sent.
    pub(super) fn send(&mut self, id: u64, traffic: &mut Traffic) -> Result<()> {
        let Some(mut first) = self.first.take() else {
            return Ok(());
        };
        if let (Body::Request(order), Some(packed)) = (&mut first, &self.packed) {
            if !self.is_small() {
                packed.check()?;
            }
            if self.kind == Kind::Write && self.is_small() {
                order.bytes = vec![0; self.len as usize];
                packed.read(0, &mut order.bytes)?;
                self.has_moved = true;
            } else if self.kind == Kind::Write {
                traffic.flows.send(FlowId::Ours(id), packed.clone());
                self.is_flowing = true;
            }
        }
        self.letter_len = traffic.mail.send(id, first);
        self.stage = Stage::Sent;
        Ok(())
    }

    /// Makes it fail, unless that is too late, and tells the peer.
    pub(super) fn fail(&mut self, id: u64, error: Error, traffic: &mut Traffic) {
        if self.failure.is_some() || self.is_finished() || self.stage == Stage::Committed {
            return;
        }
        self.failure = Some(error);
        traffic.flows.stop(FlowId::Ours(id));
        match self.stage {
            Stage::Sent if self.letter_len > MAX_FRAGMENT => {
                traffic.mail.send_last(id, Body::Cancel)
            }
            Stage::Sent | Stage::Ready | Stage::Moved => _ = traffic.mail.send(id, Body::Cancel),
            Stage::Unsent | Stage::Committed | Stage::Ended => {}
        }
    }

    /// Does that for the program, which waits until the request has ended.
    pub(super) fn cancel(&mut self, id: u64, traffic: &mut Traffic) {
        self.fail(id, Error::Cancelled, traffic);
        if !self.is_finished() {
            traffic.recall(FlowId::Ours(id));
        }
    }

    /// Takes a letter from the request's owner.
    pub(super) fn handle(&mut self, id: u64, body: Body, traffic: &mut Traffic) -> Result<()> {
        let packed = self.packed.clone().filter(|_| self.failure.is_none());
        let is_small_read = self.kind == Kind::Read && self.is_small();
        match (body, self.stage, self.kind) {
            (Body::Ready, Stage::Sent, Kind::Read) if !is_small_read => {
                self.stage = Stage::Ready;
                if let Some(packed) = packed {
                    traffic.flows.receive(FlowId::Ours(id), packed);
                    self.is_flowing = true;
                }
            }
            (Body::Moved { bytes }, Stage::Sent, _)
                if is_small_read && bytes.len() as u64 == self.len =>
            {
                self.stage = Stage::Moved;
                match packed.map_or(Ok(()), |packed| packed.write(0, &bytes)) {
                    Ok(()) => self.has_moved = true,
                    Err(error) => self.fail(id, error, traffic),
                }
            }
            (Body::Moved { .. }, Stage::Ready, Kind::Read)
            | (Body::Moved { .. }, Stage::Sent, Kind::Write) => self.stage = Stage::Moved,
            (Body::Names { names }, Stage::Sent, Kind::List) => {
                self.stage = Stage::Ended;
                self.names = names;
            }
            (Body::Ended { refusal: None }, Stage::Moved, _) if self.message_len.is_none() => {
                self.stage = Stage::Ended
            }
            (Body::Ended { refusal: None }, Stage::Committed, _) => self.stage = Stage::Ended,
            (
                Body::Ended {
                    refusal: Some(refusal),
                },
                Stage::Sent | Stage::Ready | Stage::Moved,
                _,
            ) => {
                self.stage = Stage::Ended;
                self.fail(id, explain(refusal, &self.labels), traffic);
            }
            _ => return Err(Error::protocol("it answers a request out of turn")),
        }
        Ok(())
    }

    /// Takes the end of its flow.
    pub(super) fn handle_ended(&mut self, id: u64, is_whole: bool, traffic: &mut Traffic) {
        self.is_flowing = false;
        match self
            .packed
            .as_deref()
            .filter(|_| is_whole)
            .map(Packed::check)
        {
            Some(Ok(())) => self.has_moved = true,
            Some(Err(error)) => self.fail(id, error, traffic),
            // We have stopped the flow, or else the peer will say why it has.
            None => {}
        }
    }

    /// Takes the step that its state now allows, if any.
    pub(super) fn advance(&mut self, id: u64, traffic: &mut Traffic) {
        if self.is_flowing || self.is_finished() {
            return;
        }
        // Until the peer has answered a write, its bytes may still land.
        if self.stage == Stage::Sent && self.kind == Kind::Write && !self.is_notification {
            return;
        }
        let outcome = match (self.stage, self.failure.take()) {
            (_, Some(error)) => Err(Arc::new(error)),
            (Stage::Moved, None) if self.has_moved && self.message_len.is_some() => {
                self.packed = None;
                self.stage = Stage::Committed;
                traffic.mail.send(id, Body::Commit);
                return;
            }
            (Stage::Ended, None) if self.has_moved => Ok(()),
            (Stage::Ended, None) => {
                Err(Error::protocol("it ends a request whose bytes it has not sent").into())
            }
            _ => return,
        };
        traffic.recalls.remove(&FlowId::Ours(id));
        traffic.count(outcome.is_ok().then_some(self.len), self.kind == Kind::Read);
        self.finish(outcome);
    }

    fn finish(&mut self, outcome: Result<(), Arc<Error>>) {
        self.packed = None;
        if let Some(promise) = self.promise.take() {
            promise.keep(outcome.map(|()| mem::take(&mut self.names)));
        }
    }

    /// Ends it, once its connection has stopped for this `cause`.
    ///
    /// A peer that closes in good order has confirmed each notification that it has given.
    /// Otherwise one that was committed may have arrived, so its request must not fail.
    pub fn abandon(mut self, cause: &Arc<Error>) {
        let outcome = match self.failure.take() {
            None if self.stage == Stage::Committed && !matches!(**cause, Error::Closed) => Ok(()),
            failure => Err(failure.map_or_else(|| cause.clone(), Arc::new)),
        };
        self.finish(outcome);
    }
}
