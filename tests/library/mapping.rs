//! Retained memory and its mappings. The drop-in's C clients, in `gdrapi/tests`, cover real faults.

use std::{os::fd::AsRawFd, thread};

use gdr_window::{
    Buffer, Error, GIB, Gpu, KIB, MIB, Route,
    mapping::{Caching, Mapping, Retained},
    probe,
    sim::Sim,
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::support::{
    cuda::{Context, GRANULE, Kind, Plain, Segments, download, upload},
    doubles::{Doubles, Setup, count, driver},
    kit::{PAGE, pattern, read, refused},
};

fn retain(gpu: &Gpu, address: u64, len: u64) -> gdr_window::Result<Retained> {
    // SAFETY: the tests own what they retain, and free nothing during the call.
    unsafe { gpu.retain(address, len) }
}

fn retain_all(gpu: &Gpu, buffer: &Buffer) -> Retained {
    retain(gpu, buffer.device_ptr(), buffer.len()).unwrap()
}

/// Whether the kernel can read the byte at an offset, which tells without a fault whether it is
/// resident.
fn is_resident(mapping: &Mapping, offset: u64) -> bool {
    let file = tempfile::tempfile().unwrap();
    let byte = mapping.as_mut_ptr().wrapping_add(offset as usize);
    // SAFETY: only the kernel reads there, and it reports an absent page as an error.
    let is_readable = unsafe { libc::write(file.as_raw_fd(), byte.cast(), 1) == 1 };
    assert_eq!(mapping.is_resident(offset), is_readable);
    is_readable
}

#[test]
fn mappings_hold_all_of_the_budget_but_the_copy_reserve() {
    for (reserve, most) in [
        (None, 6 * MIB - PAGE),
        (Some(0), 8 * MIB),
        (Some(1), 8 * MIB - PAGE),
        (Some(GIB), 4 * MIB),
    ] {
        let sim = Sim::new().unwrap();
        let builder = Gpu::builder().budget(8 * MIB);
        let gpu = reserve
            .into_iter()
            .fold(builder.sim(&sim), |builder, bytes| {
                builder.copy_reserve(bytes)
            })
            .open()
            .unwrap();
        let memory = gpu.alloc(GIB).unwrap();
        let map = |len| retain(&gpu, memory.device_ptr(), len).unwrap().map();
        assert!(
            matches!(map(most + 1), Err(Error::LeaseTooLong { .. })),
            "{reserve:?}"
        );
        let mapping = map(most).unwrap();
        assert_eq!((mapping.len(), sim.counts().pinned), (most, most));
        let next_page = retain(&gpu, memory.device_ptr() + most, 1).unwrap().map();
        assert!(reserve.is_none() || matches!(next_page, Err(Error::Leased { .. })));
        drop(next_page);
        assert_eq!(
            (map(1).unwrap().as_mut_ptr(), sim.counts().pinned),
            (mapping.as_mut_ptr(), most)
        );
        drop(mapping);
        assert_eq!(sim.counts().pinned, 0);
        refused(
            Gpu::builder().sim(&sim).copy_reserve(7).open(),
            &["copy reserve"],
        );
    }
}

#[test]
fn copies_of_any_size_reach_a_mapping_that_stays_and_one_that_slides() {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder()
        .sim(&sim)
        .budget(8 * MIB)
        .threads(2)
        .open()
        .unwrap();
    for (len, slides) in [(4 * MIB, false), (40 * MIB, true)] {
        let memory = gpu.alloc(len).unwrap();
        let retained = retain_all(&gpu, &memory);
        let mapping = if slides {
            retained.map_sliding()
        } else {
            retained.map()
        }
        .unwrap();
        drop(retained);
        for (seed, (offset, len)) in
            (0..).zip([(0, 0), (5, 3), (PAGE - 1, 64 * KIB - 1), (1, len - 2)])
        {
            let bytes = pattern(seed, len);
            let mut out = vec![0; len as usize];
            mapping
                .write_at(offset, &bytes)
                .and_then(|()| mapping.read_at(offset, &mut out))
                .unwrap();
            assert!(out == bytes && read(&memory, Route::Engine, offset, len) == bytes);
        }
        assert!(matches!(
            mapping.write_at(len - 1, &[0; 2]),
            Err(Error::OutOfBounds { .. })
        ));
    }
    assert!(sim.counts().peak_pinned <= 8 * MIB && sim.counts().pinned == 0);
}

#[test]
fn a_sliding_mapping_keeps_its_addresses_while_slots_come_and_go() {
    let gpu = Gpu::builder()
        .sim(&Sim::new().unwrap())
        .budget(4 * PAGE)
        .idle_timeout(None)
        .open()
        .unwrap();
    let memory = gpu.alloc(GIB).unwrap();
    let mapping = retain_all(&gpu, &memory).map_sliding().unwrap();
    let offsets = [9, 100 * MIB, 200 * MIB, GIB - 1];
    assert!(!offsets.iter().any(|&offset| is_resident(&mapping, offset)));
    let store = || {
        for offset in offsets {
            // SAFETY: the offset is in the mapping, and resident during the call.
            unsafe { mapping.as_mut_ptr().add(offset as usize).write_volatile(7) };
        }
    };
    mapping.with_resident(&offsets, store).unwrap();
    assert!(is_resident(&mapping, GIB - 1) && !mapping.is_resident(u64::MAX));
    mapping.write_at(MIB, &pattern(1, MIB)).unwrap();
    assert!(
        offsets.iter().all(|&offset| !is_resident(&mapping, offset)
            && read(&memory, Route::Engine, offset, 1) == [7])
    );
    assert!(matches!(
        mapping.with_resident(&[GIB], || ()),
        Err(Error::OutOfBounds { .. })
    ));
}

#[test]
fn every_kind_of_retained_memory_outlives_its_free_and_needs_no_cuda_call() {
    driver().run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().open().unwrap();
        for kind in Kind::ALL {
            let memory = kind.alloc(4 * MIB);
            let mut out = [0; 4];
            let retained = retain(&gpu, memory.start, memory.len).unwrap();
            upload(memory.start + 3 * MIB, b"kept");
            drop(memory);
            let successor = kind.alloc(4 * MIB);
            upload(successor.start + 3 * MIB, b"next");
            let calls = count("calls.cuPointerGetAttribute") + count("calls.cuCtxGetCurrent");
            for mapping in [retained.map().unwrap(), retained.map_sliding().unwrap()] {
                mapping
                    .read_at(3 * MIB, &mut out)
                    .and_then(|()| mapping.write_at(3 * MIB, &out))
                    .unwrap();
                assert_eq!(
                    (&out, retained.caching()),
                    (b"kept", Caching::WriteCombined),
                    "{kind:?}"
                );
            }
            assert_eq!(
                calls,
                count("calls.cuPointerGetAttribute") + count("calls.cuCtxGetCurrent")
            );
            assert_eq!(download(successor.start + 3 * MIB, 4), b"next");
        }
    });
}

