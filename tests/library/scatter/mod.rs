//! Scattered and strided copies on the simulator, and the plain models that they are compared with.

pub mod strides;
pub mod tables;

use gdr_window::{Gpu, GpuBuilder, MIB, Route, sim::Sim};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestCaseResult, TestRunner},
};

use crate::support::effort::scaled;

/// Settings that each take a batch another way.
const WAYS: [fn(GpuBuilder) -> GpuBuilder; 6] = [
    |gpu| gpu,
    |gpu| gpu.map_after(1),
    |gpu| gpu.route(Route::Engine),
    |gpu| gpu.route(Route::Window),
    |gpu| gpu.page_locking(false),
    |gpu| gpu.threads(0),
];

fn open(settings: impl FnOnce(GpuBuilder) -> GpuBuilder) -> (Sim, Gpu) {
    let sim = Sim::new().unwrap();
    let builder = Gpu::builder().sim(&sim).budget(MIB).threads(3);
    let gpu = settings(builder.idle_timeout(None)).open().unwrap();
    (sim, gpu)
}

/// Tries the same cases in every run, and twenty times as many in an exhaustive one.
fn for_all<S: Strategy>(cases: u32, seed: u64, all: S, check: impl Fn(S::Value) -> TestCaseResult) {
    let config = Config {
        cases: scaled(cases, 20 * cases),
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..Config::default()
    };
    TestRunner::new(config).run(&all, check).unwrap();
}
