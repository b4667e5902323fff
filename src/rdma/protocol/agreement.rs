//! What follows from the terms of two ends. Each end works it out for itself.

use super::wire::Terms;
use crate::rdma::{
    error::{Error, Result},
    settings::Transport,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Agreement {
    /// The transport to try first, and why.
    pub transport: Transport,
    pub reason: String,
    /// Whether TCP may take over if verbs fail.
    pub may_fall_back: bool,
    pub is_plaintext: bool,
    /// Whether letters may go over the control socket.
    pub has_mail: bool,
    pub sockets: usize,
    pub mtu: Option<u32>,
}

impl Agreement {
    pub fn new(sender: &Terms, receiver: &Terms) -> Result<Self> {
        if sender.is_endpoint != receiver.is_endpoint {
            let reason = "only one of the two ends is an endpoint; connect an endpoint to an endpoint, and a sender to a listener or a server";
            return Err(Error::invalid("peer", reason));
        }
        let insists = |who, transport| (transport, format!("the {who} insists on {transport}"));
        let lacks_rdma = "the receiver cannot use RDMA at this address";
        let (transport, reason) = match (sender.transport, receiver.transport) {
            (Some(first), Some(second)) if first != second => {
                let reason = format!("the sender insists on {first}, and the receiver on {second}");
                return Err(Error::NoTransport { reason });
            }
            (Some(transport), _) => insists("sender", transport),
            (_, Some(transport)) => insists("receiver", transport),
            _ if receiver.rdma_port == 0 => (Transport::Tcp, lacks_rdma.into()),
            _ => (Transport::Verbs, "both ends can use RDMA".into()),
        };
        if transport == Transport::Verbs && receiver.rdma_port == 0 {
            return Err(Error::NoTransport {
                reason: format!("{reason}, but {lacks_rdma}"),
            });
        }
        Ok(Self {
            transport,
            reason,
            may_fall_back: sender.transport.or(receiver.transport).is_none(),
            is_plaintext: sender.is_plaintext && receiver.is_plaintext,
            has_mail: sender.is_endpoint,
            sockets: sender.sockets.min(receiver.sockets).into(),
            mtu: [sender.mtu, receiver.mtu]
                .into_iter()
                .filter(|&mtu| mtu > 0)
                .min(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verbs_are_chosen_where_both_ends_can_use_them_and_neither_insists_on_tcp() {
        use Transport::{Tcp, Verbs};
        let terms = |transport, rdma_port| Terms {
            handshake_millis: 0,
            transport,
            is_plaintext: false,
            is_endpoint: false,
            sockets: 1,
            mtu: 0,
            rdma_port,
        };
        for (sender, receiver, port, expected) in [
            (None, None, 1, Some((Verbs, true))),
            (None, None, 0, Some((Tcp, true))),
            (Some(Tcp), None, 1, Some((Tcp, false))),
            (None, Some(Verbs), 1, Some((Verbs, false))),
            (Some(Verbs), None, 0, None),
            (Some(Tcp), Some(Verbs), 1, None),
        ] {
            let agreed = Agreement::new(&terms(sender, 0), &terms(receiver, port)).ok();
            assert_eq!(
                agreed.map(|agreed| (agreed.transport, agreed.may_fall_back)),
                expected
            );
        }
    }
}
