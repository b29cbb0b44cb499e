//! Finds mlx5 devices through sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use super::context::Context;
use super::seam::Sysfs;
use crate::os::entries;
use crate::os::interface::Interface;
use crate::types::{DeviceInfo, Error, Guid, Missing, Result};

const SYSFS: &str = "/sys";
const MELLANOX: &str = "0x15b3";

pub(super) fn device_directory(name: &str) -> PathBuf {
    Path::new(SYSFS).join("class/infiniband").join(name)
}

/// The kernel's mlx5 devices, in the order of their nodes. With none, it says what is missing.
pub(crate) fn list_devices() -> Result<Vec<DeviceInfo>> {
    list_under(Path::new(SYSFS))
}

/// The device that goes by `name`, as [`DeviceInfo::matches`] reads it.
pub(crate) fn find_device(name: &str) -> Result<DeviceInfo> {
    choose(list_devices()?, name)
}

fn choose(devices: Vec<DeviceInfo>, name: &str) -> Result<DeviceInfo> {
    let exact = devices.iter().find(|device| device.name == name);
    exact
        .or_else(|| devices.iter().find(|device| device.matches(name)))
        .cloned()
        .ok_or_else(|| {
            let available = devices.into_iter().map(|device| device.name).collect();
            Error::NoDevice(Missing::Name {
                asked: name.to_owned(),
                available,
            })
        })
}

fn list_under(sysfs: &Path) -> Result<Vec<DeviceInfo>> {
    let verbs = sysfs.join("class/infiniband_verbs");
    let mut nodes = entries(&verbs);
    nodes.sort_by_key(|node| node.trim_start_matches("uverbs").parse::<u32>().ok());
    let devices: Vec<_> = nodes
        .iter()
        .filter_map(|node| {
            let name = read(&verbs.join(node).join("ibdev"))?;
            let directory = sysfs.join("class/infiniband").join(&name);
            let parent = directory.join("device");
            // Udev may rename the device, so go by its driver. A subfunction's is `mlx5_core.sf`.
            link_name(&parent.join("driver")).filter(|driver| driver.starts_with("mlx5_core"))?;
            Some(DeviceInfo {
                node: Some(Path::new("/dev/infiniband").join(node)),
                bus_address: link_name(&parent),
                interfaces: entries(&parent.join("net")),
                ..describe(&name, &Sysfs::Kernel(directory))
            })
        })
        .collect();
    tracing::debug!(count = devices.len(), "listed mlx5 devices");
    if devices.is_empty() {
        return Err(Error::NoDevice(what_is_missing(sysfs)));
    }
    Ok(devices)
}

/// What a device's own attributes say about it.
pub(super) fn describe(name: &str, sysfs: &Sysfs) -> DeviceInfo {
    let text = |attribute| sysfs.read(attribute).unwrap_or_default();
    DeviceInfo {
        name: name.to_owned(),
        node: None,
        guid: Guid::new(u64::from_str_radix(&text("node_guid").replace(':', ""), 16).unwrap_or(0)),
        firmware: text("fw_ver"),
        board: text("board_id"),
        bus_address: None,
        // The kernel writes -1 for "unknown".
        numa_node: text("device/numa_node").parse().ok(),
        interfaces: Vec::new(),
    }
}

fn what_is_missing(sysfs: &Path) -> Missing {
    let pci = sysfs.join("bus/pci/devices");
    let is_card = |device: &String| {
        read(&pci.join(device).join("vendor")).is_some_and(|vendor| vendor == MELLANOX)
    };
    if !entries(&pci).iter().any(is_card) {
        return Missing::Card;
    }
    [
        ("mlx5_core", "bus/pci/drivers/mlx5_core"),
        ("mlx5_ib", "bus/auxiliary/drivers/mlx5_ib.rdma"),
        ("ib_uverbs", "class/infiniband_verbs"),
    ]
    .into_iter()
    .find(|(_, sign)| !sysfs.join(sign).exists())
    .map_or(Missing::RdmaDevice, |(module, _)| Missing::Module(module))
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn link_name(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned())
}

impl Context {
    pub(crate) fn find_interface(&self, asked: &str) -> Result<Interface> {
        match self.info().node {
            // An interface may have been renamed since the device was opened.
            Some(_) => Interface::find(&find_device(&self.info().name)?, asked),
            None => Interface::find(self.info(), asked),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn write(root: &Path, path: &str, text: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn add(root: &Path, node: u32, name: &str, driver: &str) {
        let pci = format!("bus/pci/devices/0000:3b:{node:02}.0");
        write(
            root,
            &format!("class/infiniband_verbs/uverbs{node}/ibdev"),
            name,
        );
        write(
            root,
            &format!("class/infiniband/{name}/node_guid"),
            "0002:c903:0000:0001",
        );
        write(root, &format!("{pci}/net/ens{node}/ifindex"), "2");
        write(root, &format!("{pci}/numa_node"), "-1");
        symlink(driver, root.join(&pci).join("driver")).unwrap();
        symlink(
            root.join(pci),
            root.join(format!("class/infiniband/{name}/device")),
        )
        .unwrap();
    }

    #[test]
    fn lists_mlx5_devices_only_and_finds_them_as_people_name_them() {
        let root = tempfile::tempdir().unwrap();
        add(root.path(), 10, "rocep59s0", "mlx5_core");
        add(root.path(), 2, "mlx5_0", "mlx5_core");
        add(root.path(), 3, "mlx4_0", "mlx4_core");
        let devices = list_under(root.path()).unwrap();
        let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
        assert_eq!(names, ["mlx5_0", "rocep59s0"]);
        assert_eq!(devices[0].guid.get(), 0x0002_c903_0000_0001);
        assert_eq!(devices[0].numa_node, None);
        for name in [
            " MLX5_0 ",
            "mlx5-0",
            "/dev/infiniband/uverbs2",
            "ens2",
            "3B:02.0",
        ] {
            assert_eq!(
                choose(devices.clone(), name).unwrap().name,
                "mlx5_0",
                "{name}"
            );
        }
        let error = choose(devices, "mlx4_0").unwrap_err().to_string();
        assert!(error.ends_with("there are: mlx5_0, rocep59s0"), "{error}");
    }

    #[test]
    fn says_which_step_is_missing() {
        let root = tempfile::tempdir().unwrap();
        for (missing, fix) in [
            (Missing::Card, "bus/pci/devices/0000:3b:00.0/vendor"),
            (
                Missing::Module("mlx5_core"),
                "bus/pci/drivers/mlx5_core/bind",
            ),
            (
                Missing::Module("mlx5_ib"),
                "bus/auxiliary/drivers/mlx5_ib.rdma/bind",
            ),
            (
                Missing::Module("ib_uverbs"),
                "class/infiniband_verbs/abi_version",
            ),
            (Missing::RdmaDevice, "unused"),
        ] {
            assert_eq!(list_under(root.path()), Err(Error::NoDevice(missing)));
            write(root.path(), fix, MELLANOX);
        }
    }
}
