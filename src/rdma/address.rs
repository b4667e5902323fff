//! Addresses and host names as people type them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    str::FromStr,
};

use super::error::{Error, Result};

/// The port of librdmacm's own examples.
const DEFAULT_PORT: u16 = 7471;

/// A host and a port, such as `node7`, `node7:9000`, `192.0.2.1:0` or `[fe80::1%eth0]:7471`.
///
/// The host is any name or address that `getaddrinfo` accepts. The port is 7471 unless it is given,
/// and a listener with port 0 gets a free one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Whether it stands for any port or for every address, as only a listener's can.
    pub(super) fn is_wildcard(&self) -> bool {
        self.port == 0
            || self
                .host
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }

    /// Looks the host up, and returns at least one address.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let mut addresses = Vec::new();
        for address in found.map_err(|cause| Error::Resolve {
            name: self.host.clone(),
            cause,
        })? {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        Ok(addresses)
    }

    /// Reads the address at which peers are to reach a listener that has this port.
    pub(super) fn advertised(host: &str, port: u16) -> Result<Self> {
        let advertised = Self::parse(host, port)?;
        if advertised.is_wildcard() {
            let reason = format!("no peer can connect to {advertised}; name this machine");
            return Err(Error::invalid("advertised address", reason));
        }
        Ok(advertised)
    }

    /// Reads an address, whose port is `default_port` unless it names one.
    pub(super) fn parse(text: &str, default_port: u16) -> Result<Self> {
        let text = text.trim();
        let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) => (host, None),
            Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or("?"))),
            None => match text.split_once(':') {
                Some((host, port)) if !port.contains(':') => (host, Some(port)),
                // An IPv6 address has a port only if it is in brackets.
                _ => (text, None),
            },
        };
        let host = host.trim();
        let is_stray = |character: char| {
            character.is_whitespace() || character.is_control() || "/[]".contains(character)
        };
        match port.map_or(Ok(default_port), |port| port.trim().parse()) {
            Ok(port) if !host.is_empty() && !host.contains(is_stray) => Ok(Self {
                host: host.into(),
                port,
            }),
            _ => Err(Error::invalid(
                "address",
                format!(
                    "{text:?} is not a host name or IP address, with or without a port from 0 to 65535; try one such as node7:7471, or 0.0.0.0 to listen on every address"
                ),
            )),
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, DEFAULT_PORT)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V6(scoped) if scoped.scope_id() != 0 => {
                format!("{}%{}", scoped.ip(), scoped.scope_id())
            }
            _ => address.ip().to_string(),
        };
        Self {
            host,
            port: address.port(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_that_the_resolver_takes_gives_its_address() {
        for (text, expected) in [
            (" 127.0.0.1 ", "127.0.0.1:7471"),
            ("127.0.0.1 : 0", "127.0.0.1:0"),
            ("127.1:9", "127.0.0.1:9"),
            ("0x7F000001", "127.0.0.1:7471"),
            ("2130706433:9", "127.0.0.1:9"),
            ("LocalHost:9", "127.0.0.1:9"),
            ("::1", "[::1]:7471"),
            ("[::1]", "[::1]:7471"),
            ("FE80::1%lo", "[fe80::1%1]:7471"),
            ("[fe80::1%lo]:9", "[fe80::1%1]:9"),
        ] {
            let expected: SocketAddr = expected.parse().unwrap();
            assert!(
                text.parse::<Address>()
                    .unwrap()
                    .resolve()
                    .unwrap()
                    .contains(&expected),
                "{text}"
            );
            let address = Address::from(expected);
            assert_eq!(address.resolve().unwrap(), [expected]);
            assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        }
    }

    #[test]
    fn what_is_no_address_is_named() {
        for bad in [
            "",
            ":9",
            "node7:",
            "node7:65536",
            "node7:http",
            "rdma://node7",
            "node 7",
            "[::1]9",
            "[::1",
        ] {
            let error = bad.parse::<Address>().unwrap_err().to_string();
            assert!(
                error.contains(&format!("{bad:?} is not a host name")),
                "{error}"
            );
        }
    }
}
