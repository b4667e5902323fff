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
    events::CmId,
    failed,
    messages::{BUFFERS, MessageBuffers},
};
use crate::process::report;
use crate::rdma::{
    error::{Error, Result},
    link::{Event, Link, MAX_WRITES, Write},
    wire::{MAX_LEN, Message},
};

/// The identifiers of work requests. That of a receive is the index of its buffer.
const SEND: u64 = u64::MAX;
const WRITE: u64 = u64::MAX - 1;
/// The code for a pause of 0.64 ms before a message that found no receive is sent again.
const RNR_TIMER: u8 = 12;

/// A completion that the protocol has yet to see.
enum Completed {
    /// The buffer is posted again only once it has been read, which bounds what a peer can queue.
    Message {
        buffer: usize,
        len: usize,
    },
    Written,
}

/// Fields drop in order, so the queue pair goes before the memory that it uses.
struct Resources {
    pair: BasicQueuePair,
    messages: MessageBuffers,
    completions: Arc<BasicCompletionQueue>,
    channel: Arc<CompletionChannel>,
}

pub(in crate::rdma) struct QueuePairLink {
    /// `None` once stopped.
    resources: Option<Resources>,
    domain: Arc<ProtectionDomain>,
    pub(super) id: CmId,
    completed: VecDeque<Completed>,
    /// The first failure. It is reported after the completions that came before it.
    failure: Option<Error>,
    /// How many messages have been posted, and how many of those have completed.
    sent: usize,
    acknowledged: usize,
    /// Whether the next completion will wake the channel.
    armed: bool,
    timeout: Duration,
}

impl QueuePairLink {
    /// A queue pair on the identifier's device, with its receives posted.
    pub(super) fn new(id: CmId, timeout: Duration) -> Result<Self> {
        let unbound = || Error::NoDevice { cause: std::io::Error::other("none has this address") };
        let device = id.raw.get_device_context().ok_or_else(unbound)?;
        let domain = device.alloc_pd().map_err(failed("ibv_alloc_pd"))?;
        let channel = device.create_comp_channel().map_err(failed("ibv_create_comp_channel"))?;
        channel.set_nonblocking(true).map_err(failed("fcntl"))?;
        let (sends, receives) = ((MAX_WRITES + BUFFERS) as u32, BUFFERS as u32);
        let completions =
            device.create_cq_builder().setup_cqe(sends + receives).setup_comp_channel(&channel, 0).build();
        let completions = completions.map_err(failed("ibv_create_cq"))?;
        let messages = MessageBuffers::new(&domain)?;
        let pair = (domain.create_qp_builder().setup_max_send_wr(sends).setup_max_recv_wr(receives))
            .setup_send_cq(completions.clone())
            .setup_recv_cq(completions.clone())
            .build()
            .map_err(failed("ibv_create_qp"))?;
        let mut queue = Self {
            resources: Some(Resources { pair, messages, completions, channel }),
            domain,
            id,
            completed: VecDeque::new(),
            failure: None,
            sent: 0,
            acknowledged: 0,
            armed: false,
            timeout,
        };
        queue.modify_to(QueuePairState::Init)?;
        (0..BUFFERS).try_for_each(|buffer| queue.post_receive(buffer))?;
        Ok(queue)
    }

    pub(in crate::rdma) fn domain(&self) -> Arc<ProtectionDomain> {
        self.domain.clone()
    }

    fn resources(&mut self) -> Result<&mut Resources> {
        self.resources.as_mut().ok_or(Error::Ended)
    }

    pub(super) fn number(&mut self) -> Result<u32> {
        Ok(self.resources()?.pair.qp_number())
    }

    /// Moves the queue pair to its next state, with the path that the connection manager has found.
    pub(super) fn modify_to(&mut self, state: QueuePairState) -> Result<()> {
        let mut attributes = self.id.raw.get_qp_attr(state).map_err(failed("rdma_init_qp_attr"))?;
        if state == QueuePairState::ReadyToReceive {
            attributes.setup_min_rnr_timer(RNR_TIMER);
        }
        self.resources()?.pair.modify(&attributes).map_err(failed("ibv_modify_qp"))
    }

