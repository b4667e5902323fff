//! Random operations over several buffers and tiny budgets, compared with plain byte arrays.

use std::{
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    time::Duration,
};

use gdr_window::{Buffer, Error, Gpu, KIB, Lease, Route, sim::Sim};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

const PAGE: u64 = 64 * KIB;

#[derive(Clone, Debug)]
enum Op {
    Write(Route),
    Read(Route),
    Fill,
    Batch,
    Cursor(usize),
    Lease,
    ContiguousLease,
    UseLease,
    DropLease,
    Iterate,
    Replace,
    Trim,
    Tenant(u64),
}

fn op() -> impl Strategy<Value = Op> {
    let route = || prop_oneof![3 => Just(Route::Window), 2 => Just(Route::Auto), 1 => Just(Route::Engine)];
    prop_oneof![
        5 => route().prop_map(Op::Write),
        5 => route().prop_map(Op::Read),
        1 => Just(Op::Fill),
        2 => Just(Op::Batch),
        2 => (700..9000_usize).prop_map(Op::Cursor),
        3 => Just(Op::Lease),
        3 => Just(Op::ContiguousLease),
        3 => Just(Op::UseLease),
        2 => Just(Op::DropLease),
        1 => Just(Op::Iterate),
        1 => Just(Op::Replace),
        1 => Just(Op::Trim),
        1 => (0..8 * PAGE).prop_map(Op::Tenant),
    ]
}

/// Offsets and lengths that are small, large, or near a page's edge.
fn amount() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..200_u64,
        0..24 * PAGE,
        (1..24_u64, 0..4_u64).prop_map(|(page, near)| page * PAGE + near - 2)
    ]
}

struct Mirrored {
    buffer: Buffer,
    model: Vec<u8>,
    leases: Vec<Lease>,
}

impl Mirrored {
    fn new(gpu: &Gpu, len: u64) -> Self {
        let buffer = gpu.alloc(len).unwrap();
        let model = vec![0xA5; len as usize];
        buffer.write_via(Route::Engine, 0, &model).unwrap();
        Self { buffer, model, leases: Vec::new() }
    }

    /// Applies an operation to `span`. A write that fails says how far it came.
    fn apply(&mut self, op: &Op, span: Range<usize>, data: &[u8]) -> Result<(), Error> {
        let Self { buffer, model, leases } = self;
        let (offset, end) = (span.start as u64, span.end as u64);
        let mut out = vec![0; data.len()];
        match *op {
            Op::Write(route) => {
                let written = buffer.write_via(route, offset, data);
                if let Err(error) = &written {
                    let done = if let Error::Partial { done, .. } = error { *done as usize } else { 0 };
                    buffer.write_via(Route::Engine, offset + done as u64, &data[done..]).unwrap();
                }
                model[span].copy_from_slice(data);
                assert!(route == Route::Auto || data.is_empty() || written? == route);
            }
            Op::Read(route) => {
                buffer.read_via(route, offset, &mut out)?;
                assert!(out == model[span]);
            }
            Op::Fill => {
                buffer.fill(offset..end, end as u8).unwrap();
                model[span].fill(end as u8);
            }
            Op::Batch => {
                // Overlapping ranges, from the back to the front, so that order matters.
                let starts = (0..data.len()).step_by(data.len() / 7 + 1).rev();
                let parts: Vec<_> = starts
                    .map(|at| (offset + at as u64, &data[..(data.len() - at).min(data.len() / 4 + 1)]))
                    .collect();
                buffer.write_batch(&parts).unwrap();
                parts.iter().for_each(|&(at, part)| model[at as usize..][..part.len()].copy_from_slice(part));
                let mut parts: Vec<_> = (offset..).step_by(5000).zip(out.chunks_mut(5000)).collect();
                buffer.read_batch(&mut parts).unwrap();
                assert!(out == model[span]);
            }
            Op::Cursor(step) => {
                let mut cursor = buffer.cursor();
                cursor.seek(SeekFrom::Start(offset)).unwrap();
                data.chunks(step).for_each(|part| cursor.write_all(part).unwrap());
                model[span].copy_from_slice(data);
                cursor.seek(SeekFrom::Start(offset)).unwrap();
                out.chunks_mut(step).for_each(|part| cursor.read_exact(part).unwrap());
                assert!(out == data);
            }
            Op::Lease => leases.push(buffer.try_lease(offset..end)?),
            Op::ContiguousLease => {
                let lease = buffer.try_lease_contiguous(offset..end)?;
                assert!(lease.views().count() <= 1);
                leases.push(lease.into());
            }
            Op::UseLease => {
                for lease in leases {
                    let mirror = &mut model[lease.offset() as usize..][..lease.len() as usize];
                    let mut seen = vec![0; mirror.len()];
                    lease.read_at(0, &mut seen).unwrap();
                    assert!(seen == mirror);
                    let len = data.len().min(mirror.len());
                    lease.write_at(0, &data[..len]).unwrap();
                    mirror[..len].copy_from_slice(&data[..len]);
                }
            }
            Op::DropLease => {
                drop((!leases.is_empty()).then(|| leases.swap_remove(span.start % leases.len())))
            }
            Op::Iterate => {
                let mut at = offset;
                for lease in buffer.leases(offset..end) {
                    let lease = lease?;
                    assert_eq!(lease.offset(), at);
                    lease.read_at(0, &mut out[(at - offset) as usize..][..lease.len() as usize]).unwrap();
                    at += lease.len();
                }
                assert!(out == model[span]);
            }
            Op::Replace | Op::Trim | Op::Tenant(_) => unreachable!("these are not one buffer's"),
        }
        Ok(())
    }
}

