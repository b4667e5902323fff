//! One GPU, as CUDA, the kernel driver and sysfs tell of it.

use std::{path::Path, sync::Arc};

use super::{Host, read_line};
use crate::{
    api::{builder::GpuBuilder, environment, gpu::Gpu},
    backend::Backend,
    device::{
        Aperture, Device, DeviceInfo,
        cuda::{Attribute, Identity},
        rm::Rm,
        sim::Sim,
    },
    error::Result,
    state::WindowSettings,
    stats::Bar1,
};

/// What was found about one GPU. Sizes are in bytes.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
#[debug("Card({index:?}, {name}, {bar1:?})")]
pub struct Card {
    /// Its CUDA number, which follows `CUDA_VISIBLE_DEVICES`. A simulated GPU has none.
    pub index: Option<u32>,
    /// The card's name.
    pub name: String,
    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub pci: Option<String>,
    /// All its memory.
    pub memory: u64,
    /// The newest CUDA that its driver serves, such as 12040 for 12.4.
    pub cuda_version: Option<u32>,
    /// Its aperture over all processes, or why that cannot be read.
    pub bar1: Result<Bar1, String>,
    /// The largest size that Resizable BAR offers, where the card has it and Linux (6.1 on) tells.
    pub largest_bar1: Option<u64>,
    /// The unit in which BAR1 is spent.
    pub page_size: u64,
    /// What a default budget could take now, before any other process has given way.
    pub default_budget: u64,
    /// The NUMA node that it is attached to, where the machine tells.
    pub numa_node: Option<u32>,
    abilities: Abilities,
    opener: GpuBuilder,
}

/// What the driver says that the GPU can do for a NIC.
#[derive(Clone, Copy, Default)]
struct Abilities {
    rdma: bool,
    dma_buf: bool,
}

/// `resource1_resize` is a hexadecimal mask in which bit n stands for 2^n MiB.
fn largest_size(mask: &str) -> Option<u64> {
    1u64.checked_shl(u64::from_str_radix(mask, 16).ok()?.checked_ilog2()? + 20)
}

/// The settings of a window that is opened with no budget.
fn settings() -> Result<WindowSettings> {
    Ok(WindowSettings {
        budget_cap: environment::budget()?,
        ..WindowSettings::default()
    })
}

impl Card {
    /// Every GPU that CUDA sees: at least one.
    ///
    /// # Errors
    ///
    /// There is no driver or no GPU, or CUDA does not start.
    pub fn all() -> Result<Vec<Self>> {
        (0..Identity::count()?).map(Self::of).collect()
    }

    /// The GPU with this CUDA number.
    ///
    /// # Errors
    ///
    /// As for [`all`](Self::all), or there is no such GPU.
    pub fn of(index: u32) -> Result<Self> {
        let identity = Identity::of(index)?;
        let rm = Rm::open(&identity.pci, identity.cuda_version, Arc::default());
        let reported = rm.map_err(|reason| reason.to_string());
        let reported =
            reported.and_then(|rm| rm.bar1().ok_or_else(|| "the driver does not tell".into()));
        let info = DeviceInfo::real(&identity, reported.clone().ok());
        let bar1 = match info.aperture {
            Aperture::Coherent => {
                Err("it has none, and needs none: the CPU reaches all of its memory over a coherent link"
                    .into())
            }
            _ => reported,
        };
        let pci = identity.pci.to_ascii_lowercase();
        let sysfs = |file| read_line(Path::new("/sys/bus/pci/devices").join(&pci).join(file));
        let has = |attribute| identity.attribute(attribute) != 0;
        Ok(Self {
            index: Some(index),
            memory: identity.memory,
            cuda_version: Some(identity.cuda_version),
            largest_bar1: sysfs("resource1_resize").as_deref().and_then(largest_size),
            page_size: info.page,
            default_budget: settings()?.budget(&info, bar1.clone().ok(), false)?,
            // No node is written as -1.
            numa_node: sysfs("numa_node").and_then(|node| node.parse().ok()),
            abilities: Abilities {
                rdma: has(Attribute::Rdma),
                dma_buf: has(Attribute::DmaBuf),
            },
            opener: Gpu::builder().device(index),
            name: identity.name,
            pci: Some(pci),
            bar1,
        })
    }

    /// A simulated GPU, in its present state.
    pub fn simulated(sim: &Sim) -> Self {
        let info = sim.0.info();
        let bar1 = sim.0.bar1();
        Self {
            index: None,
            name: info.name.clone(),
            pci: None,
            memory: info.memory,
            cuda_version: None,
            bar1: bar1.ok_or_else(|| "the simulator reports no BAR1".into()),
            largest_bar1: None,
            page_size: info.page,
            default_budget: settings()
                .and_then(|settings| settings.budget(info, bar1, sim.0.has_pin_cap()))
                .unwrap_or(info.page),
            numa_node: None,
            abilities: Abilities::default(),
            opener: Gpu::builder().sim(sim),
        }
    }

