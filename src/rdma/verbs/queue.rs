//! A reliable queue pair as a [`Link`].
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use rdma_mummy_sys::{ibv_ack_cq_events, ibv_get_cq_event, ibv_req_notify_cq, ibv_wc_status};
use sideway::{
    ibverbs::{
        completion::{BasicCompletionQueue, CompletionChannel, CompletionQueue, PollCompletionQueueError},
        protection_domain::ProtectionDomain,
        queue_pair::{
            BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
            SetScatterGatherEntry, WorkRequestFlags,
        },
    },
    rdmacm::communication_manager::EventType,
};

use super::{
    events::Id,
    failed,
    mailbox::{CELLS, Mailbox},
};
use crate::process::report;
use crate::rdma::{
    error::{Error, Result},
    link::{Event, Link, MAX_WRITES, Write},
    wire::{MAX_LEN, Message},
};

/// The identifiers of work requests. A receive's is its cell.
const SEND: u64 = u64::MAX;
const WRITE: u64 = u64::MAX - 1;
/// The code for a pause of 0.64 ms before a message that found no receive is sent again.
const RNR_TIMER: u8 = 12;

/// A completion that the protocol has yet to see.
enum Arrival {
    /// The cell is posted again only once it has been read, which bounds what a peer can queue.
    Message {
        cell: usize,
        len: usize,
    },
    Written,
}

/// Fields drop in order, so the queue pair goes before the memory that it uses.
struct Objects {
    pair: BasicQueuePair,
    mailbox: Mailbox,
    completions: Arc<BasicCompletionQueue>,
    channel: Arc<CompletionChannel>,
}

pub(in crate::rdma) struct Queue {
    /// `None` once stopped.
    objects: Option<Objects>,
    domain: Arc<ProtectionDomain>,
    pub(super) id: Id,
    arrivals: VecDeque<Arrival>,
    /// The first failure. It is reported after the arrivals.
    failure: Option<Error>,
    /// How many messages have been posted, and how many of those have completed.
    sent: usize,
    acknowledged: usize,
    /// Whether the next completion will wake the channel.
    armed: bool,
    timeout: Duration,
}

impl Queue {
    /// A queue pair on the identifier's device, with its receives posted.
    pub(super) fn new(id: Id, timeout: Duration) -> Result<Self> {
        let unbound = || Error::NoDevice { cause: std::io::Error::other("none has this address") };
        let device = id.raw.get_device_context().ok_or_else(unbound)?;
        let domain = device.alloc_pd().map_err(failed("ibv_alloc_pd"))?;
        let channel = device.create_comp_channel().map_err(failed("ibv_create_comp_channel"))?;
        channel.set_nonblocking(true).map_err(failed("fcntl"))?;
        let (sends, receives) = ((MAX_WRITES + CELLS) as u32, CELLS as u32);
        let completions =
            device.create_cq_builder().setup_cqe(sends + receives).setup_comp_channel(&channel, 0).build();
        let completions = completions.map_err(failed("ibv_create_cq"))?;
        let mailbox = Mailbox::new(&domain)?;
        let pair = (domain.create_qp_builder().setup_max_send_wr(sends).setup_max_recv_wr(receives))
            .setup_send_cq(completions.clone())
            .setup_recv_cq(completions.clone())
            .build()
            .map_err(failed("ibv_create_qp"))?;
        let mut queue = Self {
            objects: Some(Objects { pair, mailbox, completions, channel }),
            domain,
            id,
            arrivals: VecDeque::new(),
            failure: None,
            sent: 0,
            acknowledged: 0,
            armed: false,
            timeout,
        };
        queue.enter(QueuePairState::Init)?;
        (0..CELLS).try_for_each(|cell| queue.post_receive(cell))?;
        Ok(queue)
    }

    pub(in crate::rdma) fn domain(&self) -> Arc<ProtectionDomain> {
        self.domain.clone()
    }

    fn objects(&mut self) -> Result<&mut Objects> {
        self.objects.as_mut().ok_or(Error::Ended)
    }

    pub(super) fn number(&mut self) -> Result<u32> {
        Ok(self.objects()?.pair.qp_number())
    }

