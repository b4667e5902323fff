//! The lookups that find the driver's object behind a pointer, and what makes each step aside.

use gdr_window::{Error, Gpu, MIB, Route, probe};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{
    scenarios::{
        any_memory::{self, filter_this_thread},
        on_gpu,
    },
    support::{
        cuda::{Context, Kind, download, upload},
        doubles::{self, count, driver},
        kit::{eventually, limit, refused, round_trip},
    },
};

/// How often libcuda has been asked for an IPC handle, and for a dma-buf.
fn lookups() -> [u64; 2] {
    [
        "calls.cuIpcGetMemHandle",
        "calls.cuMemGetHandleForAddressRange",
    ]
    .map(count)
}

/// Checks that a kind of memory has no window for these reasons, that auto copies, and that a
/// bystander of the same kind and size keeps its bytes.
#[track_caller]
fn assert_steps_aside(gpu: &Gpu, kind: Kind, reasons: &[&str]) {
    let bystander = kind.alloc(2 * MIB);
    let memory = kind.alloc(2 * MIB);
    upload(bystander.start, &vec![0xEE; 2 << 20]);
    let buffer = memory.adopt(gpu);
    assert!(matches!(
        refused(buffer.lease(..8), reasons),
        Error::NoWindow { .. }
    ));
    let tried = lookups();
    for _ in 0..300 {
        assert_eq!(
            buffer.write_via(Route::Auto, 0, &[1]).unwrap(),
            Route::Engine
        );
    }
    round_trip(&buffer, Route::Auto, 0, 2 * MIB);
    assert_eq!((lookups(), count("rm_objects")), (tried, 0));
    assert!(
        download(bystander.start, 2 * MIB)
            .iter()
            .all(|&byte| byte == 0xEE)
    );
}

#[test]
fn each_lookup_is_proved_once_and_only_where_no_earlier_one_serves() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            let calls_after = |kind: Kind| {
                round_trip(&kind.alloc(MIB).adopt(gpu), Route::Window, 0, 8);
                lookups()
            };
            let order = [
                Kind::Exportable,
                Kind::Malloc,
                Kind::Malloc,
                Kind::Pool,
                Kind::Private,
            ];
            assert_eq!(
                order.map(calls_after),
                [[0, 0], [2, 0], [3, 0], [3, 2], [3, 3]]
            );
        });
    });
}

#[test]
fn adopting_and_a_few_auto_copies_look_nothing_up() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            let driver_calls = || {
                [
                    "calls.rm_dup",
                    "calls.rm_map",
                    "calls.cuMemExportToShareableHandle",
                ]
                .map(count)
            };
            let before = driver_calls();
            for kind in Kind::ALL {
                let memory = kind.alloc(16 * MIB);
                let buffer = memory.adopt(gpu);
                round_trip(&buffer, Route::Auto, 0, 16 * MIB);
                (0..4).for_each(|index| round_trip(&buffer, Route::Auto, index * 4 * MIB + 9, 8));
                buffer
                    .write_batch(&[(MIB, &[1])])
                    .and_then(|()| buffer.flush())
                    .unwrap();
            }
            // A caching allocator gives each short-lived tensor the same address.
            let reused = Kind::Malloc.alloc(MIB);
            (0..1000).for_each(|_| reused.adopt(gpu).write_at(0, &[1]).unwrap());
            assert_eq!((lookups(), driver_calls()), ([0, 0], before));
        });
    });
}

#[test]
fn a_window_shares_nothing_and_the_program_s_own_ipc_works() {
    // Without dma-buf, the export request cannot step in.
    driver().knob("no_dma_buf_export", 1).run(|| {
        any_memory::a_window_shares_nothing_and_the_program_s_own_ipc_works();
        assert_eq!(doubles::left(), [("rm_grants".into(), 2)]);
    });
}

#[test]
fn a_share_request_that_is_in_doubt_gives_way_to_the_export_request() {
    for (knob, value, reason, grants) in [
        ("ipc_layout", 2, "different bytes", 0),
        ("ipc_layout", 3, "CUDA error 801", 0),
        ("share_layout", 1, "unknown way", 0),
        // Only the scratch memory, which has a block to itself, is shared before that shows.
        ("share_layout", 2, "unknown way", 1),
    ] {
        driver().knob(knob, value).run(|| {
            on_gpu(|gpu| {
                // A wrong handle may name this one, which is as large as the scratch memory's
                // block.
                let other = Kind::Malloc.alloc(2 * MIB);
                round_trip(&other.adopt(gpu), Route::Window, 0, 2 * MIB);
                doubles::set("export_layout", 3);
                assert_steps_aside(gpu, Kind::Malloc, &["the share request", reason]);
                assert_eq!(
                    (count("calls.cuIpcGetMemHandle"), count("rm_grants")),
                    (1, grants)
                );
            });
        });
    }
}

