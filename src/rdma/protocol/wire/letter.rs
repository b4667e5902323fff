//! What two endpoints say to each other about their requests.
//!
//! The *caller* makes a request, and numbers it. The *owner* has exposed the memory, and serves it.

use borsh::{BorshDeserialize, BorshSerialize};

use super::MAX_POSITION;
use crate::{
    KIB, MIB,
    rdma::{
        error::{Error, Result},
        limits,
    },
};

/// A request of up to this many bytes is *small*, and its bytes travel in its letters.
pub(crate) const MAX_SMALL: u64 = 64 * KIB;
/// The longest request and the longest list of names both fit in this.
pub(crate) const MAX_LETTER: usize = 160 * MIB as usize;
const _: () = {
    let parts = limits::PARTS * (limits::NAME_LEN + 17);
    assert!(parts + 2 * limits::ROWS * 16 + limits::MESSAGE_LEN + MIB as usize <= MAX_LETTER);
    assert!(limits::NAMES * (limits::NAME_LEN + 13) < MAX_LETTER);
};
/// A caller sends a request only while fewer than this many of its class are open, and their
/// letters have fewer than this many bytes. The small requests are one class, and the rest another.
pub(crate) const MAX_OPEN: usize = 1024;
pub(crate) const MAX_OPEN_BYTES: usize = 32 * MIB as usize;
/// How many grants may wait for their FILLED.
pub(crate) const MAX_OPEN_GRANTS: usize = 32;

/// A name that an endpoint has exposed. From [`Peer::names`](crate::rdma::Peer::names).
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[non_exhaustive]
pub struct Listing {
    /// The peer's own text. Escape it before you show it.
    pub name: String,
    /// The array's length in bytes.
    pub len: u64,
    /// Whether peers may write to it.
    pub is_writable: bool,
}

/// The owner's side of one part of a request.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) struct RemotePart {
    pub name: String,
    /// The array must have at least `extent` bytes, or with `is_whole` exactly so many.
    pub extent: u64,
    pub is_whole: bool,
    /// Each is an offset and a length.
    pub rows: Vec<[u64; 2]>,
}

/// Why the owner has not carried a request out. A `part` is an index into the request's parts.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Refusal {
    UnknownName { part: u32 },
    ReadOnly { part: u32 },
    Size { part: u32, len: u64 },
    Withdrawn { part: u32 },
    TooManyNotifications,
    Cancelled,
    Failed { reason: String },
}

/// A request as its caller sends it to the owner.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Order {
    pub is_read: bool,
    pub parts: Vec<RemotePart>,
    /// The notification.
    pub message: Option<Vec<u8>>,
    /// The bytes of a small write.
    pub bytes: Vec<u8>,
}

impl Order {
    /// Checks that it is within the limits and agrees with itself, and returns its length.
    pub fn check(&self) -> Result<u64> {
        let add = |len: u64, part: &RemotePart| {
            part.rows.iter().try_fold(len, |len, &[offset, row_len]| {
                offset
                    .checked_add(row_len)
                    .filter(|&end| end <= part.extent)?;
                len.checked_add(row_len).filter(|&len| len <= MAX_POSITION)
            })
        };
        let rows: usize = self.parts.iter().map(|part| part.rows.len()).sum();
        // Cutting overlaps out of the caller's rows can double their number.
        let is_within_limits = self.parts.len() <= limits::PARTS
            && rows <= 2 * limits::ROWS
            && self.message.as_ref().map_or(0, Vec::len) <= limits::MESSAGE_LEN;
        let has_its_bytes = |&len: &u64| {
            let is_small_write = !self.is_read && len <= MAX_SMALL;
            self.bytes.len() as u64 == if is_small_write { len } else { 0 }
        };
        self.parts
            .iter()
            .try_fold(0, add)
            .filter(|len| is_within_limits && has_its_bytes(len))
            .ok_or_else(|| Error::protocol("a request is past a limit, or disagrees with itself"))
    }
}

/// What a letter says about its request.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) enum Body {
    // From the caller.
    Request(Order),
    List,
    Commit,
    Cancel,
    // From the owner.
    Ready,
    Moved {
        bytes: Vec<u8>,
    },
    Ended {
        refusal: Option<Refusal>,
    },
    Names {
        names: Vec<Listing>,
    },
    // From the end that receives the request's bytes.
    Grant {
        is_read: bool,
        len: u64,
        address: u64,
        rkey: u32,
    },
}

/// A message of any length.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Letter {
    /// The caller's number for the request.
    pub id: u64,
    pub body: Body,
}

impl Letter {
    pub fn encode(&self) -> Vec<u8> {
        // Only a list of more than 2^32 items can fail, and the peer refuses an empty letter.
        borsh::to_vec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        borsh::from_slice(bytes)
            .map_err(|cause| Error::protocol(format!("a letter is malformed ({cause})")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(rows: Vec<[u64; 2]>, bytes: &[u8]) -> Order {
        Order {
            is_read: false,
            parts: vec![RemotePart {
                name: "kv".into(),
                extent: 9,
                is_whole: false,
                rows,
            }],
            message: None,
            bytes: bytes.into(),
        }
    }

    #[test]
    fn a_request_has_the_documented_bytes() {
        let letter = Letter {
            id: 5,
            body: Body::Request(order(vec![[7, 2]], b"xy")),
        };
        let expected: [&[u8]; 8] = [
            &5u64.to_le_bytes(),
            b"\0\0\x01\0\0\0\x02\0\0\0kv",
            &9u64.to_le_bytes(),
            b"\0\x01\0\0\0",
            &7u64.to_le_bytes(),
            &2u64.to_le_bytes(),
            b"\0",
            b"\x02\0\0\0xy",
        ];
        assert_eq!(letter.encode(), expected.concat());
        assert_eq!(Letter::decode(&expected.concat()).unwrap(), letter);
    }

    #[test]
    fn a_request_that_disagrees_with_itself_is_refused() {
        assert_eq!(order(vec![[7, 2]], b"xy").check().unwrap(), 2);
        for (row, bytes) in [([8, 2], "xy"), ([u64::MAX, 2], "xy"), ([7, 2], "x")] {
            assert!(order(vec![row], bytes.as_bytes()).check().is_err());
        }
    }
}
