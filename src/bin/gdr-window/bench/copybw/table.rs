//! The table that `copybw` prints, what each row means, and the ratios between rows.

use super::Row;
use crate::{
    bench::{Direction, table},
    report::size,
};

/// The rows of one table.
pub(super) struct Legend {
    /// Each row's name and meaning, in the order in which they are shown.
    rows: &'static [(&'static str, &'static str)],
    /// The pairs of rows whose ratios follow the table.
    ratios: &'static [(&'static str, &'static str)],
}

pub(super) const BULK: Legend = Legend {
    rows: &[
        (
            "auto",
            "This library's default route, from pageable host memory.",
        ),
        (
            "cuda-pageable",
            "cuMemcpy from the same memory, as a program without this library would copy.",
        ),
        (
            "cuda-pinned",
            "cuMemcpy from page-locked memory. This is normally the limit of the PCIe link.",
        ),
        (
            "host-copy",
            "The host's half of auto: the same threads and staging buffers, with no GPU.",
        ),
        ("auto-4", "The default route on 4 threads."),
        (
            "auto-busy",
            "The default route, while 8 threads of another process keep CPUs busy.",
        ),
        (
            "cuda-busy",
            "cuMemcpy from pageable memory, beside the same busy threads.",
        ),
        (
            "window",
            "CPU loads and stores through this library's sliding window over BAR1.",
        ),
        (
            "read-only",
            "The same through read-only slots, for which even a large BAR1 is really remapped.",
        ),
        (
            "naive",
            "A plain sliding window: one thread maps a budget's worth, copies it and unmaps it.",
        ),
        (
            "resident",
            "The window's threads on memory that stays mapped. This is the limit for window.",
        ),
        (
            "resident-1",
            "One thread of this library's copy loop, on memory that stays mapped.",
        ),
        (
            "plain-1",
            "One thread of the copy loop of naive, on the same memory.",
        ),
    ],
    ratios: &[
        ("auto", "cuda-pageable"),
        ("auto", "cuda-pinned"),
        ("auto", "host-copy"),
        ("auto-busy", "cuda-busy"),
        ("window", "naive"),
        ("window", "resident"),
    ],
};

pub(super) const BLOCKS: Legend = Legend {
    rows: &[
        (
            "rows",
            "This library's write_rows and read_rows, from pageable host memory.",
        ),
        (
            "slices",
            "Its write_batch and read_batch, which take a slice for each block.",
        ),
        (
            "engine",
            "The same rows by the engine route, which launches no kernel.",
        ),
        (
            "contiguous",
            "As many bytes in one range, by the default route. This is the limit for rows.",
        ),
        (
            "cuda-loop",
            "One cuMemcpyAsync for each block, from the same memory.",
        ),
        (
            "cuda-batch",
            "cuMemcpyBatchAsync from that memory, at its best of two batch sizes.",
        ),
        (
            "rows-pinned",
            "This library's rows, from page-locked memory.",
        ),
        (
            "batch-pinned",
            "cuMemcpyBatchAsync from page-locked memory, at its best of two batch sizes.",
        ),
    ],
    ratios: &[
        ("rows", "contiguous"),
        ("rows", "cuda-loop"),
        ("rows", "cuda-batch"),
        ("rows-pinned", "batch-pinned"),
    ],
};

/// The simulator has no bus and no BAR1, so ratios between its rows would say nothing about a GPU.
pub(super) fn render(legend: &Legend, rows: &[Row], is_real: bool) -> String {
    let find = |name, direction| {
        rows.iter()
            .find(|row| row.name == name && row.direction == direction)
    };
    let mut lines = Vec::new();
    let mut meanings = String::new();
    for &(name, meaning) in legend.rows {
        if rows.iter().all(|row| row.name != name) {
            continue;
        }
        let mut line = vec![name.into()];
        for direction in [Direction::Write, Direction::Read] {
            line.extend(find(name, direction).map_or_else(Default::default, |row| {
                [
                    format!("{:.2}", row.gb_per_s),
                    format!("{:.2}-{:.2}", row.min, row.max),
                    size(row.bytes),
                ]
            }));
        }
        lines.push(line);
        meanings += &format!("\n{name:<15}{meaning}");
    }
    let header = [
        "",
        "write GB/s",
        "range",
        "over",
        "read GB/s",
        "range",
        "over",
    ];
    let mut text = table(&header, lines);
    text += "\n\nEach rate is the median of several runs. \"range\" gives the slowest and the fastest of them,\n";
    text += "and \"over\" gives the bytes in one run.\n";
    text += &meanings;
    if is_real {
        text += "\n";
        for &(ours, theirs) in legend.ratios {
            let ratio = |direction| {
                Some(find(ours, direction)?.gb_per_s / find(theirs, direction)?.gb_per_s)
            };
            if let (Some(write), Some(read)) = (ratio(Direction::Write), ratio(Direction::Read)) {
                text += &format!("\n{ours} / {theirs}: {write:.2} writing, {read:.2} reading");
            }
        }
    }
    text
}
