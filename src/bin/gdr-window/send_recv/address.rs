//! Addresses and host names as people type them.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};

/// The port of librdmacm's own examples.
const DEFAULT_PORT: u16 = 7471;

pub fn parse_ip(text: &str) -> Result<IpAddr, &'static str> {
    let ip = text.trim().trim_matches(['[', ']']).parse();
    ip.map_err(|_| "give the numeric IP address of an RDMA device, with no port, such as 192.0.2.2")
}

pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = || parse_ip(text).map(|ip| SocketAddr::new(ip, DEFAULT_PORT));
    text.trim().parse().or_else(|_| bare()).ok().filter(|address| address.port() != 0).ok_or(
        "give the numeric IP address of an RDMA device, with or without a port from 1 to 65535, such as 192.0.2.1:7471",
    )
}

/// Where to connect.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Address(SocketAddr),
    Name(String, u16),
}

pub fn parse_destination(text: &str) -> Result<Destination, &'static str> {
    let named = || {
        let (name, port) = match text.trim().split_once(':') {
            Some((name, port)) => (name, port.parse().ok().filter(|&port| port != 0)?),
            None => (text.trim(), DEFAULT_PORT),
        };
        // The resolver would take a mistyped address, such as 192.0.2, for another machine's.
        let is_name = name.contains(|c: char| c.is_ascii_alphabetic())
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        is_name.then(|| Destination::Name(name.into(), port))
    };
    parse_address(text).ok().map(Destination::Address).or_else(named).ok_or(
        "give the host name or IP address of an RDMA device, with or without a port from 1 to 65535, such as node7:7471",
    )
}

impl Destination {
    /// Returns the addresses to try, of which there is at least one. Of a name's, it keeps those
    /// that `source` can reach.
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    pub fn resolve(&self, source: Option<IpAddr>) -> Result<Vec<SocketAddr>> {
        let (name, port) = match self {
            Self::Address(address) => return Ok(vec![*address]),
            Self::Name(name, port) => (name.as_str(), *port),
        };
        let found = (name, port)
            .to_socket_addrs()
            .with_context(|| format!("cannot find the host {name:?}"))?;
        let mut found: Vec<_> = found
            .filter(|address| source.is_none_or(|source| source.is_ipv4() == address.is_ipv4()))
            .collect();
        found.dedup();
        ensure!(
            !found.is_empty(),
            "{name:?} has no address of the same IP version as --source"
        );
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_taken_as_people_type_them() {
        let address = |text| parse_address(text).ok().map(|address| address.to_string());
        assert_eq!(address(" 192.0.2.1 ").as_deref(), Some("192.0.2.1:7471"));
        assert_eq!(address("192.0.2.1:9").as_deref(), Some("192.0.2.1:9"));
        assert_eq!(
            address("[2001:db8::1]").as_deref(),
            Some("[2001:db8::1]:7471")
        );
        for bad in ["", "node7", ":7471", "192.0.2.1:0", "192.0.2.1:65536"] {
            assert_eq!(address(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_mistyped_address_is_no_host_name() {
        assert_eq!(
            parse_destination(" Node7-ib "),
            Ok(Destination::Name("Node7-ib".into(), 7471))
        );
        assert_eq!(
            parse_destination("7.example:9"),
            Ok(Destination::Name("7.example".into(), 9))
        );
        assert_eq!(
            parse_destination("::1"),
            parse_address("[::1]:7471").map(Destination::Address)
        );
        for bad in [
            "",
            ":9",
            "192.0.2",
            "192.0.2.256",
            "7471",
            "node7:0",
            "node7:",
            "rdma://node7",
            "node 7",
        ] {
            assert!(parse_destination(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_name_gives_the_addresses_that_suit_the_source() {
        let found = parse_destination("LocalHost:9")
            .unwrap()
            .resolve(Some([192, 0, 2, 2].into()))
            .unwrap();
        assert_eq!(found, [SocketAddr::from(([127, 0, 0, 1], 9))]);
    }
}
