//! What agents tell each other. Metadata is handed to anyone who asks, so it holds no secret.

use std::fmt;

use super::error::{Error, Result};
use crate::rdma::{address::Address, key, limits};

const FORMAT: &str = "GDRW1";
pub(super) const MAX_ADDRESSES: usize = 16;

/// Says how to reach one agent. Its text is the format, the identity and the addresses, with spaces
/// between them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Metadata {
    /// A random name that the agent exposes, and with which all of its other names begin. So
    /// another agent that later has its address is never mistaken for it.
    pub identity: String,
    pub addresses: Vec<Address>,
}

impl Metadata {
    pub fn new(addresses: Vec<Address>) -> Result<Self> {
        Ok(Self {
            identity: hex::encode(&key::random()?[..12]),
            addresses,
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let mut words = str::from_utf8(bytes).ok()?.split(' ');
            words.next().filter(|&format| format == FORMAT)?;
            let identity = words.next()?.into();
            let address = |word| Address::parse(word, 0).ok().filter(|to| !to.is_wildcard());
            let addresses: Vec<_> = words.map(address).collect::<Option<_>>()?;
            (1..=MAX_ADDRESSES)
                .contains(&addresses.len())
                .then_some(Self {
                    identity,
                    addresses,
                })
        };
        let reason = "it is damaged, or from another release; run the same one at both ends";
        parse().ok_or_else(|| Error::invalid("metadata", reason))
    }
}

impl fmt::Display for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{FORMAT} {}", self.identity)?;
        self.addresses
            .iter()
            .try_for_each(|address| write!(f, " {address}"))
    }
}

/// Puts the sender's name before a message, since the receiver may never have had its metadata.
pub(super) fn sign(sender: &str, message: &[u8]) -> Result<Vec<u8>> {
    let header = [&(sender.len() as u16).to_le_bytes(), sender.as_bytes()].concat();
    let limit = limits::MESSAGE_LEN - header.len();
    if message.len() > limit {
        let reason = format!("it has {} bytes, and the limit is {limit}", message.len());
        return Err(Error::invalid("notification", reason));
    }
    Ok([&header, message].concat())
}

/// Returns the sender's name and its message.
pub(super) fn read_signed(bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (sender, message) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
    Some((str::from_utf8(sender).ok()?.into(), message.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_read_back_and_anything_else_is_refused() {
        let addresses = ["192.0.2.1:9", "[::1]:9", "node7:9"].map(|text| text.parse().unwrap());
        let metadata = Metadata::new(addresses.into()).unwrap();
        assert_eq!(
            Metadata::parse(metadata.to_string().as_bytes()).unwrap(),
            metadata
        );
        let too_many = format!("GDRW1 a{}", " node7:9".repeat(MAX_ADDRESSES + 1));
        for bad in [
            "",
            "GDRW1 a",
            "GDRW2 a node7:9",
            "GDRW1 a node7",
            "GDRW1 a 0.0.0.0:9",
            &too_many,
        ] {
            assert!(Metadata::parse(bad.as_bytes()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_message_keeps_its_sender_and_every_byte() {
        let signed = sign("décode", b"\0\xff").unwrap();
        assert_eq!(
            read_signed(&signed),
            Some(("décode".into(), b"\0\xff".into()))
        );
        assert!((0..9).all(|len| read_signed(&signed[..len]).is_none()));
    }
}
