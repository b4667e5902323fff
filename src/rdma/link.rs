//! What the protocol needs of a reliable connection.

use std::time::Duration;

use super::{error::Result, wire::Message};

/// How many writes may be posted and not yet complete.
pub(super) const MAX_WRITES: usize = 32;

/// One RDMA write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Write {
    pub(super) from: u64,
    pub(super) lkey: u32,
    pub(super) to: u64,
    pub(super) rkey: u32,
    pub(super) len: u32,
}

#[derive(Debug)]
pub(super) enum Event {
    Message(Message),
    /// The oldest write has completed.
    Written,
}

/// Messages and writes arrive in the order in which they were posted.
///
/// Posting returns no error: `next` gives it, after the events that came before, since one of
/// those may be the peer's account of what went wrong.
pub(super) trait Link: Send {
    fn send(&mut self, message: Message);

    /// Its source must stay registered until its `Written`, or `stop`.
    fn write(&mut self, write: Write);

    /// The next event, or `None` if there was none within `max_wait`.
    fn next(&mut self, max_wait: Duration) -> Result<Option<Event>>;

    /// Waits until the peer has every message, the link has failed, or `max_wait` has passed.
    fn drain(&mut self, max_wait: Duration);

    /// Once this returns, the NIC touches no memory for this link.
    fn stop(&mut self);
}
