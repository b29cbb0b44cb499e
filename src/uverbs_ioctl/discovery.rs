//! Finds mlx5 devices through sysfs.

use std::path::{Path, PathBuf};

use super::context::Context;
use super::seam::{DeviceFile, Sysfs};
use crate::os::interface::{Interface, with_uppers};
use crate::os::namespace::Namespace;
use crate::os::sysfs::{entries, link_name, optional, read};
use crate::types::{DeviceInfo, Error, Guid, Missing, PortNumber, Result};

const SYSFS: &str = "/sys";
const MELLANOX: &str = "0x15b3";

pub(super) fn device_directory(name: &str) -> PathBuf {
    Path::new(SYSFS).join("class/infiniband").join(name)
}

/// The mlx5 devices that this process may open, in the order of their nodes. With none, it says
/// what is missing. A container sees every device in sysfs, but has only some of their nodes.
pub(crate) fn list_devices() -> Result<Vec<DeviceInfo>> {
    let here = Namespace::current()?;
    let devices = list_under(Path::new(SYSFS), |interface| here.shows_in(interface))?;
    keep_openable(devices, |node| DeviceFile::open(node).map(drop))
}

/// The devices that have `guid`, whether or not they will open.
pub(crate) fn devices_with_guid(guid: Guid) -> Result<Vec<DeviceInfo>> {
    let mut devices = list_under(Path::new(SYSFS), |_| Ok(false))?;
    devices.retain(|device| device.guid == guid);
    Ok(devices)
}

fn keep_openable(
    devices: Vec<DeviceInfo>,
    open: impl Fn(&Path) -> Result<()>,
) -> Result<Vec<DeviceInfo>> {
    let (mut openable, mut first_failure) = (Vec::new(), None);
    for device in devices {
        match device.node.as_deref().map_or(Ok(()), &open) {
            Ok(()) => openable.push(device),
            Err(error) if matches!(error.errno(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(error);
            }
            Err(error) => {
                tracing::debug!(device = device.name, %error, "skipped a device");
                first_failure.get_or_insert(error);
            }
        }
    }
    match first_failure {
        Some(error) if openable.is_empty() => Err(error),
        _ => Ok(openable),
    }
}

/// The devices that go by `name`, the best first. A bond may span several.
pub(super) fn find_devices(name: &str) -> Result<Vec<DeviceInfo>> {
    let here = Namespace::current()?;
    let devices = list_under(Path::new(SYSFS), |interface| here.shows_in(interface))?;
    choose(devices, name, |device| {
        interfaces_with_gids(&device_directory(&device.name), &here)
    })
}

fn choose(
    mut devices: Vec<DeviceInfo>,
    name: &str,
    interfaces_with_gids: impl Fn(&DeviceInfo) -> Result<Vec<String>>,
) -> Result<Vec<DeviceInfo>> {
    if let Some(exact) = devices.iter().position(|device| device.name == name) {
        return Ok(vec![devices.swap_remove(exact)]);
    }
    let available = devices.iter().map(|device| device.name.clone()).collect();
    let (mut named, others): (Vec<_>, Vec<_>) =
        devices.into_iter().partition(|device| device.matches(name));
    if named.len() == 1 {
        return Ok(named);
    }
    // Sysfs does not link an interface to a parent in another namespace, and links a bond to its
    // idle members too. The GID tables settle both, at the price of a read for each entry.
    let mut carriers = Vec::new();
    for mut device in if named.is_empty() {
        others
    } else {
        named.clone()
    } {
        let carried = DeviceInfo {
            interfaces: interfaces_with_gids(&device)?,
            ..device.clone()
        };
        if carried.matches(name) {
            named.retain(|other| other.name != device.name);
            add_missing(&mut device.interfaces, carried.interfaces);
            carriers.push(device);
        }
    }
    carriers.append(&mut named);
    if carriers.is_empty() {
        let asked = name.to_owned();
        return Err(Error::NoDevice(Missing::Name { asked, available }));
    }
    Ok(carriers)
}

fn add_missing(names: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    for name in more {
        if !names.contains(&name) {
            names.push(name);
        }
    }
}

/// The caller's interfaces that have an entry in a GID table of the device at `directory`.
fn interfaces_with_gids(directory: &Path, here: &Namespace) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for port in entries(&directory.join("ports"))? {
        let port = directory.join("ports").join(port);
        for index in entries(&port.join("gid_attrs/ndevs"))? {
            if let Some(name) = read(&port.join("gid_attrs/ndevs").join(&index))?
                && let Some(gid) = read(&port.join("gids").join(&index))?
                && gid.parse().is_ok_and(|gid| here.owns(&name, gid))
            {
                names.push(name);
            }
        }
    }
    Ok(names)
}

fn list_under(sysfs: &Path, is_here: impl Fn(&Path) -> Result<bool>) -> Result<Vec<DeviceInfo>> {
    let verbs = sysfs.join("class/infiniband_verbs");
    let mut nodes = entries(&verbs)?;
    nodes.sort_by_key(|node| node.trim_start_matches("uverbs").parse::<u32>().ok());
    let mut devices = Vec::new();
    for node in nodes {
        let Some(name) = read(&verbs.join(&node).join("ibdev"))? else {
            continue;
        };
        let directory = sysfs.join("class/infiniband").join(&name);
        let parent = directory.join("device");
        // Udev may rename the device, so go by its driver. A subfunction's is `mlx5_core.sf`.
        if link_name(&parent.join("driver")).is_some_and(|it| it.starts_with("mlx5_core")) {
            let own = entries(&parent.join("net"))?;
            devices.push(DeviceInfo {
                node: Some(Path::new("/dev/infiniband").join(node)),
                bus_address: link_name(&parent),
                interfaces: with_uppers(&sysfs.join("class/net"), own, &is_here)?,
                ..describe(&name, &Sysfs::Kernel(directory))?
            });
        }
    }
    tracing::debug!(count = devices.len(), "listed mlx5 devices");
    if devices.is_empty() {
        return Err(Error::NoDevice(what_is_missing(sysfs)?));
    }
    Ok(devices)
}