fn is_lack_of_room(error: &Error) -> bool {
    match error {
        Error::Partial { cause, .. } => is_lack_of_room(cause),
        _ => matches!(error, Error::Leased { .. } | Error::LeaseTooLong { .. } | Error::BarFull { .. }),
    }
}

proptest! {
    #![proptest_config(Config { cases: 192, rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() })]

    #[test]
    fn buffers_behave_like_byte_arrays_within_the_budget(
        pages in 1..12_u64,
        threads in 0..4_usize,
        sizes in [amount(), amount(), amount()],
        steps in prop::collection::vec((op(), 0..3_usize, amount(), amount()), 1..60),
    ) {
        let (budget, sim) = (pages * PAGE, Sim::builder().pinnable(12 * PAGE).build().unwrap());
        let gpu = Gpu::builder().sim(&sim).budget(budget).threads(threads).timeout(Duration::ZERO).map_after(2).open().unwrap();
        let mut buffers = sizes.map(|len| Mirrored::new(&gpu, len));
        for (turn, (op, which, offset, len)) in steps.into_iter().enumerate() {
            let size = buffers[which].buffer.len();
            let span = (offset % (size + 1)) as usize..(offset % (size + 1) + len).min(size) as usize;
            let data: Vec<u8> = span.clone().map(|at| (at % 251 + turn) as u8).collect();
            match op {
                Op::Replace => buffers[which] = Mirrored::new(&gpu, len),
                Op::Trim => gpu.trim(),
                Op::Tenant(bytes) => sim.set_tenant(bytes),
                _ => if let Err(error) = buffers[which].apply(&op, span, &data) {
                    let leased = buffers.iter().any(|mirrored| !mirrored.leases.is_empty());
                    prop_assert!(is_lack_of_room(&error) && (leased || matches!(op, Op::Lease | Op::ContiguousLease)), "{error}");
                },
            }
            prop_assert!(sim.counts().peak_pinned <= budget && gpu.stats().peak_mapped <= budget);
        }
        for Mirrored { buffer, model, .. } in buffers {
            let mut actual = vec![0; model.len()];
            if !model.is_empty() {
                sim.read(buffer.device_ptr(), &mut actual).unwrap();
            }
            prop_assert!(actual == model);
        }
        let left = sim.counts();
        prop_assert_eq!((left.pins, left.pinned, left.mappings, left.allocated), (0, 0, 0, 0));
        gpu.close().unwrap();
    }
}
