//! The letters of one connection, on their way to and from its socket.
//!
//! A long letter is cut into fragments, and short letters pass between them. Short letters keep
//! their order among themselves, and so do long ones.

use std::{collections::VecDeque, mem};

use super::wire::{Body, Fragment, Letter, MAX_FRAGMENT, MAX_LETTER, MAX_OPEN};
use crate::rdma::error::{Error, Result};

/// Letters that carry a request's bytes are written only while less than this is waiting, and each
/// of their writers adds about this much in its turn.
const TURN: usize = MAX_FRAGMENT;
/// A peer that keeps to the protocol cannot make this many letters wait.
const MAX_WAITING: usize = 32 * MAX_OPEN;

#[derive(Default)]
pub(crate) struct Mail {
    short: VecDeque<Vec<u8>>,
    short_bytes: usize,
    /// What `short_bytes` was when the present turn began.
    turn_start: usize,
    long: VecDeque<Vec<u8>>,
    /// Whether short letters were posted last, so that a fragment of a long one is due.
    is_longs_turn: bool,
    /// How much of the first long letter has been posted.
    posted: usize,
    /// The fragments of the long letter that is arriving.
    arriving: Vec<u8>,
}

impl Mail {
    /// Queues a letter, and returns its length.
    pub fn send(&mut self, id: u64, body: Body) -> usize {
        let bytes = Letter { id, body }.encode();
        let len = bytes.len();
        if len <= MAX_FRAGMENT {
            self.short_bytes += len;
            self.short.push_back(bytes);
        } else {
            self.long.push_back(bytes);
        }
        len
    }

    /// Queues a short letter that must not pass a long one.
    pub fn send_last(&mut self, id: u64, body: Body) {
        self.long.push_back(Letter { id, body }.encode());
    }

    pub fn is_empty(&self) -> bool {
        self.short.is_empty() && self.long.is_empty()
    }

    pub fn has_short_letter(&self) -> bool {
        !self.short.is_empty()
    }

    /// Whether its writers may each have a turn.
    pub fn takes_turns(&self) -> bool {
        self.short_bytes < TURN
    }

    pub fn begin_turn(&mut self) {
        self.turn_start = self.short_bytes;
    }

    /// Whether the present turn goes on.
    pub fn has_room(&self) -> bool {
        self.short_bytes < self.turn_start + TURN
    }

    pub fn has_long_letter(&self) -> bool {
        !self.long.is_empty()
    }

    /// Gives `post` the short letters and one fragment of a long one, until it says that it had no
    /// room. Returns whether anything was posted.
    pub fn post(&mut self, mut post: impl FnMut(Fragment, &[u8]) -> bool) -> bool {
        let has_posted_long = self.is_longs_turn && self.post_long(&mut post);
        let mut has_posted_short = false;
        while let Some(letter) = self.short.front()
            && post(Fragment::Whole, letter)
        {
            self.short_bytes -= letter.len();
            self.short.pop_front();
            self.is_longs_turn = true;
            has_posted_short = true;
        }
        has_posted_long || has_posted_short || self.short.is_empty() && self.post_long(&mut post)
    }

    fn post_long(&mut self, post: &mut impl FnMut(Fragment, &[u8]) -> bool) -> bool {
        let Some(letter) = self.long.front() else {
            return false;
        };
        let end = letter.len().min(self.posted + MAX_FRAGMENT);
        let is_last = end == letter.len();
        let fragment = if is_last {
            Fragment::Last
        } else {
            Fragment::More
        };
        let has_posted = post(fragment, &letter[self.posted..end]);
        if has_posted {
            self.posted = if is_last { 0 } else { end };
            self.long.drain(..usize::from(is_last));
            self.is_longs_turn = false;
        }
        has_posted
    }

    /// Takes a fragment from the peer. It returns the letter that this ends, with its length.
    pub fn receive(&mut self, fragment: Fragment, bytes: &[u8]) -> Result<Option<(Letter, usize)>> {
        if self.short.len() > MAX_WAITING {
            return Err(Error::protocol(
                "it keeps sending, and does not take our letters",
            ));
        }
        let decode = |bytes: &[u8]| Ok(Some((Letter::decode(bytes)?, bytes.len())));
        if fragment == Fragment::Whole {
            return decode(bytes);
        }
        if self.arriving.len() + bytes.len() > MAX_LETTER {
            return Err(Error::protocol(format!(
                "a letter has more than {MAX_LETTER} bytes"
            )));
        }
        self.arriving.extend_from_slice(bytes);
        match fragment {
            Fragment::Last => decode(&mem::take(&mut self.arriving)),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_letter_passes_a_long_one_unless_it_is_sent_last() {
        let long = Body::Moved {
            bytes: (0..3 * MAX_FRAGMENT).map(|at| (at % 251) as u8).collect(),
        };
        let [mut near, mut far] = [(); 2].map(|()| Mail::default());
        let mut arrived = Vec::new();
        let mut deliver = |fragment, bytes: &[u8]| {
            let letter = far.receive(fragment, bytes).unwrap();
            arrived.extend(letter.map(|(letter, _)| letter.body));
            true
        };
        near.send(1, long.clone());
        assert!(near.post(&mut deliver));
        near.send_last(1, Body::Cancel);
        near.send(2, Body::List);
        assert!(!near.post(|_, _| false));
        while near.post(&mut deliver) {}
        assert_eq!(arrived, [Body::List, long, Body::Cancel]);
    }

    #[test]
    fn long_and_short_letters_take_turns_on_a_full_socket() {
        let mut mail = Mail::default();
        mail.send(
            0,
            Body::Moved {
                bytes: vec![0; 2 * MAX_FRAGMENT],
            },
        );
        (1..100).for_each(|id| _ = mail.send(id, Body::List));
        let mut posted = Vec::new();
        for room in 1..=6 {
            mail.post(|fragment, _| {
                let has_room = posted.len() < room;
                posted.extend(has_room.then_some(fragment));
                has_room
            });
        }
        use Fragment::{Last, More, Whole};
        assert_eq!(posted, [Whole, More, Whole, More, Whole, Last]);
    }

    #[test]
    fn a_letter_that_never_ends_is_refused() {
        let mut mail = Mail::default();
        let bytes = vec![0; MAX_FRAGMENT];
        let taken = (0..).take_while(|_| mail.receive(Fragment::More, &bytes).is_ok());
        assert_eq!(taken.count(), MAX_LETTER / MAX_FRAGMENT);
    }
}
