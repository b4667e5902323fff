//! The memory that one link may reach, by key, as a NIC has its memory regions.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{data::DataSockets, pieces::Piece};
use crate::{
    process::lock,
    range,
    rdma::{
        error::{Error, Result},
        protocol::Part,
        transport::payload::RECORD_LEN,
    },
};

/// How much is copied at a time, where storage has no better way.
const CHUNK: u64 = 8 * RECORD_LEN as u64;

/// Takes each chunk of a range in turn.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
/// Fills each chunk of a range in turn.
pub(crate) type Source<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// Bytes that a CPU can copy to and from, on any threads at once.
pub(crate) trait Storage: Send + Sync {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Gives `sink` a long range. Each chunk but the last is a multiple of `RECORD_LEN`.
    fn drain(&self, offsets: Range<u64>, sink: Sink) -> Result<()>;

    /// Has `source` fill a long range, in chunks as for `drain`.
    fn fill(&self, offsets: Range<u64>, source: Source) -> Result<()> {
        in_chunks(offsets, |offset, chunk| {
            source(chunk).and_then(|()| self.write(offset, chunk))
        })
    }

    /// Makes all that has been written visible to kernels that are running.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// Goes through a range with one chunk of pageable memory.
pub(crate) fn in_chunks(
    offsets: Range<u64>,
    copy: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut chunk = vec![0; range::len(&offsets).clamp(1, CHUNK) as usize];
    through_chunk(&mut chunk, offsets, copy)
}

/// Does that with the caller's own chunk, which must not be empty.
pub(crate) fn through_chunk(
    chunk: &mut [u8],
    offsets: Range<u64>,
    mut copy: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    for offset in offsets.clone().step_by(chunk.len()) {
        let len = (offsets.end - offset).min(chunk.len() as u64);
        copy(offset, &mut chunk[..len as usize])?;
    }
    Ok(())
}

struct Entry {
    /// Each piece that is under way holds a clone of the outer `Arc`.
    storage: Arc<Arc<dyn Storage>>,
    /// The offsets that no write has used or passed.
    unused: Range<u64>,
    is_target: bool,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u32, Entry>,
    last_key: u32,
}

/// Clones are handles to the same table.
#[derive(Clone)]
pub(crate) struct Regions {
    table: Arc<Mutex<Table>>,
    data: Arc<DataSockets>,
}

impl Regions {
    pub(super) fn new(data: Arc<DataSockets>) -> Self {
        Self {
            table: Arc::default(),
            data,
        }
    }

    /// Lets our writes read a range, or with `is_target` lets the peer's write to it. Writes must
    /// come in the order of their offsets, so each byte is used at most once.
    pub fn add(
        &self,
        storage: Arc<dyn Storage>,
        offsets: Range<u64>,
        is_target: bool,
    ) -> (Part, Region) {
        let mut table = lock(&self.table);
        table.last_key = table.last_key.wrapping_add(1);
        let key = table.last_key;
        let part = Part {
            len: range::len(&offsets),
            address: offsets.start,
            lkey: key,
            rkey: key,
        };
        table.entries.insert(
            key,
            Entry {
                storage: Arc::new(storage),
                unused: offsets,
                is_target,
            },
        );
        (
            part,
            Region {
                regions: self.clone(),
                key,
            },
        )
    }

    /// Checks a write's source or target, and returns it.
    pub(super) fn claim(&self, key: u32, offset: u64, len: u64, is_target: bool) -> Result<Piece> {
        let offsets = offset..offset.saturating_add(len);
        match lock(&self.table).entries.get_mut(&key) {
            Some(entry)
                if entry.is_target == is_target
                    && len > 0
                    && range::contains(&entry.unused, &offsets) =>
            {
                entry.unused.start = offsets.end;
                Ok(Piece {
                    storage: entry.storage.clone(),
                    offsets,
                })
            }
            _ => Err(Error::protocol(format!(
                "a write of {len} bytes at {offset} is outside its grant"
            ))),
        }
    }
}

/// Once it has been dropped, the link touches its bytes no more.
pub(crate) struct Region {
    regions: Regions,
    key: u32,
}

impl Drop for Region {
    fn drop(&mut self) {
        let entry = lock(&self.regions.table).entries.remove(&self.key);
        // Only a peer that breaks the protocol can still have a write under way.
        if entry.is_some_and(|entry| Arc::strong_count(&entry.storage) > 1) {
            self.regions
                .data
                .fail(Error::protocol("it writes to a grant that it has closed"));
            self.regions.data.stop();
        }
    }
}
