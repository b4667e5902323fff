//! The process and the machine around the GPUs.
#![allow(unsafe_code)]

use std::{
    env,
    error::Error as _,
    fs::{self, File},
    mem,
    path::{Path, PathBuf},
};

use libloading::Library;
use rustix::process::{Resource, getrlimit};

use super::read_line;
use crate::{
    backend::gdrcopy,
    device::nics::{self, Unfit},
    unavailable::{NodeError, Unavailable},
};

/// What was found about this process and its machine. A limit of `None` is no limit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// The Linux release.
    pub kernel: Option<String>,
    /// The version of NVIDIA's kernel module, if it is loaded.
    pub driver_version: Option<String>,
    /// `ulimit -v` in bytes. CUDA counts device addresses against it.
    pub address_space_limit: Option<u64>,
    /// `ulimit -l` in bytes. Host memory that is registered with a NIC counts against it.
    pub locked_memory_limit: Option<u64>,
    /// `ulimit -n`. The window keeps to half as many slots.
    pub open_files_limit: Option<u64>,
    /// Whether the process seems to be in a container.
    pub container: bool,
    /// The control pipe of an MPS daemon, if there is one where CUDA would look.
    pub mps_pipe: Option<PathBuf>,
    /// The major and minor version of libgdrapi, or why it does not load.
    pub gdrcopy: Result<(u32, u32), String>,
    /// The names of the RDMA devices that can carry a connection, or why none can.
    pub rdma: Result<Vec<String>, String>,
    /// Whether there are RDMA devices whose nodes in `/dev/infiniband` are missing or do not open.
    pub lacks_rdma_nodes: bool,
    /// Whether nvidia-peermem, or the older nv_peer_mem, is loaded.
    pub(super) peermem_loaded: bool,
}

/// Why RDMA cannot be used.
#[derive(Debug, thiserror::Error)]
enum NoRdma {
    #[error("there is no RDMA device in /sys/class/infiniband; load the NIC's driver")]
    Device,
    #[error("{0} cannot be used: {advice}", advice = .1.advice())]
    Unfit(String, Unfit),
    #[error(
        "there is no /dev/infiniband/{node}; load {module}, and give a container /dev/infiniband"
    )]
    MissingNode {
        node: &'static str,
        module: &'static str,
    },
    #[error(transparent)]
    ClosedNode(NodeError),
    #[error("{}; install rdma-core", .0.source().unwrap_or(.0))]
    Library(libloading::Error),
}

fn gdrcopy_version() -> Result<(u32, u32), Unavailable> {
    let api = gdrcopy::load()?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: `load` checked the symbol, and the call only stores the two numbers.
    unsafe { api.gdr_runtime_get_version(&raw mut major, &raw mut minor) };
    Ok((major as u32, minor as u32))
}

fn load_rdma_libraries() -> Result<(), NoRdma> {
    ["libibverbs.so.1", "librdmacm.so.1"]
        .into_iter()
        .try_for_each(|name| {
            // SAFETY: rdma-core's initialisers have no preconditions. It is never unloaded.
            unsafe { Library::new(name) }
                .map(mem::forget)
                .map_err(NoRdma::Library)
        })
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

/// The RDMA devices that can carry a connection, on the machine whose file system starts at `root`.
fn rdma_devices(root: &Path) -> Result<Vec<String>, NoRdma> {
    let all = nics::list(root);
    let folder = root.join("dev/infiniband");
    let devices: Vec<_> = all
        .iter()
        .filter(|(_, unfit)| unfit.is_none())
        .map(|(name, _)| name.clone())
        .collect();
    if devices.is_empty() {
        let unfit = all
            .into_iter()
            .find_map(|(name, unfit)| Some(NoRdma::Unfit(name, unfit?)));
        return Err(unfit.unwrap_or(NoRdma::Device));
    }
    let open = |node: &String| {
        let path = folder.join(node);
        File::options()
            .read(true)
            .write(true)
            .open(&path)
            .map_err(|cause| NodeError::new(path, "ib_uverbs", cause))
    };
    let nodes = names_in(&folder);
    match nodes
        .iter()
        .filter(|node| node.starts_with("uverbs"))
        .map(open)
        .reduce(Result::or)
    {
        None => Err(NoRdma::MissingNode {
            node: "uverbs*",
            module: "ib_uverbs",
        }),
        Some(Err(error)) => Err(NoRdma::ClosedNode(error)),
        Some(Ok(_)) if !nodes.iter().any(|node| node == "rdma_cm") => Err(NoRdma::MissingNode {
            node: "rdma_cm",
            module: "rdma_ucm",
        }),
        Some(Ok(_)) => Ok(devices),
    }
}

impl Host {
    /// Looks at the process's limits, at sysfs and at the libraries that load. It needs no GPU.
    pub fn read() -> Self {
        let exists = |path: &&str| Path::new(path).exists();
        let mps =
            env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
        let rdma = rdma_devices(Path::new("/"))
            .and_then(|devices| load_rdma_libraries().map(|()| devices));
        Self {
            kernel: read_line("/proc/sys/kernel/osrelease"),
            driver_version: read_line("/sys/module/nvidia/version"),
            address_space_limit: getrlimit(Resource::As).current,
            locked_memory_limit: getrlimit(Resource::Memlock).current,
            open_files_limit: getrlimit(Resource::Nofile).current,
            container: ["/.dockerenv", "/run/.containerenv", "/.singularity.d"]
                .iter()
                .any(exists)
                || ["container", "KUBERNETES_SERVICE_HOST"]
                    .iter()
                    .any(|name| env::var_os(name).is_some()),
            mps_pipe: Some(Path::new(&mps).join("control")).filter(|pipe| pipe.exists()),
            gdrcopy: gdrcopy_version().map_err(|error| match error {
                Unavailable::DropIn => error.to_string(),
                _ => format!("{error}; install gdrcopy 2.3 or later, or add it to LD_LIBRARY_PATH"),
            }),
            lacks_rdma_nodes: matches!(
                rdma,
                Err(NoRdma::MissingNode { .. } | NoRdma::ClosedNode(_))
            ),
            rdma: rdma.map_err(|reason| reason.to_string()),
            peermem_loaded: ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"]
                .iter()
                .any(exists),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_part_of_rdma_has_its_own_reason() {
        let root = tempfile::tempdir().unwrap();
        let path = |path| root.path().join(path);
        let reason = || rdma_devices(root.path()).unwrap_err().to_string();
        assert!(reason().contains("no RDMA device"));
        fs::create_dir_all(path("sys/class/infiniband/mlx5_0")).unwrap();
        assert!(reason().contains("ib_uverbs"));
        // Not even root can open a folder for writing.
        fs::create_dir_all(path("dev/infiniband/uverbs0")).unwrap();
        assert!(reason().contains("uverbs0: Is a directory"), "{}", reason());
        File::create(path("dev/infiniband/uverbs1")).unwrap();
        assert!(reason().contains("rdma_ucm"));
        File::create(path("dev/infiniband/rdma_cm")).unwrap();
        assert_eq!(rdma_devices(root.path()).unwrap(), ["mlx5_0"]);
        fs::create_dir_all(path("sys/class/infiniband/mlx5_0/ports/1")).unwrap();
        fs::write(
            path("sys/class/infiniband/mlx5_0/ports/1/link_layer"),
            "InfiniBand\n",
        )
        .unwrap();
        assert!(
            reason().starts_with("mlx5_0 cannot be used") && reason().contains("ib_ipoib"),
            "{}",
            reason()
        );
    }
}