    fn record_failure(&mut self, result: Result<()>) {
        let flushed = matches!(self.failure, Some(Error::Completion { status: FLUSHED, .. }));
        if let Err(error) = result
            && (self.failure.is_none() || flushed && matches!(error, Error::Completion { .. }))
        {
            self.failure = Some(error);
        }
    }

    fn post_receive(&mut self, buffer: usize) -> Result<()> {
        let Resources { pair, messages, .. } = self.resources()?;
        let mut batch = pair.start_post_recv();
        // SAFETY: the buffer stays registered until the queue pair has gone.
        unsafe {
            batch.construct_wr(buffer as u64).setup_sge(
                messages.lkey(),
                messages.address(buffer),
                MAX_LEN as u32,
            )
        };
        batch.post().map_err(failed("ibv_post_recv"))
    }

    fn post_message(&mut self, message: Message) -> Result<()> {
        if !self.wait_until(self.timeout, |queue| queue.sent - queue.acknowledged < BUFFERS) {
            return Err(Error::TimedOut { awaited: "the peer to take our messages", waited: self.timeout });
        }
        let (buffer, bytes) = (BUFFERS + self.sent % BUFFERS, message.encode());
        let Resources { pair, messages, .. } = self.resources()?;
        messages.write(buffer, &bytes);
        let mut batch = pair.start_post_send();
        let request = batch.construct_wr(SEND, WorkRequestFlags::Signaled).setup_send();
        // SAFETY: the buffer stays registered until the queue pair has gone, and is not written
        // again before this request has completed.
        unsafe { request.setup_sge(messages.lkey(), messages.address(buffer), bytes.len() as u32) };
        batch.post().map_err(failed("ibv_post_send"))?;
        self.sent += 1;
        Ok(())
    }

    fn post_write(&mut self, write: Write) -> Result<()> {
        let mut batch = self.resources()?.pair.start_post_send();
        let request = batch.construct_wr(WRITE, WorkRequestFlags::Signaled).setup_write(write.rkey, write.to);
        // SAFETY: `Link::write` has its caller keep the source registered until this completes.
        unsafe { request.setup_sge(write.lkey, write.from, write.len) };
        batch.post().map_err(failed("ibv_post_send"))
    }

    /// Empties the completion queue.
    fn reap(&mut self) -> Result<()> {
        let completions = self.resources()?.completions.clone();
        let batch = match completions.start_poll() {
            Err(PollCompletionQueueError::CompletionQueueEmpty) => return Ok(()),
            batch => batch.map_err(failed("ibv_poll_cq"))?,
        };
        for done in batch {
            match (done.status(), done.wr_id()) {
                (ibv_wc_status::IBV_WC_SUCCESS, SEND) => self.acknowledged += 1,
                (ibv_wc_status::IBV_WC_SUCCESS, WRITE) => self.completed.push_back(Completed::Written),
                (ibv_wc_status::IBV_WC_SUCCESS, buffer) => {
                    // A write with immediate data also takes a receive, and leaves its buffer as it was.
                    let is_message = done.opcode() == rdma_mummy_sys::ibv_wc_opcode::IBV_WC_RECV;
                    let len = if is_message { MAX_LEN.min(done.byte_len() as usize) } else { 0 };
                    self.completed.push_back(Completed::Message { buffer: buffer as usize, len });
                }
                (status, id) => self
                    .record_failure(Err(Error::Completion { status, meaning: status_meaning(status, id) })),
            }
        }
        Ok(())
    }

