//! Checks of leases.

use std::{
    pin::pin,
    sync::{Arc, mpsc},
    task::{self, Poll, Wake, Waker},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use gdr_window::{ContiguousLease, Error, Route, View};

use super::harness::{Harness, refused, skip};
use crate::report::size;

pub fn copies(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(2 * harness.budget)?;
    let mut mirror = harness.mirror_part(&buffer, 0..2 * harness.page)?;
    let (start, len) = (harness.page - 3001, 7003);
    let lease = buffer.lease(start..start + len)?;
    ensure!(
        (lease.offset(), lease.len()) == (start, len),
        "asked for {len} at {start}, and got {lease:?}"
    );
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
    ensure!(
        at == start + len,
        "the views cover {} of {len} bytes",
        at - start
    );
    let outside = |error: &Error| matches!(error, Error::OutOfBounds { .. });
    refused(
        "a write past the lease",
        lease.write_at(len - 1, &[0; 2]),
        outside,
    )?;
    mirror.verify()?;

    drop(lease);
    let longest = harness.gpu.max_lease_len();
    drop(buffer.lease(1..1 + longest)?);
    refused("a lease of twice the budget", buffer.lease(..), |error| {
        matches!(error, Error::LeaseTooLong { .. })
    })?;
    Ok(format!(
        "copies and views over a page edge; the longest lease, {}, is granted",
        size(longest)
    ))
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
        mirror
            .at(64 + offset, width)
            .copy_from_slice(&WORD.to_le_bytes()[..width as usize]);
    }
    let misaligned = |error: &Error| matches!(error, Error::Misaligned { .. });
    refused("a misaligned store", lease.store_u64(4, 0), misaligned)?;
    refused("a misaligned load", lease.load_u32(2), misaligned)?;
    mirror.verify()?;

    mirror.write_externally(0, 256)?;
    mirror.expect(64 + 12, &lease.load_u32(12)?.to_le_bytes())?;
    mirror.expect(64 + 40, &lease.load_u64(40)?.to_le_bytes())?;
    let (word, soon) = (lease.load_u64(40)?, Duration::from_millis(1));
    lease.wait_u64(40, word, soon)?;
    let timed_out = |error: &Error| matches!(error, Error::TimedOut { .. });
    refused(
        "a wait for a value that never comes",
        lease.wait_u64(40, word ^ 1 << 63, soon),
        timed_out,
    )?;
    Ok("32- and 64-bit stores, publishes, loads and waits; misaligned ones refused".into())
}

pub fn stays(harness: &Harness) -> Result<String> {
    let (buffer, other) = (
        harness.gpu.alloc(4096)?,
        harness.large_buffer(2 * harness.budget)?,
    );
    let (mut mirror, lease) = (harness.mirror(&buffer)?, buffer.lease(..)?);
    other.write_via(Route::Window, 0, &harness.new_bytes(other.len()))?;
    harness.gpu.trim();
    let stats = harness.gpu.stats();
    ensure!(
        (stats.mapped, stats.leased) == (harness.page, harness.page),
        "not one leased page: {stats}"
    );
    lease.write_at(0, mirror.change(0, 4096))?;
    mirror.verify()?;

    let expected = mirror.at(0, 8).to_vec();
    drop(buffer);
    ensure!(
        lease.load_u64(0)?.to_le_bytes() == *expected,
        "the bytes changed when the buffer was dropped"
    );
    Ok("one page stays through a scan of twice the budget, a trim and its buffer's drop".into())
}

pub fn iterator(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(2 * harness.budget + 1000)?;
    let (mut mirror, end) = (harness.mirror(&buffer)?, buffer.len() - 3);
    let (mut at, mut pieces) = (7, 0);
    for lease in buffer.leases(at..end) {
        let (lease, mut first) = (lease?, [0]);
        ensure!(
            lease.offset() == at,
            "a piece starts at {}, not {at}",
            lease.offset()
        );
        lease.read_at(0, &mut first)?;
        mirror.expect(at, &first)?;
        lease.write_at(0, mirror.change(at, lease.len()))?;
        (at, pieces) = (at + lease.len(), pieces + 1);
    }
    ensure!(at == end, "the pieces end at {at}, not {end}");
    mirror.verify()?;
    Ok(format!("{pieces} pieces cover {} in order", size(end - 7)))
}

/// Returns the one view of a contiguous lease.
pub fn only_view(lease: &ContiguousLease) -> Result<View<'_>> {
    let whole = |view: &View| view.len() == lease.len() && view.as_mut_ptr() == lease.as_mut_ptr();
    lease
        .views()
        .next()
        .filter(whole)
        .with_context(|| format!("{lease:?} is not in one piece"))
}

