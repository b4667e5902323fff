//! Checks of leases.

use std::{
    pin::pin,
    sync::{Arc, mpsc},
    task::{self, Poll, Wake, Waker},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use gdr_window::{ContiguousLease, Error, ErrorKind, Route, View};

use super::harness::{Harness, refused, refused_as};
use crate::{errors::skip, model::Model, pattern::Pattern, report::size};

pub fn copies(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(2 * harness.budget)?;
    let mut model = Model::new(&harness.verifier, &buffer, 0..2 * harness.page)?;
    let start = harness.page - 3001;
    let len = 7003;
    let lease = buffer.lease(start..start + len)?;
    ensure!(
        (lease.offset(), lease.len()) == (start, len),
        "asked for {len} at {start}, and got {lease:?}"
    );
    lease.write_at(1, model.change(start + 1, len - 2))?;
    lease.flush()?;
    model.verify()?;

    model.write_externally(start, len)?;
    let mut out = vec![0; len as usize];
    lease.read_at(0, &mut out)?;
    model.expect(start, &out)?;

    let mut at = start;
    for view in lease.views() {
        view.write_at(0, model.change(at, view.len()))?;
        at += view.len();
    }
    ensure!(
        at == start + len,
        "the views cover {} of {len} bytes",
        at - start
    );

    refused(
        "a write past the lease",
        lease.write_at(len - 1, &[0; 2]),
        ErrorKind::OutOfBounds,
    )?;
    model.verify()?;

    drop(lease);
    let longest = harness.gpu.max_lease_len();
    drop(buffer.lease(1..1 + longest)?);
    refused(
        "a lease of twice the budget",
        buffer.lease(..),
        ErrorKind::TooLong,
    )?;
    Ok(format!(
        "copies and views over a page edge; the longest lease, {}, is granted",
        size(longest)
    ))
}

pub fn words(harness: &Harness) -> Result<String> {
    const WORD: u64 = 0x0102_0304_0506_0708;
    let buffer = harness.gpu.alloc(256)?;
    let mut model = harness.model(&buffer)?;
    let lease = buffer.lease(64..192)?;
    lease.store_u32(4, WORD as u32)?;
    lease.store_u64(16, WORD)?;
    lease.publish_u32(36, WORD as u32)?;
    lease.publish_u64(120, WORD)?;
    for (offset, width) in [(4, 4), (16, 8), (36, 4), (120, 8)] {
        model
            .at(64 + offset, width)
            .copy_from_slice(&WORD.to_le_bytes()[..width as usize]);
    }
    let misaligned = |error: &Error| matches!(error, Error::Misaligned { .. });
    refused_as("a misaligned store", lease.store_u64(4, 0), misaligned)?;
    refused_as("a misaligned load", lease.load_u32(2), misaligned)?;
    model.verify()?;

    model.write_externally(0, 256)?;
    model.expect(64 + 12, &lease.load_u32(12)?.to_le_bytes())?;
    model.expect(64 + 40, &lease.load_u64(40)?.to_le_bytes())?;
    let word = lease.load_u64(40)?;
    let soon = Duration::from_millis(1);
    lease.wait_u64(40, word, soon)?;

    refused(
        "a wait for a value that never comes",
        lease.wait_u64(40, word ^ 1 << 63, soon),
        ErrorKind::TimedOut,
    )?;
    Ok("32- and 64-bit stores, publishes, loads and waits; misaligned ones refused".into())
}

pub fn stays(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(4096)?;
    let other = harness.large_buffer(2 * harness.budget)?;
    let mut model = harness.model(&buffer)?;
    let lease = buffer.lease(..)?;
    other.write_via(Route::Window, 0, &Pattern::fresh().bytes(other.len()))?;
    harness.gpu.trim();
    let stats = harness.gpu.stats();
    ensure!(
        (stats.mapped, stats.leased) == (harness.page, harness.page),
        "not one leased page: {stats}"
    );
    lease.write_at(0, model.change(0, 4096))?;
    model.verify()?;

    let expected = model.at(0, 8).to_vec();
    drop(buffer);
    ensure!(
        lease.load_u64(0)?.to_le_bytes() == *expected,
        "the bytes changed when the buffer was dropped"
    );
    Ok("one page stays through a scan of twice the budget, a trim and its buffer's drop".into())
}

pub fn iterator(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(2 * harness.budget + 1000)?;
    let mut model = harness.model(&buffer)?;
    let end = buffer.len() - 3;
    let mut at = 7;
    let mut pieces = 0;
    for lease in buffer.leases(at..end) {
        let lease = lease?;
        let mut first = [0];
        ensure!(
            lease.offset() == at,
            "a piece starts at {}, not {at}",
            lease.offset()
        );
        lease.read_at(0, &mut first)?;
        model.expect(at, &first)?;
        lease.write_at(0, model.change(at, lease.len()))?;
        at += lease.len();
        pieces += 1;
    }
    ensure!(at == end, "the pieces end at {at}, not {end}");
    model.verify()?;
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
    let page = harness.page;
    let buffer = harness.gpu.alloc(2 * page)?;
    let mut model = harness.model(&buffer)?;
    for mapped_before in [&[][..], &[0], &[page], &[page, 0]] {
        harness.gpu.trim();
        for &at in mapped_before {
            buffer.lease(at..at + 1)?;
        }
        let lease = buffer.lease_contiguous(page - 3001..page + 4002)?;
        only_view(&lease)?.write_at(0, model.change(lease.offset(), lease.len()))?;
        model
            .verify()
            .with_context(|| format!("with {mapped_before:?} mapped before"))?;
    }
    Ok("one pointer over a page edge, whatever was mapped before".into())
}

/// Two mappings of one page must each see the other's writes, and one must survive the other.
pub fn overlap(harness: &Harness) -> Result<String> {
    const ROUNDS: u64 = 2000;
    let page = harness.page;
    let buffer = harness.gpu.alloc(3 * page)?;
    if harness.budget < 8 * page {
        return skip("overlapping leases need a budget of eight pages");
    }
    let mut model = harness.model(&buffer)?;
    let leases = [
        buffer.lease_contiguous(0..2 * page)?,
        buffer.lease_contiguous(page..3 * page)?,
    ];
    for round in 0..ROUNDS {
        let [writer, reader] = [round % 2, 1 - round % 2].map(|which| &leases[which as usize]);
        let at = page + round % 7;
        let mut out = vec![0; 1 + round as usize % 300];
        writer.write_at(at - writer.offset(), model.change(at, out.len() as u64))?;
        reader.read_at(at - reader.offset(), &mut out)?;
        model
            .expect(at, &out)
            .with_context(|| format!("in round {round}"))?;
    }
    let [first, second] = leases;
    drop(first);
    harness.gpu.trim();
    second.write_at(0, model.change(page, 2 * page))?;
    model.verify()?;
    Ok(format!(
        "two leases of one page saw each other's writes {ROUNDS} times"
    ))
}

pub fn small(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(harness.budget / 2)?;

    let mut model = harness.model(&buffer)?;
    let offset = harness.page + 8;
    model.round_trip(Route::Window, 0, buffer.len())?;
    let lease = buffer.lease(offset..offset + 8)?;
    let stats = harness.gpu.stats();
    ensure!(
        stats.leased == harness.page,
        "8 bytes hold more than their page: {stats}"
    );
    for _ in 0..100 {
        model.write(Route::Window, offset - 16, 40)?;
        model.expect(offset, &lease.load_u64(0)?.to_le_bytes())?;
        lease.write_at(0, model.change(offset, 8))?;
        model.check_read(Route::Window, offset - 16, 40)?;
    }
    model.verify()?;
    Ok("8 bytes inside a large slot hold one page, and stay in order with copies".into())
}

pub fn request(harness: &Harness) -> Result<String> {
    struct Signal(mpsc::Sender<()>);

    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    let buffer = harness.large_buffer(2 * harness.budget)?;
    let longest = harness.gpu.max_lease_len();
    let start = harness.budget;
    let (signal, woken) = mpsc::channel();
    let mut model = Model::new(&harness.verifier, &buffer, start..start + 64)?;
    let waker = Waker::from(Arc::new(Signal(signal)));
    let obstacle = buffer.lease(1..1 + longest)?;
    let mut request = pin!(buffer.request_lease(start..start + 64));
    let mut context = task::Context::from_waker(&waker);
    let mut poll = || request.as_mut().poll(&mut context);
    if let Poll::Ready(lease) = poll() {
        bail!("a request did not wait for room, and gave {:?}", lease?);
    }
    drop(obstacle);
    let lease = loop {
        woken
            .recv_timeout(Duration::from_secs(10))
            .context("the request was never woken")?;
        if let Poll::Ready(lease) = poll() {
            break lease?;
        }
    };
    lease.write_at(0, model.change(start, 64))?;
    model.verify()?;
    Ok("it waits without blocking, and is woken when a lease is dropped".into())
}
