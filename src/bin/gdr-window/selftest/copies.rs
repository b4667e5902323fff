//! Checks of the calls that copy.

use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use gdr_window::{Error, ErrorKind::OutOfBounds, GIB, KIB, MIB, Route, Stream};

use super::harness::{Harness, ROUTES, refused, refused_as};
use crate::{cuda_memory::queue_fill, model::Model, report::size};

/// Long enough for worker threads and the engine's staging buffers, as `routes` confirms.
pub const BULK: u64 = 7 * MIB + 4099;
/// Long enough that the workers feed the engine themselves, whatever their number.
const LONGEST: u64 = 56 * MIB + 4099;

pub fn odd_ranges(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(64 * KIB + 77)?;
    let mut model = harness.model(&buffer)?;
    let offsets = [0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 33, 63, 4095];
    let lengths = [
        1, 2, 3, 4, 7, 8, 9, 16, 31, 63, 64, 65, 255, 1021, 4097, 20_011,
    ];
    for len in lengths {
        for offset in offsets.into_iter().chain([buffer.len() - len]) {
            model.round_trip(Route::Window, offset, len)?;
        }
    }
    model.verify()?;
    Ok(format!(
        "{} lengths at {} offsets, neighbours unchanged",
        lengths.len(),
        offsets.len() + 1
    ))
}

pub fn page_edges(harness: &Harness) -> Result<String> {
    let page = harness.page;
    let buffer = harness.gpu.alloc(3 * page + 1)?;
    let mut model = harness.model(&buffer)?;
    let ranges = [
        (page - 1, 2),
        (page - 1, 1),
        (page, 1),
        (page, page),
        (page - 3, page + 6),
        (3 * page, 1),
        (64 * KIB - 1, 2),
    ];
    for (offset, len) in ranges {
        harness.gpu.trim();
        model.round_trip(Route::Window, offset, len)?;
    }
    model.verify()?;
    Ok(format!(
        "up to, over and from the edges of {} pages",
        size(page)
    ))
}

pub fn bad_ranges(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(1000)?;
    let mut model = harness.model(&buffer)?;

    for route in ROUTES {
        for offset in [993, 1001, u64::MAX - 3] {
            refused(
                "a write out of bounds",
                buffer.write_via(route, offset, &[0; 8]),
                OutOfBounds,
            )?;
            refused(
                "a read out of bounds",
                buffer.read_via(route, offset, &mut [0; 8]),
                OutOfBounds,
            )?;
        }
        buffer.write_via(route, 1000, &[])?;
    }
    refused("a fill out of bounds", buffer.fill(0..1001, 0), OutOfBounds)?;
    refused(
        "a lease out of bounds",
        buffer.lease(999..1001),
        OutOfBounds,
    )?;
    refused(
        "a batch out of bounds",
        buffer.write_batch(&[(0, &[0; 8]), (999, &[0; 8])]),
        OutOfBounds,
    )?;
    model.verify()?;
    Ok("refused before any byte moved; empty ranges succeed".into())
}

pub fn past_4_gib(harness: &Harness) -> Result<String> {
    let buffer = harness.large_buffer(4 * GIB + MIB)?;
    // An offset that is cut to 32 bits lands here.
    let mut low = Model::new(&harness.verifier, &buffer, 0..MIB)?;
    let mut high = Model::new(&harness.verifier, &buffer, 4 * GIB - MIB..buffer.len())?;
    for route in ROUTES {
        high.round_trip(route, 4 * GIB - 70_001, 140_003)?;
        high.round_trip(route, buffer.len() - 4099, 4099)?;
    }
    buffer
        .lease(4 * GIB + 5..4 * GIB + 105)?
        .write_at(0, high.change(4 * GIB + 5, 100))?;
    high.verify()?;
    low.verify()?;
    Ok("every route and a lease, over and past the 4 GiB mark".into())
}

pub fn routes(harness: &Harness) -> Result<String> {
    let buffer = harness.gpu.alloc(BULK + 1000)?;
    let mut model = harness.model(&buffer)?;
    let before = harness.gpu.stats().staging;
    model.write(Route::Engine, 1, BULK)?;
    let stats = harness.gpu.stats();
    ensure!(
        stats.staging > before || stats.page_lock_failures > 0,
        "a bulk write was not staged: {stats}"
    );
    model.verify()?;
    for route in ROUTES {
        for len in [8, 4 * KIB + 1, 100_003, 700_001, BULK] {
            model.round_trip(route, 13, len)?;
        }
    }
    let mut locked = harness.gpu.alloc_host(BULK as usize)?;
    locked.copy_from_slice(model.change(7, BULK));
    buffer.write_via(Route::Engine, 7, &locked)?;
    model.verify()?;
    buffer.read_via(Route::Engine, 501, &mut locked)?;
    model.expect(501, &locked)?;
    let long = harness.gpu.alloc(LONGEST + 1000)?;
    harness
        .model(&long)?
        .round_trip(Route::Engine, 13, LONGEST)?;
    let [all, engine] = [BULK, LONGEST].map(size);
    Ok(format!(
        "every route from 8 bytes to {all}, and the engine at {engine}; page-locked memory too"
    ))
}

/// No verifier, flush or wait comes between the calls, so only the library orders them.
pub fn mixed_routes(harness: &Harness) -> Result<String> {
    const ROUNDS: u64 = 20;
    let buffer = harness.gpu.alloc(MIB)?;
    let mut model = harness.model(&buffer)?;
    for (round, len) in (0..ROUNDS).zip([8, 300, 5000, 70_000].into_iter().cycle()) {
        for choice in 0..27 {
            let [first, second, reader] = [1, 3, 9].map(|step| ROUTES[choice / step % 3]);
            model.write(first, round, len)?;
            model.write(second, round + 2, len)?;
            model
                .check_read(reader, round, len + 2)
                .with_context(|| format!("{first}, {second}, then read by {reader}"))?;
        }
    }
    model.verify()?;
    Ok(format!(
        "two overlapping writes and a read, by all 27 choices of route, {ROUNDS} times"
    ))
}

