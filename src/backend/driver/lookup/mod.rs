//! Lookups: the ways to find the kernel driver's memory object behind a block of device addresses.
//!
//! They rest on what NVIDIA does not promise, so none is trusted. Each must first find scratch
//! memory whose bytes then agree with the copy engine's, and each object that it finds is checked
//! against what CUDA says in public. On any doubt it steps aside for the next.
//!
//! No lookup lets another process reach the memory, except the IPC handle, for which the user must
//! opt in.
//!
//! A lookup runs only inside a call on the buffer, during which its owner may not free it.

mod descriptor;
mod export_request;
mod ipc_handle;
mod share_request;

use std::{
    io,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use self::{
    descriptor::Descriptor, export_request::ExportRequest, ipc_handle::IpcHandle,
    share_request::ShareRequest,
};
use super::{Driver, DriverSource};
use crate::{
    backend::{AttachError, Prover, self_test},
    device::{
        Device, Memory,
        cuda::{Block, pointer},
        rm::{Handles, MemoryObject},
    },
    error::{Error, Result},
    process::{
        lock, report,
        seccomp::{self, Verdict},
    },
    range,
    unavailable::{IPC_OPT_IN, Unavailable},
};

/// The size of a lookup's scratch memory. It is a whole block, so a proof involves none of the
/// program's memory.
const SCRATCH: u64 = 2 << 20;

/// When the lookups that need a seccomp filter may be used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Seccomp {
    Off,
    /// Under another filter, only once a child process has shown that it allows ours.
    On,
    /// With no such trial, since the user knows that any other filter allows ours.
    Force,
}

/// Which of the lookups with side effects the user allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AllowedLookups {
    pub ipc: bool,
    pub seccomp: Seccomp,
}

impl AllowedLookups {
    /// Fails unless this thread may and can start one that has our seccomp filter.
    fn check_seccomp(self) -> Result<(), AttachError> {
        if self.seccomp == Seccomp::Off {
            return Err(Unavailable::SeccompOff.into());
        }
        let allowed =
            seccomp::check_allowed(self.seccomp == Seccomp::Force).map_err(seccomp_error)?;
        Ok(allowed.map_err(Unavailable::from)?)
    }

    /// Fails if no lookup could find `cudaMalloc` memory here. It makes no CUDA call.
    pub fn check_any(self) -> Result<()> {
        if self.ipc {
            return Ok(());
        }
        self.check_seccomp().map_err(|error| match error {
            AttachError::NotNow(shortage) => shortage,
            AttachError::Never(reason) => Error::Call {
                call: "checking for a safe way to map cudaMalloc memory",
                cause: io::Error::other(reason),
                remedy: IPC_OPT_IN,
            },
        })
    }
}

trait Lookup: Send + Sync {
    /// What it reads, for messages.
    fn name(&self) -> &'static str;

    /// Whether it is meant for this kind of memory.
    fn serves(&self, block: &Block) -> bool;

    /// About how long it takes on an H100 for this many blocks, with its proof.
    fn time(&self, blocks: u32) -> Duration;

    /// Fails if it may not or cannot run here. It has no side effect.
    fn check_usable(&self, driver: &Driver, allowed: AllowedLookups) -> Result<(), AttachError>;

    /// Allocates memory of its kind to prove it on. `None` if the back end's own self-test does
    /// that.
    fn scratch(&self, driver: &Driver) -> Option<Result<Memory>>;

    /// Takes a reference to the object of each block.
    fn find(&self, driver: &Driver, blocks: &[&Block]) -> Result<Vec<MemoryObject>, AttachError>;
}

fn doubt<T>(text: impl Into<String>) -> Result<T, AttachError> {
    Err(Unavailable::Doubt(text.into()).into())
}

/// Fails if `cause` is a lack of descriptors, threads or memory, which may pass. Otherwise it gives
/// it back.
fn fail_on_shortage(call: &'static str, cause: io::Error) -> Result<io::Error, AttachError> {
    if !seccomp::is_shortage(&cause) {
        return Ok(cause);
    }
    Err(Error::Call {
        call,
        cause,
        remedy: "check `ulimit -n`, `ulimit -u` and `ulimit -v`",
    }
    .into())
}

