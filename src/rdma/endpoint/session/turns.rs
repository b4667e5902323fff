//! Which inbound flow gets the next grant.
//!
//! Half of the bytes go to the shortest flow, so a short request does not wait behind long ones.
//! The other half go to all flows in turn, so none starves.

use std::collections::{BTreeSet, VecDeque};

use crate::rdma::protocol::wire::MAX_OPEN;

/// Names a request by the end that has made it, and that end's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum FlowId {
    Ours(u64),
    Theirs(u64),
}

/// Both lists have every flow that has more to grant, and may still have some that do not.
#[derive(Default)]
pub(super) struct Turns {
    in_turn: VecDeque<FlowId>,
    by_len: BTreeSet<(u64, FlowId)>,
    /// How many more bytes have gone to the flows in turn than to the shortest.
    lead: i64,
}

impl Turns {
    pub fn add(&mut self, id: FlowId, len: u64) {
        self.in_turn.push_back(id);
        self.by_len.insert((len, id));
    }

    /// Returns the flow whose turn it is, of those for which `has_more` holds.
    pub fn next(&mut self, has_more: impl Fn(FlowId) -> bool) -> Option<FlowId> {
        if self.in_turn.len().max(self.by_len.len()) > 4 * MAX_OPEN {
            self.in_turn.retain(|&id| has_more(id));
            self.by_len.retain(|&(_, id)| has_more(id));
        }
        while !has_more(self.by_len.first()?.1) {
            self.by_len.pop_first();
        }
        while !has_more(*self.in_turn.front()?) {
            self.in_turn.pop_front();
        }
        match self.lead {
            0.. => self.by_len.first().map(|&(_, id)| id),
            _ => self.in_turn.front().copied(),
        }
    }

    /// Records that the flow from `next` has had a grant of `len` bytes.
    pub fn take(&mut self, len: u64) {
        if self.lead >= 0 {
            self.lead -= len as i64;
        } else {
            self.lead += len as i64;
            self.in_turn.rotate_left(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_flow_waits_one_turn_at_most_and_long_ones_still_get_theirs() {
        let mut turns = Turns::default();
        (0..200).for_each(|id| turns.add(FlowId::Ours(id), 1000));
        let grant = |turns: &mut Turns| {
            let id = turns.next(|_| true).unwrap();
            turns.take(10);
            id
        };
        grant(&mut turns);
        let short = FlowId::Theirs(0);
        turns.add(short, 20);
        let granted = [(); 4].map(|()| grant(&mut turns));
        assert_eq!(granted, [FlowId::Ours(0), short, FlowId::Ours(1), short]);
    }
}
