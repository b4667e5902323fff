//! What announces the bytes on a socket: those of a write, or of a letter.

use super::Packet;

/// The longest fragment of a letter.
pub(crate) const MAX_FRAGMENT: usize = 128 << 10;

/// Which piece of its letter a fragment is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fragment {
    /// All of a short letter.
    Whole,
    /// A piece of a long letter, of which more follows.
    More,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Segment {
    /// A write whose bytes follow on the control socket.
    Inline { rkey: u32, address: u64, len: u64 },
    /// A write whose bytes come over the data sockets, in pieces of up to `piece_len` bytes.
    Striped {
        rkey: u32,
        address: u64,
        len: u64,
        piece_len: u64,
    },
    /// On a data socket: the bytes of the piece with this number follow.
    Piece { number: u64 },
    /// A fragment whose bytes follow on the control socket, on either transport.
    Mail { fragment: Fragment, len: usize },
}

impl Segment {
    /// Whether packets of this kind are segments.
    pub fn has_kind(kind: u16) -> bool {
        Self::from_words(kind, [0; 4]).is_some()
    }
}

impl Packet for Segment {
    fn to_words(self) -> (u16, [u64; 4]) {
        match self {
            Self::Inline { rkey, address, len } => (128, [rkey.into(), address, len, 0]),
            Self::Striped {
                rkey,
                address,
                len,
                piece_len,
            } => (129, [rkey.into(), address, len, piece_len]),
            Self::Piece { number } => (130, [number, 0, 0, 0]),
            Self::Mail { fragment, len } => (131, [fragment as u64, len as u64, 0, 0]),
        }
    }

    fn from_words(kind: u16, words: [u64; 4]) -> Option<Self> {
        Some(match (kind, words) {
            (128, [rkey, address, len, _]) => Self::Inline {
                rkey: rkey as u32,
                address,
                len,
            },
            (129, [rkey, address, len, piece_len]) => Self::Striped {
                rkey: rkey as u32,
                address,
                len,
                piece_len,
            },
            (130, [number, ..]) => Self::Piece { number },
            (131, [fragment, len, ..]) if len <= MAX_FRAGMENT as u64 => Self::Mail {
                fragment: *[Fragment::Whole, Fragment::More, Fragment::Last]
                    .get(fragment as usize)?,
                len: len as usize,
            },
            _ => return None,
        })
    }
}
