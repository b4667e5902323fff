//! Checks of leases.

use anyhow::{Result, ensure};
use gdr_window::{Error, Route};

use super::harness::{Harness, refused};
use crate::report::size;

pub fn copies(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(2 * harness.budget)?;
    let mut mirror = harness.mirror_part(&buffer, 0..2 * harness.page)?;
    let (start, len) = (harness.page - 3001, 7003);
    let lease = buffer.lease(start..start + len)?;
    ensure!((lease.offset(), lease.len()) == (start, len), "asked for {len} at {start}, and got {lease:?}");
    lease.write_at(1, mirror.change(start + 1, len - 2))?;
    lease.flush()?;
    mirror.verify()?;

    mirror.write_externally(start, len)?;
    let mut out = vec![0; len as usize];
    lease.read_at(0, &mut out)?;
    mirror.expect(start, &out)?;

    let mut at = start;
    for view in lease.views() {
        view.write_at(0, mirror.change(at, view.len()))?;
        at += view.len();
    }
    ensure!(at == start + len, "the views cover {} of {len} bytes", at - start);
    let outside = |error: &Error| matches!(error, Error::OutOfBounds { .. });
    refused("a write past the lease", lease.write_at(len - 1, &[0; 2]), outside)?;
    mirror.verify()?;

    drop(lease);
    let longest = harness.gpu.max_lease_len();
    drop(buffer.lease(1..1 + longest)?);
    refused("a lease of twice the budget", buffer.lease(..), |error| {
        matches!(error, Error::LeaseTooLong { .. })
    })?;
    Ok(format!("copies and views over a page edge; the longest lease, {}, can be had", size(longest)))
}

pub fn words(harness: &Harness) -> Result<String> {
    const WORD: u64 = 0x0102_0304_0506_0708;
    let buffer = harness.gpu.alloc(256)?;
    let (mut mirror, lease) = (harness.mirror(&buffer)?, buffer.lease(64..192)?);
    lease.store_u32(4, WORD as u32)?;
    lease.store_u64(16, WORD)?;
    lease.publish_u32(36, WORD as u32)?;
    lease.publish_u64(120, WORD)?;
    for (offset, width) in [(4, 4), (16, 8), (36, 4), (120, 8)] {
        mirror.at(64 + offset, width).copy_from_slice(&WORD.to_le_bytes()[..width as usize]);
    }
    let misaligned = |error: &Error| matches!(error, Error::Misaligned { .. });
    refused("a misaligned store", lease.store_u64(4, 0), misaligned)?;
    refused("a misaligned load", lease.load_u32(2), misaligned)?;
    mirror.verify()?;

    mirror.write_externally(0, 256)?;
    mirror.expect(64 + 12, &lease.load_u32(12)?.to_le_bytes())?;
    mirror.expect(64 + 40, &lease.load_u64(40)?.to_le_bytes())?;
    Ok("32- and 64-bit stores, publishes and loads; misaligned ones refused".into())
}

pub fn stays(harness: &Harness) -> Result<String> {
    let (buffer, other) = (harness.gpu.alloc(4096)?, harness.large_buffer(2 * harness.budget)?);
    let (mut mirror, lease) = (harness.mirror(&buffer)?, buffer.lease(..)?);
    other.write_via(Route::Window, 0, &harness.new_bytes(other.len()))?;
    harness.gpu.trim();
    let stats = harness.gpu.stats();
    ensure!((stats.mapped, stats.leased) == (harness.page, harness.page), "not one leased page: {stats}");
    lease.write_at(0, mirror.change(0, 4096))?;
    mirror.verify()?;

    let expected = mirror.at(0, 8).to_vec();
    drop(buffer);
    ensure!(lease.load_u64(0)?.to_le_bytes() == *expected, "the bytes changed when the buffer was dropped");
    Ok("one page stays through a scan of twice the budget, a trim and its buffer's drop".into())
}

pub fn iterator(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(2 * harness.budget + 1000)?;
    let (mut mirror, end) = (harness.mirror(&buffer)?, buffer.len() - 3);
    let (mut at, mut pieces) = (7, 0);
    for lease in buffer.leases(at..end) {
        let (lease, mut first) = (lease?, [0]);
        ensure!(lease.offset() == at, "a piece starts at {}, not {at}", lease.offset());
        lease.read_at(0, &mut first)?;
        mirror.expect(at, &first)?;
        lease.write_at(0, mirror.change(at, lease.len()))?;
        (at, pieces) = (at + lease.len(), pieces + 1);
    }
    ensure!(at == end, "the pieces end at {at}, not {end}");
    mirror.verify()?;
    Ok(format!("{pieces} pieces cover {} in order", size(end - 7)))
}
