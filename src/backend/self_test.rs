//! A back end proves itself on scratch memory before it is trusted with a buffer.

use std::{
    io,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{Access, MapError, Mapper, Slot, Source};
use crate::{
    copy::{VolatileSlice, full_fence},
    device::{CopyOp, Device, OwnedStream, Segment},
    error::Error,
    process::lock,
};

/// Maps one page, not the first, and checks each direction against the copy engine.
fn self_test(mapper: &Arc<dyn Mapper>, device: &Arc<dyn Device>) -> Result<(), MapError> {
    let failed = |cause: String| Error::call("its self-test", io::Error::other(cause));
    let page = device.info().page;
    let scratch = device.clone().alloc(2 * page)?;
    let at = scratch.range.start + page;
    let source = mapper.clone().attach(&scratch.segments, Access::ReadWrite).map_err(failed)?;
    let slot = source.make(at..at + page)?;
    let stream = OwnedStream::new(device)?;

    let sent: [u8; 256] = std::array::from_fn(|index| index as u8);
    let answer = sent.map(|byte| !byte);
    let (mut by_engine, mut by_window) = ([0; 256], [0; 256]);
    // SAFETY: the slot is live and longer than the span, and each engine copy has ended when
    // `run` returns. Reading comes first, so that a mapping of the wrong memory is never written.
    unsafe {
        let span = VolatileSlice::new(slot.translation().translate(at), 256);
        stream.run(CopyOp::Write(sent.as_ptr()), at, 256)?;
        full_fence();
        span.read(&mut by_window);
        if by_window == sent {
            span.write(&answer);
            span.flush();
            stream.run(CopyOp::Read(by_engine.as_mut_ptr()), at, 256)?;
        }
    }
    if by_engine == answer {
        Ok(())
    } else {
        Err(failed("the window and the copy engine saw different bytes".into()).into())
    }
}

/// A back end that could not be tried at open, for lack of BAR1 or memory. It is tried when its
/// first slot is asked for, in the budget that is reserved for that slot.
pub(super) struct Proven {
    mapper: Arc<dyn Mapper>,
    device: Arc<dyn Device>,
    passed: Mutex<bool>,
}

impl Proven {
    pub(super) fn open(mapper: Arc<dyn Mapper>, device: &Arc<dyn Device>) -> Result<Arc<dyn Mapper>, String> {
        match self_test(&mapper, device) {
            Ok(()) => Ok(mapper),
            // A refusal with room to spare is a GPU that cannot pin, and no eviction would help.
            Err(MapError::Full(cause))
                if device.bar1().is_some_and(|bar1| bar1.pinnable > 4 * device.info().page) =>
            {
                Err(format!("pinning is unsupported on this GPU: {cause}, though BAR1 has room"))
            }
            Err(
                MapError::Full(_) | MapError::Failed(Error::OutOfMemory { .. } | Error::AddressSpace { .. }),
            ) => Ok(Arc::new(Self { mapper, device: device.clone(), passed: Mutex::new(false) })),
            Err(MapError::Failed(error)) => Err(error.to_string()),
        }
    }
}

struct ProvenSource(Arc<Proven>, Arc<dyn Source>);

impl Mapper for Proven {
    fn attach(self: Arc<Self>, segments: &[Segment], access: Access) -> Result<Arc<dyn Source>, String> {
        let source = self.mapper.clone().attach(segments, access)?;
        Ok(Arc::new(ProvenSource(self, source)))
    }
}

impl Source for ProvenSource {
    fn make(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let mut passed = lock(&self.0.passed);
        if !*passed {
            self_test(&self.0.mapper, &self.0.device)?;
            *passed = true;
        }
        drop(passed);
        self.1.make(pages)
    }
}
