//! Tells whether any thread may be capturing a CUDA graph.
//!
//! Asking about all of a context's work fails every capture that is under way, in any capture mode.
//! CUDA tells whether one stream is capturing, but not whether any is. However, it numbers a
//! process's graphs in sequence, and each capture begins by making one. So a gap between the
//! numbers of two empty graphs of ours shows that a capture may have begun. Nothing shows its end,
//! so it is taken to last for [`LONGEST_CAPTURE`].

use std::{
    ffi::CString,
    fs::File,
    io,
    os::fd::AsRawFd,
    sync::Mutex,
    time::{Duration, Instant},
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::Cuda;
use crate::{
    device::Device,
    process::{PerProcess, lock},
};

/// How long after its start a capture is taken to have ended.
pub(crate) const LONGEST_CAPTURE: Duration = Duration::from_secs(10);
/// How often the numbers are read while a capture is suspected already.
const READING_PERIOD: Duration = Duration::from_millis(100);

/// What has been seen of the process's graphs.
#[derive(Default)]
struct Graphs {
    /// The number of our last graph. CUDA counts from 1.
    last_number: u64,
    read_at: Option<Instant>,
    /// When the last gap was found.
    gap_at: Option<Instant>,
}

static GRAPHS: PerProcess<Mutex<Graphs>> = PerProcess::new();

fn is_within(period: Duration, time: Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < period)
}

/// Makes an empty graph, and returns its number. Before CUDA 13.1, only the graph's drawing tells
/// that.
fn next_graph_number(cuda: &Cuda) -> Option<u64> {
    let drawing = File::from(memfd_create("gdr-window-graph", MemfdFlags::CLOEXEC).ok()?);
    let path = CString::new(format!("/proc/self/fd/{}", drawing.as_raw_fd())).ok()?;
    let mut graph = 0;
    // SAFETY: the graph is ours from its creation to its destruction, and the path is a C string.
    let drawn = cuda.call(|api| unsafe {
        api.cuGraphCreate(&mut graph, 0)?;
        api.cuGraphDebugDotPrint(graph, path.as_ptr(), 0)
            .and(api.cuGraphDestroy(graph))
    });
    drawn.ok()?;
    let text = io::read_to_string(drawing).ok()?;
    let (_, label) = text.split_once("\"graph_")?;
    label.split('"').next()?.parse().ok()
}

/// Whether a capture may be under way. Where the graphs' numbers cannot be read, the first such
/// failure counts as a gap.
pub(super) fn may_be_capturing(cuda: &Cuda) -> bool {
    let mut graphs = lock(GRAPHS.get());
    if is_within(LONGEST_CAPTURE, graphs.gap_at) && is_within(READING_PERIOD, graphs.read_at) {
        return true;
    }
    let number = next_graph_number(cuda);
    let has_gap = match number {
        Some(number) => number != graphs.last_number + 1,
        None => graphs.last_number != 0 || graphs.read_at.is_none(),
    };
    graphs.last_number = number.unwrap_or(0);
    graphs.read_at = Some(Instant::now());
    if has_gap {
        graphs.gap_at = graphs.read_at;
    }
    // SAFETY: the default stream is always live. It shows a capture of any stream that synchronises
    // with it.
    is_within(LONGEST_CAPTURE, graphs.gap_at) || unsafe { cuda.is_capturing(0) }.unwrap_or(false)
}

/// Whether a capture may ever have begun, and so may be under way however long it lasts.
pub(super) fn may_have_captured(cuda: &Cuda) -> bool {
    let had_gap = || lock(GRAPHS.get()).gap_at.is_some();
    had_gap() || may_be_capturing(cuda)
}
