//! Whether the kernel driver would map GPU memory here, found out without starting CUDA.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Rm, SUBDEVICE,
    abi::{self, ControlParameters},
    cards, is_at, open_control,
};
use crate::unavailable::Unavailable;

// Where a question fails, the driver is too old for the feature, or the GPU does not have it.
fn is_split_by_mig(rm: &Rm) -> bool {
    let mut entry = abi::InfoEntry {
        index: abi::MIG_MODE,
        value: 0,
    };
    let entries = (&raw mut entry).expose_provenance() as u64;
    // SAFETY: RM reads and writes one entry there.
    let asked = unsafe {
        rm.control(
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

fn is_confidential(rm: &Rm) -> bool {
    let handle = rm.next_handle.fetch_add(1, Relaxed);
    let parameters = abi::DeviceParameters::default();
    let size = size_of::<abi::ConfidentialInfo>();
    // SAFETY: there is no pointer.
    let ask = |size| unsafe { rm.control_with_size(handle, abi::ConfidentialInfo::zeroed(), size) };
    // The object goes with our client.
    rm.alloc(
        rm.client,
        handle,
        abi::CONFIDENTIAL_COMPUTING,
        Some(parameters),
    )
    .is_ok()
        && ask(size)
            .or_else(|_| ask(size - 1))
            .is_ok_and(|info| info.is_on != 0)
}

fn open(card: &abi::Card, cuda_version: u32) -> Result<Rm, Unavailable> {
    Rm::open_card(open_control()?, card, cuda_version, Arc::default())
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
        match open(&card, cuda_version) {
            Ok(rm) if is_confidential(&rm) => {
                return Err(Unavailable::Isolated("confidential computing is on"));
            }
            Ok(rm) if is_split_by_mig(&rm) => {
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
    let first = cards(&open_control()?)?.find_map(|card| open(&card, cuda_version).ok());
    Ok(first
        .and_then(|rm| rm.bar1())
        .is_some_and(|bar1| bar1.total == 0))
}