/// Each byte of a segment holds the number of the allocation that it is, so a mapping shows whose
/// memory it reaches.
#[test]
fn overlapping_mappings_reach_their_own_memory_while_segments_are_replaced() {
    const SEGMENTS: u64 = 4;
    const PAGES: u64 = SEGMENTS * GRANULE / PAGE;
    driver().run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().copy_reserve(0).open().unwrap();
        let config = Config {
            cases: 20,
            rng_seed: RngSeed::Fixed(23),
            failure_persistence: None,
            ..Config::default()
        };
        proptest!(config, |(steps in prop::collection::vec((0..6, 0..PAGES, 0..PAGES), 1..24))| {
            let segments = Segments::new(SEGMENTS);
            let mut numbers = [0; SEGMENTS as usize];
            upload(segments.start, &vec![0; (SEGMENTS * GRANULE) as usize]);
            let mut mappings = Vec::new();
            for (number, (action, one, other)) in (1_u8..).zip(steps) {
                if action == 0 {
                    let index = one % SEGMENTS;
                    segments.replace(index);
                    upload(segments.start + index * GRANULE, &vec![number; GRANULE as usize]);
                    numbers[index as usize] = number;
                } else if action <= 2 && !mappings.is_empty() {
                    mappings.swap_remove(one as usize % mappings.len());
                } else {
                    let start = one.min(other) * PAGE;
                    let len = (one.abs_diff(other) + 1) * PAGE;
                    let mapping = retain(&gpu, segments.start + start, len).unwrap().map().unwrap();
                    mappings.push((mapping, start, numbers));
                }
                for (mapping, start, numbers) in &mappings {
                    for offset in (0..mapping.len()).step_by(PAGE as usize) {
                        let mut byte = [0];
                        mapping.read_at(offset, &mut byte).unwrap();
                        prop_assert_eq!(byte[0], numbers[((start + offset) / GRANULE) as usize]);
                    }
                }
                if numbers == [0; SEGMENTS as usize] {
                    prop_assert!(count("rm_mapped_bytes") <= SEGMENTS * GRANULE);
                }
            }
            drop(mappings);
            prop_assert_eq!(count("rm_mapped_bytes"), 0);
        });
    });
}