#[test]
fn only_the_opt_in_allows_the_lookup_that_shares() {
    let opted_in = driver().env("GDR_WINDOW_IPC", " On");
    opted_in.run_cleanly(|| {
        on_gpu(|gpu| round_trip(&Kind::Malloc.alloc(40).adopt(gpu), Route::Window, 0, 40))
    });
    let without_seccomp = opted_in.env("GDR_WINDOW_SECCOMP", "off");
    without_seccomp.run(|| {
        probe::check_driver().unwrap();
        on_gpu(|gpu| round_trip(&Kind::Malloc.alloc(40).adopt(gpu), Route::Window, 0, 40));
        assert_eq!(doubles::left(), [("rm_grants".into(), 2)]);
    });
    without_seccomp.knob("ipc_layout", 1).run(|| {
        on_gpu(|gpu| assert_steps_aside(gpu, Kind::Malloc, &["the IPC handle", "unknown layout"]));
    });
}

#[test]
fn a_handle_is_checked_even_after_the_proof() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            for kind in [Kind::Malloc, Kind::Pool] {
                _ = kind.alloc(MIB).adopt(gpu).backend().unwrap();
            }
            doubles::set("share_layout", 1);
            doubles::set("export_layout", 2);
            assert_steps_aside(
                gpu,
                Kind::Malloc,
                &["unknown way", "export request", "unknown layout"],
            );
            doubles::set("export_layout", 0);
            doubles::set("rm_system_memory", 1);
            assert_steps_aside(gpu, Kind::Exportable, &["not video memory"]);
        });
    });
}

#[test]
fn an_export_request_that_is_in_doubt_is_not_used() {
    for (knob, value, reason) in [
        ("export_layout", 1, "unknown layout"),
        ("export_layout", 2, "unknown layout"),
        ("export_layout", 3, "does not export"),
        ("no_dma_buf_export", 1, "open kernel module"),
    ] {
        driver().knob(knob, value).run_cleanly(|| {
            on_gpu(|gpu| {
                for kind in [Kind::Pool, Kind::Private] {
                    assert_steps_aside(gpu, kind, &[reason]);
                }
            });
        });
    }
}

#[test]
fn a_pool_that_turns_small_exports_down_is_still_mapped() {
    driver()
        .knob("fragmented_pool", 1)
        .run_cleanly(any_memory::every_block_of_a_fragmented_pool_has_the_right_bytes);
}

#[test]
fn objects_under_the_subdevice_are_found() {
    let body = any_memory::every_kind_slides_from_an_interior_pointer_over_several_objects;
    driver().knob("rm_subdevice_parent", 1).run_cleanly(body);
}

#[test]
fn the_environment_turns_seccomp_off() {
    driver().env("GDR_WINDOW_SECCOMP", " Off").run_cleanly(|| {
        for kind in [Kind::Malloc, Kind::Pool] {
            on_gpu(|gpu| assert_steps_aside(gpu, kind, &["turned off by GDR_WINDOW_SECCOMP"]));
        }
        assert_eq!(lookups(), [0, 0]);
    });
}

#[test]
fn a_filter_is_tried_again_once_another_has_been_added() {
    driver().run_cleanly(|| {
        any_memory::under_a_filter_that_allows_ours_every_kind_has_a_window();
        filter_this_thread(libc::SYS_seccomp, libc::SECCOMP_RET_KILL_PROCESS);
        on_gpu(|gpu| assert_steps_aside(gpu, Kind::Pool, &["would kill it"]));
    });
}

#[test]
fn where_no_core_may_be_dumped_the_trial_runs_in_a_copy_of_the_process() {
    for body in [
        any_memory::under_a_filter_that_allows_ours_every_kind_has_a_window,
        any_memory::a_filter_that_kills_costs_only_a_child_that_leaves_no_trace,
    ] {
        driver().run_cleanly(|| {
            setrlimit(
                Resource::Core,
                Rlimit {
                    current: Some(0),
                    maximum: Some(0),
                },
            )
            .unwrap();
            body();
        });
    }
}

