//! The loops of a strided copy within the host.
//!
//! Where the two sides are densest along different axes, the copy is a transposition. It then goes
//! tile by tile, so that each cache line of both sides is fetched once.

use std::ptr;

use super::{Axis, Strided};
use crate::copy::arch::interleave;

/// A tile has about this many runs along each of its two axes.
const TILE: u64 = 64;
/// Within a tile, dense elements are transposed in squares, each line of which is one vector.
const VECTOR: usize = 16;
/// A shorter inner loop does not pay for starting it.
const SHORT: u64 = 8;

type Vector = [u8; VECTOR];

/// Where one run is, on both sides.
#[derive(Clone, Copy)]
struct Place {
    to: *mut u8,
    from: *const u8,
}

impl Place {
    #[inline(always)]
    fn along(self, axis: Axis, steps: u64) -> Self {
        Self {
            to: self.to.wrapping_offset((steps as i64 * axis.to) as isize),
            from: self
                .from
                .wrapping_offset((steps as i64 * axis.from) as isize),
        }
    }
}

/// Copies the runs along two axes, of which `inner` changes faster. Each has `WIDTH` bytes, or
/// `width` if that is zero.
///
/// # Safety
///
/// As for [`Strided::copy_on_host`].
#[inline(always)]
unsafe fn copy_plane<const WIDTH: usize>(first: Place, outer: Axis, inner: Axis, width: usize) {
    let width = if WIDTH == 0 { width } else { WIDTH };
    for line in 0..outer.len {
        let start = first.along(outer, line);
        for step in 0..inner.len {
            let Place { to, from } = start.along(inner, step);
            // SAFETY: the caller's promise.
            unsafe { ptr::copy_nonoverlapping(from, to, width) };
        }
    }
}

/// Transposes one square, whose destination is dense along `across` and whose source is dense along
/// `down`. Each round moves one bit of an element's line number into its column number.
///
/// # Safety
///
/// As for [`Strided::copy_on_host`].
#[inline(always)]
unsafe fn copy_square<const WIDTH: usize>(first: Place, down: Axis, across: Axis) {
    let side = VECTOR / WIDTH.max(1);
    let mut lines = [[0; VECTOR]; VECTOR];
    for (column, line) in (0..).zip(&mut lines[..side]) {
        // SAFETY: the caller's promise. An array of bytes needs no alignment.
        *line = unsafe { first.along(across, column).from.cast::<Vector>().read() };
    }
    for _ in 0..side.ilog2() {
        let old = lines;
        for pair in 0..side / 2 {
            [lines[2 * pair], lines[2 * pair + 1]] =
                interleave::<WIDTH>(old[pair], old[pair + side / 2]);
        }
    }
    for (number, line) in (0..).zip(&lines[..side]) {
        // SAFETY: as above.
        unsafe { first.along(down, number).to.cast::<Vector>().write(*line) };
    }
}

/// Copies one tile. The destination is densest along `across`, and the source along `down`.
///
/// # Safety
///
/// As for [`Strided::copy_on_host`].
#[inline(always)]
unsafe fn copy_tile<const WIDTH: usize>(first: Place, down: Axis, across: Axis, width: usize) {
    let side = (VECTOR / WIDTH.max(1)) as u64;
    let is_dense = WIDTH > 0 && across.to == WIDTH as i64 && down.from == WIDTH as i64;
    let squares = |axis: Axis| if is_dense { axis.len / side } else { 0 };
    let lines = squares(down) * side;
    let columns = squares(across) * side;
    let with_len = |axis, len| Axis { len, ..axis };
    let copy_rest = |first, down: Axis, across: Axis| {
        let (outer, inner) = if across.len < SHORT && across.len < down.len {
            (across, down)
        } else {
            (down, across)
        };
        // SAFETY: the caller's promise.
        unsafe { copy_plane::<WIDTH>(first, outer, inner, width) }
    };
    for line in (0..lines).step_by(side as usize) {
        for column in (0..columns).step_by(side as usize) {
            let corner = first.along(down, line).along(across, column);
            // SAFETY: the caller's promise.
            unsafe { copy_square::<WIDTH>(corner, down, across) };
        }
    }
    let right = with_len(across, across.len - columns);
    copy_rest(first.along(across, columns), with_len(down, lines), right);
    copy_rest(
        first.along(down, lines),
        with_len(down, down.len - lines),
        across,
    );
}

/// # Safety
///
/// As for [`Strided::copy_on_host`].
unsafe fn copy_runs_of<const WIDTH: usize>(mut copy: Strided) {
    let single = Axis {
        len: 1,
        to: 0,
        from: 0,
    };
    let across = copy.axes.pop().unwrap_or(single);
    let densest = (0..copy.axes.len()).min_by_key(|&index| copy.axes[index].from.unsigned_abs());
    let down = densest.map_or(single, |index| copy.axes.remove(index));
    // Where one axis is short, the tile is longer along the other.
    let tile_lines = TILE * TILE / across.len.min(TILE);
    let is_transposed = down.len > 1 && down.from.unsigned_abs() < across.from.unsigned_abs();
    let tile_columns = if is_transposed {
        TILE * TILE / down.len.min(TILE)
    } else {
        across.len
    };
    copy.for_each_run(|to, from| {
        let first = Place {
            to: ptr::with_exposed_provenance_mut(to as usize),
            from: ptr::with_exposed_provenance(from as usize),
        };
        let part = |axis: Axis, start, most: u64| Axis {
            len: most.min(axis.len - start),
            ..axis
        };
        for line in (0..down.len).step_by(tile_lines as usize) {
            for column in (0..across.len).step_by(tile_columns as usize) {
                let corner = first.along(down, line).along(across, column);
                let down = part(down, line, tile_lines);
                let across = part(across, column, tile_columns);
                // SAFETY: the caller's promise.
                unsafe { copy_tile::<WIDTH>(corner, down, across, copy.width as usize) };
            }
        }
    });
}

/// Makes a simplified copy.
///
/// # Safety
///
/// As for [`Strided::copy_on_host`].
pub(super) unsafe fn copy(copy: Strided) {
    // SAFETY: the caller's promise.
    unsafe {
        match copy.width {
            1 => copy_runs_of::<1>(copy),
            2 => copy_runs_of::<2>(copy),
            4 => copy_runs_of::<4>(copy),
            8 => copy_runs_of::<8>(copy),
            _ => copy_runs_of::<0>(copy),
        }
    }
}
