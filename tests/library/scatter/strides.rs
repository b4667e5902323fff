//! Strided arrays, alone and in lists.

use gdr_window::{
    Buffer, Error, MIB, Route,
    sim::Call,
    strided::{self, Array, Layout},
};
use proptest::{collection::vec, prelude::*, sample::select};

use super::{WAYS, for_all, open};
use crate::support::kit::{pattern, read, refused};

fn layout(offset: u64, item_size: u64, shape: &[u64], strides: &[i64]) -> Layout {
    Layout {
        offset,
        item_size,
        shape: shape.into(),
        strides: strides.into(),
    }
}

/// Returns the offset of each byte, in row-major order.
fn offsets(layout: &Layout) -> Vec<usize> {
    let count = layout.shape.iter().product::<u64>() * layout.item_size;
    let offset = |number: u64| {
        let mut offset = (layout.offset + number % layout.item_size) as i64;
        let mut element = number / layout.item_size;
        for (len, stride) in layout.shape.iter().zip(&layout.strides).rev() {
            offset += (element % len) as i64 * stride;
            element /= len;
        }
        offset as usize
    };
    (0..count).map(offset).collect()
}

/// The two memories of a test, and what they should hold. Their lengths are equal.
struct Memories<'a> {
    buffer: &'a Buffer,
    host: Vec<u8>,
    /// The host's, and then the buffer's.
    models: [Vec<u8>; 2],
}

/// A layout, and whether it is in the buffer.
type Side = (Layout, bool);

impl<'a> Memories<'a> {
    fn new(buffer: &'a Buffer, len: u64) -> Self {
        let models =
            [1, 2].map(|seed| pattern(seed, len + u64::from(seed))[seed.into()..].to_vec());
        buffer.write_via(Route::Engine, 0, &models[1]).unwrap();
        Self {
            buffer,
            host: models[0].clone(),
            models,
        }
    }

    /// Copies pairs of a destination and a source, and compares all memory with the model.
    fn copy(&mut self, pairs: &[[Side; 2]]) -> Result<(), Error> {
        let host = &raw mut self.host[..];
        let array = |(layout, is_on_gpu): &Side| match is_on_gpu {
            true => Array::device(self.buffer, layout.clone()),
            // SAFETY: nothing else uses the vector during the copy.
            false => unsafe { Array::host_raw(host, layout.clone()) },
        };
        let copied = strided::copy(pairs.iter().map(|[to, from]| (array(to), array(from))));
        for [(to, to_side), (from, from_side)] in pairs.iter().filter(|_| copied.is_ok()) {
            let source = &self.models[usize::from(*from_side)];
            let bytes = Vec::from_iter(offsets(from).into_iter().map(|at| source[at]));
            for (at, byte) in offsets(to).into_iter().zip(bytes) {
                self.models[usize::from(*to_side)][at] = byte;
            }
        }
        let device = read(self.buffer, Route::Engine, 0, self.host.len() as u64);
        assert!(
            [&self.host, &device] == self.models.each_ref(),
            "wrong bytes after {pairs:?}"
        );
        copied
    }

    /// Copies to the GPU, from it, and within it.
    fn copy_every_way(&mut self, to: &Layout, from: &Layout) {
        for [to_side, from_side] in [[true, false], [false, true], [true, true]] {
            self.copy(&[[(to.clone(), to_side), (from.clone(), from_side)]])
                .unwrap();
        }
    }
}

