//! The control messages as bytes. `docs/wire-protocol.md` is the specification.

use crate::rdma::error::{Error, Result};

const MAGIC: [u8; 4] = *b"GDRW";
/// The one version that this side speaks. Every message names it.
const VERSION: u16 = 3;
/// The length of every message.
const LEN: usize = 40;
/// The room for one message, of any version.
pub(crate) const MAX_LEN: usize = 64;
/// How many grants may be open.
pub(crate) const MAX_GRANTS: usize = 16;
/// How many frames may be sent and not yet delivered.
pub(super) const MAX_FRAMES_IN_FLIGHT: u64 = 32;
/// How many credits may be sent and not yet acknowledged.
pub(super) const MAX_CREDITS: u64 = 16;
/// Every frame starts at a multiple of this, and takes at least as much of its ring.
pub(crate) const FRAME_ALIGNMENT: u64 = 256;
/// No position in a frame stream is past this, so sums of a few positions and lengths cannot
/// overflow.
pub(super) const MAX_POSITION: u64 = 1 << 61;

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
    pub(super) fn end(&self) -> u64 {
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

/// Why a side ends the connection. It is a number on the wire, so no peer's text reaches a user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ByeReason {
    Closed,
    SizeMismatch { offered: u64, expected: u64 },
    Protocol,
    TimedOut,
    Cancelled,
    Failed,
}

impl ByeReason {
    /// Returns the reason to send for an error of ours, unless the peer can no longer be reached.
    pub fn after(error: &Error) -> Option<Self> {
        Some(match *error.reason() {
            Error::Closed
            | Error::Disconnected
            | Error::PeerFailed { .. }
            | Error::Completion { .. }
            | Error::NoDevice { .. } => return None,
            Error::SizeMismatch { offered, expected } => Self::SizeMismatch { offered, expected },
            Error::Protocol { .. } | Error::Version { .. } => Self::Protocol,
            Error::TimedOut { .. } => Self::TimedOut,
            Error::Callback { .. } | Error::Cancelled => Self::Cancelled,
            _ => Self::Failed,
        })
    }

