//! Routes, cursors, batches and swaps, on the simulator.

use std::io::{self, Read, Seek, SeekFrom, Write};

use gdr_window::{
    Buffer, Error, GIB, Gpu, GpuBuilder, KIB, MIB, Route, Stream,
    sim::{Call, Sim},
};

use crate::support::kit::pattern;

const ROUTES: [Route; 3] = [Route::Auto, Route::Window, Route::Engine];

fn open(len: u64, settings: impl FnOnce(GpuBuilder) -> GpuBuilder) -> (Sim, Gpu, Buffer) {
    let sim = Sim::new().unwrap();
    let gpu = settings(
        Gpu::builder()
            .sim(&sim)
            .budget(4 * MIB)
            .threads(3)
            .idle_timeout(None),
    )
    .open()
    .unwrap();
    let buffer = gpu.alloc(len).unwrap();
    (sim, gpu, buffer)
}

fn on_device(sim: &Sim, buffer: &Buffer, offset: u64, len: usize) -> Vec<u8> {
    let mut out = vec![0; len];
    sim.read(buffer.device_ptr() + offset, &mut out).unwrap();
    out
}

#[test]
fn every_route_reads_what_every_route_wrote_across_4_gib() {
    let (sim, _, buffer) = open(16 * GIB, |gpu| gpu);
    for (seed, len) in (0..).zip([1, 100, 70 * KIB, 9 * MIB + 5]) {
        for (turn, write) in (0..).zip(ROUTES) {
            let offset = 4 * GIB - len / 2;
            let sent = pattern(3 * seed + turn, len);
            buffer.write_via(write, offset, &sent).unwrap();
            assert!(
                on_device(&sim, &buffer, offset - 1, sent.len() + 2)
                    == [&[0], &sent[..], &[0]].concat()
            );
            for read in ROUTES {
                let mut out = vec![0; sent.len()];
                buffer.read_via(read, offset, &mut out).unwrap();
                assert!(out == sent, "{write} then {read}, {len} bytes");
            }
        }
    }
}

#[test]
fn bad_ranges_are_refused_before_any_byte_moves_and_empty_ones_succeed() {
    let (sim, gpu, buffer) = open(100, |gpu| gpu);
    for route in ROUTES {
        assert!(matches!(
            buffer.write_via(route, 99, &[1; 2]),
            Err(Error::OutOfBounds {
                offset: 99,
                len: 2,
                size: 100,
                ..
            })
        ));
        assert!(matches!(
            buffer.read_via(route, u64::MAX, &mut [0; 2]),
            Err(Error::OutOfBounds { .. })
        ));
        buffer.write_via(route, 100, &[]).unwrap();
    }
    assert!(matches!(
        buffer.write_batch(&[(0, &[1]), (100, &[1])]),
        Err(Error::OutOfBounds { offset: 100, .. })
    ));
    assert!(matches!(
        buffer.fill(..=u64::MAX, 1),
        Err(Error::OutOfBounds { .. })
    ));
    assert!(matches!(
        buffer.leases(50..101).collect::<Vec<_>>()[..],
        [Err(Error::OutOfBounds { .. })]
    ));
    assert!(
        matches!(gpu.alloc(u64::MAX), Err(Error::OutOfMemory { total, .. }) if total == 16 * GIB)
    );
    assert_eq!((sim.calls(Call::Pin), sim.calls(Call::Copy)), (0, 0));

    let empty = gpu.alloc(0).unwrap();
    empty
        .fill(.., 1)
        .and(empty.flush())
        .and(empty.lease(..).unwrap().flush())
        .unwrap();
    assert_eq!(empty.leases(..).count(), 0);
}

#[test]
fn auto_maps_a_page_in_repeated_use_and_no_other() {
    let (_, gpu, buffer) = open(GIB, |gpu| gpu.map_after(3).read_crossover(4 * KIB));
    let write = |offset| buffer.write_via(Route::Auto, offset, &[1; 8]).unwrap();
    for _ in 0..5 {
        assert!(
            (MIB..GIB)
                .step_by(4 << 20)
                .all(|offset| write(offset) == Route::Engine)
        );
    }
    assert_eq!(
        [0; 4].map(write),
        [Route::Engine, Route::Engine, Route::Window, Route::Window]
    );
    let read = |len| buffer.read_via(Route::Auto, 0, &mut vec![0; len]).unwrap();
    assert_eq!([4096, 4097].map(read), [Route::Window, Route::Engine]);
    assert_eq!(
        buffer
            .write_via(Route::Auto, 0, &pattern(0, 2 * MIB))
            .unwrap(),
        Route::Engine
    );
    assert_eq!(gpu.stats().maps, 1);
}

