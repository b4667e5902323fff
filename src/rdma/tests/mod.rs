//! The protocol, the registered parts and the order of teardown, over a fabric in memory.

mod everywhere;
mod fabric;
mod fairness;
mod faults;
mod frames;
#[cfg(feature = "cli")]
mod kernel;
mod nic;
mod server;
mod service;
mod tcp;
mod transfers;

use std::{fmt::Display, ops::Range, sync::Arc, thread, time::Duration};

use self::{
    fabric::{Cable, Switch},
    nic::FakeNic,
};
use super::{
    connections::EventLoop,
    counters::Meter,
    poll::Sleeper,
    protocol::wire::{Message, Packet},
    settings::Settings,
    transport::Link,
    *,
};
use crate::{Buffer, Gpu, GpuBuilder, KIB, MIB, Route, sim::Sim};

const PAGE: u64 = 64 * KIB;
const PATIENT: Duration = Duration::from_secs(60);
const MARK: u8 = 0xEE;

/// Bytes that differ with the frame's tag, and with every position.
fn frame_bytes(tag: u64, len: u64) -> Vec<u8> {
    (1..=len)
        .map(|at| ((at + (tag << 24) + tag).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
        .collect()
}

fn pattern(len: u64) -> Vec<u8> {
    frame_bytes(0, len)
}

fn settings(mode: Mode) -> Settings {
    Settings {
        mode,
        ring_len: 100 * KIB,
        timeout: PATIENT,
        ..Settings::default()
    }
}

/// Returns `len` bytes of a buffer.
fn read(buffer: &Buffer, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    buffer.read_via(Route::Engine, offset, &mut bytes).unwrap();
    bytes
}

fn raise_descriptor_limit() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}

/// Checks that a call has failed with these words.
#[track_caller]
fn check_error<T>(outcome: Result<T, impl Display>, words: &str) {
    let error = outcome.err().expect("the call fails").to_string();
    assert!(error.contains(words), "{error}");
}

/// One machine: a GPU, a NIC, and a marked buffer with a range in it.
struct Host {
    sim: Sim,
    gpu: Gpu,
    nic: Arc<FakeNic>,
    buffer: Buffer,
    range: Range<u64>,
    settings: Settings,
}

impl Host {
    fn new(mode: Mode, pages: u64, offset: u64, len: u64) -> Self {
        Self::on(
            &Sim::new().unwrap(),
            Gpu::builder().budget(pages * PAGE),
            mode,
            offset,
            len,
        )
    }

    fn on(sim: &Sim, builder: GpuBuilder, mode: Mode, offset: u64, len: u64) -> Self {
        let gpu = builder.sim(sim).timeout(PATIENT).open().unwrap();
        let buffer = gpu.alloc(offset + len + 100).unwrap();
        sim.write(buffer.device_ptr(), &vec![MARK; buffer.len() as usize])
            .unwrap();
        Self {
            sim: sim.clone(),
            gpu,
            nic: Arc::default(),
            buffer,
            range: offset..offset + len,
            settings: settings(mode),
        }
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn filled(self) -> Self {
        self.sim
            .write(
                self.buffer.device_ptr() + self.range.start,
                &pattern(self.len()),
            )
            .unwrap();
        self
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.buffer.len() as usize];
        self.sim.read(self.buffer.device_ptr(), &mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    fn check_arrived(&self) {
        let expected = [
            vec![MARK; self.range.start as usize],
            pattern(self.len()),
            vec![MARK; 100],
        ];
        assert!(self.contents() == expected.concat());
    }

    #[track_caller]
    fn check_released(&self) {
        assert_eq!(
            (self.nic.registered(), self.nic.deregistered_in_use()),
            (0, 0)
        );
        assert!(self.sim.counts().peak_pinned <= self.gpu.stats().budget);
    }

    fn send(&self, sender: &mut Sender) -> Result<Report> {
        sender.send(&self.buffer, self.range.clone())
    }

    fn receive(&self, receiver: &mut Receiver) -> Result<Report> {
        receiver.receive(&self.buffer, self.range.clone())
    }

    fn sender(&self, cable: Cable) -> Result<Sender> {
        sender(cable, Some(&self.gpu), &self.settings)
    }

    fn listen(&self, switch: Switch) -> Listener {
        let event_loop = EventLoop::new(
            Box::new(switch),
            Cable::address(1),
            Some(&self.gpu),
            &self.settings,
        );
        event_loop.and_then(Listener::new).unwrap()
    }

    fn receiver(&self, cable: Cable) -> Result<Receiver> {
        let switch = Switch::new();
        switch.plug(cable);
        let listener = self.listen(switch);
        let mut failure = None;
        loop {
            match listener.accept_with(Duration::from_millis(10), |_, error| failure = Some(error))
            {
                Err(Error::TimedOut { .. }) => failure.take().map_or(Ok(()), Err)?,
                accepted => return accepted,
            }
        }
    }

    /// Returns this host's end of a new cable, and the other.
    fn cable(&self) -> (Cable, Cable) {
        Cable::pair(&self.nic, &Arc::default())
    }

    /// One end, and the other end of its cable for the test to speak into.
    fn scripted<T>(&self, end: fn(&Self, Cable) -> Result<T>) -> (T, Cable) {
        let (ours, mut theirs) = self.cable();
        theirs.send(&[Message::Hello]);
        (end(self, ours).unwrap(), theirs)
    }
}

fn sender(cable: Cable, gpu: Option<&Gpu>, settings: &Settings) -> Result<Sender> {
    let sleeper = Sleeper::new(settings.canceller.clone())?;
    Sender::greet(cable.into_link(), gpu, settings, sleeper, Meter::default())
}

fn connect(source: &Host, target: &Host) -> (Sender, Receiver) {
    let (near, far) = Cable::pair(&source.nic, &target.nic);
    let (near, far) = together(|| source.sender(near), || target.receiver(far));
    (near.unwrap(), far.unwrap())
}

fn together<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        (first.join().unwrap(), second)
    })
}