    /// Tries each back end on one page of a new buffer, in order of preference, and says why for
    /// those that fail.
    ///
    /// This opens the GPU for a moment, with the default budget unless it is open already. So it
    /// takes a reference to the GPU's primary context.
    ///
    /// # Errors
    ///
    /// The GPU does not open.
    pub fn backends(&self) -> Result<Vec<(Backend, Result<(), String>)>> {
        let opener = self.opener.clone().threads(0);
        let gpu = opener.clone().open()?;
        // A back end opens untried when BAR1 or memory is full, so one page is mapped to be sure.
        let map_a_page = |backend| {
            opener
                .clone()
                .backend(backend)
                .open()?
                .alloc(1)?
                .try_lease(..)
                .map(drop)
        };
        let tried = gpu
            .handle
            .get()?
            .gpu
            .backends
            .status()
            .map(|(backend, status)| {
                let status = status.map_err(|reason| reason.to_string());
                (
                    backend,
                    status.and_then(|()| map_a_page(backend).map_err(|error| error.to_string())),
                )
            });
        Ok(tried.collect())
    }

    /// Whether the GPU and the machine have what a NIC needs to reach this GPU through a dma-buf.
    /// Only a registration shows whether a NIC's driver and the kernel (as a rule, 5.12 on) take
    /// one.
    ///
    /// # Errors
    ///
    /// The first thing that is missing.
    pub fn dma_buf(&self, host: &Host) -> Result<(), String> {
        self.reachable()?;
        if !self.abilities.dma_buf {
            return Err("the driver exports no dma-buf for this GPU; install NVIDIA's open kernel module, which needs Turing or later".into());
        }
        host.rdma.as_ref()?;
        Ok(())
    }

    /// Whether the GPU and the machine have what a NIC needs to reach this GPU through
    /// nvidia-peermem.
    ///
    /// # Errors
    ///
    /// The first thing that is missing.
    pub fn peermem(&self, host: &Host) -> Result<(), String> {
        self.reachable()?;
        host.rdma.as_ref()?;
        let remedy = "nvidia-peermem is not loaded; run `modprobe nvidia-peermem`, which needs NVIDIA's OFED";
        host.peermem_loaded
            .then_some(())
            .ok_or_else(|| remedy.into())
    }

    fn reachable(&self) -> Result<(), &'static str> {
        match self.index {
            None => Err("a simulated GPU has no PCIe link"),
            Some(_) if !self.abilities.rdma => Err(
                "this GPU has no GPUDirect RDMA, as with GeForce cards; stage through host memory",
            ),
            Some(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resize_mask_gives_the_largest_size() {
        assert_eq!(largest_size("0000000000007fc0"), Some(16 << 30));
        assert_eq!(["0", "", "8000000000000000"].map(largest_size), [None; 3]);
    }

    #[test]
    fn each_rdma_path_names_the_first_thing_that_it_lacks() {
        let paths = |rdma, dma_buf, nic: bool, peermem_loaded| {
            let card = Card::simulated(&Sim::new().unwrap());
            let card = Card {
                index: Some(0),
                abilities: Abilities { rdma, dma_buf },
                ..card
            };
            let rdma = if nic {
                Ok(vec!["mlx5_0".into()])
            } else {
                Err("no NIC".into())
            };
            let host = Host {
                rdma,
                peermem_loaded,
                ..Host::read()
            };
            [card.dma_buf(&host), card.peermem(&host)]
                .map(|path| path.err().unwrap_or("works".into()))
        };
        for (found, expected) in [
            (paths(true, true, true, true), ["works", "works"]),
            (paths(true, true, true, false), ["works", "modprobe"]),
            (
                paths(true, false, true, true),
                ["open kernel module", "works"],
            ),
            (paths(true, true, false, true), ["no NIC", "no NIC"]),
            (paths(false, false, true, true), ["GeForce", "GeForce"]),
        ] {
            assert!(
                found[0].contains(expected[0]) && found[1].contains(expected[1]),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_probe_takes_one_page_and_gives_it_back() {
        let sim = Sim::new().unwrap();
        assert_eq!(
            Card::simulated(&sim).backends().unwrap(),
            [(Backend::Sim, Ok(()))]
        );
        assert_eq!(
            (
                sim.counts().peak_pinned,
                sim.counts().pinned,
                sim.counts().allocated
            ),
            (64 << 10, 0, 0)
        );

        sim.set_tenant(220 << 20);
        let card = Card::simulated(&sim);
        assert_eq!(card.bar1.as_ref().unwrap().pinnable, 0);
        assert!(
            card.backends().unwrap()[0]
                .1
                .as_ref()
                .unwrap_err()
                .contains("other processes hold")
        );
    }
}
