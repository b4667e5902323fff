//! Moves the bytes of large requests, many at once.
//!
//! A *flow* is one request's bytes, in one direction. The receiving end grants its parts. The
//! sending end answers each grant in order, with writes and then a FILLED.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    task::Waker,
    time::Instant,
};

use super::turns::{FlowId, Turns};
use crate::{
    MIB,
    rdma::{
        error::{Error, Result},
        memory::{Cursor, Lender, Loan, Packed},
        protocol::{
            Machine, Mail, Write, out_of_turn,
            wire::{Body, MAX_OPEN_GRANTS, Message},
        },
    },
};

/// The most that one turn grants. Over TCP it gives every socket two chunks to send.
const MAX_GRANT: u64 = 16 * MIB;
/// No more is granted while this much is open. It keeps the wait of a short flow short.
const WINDOW: u64 = 4 * MAX_GRANT;
/// How many writes may be under way, and how much may wait to be posted.
const MAX_WRITES: usize = 64;

/// A flow whose memory the link no longer uses, and whether all of its bytes have moved.
pub(super) type Ended = (FlowId, bool);

struct Flow {
    cursor: Cursor,
    loans: usize,
    /// No more of a stopped flow is lent.
    is_stopped: bool,
}

/// The flows of one direction, and the parts of them that the link may be using.
struct Direction {
    /// Fields drop in order, so the loans go before their ring.
    loans: VecDeque<(FlowId, Loan)>,
    flows: HashMap<FlowId, Flow>,
    lender: Lender,
    ended: Vec<Ended>,
}

impl Direction {
    fn new(lender: Lender) -> Self {
        Self {
            loans: VecDeque::new(),
            flows: HashMap::new(),
            lender,
            ended: Vec::new(),
        }
    }

    fn begin(&mut self, id: FlowId, packed: Arc<Packed>) {
        let flow = Flow {
            cursor: Cursor::new(packed),
            loans: 0,
            is_stopped: false,
        };
        self.flows.insert(id, flow);
    }

    /// Returns how much of a flow has yet to be lent.
    fn left(&self, id: FlowId) -> u64 {
        let flow = self.flows.get(&id).filter(|flow| !flow.is_stopped);
        flow.map_or(0, |flow| flow.cursor.left())
    }

    fn lend(&mut self, id: FlowId, most: u64, waker: &Waker) -> Result<Option<&Loan>> {
        let Some(flow) = self.flows.get_mut(&id) else {
            return Ok(None);
        };
        let Some(loan) = self.lender.lend(&mut flow.cursor, most, waker)? else {
            return Ok(None);
        };
        flow.loans += 1;
        self.loans.push_back((id, loan));
        Ok(self.loans.back().map(|(_, loan)| loan))
    }

    fn stop(&mut self, id: FlowId) {
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.is_stopped = true;
            self.end_if_idle(id);
        }
    }

    fn give_back_oldest(&mut self) {
        if let Some((id, loan)) = self.loans.pop_front() {
            self.lender.give_back(loan);
            self.flows.entry(id).and_modify(|flow| flow.loans -= 1);
            self.end_if_idle(id);
        }
    }

    fn end_if_idle(&mut self, id: FlowId) {
        if self.left(id) == 0
            && self.flows.get(&id).is_some_and(|flow| flow.loans == 0)
            && let Some(flow) = self.flows.remove(&id)
        {
            self.ended.push((id, !flow.is_stopped));
        }
    }
}

/// What is left of one of the peer's grants.
struct Grant {
    id: FlowId,
    len: u64,
    address: u64,
    rkey: u32,
}

pub(super) struct Flows {
    outbound: Direction,
    /// The peer's grants that have no FILLED yet.
    grants: VecDeque<Grant>,
    inbound: Direction,
    turns: Turns,
}

impl Flows {
    pub fn new([sending, receiving]: [Lender; 2]) -> Self {
        Self {
            outbound: Direction::new(sending),
            grants: VecDeque::new(),
            inbound: Direction::new(receiving),
            turns: Turns::default(),
        }
    }

    pub fn send(&mut self, id: FlowId, packed: Arc<Packed>) {
        self.outbound.begin(id, packed);
    }

