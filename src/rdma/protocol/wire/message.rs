//! The messages of the state machine, which are the same on every transport.

use super::Packet;
use crate::rdma::error::Error;

/// Registered bytes of the receiver, for `offset..offset + len` of the transfer or the frame
/// stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Grant {
    pub offset: u64,
    pub len: u64,
    pub address: u64,
    pub rkey: u32,
}

impl Grant {
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }
}

/// What a frame stream's sender may use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Room {
    /// How many frames it may have sent in all.
    pub frames: u64,
    /// The position of the oldest frame that has not been released; or of the next frame, if all
    /// have.
    pub tail: u64,
}

/// Why a side ends the connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ByeReason {
    Closed,
    SizeMismatch { offered: u64, expected: u64 },
    Protocol,
    TimedOut,
    Cancelled,
    Failed,
    Tampered,
    Freed,
}

impl ByeReason {
    /// Returns the reason to send for an error of ours, unless the peer can no longer be reached.
    pub fn after(error: &Error) -> Option<Self> {
        Some(match *error.reason() {
            Error::Closed
            | Error::Disconnected
            | Error::Unresponsive { .. }
            | Error::PeerFailed { .. }
            | Error::Completion { .. }
            | Error::NoDevice { .. } => return None,
            Error::SizeMismatch { offered, expected } => Self::SizeMismatch { offered, expected },
            Error::Protocol { .. } | Error::Version { .. } => Self::Protocol,
            Error::TimedOut { .. } => Self::TimedOut,
            Error::Callback { .. } | Error::Cancelled => Self::Cancelled,
            Error::Tampered => Self::Tampered,
            Error::Replaced | Error::Gpu(crate::Error::Freed { .. }) => Self::Freed,
            _ => Self::Failed,
        })
    }

    /// Converts the peer's reason into our error.
    pub fn into_error(self) -> Error {
        let reason = match self {
            Self::Closed => return Error::Closed,
            Self::SizeMismatch { offered, expected } => {
                return Error::SizeMismatch { offered, expected };
            }
            Self::Protocol => "it could not accept one of our messages",
            Self::TimedOut => "it waited too long for us",
            Self::Cancelled => "its caller stopped the transfer",
            Self::Failed => "its GPU or NIC failed, or had no room",
            Self::Tampered => "our traffic reached it altered, and failed its integrity check",
            Self::Freed => "its memory was freed, resized or replaced while bytes were moving",
        };
        Error::PeerFailed { reason }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    Hello,
    Offer { len: u64, tag: u64 },
    Grant(Grant),
    Wrote { end: u64 },
    Delivered { end: u64, has_verdict: bool },
    Bye(ByeReason),
    Decline,
    Open { tag: u64 },
    Ring { len: u64, start: u64, room: Room },
    Frame { position: u64, len: u64, tag: u64 },
    Wrap { position: u64 },
    Credit { delivered: u64, room: Room },
    Ack { credits: u64, wanted: u64 },
    Text([u8; 32]),
    Refuse { text_len: u64 },
    Approve,
    Ping,
    Pong,
    Filled { is_void: bool },
}

impl Packet for Message {
    fn to_words(self) -> (u16, [u64; 4]) {
        match self {
            Self::Hello => (1, [0; 4]),
            Self::Offer { len, tag } => (2, [len, tag, 0, 0]),
            Self::Grant(grant) => (
                3,
                [grant.offset, grant.len, grant.address, grant.rkey.into()],
            ),
            Self::Wrote { end } => (4, [end, 0, 0, 0]),
            Self::Delivered { end, has_verdict } => (5, [end, has_verdict.into(), 0, 0]),
            Self::Bye(ByeReason::Closed) => (6, [0; 4]),
            Self::Bye(ByeReason::SizeMismatch { offered, expected }) => {
                (6, [1, offered, expected, 0])
            }
            Self::Bye(ByeReason::Protocol) => (6, [2, 0, 0, 0]),
            Self::Bye(ByeReason::TimedOut) => (6, [3, 0, 0, 0]),
            Self::Bye(ByeReason::Cancelled) => (6, [4, 0, 0, 0]),
            Self::Bye(ByeReason::Failed) => (6, [5, 0, 0, 0]),
            Self::Bye(ByeReason::Tampered) => (6, [6, 0, 0, 0]),
            Self::Bye(ByeReason::Freed) => (6, [7, 0, 0, 0]),
            Self::Decline => (7, [0; 4]),
            Self::Open { tag } => (8, [tag, 0, 0, 0]),
            Self::Ring { len, start, room } => (9, [len, start, room.frames, room.tail]),
            Self::Frame { position, len, tag } => (10, [position, len, tag, 0]),
            Self::Wrap { position } => (11, [position, 0, 0, 0]),
            Self::Credit { delivered, room } => (12, [delivered, room.frames, room.tail, 0]),
            Self::Ack { credits, wanted } => (13, [credits, wanted, 0, 0]),
            Self::Text(bytes) => (14, bytemuck::cast(bytes)),
            Self::Refuse { text_len } => (15, [text_len, 0, 0, 0]),
            Self::Approve => (16, [0; 4]),
            Self::Ping => (17, [0; 4]),
            Self::Pong => (18, [0; 4]),
            Self::Filled { is_void } => (19, [is_void.into(), 0, 0, 0]),
        }
    }

    fn from_words(kind: u16, words: [u64; 4]) -> Option<Self> {
        Some(match (kind, words) {
            (1, _) => Self::Hello,
            (2, [len, tag, ..]) => Self::Offer { len, tag },
            (3, [offset, len, address, rkey]) => Self::Grant(Grant {
                offset,
                len,
                address,
                rkey: rkey as u32,
            }),
            (4, [end, ..]) => Self::Wrote { end },
            (5, [end, has_verdict, ..]) => Self::Delivered {
                end,
                has_verdict: has_verdict == 1,
            },
            (6, [0, ..]) => Self::Bye(ByeReason::Closed),
            (6, [1, offered, expected, _]) => {
                Self::Bye(ByeReason::SizeMismatch { offered, expected })
            }
            (6, [2, ..]) => Self::Bye(ByeReason::Protocol),
            (6, [3, ..]) => Self::Bye(ByeReason::TimedOut),
            (6, [4, ..]) => Self::Bye(ByeReason::Cancelled),
            (6, [5, ..]) => Self::Bye(ByeReason::Failed),
            (6, [6, ..]) => Self::Bye(ByeReason::Tampered),
            (6, [7, ..]) => Self::Bye(ByeReason::Freed),
            (7, _) => Self::Decline,
            (8, [tag, ..]) => Self::Open { tag },
            (9, [len, start, frames, tail]) => Self::Ring {
                len,
                start,
                room: Room { frames, tail },
            },
            (10, [position, len, tag, _]) => Self::Frame { position, len, tag },
            (11, [position, ..]) => Self::Wrap { position },
            (12, [delivered, frames, tail, _]) => Self::Credit {
                delivered,
                room: Room { frames, tail },
            },
            (13, [credits, wanted, ..]) => Self::Ack { credits, wanted },
            (14, _) => Self::Text(bytemuck::cast(words)),
            (15, [text_len, ..]) => Self::Refuse { text_len },
            (16, _) => Self::Approve,
            (17, _) => Self::Ping,
            (18, _) => Self::Pong,
            (19, [is_void, ..]) => Self::Filled {
                is_void: is_void == 1,
            },
            _ => return None,
        })
    }
}
