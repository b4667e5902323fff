//! The ends of a connection: the state machine joined to a link and to memory, and what drives it.
//!
//! A `Connection` does all the work, one step at a time, and never waits. The `EventLoop` steps
//! many of them, and `Blocking` sleeps between the steps of one. The public handles are built on
//! those.

mod callback;
mod channel;

mod inbound;
mod outbound;

mod connection;

mod blocking;
mod event;
mod event_loop;
mod ration;

mod frame_sender;
mod receiver;
mod sender;

mod listener;
mod server;

mod options;

#[cfg(test)]
pub(super) use self::event_loop::EventLoop;
pub use self::{
    channel::Report,
    event::{ConnectionId, Event},
    frame_sender::FrameSender,
    listener::Listener,
    options::Options,
    receiver::{Incoming, Receiver},
    sender::{Outgoing, Sender},
    server::Server,
};
pub(super) use self::{
    channel::{Channel, LINGER, MAX_BATCH, Next, Received},
    ration::Ration,
};
