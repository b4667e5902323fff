//! What sysfs says of the RDMA devices: their network interfaces, and which of them cannot carry a
//! connection.

use std::{
    fs,
    path::{Path, PathBuf},
};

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

/// A folder that cannot be read counts as empty.
fn entries(folder: PathBuf) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn unfit(device: &Path) -> Option<Unfit> {
    let entries = |folder: &str| entries(device.join(folder));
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
    let mut devices: Vec<(String, _)> = entries(root.join("sys/class/infiniband"))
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

/// Returns the names of the network interfaces whose addresses lead to a device that can carry
/// connections. IPoIB's belong to the device itself. RoCE's, such as VLANs, are in its GID table.
#[cfg(feature = "rdma")]
pub(crate) fn interfaces(root: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for device in entries(root.join("sys/class/infiniband")).map(|entry| entry.path()) {
        if unfit(&device).is_some() {
            continue;
        }
        let own = entries(device.join("device/net"));
        names.extend(own.map(|entry| entry.file_name().to_string_lossy().into()));
        let gids = entries(device.join("ports"))
            .flat_map(|port| entries(port.path().join("gid_attrs/ndevs")))
            .filter_map(|gid| fs::read_to_string(gid.path()).ok());
        names.extend(gids.map(|name| name.trim().into()));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infiniband_without_ipoib_and_efa_are_unfit_and_the_rest_have_interfaces() {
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

        #[cfg(feature = "rdma")]
        {
            let gids = root
                .path()
                .join("sys/class/infiniband/mlx5_2/ports/1/gid_attrs/ndevs");
            fs::create_dir_all(&gids).unwrap();
            fs::write(gids.join("3"), "eth2.100\n").unwrap();
            let mut names = interfaces(root.path());
            names.sort();
            assert_eq!(names, ["eth2", "eth2.100", "ib0"]);
        }
    }
}
