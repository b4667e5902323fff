//! The requests that this end has made on one connection, and the order in which they are sent.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use super::{
    call::Call,
    traffic::{Open, Traffic, class_of},
};
use crate::rdma::{
    endpoint::marks::{Held, are_reached},
    error::{Error, Result},
    protocol::wire::{Body, MAX_OPEN, MAX_OPEN_BYTES},
};

#[derive(Default)]
pub(super) struct Calls {
    calls: HashMap<u64, Call>,
    held: Held,
    /// How many of the held requests are notifications, which later ones must not pass.
    held_notifications: usize,
    /// For each class, the requests that are waiting for room on the wire.
    due: [VecDeque<u64>; 2],
    open: [Open; 2],
    /// The notification that was sent last.
    last_notification: Option<u64>,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_unfinished(&self) -> bool {
        self.calls.values().any(|call| !call.is_finished())
    }

    pub fn is_notifying(&self) -> bool {
        self.calls.values().any(Call::is_notifying)
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.held.next_look()
    }

    pub fn add(&mut self, id: u64, call: Call) {
        let is_behind = call.is_notification && self.held_notifications > 0;
        if is_behind || !matches!(are_reached(&call.marks), Ok(true)) {
            self.held.push(id);
            self.held_notifications += usize::from(call.is_notification);
        } else {
            self.due[class_of(call.len)].push_back(id);
        }
        self.calls.insert(id, call);
    }

    /// Changes a request, takes it further, and forgets it once both ends are done with it. `None`
    /// means that there is no such request.
    fn update<T>(
        &mut self,
        id: u64,
        traffic: &mut Traffic,
        change: impl FnOnce(&mut Call, &mut Traffic) -> T,
    ) -> Option<T> {
        let call = self.calls.get_mut(&id)?;
        let was_open = !call.is_closed();
        let changed = change(call, traffic);
        call.advance(id, traffic);
        let open = &mut self.open[class_of(call.len)];
        match (was_open, !call.is_closed()) {
            (false, true) => open.add(call.letter_len),
            (true, false) => open.remove(call.letter_len),
            _ => {}
        }
        if call.is_finished() && call.is_closed() {
            self.calls.remove(&id);
        }
        Some(changed)
    }

    pub fn cancel(&mut self, id: u64, traffic: &mut Traffic) {
        self.update(id, traffic, |call, traffic| call.cancel(id, traffic));
    }

    pub fn handle(&mut self, id: u64, body: Body, traffic: &mut Traffic) -> Result<()> {
        let handled = self.update(id, traffic, |call, traffic| call.handle(id, body, traffic));
        handled.unwrap_or_else(|| {
            Err(Error::protocol(
                "it answers a request that we have not made",
            ))
        })
    }

    pub fn handle_ended(&mut self, id: u64, is_whole: bool, traffic: &mut Traffic) {
        self.update(id, traffic, |call, traffic| {
            call.handle_ended(id, is_whole, traffic)
        });
    }

    /// Lets the requests go on whose marks have been reached, or have failed.
    pub fn release(&mut self) {
        let mut held_notifications = None;
        let free = self.held.take_free(|id| {
            let held = held_notifications.get_or_insert(0);
            let Some(call) = self.calls.get(&id) else {
                return true;
            };
            let is_held =
                call.is_notification && *held > 0 || matches!(are_reached(&call.marks), Ok(false));
            *held += usize::from(is_held && call.is_notification);
            !is_held
        });
        self.held_notifications = held_notifications.unwrap_or(self.held_notifications);
        for id in free {
            if let Some(call) = self.calls.get(&id) {
                self.due[class_of(call.len)].push_back(id);
            }
        }
    }

    /// Whether a request is a notification that could pass the last one on the wire.
    fn could_overtake(&self, id: u64) -> bool {
        let last = self.last_notification.and_then(|id| self.calls.get(&id));
        self.calls.get(&id).zip(last).is_some_and(|(call, last)| {
            call.is_notification
                && last.is_unanswered()
                && (call.has_long_message() || last.has_long_message())
        })
    }

    /// Sends the requests for which there is room.
    pub fn send(&mut self, traffic: &mut Traffic) {
        for class in [0, 1] {
            traffic.mail.begin_turn();
            while self.open[class].count < MAX_OPEN
                && self.open[class].bytes < MAX_OPEN_BYTES
                && traffic.mail.has_room()
                && let Some(&id) = self.due[class].front()
                && !self.could_overtake(id)
            {
                self.due[class].pop_front();
                let is_notification = self.update(id, traffic, |call, traffic| {
                    if let Err(error) =
                        are_reached(&call.marks).and_then(|_| call.send(id, traffic))
                    {
                        call.fail(id, error, traffic);
                    }
                    call.is_notification && call.is_unanswered()
                });
                if is_notification == Some(true) {
                    self.last_notification = Some(id);
                }
            }
        }
    }

    /// Ends every request, once the connection has stopped for this `cause`.
    pub fn abandon(self, cause: &Arc<Error>) {
        self.calls
            .into_values()
            .for_each(|call| call.abandon(cause));
    }
}