#[test]
fn forcing_seccomp_starts_no_child() {
    driver().env("GDR_WINDOW_SECCOMP", "FORCE").run_cleanly(|| {
        filter_this_thread(libc::SYS_wait4, libc::SECCOMP_RET_KILL_PROCESS);
        on_gpu(|gpu| round_trip(&Kind::Pool.alloc(MIB).adopt(gpu), Route::Window, 0, MIB));
    });
}

/// gVisor answers `EINVAL`, and a filter that has a listener already `EBUSY`.
#[test]
fn where_no_safe_lookup_works_the_error_names_the_opt_in_and_its_cost() {
    for (errno, words) in [
        (libc::EINVAL, "Invalid argument"),
        (libc::EPERM, "not permitted"),
        (libc::EBUSY, "busy"),
    ] {
        driver().run_cleanly(|| {
            filter_this_thread(libc::SYS_seccomp, libc::SECCOMP_RET_ERRNO | errno as u32);
            let words = [
                "installing a seccomp filter",
                words,
                "GDR_WINDOW_IPC=on",
                "any process",
            ];
            refused(probe::check_driver(), &words);
            on_gpu(|gpu| assert_steps_aside(gpu, Kind::Malloc, &words));
        });
    }
}

#[test]
fn a_lookup_that_lacks_bar1_or_descriptors_works_later() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            for kind in [Kind::Malloc, Kind::Pool, Kind::Exportable] {
                let memory = kind.alloc(MIB);
                let buffer = memory.adopt(gpu);
                limit(Resource::Nofile, 3);
                refused(buffer.try_lease(..8), &["Too many open files", "ulimit -n"]);
                limit(Resource::Nofile, 256);
                doubles::set("tenant_bytes", 256 << 20);
                assert!(matches!(buffer.try_lease(..8), Err(Error::BarFull { .. })));
                doubles::set("tenant_bytes", 0);
                round_trip(&buffer, Route::Window, 0, MIB);
            }
        });
    });
}

#[test]
fn a_proof_keeps_to_the_budget_and_disturbs_no_kernel_or_capture() {
    driver().run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder()
            .budget(64 << 10)
            .idle_timeout(None)
            .open()
            .unwrap();
        let memory = Kind::ALL.map(|kind| kind.alloc(MIB));
        let buffers = memory.each_ref().map(|memory| memory.adopt(&gpu));
        let set_busy =
            |value| ["kernel_spinning", "global_capture"].map(|knob| doubles::set(knob, value));
        set_busy(1);
        buffers
            .iter()
            .rev()
            .for_each(|buffer| round_trip(buffer, Route::Window, 0, 8));
        set_busy(0);
        assert_eq!(count("rm_peak_mapped_bytes"), 64 << 10);
    });
}

#[test]
fn freed_memory_is_kept_under_a_lease_and_goes_with_it() {
    driver().run_cleanly(|| {
        on_gpu(|gpu| {
            let memory = Kind::Malloc.alloc(64 * MIB);
            let buffer = memory.adopt(gpu);
            let lease = buffer.lease(..8).unwrap();
            let held = count("device_bytes");
            drop(memory);
            gpu.trim();
            lease.store_u32(0, 1).unwrap();
            assert_eq!(count("device_bytes"), held);
            drop(lease);
            eventually("the memory returned", || {
                count("device_bytes") == held - 64 * MIB
            });
        });
    });
}

#[test]
fn with_no_thread_freed_memory_goes_at_the_next_call_that_meets_it() {
    driver().knob("memory_bytes", 100 << 20).run_cleanly(|| {
        let _context = Context::of(0);
        let gpu = Gpu::builder().threads(0).open().unwrap();
        for call in 0..3 {
            let buffer = {
                let memory = Kind::Malloc.alloc(64 * MIB);
                let buffer = memory.adopt(&gpu);
                round_trip(&buffer, Route::Window, 0, 8);
                buffer
            };
            assert_eq!(count("rm_objects"), 1);
            match call {
                0 => drop(refused(buffer.write_at(0, &[1]), &["has been freed"])),
                1 => gpu.trim(),
                _ => drop(gpu.alloc(64 * MIB).unwrap()),
            }
            assert_eq!(count("rm_objects"), 0);
        }
    });
}
