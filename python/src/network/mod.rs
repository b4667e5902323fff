//! The classes `Endpoint`, `Peer`, `Request` and `Notification`.

// From the bottom layer up.
mod operands;
mod waits;

mod parts;
mod request;

mod doorbell;
mod peer;

mod endpoint;

pub use self::{
    doorbell::Doorbell,
    endpoint::{Endpoint, Notification},
    peer::Peer,
    request::Request,
};
