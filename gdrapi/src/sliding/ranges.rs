//! The host addresses of the sliding mappings, in a form that a signal handler can search.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::failure::{Failure, Result};

const MAX_MAPPINGS: usize = 16_384;

/// A free entry's start is zero. The end is zero while an entry is being taken or given back.
struct Entry {
    start: AtomicUsize,
    end: AtomicUsize,
}

static ENTRIES: [Entry; MAX_MAPPINGS] =
    [const { Entry { start: AtomicUsize::new(0), end: AtomicUsize::new(0) } }; MAX_MAPPINGS];
/// No entry from this one on has ever been taken.
static USED: AtomicUsize = AtomicUsize::new(0);

fn used() -> impl Iterator<Item = &'static Entry> {
    ENTRIES.iter().take(USED.load(SeqCst))
}

/// Whether an address is in a sliding mapping. It is async-signal-safe.
#[inline]
pub fn is_served(address: usize) -> bool {
    used().any(|entry| (entry.start.load(SeqCst)..entry.end.load(SeqCst)).contains(&address))
}

pub(super) fn clear() {
    used().for_each(Entry::give_back);
}

impl Entry {
    fn give_back(&self) {
        self.end.store(0, SeqCst);
        self.start.store(0, SeqCst);
    }
}

/// Makes `is_served` true of a range until it is dropped.
pub(super) struct ServedRange(&'static Entry);

impl ServedRange {
    pub(super) fn new(range: Range<usize>) -> Result<Self> {
        let index = ENTRIES
            .iter()
            .position(|entry| entry.start.compare_exchange(0, range.start, SeqCst, SeqCst).is_ok());
        let full =
            || Failure::new(libc::ENOMEM, format!("{MAX_MAPPINGS} mappings slide already; unpin some"));
        let index = index.ok_or_else(full)?;
        ENTRIES[index].end.store(range.end, SeqCst);
        USED.fetch_max(index + 1, SeqCst);
        Ok(Self(&ENTRIES[index]))
    }
}

impl Drop for ServedRange {
    fn drop(&mut self) {
        self.0.give_back();
    }
}
