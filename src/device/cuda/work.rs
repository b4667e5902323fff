//! Finding out when all the work that a context has now has ended.

use std::sync::{Arc, OnceLock};

use super::{
    Cuda,
    api::{CAPTURE_UNSUPPORTED, CudaError},
};
use crate::device::{Device, Event, QueuedWork};

pub(super) struct ContextWork {
    cuda: Arc<Cuda>,
    /// It is `None` before driver 555, which cannot record a whole context, and during a graph capture.
    event: Option<Event>,
    /// It is set once the work is known to have ended.
    ended: OnceLock<()>,
}

impl ContextWork {
    pub(super) fn record(cuda: Arc<Cuda>) -> Self {
        let device: Arc<dyn Device> = cuda.clone();
        // SAFETY: we hold the context, and own the event.
        let record =
            |event: &Event| cuda.call(|api| unsafe { api.cuCtxRecordEvent(cuda.context, event.raw()) });
        let event = Event::new(&device).ok().filter(|event| record(event).is_ok());
        Self { cuda, event, ended: OnceLock::new() }
    }
}

impl QueuedWork for ContextWork {
    /// Any error but that of a graph capture means that the context runs no more work.
    fn has_ended(&self, may_wait: bool) -> bool {
        // SAFETY: the call takes no argument.
        let wait = || self.cuda.call(|api| unsafe { api.cuCtxSynchronize() });
        let ask = || match &self.event {
            Some(event) => event.is_done().unwrap_or(true),
            None => may_wait && !matches!(wait(), Err(CudaError { code: CAPTURE_UNSUPPORTED, .. })),
        };
        if self.ended.get().is_none() && self.cuda.with_relaxed_capture_mode(ask) {
            _ = self.ended.set(());
        }
        self.ended.get().is_some()
    }
}
