//! Sends one small buffer again and again with the default options, and prints how many transfers that makes a second.
//! It uses only the API of the first release, against which `.ci/first-release` builds it.
#![allow(
    missing_docs,
    reason = "its items are public only for the benchmark of frames"
)]

use std::{
    env,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use gdr_window::{Buffer, Gpu, KIB, rdma::Options, sim::Sim};

pub const LEN: u64 = 4 * KIB;
pub const COUNT: u64 = 2000;
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns a simulated GPU with a buffer of `len` bytes, which are all `byte`.
pub fn gpu_with(len: u64, byte: u8) -> (Gpu, Buffer) {
    let gpu = Gpu::builder().sim(&Sim::new().unwrap()).open().unwrap();
    let buffer = gpu.alloc(len).unwrap();
    buffer.fill(.., byte).unwrap();
    (gpu, buffer)
}

/// Returns how often `send` runs in a second. A first tenth is not timed.
pub fn rate(mut send: impl FnMut(u64)) -> f64 {
    send(COUNT / 10);
    let started = Instant::now();
    send(COUNT);
    COUNT as f64 / started.elapsed().as_secs_f64()
}

pub fn check(buffer: &Buffer, byte: u8) {
    let mut found = [0; LEN as usize];
    buffer.read_at(0, &mut found).unwrap();
    assert_eq!(found, [byte; LEN as usize]);
}

pub fn transfers_a_second(address: SocketAddr) -> f64 {
    let ((near, source), (far, target)) = (gpu_with(LEN, 1), gpu_with(LEN, 0));
    let options = Options::new().timeout(TIMEOUT);
    let listener = options.listen(&far, address).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut receiver = listener.accept(TIMEOUT).unwrap();
            (0..COUNT / 10 + COUNT).for_each(|_| _ = receiver.receive(&target, ..).unwrap());
            check(&target, 1);
        });
        let mut sender = options.connect(&near, address).unwrap();
        rate(|count| (0..count).for_each(|_| _ = sender.send(&source, ..).unwrap()))
    })
}

#[allow(
    dead_code,
    reason = "the benchmark of frames has this file as a module"
)]
fn main() {
    println!(
        "{}",
        transfers_a_second(env::args().nth(1).expect("give IP:PORT").parse().unwrap())
    );
}
