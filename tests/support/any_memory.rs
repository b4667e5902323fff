//! The `driver` back end on every kind of memory. Each body runs against the doubles and on a real GPU.
#![allow(dead_code, reason = "each test binary uses a part of this module")]

use std::fs;

use gdr_window::{Backend, Error, KIB, MIB, Route, Stream};

use super::{
    cuda::{COMPRESSIBLE, GRANULE, Kind, POSIX_FD, Segments, address, adopt, download, free_memory, upload},
    kit::{eventually, pattern, read, refused, round_trip},
    rows::{assert_stale, fill_the_middle, on_gpu},
};

/// The size of a pool's blocks.
const POOL_BLOCK: u64 = 32 * MIB;

pub fn every_kind_slides_from_an_interior_pointer_over_several_objects() {
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let (_before, memory) = (kind.alloc(5000), kind.alloc(POOL_BLOCK + 10 * MIB));
            fill_the_middle(gpu, memory.start, memory.len);
            assert_eq!(memory.adopt(gpu).backend().unwrap(), Backend::Driver, "{kind:?}");
        }
        assert!(gpu.stats().evictions > 0 && gpu.stats().peak_mapped <= gpu.stats().budget);
    });
}

pub fn a_contiguous_lease_crosses_a_pool_s_blocks() {
    on_gpu(|gpu| {
        let memory = Kind::Pool.alloc(POOL_BLOCK + 4 * MIB);
        let seam = POOL_BLOCK - memory.start % POOL_BLOCK;
        let lease = memory.adopt(gpu).lease_contiguous(seam - 4..seam + 4).unwrap();
        lease.write_at(0, b"one seam").and_then(|()| lease.flush()).unwrap();
        assert_eq!(download(memory.start + seam - 4, 8), b"one seam");
    });
}

/// A real pool moves its blocks to other addresses, and then turns many exports down.
pub fn every_block_of_a_fragmented_pool_has_the_right_bytes() {
    on_gpu(|gpu| {
        let (mut live, mut state) = (Vec::new(), 1_u64);
        let mut random = |below: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % below
        };
        for turn in 0..300_u64 {
            if live.len() > 20 {
                live.swap_remove(random(20) as usize);
            }
            let most = if random(3) == 0 { 100 * KIB } else { 90 * MIB };
            let memory = Kind::Pool.alloc(16 + random(most));
            let buffer = memory.adopt(gpu);
            for offset in (0..memory.len - 16).step_by(15 << 20).chain([memory.len - 8]) {
                let mark = (turn << 32 | offset).to_le_bytes();
                upload(memory.start + offset, &mark);
                buffer.wait_for(Stream::DEFAULT).unwrap();
                assert_eq!(read(&buffer, Route::Window, offset, 8), mark, "in turn {turn}");
            }
            live.push(memory);
        }
    });
}

pub fn freed_memory_of_every_kind_gives_freed_and_returns_to_the_gpu() {
    const LEN: u64 = 256 * MIB;
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let memory = kind.alloc(LEN);
            let stale = memory.adopt(gpu);
            round_trip(&stale, Route::Window, 0, 100);
            let while_allocated = free_memory();
            drop(memory);
            // No call on the buffer tells the library.
            eventually("the memory returned", || free_memory() >= while_allocated + LEN * 3 / 4);
            eventually("its slot was unmapped", || gpu.stats().mapped == 0);
            assert_stale(&stale, &kind.alloc(LEN).adopt(gpu));
        }
    });
}

pub fn a_pool_s_next_allocation_at_the_same_address_is_not_reached() {
    on_gpu(|gpu| {
        // The first allocation keeps the block, so only the buffer ID tells the other two apart.
        let (_first, old) = (Kind::Pool.alloc(512), Kind::Pool.alloc(MIB));
        let stale = old.adopt(gpu);
        round_trip(&stale, Route::Window, 0, 100);
        drop(old);
        let new = Kind::Pool.alloc(MIB);
        assert_eq!(new.start, stale.device_ptr());
        assert_stale(&stale, &new.adopt(gpu));
    });
}

