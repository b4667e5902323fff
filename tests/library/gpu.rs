//! The tests that need a real GPU: `cargo test --test library -- --ignored gpu::`.

use gdr_window::Route;

use crate::{
    scenarios::{self, each_scenario, on_gpu},
    support::{
        cuda,
        doubles::Doubles,
        kit::{refused, round_trip},
    },
};

/// Each gets a process of its own, so that no budget, limit or context carries over.
macro_rules! on_a_gpu {
    ($module:ident::$name:ident $(: $($run:ident),+)?) => {
        #[test]
        #[ignore = "needs an NVIDIA GPU that can pin"]
        fn $name() {
            Doubles::none()
                .time_limit(60)
                .run(scenarios::$module::$name);
        }
    };
}

each_scenario!(on_a_gpu);

/// A graph's allocation keeps its address and its buffer ID over launches, whatever memory it gets.
#[test]
#[ignore = "needs an NVIDIA GPU that can pin"]
fn a_graph_s_allocation_has_no_window() {
    const LEN: u64 = 8 << 20;
    const AUTO_FREE_ON_LAUNCH: u64 = 1;
    Doubles::none().time_limit(60).run(|| {
        on_gpu(|gpu| {
            let stream = cuda::get("cuStreamCreate", &[1]);
            cuda::call("cuStreamBeginCapture_v2", &[stream, 0]);
            let pointer = cuda::get("cuMemAllocAsync", &[LEN, stream]);
            let mut graph = 0_u64;
            cuda::call(
                "cuStreamEndCapture",
                &[stream, cuda::address(&raw mut graph)],
            );
            let executable =
                cuda::get("cuGraphInstantiateWithFlags", &[graph, AUTO_FREE_ON_LAUNCH]);
            cuda::call("cuGraphLaunch", &[executable, stream]);
            cuda::call("cuStreamSynchronize", &[stream]);
            let buffer = cuda::adopt(gpu, pointer, LEN).unwrap();
            refused(buffer.lease(..8), &["a graph's own"]);
            round_trip(&buffer, Route::Auto, 0, LEN);
        });
    });
}

/// The doubles have only primary contexts.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_kernel_leaves_another_context_s_memory_alone() {
    const LEN: u64 = 2 << 20;
    Doubles::none().time_limit(60).run(|| {
        on_gpu(|gpu| {
            gpu.load_kernel().unwrap();
            let other = cuda::get("cuCtxCreate_v2", &[0, 0]);
            let pointer = cuda::get("cuMemAlloc_v2", &[LEN]);
            cuda::get("cuCtxPopCurrent_v2", &[]);
            let buffer = cuda::adopt(gpu, pointer, LEN).unwrap();
            assert!(!scenarios::scatter::uses_kernel(gpu, &buffer));
            drop(buffer);
            cuda::call("cuCtxDestroy_v2", &[other]);
        });
    });
}

#[test]
#[cfg(feature = "cli")]
#[ignore = "needs an NVIDIA GPU"]
fn a_real_gpu_conforms() {
    use crate::command::conformance::{BEYOND_THE_DOUBLES, command, names, report};

    let report = report(&mut command("selftest -d 0 --json"), 0);
    let passed = names(&report, report["backend"].as_str().unwrap(), "passed");
    let kinds = ["adopt-vmm", "adopt-cudamalloc", "adopt-pool", "adopt-slice"];
    assert!(
        BEYOND_THE_DOUBLES[..5]
            .iter()
            .chain(&kinds)
            .all(|check| passed.contains(check)),
        "{report}"
    );
}
