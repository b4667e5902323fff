//! The `driver` back end on every kind of memory.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use gdr_window::{Backend, Error, KIB, MIB, Route, Stream};
use rustix::process::{Resource, getrlimit};

use crate::{
    scenarios::{
        field_faults::{assert_stale, fill_the_middle},
        on_gpu,
    },
    support::{
        cuda::{
            self, COMPRESSIBLE, GRANULE, Kind, POSIX_FD, Segments, address, adopt, download,
            free_memory, upload,
        },
        kit::{eventually, limit, pattern, read, refused, round_trip},
    },
};

/// The size of a pool's blocks.
const POOL_BLOCK: u64 = 32 * MIB;

pub fn every_kind_slides_from_an_interior_pointer_over_several_objects() {
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let _before = kind.alloc(5000);
            let memory = kind.alloc(POOL_BLOCK + 10 * MIB);
            fill_the_middle(gpu, memory.start, memory.len);
            assert_eq!(
                memory.adopt(gpu).backend().unwrap(),
                Backend::Driver,
                "{kind:?}"
            );
        }
        assert!(gpu.stats().evictions > 0 && gpu.stats().peak_mapped <= gpu.stats().budget);
    });
}

pub fn a_contiguous_lease_crosses_a_pool_s_blocks() {
    on_gpu(|gpu| {
        let memory = Kind::Pool.alloc(POOL_BLOCK + 4 * MIB);
        let seam = POOL_BLOCK - memory.start % POOL_BLOCK;
        let lease = memory
            .adopt(gpu)
            .lease_contiguous(seam - 4..seam + 4)
            .unwrap();
        lease
            .write_at(0, b"one seam")
            .and_then(|()| lease.flush())
            .unwrap();
        assert_eq!(download(memory.start + seam - 4, 8), b"one seam");
    });
}

/// A real pool moves its blocks to other addresses, and then turns many exports down.
pub fn every_block_of_a_fragmented_pool_has_the_right_bytes() {
    on_gpu(|gpu| {
        let mut live = Vec::new();
        let mut state = 1_u64;
        let mut random = |below: u64| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) % below
        };
        for turn in 0..300_u64 {
            if live.len() > 20 {
                live.swap_remove(random(20) as usize);
            }
            let most = if random(3) == 0 { 100 * KIB } else { 90 * MIB };
            let memory = Kind::Pool.alloc(16 + random(most));
            let buffer = memory.adopt(gpu);
            for offset in (0..memory.len - 16)
                .step_by(15 << 20)
                .chain([memory.len - 8])
            {
                let mark = (turn << 32 | offset).to_le_bytes();
                upload(memory.start + offset, &mark);
                buffer.wait_for(Stream::DEFAULT).unwrap();
                assert_eq!(
                    read(&buffer, Route::Window, offset, 8),
                    mark,
                    "in turn {turn}"
                );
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
            eventually("the memory returned", || {
                free_memory() >= while_allocated + LEN * 3 / 4
            });
            eventually("its slot was unmapped", || gpu.stats().mapped == 0);
            assert_stale(&stale, &kind.alloc(LEN).adopt(gpu));
        }
    });
}

pub fn a_pool_s_next_allocation_at_the_same_address_is_not_reached() {
    on_gpu(|gpu| {
        // The first allocation keeps the block, so only the buffer ID tells the other two apart.
        let _first = Kind::Pool.alloc(512);
        let old = Kind::Pool.alloc(MIB);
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
        for (handle_types, is_mapped_first) in
            [(POSIX_FD, true), (POSIX_FD, false), (0, true), (0, false)]
        {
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
            for offset in [0, 2 * GRANULE] {
                round_trip(&buffer, Route::Window, offset, GRANULE);
            }
        }
    });
}

pub fn compressible_memory_goes_by_the_engine() {
    on_gpu(|gpu| {
        for handle_types in [POSIX_FD, 0] {
            let memory = Segments::with(1, GRANULE, handle_types, COMPRESSIBLE);
            let buffer = adopt(gpu, memory.start, GRANULE).unwrap();
            refused(buffer.backend(), &["compressed"]);
            round_trip(&buffer, Route::Auto, 5, MIB);
        }
    });
}

/// An inference server does this to sleep and wake.
pub fn memory_that_its_owner_replaces_gives_freed_and_returns_to_the_gpu() {
    const LEN: u64 = 256 * MIB;
    on_gpu(|gpu| {
        for handle_types in [POSIX_FD, 0] {
            let owner = Arc::new(Segments::with(1, LEN, handle_types, 0));
            // SAFETY: the memory is replaced only between calls, and no access goes through the
            // lease afterwards.
            let stale = unsafe { gpu.adopt_owned(owner.start, LEN, owner.clone()) }.unwrap();
            round_trip(&stale, Route::Window, 0, 100);
            let lease = stale.lease(..8).unwrap();
            let with_one_copy = free_memory();
            owner.replace(0);
            assert!(matches!(lease.check_memory(), Err(Error::Freed { .. })));
            drop(lease);
            eventually("the old memory returned", || {
                free_memory() > with_one_copy - LEN / 4
            });
            assert!(matches!(
                stale.check_memory().or(stale.flush()),
                Err(Error::Freed { .. })
            ));
            assert_stale(&stale, &adopt(gpu, owner.start, LEN).unwrap());
        }
    });
}

