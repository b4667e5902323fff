//! The letters of one connection, on their way to and from its socket.
//!
//! A long letter is cut into fragments, and short letters pass between them. Short letters keep
//! their order among themselves, and so do long ones.

use std::{collections::VecDeque, mem};

use super::wire::{Body, Fragment, Letter, MAX_FRAGMENT, MAX_LETTER, MAX_OPEN};
use crate::rdma::error::{Error, Result};

/// Letters that carry a request's bytes are written only while less than this is waiting.
const BACKLOG: usize = 2 * MAX_FRAGMENT;
/// A peer that keeps to the protocol cannot make this many letters wait.
const MAX_WAITING: usize = 32 * MAX_OPEN;

#[derive(Default)]
pub(crate) struct Mail {
    short: VecDeque<Vec<u8>>,
    short_bytes: usize,
    long: VecDeque<Vec<u8>>,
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

    pub fn has_room(&self) -> bool {
        self.short_bytes < BACKLOG
    }

    pub fn has_long_letter(&self) -> bool {
        !self.long.is_empty()
    }

    /// Gives `post` one fragment after another, until it says that it had no room. Returns whether
    /// any was posted.
    pub fn post(&mut self, mut post: impl FnMut(Fragment, &[u8]) -> bool) -> bool {
        let mut has_posted = false;
        while let Some(letter) = self.short.front() {
            if !post(Fragment::Whole, letter) {
                return has_posted;
            }
            self.short_bytes -= letter.len();
            self.short.pop_front();
            has_posted = true;
        }
        // One fragment at a time lets the caller's other work go on in between.
        if let Some(letter) = self.long.front() {
            let end = letter.len().min(self.posted + MAX_FRAGMENT);
            let is_last = end == letter.len();
            let fragment = if is_last {
                Fragment::Last
            } else {
                Fragment::More
            };
            if post(fragment, &letter[self.posted..end]) {
                self.posted = if is_last { 0 } else { end };
                self.long.drain(..usize::from(is_last));
                has_posted = true;
            }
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
        let long = Body::Notify {
            message: (0..3 * MAX_FRAGMENT).map(|at| (at % 251) as u8).collect(),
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
    fn a_letter_that_never_ends_is_refused() {
        let mut mail = Mail::default();
        let bytes = vec![0; MAX_FRAGMENT];
        let taken = (0..).take_while(|_| mail.receive(Fragment::More, &bytes).is_ok());
        assert_eq!(taken.count(), MAX_LETTER / MAX_FRAGMENT);
    }
}