#[test]
fn threads_map_and_unmap_the_same_memory_within_one_copy_of_it() {
    let sim = Sim::new().unwrap();
    let gpu = Gpu::builder()
        .sim(&sim)
        .budget(8 * PAGE)
        .copy_reserve(0)
        .open()
        .unwrap();
    let memory = gpu.alloc(8 * PAGE).unwrap();
    let work = |thread: u64| {
        for round in 0..200 {
            let start = (thread + round) % 5 * PAGE;
            let mut byte = [0];
            let mapping = retain(&gpu, memory.device_ptr() + start, 4 * PAGE)
                .unwrap()
                .map()
                .unwrap();
            mapping.write_at(3 * PAGE + thread, &[round as u8]).unwrap();
            memory
                .read_via(Route::Engine, start + 3 * PAGE + thread, &mut byte)
                .unwrap();
            assert_eq!(byte, [round as u8]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
    assert_eq!(sim.counts().pinned, 0);
}

#[test]
fn a_retained_range_may_take_in_neighbours_and_gaps_but_not_empty_pages() {
    driver().knob("gpus", 2).run_cleanly(|| {
        let _context = Context::of(1);
        let gpu = Gpu::builder().device(1).open().unwrap();
        let [gap, _neighbour, ours] = [4096, 40, PAGE].map(Plain::new);
        let start = gap.0;
        drop(gap);
        assert_eq!(probe::device_of(start).unwrap(), 1);
        let retained = retain(&gpu, start, 2 * PAGE).unwrap();
        retained
            .map()
            .unwrap()
            .write_at(ours.0 - start, b"ours")
            .unwrap();
        assert_eq!(
            (retained.range(), download(ours.0, 4)),
            (start..start + 2 * PAGE, b"ours".into())
        );
        for (address, len) in [
            (start, 2 * PAGE + 1),
            (start, 0),
            (start, u64::MAX),
            (start + MIB, 1),
            (0, 1),
        ] {
            assert!(
                matches!(
                    retain(&gpu, address, len),
                    Err(Error::NotDeviceMemory { .. })
                ),
                "{address:#x} {len}"
            );
        }
        assert!(probe::device_of(start + MIB).is_err());
    });
}

#[test]
fn the_driver_is_checked_without_starting_cuda() {
    let driver = driver();
    for (doubles, reason) in [
        (driver.clone(), None),
        (Doubles::new(Setup::Driver(525)), None),
        (Doubles::new(Setup::CudaOnly), Some("/dev/nvidiactl")),
        (
            Doubles::new(Setup::Driver(525)).knob("driver_version", 11080),
            Some("older than branch 525"),
        ),
        (driver.clone().knob("mig", 1), Some("MIG")),
        (
            driver.clone().env("CUDA_VISIBLE_DEVICES", "MIG-1"),
            Some("MIG"),
        ),
        (
            driver.clone().knob("confidential", 1),
            Some("confidential computing"),
        ),
        (
            driver.env("GDR_WINDOW_THREADS", "many"),
            Some("GDR_WINDOW_THREADS"),
        ),
    ] {
        doubles.run_cleanly(|| {
            match reason {
                Some(reason) => drop(refused(probe::check_driver(), &[reason])),
                None => probe::check_driver().unwrap(),
            }
            assert!(probe::device_of(1 << 45).is_err() && count("calls.cuInit") == 0);
        });
    }
}
