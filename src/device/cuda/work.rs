//! Finding out when all the work that a context has now has ended, without failing a graph capture.
//!
//! | Call | Fails a capture | Holds up other threads' CUDA calls until the work has ended |
//! |---|---|---|
//! | `cuCtxRecordEvent`, `cuCtxSynchronize` | Yes | No |
//! | `cuMemFree`, loading a module | No | Yes, which beside a persistent kernel is for ever |
//!
//! So the first kind is used, once no capture is suspected. `cuMemFree` is the last resort, for a
//! program that never stops making graphs.
//!
//! `cuModuleUnload` also waits for the work, and neither fails a capture nor holds up other
//! threads. It cannot serve, because each wait would first have to load a module.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::{Cuda, api::CAPTURE_UNSUPPORTED};
use crate::{
    device::{
        Device, Event, QueuedWork,
        cuda::{capture, memory},
    },
    process::lock,
};

/// How long to wait for a time when no capture is suspected.
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns an event that follows all of the context's work, or `None` before driver 555, which
/// cannot record one. This fails any graph capture.
pub(super) fn record_context(cuda: &Arc<Cuda>) -> Option<Event> {
    let device: Arc<dyn Device> = cuda.clone();
    let event = Event::new(&device).ok()?;
    // SAFETY: we hold the context, and own the event.
    let recorded = cuda.call(|api| unsafe { api.cuCtxRecordEvent(cuda.context, event.raw()) });
    recorded.is_ok().then_some(event)
}

enum State {
    /// CUDA has not been asked yet.
    Unmarked,
    /// An event follows all of the work.
    Marked(Event),
    /// A thread is waiting for the whole context.
    Awaited,
    Ended,
}

pub(super) struct ContextWork {
    cuda: Arc<Cuda>,
    since: Instant,
    state: Mutex<State>,
}

impl ContextWork {
    pub fn new(cuda: Arc<Cuda>) -> Self {
        Self {
            cuda,
            since: Instant::now(),
            state: Mutex::new(State::Unmarked),
        }
    }

    /// Waits for the work, and says whether it has ended. Any error but that of a capture means
    /// that the context runs no more work.
    fn wait(&self, may_be_capturing: bool) -> bool {
        if may_be_capturing {
            return memory::allocate_plain(&self.cuda, 1).map(drop).is_ok();
        }
        // SAFETY: the call takes no argument.
        let waited = self.cuda.call(|api| unsafe { api.cuCtxSynchronize() });
        !waited.is_err_and(|error| error.code == CAPTURE_UNSUPPORTED)
    }
}

impl QueuedWork for ContextWork {
    fn has_ended(&self, may_wait: bool) -> bool {
        let mut state = lock(&self.state);
        if matches!(*state, State::Unmarked) {
            let may_be_capturing = capture::may_be_capturing(&self.cuda);
            if !may_be_capturing && let Some(event) = record_context(&self.cuda) {
                *state = State::Marked(event);
            } else if may_wait && (!may_be_capturing || self.since.elapsed() > PATIENCE) {
                *state = State::Awaited;
                drop(state);
                let has_ended = self.wait(may_be_capturing);
                state = lock(&self.state);
                *state = if has_ended {
                    State::Ended
                } else {
                    State::Unmarked
                };
            }
        }
        if matches!(&*state, State::Marked(event) if event.is_done().unwrap_or(true)) {
            *state = State::Ended;
        }
        matches!(*state, State::Ended)
    }

    fn is_marked(&self) -> bool {
        !matches!(*lock(&self.state), State::Unmarked)
    }
}
