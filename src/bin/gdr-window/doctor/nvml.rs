//! Who else uses a GPU, from NVML. It makes no context.

use std::{cell::OnceCell, process};

use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory, error::NvmlError};
use serde::Serialize;

#[derive(Serialize)]
pub struct User {
    pub pid: u32,
    pub name: Option<String>,
    pub graphics: bool,
    /// Its GPU memory. Nothing tells one process's share of BAR1.
    pub memory: Option<u64>,
}

#[derive(Default, Serialize)]
pub struct Usage {
    pub free_memory: Option<u64>,
    pub drives_display: Option<bool>,
    /// The other processes. A container as a rule hides those outside it.
    pub users: Option<Vec<User>>,
    /// Why `users` is missing.
    pub users_error: Option<String>,
}

impl Usage {
    /// A GPU that nobody uses, as a new simulator is.
    pub fn idle(memory: u64) -> Self {
        Self {
            free_memory: Some(memory),
            drives_display: Some(false),
            users: Some(Vec::new()),
            users_error: None,
        }
    }
}

/// NVML, loaded when a real GPU is first asked about.
#[derive(Default)]
pub struct Monitor(OnceCell<Result<Nvml, NvmlError>>);

impl Monitor {
    pub fn driver_version(&self) -> Option<String> {
        self.0.get()?.as_ref().ok()?.sys_driver_version().ok()
    }

    pub fn usage(&self, pci: &str) -> Usage {
        let usage = match self.0.get_or_init(Nvml::init) {
            Ok(nvml) => ask(nvml, pci).map_err(|error| format!("NVML does not tell: {error}")),
            Err(error) => Err(format!("NVML does not start: {error}")),
        };
        usage.unwrap_or_else(|reason| Usage {
            users_error: Some(reason),
            ..Usage::default()
        })
    }
}

fn ask(nvml: &Nvml, pci: &str) -> Result<Usage, NvmlError> {
    let device = nvml.device_by_pci_bus_id(pci)?;
    let graphics = device.running_graphics_processes().unwrap_or_default();
    let mut all = device.running_compute_processes()?;
    all.extend(device.mps_running_compute_processes().unwrap_or_default());
    all.extend(graphics.iter().cloned());
    all.sort_by_key(|user| user.pid);
    all.dedup_by_key(|user| user.pid);
    let users = all
        .into_iter()
        .filter(|user| user.pid != process::id())
        .map(|user| User {
            pid: user.pid,
            // The rest is the command line, which may hold secrets, and this goes into bug reports.
            name: nvml
                .sys_process_name(user.pid, 256)
                .ok()
                .and_then(|name| name.split(' ').next().map(Into::into)),
            graphics: graphics.iter().any(|other| other.pid == user.pid),
            memory: match user.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            },
        });
    Ok(Usage {
        free_memory: device.memory_info().ok().map(|memory| memory.free),
        drives_display: device.is_display_active().ok(),
        users: Some(users.collect()),
        users_error: None,
    })
}
