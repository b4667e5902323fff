//! One end's rows of a request, laid end to end. A byte's *position* is where it then lies.

use std::ops::Range;

use super::array::Array;
use crate::{
    Buffer, Row, range,
    rdma::{
        error::Result,
        transport::tcp::{Sink, Source, Storage, in_chunks, through_chunk},
    },
};

/// Bytes that lie side by side in an array, and have consecutive positions.
struct Run {
    /// The position that follows it.
    end: u64,
    len: u64,
    offset: u64,
    array: usize,
}

impl Run {
    fn positions(&self) -> Range<u64> {
        self.end - self.len..self.end
    }
}

#[derive(Default)]
pub(crate) struct Packed {
    arrays: Vec<Array>,
    runs: Vec<Run>,
}

impl Packed {
    /// Appends rows that lie within `array`. Each is an offset and a length.
    pub fn push(&mut self, array: Array, rows: impl IntoIterator<Item = [u64; 2]>) {
        let index = self.arrays.len();
        self.arrays.push(array);
        for [offset, len] in rows.into_iter().filter(|&[_, len]| len > 0) {
            let end = self.len() + len;
            match self.runs.last_mut() {
                Some(last) if last.array == index && last.offset + last.len == offset => {
                    last.end = end;
                    last.len += len;
                }
                _ => self.runs.push(Run {
                    end,
                    len,
                    offset,
                    array: index,
                }),
            }
        }
    }

    pub fn len(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.end)
    }

    /// Checks that all of its arrays still have their memory.
    pub fn check(&self) -> Result<()> {
        self.arrays.iter().try_for_each(Array::check)
    }

    /// Returns the runs that have any of these positions.
    fn runs_in(&self, positions: &Range<u64>) -> &[Run] {
        let rest = &self.runs[self.runs.partition_point(|run| run.end <= positions.start)..];
        &rest[..rest.partition_point(|run| run.positions().start < positions.end)]
    }

    /// Finds the first run of at least `least` bytes on a GPU that has any of `positions`. Returns
    /// its own positions, its buffer, and its offset there.
    pub(super) fn long_run(
        &self,
        positions: &Range<u64>,
        least: u64,
    ) -> Option<(Range<u64>, &Buffer, u64)> {
        let mut long = self
            .runs_in(positions)
            .iter()
            .filter(|run| run.len >= least);
        long.find_map(|run| {
            Some((
                run.positions(),
                self.arrays[run.array].buffer()?,
                run.offset,
            ))
        })
    }

    /// Checks the arrays that have these positions, as a copy would.
    pub(super) fn check_current(&self, positions: &Range<u64>) -> Result<()> {
        self.for_each_array(positions, |array, _| array.check_current())
    }

    /// Gives `copy` each array that has any of `positions`, with the rows between it and a chunk
    /// that holds those.
    fn for_each_array(
        &self,
        positions: &Range<u64>,
        mut copy: impl FnMut(&Array, &[Row]) -> Result<()>,
    ) -> Result<()> {
        let row = |run: &Run| {
            let shared = range::intersect(&run.positions(), positions);
            Row {
                host_offset: shared.start - positions.start,
                buffer_offset: run.offset + (shared.start - run.positions().start),
                len: range::len(&shared),
            }
        };
        self.runs_in(positions)
            .chunk_by(|run, next| run.array == next.array)
            .try_for_each(|runs| {
                copy(
                    &self.arrays[runs[0].array],
                    &Vec::from_iter(runs.iter().map(row)),
                )
            })
    }

    /// Goes through a long range one chunk at a time. The chunk is page-locked if a GPU takes part
    /// and has one free.
    fn in_chunks(
        &self,
        positions: Range<u64>,
        mut copy: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let with_chunk = |chunk: &mut [u8]| through_chunk(chunk, positions.clone(), &mut copy);
        self.long_run(&positions, 0)
            .filter(|(_, buffer, _)| buffer.state.handle.settings.page_locking)
            .and_then(|(_, buffer, _)| buffer.state.gpu().relay.with_chunk(with_chunk))
            .unwrap_or_else(|| in_chunks(positions, copy))
    }
}

impl Storage for Packed {
    fn read(&self, position: u64, out: &mut [u8]) -> Result<()> {
        let positions = position..position + out.len() as u64;
        self.for_each_array(&positions, |array, rows| array.read_rows(rows, out))
    }

    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        let positions = position..position + bytes.len() as u64;
        self.for_each_array(&positions, |array, rows| array.write_rows(rows, bytes))
    }

    fn drain(&self, positions: Range<u64>, sink: Sink) -> Result<()> {
        self.in_chunks(positions, |position, chunk| {
            self.read(position, chunk).and_then(|()| sink(chunk))
        })
    }

    fn fill(&self, positions: Range<u64>, source: Source) -> Result<()> {
        self.in_chunks(positions, |position, chunk| {
            source(chunk).and_then(|()| self.write(position, chunk))
        })
    }
}
