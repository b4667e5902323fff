//! Proving the key on a socket, and sealing what follows, by the Noise protocol framework.
//!
//! The first greeting can be replayed. So a listener trusts a peer only once it has opened that
//! peer's first sealed record, whose key depends on the listener's own fresh greeting.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use snow::{Builder, HandshakeState, StatelessTransportState};

use super::wire::{self, HEADER_LEN};
use crate::rdma::{
    error::{Error, Result},
    key::Key,
};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// The kinds of a greeting, and of the answer to one that fails.
const GREETING: u16 = 64;
const REBUFF: u16 = 65;
/// How much longer sealing makes a record.
pub(crate) const TAG_LEN: usize = 16;
/// A header, an ephemeral public key and a tag.
pub(crate) const GREETING_LEN: usize = HEADER_LEN + 32 + TAG_LEN;
/// A key is replaced after this many records, which keeps it well within AES-GCM's limits.
const REKEY_INTERVAL: u64 = 1 << 20;

fn failed(cause: snow::Error) -> Error {
    crate::Error::Call {
        call: "the Noise protocol",
        cause: std::io::Error::other(cause),
        remedy: "check that the process may call getrandom",
    }
    .into()
}

/// One end's handshake on one socket. The dialling end writes first.
pub(crate) struct Handshake {
    state: HandshakeState,
    key: Key,
}

impl Handshake {
    pub fn new(key: &Key, is_dialling: bool) -> Result<Self> {
        let prologue = wire::header(GREETING);
        let build = || {
            let builder = Builder::new(PATTERN.parse()?)
                .prologue(&prologue)?
                .psk(0, key.secret())?;
            if is_dialling {
                builder.build_initiator()
            } else {
                builder.build_responder()
            }
        };
        Ok(Self {
            state: build().map_err(failed)?,
            key: key.clone(),
        })
    }

    /// Begins a listener's handshake with the one of `keys` that the peer's greeting was made with.
    pub fn answer(keys: &[Key], greeting: &[u8]) -> Result<Self> {
        let mut failure = None;
        for key in keys {
            let mut handshake = Self::new(key, false)?;
            match handshake.read_greeting(greeting) {
                Ok(()) => return Ok(handshake),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or(Error::Ended))
    }

    pub fn write_greeting(&mut self) -> Result<[u8; GREETING_LEN]> {
        let mut bytes = with_header(GREETING);
        self.state
            .write_message(&[], &mut bytes[HEADER_LEN..])
            .map_err(failed)?;
        Ok(bytes)
    }

    pub fn read_greeting(&mut self, bytes: &[u8]) -> Result<()> {
        match wire::split_header(bytes)? {
            (GREETING, body) if self.state.read_message(body, &mut []).is_ok() => Ok(()),
            _ => Err(self.key.mismatch()),
        }
    }

    /// Returns the two directions, once both greetings have passed.
    pub fn finish(self) -> Result<(Sealer, Opener)> {
        let keys = Arc::new(RwLock::new(
            self.state.into_stateless_transport_mode().map_err(failed)?,
        ));
        let direction = || Direction {
            keys: keys.clone(),
            records: 0,
        };
        Ok((Sealer(direction()), Opener(direction())))
    }
}

fn with_header(kind: u16) -> [u8; GREETING_LEN] {
    let mut bytes = [0; GREETING_LEN];
    bytes[..HEADER_LEN].copy_from_slice(&wire::header(kind));
    bytes
}

/// Returns the answer to a greeting that has failed. It tells the peer only our version.
pub(crate) fn rebuff() -> [u8; GREETING_LEN] {
    with_header(REBUFF)
}

/// The two directions share their keys' state, and each may be on a thread of its own.
struct Direction {
    keys: Arc<RwLock<StatelessTransportState>>,
    records: u64,
}

impl Direction {
    /// Returns the keys and the nonce for the next record.
    fn next(
        &mut self,
        rekey: fn(&mut StatelessTransportState),
    ) -> (RwLockReadGuard<'_, StatelessTransportState>, u64) {
        let nonce = self.records;
        self.records += 1;
        if nonce > 0 && nonce.is_multiple_of(REKEY_INTERVAL) {
            rekey(&mut self.keys.write().unwrap_or_else(PoisonError::into_inner));
        }
        (
            self.keys.read().unwrap_or_else(PoisonError::into_inner),
            nonce,
        )
    }
}

pub(crate) struct Sealer(Direction);

impl Sealer {
    /// Encrypts `plain` into the start of `sealed`, and returns the record's length.
    pub fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) -> Result<usize> {
        let (keys, nonce) = self.0.next(StatelessTransportState::rekey_outgoing);
        keys.write_message(nonce, plain, sealed).map_err(failed)
    }
}

pub(crate) struct Opener(Direction);

impl Opener {
    /// Decrypts the next record into the start of `plain`. It is faster if `plain` is as long as
    /// the record, and then it may change that many bytes.
    pub fn open(&mut self, sealed: &[u8], plain: &mut [u8]) -> Result<()> {
        let (keys, nonce) = self.0.next(StatelessTransportState::rekey_incoming);
        keys.read_message(nonce, sealed, plain)
            .map(drop)
            .map_err(|_| Error::Tampered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_replace_a_key_at_the_same_record() {
        let key = Key::new(&[7; 32]).unwrap();
        let [mut near, mut far] = [true, false].map(|dials| Handshake::new(&key, dials).unwrap());
        far.read_greeting(&near.write_greeting().unwrap()).unwrap();
        near.read_greeting(&far.write_greeting().unwrap()).unwrap();
        let (mut sealer, _) = near.finish().unwrap();
        let (_, mut opener) = far.finish().unwrap();
        sealer.0.records = REKEY_INTERVAL - 1;
        opener.0.records = REKEY_INTERVAL - 1;
        let mut records = [[0; 1 + TAG_LEN]; 2];
        for record in &mut records {
            let mut plain = [0];
            sealer.seal(b"x", record).unwrap();
            opener.open(record, &mut plain).unwrap();
            assert_eq!(&plain, b"x");
        }
        opener.0.records = REKEY_INTERVAL - 1;
        assert!(
            opener.open(&records[0], &mut [0]).is_err(),
            "the old key still works"
        );
    }
}
