//! Copies between strided arrays, of which neighbours in a list go as one batch.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

use memmap2::MmapMut;

use super::{check_apart, check_same_gpu, copy, copy_from};
use crate::{
    copy::{Run, RunList, Strided},
    error::{Error, Result},
    intervals::IntervalIndex,
    state::{BufferState, Route},
};

/// How much of a strided copy within the GPU is in host memory at a time.
const BOUNCED: u64 = 32 << 20;
/// Up to this many runs, a destination is compared with others run by run, and not by its hull.
const FEW_RUNS: u64 = 64;

/// Which sides of a copy are on the GPU.
#[derive(Clone, Copy)]
pub(crate) enum Sides<'a> {
    Write(&'a BufferState),
    Read(&'a BufferState),
    /// The destination, and then the source.
    Within(&'a BufferState, &'a BufferState),
}

impl Sides<'_> {
    fn can_share_a_batch(self, other: Self) -> bool {
        match (self, other) {
            (Self::Write(a), Self::Write(b)) | (Self::Read(a), Self::Read(b)) => {
                let key = |buffer: &BufferState| {
                    let settings = &buffer.handle.settings;
                    (
                        ptr::from_ref(buffer.gpu()),
                        settings.route,
                        settings.page_locking,
                    )
                };
                key(a) == key(b)
            }
            _ => false,
        }
    }
}

/// A simplified copy, whose addresses are within its buffers and whose runs have destinations that
/// do not overlap.
pub(crate) struct ArrayCopy<'a> {
    pub sides: Sides<'a>,
    pub strided: Strided,
}

impl ArrayCopy<'_> {
    /// Checks its buffers, and readies them for access.
    pub fn prepare(&self) -> Result<()> {
        let to = self.strided.destination();
        let from = self.strided.source();
        match self.sides {
            Sides::Write(buffer) => buffer.prepare(&to),
            Sides::Read(buffer) => buffer.prepare(&from),
            Sides::Within(destination, source) => {
                check_same_gpu(destination, source)?;
                if self.strided.axes.is_empty() {
                    check_apart(&to, &from)?;
                }
                destination
                    .prepare(&to)
                    .and_then(|()| source.prepare(&from))
            }
        }
    }

    fn admits_kernel(&self) -> bool {
        match self.sides {
            Sides::Write(buffer) => buffer.admits_kernel(&self.strided.destination(), false),
            Sides::Read(buffer) => buffer.admits_kernel(&self.strided.source(), true),
            Sides::Within(..) => false,
        }
    }

    /// Returns ranges that hold all of its destination.
    fn footprint(&self) -> Vec<Range<u64>> {
        let width = self.strided.width;
        if self.strided.len() / width > FEW_RUNS {
            return vec![self.strided.destination()];
        }
        let mut runs = Vec::new();
        self.strided.for_each_run(|to, _| runs.push(to..to + width));
        runs
    }
}

/// Returns how many copies at the front can go as one batch, in any order.
fn batch_len(copies: &[ArrayCopy]) -> usize {
    let mut written = IntervalIndex::default();
    let joins = |(index, copy): (usize, &ArrayCopy)| {
        let footprint = copy.footprint();
        let overlaps = |range| written.overlapping(range).next().is_some();
        let is_apart = !footprint.iter().any(overlaps);
        for range in &footprint {
            written.insert(range, index);
        }
        is_apart && copy.sides.can_share_a_batch(copies[0].sides)
    };
    let mut joined = copies.iter().enumerate().map(joins);
    joined
        .position(|joins| !joins)
        .unwrap_or(copies.len())
        .max(1)
}

/// Makes one copy between the host and a buffer, run by run.
///
/// # Safety
///
/// The host side must be borrowed during the call, and the runs' destinations must not overlap.
unsafe fn copy_each_run(buffer: &BufferState, is_read: bool, strided: &Strided) -> Result<()> {
    let route = buffer.handle.settings.route;
    let toward_gpu = strided.toward_gpu(is_read);
    toward_gpu.try_for_each_run(|address, host| {
        let run = Run {
            host,
            address,
            len: toward_gpu.width,
        };
        // SAFETY: the caller's promise.
        let data = unsafe { run.data(is_read) };
        copy(buffer, route, address - buffer.range.start, data).map(drop)
    })
}