/// What a device's own attributes say about it.
pub(super) fn describe(name: &str, sysfs: &Sysfs) -> Result<DeviceInfo> {
    let text = |attribute| optional(sysfs.read(attribute)).map(Option::unwrap_or_default);
    Ok(DeviceInfo {
        name: name.to_owned(),
        node: None,
        guid: Guid::new(u64::from_str_radix(&text("node_guid")?.replace(':', ""), 16).unwrap_or(0)),
        firmware: text("fw_ver")?,
        board: text("board_id")?,
        bus_address: None,
        // The kernel writes -1 for "unknown".
        numa_node: text("device/numa_node")?.parse().ok(),
        interfaces: Vec::new(),
    })
}

fn what_is_missing(sysfs: &Path) -> Result<Missing> {
    let pci = sysfs.join("bus/pci/devices");
    let mut has_card = false;
    for device in entries(&pci)? {
        has_card |= read(&pci.join(device).join("vendor"))?.as_deref() == Some(MELLANOX);
    }
    if !has_card {
        return Ok(Missing::Card);
    }
    // The signs below are a new kernel's, so an old one would be told to load what it has.
    crate::os::kernel::check()?;
    Ok([
        ("mlx5_core", "bus/pci/drivers/mlx5_core"),
        ("mlx5_ib", "bus/auxiliary/drivers/mlx5_ib.rdma"),
        ("ib_uverbs", "class/infiniband_verbs"),
    ]
    .into_iter()
    .find(|(_, sign)| !sysfs.join(sign).exists())
    .map_or(Missing::RdmaDevice, |(module, _)| Missing::Module(module)))
}

impl Context {
    pub(crate) fn find_interface(&self, asked: &str) -> Result<Interface> {
        if self.info().is_embedded() {
            return Interface::find(self.info(), asked);
        }
        // Interfaces may have come, gone or been renamed since the device was opened.
        let mut info = find_devices(&self.info().name)?.swap_remove(0);
        for port in (1..=self.capabilities().ports).map(PortNumber::new) {
            let table = self.query_gid_table(port)?.into_iter();
            add_missing(&mut info.interfaces, table.filter_map(|it| it.interface));
        }
        Interface::find(&info, asked)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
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
        let devices = list_under(root.path(), |_| Ok(true)).unwrap();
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
                choose(devices.clone(), name, no_gids).unwrap()[0].name,
                "mlx5_0",
                "{name}"
            );
        }
        let error = choose(devices, "mlx4_0", no_gids).unwrap_err().to_string();
        assert!(error.ends_with("there are: mlx5_0, rocep59s0"), "{error}");
    }

    fn no_gids(_: &DeviceInfo) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Two cards under one bond, which has a VLAN.
    fn bonded() -> Vec<DeviceInfo> {
        let root = tempfile::tempdir().unwrap();
        for node in 0..2 {
            add(root.path(), node, &format!("mlx5_{node}"), "mlx5_core");
            write(root.path(), &format!("class/net/ens{node}/upper_bond0"), "");
        }
        for path in ["bond0/ifindex", "bond0/upper_bond0.7", "bond0.7/ifindex"] {
            write(root.path(), &format!("class/net/{path}"), "2");
        }
        list_under(root.path(), |_| Ok(true)).unwrap()
    }

    fn names(devices: Result<Vec<DeviceInfo>>) -> Vec<String> {
        devices.unwrap().into_iter().map(|it| it.name).collect()
    }

    #[test]
    fn a_stacked_interface_names_the_card_that_has_its_gids() {
        let second_has = |interface: &'static str| {
            move |device: &DeviceInfo| {
                Ok(Vec::from_iter(
                    (device.name == "mlx5_1").then(|| interface.to_owned()),
                ))
            }
        };
        assert_eq!(
            names(choose(bonded(), "bond0.7", no_gids)),
            ["mlx5_0", "mlx5_1"]
        );
        assert_eq!(
            names(choose(bonded(), "bond0", second_has("bond0"))),
            ["mlx5_1", "mlx5_0"]
        );
        // A pod's macvlan, whose parent sysfs does not show.
        assert_eq!(
            names(choose(bonded(), "net1", second_has("net1"))),
            ["mlx5_1"]
        );
    }

    #[test]
    fn a_node_that_will_not_open_hides_no_other() {
        let absent = |node: &Path| Err(Error::NoDevice(Missing::Node(node.into())));
        let only_second = |node: &Path| {
            if node.ends_with("uverbs1") {
                Ok(())
            } else {
                absent(node)
            }
        };
        assert_eq!(names(keep_openable(bonded(), only_second)), ["mlx5_1"]);
        let error = keep_openable(bonded(), absent).unwrap_err().to_string();
        assert!(error.contains("uverbs0 does not exist"), "{error}");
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
            assert_eq!(
                list_under(root.path(), |_| Ok(true)),
                Err(Error::NoDevice(missing))
            );
            write(root.path(), fix, MELLANOX);
        }
    }
}
