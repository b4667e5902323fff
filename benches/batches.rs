//! Times short batches, and shows how the time of a long one grows with its rows.
//!
//! `GDR_WINDOW_DEVICE=0 cargo bench --bench batches` uses a GPU, and otherwise this is simulated.

mod common;

use gdr_window::{Buffer, GIB, MIB, Row};

use self::common::{Result, builder, ratio, seconds, spread};

const BLOCK: u64 = 256;

/// Returns blocks at shuffled offsets in a GiB, from the one numbered `first`.
fn shuffled(first: u64, count: u64, len: u64) -> Vec<Row> {
    let row = |index| Row {
        host_offset: index * len,
        buffer_offset: (first + index) * 0x9E37_79B1 % (GIB / len) * len,
        len,
    };
    (0..count).map(row).collect()
}

/// Returns the microseconds of a write and of a read of eight rows. They are the same rows each
/// time, or else new ones.
fn short(buffer: &Buffer, is_repeated: bool) -> Result<[f64; 2]> {
    const CALLS: u64 = 100;
    let mut host = [1; 8 * 64];
    let mut medians = [0.0; 2];
    for (is_read, median) in [false, true].into_iter().zip(&mut medians) {
        let mut round = |round: u64| {
            let first = |call| {
                if is_repeated {
                    0
                } else {
                    8 * (round * CALLS + call)
                }
            };
            let tables = Vec::from_iter((0..CALLS).map(|call| shuffled(first(call), 8, 64)));
            seconds(|| {
                Ok(tables.iter().try_for_each(|rows| match is_read {
                    true => buffer.read_rows(&mut host, rows),
                    false => buffer.write_rows(&host, rows),
                })?)
            })
        };
        let rounds: Vec<_> = (0..15).map(&mut round).collect::<Result<_>>()?;
        *median = spread(rounds.into_iter())[1] * 1e6 / CALLS as f64;
    }
    Ok(medians)
}

fn main() -> Result {
    let gpu = builder().budget(220 * MIB).open()?;
    println!("{}", gpu.name());
    let buffer = gpu.alloc(GIB)?;
    let [write, read] = short(&buffer, true)?;
    println!("8 rows of 64 bytes in resident slots: {write:.2} µs to write, {read:.2} µs to read");
    let unmapped = builder().map_after(u32::MAX).open()?.alloc(GIB)?;
    let [write, read] = short(&unmapped, false)?;
    println!("8 rows of 64 bytes with no slot: {write:.2} µs to write, {read:.2} µs to read");

    let host = vec![1; 2_000_000 * BLOCK as usize];
    for (what, copies) in [("apart", 1), ("each twice", 2)] {
        let tables = [200_000, 2_000_000]
            .map(|rows| shuffled(0, rows / copies, BLOCK).repeat(copies as usize));
        let write = |tenfold: bool| {
            seconds(|| Ok(buffer.write_rows(&host, &tables[usize::from(tenfold)])?))
        };
        let [growth, long, _] = ratio(write)?;
        println!(
            "2,000,000 rows of {BLOCK} bytes, {what}: {:.0} ms, or {growth:.1} times as long as 200,000",
            long * 1e3
        );
    }
    Ok(())
}