pub fn contiguous(harness: &Harness) -> Result<String> {
    let (page, buffer) = (harness.page, harness.gpu.alloc(2 * harness.page)?);
    let mut mirror = harness.mirror(&buffer)?;
    for mapped_before in [&[][..], &[0], &[page], &[page, 0]] {
        harness.gpu.trim();
        mapped_before
            .iter()
            .try_for_each(|&at| buffer.lease(at..at + 1).map(drop))?;
        let lease = buffer.lease_contiguous(page - 3001..page + 4002)?;
        only_view(&lease)?.write_at(0, mirror.change(lease.offset(), lease.len()))?;
        mirror
            .verify()
            .with_context(|| format!("with {mapped_before:?} mapped before"))?;
    }
    Ok("one pointer over a page edge, whatever was mapped before".into())
}

/// Two mappings of one page must each see the other's writes, and one must survive the other.
pub fn overlap(harness: &Harness) -> Result<String> {
    const ROUNDS: u64 = 2000;
    let (page, buffer) = (harness.page, harness.gpu.alloc(3 * harness.page)?);
    if harness.budget < 8 * page {
        return skip("overlapping leases need a budget of eight pages");
    }
    let mut mirror = harness.mirror(&buffer)?;
    let leases = [
        buffer.lease_contiguous(0..2 * page)?,
        buffer.lease_contiguous(page..3 * page)?,
    ];
    for round in 0..ROUNDS {
        let [writer, reader] = [round % 2, 1 - round % 2].map(|which| &leases[which as usize]);
        let (at, mut out) = (page + round % 7, vec![0; 1 + round as usize % 300]);
        writer.write_at(at - writer.offset(), mirror.change(at, out.len() as u64))?;
        reader.read_at(at - reader.offset(), &mut out)?;
        mirror
            .expect(at, &out)
            .with_context(|| format!("in round {round}"))?;
    }
    let [first, second] = leases;
    drop(first);
    harness.gpu.trim();
    second.write_at(0, mirror.change(page, 2 * page))?;
    mirror.verify()?;
    Ok(format!(
        "two leases of one page saw each other's writes {ROUNDS} times"
    ))
}

pub fn small(harness: &Harness) -> Result<String> {
    let (buffer, gpu) = (harness.large_buffer(harness.budget / 2)?, &harness.gpu);
    let (mut mirror, offset) = (harness.mirror(&buffer)?, harness.page + 8);
    mirror.round_trip(Route::Window, 0, buffer.len())?;
    let lease = buffer.lease(offset..offset + 8)?;
    ensure!(
        gpu.stats().leased == harness.page,
        "8 bytes hold more than their page: {}",
        gpu.stats()
    );
    for _ in 0..100 {
        buffer.write_via(Route::Window, offset - 16, mirror.change(offset - 16, 40))?;
        mirror.expect(offset, &lease.load_u64(0)?.to_le_bytes())?;
        lease.write_at(0, mirror.change(offset, 8))?;
        let mut out = [0; 40];
        buffer.read_via(Route::Window, offset - 16, &mut out)?;
        mirror.expect(offset - 16, &out)?;
    }
    mirror.verify()?;
    Ok("8 bytes inside a large slot hold one page, and stay in order with copies".into())
}

pub fn request(harness: &Harness) -> Result<String> {
    struct Signal(mpsc::Sender<()>);

    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    let (buffer, longest) = (
        harness.large_buffer(2 * harness.budget)?,
        harness.gpu.max_lease_len(),
    );
    let (start, (signal, woken)) = (harness.budget, mpsc::channel());
    let mut mirror = harness.mirror_part(&buffer, start..start + 64)?;
    let (waker, in_the_way) = (
        Waker::from(Arc::new(Signal(signal))),
        buffer.lease(1..1 + longest)?,
    );
    let mut request = pin!(buffer.request_lease(start..start + 64));
    let mut poll = || {
        request
            .as_mut()
            .poll(&mut task::Context::from_waker(&waker))
    };
    if let Poll::Ready(lease) = poll() {
        bail!("a request did not wait for room, and gave {:?}", lease?);
    }
    drop(in_the_way);
    let lease = loop {
        woken
            .recv_timeout(Duration::from_secs(10))
            .context("the request was never woken")?;
        if let Poll::Ready(lease) = poll() {
            break lease?;
        }
    };
    lease.write_at(0, mirror.change(start, 64))?;
    mirror.verify()?;
    Ok("it waits without blocking, and is woken when a lease is dropped".into())
}
