//! Batches, in both of their forms.

use std::ops::Range;

use gdr_window::{Buffer, Error, GIB, KIB, MIB, Route, Row, sim::Call};
use proptest::{collection::vec, prelude::*, sample::select};

use super::{WAYS, for_all, open};
use crate::support::kit::{pattern, read, refused};

/// The length of the buffer and of the host array in a random table.
pub const LEN: u64 = 3 * MIB;

pub fn row(host_offset: u64, buffer_offset: u64, len: u64) -> Row {
    Row {
        host_offset,
        buffer_offset,
        len,
    }
}

fn bytes(offset: u64, len: u64) -> Range<usize> {
    offset as usize..(offset + len) as usize
}

/// Returns blocks that lie side by side on the host, and shuffled with gaps in the buffer. Their
/// number must be a power of two.
pub fn shuffled(count: u64, len: u64) -> Vec<Row> {
    let block = |index| row(index * len, index * 40_503 % count * 2 * len, len);
    (0..count).map(block).collect()
}

/// Makes a write by the plain model, and returns what the buffer should then hold.
pub fn written(mut device: Vec<u8>, host: &[u8], rows: &[Row]) -> Vec<u8> {
    for row in rows {
        device[bytes(row.buffer_offset, row.len)]
            .copy_from_slice(&host[bytes(row.host_offset, row.len)]);
    }
    device
}

/// Writes the rows and reads them back, and compares both sides with the model.
#[track_caller]
pub fn round_trip(buffer: &Buffer, host: &mut [u8], rows: &[Row]) {
    let before = read(buffer, Route::Engine, 0, buffer.len());
    let seed = !before[rows
        .first()
        .map_or(0, |row| row.buffer_offset % buffer.len()) as usize];
    host.copy_from_slice(&pattern(seed, host.len() as u64));
    buffer.write_rows(host, rows).unwrap();
    let device = written(before, host, rows);
    assert!(
        read(buffer, Route::Engine, 0, buffer.len()) == device,
        "wrong bytes were written"
    );

    host.fill(7);
    let back = Vec::from_iter(
        rows.iter()
            .map(|it| row(it.buffer_offset, it.host_offset, it.len)),
    );
    let expected = written(host.to_vec(), &device, &back);
    buffer.read_rows(host, rows).unwrap();
    assert!(*host == expected, "wrong bytes were read");
}

/// Tables of stretches, in each of which the rows step evenly on both sides and wrap around. So
/// rows adjoin, repeat, overlap or stay apart, in tables of any length.
fn tables() -> impl Strategy<Value = Vec<Row>> {
    let len = prop_oneof![0..9_u64, 1..300_u64, select(&[256, 4096, 40_000, LEN][..])];
    let count = prop_oneof![4 => 1..4_u64, 2 => 1..100_u64, 1 => 1..10_000_u64];
    let steps = [
        select(&[0, 1, 1, 2, 3, 40_503][..]),
        select(&[0, 1, 2, 2, 3, 40_503][..]),
    ];
    let stretch = (len, count, [0..LEN, 0..LEN], steps).prop_map(|(len, count, starts, steps)| {
        let place =
            |side: usize, index| (starts[side] + index * steps[side] * len) % (LEN - len + 1);
        let indices = 0..count.min(LEN / len.max(1));
        Vec::from_iter(indices.map(|index| row(place(0, index), place(1, index), len)))
    });
    vec(stretch, 0..5).prop_map(|stretches| stretches.concat())
}

/// The buffer and the host array must have `LEN` bytes.
pub fn check_random(buffer: &Buffer, host: &mut [u8], cases: u32, seed: u64) {
    let host = std::cell::RefCell::new(host);
    for_all(cases, seed, tables(), |rows| {
        round_trip(buffer, &mut host.borrow_mut(), &rows);
        Ok(())
    });
}

#[test]
fn random_tables_match_the_model() {
    for (seed, way) in (0..).zip(WAYS) {
        let (_, gpu) = open(way);
        check_random(
            &gpu.alloc(LEN).unwrap(),
            &mut vec![0; LEN as usize],
            25,
            seed,
        );
        assert_eq!(
            gpu.stats().kernel_bytes > 0,
            matches!(seed, 0 | 1 | 5),
            "way {seed}"
        );
    }
}

