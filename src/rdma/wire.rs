//! The control messages as bytes. `docs/wire-protocol.md` is the specification.

use super::error::{Error, Result};

const MAGIC: [u8; 4] = *b"GDRW";
const VERSION: u16 = 1;
/// The length of every message of this version.
const LEN: usize = 40;
/// The room for one message, of any version.
pub(super) const MAX_LEN: usize = 64;
/// How many grants may be waiting for their `Delivered`.
pub(super) const MAX_GRANTS: usize = 16;

/// Registered bytes of the receiver, for `offset..offset + len` of the transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Grant {
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) address: u64,
    pub(super) rkey: u32,
}

/// Why a side ends the connection. It is a number on the wire, so no peer's text reaches a user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ByeReason {
    Closed,
    SizeMismatch { offered: u64, expected: u64 },
    Protocol,
    TimedOut,
    Cancelled,
    Failed,
}

impl ByeReason {
    /// Returns the reason to send for an error of ours, unless the peer can no longer be reached.
    pub(super) fn after(error: &Error) -> Option<Self> {
        Some(match *error.reason() {
            Error::Closed | Error::Disconnected | Error::PeerFailed { .. } | Error::Completion { .. } => {
                return None;
            }
            Error::SizeMismatch { offered, expected } => Self::SizeMismatch { offered, expected },
            Error::Protocol { .. } | Error::Version { .. } => Self::Protocol,
            Error::TimedOut { .. } => Self::TimedOut,
            Error::Callback { .. } => Self::Cancelled,
            _ => Self::Failed,
        })
    }

    /// Converts the peer's reason into our error.
    pub(super) fn into_error(self) -> Error {
        let reason = match self {
            Self::Closed => return Error::Closed,
            Self::SizeMismatch { offered, expected } => return Error::SizeMismatch { offered, expected },
            Self::Protocol => "it could not accept one of our messages",
            Self::TimedOut => "it waited too long for us",
            Self::Cancelled => "its caller stopped the transfer",
            Self::Failed => "its GPU or NIC failed, or had no room",
        };
        Error::PeerFailed { reason }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Message {
    Hello,
    Offer { len: u64, tag: u64 },
    Grant(Grant),
    Wrote { end: u64 },
    Delivered { end: u64 },
    Bye(ByeReason),
}

impl Message {
    pub(super) fn encode(self) -> [u8; LEN] {
        let (kind, words): (u16, [u64; 4]) = match self {
            Self::Hello => (1, [0; 4]),
            Self::Offer { len, tag } => (2, [len, tag, 0, 0]),
            Self::Grant(Grant { offset, len, address, rkey }) => (3, [offset, len, address, rkey.into()]),
            Self::Wrote { end } => (4, [end, 0, 0, 0]),
            Self::Delivered { end } => (5, [end, 0, 0, 0]),
            Self::Bye(ByeReason::Closed) => (6, [0; 4]),
            Self::Bye(ByeReason::SizeMismatch { offered, expected }) => (6, [1, offered, expected, 0]),
            Self::Bye(ByeReason::Protocol) => (6, [2, 0, 0, 0]),
            Self::Bye(ByeReason::TimedOut) => (6, [3, 0, 0, 0]),
            Self::Bye(ByeReason::Cancelled) => (6, [4, 0, 0, 0]),
            Self::Bye(ByeReason::Failed) => (6, [5, 0, 0, 0]),
        };
        let mut bytes = [0; LEN];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&VERSION.to_le_bytes());
        bytes[6..8].copy_from_slice(&kind.to_le_bytes());
        bytes[8..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// Parses a message, and refuses any bytes that `encode` could not have produced.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let Some((&[v0, v1, k0, k1], body)) = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk)
        else {
            return Err(Error::protocol("a message does not begin with the protocol's header"));
        };
        let (theirs, kind) = (u16::from_le_bytes([v0, v1]), u16::from_le_bytes([k0, k1]));
        if theirs != VERSION {
            return Err(Error::Version { ours: VERSION, theirs });
        }
        let (&[a, b, c, d], []) = body.as_chunks() else {
            return Err(Error::protocol(format!("a message has {} bytes, not {LEN}", bytes.len())));
        };
        let message = match (kind, [a, b, c, d].map(u64::from_le_bytes)) {
            (1, _) => Self::Hello,
            (2, [len, tag, ..]) => Self::Offer { len, tag },
            (3, [offset, len, address, rkey]) => {
                Self::Grant(Grant { offset, len, address, rkey: rkey as u32 })
            }
            (4, [end, ..]) => Self::Wrote { end },
            (5, [end, ..]) => Self::Delivered { end },
            (6, [0, ..]) => Self::Bye(ByeReason::Closed),
            (6, [1, offered, expected, _]) => Self::Bye(ByeReason::SizeMismatch { offered, expected }),
            (6, [2, ..]) => Self::Bye(ByeReason::Protocol),
            (6, [3, ..]) => Self::Bye(ByeReason::TimedOut),
            (6, [4, ..]) => Self::Bye(ByeReason::Cancelled),
            (6, [5, ..]) => Self::Bye(ByeReason::Failed),
            (6, [reason, ..]) => {
                return Err(Error::protocol(format!("a BYE has the unknown reason {reason}")));
            }
            _ => return Err(Error::protocol(format!("a message has the unknown kind {kind}"))),
        };
        if message.encode() != bytes {
            return Err(Error::protocol(format!("a message of kind {kind} sets unused bits")));
        }
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_has_the_documented_bytes() {
        let grant = Message::Grant(Grant { offset: 1, len: 0x0203, address: 4 << 56, rkey: 0xAABB_CCDD });
        let expected = [
            *b"GDRW\x01\0\x03\0",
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
            ByeReason::SizeMismatch { offered: 1, expected: u64::MAX },
            ByeReason::Protocol,
            ByeReason::TimedOut,
            ByeReason::Cancelled,
            ByeReason::Failed,
        ];
        let others = [
            Message::Hello,
            Message::Offer { len: u64::MAX, tag: 7 },
            Message::Grant(Grant { offset: 1, len: 2, address: 3, rkey: u32::MAX }),
            Message::Wrote { end: 5 },
            Message::Delivered { end: 6 },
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
                assert!(matches!(Message::decode(&resized), Err(Error::Protocol { .. })), "{len} bytes");
            }
        }
    }

    #[test]
    fn another_version_is_named_whatever_its_length() {
        let error = Message::decode(b"GDRW\x02\0\x01\0 and more").unwrap_err();
        assert!(matches!(error, Error::Version { ours: 1, theirs: 2 }), "{error}");
    }
}
