//! A client of the stock kernel driver: BAR1's figures, and BAR1 space for this process's memory.

mod abi;
mod object;

use std::{
    ffi::CStr,
    fs::File,
    io, ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use self::abi::ControlParameters;
pub(crate) use self::{
    abi::{DmaBufExport, EXPORT_DMA_BUF, SHARE, Share},
    object::{Bar1Mapping, Handles, MemoryObject},
};
use crate::{
    error::Error,
    process::{ParentOnlyFile, TeardownErrors},
    stats::Bar1,
    unavailable::{NodeError, Unavailable},
};

const OLDEST_BRANCH: u32 = 525;
/// The CUDA version that came with that branch.
const OLDEST_CUDA: u32 = 12000;

/// Our handles for the device and its subdevice. Memory objects are numbered after them.
const DEVICE: u32 = 1;
const SUBDEVICE: u32 = 2;

/// A failed call.
pub(crate) struct RmError {
    pub call: &'static str,
    cause: RmCause,
}

enum RmCause {
    /// The ioctl itself failed.
    System(io::Error),
    /// The ioctl succeeded, and RM left this status in its parameters.
    Status(u32),
}

impl RmError {
    /// Whether RM lacked memory or, for a map, BAR1 space.
    pub fn is_out_of_space(&self) -> bool {
        matches!(
            self.cause,
            RmCause::Status(abi::NO_MEMORY | abi::INSUFFICIENT_RESOURCES)
        )
    }

    pub fn into_cause(self) -> io::Error {
        match self.cause {
            RmCause::System(error) => error,
            RmCause::Status(status) => {
                let kind = if status == abi::NOT_SUPPORTED {
                    io::ErrorKind::Unsupported
                } else {
                    io::ErrorKind::Other
                };
                io::Error::new(kind, format!("driver status {status:#x}"))
            }
        }
    }
}

impl From<RmError> for Error {
    fn from(error: RmError) -> Self {
        Self::call(error.call, error.into_cause())
    }
}

impl From<RmError> for Unavailable {
    fn from(error: RmError) -> Self {
        Self::declined(error)
    }
}

/// # Safety
///
/// As for [`abi::ioctl`].
unsafe fn escape<T: abi::Escape>(
    control: &File,
    call: &'static str,
    parameters: T,
    status: fn(&T) -> u32,
) -> Result<T, RmError> {
    // SAFETY: the caller's promise.
    let reply = unsafe { abi::ioctl(control, parameters) }.map_err(|error| RmError {
        call,
        cause: RmCause::System(error),
    })?;
    match status(&reply) {
        0 => Ok(reply),
        status => Err(RmError {
            call,
            cause: RmCause::Status(status),
        }),
    }
}

fn open(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

fn open_or_advise(path: &str) -> Result<File, NodeError> {
    open(path).map_err(|error| NodeError::new(path, "nvidia", error))
}

fn open_control() -> Result<File, NodeError> {
    open_or_advise("/dev/nvidiactl")
}

/// The machine's GPUs, whether or not this process may use them.
fn cards(control: &File) -> Result<impl Iterator<Item = abi::Card> + use<>, RmError> {
    // SAFETY: there is no pointer.
    let reply = unsafe { escape(control, "the list of cards", abi::Cards::default(), |_| 0) }?;
    Ok(reply.cards.into_iter().filter(|card| card.valid != 0))
}

/// Domain, bus and slot from `0000:3B:00.0`.
fn parse_pci(address: &str) -> Option<[u32; 3]> {
    let mut fields = address
        .split([':', '.'])
        .map(|field| u32::from_str_radix(field, 16).ok());
    Some([fields.next()??, fields.next()??, fields.next()??])
}

fn is_at(card: &abi::Card, pci: &str) -> bool {
    parse_pci(pci) == Some([card.domain, card.bus.into(), card.slot.into()])
}

/// The driver's branch. Those up to 525 do not tell, but their CUDA version does.
fn branch(control: &File, cuda_version: u32) -> Result<u32, Unavailable> {
    let query = abi::Version {
        command: b'2'.into(),
        ..Default::default()
    };
    // SAFETY: there is no pointer.
    let reply = unsafe { escape(control, "the version query", query, |_| 0) }?;
    let version = CStr::from_bytes_until_nul(reply.text.as_flattened())
        .unwrap_or_default()
        .to_string_lossy();
    let told = version
        .split('.')
        .next()
        .and_then(|branch| branch.parse().ok());
    told.or((cuda_version >= OLDEST_CUDA).then_some(OLDEST_BRANCH))
        .filter(|&branch| branch >= OLDEST_BRANCH)
        .ok_or(Unavailable::OldDriver(OLDEST_BRANCH))
}

pub(crate) struct Rm {
    control: ParentOnlyFile,
    /// RM lets a process use only the GPUs whose node it has open.
    _node: ParentOnlyFile,
    node_path: String,
    pub(super) branch: u32,
    client: u32,
    next_handle: AtomicU32,
    /// The size of [`abi::FbInfo`] that this driver takes.
    fb_info_size: OnceLock<usize>,
    teardown: Arc<TeardownErrors>,
}

impl Rm {
    /// Finds the GPU by PCI address: its CUDA number, minor number and RM instance all differ.
    pub fn open(
        pci: &str,
        cuda_version: u32,
        teardown: Arc<TeardownErrors>,
    ) -> Result<Self, Unavailable> {
        let control = open_control()?;
        let card = cards(&control)?
            .find(|card| is_at(card, pci))
            .ok_or_else(|| Unavailable::UnlistedGpu(pci.into()))?;
        Self::open_card(control, &card, cuda_version, teardown)
    }

    fn open_card(
        control: File,
        card: &abi::Card,
        cuda_version: u32,
        teardown: Arc<TeardownErrors>,
    ) -> Result<Self, Unavailable> {
        let branch = branch(&control, cuda_version)?;
        let node_path = format!("/dev/nvidia{}", card.minor);
        let node = open_or_advise(&node_path)?;
        let mut rm = Self {
            control: ParentOnlyFile::new(control),
            _node: ParentOnlyFile::new(node),
            node_path,
            branch,
            client: 0,
            next_handle: AtomicU32::new(SUBDEVICE + 1),
            fb_info_size: OnceLock::new(),
            teardown,
        };

        rm.client = rm.alloc(0, 0, abi::ROOT_CLIENT, None)?;
        let query = abi::IdInfo {
            gpu_id: card.gpu_id,
            ..abi::IdInfo::zeroed()
        };
        // SAFETY: there is no pointer.
        let id = unsafe { rm.control(rm.client, query) }?;
        let device = abi::DeviceParameters {
            instance: id.device_instance,
            shared_client: rm.client,
            ..Default::default()
        };
        rm.alloc(rm.client, DEVICE, abi::DEVICE, Some(device))?;
        rm.alloc(
            DEVICE,
            SUBDEVICE,
            abi::SUBDEVICE,
            Some(abi::DeviceParameters::default()),
        )?;
        Ok(rm)
    }

    fn alloc(
        &self,
        parent: u32,
        object: u32,
        class: u32,
        mut parameters: Option<abi::DeviceParameters>,
    ) -> Result<u32, RmError> {
        let parameters = parameters
            .as_mut()
            .map_or(0, |it| ptr::from_mut(it).expose_provenance() as u64);
        let request = abi::Alloc {
            client: self.client,
            parent,
            object,
            class,
            parameters,
            ..Default::default()
        };
        // SAFETY: none of our classes has more than 56 bytes of parameters.
        Ok(unsafe {
            escape(&self.control, "RM_ALLOC", request, |reply| {
                reply.size | reply.status
            })
        }?
        .object)
    }

    /// Makes a control call, and returns its parameters as RM has filled them in.
    ///
    /// # Safety
    ///
    /// A pointer among the parameters must be valid for what the call reads and writes there.
    unsafe fn control<T: ControlParameters>(&self, object: u32, values: T) -> Result<T, RmError> {
        // SAFETY: the caller's promise.
        unsafe { self.control_with_size(object, values, size_of::<T>()) }
    }

    /// Makes a control call with only the first `size` bytes of its parameters.
    ///
    /// # Safety
    ///
    /// As for [`control`](Self::control).
    unsafe fn control_with_size<T: ControlParameters>(
        &self,
        object: u32,
        mut values: T,
        size: usize,
    ) -> Result<T, RmError> {
        let request = abi::Control {
            client: self.client,
            object,
            command: T::COMMAND,
            parameters: (&raw mut values).expose_provenance() as u64,
            size: size.min(size_of::<T>()) as u32,
            ..Default::default()
        };
        // SAFETY: RM touches `size` bytes there, and any bytes are a `T`. The caller vouches for
        // pointers.
        unsafe { escape(&self.control, T::NAME, request, |reply| reply.status) }?;
        Ok(values)
    }

    fn free(&self, parent: u32, object: u32) {
        let request = abi::Free {
            client: self.client,
            parent,
            object,
            status: 0,
        };
        // SAFETY: there is no pointer.
        let freed = unsafe { escape(&self.control, "RM_FREE", request, |reply| reply.status) };
        self.teardown.record(freed);
    }

    /// The aperture over all processes, or `None` if RM does not tell. A GPU that the CPU reaches
    /// over a coherent link, as in Grace Hopper, reports a size of zero.
    pub fn bar1(&self) -> Option<Bar1> {
        const INDICES: [u32; 3] = [
            abi::BAR1_KIB,
            abi::BAR1_FREE_KIB,
            abi::BAR1_LARGEST_FREE_KIB,
        ];
        let ask = |size| {
            let mut query = abi::FbInfo {
                count: INDICES.len() as u32,
                ..abi::FbInfo::zeroed()
            };
            for (entry, index) in query.entries.iter_mut().zip(INDICES) {
                entry.index = index;
            }
            // SAFETY: there is no pointer.
            let info = unsafe { self.control_with_size(SUBDEVICE, query, size) }.ok()?;
            Some((size, info))
        };
        // RM refuses a wrong size, so those of the known branches can be tried in turn.
        let (size, info) = match self.fb_info_size.get() {
            Some(&size) => ask(size),
            None => abi::FB_INFO_SIZES.into_iter().find_map(ask),
        }?;
        _ = self.fb_info_size.set(size);
        let [total, free, largest_free] =
            [0, 1, 2].map(|entry| u64::from(info.entries[entry].value) << 10);
        Some(Bar1 {
            largest_free,
            ..Bar1::new(total, free)
        })
    }

    /// Opens a card for a few questions.
    fn open_alone(card: &abi::Card, cuda_version: u32) -> Result<Self, Unavailable> {
        Self::open_card(open_control()?, card, cuda_version, Arc::default())
    }

    fn is_split_by_mig(&self) -> bool {
        let mut entry = abi::InfoEntry {
            index: abi::MIG_MODE,
            value: 0,
        };
        let entries = (&raw mut entry).expose_provenance() as u64;
        // SAFETY: RM reads and writes one entry there.
        let asked = unsafe {
            self.control(
                SUBDEVICE,
                abi::GpuInfo {
                    count: 1,
                    entries,
                    ..abi::GpuInfo::zeroed()
                },
            )
        };
        asked.is_ok() && abi::MIG_ON.contains(&entry.value)
    }

    fn is_confidential(&self) -> bool {
        let handle = self.next_handle.fetch_add(1, Relaxed);
        let parameters = abi::DeviceParameters::default();
        let size = size_of::<abi::ConfidentialInfo>();
        // SAFETY: there is no pointer.
        let ask =
            |size| unsafe { self.control_with_size(handle, abi::ConfidentialInfo::zeroed(), size) };
        // The object goes with our client.
        self.alloc(
            self.client,
            handle,
            abi::CONFIDENTIAL_COMPUTING,
            Some(parameters),
        )
        .is_ok()
            && ask(size)
                .or_else(|_| ask(size - 1))
                .is_ok_and(|info| info.is_on != 0)
    }

    /// A new descriptor of the GPU's node. RM allows only one map call on each.
    pub fn open_node(&self) -> io::Result<File> {
        open(&self.node_path)
    }
}

impl Drop for Rm {
    /// Closing the control file would free the client too, but a child that is being spawned may
    /// have a copy.
    fn drop(&mut self) {
        if self.client != 0 {
            self.free(0, self.client);
        }
    }
}

/// Succeeds if this process may use a GPU, and the driver would map the memory of every one that it
/// may use. `visible` has the PCI addresses of those that CUDA sees, if that is known. It leaves
/// nothing open.
pub(crate) fn check_gpus_map(
    cuda_version: u32,
    visible: Option<&[String]>,
) -> Result<(), Unavailable> {
    let is_visible =
        |card: &abi::Card| visible.is_none_or(|all| all.iter().any(|pci| is_at(card, pci)));
    let mut outcome = Err(Unavailable::UnlistedGpu("any address".into()));
    for card in cards(&open_control()?)?.filter(is_visible) {
        // Where a question fails, the driver is too old for the feature, or the GPU does not have
        // it.
        match Rm::open_alone(&card, cuda_version) {
            Ok(rm) if rm.is_confidential() => {
                return Err(Unavailable::Isolated("confidential computing is on"));
            }
            Ok(rm) if rm.is_split_by_mig() => {
                return Err(Unavailable::Isolated(
                    "a GPU that this process may use is split into MIG instances",
                ));
            }
            Ok(_) => outcome = Ok(()),
            // CUDA cannot use this one either. A container's hidden GPUs are like this.
            Err(reason) => outcome = outcome.or(Err(reason)),
        }
    }
    outcome
}

/// Whether the first GPU that opens has no BAR1, because the CPU reaches it over a coherent link.
pub(crate) fn has_coherent_link(cuda_version: u32) -> Result<bool, Unavailable> {
    let first = cards(&open_control()?)?.find_map(|card| Rm::open_alone(&card, cuda_version).ok());
    Ok(first
        .and_then(|rm| rm.bar1())
        .is_some_and(|bar1| bar1.total == 0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn pci_addresses_are_hexadecimal() {
        assert_eq!(super::parse_pci("00000001:3B:0a.0"), Some([1, 0x3B, 10]));
        assert_eq!(super::parse_pci("3B:00"), None);
    }
}
