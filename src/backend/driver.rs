//! Slots from the stock NVIDIA driver, for memory that CUDA can export.

use std::{ops::Range, sync::Arc};

use super::{
    Access, MapError, Mapper, Slot, Source,
    mapping::{self, refusal},
};
use crate::{
    device::{
        Memory, Segment,
        cuda::Cuda,
        rm::{Imported, Rm},
    },
    error::Error,
    range,
};

struct Driver {
    rm: Arc<Rm>,
    cuda: Arc<Cuda>,
}

pub(super) fn open(cuda: &Arc<Cuda>) -> Result<Arc<dyn Mapper>, String> {
    Ok(Arc::new(Driver { rm: cuda.rm.clone()?, cuda: cuda.clone() }))
}

struct DriverSource {
    rm: Arc<Rm>,
    segments: Vec<Segment>,
    /// One for each segment.
    imports: Vec<Arc<Imported>>,
    access: Access,
}

impl Mapper for Driver {
    fn attach(self: Arc<Self>, segments: &[Segment], access: Access) -> Result<Arc<dyn Source>, String> {
        let import = |segment: &Segment| {
            self.rm.import(&self.cuda.export_allocation(segment.range.start)?).map(Arc::new)
        };
        let imports = segments.iter().map(import).collect::<Result<_, _>>()?;
        Ok(Arc::new(DriverSource { rm: self.rm.clone(), segments: segments.to_vec(), imports, access }))
    }
}

impl Source for DriverSource {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let index = Memory::segment_index(&self.segments, pages.start);
        let (segment, import) = (&self.segments[index].range, &self.imports[index]);
        let addresses = range::intersect(&pages, segment);
        let offsets = addresses.start - segment.start..addresses.end - segment.start;
        // The mapping keeps the node open, so a slot holds no descriptor.
        let node = self.rm.open_node().map_err(|error| refusal("opening the GPU's device node", error))?;
        let aperture = import.pin(&offsets, &node, self.access == Access::ReadOnly).map_err(|fault| {
            if fault.is_full() { MapError::Full(fault.into()) } else { Error::from(fault).into() }
        })?;
        mapping::map(&addresses, self.access, aperture, &node, 0)
    }
}
