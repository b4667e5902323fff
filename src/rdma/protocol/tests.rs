//! The two machines, joined by queues, under arbitrary schedules, messages and clocks.

use std::ops::Range;

use proptest::prelude::*;

use super::*;
use crate::range;

const TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUTS: Timeouts = Timeouts {
    handshake: TIMEOUT,
    idle: Some(TIMEOUT),
    transfer: TIMEOUT,
};
/// How many receives a link keeps posted.
const RECEIVES: usize = 128;

#[derive(Clone, Debug)]
enum Action {
    /// The oldest work of the sender, or of the receiver, arrives.
    Forward,
    Backward,
    Complete,
    /// The sender begins its next transfer or frame, if it can.
    Begin,
    /// The sender's or the receiver's driver has a part of at most this length.
    Source(u64),
    Grant(u64),
    Credit,
    Release(usize),
    /// A message of this kind and with these words comes to the receiver, or to the sender.
    Forge {
        tell_receiver: bool,
        kind: u16,
        words: [u64; 4],
    },
    Wait(Duration),
}

/// Both ends, their drivers and their memory. The source of a payload's byte is its offset, and a
/// byte of the receiver's memory holds that offset with the payload's number.
struct World {
    sender: SendMachine,
    receiver: ReceiveMachine,
    /// The ring's length and its limit of frames, if the payloads are frames.
    ring: Option<(u64, u64)>,
    lens: Vec<u64>,
    begun: usize,
    supplied: u64,
    /// The sender's work, each with the number of its payload.
    forward: VecDeque<(Transmit, usize)>,
    completions: usize,
    memory: Vec<(usize, u64)>,
    held: VecDeque<(usize, Range<u64>)>,
    arrived: usize,
    transfer_len: u64,
    /// Whether both sides have kept to the protocol.
    is_honest: bool,
    now: Instant,
}

impl World {
    fn new(ring: Option<(u64, u64)>, shares: &[f64]) -> Self {
        let len = ring.map_or(5000, |(len, _)| len);
        Self {
            sender: SendMachine::new(TIMEOUTS),
            receiver: ReceiveMachine::new(TIMEOUTS),
            ring,
            lens: shares
                .iter()
                .map(|share| (share * len as f64) as u64)
                .collect(),
            begun: 0,
            supplied: 0,
            forward: VecDeque::new(),
            completions: 0,
            memory: vec![(usize::MAX, 0); len as usize],
            held: VecDeque::new(),
            arrived: 0,
            transfer_len: 0,
            is_honest: true,
            now: Instant::now(),
        }
    }

    fn check_payload(&self, number: usize, offsets: &Range<u64>) {
        if self.is_honest {
            assert_eq!(range::len(offsets), self.lens[number]);
            assert!(
                offsets
                    .clone()
                    .all(|at| self.memory[at as usize] == (number, at - offsets.start))
            );
        }
    }

    fn finish_transfer(&mut self) {
        self.check_payload(self.arrived, &(0..self.transfer_len));
        self.arrived += 1;
    }

    fn tell_receiver(&mut self, bytes: &[u8]) -> Result<()> {
        match (self.receiver.handle_message(bytes)?, self.ring) {
            (Some(ReceiveEvent::Offered(Offer { len, .. })), None)
                if len <= self.memory.len() as u64 =>
            {
                self.receiver.accept();
                self.transfer_len = len;
                if len == 0 {
                    self.receiver.confirm();
                    self.finish_transfer();
                }
            }
            (Some(ReceiveEvent::StreamRequested { .. }), Some((len, max_frames))) => {
                self.receiver.offer_ring(&RingState {
                    len,
                    max_frames,
                    head: range::floor(len / 2, 256),
                    held: Vec::new(),
                });
            }
            (Some(ReceiveEvent::Offered(_) | ReceiveEvent::StreamRequested { .. }), _) => {
                self.receiver.decline()
            }
            (Some(ReceiveEvent::Progress { passed, .. }), None) => {
                assert!(passed <= self.transfer_len);
                self.receiver.confirm();
                if passed == self.transfer_len {
                    self.finish_transfer();
                }
            }
            (Some(ReceiveEvent::Progress { written, frame, .. }), Some((len, max_frames))) => {
                // Whatever the peer says, a staged receiver never copies over a frame that is held.
                let copied = written.start % len..written.start % len + range::len(&written);
                let offsets = frame.map(|frame| frame.offset..frame.offset + frame.len);
                for used in offsets.iter().chain([&copied]) {
                    assert!(
                        used.end <= len
                            && self
                                .held
                                .iter()
                                .all(|(_, held)| range::intersect(held, used).is_empty())
                    );
                }
                if let Some(offsets) = offsets {
                    self.check_payload(self.arrived, &offsets);
                    self.held.push_back((self.arrived, offsets));
                    self.arrived += 1;
                    assert!(self.held.len() as u64 <= max_frames);
                }
            }
            (None | Some(ReceiveEvent::Greeted), _) => {}
        }
        Ok(())
    }

