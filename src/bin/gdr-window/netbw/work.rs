//! The three kinds of work, and one process's array for each.

use anyhow::{Context, Result};
use clap::ValueEnum;
use gdr_window::{
    Buffer, Gpu, Route,
    rdma::{Array, HostArray, Row},
};
use memmap2::MmapMut;
use serde::{Deserialize, Serialize};

use crate::{
    pattern::{Pattern, host_memory},
    rng::Rng,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// One long range
    Bulk,
    /// One request with many rows
    Scattered,
    /// Short requests, one after another
    Small,
}

/// So many blocks of one size. Both processes work out the same rows from it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub kind: Kind,
    pub blocks: u64,
    pub block: u64,
}

impl Work {
    /// Returns how many blocks each array has room for.
    fn places(self) -> u64 {
        self.blocks * if self.kind == Kind::Scattered { 2 } else { 1 }
    }

    pub fn rows(self) -> Vec<Row> {
        let offsets = |side: u8| {
            let mut offsets = Vec::from_iter((0..self.places()).map(|place| place * self.block));
            if self.kind == Kind::Scattered {
                Rng::new(side).shuffle(&mut offsets);
            }
            offsets.into_iter().take(self.blocks as usize)
        };
        let row = |(local, remote)| Row::from([local, remote, self.block]);
        offsets(0).zip(offsets(1)).map(row).collect()
    }
}

enum Memory {
    Gpu(Buffer),
    Host(HostArray),
}

/// An array that is filled before each round, and checked after it.
pub struct CheckedArray {
    memory: Memory,
    /// A copy of it, for filling and checking.
    copy: MmapMut,
    /// The rows, each as an offset here, an offset at the other end and a length.
    rows: Vec<[u64; 3]>,
    is_owners: bool,
}

impl CheckedArray {
    pub fn new(gpu: Option<&Gpu>, work: Work, is_owners: bool) -> Result<Self> {
        let len = work.places().saturating_mul(work.block);
        let copy = host_memory(len)?;
        let figures = |row: Row| match is_owners {
            true => [row.remote_offset, row.local_offset, row.len],
            false => [row.local_offset, row.remote_offset, row.len],
        };
        Ok(Self {
            memory: match gpu {
                Some(gpu) => Memory::Gpu(gpu.alloc(len)?),
                None => Memory::Host(copy.to_vec().into()),
            },
            copy,
            rows: work.rows().into_iter().map(figures).collect(),
            is_owners,
        })
    }

    pub fn array(&self) -> Array {
        match &self.memory {
            Memory::Gpu(buffer) => buffer.into(),
            Memory::Host(array) => array.into(),
        }
    }

    fn pattern(round: u64, is_owners: bool) -> Pattern {
        Pattern(2 * round + u64::from(is_owners))
    }

    /// Fills it with bytes that no other array or round has.
    pub fn fill(&mut self, round: u64) -> Result<()> {
        Self::pattern(round, self.is_owners).fill(0, &mut self.copy);
        match &self.memory {
            Memory::Gpu(buffer) => _ = buffer.write_via(Route::Engine, 0, &self.copy)?,
            Memory::Host(array) => array.write_at(0, &self.copy)?,
        }
        Ok(())
    }

    /// Checks that its rows have the other end's bytes, and that the rest are still its own.
    pub fn check(&mut self, round: u64) -> Result<()> {
        match &self.memory {
            Memory::Gpu(buffer) => _ = buffer.read_via(Route::Engine, 0, &mut self.copy)?,
            Memory::Host(array) => array.read_at(0, &mut self.copy)?,
        }
        let [ours, theirs] =
            [self.is_owners, !self.is_owners].map(|side| Self::pattern(round, side));
        for &[here, there, len] in &self.rows {
            let bytes = &mut self.copy[here as usize..][..len as usize];
            theirs
                .check(there, bytes)
                .context("a wrong byte has arrived; report this fault")?;
            ours.fill(here, bytes);
        }
        ours.check(0, &self.copy)
            .context("a byte outside the rows has changed; report this fault")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_fails_until_every_row_has_arrived_and_nothing_else() {
        let work = Work {
            kind: Kind::Scattered,
            blocks: 3,
            block: 16,
        };
        let [mut ours, mut theirs] =
            [false, true].map(|side| CheckedArray::new(None, work, side).unwrap());
        ours.fill(1).and_then(|()| theirs.fill(1)).unwrap();
        let Memory::Host(array) = &ours.memory else {
            panic!()
        };
        let array = array.clone();
        for row in work.rows() {
            assert!(ours.check(1).is_err());
            let bytes = &theirs.copy[row.remote_offset as usize..][..16];
            array.write_at(row.local_offset, bytes).unwrap();
        }
        ours.check(1).unwrap();
        let spare = (0..6)
            .map(|place| 16 * place)
            .find(|&at| ours.rows.iter().all(|row| row[0] != at));
        array.write_at(spare.unwrap(), &[0; 16]).unwrap();
        assert!(
            ours.check(1)
                .unwrap_err()
                .to_string()
                .contains("outside the rows")
        );
    }
}
