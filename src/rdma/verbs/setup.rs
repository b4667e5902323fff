//! The connection manager's steps, from an address to a connected queue pair.

use std::{net::SocketAddr, time::Duration};

use sideway::{
    ibverbs::queue_pair::QueuePairState,
    rdmacm::communication_manager::{ConnectionParameter, EventType},
};

use super::{
    events::{BACKLOG, CmId},
    failed,
    queue_pair::QueuePairLink,
    system_cause,
};
use crate::rdma::error::{Error, Result};

/// The kernel takes its timeouts as 32-bit milliseconds, and an address resolves quickly or never.
const MAX_RESOLVE: Duration = Duration::from_secs(60);

/// What the peer must know of the queue pair.
fn parameters(queue: &mut QueuePairLink) -> Result<ConnectionParameter> {
    let mut parameters = ConnectionParameter::default();
    parameters.setup_qp_number(queue.number()?);
    Ok(parameters)
}

fn make_ready(queue: &mut QueuePairLink) -> Result<()> {
    [QueuePairState::Init, QueuePairState::ReadyToReceive, QueuePairState::ReadyToSend]
        .into_iter()
        .try_for_each(|state| queue.modify_to(state))
}

pub(in crate::rdma) fn connect(address: SocketAddr, timeout: Duration) -> Result<QueuePairLink> {
    let refused = |reason| Error::Connect { address, reason };
    let expect = |id: &CmId, wanted: EventType| match id.wait(timeout, CmId::next_event)? {
        Some((event, _)) if event == wanted => Ok(()),
        Some((EventType::Rejected, _)) => Err(refused("nothing listens there, or it turned us away".into())),
        Some((EventType::AddressError | EventType::RouteError, status)) => {
            let cause = std::io::Error::from_raw_os_error(status.saturating_abs());
            Err(refused(format!("no RDMA device has a route to it: {cause}")))
        }
        Some((EventType::Unreachable, _)) => Err(refused("it does not answer".into())),
        Some((event, status)) => Err(refused(format!("librdmacm reports {event:?}, with status {status}"))),
        None => Err(refused(format!("no answer came in {timeout:.1?}"))),
    };
    let id = CmId::new()?;
    let resolved = id.raw.resolve_addr(None, address, timeout.min(MAX_RESOLVE));
    resolved
        .map_err(|error| refused(format!("no RDMA device has a route to it: {}", system_cause(&error))))?;
    expect(&id, EventType::AddressResolved)?;
    id.raw.resolve_route(timeout.min(MAX_RESOLVE)).map_err(failed("rdma_resolve_route"))?;
    expect(&id, EventType::RouteResolved)?;
    let mut queue = QueuePairLink::new(id, timeout)?;
    let parameters = parameters(&mut queue)?;
    queue.id.raw.connect(parameters).map_err(failed("rdma_connect"))?;
    expect(&queue.id, EventType::ConnectResponse)?;
    make_ready(&mut queue)?;
    queue.id.raw.establish().map_err(failed("rdma_establish"))?;
    Ok(queue)
}

/// A listening address.
pub(in crate::rdma) struct ListeningId(CmId);

impl ListeningId {
    pub(in crate::rdma) fn bind(address: SocketAddr) -> Result<Self> {
        let refused = |error: &dyn std::error::Error| Error::Listen { address, cause: system_cause(error) };
        let id = CmId::new()?;
        id.raw.bind_addr(address).map_err(|error| refused(&error))?;
        id.raw.listen(BACKLOG as i32).map_err(|error| refused(&error))?;
        Ok(Self(id))
    }

    pub(in crate::rdma) fn accept(&self, max_wait: Duration, timeout: Duration) -> Result<QueuePairLink> {
        let request = self.0.wait(max_wait, CmId::request)?;
        let request = request.ok_or(Error::TimedOut { awaited: "a sender to connect", waited: max_wait })?;
        if request.next_event()?.is_some() {
            return Err(Error::Disconnected);
        }
        let mut queue = QueuePairLink::new(request, timeout)?;
        make_ready(&mut queue)?;
        let parameters = parameters(&mut queue)?;
        queue.id.raw.accept(parameters).map_err(failed("rdma_accept"))?;
        match queue.id.wait(timeout, CmId::next_event)? {
            Some((EventType::Established, _)) => Ok(queue),
            Some(_) => Err(Error::Disconnected),
            None => Err(Error::TimedOut { awaited: "the sender to finish connecting", waited: timeout }),
        }
    }
}
