//! What sysfs says of the RDMA devices: which of them cannot carry a connection, and why.

use std::{fs, path::Path};

/// Why a device that works for other programs cannot carry our connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unfit {
    NoIpoib,
    Efa,
}

impl Unfit {
    /// Returns the cause and its remedy.
    pub fn advice(self) -> &'static str {
        match self {
            Self::NoIpoib => {
                "an InfiniBand device here has no IPoIB interface, which connections need for their addresses; load ib_ipoib, and give the interface an address"
            }
            Self::Efa => {
                "an EFA device has no reliable connections (RC), so it cannot send or receive here; register buffers with libfabric through a `Registrar` of your own"
            }
        }
    }
}

fn unfit(device: &Path) -> Option<Unfit> {
    let entries = |folder: &str| {
        fs::read_dir(device.join(folder))
            .into_iter()
            .flatten()
            .flatten()
    };
    let is_infiniband = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("link_layer"))
            .is_ok_and(|layer| layer.trim() == "InfiniBand")
    };
    if fs::read_link(device.join("device/driver")).is_ok_and(|driver| driver.ends_with("efa")) {
        return Some(Unfit::Efa);
    }
    (entries("ports").any(is_infiniband) && entries("device/net").next().is_none())
        .then_some(Unfit::NoIpoib)
}

/// Lists by name the RDMA devices of the machine whose file system starts at `root`.
pub(crate) fn list(root: &Path) -> Vec<(String, Option<Unfit>)> {
    let entries = fs::read_dir(root.join("sys/class/infiniband"))
        .into_iter()
        .flatten()
        .flatten();
    let mut devices: Vec<(String, _)> = entries
        .map(|entry| {
            (
                entry.file_name().to_string_lossy().into(),
                unfit(&entry.path()),
            )
        })
        .collect();
    devices.sort_by(|first, second| first.0.cmp(&second.0));
    devices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infiniband_without_ipoib_and_efa_are_unfit() {
        let root = tempfile::tempdir().unwrap();
        let add = |name: &str, layer: &str, driver: &str, interface: &str| {
            let device = root.path().join("sys/class/infiniband").join(name);
            fs::create_dir_all(device.join("ports/1")).unwrap();
            fs::create_dir_all(device.join("device/net").join(interface)).unwrap();
            fs::write(device.join("ports/1/link_layer"), format!("{layer}\n")).unwrap();
            std::os::unix::fs::symlink(
                format!("../../drivers/{driver}"),
                device.join("device/driver"),
            )
            .unwrap();
        };
        add("mlx5_0", "InfiniBand", "mlx5_core", "ib0");
        add("mlx5_1", "InfiniBand", "mlx5_core", "");
        add("mlx5_2", "Ethernet", "mlx5_core", "eth2");
        add("rdmap0s6", "Unknown", "efa", "");
        let found: Vec<_> = list(root.path())
            .into_iter()
            .map(|(_, unfit)| unfit)
            .collect();
        assert_eq!(found, [None, Some(Unfit::NoIpoib), None, Some(Unfit::Efa)]);
    }
}