/// Slices of transposes of a dense array. With a step of zero an axis is broadcast, and with
/// `overlaps` its elements may share their bytes in any way.
fn layouts(item_size: u64, shape: Vec<u64>, overlaps: bool) -> impl Strategy<Value = Layout> {
    let steps: &[i64] = if overlaps {
        &[1, 1, 1, -1, 2, 0]
    } else {
        &[1, 1, 1, -1, 2, -3]
    };
    let order = Just(Vec::from_iter(0..shape.len())).prop_shuffle();
    let axes = vec(
        (select(steps), select(&[0, 0, 0, 1, 16][..]), 0..8_u64),
        shape.len(),
    );
    (0..300_u64, order, axes).prop_map(move |(offset, order, axes)| {
        let mut layout = layout(offset, item_size, &shape, &vec![0; shape.len()]);
        let mut dense = item_size;
        for (axis, (step, padding, luck)) in order.into_iter().zip(axes) {
            let unit = if overlaps && luck == 0 {
                dense / 3
            } else {
                dense
            };
            let reach = unit * step.unsigned_abs() * shape[axis].saturating_sub(1);
            layout.strides[axis] = unit as i64 * step;
            layout.offset += if step < 0 { reach } else { 0 };
            dense += reach + padding;
        }
        layout
    })
}

fn pairs(most: u64) -> impl Strategy<Value = [Side; 2]> {
    let item_size = select(&[1, 2, 4, 8, 16, 3, 70][..]);
    let shape = vec(
        prop_oneof![1 => 0..2_u64, 8 => 2..10_u64, 4 => 8..200_u64],
        0..5,
    );
    let sides = select(&[[true, false], [false, true], [true, false], [true, true]][..]);
    (item_size, shape, sides).prop_flat_map(move |(item_size, mut shape, sides)| {
        while item_size * shape.iter().product::<u64>() > most {
            shape.pop();
        }
        let to = layouts(item_size, shape.clone(), false);
        (to, layouts(item_size, shape, true))
            .prop_map(move |(to, from)| [(to, sides[0]), (from, sides[1])])
    })
}

/// The buffer must have 3 MiB. No array has more than `most` bytes, which may be up to 20,000.
pub fn check_random(buffer: &Buffer, most: u64, cases: u32, seed: u64) {
    for_all(cases, seed, vec(pairs(most), 1..4), |pairs| {
        let ends = pairs
            .iter()
            .flatten()
            .map(|(layout, _)| layout.extent().unwrap().end);
        let len = ends.max().unwrap() + 100;
        prop_assume!(len <= buffer.len());
        if let Err(error) = Memories::new(buffer, len).copy(&pairs) {
            prop_assert!(
                error.to_string().contains("it overlaps the destination"),
                "{error}"
            );
            prop_assert!(pairs.iter().any(|[to, from]| to.1 && from.1));
        }
        Ok(())
    });
}

/// Arrays that take several chunks, of each shape that is packed in its own way. The buffer must
/// have 8 MiB.
pub fn check_large(buffer: &Buffer) {
    let mut memories = Memories::new(buffer, 8 * MIB);
    let image = [2, 3, 400, 500];
    let channels_last = layout(2, 2, &image, &[1_200_000, 2, 3000, 6]);
    let square = [700, 701];
    let every_other = layout(0, 4, &[600_000], &[8]);
    let half = 4 * MIB;
    for (to, from) in [
        (channels_last.clone(), Layout::row_major(2, &image)),
        (Layout::row_major(2, &image), channels_last),
        (
            layout(half, 4, &square, &[4, 2800]),
            Layout::row_major(4, &square),
        ),
        (
            layout(half, 1, &[2, 1_900_000], &[1_900_001, 1]),
            layout(1_900_000, 1, &[2, 1_900_000], &[-1_900_000, 1]),
        ),
        (every_other.clone(), Layout::row_major(4, &[600_000])),
        (Layout::row_major(4, &[600_000]), every_other),
        (
            layout(0, 1, &[100, 100, 10], &[80_001, 701, 3]),
            layout(1, 1, &[100, 100, 10], &[80_001, 701, 3]),
        ),
        (
            Layout::row_major(4, &[200_000, 3]),
            layout(half, 4, &[200_000, 3], &[8, 4]),
        ),
        (
            Layout::row_major(8, &[3, 100_000]),
            layout(0, 8, &[3, 100_000], &[3 << 20, 0]),
        ),
    ] {
        memories.copy_every_way(&to, &from);
    }
}

