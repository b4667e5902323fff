//! Random operations over several buffers and tiny budgets, compared with plain byte arrays.

use std::{
    cell::Cell,
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    time::Duration,
};

use gdr_window::{Buffer, Error, ErrorKind, Gpu, GpuBuilder, Lease, MIB, Route, sim::Sim};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestCaseResult, TestRunner},
};

use crate::support::{
    cuda::{self, Allocation, Context, Kind},
    doubles::{self, BRANCHES, Doubles, Setup, count},
    effort::scaled,
    kit::PAGE,
};

/// The BAR1 space that is free when there is no tenant.
const ROOM: u64 = 12 * PAGE;

/// A GPU to run on, and the means to look past the library.
trait Rig {
    fn builder(&self) -> GpuBuilder;
    /// Returns a buffer, with its memory if that is adopted.
    fn alloc(&self, gpu: &Gpu, len: u64) -> (Buffer, Option<Allocation>);
    fn set_tenant(&self, bytes: u64);
    fn contents(&self, buffer: &Buffer) -> Vec<u8>;
    /// The BAR1 space that the driver has given us: at its peak, or else now.
    fn bar1_taken(&self) -> u64;
    fn assert_nothing_is_left(&self);
}

impl Rig for Sim {
    fn builder(&self) -> GpuBuilder {
        Gpu::builder().sim(self)
    }

    fn alloc(&self, gpu: &Gpu, len: u64) -> (Buffer, Option<Allocation>) {
        (gpu.alloc(len).unwrap(), None)
    }

    fn set_tenant(&self, bytes: u64) {
        Sim::set_tenant(self, bytes);
    }

    fn contents(&self, buffer: &Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.len() as usize];
        self.read(buffer.device_ptr(), &mut bytes)
            .map(|()| bytes)
            .unwrap()
    }

    fn bar1_taken(&self) -> u64 {
        self.counts().peak_pinned
    }

    fn assert_nothing_is_left(&self) {
        let left = self.counts();
        assert_eq!(
            (left.pins, left.pinned, left.mappings, left.allocated),
            (0, 0, 0, 0)
        );
    }
}

/// The double of the kernel driver. Its buffers are of each kind of memory in turn.
#[derive(Default)]
struct DriverDouble {
    buffers: Cell<usize>,
}

impl Rig for DriverDouble {
    fn builder(&self) -> GpuBuilder {
        Gpu::builder()
    }

    fn alloc(&self, gpu: &Gpu, len: u64) -> (Buffer, Option<Allocation>) {
        let kind = Kind::ALL
            .get(self.buffers.replace(self.buffers.get() + 1) % 5)
            .filter(|_| len > 0);
        let memory = kind.map(|kind| kind.alloc(len));
        (
            memory
                .as_ref()
                .map_or_else(|| gpu.alloc(len).unwrap(), |memory| memory.adopt(gpu)),
            memory,
        )
    }

    fn set_tenant(&self, bytes: u64) {
        doubles::set("tenant_bytes", (252 * MIB - ROOM + bytes) as i64);
    }

    fn contents(&self, buffer: &Buffer) -> Vec<u8> {
        cuda::download(buffer.device_ptr(), buffer.len())
    }

    fn bar1_taken(&self) -> u64 {
        count("rm_mapped_bytes")
    }

    fn assert_nothing_is_left(&self) {
        assert_eq!(
            ["rm_objects", "rm_maps", "rm_windows", "rm_split_maps"].map(count),
            [0; 4]
        );
    }
}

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
    let route =
        || prop_oneof![3 => Just(Route::Window), 2 => Just(Route::Auto), 1 => Just(Route::Engine)];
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

/// Fields drop in order, so adopted memory outlives its buffer and leases.
struct Mirrored {
    buffer: Buffer,
    model: Vec<u8>,
    leases: Vec<Lease>,
    _memory: Option<Allocation>,
}

impl Mirrored {
    fn new(rig: &impl Rig, gpu: &Gpu, len: u64) -> Self {
        let (buffer, _memory) = rig.alloc(gpu, len);
        let model = vec![0xA5; len as usize];
        buffer.write_via(Route::Engine, 0, &model).unwrap();
        Self {
            buffer,
            model,
            leases: Vec::new(),
            _memory,
        }
    }