#[test]
fn slices_take_the_same_path_as_rows() {
    let (_, gpu) = open(|gpu| gpu);
    let buffer = gpu.alloc(2 * MIB).unwrap();
    let rows = shuffled(4096, 256);
    let host = pattern(1, MIB);
    let offsets = || rows.iter().map(|row| row.buffer_offset);
    buffer
        .write_batch(&Vec::from_iter(offsets().zip(host.chunks(256))))
        .unwrap();
    let mut out = vec![0; host.len()];
    buffer
        .read_batch(&mut Vec::from_iter(offsets().zip(out.chunks_mut(256))))
        .unwrap();
    assert!(out == host && gpu.stats().kernel_bytes == 2 * MIB);
    assert!(read(&buffer, Route::Engine, 0, 2 * MIB) == written(vec![0; 2 << 20], &host, &rows));
}

/// A long table is searched for overlaps in buckets of addresses, on several threads.
#[test]
fn one_overlap_in_a_long_table_is_found_wherever_it_is() {
    let (_, gpu) = open(|gpu| gpu);
    let buffer = gpu.alloc(256 * KIB).unwrap();
    let mut host = vec![0; 256 << 10];
    let last = 256 * KIB - 16;
    for extra in [
        row(9, 7, 1),
        row(128 * KIB - 1, last + 7, 1),
        row(200 * KIB, 8 * KIB - 1, 2),
        row(8 * KIB - 1, 8, 2),
        row(130 * KIB, 8, 100 * KIB),
    ] {
        for place in [0, 16_384] {
            let mut rows = shuffled(16_384, 8);
            rows.insert(place, extra);
            round_trip(&buffer, &mut host, &rows);
        }
    }
}

#[test]
fn a_bad_row_is_refused_by_its_index_before_any_byte_moves() {
    let (sim, gpu) = open(|gpu| gpu);
    let buffer = gpu.alloc(100).unwrap();
    let mut host = [1; 50];
    for (bad, words) in [
        (
            row(0, 91, 10),
            "10 bytes at offset 91 in row 2: there are only 100",
        ),
        (
            row(41, 0, 10),
            "host array 10 bytes at offset 41 in row 2: there are only 50",
        ),
        (row(0, 101, 0), "offset 101 in row 2"),
        (row(1, 1, u64::MAX), "in row 2"),
        (row(u64::MAX, 0, 2), "in row 2"),
    ] {
        let rows = [row(0, 0, 50), row(50, 100, 0), bad];
        refused(buffer.write_rows(&host, &rows), &[words]);
        let error = refused(buffer.read_rows(&mut host, &rows), &[words]);
        assert!(matches!(error, Error::OutOfBounds { row: Some(2), .. }));
    }
    refused(buffer.write_batch(&[(0, &[1]), (100, &[1])]), &["in row 1"]);
    buffer.write_rows(&[], &[]).unwrap();
    buffer.read_rows(&mut [], &[row(0, 100, 0)]).unwrap();
    assert_eq!(
        (host, sim.calls(Call::Copy), gpu.stats().maps),
        ([1; 50], 0, 0)
    );
}

#[test]
fn each_kind_of_batch_takes_the_cheapest_way() {
    // The bytes that the GPU moved, those that the kernel moved, and the calls of the engine.
    let ways = |route, rows: &[Row]| {
        let (sim, gpu) = open(|gpu| gpu.threads(0));
        let buffer = gpu.alloc(4 * MIB).unwrap();
        let _resident = buffer.lease(..KIB).unwrap();
        buffer
            .write_rows_via(route, &vec![1; 1 << 20], rows)
            .unwrap();
        (
            gpu.stats().engine_bytes,
            gpu.stats().kernel_bytes,
            sim.calls(Call::Copy),
        )
    };
    assert_eq!(ways(Route::Auto, &shuffled(8, 64)), (0, 0, 0));
    assert_eq!(ways(Route::Engine, &shuffled(8, 64)), (512, 0, 1));
    assert_eq!(
        ways(Route::Auto, &shuffled(16, 32 * KIB)[1..]),
        (480 * KIB, 0, 2)
    );
    assert_eq!(ways(Route::Auto, &shuffled(4096, 256)), (MIB, MIB, 0));
    assert_eq!(ways(Route::Engine, &shuffled(4096, 256)), (MIB, 0, 2));
    assert_eq!(ways(Route::Window, &shuffled(4096, 256)), (0, 0, 0));
    // Neighbours in the buffer are one range to the GPU, wherever they are on the host.
    let neighbours = shuffled(4096, 256)
        .into_iter()
        .map(|it| row(it.buffer_offset / 2, MIB + it.host_offset, 256));
    assert_eq!(ways(Route::Auto, &Vec::from_iter(neighbours)), (MIB, 0, 2));
}

