//! The geometry of a copy between two strided arrays, and the CPU's loops for one.

mod loops;

use std::{cmp::Reverse, convert::Infallible, ops::Range};

use crate::range;

/// The most runs that are sorted to find out whether any overlap.
const MOST_COMPARED: u64 = 1 << 22;

/// One axis of a strided copy. Its strides are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Axis {
    pub len: u64,
    pub to: i64,
    pub from: i64,
}

/// A copy of runs of `width` bytes, one for each combination of places along the axes. It is never
/// empty, and no axis has a length of one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Strided {
    /// The addresses of the first run.
    pub to: u64,
    pub from: u64,
    pub width: u64,
    /// The outermost comes first.
    pub axes: Vec<Axis>,
}

impl Strided {
    /// Returns the same copy with as few axes and as wide runs as possible. The axes go up through
    /// the destination, and are in the order of its strides.
    pub fn simplified(mut self) -> Self {
        let mut axes = std::mem::take(&mut self.axes);
        axes.retain(|axis| axis.len > 1);
        for axis in axes.iter_mut().filter(|axis| axis.to < 0) {
            self.advance(axis, axis.len - 1);
            axis.to = -axis.to;
            axis.from = -axis.from;
        }
        axes.sort_by_key(|axis| (axis.to, Reverse(axis.len)));
        for axis in axes {
            let continues = |len: u64, to: i64, from: i64| {
                let len = len as i64;
                (to.checked_mul(len), from.checked_mul(len)) == (Some(axis.to), Some(axis.from))
            };
            match self.axes.last_mut() {
                _ if continues(self.width, 1, 1) => self.width *= axis.len,
                Some(inner) if continues(inner.len, inner.to, inner.from) => inner.len *= axis.len,
                _ => self.axes.push(axis),
            }
        }
        self.axes.reverse();
        self
    }

    /// Returns the copy in the other direction.
    pub fn reversed(mut self) -> Self {
        std::mem::swap(&mut self.to, &mut self.from);
        for axis in &mut self.axes {
            std::mem::swap(&mut axis.to, &mut axis.from);
        }
        self
    }

    /// Returns a copy between the host and the GPU as a simplified one whose destination is the
    /// GPU.
    pub fn toward_gpu(&self, is_read: bool) -> Self {
        let copy = self.clone();
        if is_read { copy.reversed() } else { copy }.simplified()
    }

    pub fn len(&self) -> u64 {
        self.width * self.axes.iter().map(|axis| axis.len).product::<u64>()
    }

    /// Returns the addresses from the lowest to the highest byte of the destination.
    pub fn destination(&self) -> Range<u64> {
        let mut hull = self.to..self.to + self.width;
        for axis in &self.axes {
            let reach = (axis.len - 1) * axis.to.unsigned_abs();
            if axis.to < 0 {
                hull.start -= reach;
            } else {
                hull.end += reach;
            }
        }
        hull
    }

    /// Returns the same of the source.
    pub fn source(&self) -> Range<u64> {
        self.clone().reversed().destination()
    }

    /// Whether two runs of a simplified copy share a byte of the destination, or `None` if it would
    /// take too long to tell.
    pub fn overlaps_itself(&self) -> Option<bool> {
        // In every slice or transpose of a dense array, each axis steps over all the inner ones.
        let step_over = |inner: u64, axis: &Axis| {
            (axis.to as u64 >= inner).then(|| inner + (axis.len - 1) * axis.to as u64)
        };
        if self
            .axes
            .iter()
            .rev()
            .try_fold(self.width, step_over)
            .is_some()
        {
            return Some(false);
        }
        if self.len() > range::len(&self.destination()) {
            return Some(true);
        }
        if self.len() / self.width > MOST_COMPARED {
            return None;
        }
        let mut starts = Vec::new();
        self.for_each_run(|to, _| starts.push(to));
        starts.sort_unstable();
        Some(starts.windows(2).any(|pair| pair[0] + self.width > pair[1]))
    }

    /// Whether a simplified copy within one memory may write to its own source. Two sides with the
    /// same strides are compared as one array that has a further axis.
    pub fn may_overwrite_source(&self) -> bool {
        if range::intersect(&self.destination(), &self.source()).is_empty() {
            return false;
        }
        if self.axes.iter().any(|axis| axis.to != axis.from) {
            return true;
        }
        let mut both = self.clone();
        let to = self.from.wrapping_sub(self.to) as i64;
        both.axes.push(Axis {
            len: 2,
            to,
            from: to,
        });
        both.simplified().overlaps_itself() != Some(false)
    }

