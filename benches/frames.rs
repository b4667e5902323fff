//! Frames of 4 KiB beside transfers of 4 KiB, today's and the first release's, in interleaved rounds between
//! simulated GPUs on one machine. Every option is at its default.
//!
//! `.ci/rdma bench` runs it on Soft-RoCE. Elsewhere, give an address of this machine's RDMA device and the program
//! that `.ci/first-release` builds: `cargo bench --features rdma --bench frames -- 192.0.2.1:7471 small_transfers`.

mod common;
#[path = "released/small_transfers.rs"]
mod small_transfers;

use std::{env, net::SocketAddr, process::Command, thread};

use common::{Result, spread};
use gdr_window::{
    MIB,
    rdma::{Event, FrameRing, Options},
};
use small_transfers::{COUNT, LEN, TIMEOUT, check, gpu_with, rate, transfers_a_second};

const ROUNDS: usize = 7;

/// Each frame is flushed, published and released.
fn frames_a_second(address: SocketAddr) -> Result<f64> {
    let ((near, source), (far, target)) = (gpu_with(LEN, 1), gpu_with(4 * MIB, 0));
    let (options, ring) = (
        Options::new().timeout(TIMEOUT),
        FrameRing::builder(&target, ..).build()?,
    );
    let mut server = options.serve(&far, address)?;
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut stream = options
                .connect(&near, address)
                .unwrap()
                .into_stream(0)
                .unwrap();
            rate(|count| {
                (0..count).for_each(|tag| _ = stream.send(&source, .., tag).unwrap());
                stream.flush().unwrap();
            })
        });
        let mut frames = 0;
        loop {
            match server.next_event(TIMEOUT)? {
                Some(Event::Connected { .. }) => {}
                Some(Event::StreamRequested { connection, .. }) => {
                    server.offer_ring(connection, &ring)?
                }
                Some(Event::Frame { frame, .. }) => {
                    ring.release(frame.number).map(|()| frames += 1)?
                }
                Some(Event::Closed { error: None, .. }) if frames == COUNT / 10 + COUNT => break,
                other => return Err(format!("{other:?} came after {frames} frames").into()),
            }
        }
        check(&target, 1);
        Ok(sender.join().map_err(|_| "the sender panicked")?)
    })
}

fn first_release(program: &str, address: SocketAddr) -> Result<f64> {
    let output = Command::new(program).arg(address.to_string()).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

fn main() -> Result {
    let [address, program] = &env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect::<Vec<_>>()[..]
    else {
        eprintln!(
            "frames: skipped: it needs an RDMA device and the first release; `.ci/rdma bench` provides them"
        );
        return Ok(());
    };
    let (mut address, mut rounds) = (address.parse::<SocketAddr>()?, [[0.0; 3]; ROUNDS]);
    for (index, rates) in rounds.iter_mut().enumerate() {
        for row in (0..3).map(|turn| (index + turn) % 3) {
            address.set_port(address.port() + 1);
            rates[row] = match row {
                0 => first_release(program, address)?,
                1 => transfers_a_second(address),
                _ => frames_a_second(address)?,
            };
        }
    }
    println!(
        "{COUNT} times 4 KiB between simulated GPUs; medians (and ranges) of {ROUNDS} interleaved rounds"
    );
    for (row, name) in ["transfers, first release", "transfers", "frames"]
        .iter()
        .enumerate()
    {
        let [slowest, rate, fastest] = spread(rounds.iter().map(|rates| rates[row]));
        let [least, ratio, most] = spread(rounds.iter().map(|rates| rates[row] / rates[0]));
        println!(
            "{name:<25} {rate:6.0} a second ({slowest:.0} to {fastest:.0}), ratio {ratio:.2} ({least:.2} to {most:.2})"
        );
    }
    Ok(())
}