fn seccomp_error(cause: io::Error) -> AttachError {
    const CALL: &str = "installing a seccomp filter";
    let remedy = "it needs Linux 5.5, and no sandbox that forbids a filter with a listener";
    match fail_on_shortage(CALL, cause) {
        Ok(cause) => Unavailable::declined(Error::Call {
            call: CALL,
            cause,
            remedy,
        })
        .into(),
        Err(shortage) => shortage,
    }
}

/// libcuda's client, as a lookup first saw it on scratch memory.
#[derive(Default)]
struct KnownClient(OnceLock<u32>);

impl KnownClient {
    fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    /// Runs `read_handles` for each block on a short-lived thread, while `on_ioctl` judges that
    /// thread's calls to the kernel driver. Then takes a reference to each object.
    fn find_by_watching(
        &self,
        driver: &Driver,
        blocks: &[&Block],
        read_handles: impl Fn(&&Block) -> Result<Handles, AttachError> + Send,
        on_ioctl: impl FnMut(u8, &[u8]) -> Verdict,
    ) -> Result<Vec<MemoryObject>, AttachError> {
        let read_all = move || {
            blocks
                .iter()
                .map(read_handles)
                .collect::<Result<Vec<_>, _>>()
        };
        let found = seccomp::watch_ioctls(read_all, on_ioctl).map_err(seccomp_error)??;
        found
            .into_iter()
            .map(|handles| self.duplicate(driver, handles))
            .collect()
    }

    /// Takes a reference to an object, if it is in that client. RM also lets us reach objects that
    /// other processes have shared, and a misread handle must never lead there.
    fn duplicate(&self, driver: &Driver, handles: Handles) -> Result<MemoryObject, AttachError> {
        if *self.0.get_or_init(|| handles.client) != handles.client {
            return doubt("it names another client of the driver than it did for scratch memory");
        }
        Ok(MemoryObject::duplicate(&driver.rm, handles)?)
    }
}

/// A lookup, and what its proof showed.
struct Candidate {
    lookup: Box<dyn Lookup>,
    proof: OnceLock<Result<(), Unavailable>>,
    /// Scratch memory is kept until the GPU closes, since `cuMemFree` waits for every kernel.
    spare_scratch: Mutex<Vec<Memory>>,
}

impl Candidate {
    /// Finds objects, and checks each against CUDA's and RM's own descriptions.
    fn find_and_check(
        &self,
        driver: &Driver,
        blocks: &[&Block],
    ) -> Result<Vec<MemoryObject>, AttachError> {
        let objects = self.lookup.find(driver, blocks)?;
        for (&block, object) in blocks.iter().zip(&objects) {
            let surface = object.surface()?;
            let len = range::len(&block.range);
            if !surface.is_video_memory {
                return doubt("its object is not video memory");
            } else if surface.size != len {
                return doubt(format!(
                    "its object has {} bytes, where CUDA maps {len}",
                    surface.size
                ));
            } else if surface.is_compressed {
                return Err(Unavailable::Compressed.into());
            } else if pointer::block_at(&driver.cuda, &block.allocation, block.address()).as_ref()
                != Some(block)
            {
                return doubt("the memory changed meanwhile");
            }
        }
        Ok(objects)
    }

    fn run_proof(
        &self,
        driver: &Arc<Driver>,
        scratch: &Memory,
        prover: &Prover,
    ) -> Result<(), AttachError> {
        let blocks = driver.blocks(scratch)?;
        if blocks.iter().any(|block| block.range != scratch.range) {
            return doubt("its scratch memory shares a block with other memory");
        }
        let objects = self.find_and_check(driver, &blocks.iter().collect::<Vec<_>>())?;
        let source = Arc::new(DriverSource::new(
            driver.clone(),
            scratch,
            blocks.into_iter().zip(objects),
        ));
        let device: Arc<dyn Device> = driver.cuda.clone();
        if self_test::agrees_through_window(&device, scratch, source, prover)? {
            return Ok(());
        }
        doubt("on scratch memory, the window and the copy engine saw different bytes")
    }