#[test]
fn random_strides_match_the_model() {
    for (seed, way) in (0..).zip(WAYS) {
        let (_, gpu) = open(way);
        check_random(&gpu.alloc(3 * MIB).unwrap(), 20_000, 100, seed);
    }
}

#[test]
fn large_arrays_match_the_model() {
    let (_, gpu) = open(|gpu| gpu);
    check_large(&gpu.alloc(8 * MIB).unwrap());
    assert!(gpu.stats().kernel_bytes > 0);
}

#[test]
fn a_dense_array_in_any_order_is_one_range_to_the_gpu() {
    let (sim, gpu) = open(|gpu| gpu);
    let buffer = gpu.alloc(MIB).unwrap();
    let host = pattern(0, 64 << 10);
    let shape = [4, 16, 32, 8];
    let channels_last = Array::device(&buffer, layout(0, 4, &shape, &[16_384, 4, 512, 64]));
    strided::copy([(
        channels_last,
        Array::host(&host, Layout::row_major(4, &shape)),
    )])
    .unwrap();
    assert_eq!((sim.calls(Call::Copy), sim.calls(Call::Launch)), (1, 0));
}

/// Each block is a key and a value that lie far apart, so the blocks of one layer interleave.
#[test]
fn blocks_of_many_layers_go_as_one_batch() {
    let (sim, gpu) = open(|gpu| gpu.route(Route::Engine));
    let layers = [(); 8].map(|()| gpu.alloc(MIB).unwrap());
    let host = pattern(0, 2048);
    let blocks = layers
        .iter()
        .flat_map(|layer| [3, 1].map(|block| (layer, block)));
    strided::copy(blocks.map(|(layer, block)| {
        let to = Array::device(layer, layout(1024 * block, 1, &[2, 1024], &[1 << 19, 1]));
        (to, Array::host(&host, Layout::row_major(1, &[2, 1024])))
    }))
    .unwrap();
    assert_eq!(sim.calls(Call::Copy), 1);
    assert_eq!(
        read(&layers[7], Route::Engine, (1 << 19) + 3072, 1024),
        host[1024..]
    );
}

#[test]
fn a_bad_pair_is_refused_by_its_index_before_any_byte_moves() {
    let (_, gpu) = open(|gpu| gpu);
    let buffer = gpu.alloc(100).unwrap();
    let mut memories = Memories::new(&buffer, 100);
    let dense = Layout::row_major(2, &[3, 2]);
    let like = |offset, strides: &[i64]| layout(offset, 2, &[3, 2], strides);
    for (to, words) in [
        (like(0, &[0, 2]), "elements overlap"),
        (like(0, &[4, 1]), "elements overlap"),
        (like(0, &[20, 40]), "elements overlap"),
        (like(8, &[-4, -2]), "offsets from 0"),
        (like(0, &[i64::MAX, 2]), "offsets from 0"),
        (like(0, &[i64::MIN, 2]), "offsets from 0"),
        (like(0, &[4]), "one stride for each axis"),
        (like(89, &[4, 2]), "12 bytes at offset 89"),
        (Layout::row_major(2, &[2, 3]), "[2, 3] elements of 2 bytes"),
        (Layout::row_major(4, &[3, 2]), "[3, 2] elements of 4 bytes"),
    ] {
        for side in [true, false] {
            let good = [(dense.clone(), side), (dense.clone(), !side)];
            let bad = [(to.clone(), side), (dense.clone(), !side)];
            refused(memories.copy(&[good, bad]), &[words, " 1"]);
        }
    }
    refused(
        memories.copy(&[[(dense.clone(), false), (dense.clone(), false)]]),
        &["must be on a GPU"],
    );
    let read_only = Array::host(&[0; 12], dense.clone());
    refused(
        strided::copy([(read_only, Array::device(&buffer, dense.clone()))]),
        &["read-only"],
    );
    // These axes interleave, and yet no elements overlap.
    memories.copy_every_way(&like(50, &[4, 6]), &dense);
}
