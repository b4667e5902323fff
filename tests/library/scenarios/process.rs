//! Living in the application's process: its signals, its page-locked memory and its crashed
//! kernels.

use std::{collections::BTreeMap, fs, path::PathBuf, thread, time::Duration};

use gdr_window::{Gpu, KIB, MIB, Route};

use crate::{
    scenarios::on_gpu,
    support::{
        cuda::{self, Context, address, download, upload},
        doubles,
        kit::{STAGED, eventually, pattern, refused, round_trip},
    },
};

/// Returns the name and the blocked signals of each thread of this process.
fn signal_masks() -> BTreeMap<PathBuf, (String, u64)> {
    let describe = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap()
                .trim()
        };
        Some((
            task.path(),
            (
                field("Name:").into(),
                u64::from_str_radix(field("SigBlk:"), 16).unwrap(),
            ),
        ))
    };
    fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .filter_map(describe)
        .collect()
}

/// This covers the threads that libcuda starts on our behalf too.
pub fn the_threads_that_we_start_take_none_of_the_program_s_signals() {
    let before = signal_masks();
    let gpu = Gpu::builder().budget(8 * MIB).threads(2).open().unwrap();
    let buffer = gpu.alloc(STAGED).unwrap();
    for route in [Route::Window, Route::Engine] {
        round_trip(&buffer, route, 0, STAGED);
    }
    drop(buffer.request_lease(..8));
    let lease = buffer.lease(..8).unwrap();
    lease
        .wait_u32(0, !lease.load_u32(0).unwrap(), Duration::ZERO)
        .unwrap_err();

    let blocks = |mask: u64, signal: i32| mask >> (signal - 1) & 1 == 1;
    for name in ["gdr-copy", "gdr-background", "gdr-wake", "gdr-context"] {
        eventually(
            &format!("{name} ran, and could handle a fault of its own"),
            || {
                signal_masks()
                    .values()
                    .any(|(own, mask)| own == name && !blocks(*mask, libc::SIGSEGV))
            },
        );
    }
    for (task, (name, mask)) in signal_masks() {
        for signal in [
            libc::SIGINT,
            libc::SIGTERM,
            libc::SIGUSR1,
            libc::SIGCHLD,
            libc::SIGRTMIN(),
        ] {
            assert_eq!(
                blocks(mask, signal),
                !before.contains_key(&task),
                "{name} and signal {signal}"
            );
        }
    }
}

pub fn a_host_array_may_run_in_and_out_of_registered_memory() {
    on_gpu(|gpu| {
        let buffer = gpu.alloc(16 * MIB).unwrap();
        let mut memory = vec![0_u8; 40 * MIB as usize];
        let first_page = memory.as_ptr().align_offset(64 * KIB as usize);
        let host = &mut memory[first_page..];
        // The first two ranges adjoin. The third is apart, and neither begins nor ends on a page.
        let boundary = 9 * MIB;
        let end = 9 * MIB + 64 * KIB;
        let apart = 9 * MIB + 128 * KIB + 100;
        let registered = [(0, boundary), (boundary, 64 * KIB), (apart, 5000)];
        for (start, len) in registered {
            cuda::call("cuMemHostRegister_v2", &[address(host) + start, len, 0]);
        }
        let mut seed = 0;
        for edge in [boundary, end, apart, apart + 5000] {
            for len in [2, 4 * KIB, 100 * KIB, 512 * KIB, 2 * MIB, 16 * MIB] {
                seed += 2;
                let array = &mut host[(edge - len / 2) as usize..][..len as usize];
                array.copy_from_slice(&pattern(seed, len));
                buffer.write_via(Route::Engine, 0, array).unwrap();
                assert!(
                    download(buffer.device_ptr(), len) == *array,
                    "writing {len} bytes around {edge}"
                );

                upload(buffer.device_ptr(), &pattern(seed + 1, len));
                buffer.wait_for(gdr_window::Stream::DEFAULT).unwrap();
                buffer.read_via(Route::Engine, 0, array).unwrap();
                assert!(
                    pattern(seed + 1, len) == *array,
                    "reading {len} bytes around {edge}"
                );
            }
        }
        for (start, _) in registered {
            cuda::call("cuMemHostUnregister", &[address(host) + start]);
        }
    });
}

/// Fails the current context, as a kernel does that stores to a bad address.
fn crash_a_kernel() {
    if doubles::are_in_use() {
        return doubles::set("context_error", 700);
    }
    let ptx = c".version 6.0\n.target sm_60\n.address_size 64\n
        .visible .entry crash() { .reg .u64 %at; mov.u64 %at, 8; st.volatile.global.u64 [%at], %at; ret; }";
    let module = cuda::get("cuModuleLoadData", &[address(ptx)]);
    cuda::launch(
        cuda::get("cuModuleGetFunction", &[module, address(c"crash")]),
        0,
        &[],
    );
}

pub fn a_wait_ends_once_a_kernel_has_crashed() {
    let gpu = Gpu::builder().open().unwrap();
    let lease = gpu.alloc(8).unwrap().lease(..).unwrap();
    lease.store_u32(0, 7).unwrap();
    refused(
        lease.wait_u32(0, 8, Duration::from_millis(60)),
        &["is 0x7, not 0x8"],
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            let _context = Context::of(0);
            thread::sleep(Duration::from_millis(100));
            crash_a_kernel();
        });
        refused(
            lease.wait_u32(0, 8, Duration::MAX),
            &["context has failed", "CUDA_ERROR_ILLEGAL_ADDRESS"],
        );
    });
    refused(
        lease.wait_u32(0, 8, Duration::ZERO),
        &["context has failed"],
    );
    // A flag that was set before the crash still counts.
    lease.wait_u32(0, 7, Duration::ZERO).unwrap();
}
