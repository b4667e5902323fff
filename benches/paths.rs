//! The hit path, the miss path and the copy routines.
//!
//! `cargo bench --bench paths` uses the simulator, where only our own overhead means anything.
//! `GDR_WINDOW_DEVICE=0` uses that GPU.

#![allow(missing_docs, reason = "criterion's macros define public functions")]

mod common;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use gdr_window::{
    Buffer, GIB, MIB, Route,
    instruments::{BareSlot, routines},
};

/// A buffer far larger than the budget, and a group name that says whether it is simulated.
fn set_up(group: &str) -> (Buffer, String) {
    let gpu = common::builder()
        .budget(16 * MIB)
        .route(Route::Window)
        .open()
        .unwrap();
    (
        gpu.alloc(GIB).unwrap(),
        format!(
            "{group} on {}",
            if gpu.is_simulated() { "sim" } else { "gpu" }
        ),
    )
}

fn hit(criterion: &mut Criterion) {
    let (buffer, name) = set_up("hit");
    let (lease, mut word) = (buffer.lease(0..4096).unwrap(), [0; 8]);
    let scattered: Vec<_> = (0..64).map(|index| (index * 64, &[0_u8; 8][..])).collect();
    let mut group = criterion.benchmark_group(name);
    group.bench_function("write", |timer| {
        timer.iter(|| buffer.write_at(0, &word).unwrap())
    });
    group.bench_function("auto write", |timer| {
        timer.iter(|| buffer.write_via(Route::Auto, 0, &word).unwrap())
    });
    group.bench_function("read", |timer| {
        timer.iter(|| buffer.read_at(0, &mut word).unwrap())
    });
    group.bench_function("batch of 64", |timer| {
        timer.iter(|| buffer.write_batch(&scattered).unwrap())
    });
    group.bench_function("lease store", |timer| {
        timer.iter(|| lease.store_u64(0, 1).unwrap())
    });
    group.bench_function("lease publish", |timer| {
        timer.iter(|| lease.publish_u64(0, 1).unwrap())
    });
    group.bench_function("take a lease", |timer| {
        timer.iter(|| buffer.lease(0..64).unwrap())
    });
}

fn miss(criterion: &mut Criterion) {
    let (buffer, name) = set_up("miss");
    let mut offsets = (0..GIB).step_by(4 << 20).cycle();
    let mut group = criterion.benchmark_group(name);
    for route in [Route::Window, Route::Auto] {
        group.bench_function(route.to_string(), |timer| {
            timer.iter(|| {
                buffer
                    .write_via(route, offsets.next().unwrap(), &[0; 8])
                    .unwrap()
            })
        });
    }
}

fn copy(criterion: &mut Criterion) {
    let (buffer, name) = set_up("copy");
    let mut host = vec![1; MIB as usize];
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(MIB));
    for routine in routines() {
        let slot = BareSlot::new(&buffer, 0, MIB)
            .unwrap()
            .with_routine(routine);
        group.bench_function(BenchmarkId::new("write", routine), |timer| {
            timer.iter(|| slot.write(&host).unwrap())
        });
        group.bench_function(BenchmarkId::new("read", routine), |timer| {
            timer.iter(|| slot.read(&mut host).unwrap())
        });
    }
}

criterion_group!(benches, hit, miss, copy);
criterion_main!(benches);
