//! A NIC and a cable in memory, as strict as real ones about keys and ranges.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, VecDeque},
    io,
    ops::Range,
    ptr,
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use crate::{
    nic::{Piece, Registrar, Registration},
    process::lock,
    range,
    rdma::{
        Error, Path, Result,
        link::{Event, Link, MAX_WRITES, Write},
        nic::Nic,
        wire::Message,
    },
};

#[derive(Default)]
pub(super) struct State {
    regions: HashMap<u32, Range<u64>>,
    last_key: u32,
    /// The keys that a running link has posted or granted, and has not seen the end of.
    in_use: VecDeque<u32>,
    deregistered_in_use: u64,
    /// Like `RLIMIT_MEMLOCK`.
    pub(super) limit: Option<u64>,
    /// It has neither dma-buf nor nvidia-peermem.
    pub(super) is_blind: bool,
    /// After this many registrations, the rest fail.
    pub(super) fails_after: Option<u32>,
}

#[derive(Default)]
pub(super) struct FakeNic(Arc<Mutex<State>>);

struct Region(Arc<Mutex<State>>, u32);

impl Drop for Region {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.regions.remove(&self.1);
        state.deregistered_in_use += u64::from(state.in_use.contains(&self.1));
    }
}

impl FakeNic {
    pub(super) fn state(&self) -> impl std::ops::DerefMut<Target = State> {
        lock(&self.0)
    }

    pub(super) fn registered(&self) -> u64 {
        self.state().regions.values().map(range::len).sum()
    }

    pub(super) fn deregistered_in_use(&self) -> u64 {
        self.state().deregistered_in_use
    }

    /// All that a key opens.
    pub(super) fn reach(&self, key: u32) -> Option<Range<u64>> {
        self.state().regions.get(&key).cloned()
    }

    fn add(&self, address: u64, len: u64) -> io::Result<(u32, Region)> {
        let (held, mut state) = (self.registered(), self.state());
        if state.limit.is_some_and(|limit| held + len > limit) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        if state.fails_after == Some(state.last_key) {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        state.last_key += 1;
        let key = state.last_key;
        state.regions.insert(key, address..address + len);
        Ok((key, Region(self.0.clone(), key)))
    }

    /// Runs `copy` while a key opens `len` bytes at `address`. Says whether it does.
    fn access(&self, key: u32, address: u64, len: u32, copy: impl FnOnce(*mut u8)) -> bool {
        let (state, wanted) = (self.state(), address..address + u64::from(len));
        let opens = state.regions.get(&key).is_some_and(|region| range::intersect(region, &wanted) == wanted);
        opens.then(|| copy(ptr::with_exposed_provenance_mut(address as usize))).is_some()
    }
}

impl Registrar for FakeNic {
    fn register(&self, piece: &Piece) -> io::Result<Registration> {
        if self.state().is_blind {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        let (key, region) = self.add(piece.address(), piece.len())?;
        Ok(Registration::new(piece.address(), key, key, region))
    }
}

impl Nic for FakeNic {
    fn latest_path(&self) -> Option<Path> {
        Some(Path::Pointer)
    }

    unsafe fn register_host(&self, address: u64, len: u64) -> io::Result<(u32, u32, Box<dyn Send>)> {
        self.add(address, len).map(|(key, region)| (key, key, Box::new(region) as _))
    }
}

enum Work {
    Message(Vec<u8>),
    Write(Write),
}

/// One end of a connection. Writes wait until `next`, so a part that is let go or refilled before
/// its completion shows.
pub(super) struct Cable {
    near: Arc<FakeNic>,
    far: Arc<FakeNic>,
    posted: VecDeque<Work>,
    outbox: Option<mpsc::Sender<Vec<u8>>>,
    pending: mpsc::Receiver<Vec<u8>>,
}

impl Cable {
    pub(super) fn pair(first: &Arc<FakeNic>, second: &Arc<FakeNic>) -> (Self, Self) {
        let end = |near: &Arc<FakeNic>, far: &Arc<FakeNic>, outbox, pending| Self {
            near: near.clone(),
            far: far.clone(),
            posted: VecDeque::new(),
            outbox: Some(outbox),
            pending,
        };
        let ((to_first, first_inbox), (to_second, second_inbox)) = (mpsc::channel(), mpsc::channel());
        (end(first, second, to_second, first_inbox), end(second, first, to_first, second_inbox))
    }

    /// Sends any bytes as a message.
    pub(super) fn say(&mut self, bytes: &[u8]) {
        self.posted.push_back(Work::Message(bytes.into()));
        self.pump();
    }

    /// The messages that have come so far.
    pub(super) fn heard(&self) -> Vec<Message> {
        self.pending.try_iter().map(|bytes| Message::decode(&bytes).unwrap()).collect()
    }

    /// Sends the messages that no write is ahead of.
    fn pump(&mut self) {
        while let (Some(Work::Message(bytes)), Some(outbox)) = (self.posted.front(), &self.outbox) {
            _ = outbox.send(bytes.clone());
            self.posted.pop_front();
        }
    }

    fn carry_out(&mut self, Write { from, lkey, to, rkey, len }: Write) -> Result<Event> {
        let mut bytes = vec![0; len as usize];
        // SAFETY: the simulator's registered addresses are mapped host memory.
        let read = self
            .near
            .access(lkey, from, len, |from| unsafe { from.copy_to(bytes.as_mut_ptr(), bytes.len()) });
        assert!(read, "the source of a write is not registered");
        // SAFETY: as above.
        if !self.far.access(rkey, to, len, |to| unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) }) {
            return Err(Error::Completion { status: 10, meaning: "remote access error" });
        }
        self.near.state().in_use.pop_front();
        self.posted.pop_front();
        self.pump();
        Ok(Event::Written)
    }
}

impl Link for Cable {
    fn send(&mut self, message: Message) {
        if let Message::Grant(grant) = message {
            self.near.state().in_use.push_back(grant.rkey);
        }
        self.say(&message.encode());
    }

    fn write(&mut self, write: Write) {
        self.near.state().in_use.push_back(write.lkey);
        self.posted.push_back(Work::Write(write));
        assert!(self.posted.iter().filter(|work| matches!(work, Work::Write(_))).count() <= MAX_WRITES);
    }

    fn next(&mut self, max_wait: Duration) -> Result<Option<Event>> {
        let bytes = match (self.pending.try_recv(), self.posted.front()) {
            (Ok(bytes), _) => bytes,
            (_, Some(&Work::Write(write))) => return self.carry_out(write).map(Some),
            _ => match self.pending.recv_timeout(max_wait) {
                Ok(bytes) => bytes,
                Err(mpsc::RecvTimeoutError::Timeout) => return Ok(None),
                Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::Disconnected),
            },
        };
        let message = Message::decode(&bytes)?;
        if matches!(message, Message::Wrote { .. }) {
            self.near.state().in_use.pop_front();
        }
        Ok(Some(Event::Message(message)))
    }

    fn drain(&mut self, _: Duration) {
        while let Some(&Work::Write(write)) = self.posted.front()
            && self.carry_out(write).is_ok()
        {}
    }

    fn stop(&mut self) {
        self.outbox = None;
        self.near.state().in_use.clear();
    }
}