pub fn the_rest_of_a_range_works_after_a_segment_is_remapped() {
    on_gpu(|gpu| {
        for (handle_types, is_mapped_first) in [(POSIX_FD, true), (POSIX_FD, false), (0, true), (0, false)] {
            let memory = Segments::with(3, GRANULE, handle_types, 0);
            let buffer = adopt(gpu, memory.start, 3 * GRANULE).unwrap();
            if is_mapped_first {
                round_trip(&buffer, Route::Window, 0, 3 * GRANULE);
            }
            memory.replace(1);
            assert!(matches!(
                buffer.write_via(Route::Window, GRANULE - 4, &[1; 8]),
                Err(Error::Freed { .. })
            ));
            [0, 2 * GRANULE]
                .into_iter()
                .for_each(|offset| round_trip(&buffer, Route::Window, offset, GRANULE));
        }
    });
}

pub fn compressible_memory_has_the_right_bytes_or_no_window() {
    on_gpu(|gpu| {
        let memory = Segments::with(1, GRANULE, POSIX_FD, COMPRESSIBLE);
        let buffer = adopt(gpu, memory.start, GRANULE).unwrap();
        buffer.fill(.., 7).unwrap();
        assert!(read(&buffer, Route::Window, 0, GRANULE) == vec![7; GRANULE as usize]);
        round_trip(&buffer, Route::Window, 5, MIB);

        let memory = Segments::with(1, GRANULE, 0, COMPRESSIBLE);
        let buffer = adopt(gpu, memory.start, GRANULE).unwrap();
        refused(buffer.backend(), &["compressed"]);
        round_trip(&buffer, Route::Auto, 5, MIB);
    });
}

/// The `Seccomp_filters` and `NoNewPrivs` lines of each of this process's threads.
fn restrictions() -> Vec<String> {
    let statuses = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses: String =
        statuses.filter_map(|task| fs::read_to_string(task.path().join("status")).ok()).collect();
    let is_wanted = |line: &&str| line.starts_with("Seccomp") || line.starts_with("NoNewPrivs");
    let mut lines: Vec<_> = statuses.lines().filter(is_wanted).map(String::from).collect();
    lines.sort();
    lines.dedup();
    lines
}

pub fn the_seccomp_filter_ends_with_its_own_thread() {
    on_gpu(|gpu| {
        let (before, memory) = (restrictions(), Kind::Pool.alloc(MIB));
        round_trip(&memory.adopt(gpu), Route::Window, 0, MIB);
        eventually("no thread had a new restriction", || restrictions() == before);
    });
}

/// Puts this thread, and those that it starts, under a filter that answers the `seccomp` call so.
pub fn filter_this_thread(action: u32) {
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_seccomp as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(libc::BPF_RET | libc::BPF_K, action, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_ptr().cast_mut() };
    // SAFETY: the calls read only the program, and change only this thread.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), address(&program)),
            0
        );
    }
}

/// systemd's `SystemCallFilter` kills by default.
pub fn under_a_filter_that_kills_pool_memory_goes_by_the_engine() {
    filter_this_thread(libc::SECCOMP_RET_KILL_PROCESS);
    on_gpu(|gpu| {
        let (pooled, plain) = (Kind::Pool.alloc(MIB), Kind::Malloc.alloc(MIB));
        let buffer = pooled.adopt(gpu);
        refused(buffer.lease(..8), &["under a seccomp filter", "GDR_WINDOW_SECCOMP=force"]);
        round_trip(&buffer, Route::Auto, 0, MIB);
        round_trip(&plain.adopt(gpu), Route::Window, 0, MIB);
    });
}

pub fn auto_maps_adopted_memory_only_once_that_pays() {
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let (memory, maps) = (kind.alloc(8 * MIB), gpu.stats().maps);
            let buffer = memory.adopt(gpu);
            buffer.write_at(0, &pattern(1, 8 * MIB)).unwrap();
            let write = || buffer.write_via(Route::Auto, 64, &[1; 8]).unwrap();
            assert!((0..2).all(|_| write() == Route::Engine) && gpu.stats().maps == maps, "{kind:?}");
            assert!((0..100_000).any(|_| write() == Route::Window), "{kind:?}");
        }
    });
}

pub fn threads_that_come_together_share_one_window() {
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let memory = kind.alloc(4 * MIB);
            let buffer = memory.adopt(gpu);
            std::thread::scope(|scope| {
                for index in 0..4 {
                    let buffer = &buffer;
                    scope.spawn(move || round_trip(buffer, Route::Window, index * MIB, 64 * KIB));
                }
            });
        }
    });
}
