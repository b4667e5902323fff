//! Waits that release the GIL, and that Ctrl-C can end.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use gdr_window::guest::spawn_thread;
use pyo3::prelude::*;

use crate::{errors::Error, streams::SIGNAL_PERIOD};

/// Calls `wait` for a short time after another, until it gives something or `timeout` has passed.
pub fn in_slices<T: Send>(
    py: Python,
    timeout: Duration,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let started = Instant::now();
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        let outcome = py.detach(|| wait(left.min(SIGNAL_PERIOD)));
        if outcome.is_some() || left <= SIGNAL_PERIOD {
            return Ok(outcome);
        }
        py.check_signals()?;
    }
}

/// Runs a call that cannot be interrupted on a thread of its own. After Ctrl-C it runs on there,
/// until its own timeout.
pub fn aside<T: Send + 'static>(
    py: Python,
    call: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    spawn_thread("gdr-wait", 2 << 20, move || _ = sender.send(call()))?;
    let outcome = in_slices(py, Duration::MAX, move |slice| {
        match receiver.recv_timeout(slice) {
            Err(RecvTimeoutError::Timeout) => None,
            outcome => Some(outcome.ok()),
        }
    })?;
    outcome
        .flatten()
        .ok_or_else(|| Error::new_err("gdr_window panicked; report this as a bug"))
}