    /// Moves the queue pair on, with the path that the connection manager has found.
    pub(super) fn enter(&mut self, state: QueuePairState) -> Result<()> {
        let mut attributes = self.id.raw.get_qp_attr(state).map_err(failed("rdma_init_qp_attr"))?;
        if state == QueuePairState::ReadyToReceive {
            attributes.setup_min_rnr_timer(RNR_TIMER);
        }
        self.objects()?.pair.modify(&attributes).map_err(failed("ibv_modify_qp"))
    }

    fn note(&mut self, result: Result<()>) {
        let flushed = matches!(self.failure, Some(Error::Completion { status: FLUSHED, .. }));
        if let Err(error) = result
            && (self.failure.is_none() || flushed && matches!(error, Error::Completion { .. }))
        {
            self.failure = Some(error);
        }
    }

    fn post_receive(&mut self, cell: usize) -> Result<()> {
        let Objects { pair, mailbox, .. } = self.objects()?;
        let mut batch = pair.start_post_recv();
        // SAFETY: the cell stays registered until the queue pair has gone.
        unsafe {
            batch.construct_wr(cell as u64).setup_sge(mailbox.lkey(), mailbox.address(cell), MAX_LEN as u32)
        };
        batch.post().map_err(failed("ibv_post_recv"))
    }

    fn post_message(&mut self, message: Message) -> Result<()> {
        if !self.wait_until(self.timeout, |queue| queue.sent - queue.acknowledged < CELLS) {
            return Err(Error::TimedOut { awaited: "the peer to take our messages", waited: self.timeout });
        }
        let (cell, bytes) = (CELLS + self.sent % CELLS, message.encode());
        let Objects { pair, mailbox, .. } = self.objects()?;
        mailbox.write(cell, &bytes);
        let mut batch = pair.start_post_send();
        let request = batch.construct_wr(SEND, WorkRequestFlags::Signaled).setup_send();
        // SAFETY: the cell stays registered until the queue pair has gone, and is not written
        // again before this request has completed.
        unsafe { request.setup_sge(mailbox.lkey(), mailbox.address(cell), bytes.len() as u32) };
        batch.post().map_err(failed("ibv_post_send"))?;
        self.sent += 1;
        Ok(())
    }

    fn post_write(&mut self, write: Write) -> Result<()> {
        let mut batch = self.objects()?.pair.start_post_send();
        let request = batch.construct_wr(WRITE, WorkRequestFlags::Signaled).setup_write(write.rkey, write.to);
        // SAFETY: `Link::write` has its caller keep the source registered until this completes.
        unsafe { request.setup_sge(write.lkey, write.from, write.len) };
        batch.post().map_err(failed("ibv_post_send"))
    }

    /// Empties the completion queue.
    fn reap(&mut self) -> Result<()> {
        let completions = self.objects()?.completions.clone();
        let batch = match completions.start_poll() {
            Err(PollCompletionQueueError::CompletionQueueEmpty) => return Ok(()),
            batch => batch.map_err(failed("ibv_poll_cq"))?,
        };
        for done in batch {
            match (done.status(), done.wr_id()) {
                (ibv_wc_status::IBV_WC_SUCCESS, SEND) => self.acknowledged += 1,
                (ibv_wc_status::IBV_WC_SUCCESS, WRITE) => self.arrivals.push_back(Arrival::Written),
                (ibv_wc_status::IBV_WC_SUCCESS, cell) => {
                    // A write with immediate data also takes a receive, and leaves its cell as it was.
                    let is_message = done.opcode() == rdma_mummy_sys::ibv_wc_opcode::IBV_WC_RECV;
                    let len = if is_message { MAX_LEN.min(done.byte_len() as usize) } else { 0 };
                    self.arrivals.push_back(Arrival::Message { cell: cell as usize, len });
                }
                (status, id) => self.note(Err(Error::Completion { status, meaning: meaning(status, id) })),
            }
        }
        Ok(())
    }

