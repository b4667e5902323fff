//! Slots from the stock NVIDIA driver, for memory that CUDA can export.

use std::{ops::Range, sync::Arc};

use super::{
    Cpu, CpuSource, MapError, Mapper, Overlap, Slot, Source,
    mapping::{Mapping, Protection},
};
use crate::{
    device::{
        Memory, Segment,
        cuda::Cuda,
        rm::{Imported, Rm},
    },
    error::{Error, Limit},
    range,
    unavailable::Unavailable,
};

struct Driver {
    rm: Arc<Rm>,
    cuda: Arc<Cuda>,
}

pub(super) fn open(cuda: &Arc<Cuda>) -> Result<Arc<dyn Mapper>, Unavailable> {
    Ok(Arc::new(Driver { rm: cuda.rm.clone()?, cuda: cuda.clone() }))
}

#[derive(Clone)]
struct DriverSource {
    rm: Arc<Rm>,
    segments: Vec<Segment>,
    /// One for each segment.
    imports: Vec<Arc<Imported>>,
    protection: Protection,
}

impl Mapper for Driver {
    fn attach(self: Arc<Self>, memory: &Memory) -> Result<Arc<dyn CpuSource>, Unavailable> {
        let import = |segment: &Segment| {
            self.rm.import(&self.cuda.export_allocation(segment.range.start)?).map(Arc::new)
        };
        Ok(Arc::new(DriverSource {
            rm: self.rm.clone(),
            segments: memory.segments.clone(),
            imports: memory.segments.iter().map(import).collect::<Result<_, _>>()?,
            protection: Protection::ReadWrite,
        }))
    }
}

impl Source<Cpu> for DriverSource {
    fn map(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let touched = Segment::touched(&self.segments, &pages);
        let whole = self.segments[touched.start].range.start..self.segments[touched.end - 1].range.end;
        let mut mapping = Mapping::new(range::intersect(&pages, &whole), self.protection);
        for (segment, import) in self.segments[touched.clone()].iter().zip(&self.imports[touched]) {
            let (part, base) = (range::intersect(&pages, &segment.range), segment.range.start);
            // The mapping keeps the node open, so a slot holds no descriptor.
            let node = self.rm.open_node();
            let node = node
                .map_err(|error| MapError::classify("opening the GPU's device node", error, Limit::Bar1))?;
            let read_only = self.protection == Protection::ReadOnly;
            let pin =
                import.pin(&(part.start - base..part.end - base), &node, read_only).map_err(|error| {
                    if error.is_bar1_full() {
                        MapError::refused(error.call, &error.into_cause(), Limit::Bar1)
                    } else {
                        Error::from(error).into()
                    }
                })?;
            mapping.add(&part, pin, &node, 0)?;
        }
        Ok(Box::new(mapping))
    }

    fn overlap(&self) -> Overlap {
        Overlap::Independent
    }

    fn spans_allocations(&self) -> bool {
        true
    }
}

impl CpuSource for DriverSource {
    fn read_only(&self) -> Option<Arc<dyn Source<Cpu>>> {
        Some(Arc::new(Self { protection: Protection::ReadOnly, ..self.clone() }))
    }
}