pub fn fill(harness: &Harness) -> Result<String> {
    for route in ROUTES {
        let buffer = harness.routed(route)?.alloc(BULK + 1000)?;
        let mut model = harness.model(&buffer)?;
        for (offset, len, byte) in [(501, BULK, 0xA5), (3, 1, 0), (harness.page - 7, 77, 0xFF)] {
            buffer.fill(offset..offset + len, byte)?;
            model.at(offset, len).fill(byte);
        }
        model.verify().with_context(|| format!("by {route}"))?;
    }
    Ok("short and long ranges by every route".into())
}

pub fn batches(harness: &Harness) -> Result<String> {
    // Scattered ranges, then one that overwrites several of them.
    let mut ranges: Vec<_> = (0..60)
        .map(|n| (n * 1_000_003 % (BULK - 3000), 1 + n * 47))
        .collect();
    ranges.push((1, 300_001));
    for route in ROUTES {
        let buffer = harness.routed(route)?.alloc(BULK)?;
        let mut model = harness.model(&buffer)?;
        // With one slot resident, an automatic batch takes both routes.
        let _resident = buffer.lease(0..1)?;
        let mut parts: Vec<_> = ranges
            .iter()
            .map(|&(at, len)| (at, model.change(at, len).to_vec()))
            .collect();
        let writes = parts.iter().map(|(at, bytes)| (*at, &bytes[..]));
        buffer.write_batch(&Vec::from_iter(writes))?;
        model
            .verify()
            .with_context(|| format!("written by {route}"))?;
        model.write_externally(0, BULK)?;
        let reads = parts.iter_mut().map(|(at, out)| (*at, &mut out[..]));
        buffer.read_batch(&mut Vec::from_iter(reads))?;
        for (at, out) in parts {
            model
                .expect(at, &out)
                .with_context(|| format!("read by {route}"))?;
        }
    }
    Ok(format!(
        "{} ranges, some overlapping, by every route",
        ranges.len()
    ))
}

pub fn cursor(harness: &Harness) -> Result<String> {
    const STEP: usize = 10_007;
    for route in ROUTES {
        let buffer = harness.routed(route)?.alloc(BULK)?;
        let mut model = harness.model(&buffer)?;
        let mut cursor = buffer.cursor();
        cursor.seek(SeekFrom::Start(5))?;
        for piece in model.change(5, BULK - 5).chunks(STEP) {
            cursor.write_all(piece)?;
        }
        ensure!(cursor.write(&[0]).is_err(), "a write at the end succeeded");
        cursor.flush()?;
        model
            .verify()
            .with_context(|| format!("written by {route}"))?;

        let mut out = vec![0; MIB as usize];
        let start = cursor.seek(SeekFrom::End(-(MIB as i64)))?;
        for (piece, at) in out.chunks_mut(STEP).zip((start..).step_by(STEP)) {
            // The next read must see this write, which does not go through the cursor.
            if at % 8 == 0 {
                buffer.write_at(at, model.change(at, 3))?;
            }
            cursor.read_exact(piece)?;
        }
        model
            .expect(start, &out)
            .with_context(|| format!("read by {route}"))?;
        ensure!(cursor.read(&mut out)? == 0, "a read at the end gave bytes");
    }
    Ok("sequential writes, seeks, and reads between other writes, by every route".into())
}

pub fn copy_from(harness: &Harness) -> Result<String> {
    let source = harness.gpu.alloc(BULK + 10)?;
    let target = harness.gpu.alloc(BULK + 100)?;
    let mut from = harness.model(&source)?;
    let mut to = harness.model(&target)?;
    from.write(Route::Window, 3, BULK)?;
    target.copy_from(41, &source, 3..3 + BULK)?;
    to.at(41, BULK).copy_from_slice(from.at(3, BULK));
    to.check_read(Route::Window, BULK, 100)?;
    let overlap = target.copy_from(0, &target, 5..105);
    refused_as("a copy onto itself", overlap, |error| {
        matches!(error, Error::Invalid { .. })
    })?;
    from.verify()?;
    to.verify()?;
    Ok("in order with window writes before it and window reads after it".into())
}

pub fn swaps(harness: &Harness) -> Result<String> {
    let owned = harness
        .verifier
        .context()
        .map(|context| context.new_stream())
        .transpose()?;
    let stream = owned.as_ref().map_or(Stream::DEFAULT, Stream::from);
    let buffer = harness.gpu.alloc(BULK + 100)?;
    let mut model = harness.model(&buffer)?;
    let mut up = harness.gpu.alloc_host(BULK as usize)?;
    let down = harness.gpu.alloc_host(BULK as usize)?;
    up.copy_from_slice(model.change(9, BULK));

    let swap_in = buffer.swap_in(9, up, stream)?;
    if let Some(stream) = &owned {
        queue_fill(stream, &buffer, 1000, 8000, 0x5A)?;
        model.at(1000, 8000).fill(0x5A);
    }
    let swap_out = buffer.swap_out(50, down, stream)?;
    model
        .check_read(Route::Window, BULK - 50, 100)
        .context("a window read overtook a swap")?;
    model.expect(50, &swap_out.wait()?).context("swapped out")?;
    ensure!(
        swap_in.is_done()?,
        "a swap has not ended, though a later one on its stream has"
    );
    model.verify()?;
    Ok("in, then out, in order with their stream and with a window read".into())
}
