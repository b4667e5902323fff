//! Whether the kernel driver would map GPU memory here, found out without starting CUDA.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Rm, SUBDEVICE,
    abi::{self, ControlParameters},
    cards, open_control,
};
use crate::unavailable::Unavailable;

/// Where a question fails, the driver is too old for the feature, or the GPU does not have it.
impl Rm {
    fn is_split_by_mig(&self) -> bool {
        let mut entry = abi::InfoEntry { index: abi::MIG_MODE, value: 0 };
        let entries = (&raw mut entry).expose_provenance() as u64;
        // SAFETY: RM reads and writes one entry there.
        let asked =
            unsafe { self.control(SUBDEVICE, abi::GpuInfo { count: 1, entries, ..abi::GpuInfo::zeroed() }) };
        asked.is_ok() && abi::MIG_ON.contains(&entry.value)
    }

    fn is_confidential(&self) -> bool {
        let (handle, parameters) = (self.next_handle.fetch_add(1, Relaxed), abi::DeviceParameters::default());
        let size = size_of::<abi::ConfidentialInfo>();
        // SAFETY: there is no pointer.
        let ask = |size| unsafe { self.control_with_size(handle, abi::ConfidentialInfo::zeroed(), size) };
        // The object goes with our client.
        self.alloc(self.client, handle, abi::CONFIDENTIAL_COMPUTING, Some(parameters)).is_ok()
            && ask(size).or_else(|_| ask(size - 1)).is_ok_and(|info| info.is_on != 0)
    }
}

/// Succeeds if this process may use a GPU whose memory the driver would map. It leaves nothing open.
pub(crate) fn check_some_gpu_maps(cuda_version: u32) -> Result<(), Unavailable> {
    let check = |card: abi::Card| {
        let rm = Rm::open_card(open_control()?, &card, cuda_version, Arc::default())?;
        if rm.is_confidential() {
            return Err(Unavailable::Isolated("confidential computing is on"));
        }
        if rm.is_split_by_mig() {
            Err(Unavailable::Isolated("the GPU is split into MIG instances"))
        } else {
            Ok(())
        }
    };
    let mut outcome = Err(Unavailable::UnlistedGpu("any address".into()));
    for card in cards(&open_control()?)? {
        outcome = outcome.or_else(|_| check(card));
    }
    outcome
}