    /// Asks to be woken by the next completion, or sleeps if that has been asked already.
    fn await_completion(&mut self, max_wait: Duration) -> Result<()> {
        let Some(Resources { completions, channel, .. }) = &self.resources else { return Err(Error::Ended) };
        if !self.armed {
            // SAFETY: the completion queue lives.
            let code = unsafe { ibv_req_notify_cq(completions.cq().as_ptr(), 0) };
            self.armed = code == 0;
            let refused = || failed("ibv_req_notify_cq")(std::io::Error::from_raw_os_error(code.abs()));
            return if self.armed { Ok(()) } else { Err(refused()) };
        }
        if self.id.sleep(&**channel, max_wait) {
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
        match self.id.next_event()? {
            None | Some((EventType::Established | EventType::AddressChange | EventType::TimewaitExit, _)) => {
                Ok(())
            }
            Some(_) => Err(Error::Disconnected),
        }
    }

    /// Whether `is_done` came true before a failure, and within `max_wait`.
    fn wait_until(&mut self, max_wait: Duration, is_done: fn(&Self) -> bool) -> bool {
        let started = Instant::now();
        while !is_done(self) {
            // Drain completions first: the peer's BYE may precede the disconnect.
            let reaped = self.reap();
            self.record_failure(reaped);
            let left = max_wait.saturating_sub(started.elapsed());
            if is_done(self) || self.failure.is_some() || left.is_zero() {
                return is_done(self);
            }
            let waited = self.await_completion(left);
            self.record_failure(waited);
        }
        true
    }
}

/// Nothing is posted after a failure: a message must not announce a write that was never made.
impl Link for QueuePairLink {
    fn send(&mut self, message: Message) {
        if self.failure.is_none() {
            let posted = self.post_message(message);
            self.record_failure(posted);
        }
    }

    fn write(&mut self, write: Write) {
        if self.failure.is_none() {
            let posted = self.post_write(write);
            self.record_failure(posted);
        }
    }

    fn next(&mut self, max_wait: Duration) -> Result<Option<Event>> {
        self.wait_until(max_wait, |queue| !queue.completed.is_empty());
        match self.completed.pop_front() {
            Some(Completed::Written) => Ok(Some(Event::Written)),
            Some(Completed::Message { buffer, len }) => {
                let bytes = self.resources()?.messages.read(buffer);
                let posted = self.post_receive(buffer);
                self.record_failure(posted);
                Message::decode(&bytes[..len]).map(|message| Some(Event::Message(message)))
            }
            None if self.failure.is_some() => Err(self.failure.replace(Error::Ended).unwrap_or(Error::Ended)),
            None => Ok(None),
        }
    }

    fn drain(&mut self, max_wait: Duration) {
        self.wait_until(max_wait, |queue| queue.acknowledged == queue.sent);
    }

    fn stop(&mut self) {
        let Some(mut resources) = self.resources.take() else { return };
        // Either can fail only if the peer or the device has gone, which stops the traffic too.
        _ = resources.pair.modify(QueuePairAttribute::new().setup_state(QueuePairState::Error));
        _ = self.id.raw.disconnect();
        // sideway asserts that destroying succeeds, which it does not on a device that was removed.
        if catch_unwind(AssertUnwindSafe(|| drop(resources))).is_err() {
            report(|| tracing::warn!("the queue pair could not be destroyed"));
        }
    }
}

impl Drop for QueuePairLink {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The status of every request that is still queued after another one has failed.
const FLUSHED: u32 = ibv_wc_status::IBV_WC_WR_FLUSH_ERR;

fn status_meaning(status: u32, request: u64) -> &'static str {
    match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR | ibv_wc_status::IBV_WC_RNR_RETRY_EXC_ERR => {
            "the peer has gone or does not answer; check its process and the link"
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => {
            "the peer's NIC refused a write to its own grant; see the peer's messages"
        }
        // Soft-RoCE gives the second where a NIC gives the first.
        ibv_wc_status::IBV_WC_LOC_LEN_ERR | ibv_wc_status::IBV_WC_LOC_QP_OP_ERR
            if request < BUFFERS as u64 =>
        {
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
