//! Posts messages to a queue in GPU memory, and rings a doorbell that a kernel could poll.
//!
//! `cargo run --release --example doorbell`

mod common;

use std::time::Instant;

use gdr_window::{Gpu, Result};

const ENTRIES: u64 = 256;
const ENTRY: u64 = 64;
const MESSAGES: u32 = 100_000;

fn main() -> Result<()> {
    let gpu = common::open(Gpu::builder())?;
    let buffer = gpu.alloc((1 + ENTRIES) * ENTRY)?;
    let doorbell = buffer.lease(..ENTRY)?;
    let queue = buffer.lease(ENTRY..)?;

    let started = Instant::now();
    for number in 1..=MESSAGES {
        queue.write_at(
            u64::from(number) % ENTRIES * ENTRY,
            &[number as u8; ENTRY as usize],
        )?;
        // A kernel that sees the number sees the message too.
        doorbell.publish_u32(0, number)?;
    }
    println!(
        "{:.2?} a message on {}",
        started.elapsed() / MESSAGES,
        gpu.name()
    );
    assert_eq!(doorbell.load_u32(0)?, MESSAGES);
    Ok(())
}
