//! Why a back end, or the kernel driver beneath it, cannot be used.

use std::{io, path::PathBuf, sync::Arc};

use crate::{error::Error, process::seccomp::Refusal};

/// How to allow the lookup that shares memory, and what that costs.
pub(crate) const IPC_OPT_IN: &str = "GDR_WINDOW_IPC=on maps it through CUDA IPC, at the cost that any process \
    with access to the GPU can then reach this memory and whatever shares its block";

/// The reason that a back end does not open, or does not take some memory.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Unavailable {
    #[error(transparent)]
    Library(#[from] gdrcopy_sys::LoadError),
    #[error(transparent)]
    DeviceNode(#[from] NodeError),
    #[error(
        "gdr_open failed though /dev/gdrdrv opens; install a library and a module of the same version"
    )]
    GdrcopyMismatch,
    #[error("this libgdrapi is gdr-window's own drop-in, which maps through the `driver` back end")]
    DropIn,
    #[error("{0}, and then the driver lets no process map GPU memory")]
    Isolated(&'static str),
    #[error("the driver is older than branch {0}; update it")]
    OldDriver(u32),
    #[error("the kernel driver lists no GPU at {0}")]
    UnlistedGpu(String),
    #[error("it does not serve this device ({0})")]
    OtherDevice(String),
    #[error(
        "pinning is unsupported on this GPU, as on GeForce cards; GPUDirect RDMA needs a Quadro, RTX or data-centre card"
    )]
    NoGpuDirect,
    #[error("pinning is unsupported on this GPU: {0}")]
    PinRefused(String),
    #[error(
        "the driver says that this memory cannot be pinned, as with a stream-ordered pool's or with memory from cuIpcOpenMemHandle"
    )]
    NotPinnable,
    /// Why each of the `driver` back end's lookups stepped aside.
    #[error("it cannot find the driver's object for this memory: {}", if .0.is_empty() { "CUDA cannot export it".into() } else { .0.join("; and ") })]
    NoLookup(Vec<String>),
    /// The driver's answers are not as we know them, so a mapping might reach the wrong bytes.
    #[error("{0}")]
    Doubt(String),
    #[error(
        "it maps only memory from cudaMalloc, a pool or cuMemCreate, since other memory, such as a graph's own, may move unseen"
    )]
    OtherKind,
    #[error(
        "CUDA neither pins nor exports this memory, as with any that was opened with cuIpcOpenMemHandle; map it in the process that allocated it"
    )]
    NotExported,
    #[error("seccomp is turned off by GDR_WINDOW_SECCOMP or `GpuBuilder::seccomp`")]
    SeccompOff,
    #[error("it is off by default; {IPC_OPT_IN}")]
    IpcNotAllowed,
    #[error(
        "the memory is compressed, and no check has shown that a mapping of such memory has its bytes"
    )]
    Compressed,
    #[error("this GPU or driver exports no dma-buf, which needs the open kernel module")]
    NoDmaBuf,
    #[error(transparent)]
    Seccomp(#[from] Refusal),
    /// The driver declined a call, as it does on MIG instances and under confidential computing.
    #[error(transparent)]
    Declined(Arc<Error>),
    /// The back end is present and should work, but it failed or moved wrong bytes.
    #[error("its self-test failed: {0}")]
    SelfTest(Arc<Error>),
}

impl Unavailable {
    pub fn declined(error: impl Into<Error>) -> Self {
        Self::Declined(Arc::new(error.into()))
    }
}

/// A device node that did not open. The remedy depends on the system's reason.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", self.describe())]
pub(crate) struct NodeError {
    path: PathBuf,
    /// The kernel module that serves the node.
    module: &'static str,
    cause: Arc<io::Error>,
}

impl NodeError {
    pub fn new(path: impl Into<PathBuf>, module: &'static str, cause: io::Error) -> Self {
        Self {
            path: path.into(),
            module,
            cause: Arc::new(cause),
        }
    }

    fn describe(&self) -> String {
        let path = self.path.display();
        let module = self.module;
        let remedy = match self.cause.raw_os_error().unwrap_or(0) {
            libc::ENOENT => {
                return format!(
                    "there is no {path}; load the {module} module, and give a container `--device {path}`"
                );
            }
            libc::ENXIO | libc::ENODEV => {
                format!(
                    "no driver serves this node; load the {module} module, and create the node anew"
                )
            }
            libc::EACCES => "give this user read and write permission".into(),
            libc::EPERM => {
                format!("a device cgroup forbids it; give a container `--device {path}`")
            }
            libc::EMFILE => "close some files, or raise `ulimit -n`".into(),
            libc::ENFILE => "raise the fs.file-max sysctl".into(),
            _ => "see the kernel's log".into(),
        };
        format!("cannot open {path}: {}; {remedy}", self.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_that_a_node_does_not_open_has_its_own_remedy() {
        for (errno, remedy) in [
            (
                libc::ENOENT,
                "there is no /dev/gdrdrv; load the gdrdrv module",
            ),
            (libc::ENXIO, "create the node anew"),
            (libc::EACCES, "read and write permission"),
            (libc::EPERM, "--device /dev/gdrdrv"),
            (libc::EMFILE, "ulimit -n"),
            (libc::EIO, "the kernel's log"),
        ] {
            let text = NodeError::new("/dev/gdrdrv", "gdrdrv", io::Error::from_raw_os_error(errno))
                .to_string();
            assert!(text.contains(remedy), "{text}");
            assert_eq!(
                text.contains("read and write permission"),
                errno == libc::EACCES,
                "{text}"
            );
        }
    }
}
