//! A peer that has the key, and does not keep to the protocol.

use std::collections::VecDeque;

use proptest::{collection::vec, option, prelude::*};

use super::*;
use crate::rdma::{
    poll,
    protocol::{
        Transmit,
        wire::{Body, Fragment, Letter, Order, Refusal, RemotePart},
    },
    transport::LinkEvent,
};

struct Rogue(NewLink);

impl Rogue {
    fn new(fabric: Fabric, owner: &Endpoint) -> Self {
        let options = fabric.options().for_endpoint().unwrap();
        let dialled = options.dial(&owner.address().unwrap().into(), &key(), &Meter::default());
        let mut rogue = Self(dialled.unwrap().0);
        rogue.say(Message::Hello);
        rogue
    }

    fn say(&mut self, message: Message) {
        self.0.link.post(&mut [Transmit::Message(message)].into());
    }

    fn send(&mut self, id: u64, body: Body) {
        assert!(
            self.0
                .link
                .queue_mail(Fragment::Whole, &Letter { id, body }.encode())
        );
        self.0.link.post(&mut VecDeque::new());
    }

    /// Returns `None` once the connection has ended.
    fn next_letter(&mut self) -> Option<Letter> {
        let link = &mut self.0.link;
        loop {
            match link.next().ok()? {
                Some(LinkEvent::Mail(_, bytes)) => return Letter::decode(&bytes).ok(),
                None if link.prepare_to_sleep() => _ = poll::sleep(link.interests(), None),
                _ => {}
            }
        }
    }
}

fn order(name: &str, is_read: bool, extent: u64, row: [u64; 2]) -> Order {
    Order {
        is_read,
        parts: vec![RemotePart {
            name: name.into(),
            extent,
            is_whole: false,
            rows: vec![row],
        }],
        message: None,
        bytes: Vec::new(),
    }
}

on_every_fabric!(a_grant_that_is_never_written_shows_no_other_peers_bytes);

fn a_grant_that_is_never_written_shows_no_other_peers_bytes(fabric: Fabric) {
    let pair = Pair::new(fabric);
    pair.expose("private", MIB);
    pair.run(Plan::write().whole("private", &pair.marked(MIB)))
        .unwrap();
    let remote = holding(&pair.gpus[0], &vec![0; MIB as usize]);
    pair.owner
        .expose("a", Exposure::new(&remote).writable(true))
        .unwrap();
    let mut rogue = Rogue::new(fabric, &pair.owner);
    rogue.send(1, Body::Request(order("a", false, MIB, [0, MIB])));
    while let Body::Grant { .. } = rogue.next_letter().unwrap().body {
        rogue.say(Message::Filled { is_void: false });
    }
    assert!(contents(&remote) == vec![0; MIB as usize]);
}

fn any_body() -> impl Strategy<Value = Body> {
    let figure = || prop::sample::select(vec![0, 1, 100, 64 * KIB, 100 * KIB, 200 * KIB, u64::MAX]);
    let request = (
        any::<bool>(),
        figure(),
        [figure(), figure()],
        option::of(vec(0..9u8, 0..3)),
    );
    prop_oneof![
        6 => request.prop_map(|(is_read, extent, row, message)| Body::Request(Order {
            message,
            bytes: vec![MARK; if is_read || row[1] > 100 { 0 } else { row[1] as usize }],
            ..order("constant", is_read, extent, row)
        })),
        3 => (any::<bool>(), figure(), figure()).prop_map(|(is_read, len, address)| Body::Grant {
            is_read,
            len,
            address,
            rkey: 1,
        }),
        3 => prop::sample::select(vec![
            Body::List,
            Body::Commit,
            Body::Cancel,
            Body::Ready,
            Body::Moved { bytes: vec![1] },
            Body::Ended { refusal: Some(Refusal::ReadOnly { part: 9 }) },
        ]),
    ]
}

#[test]
fn no_letters_change_a_read_only_array_or_stop_the_endpoint() {
    let pair = Pair::new(Fabric::Tcp);
    let remote = holding(&pair.gpus[0], &pattern(200 * KIB));
    pair.owner.expose("constant", &remote).unwrap();
    proptest!(crate::seeded(27), |(letters in vec((0..2u64, any_body()), 1..6))| {
        let mut rogue = Rogue::new(Fabric::Tcp, &pair.owner);
        letters.into_iter().for_each(|(id, body)| rogue.send(id, body));
        rogue.send(9, Body::List);
        while rogue.next_letter().is_some_and(|letter| letter.id != 9) {}
    });
    let local = pair.marked(remote.len());
    pair.run(Plan::read().whole("constant", &local)).unwrap();
    assert!(contents(&local) == pattern(200 * KIB));
    pair.owner.withdraw("constant").unwrap();
    remote.free_now().unwrap();
}