    fn begin(&mut self) {
        let Some(&len) = self
            .lens
            .get(self.begun)
            .filter(|_| self.sender.session().is_greeted)
        else {
            return;
        };
        let has_begun = match (self.ring, self.sender.ring_len()) {
            (None, _) if self.sender.is_idle() && !self.sender.has_writes_in_flight() => {
                self.sender.offer(len, 0);
                true
            }
            (Some(_), None) if self.sender.is_idle() => {
                self.sender.open_stream(0);
                false
            }
            (_, Some(ring_len)) => {
                len <= ring_len && !self.sender.is_in_frame() && self.sender.begin_frame(len, 0)
            }
            _ => false,
        };
        if has_begun {
            self.begun += 1;
            self.supplied = 0;
        }
    }

    fn act(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::Forward => match self.forward.pop_front() {
                Some((Transmit::Message(message), _)) => self.tell_receiver(&message.encode())?,
                Some((Transmit::Write(Write { from, to, len, .. }), number)) => {
                    for at in (0..u64::from(len)).filter(|_| self.is_honest) {
                        self.memory[(to + at) as usize] = (number, from + at);
                    }
                    self.completions += 1;
                }
                None => {}
            },
            Action::Backward => {
                if let Some(Transmit::Message(message)) = self.receiver.session().outbox.pop_front()
                {
                    self.sender.handle_message(&message.encode())?;
                }
            }
            Action::Complete if self.completions > 0 => {
                self.completions -= 1;
                self.sender.handle_written()?;
            }
            Action::Begin => self.begin(),
            Action::Source(most) if self.sender.wants_part() => {
                let len = most.min(self.lens[self.begun - 1] - self.supplied);
                self.sender.supply(Part {
                    len,
                    address: self.supplied,
                    lkey: 0,
                    rkey: 0,
                });
                self.supplied += len;
            }
            Action::Grant(most) => {
                if let Some(position) = self.receiver.wants_part() {
                    let end = self.ring.map_or(self.transfer_len, |(len, _)| len);
                    self.receiver.supply(Part {
                        len: most.min(end - position % end),
                        address: position % end,
                        lkey: 0,
                        rkey: 0,
                    });
                }
            }
            Action::Credit => self.receiver.send_credit(),
            Action::Release(count) => {
                for (number, offsets) in self
                    .held
                    .drain(..count.min(self.held.len()))
                    .collect::<Vec<_>>()
                {
                    self.check_payload(number, &offsets);
                    self.receiver.release(1);
                }
            }
            Action::Forge {
                tell_receiver,
                kind,
                words,
            } => {
                let mut bytes = Message::Hello.encode();
                bytes[6] = kind as u8;
                bytes[8..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
                self.is_honest = false;
                if tell_receiver {
                    self.tell_receiver(&bytes)?
                } else {
                    _ = self.sender.handle_message(&bytes)?
                }
            }
            Action::Wait(time) => {
                let deadlines = [
                    self.sender.handle_time(self.now)?,
                    self.receiver.handle_time(self.now)?,
                ];
                self.now += time;
                let outcomes = [
                    self.sender.handle_time(self.now),
                    self.receiver.handle_time(self.now),
                ];
                for (outcome, deadline) in outcomes.into_iter().zip(deadlines) {
                    assert_eq!(
                        outcome.is_err(),
                        deadline.is_some_and(|deadline| deadline <= self.now)
                    );
                    outcome?;
                }
            }
            Action::Complete | Action::Source(_) => {}
        }
        self.forward.extend(
            self.sender
                .session()
                .outbox
                .drain(..)
                .map(|work| (work, self.begun.wrapping_sub(1))),
        );
        let messages = self
            .forward
            .iter()
            .filter(|(work, _)| matches!(work, Transmit::Message(_)))
            .count();
        assert!(!self.is_honest || messages.max(self.receiver.session().outbox.len()) <= RECEIVES);
        Ok(())
    }

