//! Where an agent listens, and which addresses it gives to its peers.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use super::metadata::MAX_ADDRESSES;
use crate::{
    device::nics,
    rdma::{
        address::Address,
        error::{Result, system},
    },
};

/// This machine's interfaces that are up, each with one of its addresses.
pub(super) struct Interfaces(Vec<(String, IpAddr)>);

impl Interfaces {
    pub fn of_this_machine() -> Result<Self> {
        let found = if_addrs::get_if_addrs().map_err(system("getifaddrs"))?;
        // Interfaces without a carrier, such as an unused bridge, are down or dormant.
        let is_up = |interface: &if_addrs::Interface| {
            use if_addrs::IfOperStatus::{Unknown, Up};
            matches!(interface.oper_status, Up | Unknown) && !interface.is_link_local()
        };
        let named = |interface: if_addrs::Interface| (interface.name.clone(), interface.ip());
        let usable = found.into_iter().filter(is_up).map(named).collect();
        Ok(Self::new(usable, &nics::interfaces(Path::new("/"))))
    }

    /// Puts IPv4 first, and within that the interfaces of RDMA devices, since a connection can use
    /// verbs only through those.
    fn new(mut found: Vec<(String, IpAddr)>, of_rdma_devices: &[String]) -> Self {
        found.sort_by_key(|(name, ip)| (ip.is_ipv6(), !of_rdma_devices.contains(name)));
        Self(found)
    }

    fn reachable_from_outside(&self) -> impl Iterator<Item = IpAddr> {
        self.0
            .iter()
            .map(|&(_, ip)| ip)
            .filter(|ip| !ip.is_loopback())
    }

    /// Returns where to listen. Any free port will do, unless `asked` names one.
    pub fn choose(&self, asked: Option<&str>) -> Result<Address> {
        let ip = match asked {
            None => match self.reachable_from_outside().next() {
                Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
                _ => Ipv4Addr::UNSPECIFIED.into(),
            },
            Some(text) => match self.0.iter().find(|(name, _)| name == text) {
                Some(&(_, ip)) => ip,
                None => return Address::parse(text, 0),
            },
        };
        Ok(SocketAddr::new(ip, 0).into())
    }

    /// Returns the addresses that peers are to try, in order.
    pub fn advertised(&self, bound: SocketAddr, asked: Option<&str>) -> Result<Vec<Address>> {
        if let Some(host) = asked {
            return Address::advertised(host, bound.port()).map(|address| vec![address]);
        }
        if !bound.ip().is_unspecified() {
            return Ok(vec![bound.into()]);
        }
        let mut ips: Vec<_> = self
            .reachable_from_outside()
            .filter(|ip| ip.is_ipv4() == bound.is_ipv4())
            .take(MAX_ADDRESSES)
            .collect();
        if ips.is_empty() {
            ips.push(match bound {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        let with_port = |ip| SocketAddr::new(ip, bound.port()).into();
        Ok(ips.into_iter().map(with_port).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns where an agent on such a machine listens, and what it advertises with port 9.
    fn outcome(machine: &[(&str, &str)], address: Option<&str>, advertise: Option<&str>) -> String {
        let found = machine
            .iter()
            .map(|(name, ip)| (name.to_string(), ip.parse().unwrap()));
        let interfaces = Interfaces::new(found.collect(), &["ib0".into()]);
        let chosen = interfaces.choose(address).unwrap();
        let bound = SocketAddr::new(chosen.resolve().unwrap()[0].ip(), 9);
        let advertised = interfaces.advertised(bound, advertise).unwrap();
        let advertised = Vec::from_iter(advertised.iter().map(Address::to_string));
        format!("{chosen} as {}", advertised.join(" "))
    }

    #[test]
    fn peers_get_the_addresses_that_they_can_reach_with_rdma_first() {
        let machine = [
            ("lo", "127.0.0.1"),
            ("eth0", "2001:db8::1"),
            ("eth0", "192.0.2.1"),
            ("ib0", "198.51.100.1"),
        ];
        for (interfaces, address, advertise, expected) in [
            (4, None, None, "0.0.0.0:0 as 198.51.100.1:9 192.0.2.1:9"),
            (2, None, None, "[::]:0 as [2001:db8::1]:9"),
            (1, None, None, "0.0.0.0:0 as 127.0.0.1:9"),
            (4, Some("eth0"), None, "192.0.2.1:0 as 192.0.2.1:9"),
            (4, Some("[::]:9"), None, "[::]:9 as [2001:db8::1]:9"),
            (4, None, Some("node7"), "0.0.0.0:0 as node7:9"),
            (4, None, Some("node7:80"), "0.0.0.0:0 as node7:80"),
        ] {
            assert_eq!(
                outcome(&machine[..interfaces], address, advertise),
                expected
            );
        }
    }
}
