//! The TCP transport, which does in software what a NIC does.
//!
//! One *control socket* carries the messages, the letters, the small writes, and the announcement
//! of each large write. A large write is cut into *pieces*, and each goes over whichever *data
//! socket* is free. A message is held back until the pieces that were announced before it have
//! landed, and a letter is not.
//!
//! The connection's own thread serves the control socket, so a small write wakes no other thread.
//! Each data socket has threads of its own while it is in use.

mod blocking;
mod crowd;
mod data;
mod link;
mod pieces;
mod quota;
mod regions;

use std::sync::Arc;

pub(super) use self::quota::SocketQuota;
pub(crate) use self::regions::{Region, Regions, Sink, Source, Storage, in_chunks, through_chunk};
use self::{data::DataSockets, link::TcpLink};
use super::{
    link::{ConnectionInfo, NewLink, Reach},
    socket::SealedSocket,
};
use crate::rdma::{error::Result, protocol::Agreement, settings::Transport};

pub(super) fn new_link(
    control: SealedSocket,
    mut data: Vec<SealedSocket>,
    agreement: Agreement,
    quota: SocketQuota,
) -> Result<NewLink> {
    let info = ConnectionInfo {
        local: control.socket.local,
        peer: control.socket.peer,
        nic: String::new(),
        transport: Transport::Tcp,
        reason: agreement.reason,
        is_encrypted: !agreement.is_plaintext,
        sockets: data.len(),
    };
    // A firewall may forget a socket that has been silent for long.
    for sealed in &mut data {
        sealed.socket.keep_alive(control.socket.patience)?;
    }
    let data = DataSockets::new(data, info.is_encrypted, quota)?;
    let regions = Regions::new(Arc::clone(&data));
    let link = TcpLink::new(control, data, regions.clone(), info.is_encrypted);
    Ok(NewLink {
        link: Box::new(link),
        reach: Reach::Copying(regions),
        info,
    })
}