/// The engine would get any chunk of these blocks that was packed at an odd address.
#[test]
fn one_odd_row_misaligns_only_its_own_chunk() {
    let (_, gpu) = open(|gpu| gpu.threads(0));
    let buffer = gpu.alloc(16 * MIB).unwrap();
    let rows = [&[row(0, 16 * KIB, 3)], &shuffled(512, 16 * KIB)[..]].concat();
    buffer.write_rows(&vec![1; 8 << 20], &rows).unwrap();
    assert!((6 * MIB..7 * MIB).contains(&gpu.stats().kernel_bytes));
}

#[test]
fn a_crossover_that_is_set_holds_for_a_batch_too() {
    for (crossover, by_engine) in [(256, 0), (255, MIB)] {
        let (_, gpu) = open(|gpu| gpu.budget(4 * MIB).write_crossover(crossover));
        let buffer = gpu.alloc(2 * MIB).unwrap();
        let _resident = buffer.lease(..).unwrap();
        buffer
            .write_rows(&vec![1; 1 << 20], &shuffled(4096, 256))
            .unwrap();
        assert_eq!(gpu.stats().engine_bytes, by_engine);
    }
}

#[test]
fn the_window_route_maps_each_page_of_a_shuffled_batch_once() {
    let (_, gpu) = open(|gpu| gpu.route(Route::Window).threads(0));
    let buffer = gpu.alloc(GIB).unwrap();
    let rows = Vec::from_iter((0..1000).map(|index| row(0, index % 100 * MIB + index, 1)));
    buffer.write_rows(&[1], &rows).unwrap();
    assert_eq!(gpu.stats().maps, 100);
}

#[test]
fn staging_stays_bounded_whatever_the_batch() {
    let (sim, gpu) = open(|gpu| gpu.threads(20));
    let buffer = gpu.alloc(128 * MIB).unwrap();
    buffer
        .write_rows(&vec![1; 64 << 20], &shuffled(32_768, 2 * KIB))
        .unwrap();
    assert!(gpu.stats().staging <= 56 * MIB);
    assert!(sim.counts().page_locked <= gpu.stats().staging + 4 * KIB);
}

#[test]
fn a_batch_works_with_small_staging_chunks_or_without_its_kernel() {
    for (call, skip, times) in [
        (Call::PageLock, 0, 2),
        (Call::PageLock, 0, u64::MAX),
        (Call::PageLock, 1, u64::MAX),
        (Call::Launch, 1, 2),
    ] {
        let (sim, gpu) = open(|gpu| gpu.threads(0));
        sim.fail(call, skip, times);
        let buffer = gpu.alloc(2 * MIB).unwrap();
        buffer
            .write_rows(&[0; 1 << 20], &shuffled(4096, 256))
            .unwrap();
        round_trip(&buffer, &mut vec![0; 1 << 20], &shuffled(4096, 256));
    }
}

#[test]
fn a_failed_batch_can_be_resumed_from_what_it_says_is_done() {
    let host = pattern(3, 8 * MIB);
    let apart = shuffled(128, 64 * KIB);
    let overlapping = [&[row(5, 15 * MIB, MIB)], &apart[..]].concat();
    for (rows, counts_progress) in [(apart, true), (overlapping, false)] {
        let (sim, gpu) = open(|gpu| gpu.threads(0));
        let buffer = gpu.alloc(16 * MIB).unwrap();
        sim.fail(Call::Copy, 3, 1);
        let done = match buffer.write_rows(&host, &rows).unwrap_err() {
            Error::Partial { done, len, .. } if len == 8 * MIB => done,
            _ => 0,
        };
        assert_eq!(done > 0, counts_progress);
        buffer
            .write_rows(&host, &rows[(done / (64 * KIB)) as usize..])
            .unwrap();
        assert!(
            read(&buffer, Route::Engine, 0, 16 * MIB) == written(vec![0; 16 << 20], &host, &rows)
        );
    }
}