    /// Takes one step towards the next completion: asks to be woken by it, or sleeps.
    fn doze(&mut self, patience: Duration) -> Result<()> {
        let Some(Objects { completions, channel, .. }) = &self.objects else { return Err(Error::Ended) };
        if !self.armed {
            // SAFETY: the completion queue lives.
            let code = unsafe { ibv_req_notify_cq(completions.cq().as_ptr(), 0) };
            self.armed = code == 0;
            let refused = || failed("ibv_req_notify_cq")(std::io::Error::from_raw_os_error(code.abs()));
            return if self.armed { Ok(()) } else { Err(refused()) };
        }
        if self.id.sleep(&**channel, patience) {
            let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel lives and does not block, and an event names our own queue.
            unsafe {
                if ibv_get_cq_event(channel.comp_channel().as_ptr(), &mut queue, &mut context) == 0 {
                    ibv_ack_cq_events(queue, 1);
                    self.armed = false;
                    return Ok(());
                }
            }
        }
        match self.id.notice()? {
            None | Some((EventType::Established | EventType::AddressChange | EventType::TimewaitExit, _)) => {
                Ok(())
            }
            Some(_) => Err(Error::Disconnected),
        }
    }

    /// Whether `is_done` came true before a failure, and within `patience`.
    fn wait_until(&mut self, patience: Duration, is_done: fn(&Self) -> bool) -> bool {
        let started = Instant::now();
        while !is_done(self) {
            // This comes before the failure is looked at: a peer's last words precede its going.
            let reaped = self.reap();
            self.note(reaped);
            let left = patience.saturating_sub(started.elapsed());
            if is_done(self) || self.failure.is_some() || left.is_zero() {
                return is_done(self);
            }
            let dozed = self.doze(left);
            self.note(dozed);
        }
        true
    }
}

/// Nothing is posted after a failure: a message must not announce a write that was never made.
impl Link for Queue {
    fn send(&mut self, message: Message) {
        if self.failure.is_none() {
            let posted = self.post_message(message);
            self.note(posted);
        }
    }

    fn write(&mut self, write: Write) {
        if self.failure.is_none() {
            let posted = self.post_write(write);
            self.note(posted);
        }
    }

    fn next(&mut self, patience: Duration) -> Result<Option<Event>> {
        self.wait_until(patience, |queue| !queue.arrivals.is_empty());
        match self.arrivals.pop_front() {
            Some(Arrival::Written) => Ok(Some(Event::Written)),
            Some(Arrival::Message { cell, len }) => {
                let bytes = self.objects()?.mailbox.read(cell);
                let posted = self.post_receive(cell);
                self.note(posted);
                Message::decode(&bytes[..len]).map(|message| Some(Event::Message(message)))
            }
            None if self.failure.is_some() => Err(self.failure.replace(Error::Ended).unwrap_or(Error::Ended)),
            None => Ok(None),
        }
    }

    fn settle(&mut self, patience: Duration) {
        self.wait_until(patience, |queue| queue.acknowledged == queue.sent);
    }

    fn stop(&mut self) {
        let Some(mut objects) = self.objects.take() else { return };
        // Either can fail only if the peer or the device has gone, which stops the traffic too.
        _ = objects.pair.modify(QueuePairAttribute::new().setup_state(QueuePairState::Error));
        _ = self.id.raw.disconnect();
        // sideway asserts that destroying succeeds, which it does not on a device that was removed.
        if catch_unwind(AssertUnwindSafe(|| drop(objects))).is_err() {
            report(|| tracing::warn!("the queue pair could not be destroyed"));
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What follows any other error, for every request that was left.
const FLUSHED: u32 = ibv_wc_status::IBV_WC_WR_FLUSH_ERR;

fn meaning(status: u32, request: u64) -> &'static str {
    match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR | ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => {
            "the peer has gone or does not answer; check its process and the link"
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => {
            "the peer's NIC refused a write to its own grant; see the peer's messages"
        }
        // Soft-RoCE gives the second where a NIC gives the first.
        ibv_wc_status::IBV_WC_LOC_LEN_ERR | ibv_wc_status::IBV_WC_LOC_QP_OP_ERR if request < CELLS as u64 => {
            "the peer sent too long a message; check that it is gdr-window"
        }
        FLUSHED => {
            "the NIC stopped the queue pair, as it does if the peer writes outside its grants; check the peer"
        }
        ibv_wc_status::IBV_WC_LOC_PROT_ERR | ibv_wc_status::IBV_WC_REM_OP_ERR => {
            "a NIC could not reach registered memory; check the IOMMU and ACS settings, or use the staged mode"
        }
        _ => "see `ibv_wc_status` in verbs.h, and the kernel's log",
    }
}
