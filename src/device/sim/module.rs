//! The simulated kernel, which does its work at once.

use std::sync::Arc;

use super::{Call, Simulator};
use crate::{
    device::{
        RawStream,
        scatter::{Launch, Module},
    },
    error::{Error, Result},
};

pub(super) struct SimulatedModule(pub(super) Arc<Simulator>);

impl Module for SimulatedModule {
    unsafe fn launch(&self, _: RawStream, launch: Launch) -> Result<()> {
        let len = launch.rects.iter().map(|rect| rect.len()).sum();
        self.0
            .begin_call(Call::Launch, len)
            .map_err(|error| Error::call("the simulated launch", error))?;
        let mut shares = launch
            .rects
            .chunks(launch.rects.len().div_ceil(launch.blocks()));
        let mut copied = Ok(());
        for block in 0..launch.blocks() {
            launch.gate.run_block(block, || {
                let share = shares.next().unwrap_or_default();
                // SAFETY: the caller's promise.
                copied = unsafe { self.0.copy_rects(launch.is_read, share) };
            });
            if copied.is_err() {
                break;
            }
        }
        copied
    }
}