/// Whether libcuda has shared the block at `pointer`. If it has not, it needs an ioctl for an IPC
/// handle.
fn is_shared(pointer: u64) -> bool {
    let ask = || {
        let _context = cuda::Context::of(0);
        filter_this_thread(
            libc::SYS_ioctl,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        );
        ipc_handle_status(pointer) == 0
    };
    thread::scope(|scope| scope.spawn(ask).join().unwrap())
}

pub fn ipc_handle_status(pointer: u64) -> i32 {
    let mut handle = [0_u8; 64];
    cuda::status("cuIpcGetMemHandle", &[address(&raw mut handle), pointer])
}

pub fn a_window_shares_nothing_and_the_program_s_own_ipc_works() {
    on_gpu(|gpu| {
        for len in [40, 8 * MIB] {
            let memory = Kind::Malloc.alloc(len);
            round_trip(&memory.adopt(gpu), Route::Window, 0, len);
            assert!(!is_shared(memory.start));
            assert_eq!(ipc_handle_status(memory.start), 0);
            assert!(is_shared(memory.start));
            round_trip(&memory.adopt(gpu), Route::Window, 0, len);
        }
    });
}

/// The `Seccomp_filters` and `NoNewPrivs` lines of each of this process's threads.
fn restrictions() -> Vec<String> {
    let statuses = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses: String = statuses
        .filter_map(|task| fs::read_to_string(task.path().join("status")).ok())
        .collect();
    let is_wanted = |line: &&str| line.starts_with("Seccomp") || line.starts_with("NoNewPrivs");
    let mut lines: Vec<_> = statuses
        .lines()
        .filter(is_wanted)
        .map(String::from)
        .collect();
    lines.sort();
    lines.dedup();
    lines
}

pub fn the_seccomp_filter_ends_with_its_own_thread() {
    on_gpu(|gpu| {
        let before = restrictions();
        let memory = Kind::ALL.map(|kind| kind.alloc(MIB));
        for memory in &memory {
            round_trip(&memory.adopt(gpu), Route::Window, 0, MIB);
        }
        eventually("no thread had a new restriction", || {
            restrictions() == before
        });
    });
}

/// Puts this thread, and those that it starts, under a filter that answers one system call so.
pub fn filter_this_thread(call: i64, action: u32) {
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(libc::BPF_RET | libc::BPF_K, action, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_ptr().cast_mut(),
    };
    // SAFETY: the calls read only the program, and change only this thread.
    unsafe {
        assert_eq!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64),
            0
        );
        assert_eq!(
            libc::prctl(
                libc::PR_SET_SECCOMP,
                u64::from(libc::SECCOMP_MODE_FILTER),
                address(&program)
            ),
            0
        );
    }
}

/// Docker's default filter allows ours.
pub fn under_a_filter_that_allows_ours_every_kind_has_a_window() {
    filter_this_thread(libc::SYS_seccomp, libc::SECCOMP_RET_ALLOW);
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            round_trip(&kind.alloc(MIB).adopt(gpu), Route::Window, 0, MIB);
        }
    });
}

/// systemd's `SystemCallFilter` kills by default.
pub fn a_filter_that_kills_costs_only_a_child_that_leaves_no_trace() {
    let folder = tempfile::tempdir().unwrap();
    std::env::set_current_dir(&folder).unwrap();
    limit(
        Resource::Core,
        getrlimit(Resource::Core).maximum.unwrap_or(u64::MAX),
    );
    let was_signalled = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGCHLD, libc::SIGSYS] {
        signal_hook::flag::register(signal, was_signalled.clone()).unwrap();
    }
    let under = |action| {
        filter_this_thread(libc::SYS_seccomp, action);
        on_gpu(|gpu| {
            for kind in [Kind::Malloc, Kind::Pool] {
                let memory = kind.alloc(MIB);
                let buffer = memory.adopt(gpu);
                refused(buffer.lease(..8), &["would kill it"]);
                round_trip(&buffer, Route::Auto, 0, MIB);
            }
            round_trip(&gpu.alloc(MIB).unwrap(), Route::Window, 0, MIB);
        });
    };
    // libcuda starts its own threads outside the filters.
    let _context = cuda::Context::of(0);
    for action in [
        libc::SECCOMP_RET_KILL_PROCESS,
        libc::SECCOMP_RET_KILL_THREAD,
        libc::SECCOMP_RET_TRAP,
    ] {
        thread::scope(|scope| _ = scope.spawn(|| under(action)));
    }
    assert!(!was_signalled.load(Relaxed));
    assert_eq!(
        fs::read_dir(&folder).unwrap().count(),
        0,
        "a core file was written"
    );
    // SAFETY: the call stores nothing.
    let child = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
    assert_eq!(child, -1);
}

pub fn auto_maps_adopted_memory_only_once_that_pays() {
    on_gpu(|gpu| {
        for kind in Kind::ALL {
            let memory = kind.alloc(8 * MIB);
            let maps = gpu.stats().maps;
            let buffer = memory.adopt(gpu);
            buffer.write_at(0, &pattern(1, 8 * MIB)).unwrap();
            let write = || buffer.write_via(Route::Auto, 64, &[1; 8]).unwrap();
            assert!(
                (0..2).all(|_| write() == Route::Engine) && gpu.stats().maps == maps,
                "{kind:?}"
            );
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