    /// Moves the first run along an axis.
    fn advance(&mut self, axis: &Axis, steps: u64) {
        self.to = self.to.wrapping_add_signed(steps as i64 * axis.to);
        self.from = self.from.wrapping_add_signed(steps as i64 * axis.from);
    }

    /// Calls `visit` with the destination and the source of each run, until it fails.
    pub fn try_for_each_run<E>(
        &self,
        mut visit: impl FnMut(u64, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        try_for_each_place(self.to, self.from, &self.axes, &mut visit)
    }

    pub fn for_each_run(&self, mut visit: impl FnMut(u64, u64)) {
        let Ok(()) = self.try_for_each_run(|to, from| {
            visit(to, from);
            Ok::<(), Infallible>(())
        });
    }

    /// Splits off about the second half. It cuts across the axis along which even the denser side
    /// reaches farthest, so that both halves keep long runs on both sides. The copy must have at
    /// least two bytes.
    pub fn split_off(&mut self) -> Self {
        let reach = |axis: &Axis| {
            // Along an axis on which one side is broadcast, only the other has runs to keep.
            let strides = [axis.to, axis.from]
                .into_iter()
                .filter(|&stride| stride != 0);
            axis.len * strides.map(i64::unsigned_abs).min().unwrap_or(0)
        };
        let farthest = (0..self.axes.len()).max_by_key(|&index| reach(&self.axes[index]));
        let mut rest = self.clone();
        let Some(index) = farthest else {
            self.width = half(self.width);
            rest.to += self.width;
            rest.from += self.width;
            rest.width -= self.width;
            return rest;
        };
        let axis = self.axes[index];
        let kept = half(axis.len);
        rest.advance(&axis, kept);
        rest.axes[index].len -= kept;
        self.axes[index].len = kept;
        for part in [&mut *self, &mut rest] {
            part.axes.retain(|axis| axis.len > 1);
        }
        rest
    }

    /// Makes the copy with this thread.
    ///
    /// # Safety
    ///
    /// Both sides must be valid host memory, and no other thread may use the destination's runs.
    pub unsafe fn copy_on_host(self) {
        // SAFETY: the caller's promise.
        unsafe { loops::copy(self.simplified()) }
    }
}

/// Returns about half of a length of at least two, rounded so that what follows stays aligned.
fn half(len: u64) -> u64 {
    if len >= 128 {
        (len / 2).next_multiple_of(64)
    } else {
        len / 2
    }
}

fn try_for_each_place<E>(
    to: u64,
    from: u64,
    axes: &[Axis],
    visit: &mut impl FnMut(u64, u64) -> Result<(), E>,
) -> Result<(), E> {
    let Some((axis, inner)) = axes.split_first() else {
        return visit(to, from);
    };
    (0..axis.len as i64).try_for_each(|step| {
        let to = to.wrapping_add_signed(step * axis.to);
        try_for_each_place(to, from.wrapping_add_signed(step * axis.from), inner, visit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a copy of a hundred runs of 8 bytes.
    fn runs(to: u64, from: u64, to_stride: i64, from_stride: i64) -> Strided {
        let axis = Axis {
            len: 100,
            to: to_stride,
            from: from_stride,
        };
        Strided {
            to,
            from,
            width: 8,
            axes: vec![axis],
        }
    }

    #[test]
    fn two_columns_of_one_table_are_apart() {
        let overwrites = |to, from| runs(to, from, 24, 24).may_overwrite_source();
        assert_eq!([8, 16, 40, 2400].map(|to| overwrites(to, 0)), [false; 4]);
        assert_eq!([0, 7, 17, 24].map(|to| overwrites(to, 0)), [true; 4]);
        assert_eq!([8, 7].map(|from| overwrites(0, from)), [false, true]);
        assert!(runs(8, 0, 24, 16).may_overwrite_source());
    }

    #[test]
    fn a_broadcast_array_is_cut_between_its_copies() {
        let mut copy = runs(0, 0, 8, 16);
        copy.axes.insert(
            0,
            Axis {
                len: 4,
                to: 800,
                from: 0,
            },
        );
        assert_eq!(copy.split_off().destination(), 1600..3200);
    }
}