    /// Proves the lookup, unless that has been done. Threads that come together each run a proof,
    /// so that none waits for another's turn at BAR1.
    fn prove(&self, driver: &Arc<Driver>, prover: &Prover) -> Result<(), AttachError> {
        if let Some(proof) = self.proof.get() {
            return Ok(proof.clone()?);
        }
        let spare = lock(&self.spare_scratch).pop();
        let scratch = spare.map(Ok).or_else(|| self.lookup.scratch(driver)).transpose().map_err(|error| Error::Call {
            call: "allocating scratch memory, on which a lookup is proved,",
            cause: io::Error::other(error),
            remedy: "leave 2 MiB of the GPU's memory free until the first buffer of this kind has had a slot",
        });
        let Some(scratch) = scratch? else {
            return Ok(());
        };
        let outcome = self.run_proof(driver, &scratch, prover);
        lock(&self.spare_scratch).push(scratch);
        let proof = match outcome {
            Ok(()) => Ok(()),
            Err(AttachError::Never(reason)) => Err(reason),
            Err(shortage) => return Err(shortage),
        };
        Ok(self.proof.get_or_init(|| proof).clone()?)
    }
}

/// The lookups of one GPU, the best supported first, and the one that shares memory last.
pub(super) struct Lookups([Candidate; 4]);

impl Lookups {
    pub fn new() -> Self {
        let all: [Box<dyn Lookup>; 4] = [
            Box::new(Descriptor),
            Box::<ShareRequest>::default(),
            Box::<ExportRequest>::default(),
            Box::<IpcHandle>::default(),
        ];
        Self(all.map(|lookup| Candidate {
            lookup,
            proof: OnceLock::new(),
            spare_scratch: Mutex::default(),
        }))
    }

    /// About how long `find` takes for `blocks` blocks that are like `first`.
    pub fn time(&self, first: &Block, blocks: u32) -> Duration {
        let serving = self
            .0
            .iter()
            .find(|candidate| candidate.lookup.serves(first));
        serving.map_or(Duration::ZERO, |candidate| candidate.lookup.time(blocks))
    }

    /// Takes a reference to each block's object, by the first lookup that can. With no `prover`, as
    /// in the back end's self-test, only the first lookup is tried.
    pub fn find(
        &self,
        driver: &Arc<Driver>,
        blocks: &[Block],
        prover: Option<&Prover>,
    ) -> Result<Vec<MemoryObject>, AttachError> {
        let mut objects = Vec::from_iter(blocks.iter().map(|_| None));
        let mut reasons = Vec::new();
        for candidate in &self.0[..if prover.is_some() { self.0.len() } else { 1 }] {
            let (served, unfound): (Vec<_>, Vec<_>) = (blocks.iter().zip(&mut objects))
                .filter(|(block, object)| object.is_none() && candidate.lookup.serves(block))
                .unzip();
            if served.is_empty() {
                continue;
            }
            let ready = prover.map_or(Ok(()), |prover| {
                candidate.lookup.check_usable(driver, prover.allowed)?;
                candidate.prove(driver, prover)
            });
            match ready.and_then(|()| candidate.find_and_check(driver, &served)) {
                Ok(found) => unfound
                    .into_iter()
                    .zip(found)
                    .for_each(|(unfound, object)| *unfound = Some(object)),
                Err(AttachError::Never(reason)) => {
                    let lookup = candidate.lookup.name();
                    reasons.push(format!("{lookup} does not serve, since {reason}"));
                    report(
                        move || tracing::debug!(lookup, %reason, "fallback: lookup passed over"),
                    );
                }
                Err(shortage) => return Err(shortage),
            }
        }
        let objects: Option<_> = objects.into_iter().collect();
        objects.ok_or_else(|| Unavailable::NoLookup(reasons).into())
    }
}