/// Makes copies that can share a batch, of which the first is to or from `buffer`.
///
/// # Safety
///
/// The host sides must be borrowed during the call, and the runs' destinations must not overlap.
unsafe fn copy_together(buffer: &BufferState, is_read: bool, batch: &[ArrayCopy]) -> Result<()> {
    let handle = &buffer.handle;
    let is_contiguous = batch.iter().all(|copy| copy.strided.axes.is_empty());
    if let [only] = batch
        && (is_contiguous || handle.settings.route == Route::Window)
    {
        // SAFETY: the caller's promise.
        return unsafe { copy_each_run(buffer, is_read, &only.strided) };
    }
    let is_admitted = || batch.iter().all(ArrayCopy::admits_kernel);
    let engine = handle.engine().with_kernel_if(is_admitted);
    if !is_contiguous {
        let copies = batch.iter().map(|copy| &copy.strided);
        // SAFETY: the caller's promise.
        return unsafe { engine.copy_strided(is_read, copies) };
    }
    let run = |index: usize| {
        let Strided {
            to, from, width, ..
        } = batch[index].strided;
        let (host, address) = if is_read { (to, from) } else { (from, to) };
        Run {
            host,
            address,
            len: width,
        }
    };
    // SAFETY: the caller's promise.
    engine
        .copy_runs(unsafe { RunList::new(handle.team(), is_read, batch.len(), |_| Ok(()), &run) }?)
}

/// Makes a strided copy within the GPU by way of host memory. If the two sides may overlap, all of
/// the source is read first.
fn bounce(destination: &BufferState, source: &BufferState, whole: &Strided) -> Result<()> {
    let room = if whole.may_overwrite_source() {
        whole.len()
    } else {
        whole.len().min(BOUNCED)
    };
    let mut host = MmapMut::map_anon(room as usize).map_err(|error| Error::call("mmap", error))?;
    let host = host.as_mut_ptr().expose_provenance() as u64;
    let mut parts = vec![whole.clone()];
    while let Some(mut part) = parts.pop() {
        while part.len() > room {
            parts.push(part.split_off());
        }
        let mut read = Strided {
            to: host,
            ..part.clone()
        };
        let mut write = Strided { from: host, ..part };
        let mut step = write.width as i64;
        for (read, write) in read.axes.iter_mut().zip(&mut write.axes).rev() {
            read.to = step;
            write.from = step;
            step *= write.len as i64;
        }
        let [read, write] = [
            (Sides::Read(source), read),
            (Sides::Write(destination), write),
        ]
        .map(|(sides, strided)| ArrayCopy {
            sides,
            strided: strided.simplified(),
        });
        // SAFETY: the host side is our mapping, in which the part lies packed.
        unsafe {
            copy_together(source, true, &[read])?;
            copy_together(destination, false, &[write])?;
        }
    }
    Ok(())
}

/// Makes prepared copies, with the effect of doing so in order.
///
/// # Safety
///
/// The host sides must be borrowed during the call.
pub(crate) unsafe fn copy_arrays(mut copies: &[ArrayCopy]) -> Result<()> {
    while let [first, rest @ ..] = copies {
        let strided = &first.strided;
        let (buffer, is_read) = match first.sides {
            Sides::Write(buffer) => (buffer, false),
            Sides::Read(buffer) => (buffer, true),
            Sides::Within(destination, source) => {
                if strided.axes.is_empty() {
                    let offset = strided.to - destination.range.start;
                    copy_from(destination, offset, source, &strided.source())?;
                } else {
                    bounce(destination, source, strided)?;
                }
                copies = rest;
                continue;
            }
        };
        let is_alone = rest.is_empty() || buffer.handle.settings.route == Route::Window;
        let (batch, rest) = copies.split_at(if is_alone { 1 } else { batch_len(copies) });
        // SAFETY: the caller's promise, and the destinations of one batch do not overlap.
        unsafe { copy_together(buffer, is_read, batch) }?;
        copies = rest;
    }
    Ok(())
}
