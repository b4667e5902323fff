//! The protocol. It does no I/O, touches no memory and reads no clock: a driver gives the state
//! machine messages, parts of memory and the time, and posts what it queues.
//!
//! A transfer and a frame stream move their bytes in the same way. Each byte has a *position*. The
//! receiver *grants* ranges of positions, which tells the sender where to write them. In a transfer
//! a position is an offset. In a frame stream positions only grow, and one that is divided by the
//! ring's length leaves its offset in the ring; each such length is a *lap*.

mod agreement;
mod machine;
mod mail;
#[cfg(any(test, fuzzing))]
pub mod model;
pub(super) mod noise;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod timer;
pub(super) mod wire;

pub use self::receive::Offer;
use self::wire::{FRAME_ALIGNMENT, Message, Room};
pub(super) use self::{
    agreement::Agreement,
    machine::{Machine, MachineEvent},
    mail::Mail,
    receive::{ArrivedFrame, ReceiveEvent, RingState},
    send::SendEvent,
    timer::Timeouts,
};
use super::error::Error;

/// Bytes on this side that the transport can reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub len: u64,
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
}

/// One write from our memory into the peer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Write {
    pub from: u64,
    pub lkey: u32,
    pub to: u64,
    pub rkey: u32,
    pub len: u32,
}

/// Work for the link, which must arrive in the order in which it was queued.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Transmit {
    Message(Message),
    Write(Write),
}

pub(super) fn out_of_turn(message: impl std::fmt::Debug) -> Error {
    Error::protocol(format!("it sent {message:?} out of turn"))
}

/// Returns how much of a ring a frame of `len` bytes takes.
pub(super) fn footprint(len: u64) -> u64 {
    len.max(1).next_multiple_of(FRAME_ALIGNMENT)
}

/// Returns the end of the lap in which `position` lies.
fn lap_end(position: u64, ring_len: u64) -> u64 {
    position - position % ring_len + ring_len
}

/// Returns the position of a frame that takes `footprint` bytes, if there is room for it. `head`
/// follows the `frames` frames that have been sent.
fn place(room: Room, ring_len: u64, frames: u64, head: u64, footprint: u64) -> Option<u64> {
    let next_lap = lap_end(head, ring_len);
    let position = if head + footprint > next_lap {
        next_lap
    } else {
        head
    };
    let fits = room.tail == head || position + footprint <= room.tail + ring_len;
    (fits && frames < room.frames).then_some(position)
}
