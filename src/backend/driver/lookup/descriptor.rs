//! Finds exportable `cuMemCreate` memory through the descriptor that CUDA exports it as.

use std::time::Duration;

use super::{AllowedLookups, Driver, Lookup, fail_on_shortage};
use crate::{
    backend::AttachError,
    device::{
        Memory,
        cuda::{Block, export},
        rm::MemoryObject,
    },
    error::Result,
    unavailable::Unavailable,
};

pub(super) struct Descriptor;

impl Lookup for Descriptor {
    fn name(&self) -> &'static str {
        "the exported descriptor"
    }

    fn serves(&self, block: &Block) -> bool {
        block.is_exportable
    }

    fn time(&self, blocks: u32) -> Duration {
        Duration::from_millis(1) * blocks
    }

    fn check_usable(&self, _: &Driver, _: AllowedLookups) -> Result<(), AttachError> {
        Ok(())
    }

    fn scratch(&self, _: &Driver) -> Option<Result<Memory>> {
        None
    }

    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError> {
        let find = |block: &&Block| match export::export_allocation(&driver.cuda, block.address()) {
            Ok(descriptor) => Ok(MemoryObject::import(&driver.rm, &descriptor)?),
            Err(error) => {
                // CUDA's code does not say whether the process is out of descriptors.
                if let Err(cause) = driver.rm.open_node() {
                    fail_on_shortage("exporting the memory", cause)?;
                }
                Err(Unavailable::declined(error).into())
            }
        };
        blocks.iter().map(find).collect()
    }
}
