//! Random tables and random strides, which `selftest` and `soak` compare with their model.
//!
//! Each function writes within a range of the buffer, and then reads from it and checks what it
//! got. The caller checks the range by the verifier.

use anyhow::{Context, Result};
use gdr_window::{
    Row,
    strided::{self, Array, Layout},
};

use crate::{
    model::Model,
    pattern::{Pattern, same},
    rng::Rng,
};

/// The most rows in a table, and the most elements in an array.
const MAX_ROWS: u64 = 20_000;
const MAX_ELEMENTS: u64 = 200_000;

/// Returns rows between `len` host bytes and as many at `at`. Half of the tables have rows that
/// overlap.
fn random_rows(rng: &mut Rng, at: u64, len: u64) -> Vec<Row> {
    let unit = rng.pick(&[1, 2, 4, 8, 16]);
    let longest = rng.pick(&[4, 16, 300, 10_000]);
    let cell = (unit * (1 + rng.below(longest))).min(len);
    let cells = (len / cell).min(MAX_ROWS);
    let mut places = [(); 2].map(|()| Vec::from_iter((0..cells).map(|place| place * cell)));
    places.iter_mut().for_each(|places| rng.shuffle(places));
    let may_overlap = rng.below(2) == 0;
    let row = |(&host, &device): (&u64, &u64)| {
        let row_len = cell - unit * rng.below(cell / unit / 2 + 1);
        let mut place = |own| match rng.below(8) {
            0 if may_overlap => rng.below(len - row_len + 1),
            _ => own,
        };
        Row {
            host_offset: place(host),
            buffer_offset: at + place(device),
            len: row_len,
        }
    };
    places[0].iter().zip(&places[1]).map(row).collect()
}

pub fn rows(model: &mut Model, rng: &mut Rng, at: u64, len: u64) -> Result<()> {
    let in_host = |row: &Row| row.host_offset as usize..(row.host_offset + row.len) as usize;
    let mut host = Pattern::fresh().bytes(len);
    let rows = random_rows(rng, at, len);
    model.buffer.write_rows(&host, &rows)?;
    for row in &rows {
        let written = model.at(row.buffer_offset, row.len);
        written.copy_from_slice(&host[in_host(row)]);
    }

    let rows = random_rows(rng, at, len);
    let mut expected = host.clone();
    model.buffer.read_rows(&mut host, &rows)?;
    for row in &rows {
        expected[in_host(row)].copy_from_slice(model.at(row.buffer_offset, row.len));
    }
    same(0, &host, &expected).with_context(|| format!("reading {} rows", rows.len()))
}

/// Returns a slice of a transpose of a dense array, which may go backwards along any axis. It
/// starts at offset 0, and has at most `2^axes` times the bytes of its elements.
fn random_layout(rng: &mut Rng, item_size: u64, shape: &[u64]) -> Layout {
    let mut layout = Layout::row_major(item_size, shape);
    let mut axes = Vec::from_iter(0..shape.len());
    rng.shuffle(&mut axes);
    let mut step = item_size;
    for axis in axes {
        step *= rng.pick(&[1, 1, 2]);
        layout.strides[axis] = step as i64;
        if rng.below(4) == 0 {
            layout.strides[axis] *= -1;
            layout.offset += step * (shape[axis] - 1);
        }
        step *= shape[axis];
    }
    layout
}

/// Returns the offset of each element, in row-major order.
fn offsets(layout: &Layout) -> Vec<u64> {
    let axes = layout.shape.iter().zip(&layout.strides);
    axes.fold(vec![layout.offset], |outer, (&len, &stride)| {
        let along =
            |start: u64| (0..len as i64).map(move |at| start.wrapping_add_signed(at * stride));
        outer.into_iter().flat_map(along).collect()
    })
}

/// Returns the layouts of one array in `len` host bytes, and in as many at `at`.
fn random_layouts(rng: &mut Rng, at: u64, len: u64) -> [Layout; 2] {
    let item_size = rng.pick(&[1, 2, 4, 8, 16, 3, 100]).min(len);
    let mut room = (len / item_size).min(MAX_ELEMENTS);
    let mut shape = Vec::new();
    while room >= 2 && shape.len() < 4 {
        let longest = rng.pick(&[4, 100, MAX_ELEMENTS]).min(room / 2);
        let axis_len = 1 + rng.below(longest);
        shape.push(axis_len);
        room /= 2 * axis_len;
    }
    let [on_host, mut on_device] = [(); 2].map(|()| random_layout(rng, item_size, &shape));
    on_device.offset += at;
    [on_host, on_device]
}

pub fn strided(model: &mut Model, rng: &mut Rng, at: u64, len: u64) -> Result<()> {
    let buffer = model.buffer;
    let mut host = Pattern::fresh().bytes(len);
    let [from, to] = random_layouts(rng, at, len);
    for (source, destination) in offsets(&from).into_iter().zip(offsets(&to)) {
        let element = model.at(destination, to.item_size);
        element.copy_from_slice(&host[source as usize..][..element.len()]);
    }
    strided::copy([(Array::device(buffer, to), Array::host(&host, from))])?;

    let [to, from] = random_layouts(rng, at, len);
    let mut expected = host.clone();
    for (source, destination) in offsets(&from).into_iter().zip(offsets(&to)) {
        let element = model.at(source, to.item_size);
        expected[destination as usize..][..element.len()].copy_from_slice(element);
    }
    let what = format!("reading {from:?} to {to:?}");
    strided::copy([(Array::host_mut(&mut host, to), Array::device(buffer, from))])?;
    same(0, &host, &expected).context(what)
}
