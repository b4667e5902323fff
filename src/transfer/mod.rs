//! Moving bytes: the two routes, the choice between them, and the threads that share the work.

mod attach;
mod auto;
mod batch;
mod buffer;
mod chunks;
mod context_watch;
mod costs;
mod data;
mod dispatch;
mod engine;
mod files;
mod flush;
mod gpu;
mod host_memory;
pub(crate) mod mapped;
mod mirrors;
mod pending_frees;
mod sliding;
mod split;
mod staged;
mod staging;
mod swaps;
mod workers;

use std::{fmt, sync::Arc, time::Duration};

pub(crate) use self::{
    buffer::{BufferState, Origin},
    context_watch::ContextWatch,
    data::HostData,
    files::Direction,
    gpu::{BUDGET_VARIABLE, GpuState, Hardware, WindowSettings},
    host_memory::PendingCopy,
    mirrors::{Mappable, Mirrored},
};
use crate::backend::{AllowedLookups, Backend};

/// How a copy travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Whichever is faster for this size, direction and place. Works on any device memory.
    #[default]
    Auto,
    /// CPU loads and stores through BAR1. It never falls back to the engine.
    Window,
    /// The GPU's copy engine, on streams of our own.
    Engine,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Window => "window",
            Self::Engine => "engine",
        })
    }
}

/// The settings that each handle to a GPU has for itself.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) route: Route,
    pub(crate) backend: Option<Backend>,
    pub(crate) lookups: AllowedLookups,
    /// Worker threads, beside the caller's.
    pub(crate) threads: usize,
    pub(crate) timeout: Duration,
    pub(crate) page_locking: bool,
    pub(crate) write_crossover: Option<u64>,
    pub(crate) read_crossover: Option<u64>,
    pub(crate) map_after: Option<u32>,
}

/// The result of one `GpuBuilder::open`: the GPU, and that call's own settings.
pub(crate) struct GpuHandle {
    pub(crate) gpu: Arc<GpuState>,
    pub(crate) settings: Settings,
}