#[test]
fn without_a_window_auto_copies_and_window_says_why() {
    let sim = Sim::builder().can_pin(false).build().unwrap();
    let buffer = Gpu::builder()
        .sim(&sim)
        .map_after(1)
        .open()
        .unwrap()
        .alloc(MIB)
        .unwrap();
    assert_eq!(
        buffer.write_via(Route::Auto, 5, b"abc").unwrap(),
        Route::Engine
    );
    assert_eq!(on_device(&sim, &buffer, 5, 3), b"abc");
    let refused = buffer.write_via(Route::Window, 5, b"xyz").unwrap_err();
    assert!(
        matches!(&refused, Error::NoWindow { reasons, .. } if reasons.contains("unsupported")),
        "{refused}"
    );
}

#[test]
fn staging_shrinks_and_then_goes_when_page_locking_fails() {
    for (failures, staging) in [(0, 4 * MIB), (1, MIB), (2, 256 * KIB), (u64::MAX, 0)] {
        let (sim, gpu, buffer) = open(8 * MIB, |gpu| gpu.threads(0));
        sim.fail(Call::PageLock, 0, failures);
        let sent = pattern(1, 8 * MIB);
        let mut out = vec![0; 8 << 20];
        buffer
            .write_at(0, &sent)
            .and(buffer.read_at(0, &mut out))
            .unwrap();
        assert!(out == sent);
        assert_eq!(
            (gpu.stats().staging, gpu.stats().page_lock_failures),
            (staging, failures.min(3))
        );
    }
    let (sim, _, buffer) = open(8 * MIB, |gpu| gpu.page_locking(false));
    buffer
        .write_at(0, &pattern(1, 8 * MIB))
        .and(buffer.read_at(0, &mut [0; 8]))
        .unwrap();
    assert_eq!(sim.calls(Call::PageLock), 0);
}

#[test]
fn a_failure_midway_says_which_bytes_are_done() {
    for (route, call) in [(Route::Window, Call::Pin), (Route::Engine, Call::Copy)] {
        let (sim, _, buffer) = open(64 * MIB, |gpu| gpu.threads(0));
        sim.fail(call, 5, u64::MAX);
        let sent = pattern(1, 60 * MIB);
        let Err(Error::Partial { done, len, .. }) = buffer.write_via(route, 3, &sent) else {
            panic!("{route} did not fail so")
        };
        assert!(0 < done && done < len && len == 60 * MIB);
        assert!(on_device(&sim, &buffer, 3, done as usize) == sent[..done as usize]);
    }
}

#[test]
fn the_engine_moves_exactly_its_bytes_on_either_side_of_each_threshold() {
    for (threads, longest_split) in [(1, 8 * MIB), (3, 16 * MIB), (15, 56 * MIB)] {
        let (sim, _, buffer) = open(64 * MIB, |gpu| gpu.threads(threads).route(Route::Engine));
        for (seed, len) in (0..).zip([MIB - 1, MIB, 3 * MIB + 77, longest_split - 1, longest_split])
        {
            let sent = pattern(seed, len + 3);
            let mut out = vec![0; len as usize + 6];
            buffer.write_at(4099, &sent[3..]).unwrap();
            assert!(
                on_device(&sim, &buffer, 4098, len as usize + 2)
                    == [&[0], &sent[3..], &[0]].concat()
            );
            buffer.read_at(4099, &mut out[5..][..len as usize]).unwrap();
            assert!(
                out == [&[0; 5], &sent[3..], &[0]].concat(),
                "{len} bytes with {threads} workers"
            );
        }
    }
}

#[test]
fn copies_of_a_mib_are_staged_only_where_workers_can_help() {
    let staging = |settings: fn(GpuBuilder) -> GpuBuilder, len| {
        let (_, gpu, buffer) = open(8 * MIB, |gpu| settings(gpu).route(Route::Engine));
        (0..10).for_each(|_| buffer.write_at(0, &vec![1; len]).unwrap());
        let after_writes = gpu.stats().staging;
        (0..10).for_each(|_| buffer.read_at(0, &mut vec![0; len]).unwrap());
        [after_writes, gpu.stats().staging].map(|bytes| bytes / MIB)
    };
    assert_eq!(staging(|gpu| gpu, 1 << 20), [4, 16]);
    assert_eq!(staging(|gpu| gpu.threads(15), 1 << 20), [4, 32]);
    assert_eq!(
        staging(|gpu| gpu.threads(15), 8 << 20),
        [4, 32],
        "more threads need no more buffers"
    );
    assert_eq!(staging(|gpu| gpu, (1 << 20) - 1), [0, 0]);
    assert_eq!(staging(|gpu| gpu, 1000), [0, 4], "short reads are staged");
    assert_eq!(staging(|gpu| gpu.threads(0), 1 << 20), [0, 0]);
    assert_eq!(staging(|gpu| gpu.page_locking(false), 1 << 20), [0, 0]);
}

