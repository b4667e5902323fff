//! How strided arrays are cut into chunks, and packed.
//!
//! Here a [`Strided`] always goes to the GPU from the host. A read reverses it when it unpacks.

use super::{CHUNK_RECTS, Packable, workload::Workload};
use crate::{
    copy::{Axis, HostSide, Strided},
    device::scatter::Rect,
    range,
};

/// How part of an array lies in a staging buffer: in the order of the GPU's addresses, so that the
/// CPU does any transposing and the GPU gets rectangles that are as large as possible.
struct Packing {
    /// The copy to the staging buffer from the host.
    packing: Strided,
    /// The copy to the GPU from the staging buffer, of the first run of each rectangle.
    corners: Strided,
    pitch: u64,
    height: u64,
}

impl Packing {
    /// Lays out a simplified copy from the address `staged`, in no more than its length.
    fn new(part: &Strided, is_read: bool, staged: u64) -> Self {
        let mut this = Self {
            packing: Strided {
                to: staged,
                ..part.clone()
            },
            corners: Strided {
                to: part.to,
                from: staged,
                width: part.width,
                axes: Vec::new(),
            },
            pitch: 0,
            height: 1,
        };
        // Elements that share their bytes, as sliding windows do, are read as they lie.
        let hull = range::len(&part.destination());
        if is_read && hull <= part.len() {
            this.corners.width = hull;
            return this;
        }
        let mut sparse = Vec::new();
        // A broadcast axis needs no more bytes, and a dense one widens the runs.
        for axis in this.packing.axes.iter_mut().rev() {
            if axis.to as u64 == this.corners.width {
                this.corners.width *= axis.len;
            } else if axis.to != 0 {
                sparse.push(axis);
            }
        }
        // The engine takes a rectangle in one call only if its runs do not overlap.
        let width = this.corners.width;
        sparse.sort_by_key(|axis| (axis.to as u64 >= width, axis.len));
        let mut step = width;
        for (rank, axis) in sparse.into_iter().rev().enumerate() {
            if rank == 0 {
                this.pitch = axis.to as u64;
                this.height = axis.len;
            } else {
                this.corners.axes.push(Axis {
                    from: step as i64,
                    ..*axis
                });
            }
            axis.to = step as i64;
            step *= axis.len;
        }
        this
    }

    fn rect_count(&self) -> u64 {
        self.corners.len() / self.corners.width
    }
}

/// Parts of arrays, whose destinations do not overlap.
pub(super) struct StridedChunk {
    parts: Vec<Strided>,
    len: u64,
    is_read: bool,
}

impl StridedChunk {
    /// # Safety
    ///
    /// The host sides must be borrowed until this and all that is split off it have gone. No two
    /// runs may have destinations that overlap.
    pub unsafe fn new<'a>(
        is_read: bool,
        copies: impl DoubleEndedIterator<Item = &'a Strided>,
    ) -> Self {
        let parts = Vec::from_iter(copies.rev().map(|copy| copy.toward_gpu(is_read)));
        Self {
            len: parts.iter().map(Strided::len).sum(),
            parts,
            is_read,
        }
    }

    /// Lays the parts out side by side.
    fn packings(&self, mut staged: u64) -> impl Iterator<Item = Packing> {
        self.parts.iter().map(move |part| {
            staged += part.len();
            Packing::new(part, self.is_read, staged - part.len())
        })
    }

    pub fn workload(&self) -> Workload {
        let of_part = |part: Packing| {
            Workload::of_shape(
                self.is_read,
                part.rect_count(),
                part.corners.width,
                part.height,
            )
        };
        self.packings(0).map(of_part).sum()
    }
}

impl HostSide for StridedChunk {
    fn len(&self) -> u64 {
        self.len
    }

    /// Halves parts until the chunk is three quarters full.
    fn take_chunk(&mut self, _: u64, size: u64) -> Self {
        let max_rects = CHUNK_RECTS as u64;
        let mut parts = Vec::new();
        let mut len = 0;
        let mut rects = 0;
        while let Some(mut part) = self.parts.pop() {
            let more_rects = Packing::new(&part, self.is_read, 0).rect_count();
            if len + part.len() <= size && rects + more_rects <= max_rects {
                len += part.len();
                rects += more_rects;
                parts.push(part);
            } else if len < size / 4 * 3 && rects < max_rects / 4 * 3 {
                let rest = part.split_off();
                self.parts.extend([rest, part]);
            } else {
                self.parts.push(part);
                break;
            }
        }
        self.len -= len;
        Self {
            parts,
            len,
            is_read: self.is_read,
        }
    }
}

impl Packable for StridedChunk {
    fn is_read(&self) -> bool {
        self.is_read
    }

    fn packed_rects(&self, staged: u64) -> Vec<Rect> {
        let mut rects = Vec::new();
        for part in self.packings(staged) {
            part.corners.for_each_run(|address, host| {
                rects.push(Rect {
                    address,
                    host,
                    pitch: part.pitch,
                    width: part.corners.width as u32,
                    height: part.height as u32,
                });
            });
        }
        rects
    }

    fn stage(&mut self, staged: &mut [u8]) {
        assert_eq!(staged.len() as u64, self.len);
        for Packing { packing, .. } in self.packings(staged.as_mut_ptr().expose_provenance() as u64)
        {
            let copy = if self.is_read {
                packing.reversed()
            } else {
                packing
            };
            // SAFETY: each part is laid out within its own length of `staged`. The host side is
            // borrowed, and this chunk alone has these destinations.
            unsafe { copy.copy_on_host() };
        }
    }
}
