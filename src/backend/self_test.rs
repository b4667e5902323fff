//! A back end must move the right bytes on scratch memory before it is trusted with a buffer.

use std::{
    io,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{Cpu, CpuSource, MapError, Mapper, Overlap, Slot, Source};
use crate::{
    copy::{VolatileSlice, full_fence},
    device::{CopyOp, Device, Memory, OwnedStream},
    error::{Error, Limit},
    process::lock,
    unavailable::Unavailable,
};

/// The kernel's own "not supported", which NVIDIA's driver lets out to user space.
const ENOTSUPP: i32 = 524;

/// Why a self-test did not pass.
enum NotPassed {
    /// The back end did not take the scratch memory.
    Declined(Unavailable),
    Map(MapError),
}

impl From<Error> for NotPassed {
    fn from(error: Error) -> Self {
        Self::Map(error.into())
    }
}

/// Maps one page, not the first, and checks each direction against the copy engine.
fn run(mapper: &Arc<dyn Mapper>, device: &Arc<dyn Device>) -> Result<(), NotPassed> {
    let page = device.info().page;
    let scratch = device.clone().alloc(2 * page)?;
    let at = scratch.range.start + page;
    let source = mapper.clone().attach(&scratch).map_err(NotPassed::Declined)?;
    let slot = source.map(at..at + page).map_err(NotPassed::Map)?;
    let stream = OwnedStream::new(device)?;

    let sent: [u8; 256] = std::array::from_fn(|index| index as u8);
    let answer = sent.map(|byte| !byte);
    let (mut by_engine, mut by_window) = ([0; 256], [0; 256]);
    // SAFETY: the slot is live and longer than the slice, and each engine copy has ended when
    // `run` returns. Reading comes first, so that a mapping of the wrong memory is never written.
    unsafe {
        let mapped = VolatileSlice::new(slot.translation().translate(at), 256);
        stream.run(CopyOp::Write(sent.as_ptr()), at, 256)?;
        full_fence();
        mapped.read(&mut by_window);
        if by_window == sent {
            mapped.write(&answer);
            mapped.flush();
            stream.run(CopyOp::Read(by_engine.as_mut_ptr()), at, 256)?;
        }
    }
    if by_engine == answer {
        return Ok(());
    }
    let cause = io::Error::other("the window and the copy engine saw different bytes");
    Err(Error::call("checking a mapped page", cause).into())
}

/// Whether a failed call says that the GPU lacks a feature, and not that something is broken.
fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::Call { cause, .. } if cause.raw_os_error() == Some(ENOTSUPP)
        || matches!(cause.kind(), io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput))
}

/// Tests a back end now, or before its first slot if resources are short now.
pub(super) fn check(
    mapper: Arc<dyn Mapper>,
    device: &Arc<dyn Device>,
) -> Result<Arc<dyn Mapper>, Unavailable> {
    let has_room = || device.bar1().is_some_and(|bar1| bar1.pinnable > 4 * device.info().page);
    let failure = match run(&mapper, device) {
        Ok(()) => return Ok(mapper),
        Err(NotPassed::Declined(reason)) => return Err(reason),
        Err(NotPassed::Map(failure)) => failure,
    };
    match failure {
        // A refusal with room to spare is a GPU that cannot pin, and no eviction would help.
        MapError::Refused(shortage) if shortage.limit == Limit::Bar1 && has_room() => {
            Err(Unavailable::PinRefused(format!("{}, though BAR1 has room", shortage.cause)))
        }
        MapError::Refused(_) | MapError::Failed(Error::OutOfMemory { .. } | Error::AddressSpace { .. }) => {
            Ok(Arc::new(Untested { mapper, device: device.clone(), passed: Mutex::new(false) }))
        }
        MapError::Failed(error) if is_unsupported(&error) => Err(Unavailable::PinRefused(error.to_string())),
        MapError::Failed(error) => Err(Unavailable::SelfTest(Arc::new(error))),
    }
}

/// A back end that could not be tested at open. It is tested when its first slot is asked for,
/// within the budget that is reserved for that slot.
struct Untested {
    mapper: Arc<dyn Mapper>,
    device: Arc<dyn Device>,
    passed: Mutex<bool>,
}

struct UntestedSource {
    backend: Arc<Untested>,
    source: Arc<dyn CpuSource>,
}

impl Mapper for Untested {
    fn attach(self: Arc<Self>, memory: &Memory) -> Result<Arc<dyn CpuSource>, Unavailable> {
        Ok(Arc::new(UntestedSource { source: self.mapper.clone().attach(memory)?, backend: self }))
    }
}

impl Source<Cpu> for UntestedSource {
    fn map(&self, pages: Range<u64>) -> Result<Box<dyn Slot>, MapError> {
        let mut passed = lock(&self.backend.passed);
        if !*passed {
            run(&self.backend.mapper, &self.backend.device).map_err(|failure| match failure {
                NotPassed::Declined(reason) => Error::NoWindow { reasons: reason.to_string() }.into(),
                NotPassed::Map(error) => error,
            })?;
            *passed = true;
        }
        drop(passed);
        self.source.map(pages)
    }

    fn overlap(&self) -> Overlap {
        self.source.overlap()
    }

    fn spans_allocations(&self) -> bool {
        self.source.spans_allocations()
    }
}

impl CpuSource for UntestedSource {
    fn unflushed_unmaps(&self) -> u64 {
        self.source.unflushed_unmaps()
    }

    fn read_only(&self) -> Option<Arc<dyn Source<Cpu>>> {
        self.source.read_only().filter(|_| *lock(&self.backend.passed))
    }
}
