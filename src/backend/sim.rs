//! Slots of the simulated GPU.

use std::{ops::Range, sync::Arc};

use super::{
    Access, MapError, Mapper, Slot, Source,
    mapping::{self, refusal},
};
use crate::device::{Segment, sim::Simulator};

pub(super) fn open(sim: &Arc<Simulator>) -> Result<Arc<dyn Mapper>, String> {
    if sim.can_pin() { Ok(sim.clone()) } else { Err("pinning is unsupported on this GPU".into()) }
}

struct SimSource(Arc<Simulator>, Access);

impl Mapper for Simulator {
    fn attach(self: Arc<Self>, _: &[Segment], access: Access) -> Result<Arc<dyn Source>, String> {
        Ok(Arc::new(SimSource(self, access)))
    }
}

impl Source for SimSource {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let pin = self.0.pin(pages.clone()).map_err(|error| refusal("the simulated pin", error))?;
        let pin = pin.count_mapping().map_err(|error| refusal("the simulated map", error))?;
        let (file, offset) = self.0.backing(pages.start);
        mapping::map(&pages, self.1, pin, file, offset)
    }
}
