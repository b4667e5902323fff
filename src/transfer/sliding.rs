//! The window route: CPU loads and stores, slot after slot.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    Session,
    data::{Chunks, Data},
    mapped,
};
use crate::{
    error::{Error, Result},
    range,
    window::Region,
};

/// The least and the most that one thread takes at a time. Below the least, waking a thread costs
/// more than it saves; reads are some twenty times slower than writes, so theirs are smaller.
const WRITE_CHUNK: (u64, u64) = (256 << 10, 2 << 20);
const READ_CHUNK: (u64, u64) = (32 << 10, 256 << 10);

/// Lets only a few threads stream at once. Those few fill the link, and more would only stall on
/// it; the rest do better to prime their next chunks meanwhile.
struct Turnstile {
    free: AtomicUsize,
}

impl Turnstile {
    fn pass(&self, stream: impl FnOnce()) {
        while self.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1)).is_err() {
            std::thread::yield_now();
        }
        stream();
        self.free.fetch_add(1, Relaxed);
    }
}

impl Session {
    /// Copies `span`, a checked range of the buffer whose CPU region is given.
    #[inline]
    pub(crate) fn slide(&self, region: &Arc<Region>, span: &Range<u64>, data: Data) -> Result<()> {
        let (least, most) = if data.is_read() { READ_CHUNK } else { WRITE_CHUNK };
        if data.len() < 2 * least || self.settings.threads == 0 {
            let done = self.slide_part(region, span, span.start, data, None);
            return done.map_err(|(at, error)| error.after(at - span.start, range::len(span)));
        }
        let most = if data.is_read() { most } else { super::tune("WCHUNK", most) };
        let threads = (data.len() / least).min(self.settings.threads as u64 + 1);
        let size = (data.len() / threads).next_power_of_two().clamp(least, most);
        let streamers = super::tune("GATE", 5);
        let gate = (!data.is_read() && super::tune("PRIME", 1) == 1)
            .then(|| Turnstile { free: AtomicUsize::new(streamers as usize) });
        let chunks = Chunks::new(span.start, data);
        self.shared.workers.run(threads as usize - 1, &|| {
            while let Some((at, chunk)) = chunks.next(size) {
                if let Err((at, error)) = self.slide_part(region, span, at, chunk, gate.as_ref()) {
                    chunks.fail(at, error);
                }
            }
        });
        chunks.finish()
    }

    /// Copies the part of a transfer over `span` that starts at `at`. A failure says where.
    #[inline]
    fn slide_part(
        &self,
        region: &Arc<Region>,
        span: &Range<u64>,
        mut at: u64,
        mut data: Data,
        gate: Option<&Turnstile>,
    ) -> Result<(), (u64, Error)> {
        let window = &self.shared.window;
        let end = at + data.len();
        while at < end {
            let hold = window.hold(region, at, span, self.settings.patience).map_err(|error| (at, error))?;
            let slot = &hold.place().range;
            let entering = at == slot.start.max(span.start);
            if entering
                && span.end > slot.end + window.page()
                && !(region.is_resident(slot.end) && region.is_resident(span.end - 1))
            {
                window.read_ahead(region, slot.end, span);
            }
            let memory = mapped::held(&hold, &(at..end));
            let piece = data.take(memory.len() as u64);
            match gate {
                Some(gate) => {
                    memory.prime(memory.len());
                    gate.pass(|| piece.copy(memory));
                }
                None => piece.copy(memory),
            }
            at += memory.len() as u64;
        }
        Ok(())
    }
}