    /// Converts the peer's reason into our error.
    pub(super) fn into_error(self) -> Error {
        let reason = match self {
            Self::Closed => return Error::Closed,
            Self::SizeMismatch { offered, expected } => {
                return Error::SizeMismatch { offered, expected };
            }
            Self::Protocol => "it could not accept one of our messages",
            Self::TimedOut => "it waited too long for us",
            Self::Cancelled => "its caller stopped the transfer",
            Self::Failed => "its GPU or NIC failed, or had no room",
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
    Delivered { end: u64 },
    Bye(ByeReason),
    Decline,
    Open { tag: u64 },
    Ring { len: u64, start: u64, room: Room },
    Frame { position: u64, len: u64, tag: u64 },
    Wrap { position: u64 },
    Credit { delivered: u64, room: Room },
    Ack { credits: u64, is_waiting: bool },
}

impl Message {
    pub fn encode(self) -> [u8; LEN] {
        let (kind, words): (u16, [u64; 4]) = match self {
            Self::Hello => (1, [0; 4]),
            Self::Offer { len, tag } => (2, [len, tag, 0, 0]),
            Self::Grant(Grant {
                offset,
                len,
                address,
                rkey,
            }) => (3, [offset, len, address, rkey.into()]),
            Self::Wrote { end } => (4, [end, 0, 0, 0]),
            Self::Delivered { end } => (5, [end, 0, 0, 0]),
            Self::Bye(ByeReason::Closed) => (6, [0; 4]),
            Self::Bye(ByeReason::SizeMismatch { offered, expected }) => {
                (6, [1, offered, expected, 0])
            }
            Self::Bye(ByeReason::Protocol) => (6, [2, 0, 0, 0]),
            Self::Bye(ByeReason::TimedOut) => (6, [3, 0, 0, 0]),
            Self::Bye(ByeReason::Cancelled) => (6, [4, 0, 0, 0]),
            Self::Bye(ByeReason::Failed) => (6, [5, 0, 0, 0]),
            Self::Decline => (7, [0; 4]),
            Self::Open { tag } => (8, [tag, 0, 0, 0]),
            Self::Ring { len, start, room } => (9, [len, start, room.frames, room.tail]),
            Self::Frame { position, len, tag } => (10, [position, len, tag, 0]),
            Self::Wrap { position } => (11, [position, 0, 0, 0]),
            Self::Credit { delivered, room } => (12, [delivered, room.frames, room.tail, 0]),
            Self::Ack {
                credits,
                is_waiting,
            } => (13, [credits, is_waiting.into(), 0, 0]),
        };
        let mut bytes = [0; LEN];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&VERSION.to_le_bytes());
        bytes[6..8].copy_from_slice(&kind.to_le_bytes());
        bytes[8..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// Parses a message, and refuses any bytes that `encode` could not have produced.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Some((&[v0, v1, k0, k1], body)) = bytes
            .strip_prefix(&MAGIC)
            .and_then(<[u8]>::split_first_chunk)
        else {
            return Err(Error::protocol(
                "a message does not begin with the protocol's header",
            ));
        };
        let theirs = u16::from_le_bytes([v0, v1]);
        if theirs != VERSION {
            return Err(Error::Version {
                ours: VERSION,
                theirs,
            });
        }
        let (&[a, b, c, d], []) = body.as_chunks() else {
            return Err(Error::protocol(format!(
                "a message has {} bytes, not {LEN}",
                bytes.len()
            )));
        };
        let kind = u16::from_le_bytes([k0, k1]);
        let message = match (kind, [a, b, c, d].map(u64::from_le_bytes)) {
            (1, _) => Self::Hello,
            (2, [len, tag, ..]) => Self::Offer { len, tag },
            (3, [offset, len, address, rkey]) => Self::Grant(Grant {
                offset,
                len,
                address,
                rkey: rkey as u32,
            }),
            (4, [end, ..]) => Self::Wrote { end },
            (5, [end, ..]) => Self::Delivered { end },
            (6, [0, ..]) => Self::Bye(ByeReason::Closed),
            (6, [1, offered, expected, _]) => {
                Self::Bye(ByeReason::SizeMismatch { offered, expected })
            }
            (6, [2, ..]) => Self::Bye(ByeReason::Protocol),
            (6, [3, ..]) => Self::Bye(ByeReason::TimedOut),
            (6, [4, ..]) => Self::Bye(ByeReason::Cancelled),
            (6, [5, ..]) => Self::Bye(ByeReason::Failed),
            (6, [reason, ..]) => {
                return Err(Error::protocol(format!(
                    "a BYE has the unknown reason {reason}"
                )));
            }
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
            (13, [credits, is_waiting, ..]) => Self::Ack {
                credits,
                is_waiting: is_waiting == 1,
            },
            _ => {
                return Err(Error::protocol(format!(
                    "a message has the unknown kind {kind}"
                )));
            }
        };
        if message.encode() != bytes {
            return Err(Error::protocol(format!(
                "a message of kind {kind} sets unused bits"
            )));
        }
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_has_the_documented_bytes() {
        let grant = Message::Grant(Grant {
            offset: 1,
            len: 0x0203,
            address: 4 << 56,
            rkey: 0xAABB_CCDD,
        });
        let expected = [
            *b"GDRW\x03\0\x03\0",
            [1, 0, 0, 0, 0, 0, 0, 0],
            [3, 2, 0, 0, 0, 0, 0, 0],
            [0, 0, 0, 0, 0, 0, 0, 4],
            [0xDD, 0xCC, 0xBB, 0xAA, 0, 0, 0, 0],
        ];
        assert_eq!(grant.encode(), expected.as_flattened());
    }

    #[test]
    fn no_flipped_bit_or_wrong_length_passes_for_the_same_message() {
        let reasons = [
            ByeReason::Closed,
            ByeReason::SizeMismatch {
                offered: 1,
                expected: u64::MAX,
            },
            ByeReason::Protocol,
            ByeReason::TimedOut,
            ByeReason::Cancelled,
            ByeReason::Failed,
        ];
        let others = [
            Message::Hello,
            Message::Offer {
                len: u64::MAX,
                tag: 7,
            },
            Message::Grant(Grant {
                offset: 1,
                len: 2,
                address: 3,
                rkey: u32::MAX,
            }),
            Message::Wrote { end: 5 },
            Message::Delivered { end: 6 },
            Message::Decline,
            Message::Open { tag: 8 },
            Message::Ring {
                len: 1,
                start: 2,
                room: Room { frames: 3, tail: 4 },
            },
            Message::Frame {
                position: 1,
                len: 2,
                tag: 3,
            },
            Message::Wrap { position: 9 },
            Message::Credit {
                delivered: 1,
                room: Room { frames: 2, tail: 3 },
            },
            Message::Ack {
                credits: 1,
                is_waiting: true,
            },
        ];
        for message in others.into_iter().chain(reasons.map(Message::Bye)) {
            let bytes = message.encode();
            assert_eq!(Message::decode(&bytes).unwrap(), message);
            for bit in 0..8 * LEN {
                let mut flipped = bytes;
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(Message::decode(&flipped).ok(), Some(message), "bit {bit}");
            }
            for len in (0..=MAX_LEN).filter(|&len| len != LEN) {
                let mut resized = bytes.to_vec();
                resized.resize(len, 0);
                assert!(
                    matches!(Message::decode(&resized), Err(Error::Protocol { .. })),
                    "{len} bytes"
                );
            }
        }
    }

    #[test]
    fn an_older_or_newer_version_is_named_whatever_its_length() {
        for version in [1, 2, 4] {
            let bytes = [b"GDRW", &[version, 0, 1, 0], &b"more"[..]].concat();
            let error = Message::decode(&bytes).unwrap_err().to_string();
            let advice = format!("version {version}, and this side 3; upgrade");
            assert!(error.contains(&advice), "{error}");
        }
    }
}