    pub fn receive(&mut self, id: FlowId, packed: Arc<Packed>) {
        self.turns.add(id, packed.len());
        self.inbound.begin(id, packed);
    }

    /// Lends no more of a flow. It ends once its parts that are under way have come back.
    pub fn stop(&mut self, id: FlowId) {
        self.outbound.stop(id);
        self.inbound.stop(id);
    }

    pub fn next_ended(&mut self) -> Option<Ended> {
        self.outbound
            .ended
            .pop()
            .or_else(|| self.inbound.ended.pop())
    }

    /// Grants as much as the window has room for.
    pub fn grant(&mut self, mail: &mut Mail, waker: &Waker) -> Result<()> {
        while let Some(id) = self.turns.next(|id| self.inbound.left(id) > 0) {
            let open = &self.inbound.loans;
            if open.len() == MAX_OPEN_GRANTS
                || open.iter().map(|(_, loan)| loan.part.len).sum::<u64>() >= WINDOW
            {
                break;
            }
            let Some(&Loan { part, .. }) = self.inbound.lend(id, MAX_GRANT, waker)? else {
                break;
            };
            let (FlowId::Ours(number) | FlowId::Theirs(number)) = id;
            let grant = Body::Grant {
                is_read: id == FlowId::Ours(number),
                len: part.len,
                address: part.address,
                rkey: part.rkey,
            };
            mail.send(number, grant);
            self.turns.take(part.len);
        }
        Ok(())
    }

    /// Takes the peer's word that it has finished with our oldest grant.
    pub fn handle_filled(&mut self, is_void: bool) -> Result<()> {
        let Direction {
            loans,
            flows,
            lender,
            ..
        } = &mut self.inbound;
        let (id, loan) = loans
            .front()
            .ok_or_else(|| out_of_turn(Message::Filled { is_void }))?;
        if let Some(flow) = flows.get_mut(id) {
            flow.is_stopped |= is_void;
            if !flow.is_stopped {
                lender.settle(loan, &flow.cursor)?;
            }
        }
        self.inbound.give_back_oldest();
        Ok(())
    }

    pub fn handle_grant(&mut self, id: FlowId, len: u64, address: u64, rkey: u32) -> Result<()> {
        if len == 0 || address.checked_add(len).is_none() || self.grants.len() == MAX_OPEN_GRANTS {
            return Err(Error::protocol(format!(
                "a grant of {len} bytes at {address:#x} is empty, wraps round, or is one too many"
            )));
        }
        self.grants.push_back(Grant {
            id,
            len,
            address,
            rkey,
        });
        Ok(())
    }

    /// Queues the writes for as many of the peer's grants as it can. None is longer than
    /// `max_write_len`.
    pub fn write(
        &mut self,
        machine: &mut Machine,
        max_write_len: u32,
        waker: &Waker,
    ) -> Result<()> {
        while let Some(grant) = self.grants.front_mut()
            && self.outbound.loans.len().max(machine.outbox().len()) < MAX_WRITES
        {
            let flow = self
                .outbound
                .flows
                .get(&grant.id)
                .filter(|flow| !flow.is_stopped);
            let is_void = flow.is_none();
            if flow.is_some_and(|flow| flow.cursor.left() < grant.len) {
                return Err(Error::protocol("it grants more than a request has"));
            }
            if !is_void {
                let most = grant.len.min(max_write_len.into());
                let Some(&Loan { part, .. }) = self.outbound.lend(grant.id, most, waker)? else {
                    break;
                };
                machine.sending.write(Write {
                    from: part.address,
                    lkey: part.lkey,
                    to: grant.address,
                    rkey: grant.rkey,
                    len: part.len as u32,
                });
                grant.address += part.len;
                grant.len -= part.len;
            }
            if is_void || grant.len == 0 {
                machine.send(Message::Filled { is_void });
                self.grants.pop_front();
            }
        }
        Ok(())
    }

    /// Takes the completion of the oldest write.
    pub fn handle_written(&mut self) {
        self.outbound.give_back_oldest();
    }

    /// Lets go of what has been idle for long, and returns when to call it again.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        let due =
            [&mut self.outbound, &mut self.inbound].map(|direction| direction.lender.tidy(now));
        due.into_iter().flatten().min()
    }
}
