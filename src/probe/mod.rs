//! What this machine offers, and why the rest does not work. `gdr-window doctor` prints it.
//!
//! Only [`Card::backends`] makes a CUDA context, and only on that card. Nothing here fills BAR1.
//! A reason is text for people, with its remedy; its wording may change.
//!
//! ```
//! use gdr_window::probe::{Card, Host};
//!
//! # let sim = gdr_window::sim::Sim::new()?;
//! # let cards = [Card::simulated(&sim)];
//! # /*
//! let cards = Card::all()?;
//! # */
//! for card in &cards {
//!     println!("{}: a default budget of {} bytes", card.name, card.default_budget);
//! }
//! for (backend, works) in cards[0].backends()? {
//!     println!("{backend}: {works:?}");
//! }
//! println!("ulimit -v: {:?}", Host::read().address_space_limit);
//! # Ok::<(), gdr_window::Error>(())
//! ```

mod card;
mod host;

use std::{env, fs, io, path::Path};

pub use self::{card::Card, host::Host};
use crate::{
    api::environment,
    device::{cuda, rm},
    error::{Error, Result},
    unavailable::Unavailable,
};

/// Checks that the `driver` back end could map memory on every GPU that this process may use.
///
/// Once the program has initialised CUDA, those are the GPUs that CUDA sees. Before that, they are
/// all whose device nodes open: MIG changes CUDA's numbering, so only CUDA can tell which GPUs
/// `CUDA_VISIBLE_DEVICES` names.
///
/// It does not initialise CUDA, and leaves no thread and nothing open, so the process may fork
/// afterwards. For the same reason it maps nothing: only [`Card::backends`] is proof.
///
/// # Errors
///
/// There is no driver or no GPU, the driver is too old, MIG or confidential computing is on, or a
/// `GDR_WINDOW_` variable has a bad value. Or `cudaMalloc` memory could be mapped only by sharing
/// it with other processes, as under gVisor, and `GDR_WINDOW_IPC=on` does not allow that.
pub fn check_driver() -> Result<()> {
    environment::check()?;
    let is_on_mig = env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.contains("MIG-"));
    let checked = match cuda::cuda_version()? {
        _ if is_on_mig => Err(Unavailable::Isolated(
            "CUDA_VISIBLE_DEVICES names a MIG instance",
        )),
        version => rm::check_gpus_map(version, cuda::visible_gpus()?.as_deref()),
    };
    checked.map_err(|reason| Error::call("checking the driver", io::Error::other(reason)))
}

/// Whether the CPU may reach this machine's GPUs over a coherent link. If not, every mapping goes
/// over PCIe. This does not initialise CUDA.
///
/// A GB200 has a BAR1 beside that link, and only CUDA tells which one a mapping would take. So this
/// is true on every Arm machine.
pub fn may_map_coherently() -> bool {
    cfg!(target_arch = "aarch64")
        || cuda::cuda_version().is_ok_and(|version| rm::has_coherent_link(version).unwrap_or(false))
}

/// Returns the CUDA number of the GPU that has memory at a device address, or within the same
/// 64 KiB. It does not initialise CUDA, and needs no context.
///
/// # Errors
///
/// There is no driver, or CUDA knows no memory there.
pub fn device_of(device_ptr: u64) -> Result<u32> {
    cuda::device_of(device_ptr)
}

/// A one-line file of sysfs or procfs.
fn read_line(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}
