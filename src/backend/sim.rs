//! Slots of the simulated GPU.

use std::{ops::Range, sync::Arc};

use super::{
    AttachError, Cpu, CpuSource, MapError, Mapper, Overlap, PeerAccess, Prover, Slot, Source,
    mapping::{Mapping, Placement},
};
use crate::{
    device::{
        Memory,
        sim::{MappedPin, Simulator},
    },
    error::Limit,
    unavailable::Unavailable,
};

pub(super) struct SimSource {
    sim: Arc<Simulator>,
    placement: Placement,
}

pub(super) fn open(sim: &Arc<Simulator>) -> Result<Arc<SimSource>, Unavailable> {
    let source = Arc::new(SimSource {
        sim: sim.clone(),
        placement: Placement::Anywhere,
    });
    sim.can_pin()
        .then_some(source)
        .ok_or(Unavailable::NoGpuDirect)
}

impl SimSource {
    fn mapping(&self, pages: Range<u64>) -> Result<Mapping<MappedPin>, MapError> {
        let failed = |call| move |error| MapError::classify(call, error, Limit::Bar1);
        let pin = self
            .sim
            .pin(pages.clone())
            .map_err(failed("the simulated pin"))?;
        let pin = pin.count_mapping().map_err(failed("the simulated map"))?;
        let (file, offset) = self.sim.backing(pages.start);
        let mut mapping = Mapping::new(pages.clone(), self.placement.clone());
        mapping.add(&pages, pin, file, offset).map(|()| mapping)
    }
}

impl Mapper for SimSource {
    fn attach(
        self: Arc<Self>,
        _: &Memory,
        _: Option<&Prover>,
    ) -> Result<Arc<dyn CpuSource>, AttachError> {
        Ok(self)
    }
}

impl Source<Cpu> for SimSource {
    fn map(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        Ok(Box::new(self.mapping(pages)?))
    }

    fn overlap(&self) -> Overlap {
        self.placement.overlap()
    }
}

impl CpuSource for SimSource {
    fn placed(&self, placement: Placement) -> Option<Arc<dyn Source<Cpu>>> {
        Some(Arc::new(Self {
            sim: self.sim.clone(),
            placement,
        }))
    }
}

/// A NIC reaches simulated memory through a host mapping, which takes simulated BAR1 space.
impl PeerAccess for SimSource {
    fn expose(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        self.map(pages)
    }
}
