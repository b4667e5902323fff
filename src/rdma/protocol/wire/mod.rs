//! What goes over the wire, as bytes. `docs/wire-protocol.md` is the specification.

mod letter;
mod message;
mod segment;
mod setup;

pub use self::letter::Listing;
pub(crate) use self::{
    letter::{
        Body, Letter, MAX_LETTER, MAX_OPEN, MAX_OPEN_BYTES, MAX_OPEN_GRANTS, MAX_SMALL, Order,
        Refusal, RemotePart,
    },
    message::{ByeReason, Grant, Message, Room},
    segment::{Fragment, MAX_FRAGMENT, Segment},
    setup::{Setup, Terms, Token},
};
use crate::rdma::error::{Error, Result};

const MAGIC: [u8; 4] = *b"GDRW";
/// The one version that this side speaks. Every packet names it.
const VERSION: u16 = 4;
/// The length of the magic, the version and the kind.
pub(crate) const HEADER_LEN: usize = 8;
/// The length of every packet.
pub(crate) const LEN: usize = 40;
/// The room for one packet, of any version.
pub(crate) const MAX_LEN: usize = 64;
/// How many grants may be open.
pub(crate) const MAX_GRANTS: usize = 16;
/// How many frames may be sent and not yet delivered.
pub(super) const MAX_FRAMES_IN_FLIGHT: u64 = 32;
/// How many credits may be sent and not yet acknowledged.
pub(super) const MAX_CREDITS: u64 = 16;
/// How many bytes a text may have.
pub(super) const MAX_TEXT: usize = 512;
/// Every frame starts at a multiple of this, and takes at least as much of its ring.
pub(crate) const FRAME_ALIGNMENT: u64 = 256;
/// No position in a frame stream is past this, so sums of a few positions and lengths cannot
/// overflow.
pub(crate) const MAX_POSITION: u64 = 1 << 61;

pub(super) fn header(kind: u16) -> [u8; HEADER_LEN] {
    let mut bytes = [0; HEADER_LEN];
    bytes[..4].copy_from_slice(&MAGIC);
    bytes[4..6].copy_from_slice(&VERSION.to_le_bytes());
    bytes[6..].copy_from_slice(&kind.to_le_bytes());
    bytes
}

/// Checks the header, and returns the kind with what follows.
pub(crate) fn split_header(bytes: &[u8]) -> Result<(u16, &[u8])> {
    let header = bytes
        .strip_prefix(&MAGIC)
        .and_then(<[u8]>::split_first_chunk);
    let Some((&[v0, v1, k0, k1], body)) = header else {
        return Err(Error::protocol(
            "a message does not begin with the protocol's header",
        ));
    };
    match u16::from_le_bytes([v0, v1]) {
        VERSION => Ok((u16::from_le_bytes([k0, k1]), body)),
        theirs => Err(Error::Version {
            ours: VERSION,
            theirs,
        }),
    }
}

/// What travels as a kind and four words.
pub(crate) trait Packet: Copy {
    fn to_words(self) -> (u16, [u64; 4]);

    /// Returns `None` for a kind or a value that it does not know. It may ignore unused bits.
    fn from_words(kind: u16, words: [u64; 4]) -> Option<Self>;

    fn encode(self) -> [u8; LEN] {
        let (kind, words) = self.to_words();
        let mut bytes = [0; LEN];
        bytes[..HEADER_LEN].copy_from_slice(&header(kind));
        bytes[HEADER_LEN..].copy_from_slice(bytemuck::bytes_of(&words));
        bytes
    }

    /// Parses a packet, and refuses any bytes that `encode` could not have produced.
    fn decode(bytes: &[u8]) -> Result<Self> {
        let (kind, body) = split_header(bytes)?;
        let words = bytemuck::try_pod_read_unaligned(body).map_err(|_| {
            Error::protocol(format!("a message has {} bytes, not {LEN}", bytes.len()))
        })?;
        Self::from_words(kind, words)
            .filter(|packet| packet.to_words() == (kind, words))
            .ok_or_else(|| {
                Error::protocol(format!(
                    "a message of kind {kind} is unknown here, or malformed"
                ))
            })
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use proptest::prelude::*;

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
            *b"GDRW\x04\0\x03\0",
            [1, 0, 0, 0, 0, 0, 0, 0],
            [3, 2, 0, 0, 0, 0, 0, 0],
            [0, 0, 0, 0, 0, 0, 0, 4],
            [0xDD, 0xCC, 0xBB, 0xAA, 0, 0, 0, 0],
        ];
        assert_eq!(grant.encode(), expected.as_flattened());
    }

    /// Checks every packet that these words give, and returns how many there are.
    fn check_kinds<P: Packet + PartialEq + Debug>(words: [u64; 4]) -> usize {
        let check = |packet: P| {
            let bytes = packet.encode();
            assert_eq!(P::decode(&bytes).unwrap(), packet);
            for bit in 0..8 * LEN {
                let mut flipped = bytes;
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(P::decode(&flipped).ok(), Some(packet), "bit {bit}");
            }
            for len in (0..=MAX_LEN).filter(|&len| len != LEN) {
                let mut resized = bytes.to_vec();
                resized.resize(len, 0);
                assert!(
                    matches!(P::decode(&resized), Err(Error::Protocol { .. })),
                    "{len} bytes"
                );
            }
        };
        (0..256)
            .filter_map(|kind| P::from_words(kind, words))
            .map(check)
            .count()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded(26) })]

        #[test]
        fn no_flipped_bit_or_wrong_length_passes_for_the_same_packet(
            words in prop::array::uniform4(prop_oneof![3 => 0..8u64, 1 => any::<u64>()]),
        ) {
            prop_assert!(check_kinds::<Message>(words) >= 18);
            prop_assert!(check_kinds::<Setup>(words) >= 4);
            let is_mail = words[0] < 3 && words[1] <= MAX_FRAGMENT as u64;
            prop_assert!(check_kinds::<Segment>(words) == 3 + usize::from(is_mail));
        }
    }

    #[test]
    fn an_older_or_newer_version_is_named_whatever_its_length() {
        for version in [1, 3, 5] {
            let bytes = [b"GDRW", &[version, 0, 1, 0], &b"more"[..]].concat();
            let error = Message::decode(&bytes).unwrap_err().to_string();
            let advice = format!("version {version}, and this side 4; upgrade");
            assert!(error.contains(&advice), "{error}");
        }
    }
}
