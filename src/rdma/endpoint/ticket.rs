//! An endpoint's address together with a secret, as one string.

use crate::rdma::{
    address::Address,
    error::{Error, Result},
    key::Key,
};

const PREFIX: &str = "gdrw1:";

pub(super) fn write(secret: &[u8; 32], address: &Address) -> String {
    format!("{PREFIX}{}@{address}", hex::encode(secret))
}

/// Reads a ticket or a plain address. Only a ticket has a key. No error quotes a secret.
pub(super) fn read(text: &str) -> Result<(Address, Option<Key>)> {
    let text = text.trim();
    let has_prefix = |text: &str| {
        text.get(..PREFIX.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
    };
    // No label of a host's name is as long as a secret.
    let has_secret = text
        .split(|character: char| !character.is_ascii_hexdigit())
        .any(|digits| digits.len() >= 64);
    // A host may have the prefix's name, but no port has more than five digits.
    let is_ticket =
        has_secret || text.contains('@') || has_prefix(text) && text.len() > PREFIX.len() + 5;
    if !is_ticket {
        return Ok((text.parse()?, None));
    }
    let parse = || {
        let (digits, address) = text
            .get(PREFIX.len()..)
            .filter(|_| has_prefix(text))?
            .split_once('@')?;
        let mut secret = [0; 32];
        hex::decode_to_slice(digits, &mut secret).ok()?;
        let address = Address::parse(address, 0)
            .ok()
            .filter(|address| !address.is_wildcard())?;
        Some((address, secret))
    };
    let (address, secret) = parse().ok_or_else(|| {
        let reason = "it is damaged or cut short; pass all of the endpoint's ticket, with no quotes around it";
        Error::invalid("ticket", reason)
    })?;
    Ok((address, Some(Key::of_ticket(&secret)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_read_as_people_paste_it_and_a_damaged_one_is_never_quoted() {
        let address: Address = "[::1]:9".parse().unwrap();
        let ticket = write(&[0xAB; 32], &address);
        for text in [&ticket, &format!(" {}\r\n", ticket.to_uppercase())] {
            let (found, key) = read(text).unwrap();
            assert_eq!(found, address);
            assert_eq!(
                key.unwrap().secret(),
                Key::new(&[0xAB; 32]).unwrap().secret()
            );
        }
        let cut = (12..ticket.len()).map(|len| ticket[..len].to_owned());
        for text in cut.chain([
            ticket[3..].into(),
            format!("{ticket:?}"),
            ticket.replace('@', " "),
        ]) {
            let error = read(&text).unwrap_err().to_string();
            assert!(
                error.contains("cut short") && !error.contains("abab"),
                "{error}"
            );
        }
        assert!(read("gdrw1:9000").unwrap().1.is_none());
    }
}
