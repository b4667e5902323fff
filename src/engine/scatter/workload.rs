//! Estimates of how long the engine and the kernel take over a scattered copy.
//!
//! The figures are an H100's, in nanoseconds. Only their ratios decide anything.

use derive_more::{Add, Sum};

use crate::device::scatter::Rect;

/// The wait for any copy, however short.
const LATENCY: u64 = 7000;
const ENGINE_BYTES_PER_NANO: u64 = 50;
/// One call that queues a copy, and one more run in a batch call.
const CALL: u64 = 2400;
const RUN_IN_BATCH: u64 = 650;
/// The engine's pause between copies that different calls have queued.
const PAUSE: u64 = 2000;
/// One run of a rectangle. The engine takes longer to write a run that is narrower than a line.
const RUN_IN_RECT: u64 = 2;
const NARROW_WRITE: u64 = 10;
const LINE: u64 = 64;

/// What a launch takes beyond that wait. In a long copy, it overlaps other launches' work.
const LAUNCH: u64 = 5000;
const KERNEL_BYTES_PER_NANO: u64 = 46;
/// With a smaller unit than this, the kernel has too few bytes in flight to fill the link.
const FULL_SPEED_UNIT: u64 = 4;

/// What a run that stands alone costs the engine.
#[derive(Clone, Copy)]
pub(super) struct EngineCosts {
    pub has_batch_call: bool,
    pub per_run: u64,
}

impl EngineCosts {
    /// Returns the costs when one thread makes all the calls on a fast host.
    pub fn typical(has_batch_call: bool) -> Self {
        Self {
            has_batch_call,
            per_run: if has_batch_call { RUN_IN_BATCH } else { CALL },
        }
    }
}

/// What the GPU is given for a scattered copy.
#[derive(Clone, Copy, Default, Add, Sum)]
pub(super) struct Workload {
    bytes: u64,
    /// How many runs stand alone.
    runs: u64,
    /// What the taller rectangles cost the engine: in calls, and in stepping from run to run.
    calls: u64,
    steps: u64,
    /// What poor alignment costs the kernel, as the bytes that it could have moved meanwhile.
    lost_bytes: u64,
}

impl Workload {
    pub fn of_runs(runs: u64, bytes: u64) -> Self {
        Self {
            bytes,
            runs,
            ..Self::default()
        }
    }

    /// Describes `count` rectangles of one shape.
    pub fn of_shape(is_read: bool, count: u64, width: u64, height: u64) -> Self {
        let bytes = count * width * height;
        if height == 1 {
            return Self::of_runs(count, bytes);
        }
        let is_narrow_write = !is_read && width < LINE;
        let step = if is_narrow_write {
            NARROW_WRITE
        } else {
            RUN_IN_RECT
        };
        Self {
            bytes,
            calls: count * CALL,
            steps: count * height * step,
            ..Self::default()
        }
    }

    pub fn of_rects(is_read: bool, rects: &[Rect]) -> Self {
        let of_rect = |rect: &Rect| Self {
            lost_bytes: rect.len() * ((FULL_SPEED_UNIT >> rect.unit().ilog2()).max(1) - 1),
            ..Self::of_shape(is_read, 1, rect.width.into(), rect.height.into())
        };
        rects.iter().map(of_rect).sum()
    }

    pub fn by_engine(&self, costs: EngineCosts) -> u64 {
        let moving = self.steps.max(self.bytes / ENGINE_BYTES_PER_NANO);
        let pauses = if costs.has_batch_call {
            0
        } else {
            self.runs * PAUSE
        };
        LATENCY + self.calls + (moving + pauses).max(self.runs * costs.per_run)
    }

    pub fn by_kernel(&self) -> u64 {
        LATENCY + LAUNCH.max((self.bytes + self.lost_bytes) / KERNEL_BYTES_PER_NANO)
    }

    /// Returns the time that the kernel would save. It takes multiprocessors from the program, so
    /// this is `None` unless the engine takes over a sixth longer.
    pub fn saved_by_kernel(&self, costs: EngineCosts) -> Option<u64> {
        let by_engine = self.by_engine(costs);
        let by_kernel = self.by_kernel();
        (by_engine > by_kernel + by_kernel / 6).then(|| by_engine - by_kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_is_used_only_where_the_engine_is_much_slower() {
        let uses_kernel = |has_batch_call, count: u64, len: u64| {
            let workload = Workload::of_runs(count, count * len);
            workload
                .saved_by_kernel(EngineCosts::typical(has_batch_call))
                .is_some()
        };
        let lens = [256, 4 << 10, 32 << 10, 512 << 10];
        let chunks =
            |has_batch_call| lens.map(|len| uses_kernel(has_batch_call, (2 << 20) / len, len));
        assert_eq!(chunks(true), [true, true, false, false]);
        assert_eq!(chunks(false), [true, true, true, false]);
        assert!(!uses_kernel(true, 8, 64));

        let typical = EngineCosts::typical(true);
        let slow_host = EngineCosts {
            per_run: 900,
            ..typical
        };
        assert!(
            Workload::of_runs(64, 2 << 20)
                .saved_by_kernel(slow_host)
                .is_some()
        );

        let blocks = |address| Workload::of_rects(false, &[Rect::of_run(address, 0, 32 << 10); 56]);
        let saved =
            [0, 4, 2, 1].map(|address| blocks(address).saved_by_kernel(slow_host).is_some());
        assert_eq!(saved, [true, true, false, false]);

        let rect = |width| Workload::of_shape(false, 1, width, (2 << 20) / width);
        assert!(rect(4).saved_by_kernel(typical).is_some());
        assert!(rect(256).saved_by_kernel(typical).is_none());
    }
}