#[test]
fn a_refused_spare_buffer_is_not_asked_for_again_and_shrinks_nothing() {
    let (sim, gpu, buffer) = open(MIB, |gpu| gpu.route(Route::Engine));
    sim.fail(Call::PageLock, 1, u64::MAX);
    (0..10).for_each(|_| buffer.read_at(0, &mut vec![0; 1 << 20]).unwrap());
    assert_eq!(
        (
            sim.calls(Call::PageLock),
            gpu.stats().staging,
            gpu.stats().page_lock_failures
        ),
        (2, 4 * MIB, 0)
    );
}

#[test]
fn a_split_copy_uses_whichever_staging_buffers_can_be_page_locked() {
    for (skip, failures) in [(0, 1), (1, 1), (2, 2), (1, u64::MAX), (0, u64::MAX)] {
        let (sim, _, buffer) = open(15 * MIB, |gpu| gpu.route(Route::Engine));
        sim.fail(Call::PageLock, skip, failures);
        for seed in 0..3 {
            let sent = pattern(seed, 15 * MIB - 1);
            let mut out = vec![0; (15 << 20) - 1];
            buffer
                .write_at(1, &sent)
                .and(buffer.read_at(1, &mut out))
                .unwrap();
            assert!(out == sent, "{failures} failures after {skip}");
        }
    }
}

#[test]
fn a_staged_read_that_fails_has_delivered_the_bytes_that_it_says_are_done() {
    let (sim, _, buffer) = open(60 * MIB, |gpu| gpu.threads(15).route(Route::Engine));
    let sent = pattern(1, 60 * MIB);
    buffer.write_at(0, &sent).unwrap();
    for len in [50 << 20, 60 << 20] {
        let mut out = vec![0; len];
        sim.fail(Call::Copy, 20, u64::MAX);
        let done = match buffer.read_at(0, &mut out).unwrap_err() {
            Error::Partial { done, .. } => done as usize,
            _ => 0,
        };
        // One thread takes the shorter read's chunks in order, and has 16 of them in flight.
        assert!(len > 56 << 20 || done == 10 << 20, "{done} bytes are done");
        assert!(done < len && out[..done] == sent[..done]);
    }
}

#[test]
fn a_long_write_takes_whole_slots_of_memory_at_any_alignment() {
    let (sim, gpu, buffer) = open(41 * MIB, |gpu| {
        gpu.budget(48 * MIB).threads(1).route(Route::Window)
    });
    // SAFETY: `buffer` outlives the adopted part.
    let part = unsafe { gpu.adopt_raw(buffer.device_ptr() + 200_001, 40 * MIB) }.unwrap();
    let sent = pattern(1, 40 * MIB - 7);
    part.write_at(7, &sent).unwrap();
    assert!(on_device(&sim, &buffer, 200_007, sent.len() + 2) == [&[0], &sent[..], &[0]].concat());
}

#[test]
fn a_batch_keeps_its_order_around_a_staged_range() {
    let (sim, _, buffer) = open(2 * MIB, |gpu| gpu.route(Route::Engine));
    buffer
        .write_batch(&[(0, b"aaa"), (1, &vec![b'b'; 1 << 20]), (2, b"c")])
        .unwrap();
    assert_eq!(on_device(&sim, &buffer, 0, 4), b"abcb");
}

#[test]
fn a_batch_keeps_its_order_across_routes() {
    let (sim, gpu, buffer) = open(GIB, |gpu| gpu.map_after(u32::MAX));
    let _resident = buffer.lease(0..8).unwrap();
    let edge = 64 * KIB - 2;
    // The second and fourth cross into a page with no slot, so what stays of them goes by the
    // engine.
    buffer
        .write_batch(&[
            (edge - 1, b"aaa"),
            (edge, b"bbbb"),
            (edge + 1, b"c"),
            (edge + 1, b"dd"),
            (edge, b"e"),
        ])
        .unwrap();
    assert_eq!(on_device(&sim, &buffer, edge - 1, 5), b"aeddb");
    assert_eq!(gpu.stats().engine_bytes, 3);
    let mut near = [0; 2];
    let mut across = [0; 4];
    buffer
        .read_batch(&mut [(edge, &mut across), (edge - 1, &mut near)])
        .unwrap();
    assert_eq!((&near, &across), (b"ae", b"eddb"));
}