    /// Lets everyone act until nothing more happens. The consumer does so only if `consumes`.
    fn settle(&mut self, consumes: bool) {
        let release = Action::Release(usize::from(consumes));
        let mut quiet_rounds = 0;
        let round = [
            Action::Begin,
            Action::Grant(3000),
            Action::Source(2000),
            Action::Forward,
            Action::Complete,
            release,
            Action::Credit,
        ];
        while quiet_rounds < 3 {
            round.iter().for_each(|action| self.act(action).unwrap());
            let is_quiet = self.forward.is_empty()
                && self.receiver.session().outbox.is_empty()
                && self.completions == 0;
            quiet_rounds = if is_quiet && (self.held.is_empty() || !consumes) {
                quiet_rounds + 1
            } else {
                0
            };
            self.act(&Action::Backward).unwrap();
        }
    }
}

fn honest_action() -> impl Strategy<Value = Action> {
    let len = || prop_oneof![1..300u64, 1..6000u64];
    prop_oneof![
        4 => Just(Action::Forward),
        3 => Just(Action::Backward),
        2 => Just(Action::Complete),
        3 => Just(Action::Begin),
        3 => len().prop_map(Action::Source),
        2 => len().prop_map(Action::Grant),
        1 => Just(Action::Credit),
        1 => (0..3usize).prop_map(Action::Release),
    ]
}

/// Words are mostly such as the protocol uses, so that many forged messages get past the first
/// checks.
fn any_action() -> impl Strategy<Value = Action> {
    let word = prop_oneof![
        0..4u64,
        (0..48u64).prop_map(|units| units * 256),
        0..6000u64,
        (0..600u64).prop_map(|less| u64::MAX - less),
        Just(wire::MAX_POSITION),
        any::<u64>()
    ];
    let forge = (
        any::<bool>(),
        1..14u16,
        [word.clone(), word.clone(), word.clone(), word],
    )
        .prop_map(|(tell_receiver, kind, mut words)| {
            words[[0, 2, 4, 1, 1, 1, 0, 1, 4, 3, 1, 3, 2][kind as usize - 1]..].fill(0);
            words[3] &= if kind == 3 { u32::MAX.into() } else { u64::MAX };
            Action::Forge {
                tell_receiver,
                kind,
                words,
            }
        });
    prop_oneof![30 => honest_action(), 6 => forge, 1 => (0..7u64).prop_map(|seconds| Action::Wait(Duration::from_secs(seconds)))]
}

fn worlds() -> impl Strategy<Value = (Option<(u64, u64)>, Vec<f64>)> {
    let ring = prop::option::weighted(0.75, ((1..24u64).prop_map(|units| units * 256), 1..60u64));
    (
        ring,
        prop::collection::vec(
            prop_oneof![1 => Just(0.0), 1 => Just(1.0), 5 => 0.0..0.05, 3 => 0.0..1.0],
            0..80,
        ),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..crate::seeded(13) })]

    #[test]
    fn every_schedule_delivers_every_byte((ring, shares) in worlds(), actions in prop::collection::vec(honest_action(), 0..1000)) {
        let mut world = World::new(ring, &shares);
        actions.iter().for_each(|action| world.act(action).unwrap());
        world.settle(false);
        if world.arrived < shares.len() {
            // Only the consumer is slow, and no timeout counts against it.
            world.act(&Action::Wait(100 * TIMEOUT)).unwrap();
        }
        world.settle(true);
        prop_assert!(world.arrived == shares.len() && world.sender.has_delivered_frames());
        let idle = world.act(&Action::Wait(TIMEOUT));
        prop_assert!(matches!(idle, Err(Error::TimedOut { awaited: "the sender to send anything", .. })), "{idle:?}");
    }

    /// A message that is refused would end the connection. Here the machines go on, to meet more of
    /// them.
    #[test]
    fn no_message_or_clock_breaks_a_machine((ring, shares) in worlds(), actions in prop::collection::vec(any_action(), 0..600)) {
        let mut world = World::new(ring, &shares);
        for action in &actions {
            match world.act(action) {
                Ok(()) | Err(Error::Protocol { .. } | Error::Closed | Error::PeerFailed { .. } | Error::SizeMismatch { .. }) => {}
                Err(Error::TimedOut { .. }) if matches!(action, Action::Wait(_)) => {}
                Err(error) => prop_assert!(false, "{error}"),
            }
        }
    }
}

#[test]
fn a_peer_that_takes_no_messages_cannot_make_them_pile_up() {
    let mut receiver = ReceiveMachine::new(TIMEOUTS);
    receiver.handle_message(&Message::Hello.encode()).unwrap();
    let refusal = (0..2 * MAX_OUTBOX).try_for_each(|_| {
        receiver
            .handle_message(&Message::Offer { len: 0, tag: 0 }.encode())
            .map(|_| receiver.decline())
    });
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("does not take our messages")
    );
}
