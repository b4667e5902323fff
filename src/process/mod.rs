//! The process: forks, locks, signals, cancellation, limits, seccomp, and failures that `Drop`
//! cannot return.
// The loom models use a stand-in for `Deferral`.
#![cfg_attr(all(test, gdr_loom), allow(dead_code, unused_imports))]

mod fork;
mod locks;
pub(crate) mod seccomp;
mod threads;

use std::sync::Mutex;

use rustix::process::{Resource, getrlimit};

pub use self::threads::{BlockedSignals, Uncancellable, fence_all_threads, spawn_thread};
pub(crate) use self::{
    fork::{ForkGeneration, ParentOnlyFile, PerProcess, ProcessLocal},
    locks::{Deferral, lock, report, run_user_code},
};
use crate::error::{Error, Result};

/// Blames a failure to get memory on `ulimit -v`, if there is such a limit.
pub(crate) fn address_space_error(operation: String) -> Option<Error> {
    getrlimit(Resource::As)
        .current
        .map(|limit| Error::AddressSpace { operation, limit })
}

/// Keeps the first failure of a teardown step, for `Gpu::close` to return.
#[derive(Default)]
pub(crate) struct TeardownErrors(Mutex<Option<Error>>);

impl TeardownErrors {
    pub fn record<T>(&self, result: Result<T, impl Into<Error>>) {
        if let Err(error) = result {
            let error = error.into();
            let text = error.to_string();
            report(move || tracing::warn!(error = %text, "teardown step failed"));
            lock(&self.0).get_or_insert(error);
        }
    }

    pub fn take(&self) -> Result<()> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}