#[test]
fn a_cursor_copies_seeks_and_stops_at_the_end() {
    let (_, _, buffer) = open(6 * MIB + 1, |gpu| gpu);
    let sent = pattern(2, buffer.len());
    let mut cursor = buffer.cursor();
    let mut back = Vec::new();
    sent.chunks(8191)
        .try_for_each(|part| cursor.write_all(part))
        .and(cursor.flush())
        .unwrap();
    assert!(
        cursor
            .write(&[1])
            .unwrap_err()
            .to_string()
            .contains("at offset 6291457: there are only 6291457 bytes")
    );
    cursor
        .rewind()
        .and(io::copy(&mut cursor, &mut back))
        .unwrap();
    assert!(back == sent);
    assert_eq!(
        cursor
            .seek(SeekFrom::End(-2))
            .and(cursor.write(&[7; 5]))
            .unwrap(),
        2
    );
    assert_eq!(
        cursor
            .seek(SeekFrom::Current(-GIB.cast_signed()))
            .unwrap_err()
            .kind(),
        io::ErrorKind::InvalidInput
    );
    assert_eq!(
        cursor
            .seek(SeekFrom::Start(u64::MAX))
            .and(cursor.read(&mut [0]))
            .unwrap(),
        0
    );
    assert!(cursor.write(&[1]).is_err());
}

#[test]
fn a_cursor_reads_nothing_ahead() {
    let (sim, _, buffer) = open(4 * MIB, |gpu| gpu.route(Route::Engine));
    let mut cursor = buffer.cursor();
    for byte in 1..=100 {
        sim.write(buffer.device_ptr(), &[byte; 800]).unwrap();
        let mut word = [0; 8];
        cursor.read_exact(&mut word).unwrap();
        assert_eq!(word, [byte; 8]);
    }
}

/// The simulator has no posted writes, but the page tables show whether a slot has been read.
#[test]
fn a_flush_of_a_buffer_with_no_slot_reads_through_another_s() {
    let is_present = |page: *mut u8| {
        let mut entry = [0; 8];
        let offset = page.addr() / rustix::param::page_size() * entry.len();
        let pagemap = std::fs::File::open("/proc/self/pagemap").unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&pagemap, &mut entry, offset as u64).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    };
    for len in [0, MIB] {
        let (_sim, gpu, written) = open(4 * MIB, |gpu| gpu);
        let other = gpu.alloc(len).unwrap();
        other
            .write_via(Route::Engine, 0, &vec![1; len as usize])
            .unwrap();
        let lease = written.lease_contiguous(..MIB).unwrap();
        lease.write_at(MIB / 2, &[1]).unwrap();
        assert!(!is_present(lease.as_mut_ptr()));
        other.flush().unwrap();
        assert!(is_present(lease.as_mut_ptr()));
    }
}

#[test]
fn swaps_give_their_host_buffer_back_and_dropped_ones_are_reused() {
    let (sim, gpu, buffer) = open(MIB, |gpu| gpu);
    let mut host = gpu.alloc_host(1000).unwrap();
    host.copy_from_slice(&pattern(4, 1000));
    let host = buffer
        .swap_in(MIB - 999, host, Stream::DEFAULT)
        .unwrap_err()
        .value;
    drop(buffer.swap_in(7, host, Stream::DEFAULT).unwrap());

    let host = gpu.alloc_host(900).unwrap();
    assert!(host.iter().all(|&byte| byte == 0) && sim.calls(Call::PageLock) == 1);
    let host = buffer
        .swap_out(7, host, Stream::DEFAULT)
        .unwrap()
        .wait()
        .unwrap();
    assert!(*host == pattern(4, 900));
    host.free();
    assert_eq!(sim.counts().page_locked, 0);
}

#[test]
fn copies_within_the_gpu_refuse_overlap_and_other_gpus() {
    let (sim, gpu, buffer) = open(MIB, |gpu| gpu);
    let (_, _, foreign) = open(MIB, |gpu| gpu);
    let source = gpu.alloc(10).unwrap();
    source
        .write_at(0, b"0123456789")
        .and(buffer.copy_from(3, &source, 2..5))
        .unwrap();
    assert_eq!(on_device(&sim, &buffer, 2, 5), b"\x00234\x00");
    assert!(matches!(
        buffer.copy_from(3, &buffer, 0..4),
        Err(Error::Invalid { .. })
    ));
    assert!(matches!(
        buffer.copy_from(0, &foreign, ..4),
        Err(Error::Invalid { .. })
    ));
}
