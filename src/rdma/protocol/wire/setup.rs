//! What two ends that have proved the key say to set their connection up.

use super::Packet;
use crate::rdma::settings::Transport;

/// Random bytes that tie another socket or a queue pair to a connection that is being set up.
pub(crate) type Token = [u8; 16];

/// What one end wants and has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Terms {
    /// The transport that it insists on.
    pub transport: Option<Transport>,
    pub is_plaintext: bool,
    /// Whether it is an endpoint, and not a sender or a receiver.
    pub is_endpoint: bool,
    /// The most data sockets that it will use.
    pub sockets: u8,
    /// The MTU that it knows for the path to the other end, or 0.
    pub mtu: u32,
    /// The port on which it takes queue pairs, or 0.
    pub rdma_port: u16,
    /// How many milliseconds it waits for each step of connecting.
    pub handshake_millis: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setup {
    Terms(Terms),
    Tokens {
        dialler: Token,
        listener: Token,
    },
    Full {
        limit: u64,
    },
    /// `None` means that the dialling end has given up.
    Choice(Option<Transport>),
    Join(Token),
    Joined,
}

/// Each is on the wire as its index.
const TRANSPORTS: [Option<Transport>; 3] = [None, Some(Transport::Verbs), Some(Transport::Tcp)];

fn code(transport: Option<Transport>) -> u64 {
    TRANSPORTS
        .iter()
        .take_while(|&&other| other != transport)
        .count() as u64
}

impl Packet for Setup {
    fn to_words(self) -> (u16, [u64; 4]) {
        match self {
            Self::Terms(terms) => {
                let wishes = code(terms.transport)
                    | u64::from(terms.is_plaintext) << 8
                    | u64::from(terms.is_endpoint) << 9
                    | u64::from(terms.handshake_millis) << 32;
                (
                    66,
                    [
                        wishes,
                        terms.sockets.into(),
                        terms.mtu.into(),
                        terms.rdma_port.into(),
                    ],
                )
            }
            Self::Tokens { dialler, listener } => (67, bytemuck::cast([dialler, listener])),
            Self::Full { limit } => (68, [limit, 0, 0, 0]),
            Self::Choice(transport) => (69, [code(transport), 0, 0, 0]),
            Self::Join(token) => (70, bytemuck::cast([token, [0; 16]])),
            Self::Joined => (71, [0; 4]),
        }
    }

    fn from_words(kind: u16, words: [u64; 4]) -> Option<Self> {
        let [dialler, listener]: [Token; 2] = bytemuck::cast(words);
        let transport = || TRANSPORTS.get(usize::from(words[0] as u8)).copied();
        Some(match (kind, words) {
            (66, [wishes, sockets @ 1..=255, mtu, rdma_port]) => Self::Terms(Terms {
                transport: transport()?,
                is_plaintext: wishes >> 8 & 1 == 1,
                is_endpoint: wishes >> 9 & 1 == 1,
                handshake_millis: (wishes >> 32) as u32,
                sockets: sockets as u8,
                mtu: mtu as u32,
                rdma_port: rdma_port as u16,
            }),
            (67, _) => Self::Tokens { dialler, listener },
            (68, [limit, ..]) => Self::Full { limit },
            (69, _) => Self::Choice(transport()?),
            (70, _) => Self::Join(dialler),
            (71, _) => Self::Joined,
            _ => return None,
        })
    }
}