    /// Applies an operation to `span`. A write that fails says how far it came.
    fn apply(&mut self, op: &Op, span: Range<usize>, data: &[u8]) -> Result<(), Error> {
        let Self {
            buffer,
            model,
            leases,
            ..
        } = self;
        let offset = span.start as u64;
        let end = span.end as u64;
        let mut out = vec![0; data.len()];
        match *op {
            Op::Write(route) => {
                let written = buffer.write_via(route, offset, data);
                if let Err(error) = &written {
                    let done = if let Error::Partial { done, .. } = error {
                        *done as usize
                    } else {
                        0
                    };
                    buffer
                        .write_via(Route::Engine, offset + done as u64, &data[done..])
                        .unwrap();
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
                    .map(|at| {
                        (
                            offset + at as u64,
                            &data[..(data.len() - at).min(data.len() / 4 + 1)],
                        )
                    })
                    .collect();
                buffer.write_batch(&parts).unwrap();
                for &(at, part) in &parts {
                    model[at as usize..][..part.len()].copy_from_slice(part);
                }
                let mut parts: Vec<_> =
                    (offset..).step_by(5000).zip(out.chunks_mut(5000)).collect();
                buffer.read_batch(&mut parts).unwrap();
                assert!(out == model[span]);
            }
            Op::Cursor(step) => {
                let mut cursor = buffer.cursor();
                cursor.seek(SeekFrom::Start(offset)).unwrap();
                data.chunks(step)
                    .for_each(|part| cursor.write_all(part).unwrap());
                model[span].copy_from_slice(data);
                cursor.seek(SeekFrom::Start(offset)).unwrap();
                out.chunks_mut(step)
                    .for_each(|part| cursor.read_exact(part).unwrap());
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
                    lease
                        .read_at(
                            0,
                            &mut out[(at - offset) as usize..][..lease.len() as usize],
                        )
                        .unwrap();
                    at += lease.len();
                }
                assert!(out == model[span]);
            }
            Op::Replace | Op::Trim | Op::Tenant(_) => unreachable!("these are not one buffer's"),
        }
        Ok(())
    }
}

/// The budget in pages, the threads, the buffers' sizes, and each step with its buffer, offset and
/// length.
type Case = (u64, usize, [u64; 3], Vec<(Op, usize, u64, u64)>);

fn run_case(rig: &impl Rig, (pages, threads, sizes, steps): Case) -> TestCaseResult {
    rig.set_tenant(0);
    let budget = pages * PAGE;
    let gpu = rig
        .builder()
        .budget(budget)
        .threads(threads)
        .timeout(Duration::ZERO)
        .map_after(2)
        .open()
        .unwrap();
    let mut buffers = sizes.map(|len| Mirrored::new(rig, &gpu, len));
    for (turn, (op, which, offset, len)) in steps.into_iter().enumerate() {
        let size = buffers[which].buffer.len();
        let span = (offset % (size + 1)) as usize..(offset % (size + 1) + len).min(size) as usize;
        let data: Vec<u8> = span.clone().map(|at| (at % 251 + turn) as u8).collect();
        match op {
            Op::Replace => buffers[which] = Mirrored::new(rig, &gpu, len),
            Op::Trim => gpu.trim(),
            Op::Tenant(bytes) => rig.set_tenant(bytes),
            _ => {
                if let Err(error) = buffers[which].apply(&op, span, &data) {
                    let leased = buffers.iter().any(|mirrored| !mirrored.leases.is_empty());
                    let may_fail = leased || matches!(op, Op::Lease | Op::ContiguousLease);
                    let lacks_room = matches!(error.kind(), ErrorKind::NoRoom | ErrorKind::TooLong);
                    prop_assert!(lacks_room && may_fail, "{error}");
                }
            }
        }
        prop_assert!(rig.bar1_taken() <= budget && gpu.stats().peak_mapped <= budget);
    }
    for mirrored in buffers {
        prop_assert!(mirrored.model.is_empty() || rig.contents(&mirrored.buffer) == mirrored.model);
    }
    rig.assert_nothing_is_left();
    gpu.close().unwrap();
    Ok(())
}

fn run_cases(cases: u32, seed: u64, run: impl Fn(Case) -> TestCaseResult) {
    let steps = prop::collection::vec((op(), 0..3_usize, amount(), amount()), 1..60);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(config)
        .run(
            &(1..12_u64, 0..4_usize, [amount(), amount(), amount()], steps),
            run,
        )
        .unwrap();
}

#[test]
fn buffers_behave_like_byte_arrays_within_the_budget() {
    run_cases(scaled(64, 192), 2026, |case| {
        run_case(&Sim::builder().pinnable(ROOM).build().unwrap(), case)
    });
}

#[test]
fn so_does_each_kind_of_memory_on_each_branch_of_the_driver() {
    for branch in BRANCHES {
        Doubles::new(Setup::Driver(branch)).run_cleanly(|| {
            let _context = Context::of(0);
            let rig = DriverDouble::default();
            run_cases(scaled(16, 48), branch.into(), |case| run_case(&rig, case));
        });
    }
}
