//! The files under `/sys/class/infiniband/NAME`.

use std::io;

use super::Card;
use super::errno::{EINVAL, ENOENT, Result, require};
use super::uverbs::Device;
use crate::card::{GidKind, Network};

/// Reads a file of the card's sysfs directory, such as `fw_ver` or `ports/1/hw_counters/out_of_buffer`.
///
/// # Errors
///
/// `ENOENT` for a path that is not simulated or a card that was removed, and `EINVAL` for the attributes of an unused
/// GID, as from the kernel.
pub fn read_sysfs(card: &Card, path: &str) -> io::Result<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    Ok(card.with(|network, device| read(network, device, &parts))? + "\n")
}

/// Groups of four hexadecimal digits, joined by colons.
fn grouped(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

fn read(network: &Network, device: &Device, path: &[&str]) -> Result<String> {
    require(!device.removed, ENOENT)?;
    let [major, minor, patch] = device.profile.model.firmware;
    let part_id = device.profile.model.part_id;
    Ok(match path {
        ["fw_ver"] => format!("{major}.{minor}.{patch:04}"),
        ["node_guid" | "sys_image_guid"] => grouped(&device.identity.guid.to_be_bytes()),
        ["node_type"] => "1: CA".into(),
        ["node_desc"] => format!("MT{part_id} software card"),
        ["board_id"] => "MLX5_SIM".into(),
        ["hca_type"] => format!("MT{part_id}"),
        ["hw_rev"] => "0x0".into(),
        ["device", "numa_node"] => "-1".into(),
        ["device", "vendor"] => "0x15b3".into(),
        ["device", "device"] => format!("{part_id:#x}"),
        ["ports", "1", rest @ ..] => read_port(network, device, rest)?,
        _ => return Err(ENOENT),
    })
}

fn read_port(network: &Network, device: &Device, path: &[&str]) -> Result<String> {
    let identity = &device.identity;
    let up = network.port(device.card)?.up;
    let gid = |index: &str| -> Result<_> {
        let index = index
            .parse::<u16>()
            .ok()
            .filter(|&index| index < identity.gid_table_len)
            .ok_or(ENOENT)?;
        Ok(identity.gids.get(usize::from(index)))
    };
    Ok(match path {
        ["state"] => if up { "4: ACTIVE" } else { "1: DOWN" }.into(),
        ["phys_state"] => if up { "5: LinkUp" } else { "3: Disabled" }.into(),
        ["link_layer"] => if identity.ethernet {
            "Ethernet"
        } else {
            "InfiniBand"
        }
        .into(),
        ["rate"] => "100 Gb/sec (4X EDR)".into(),
        ["lid"] => format!("{:#x}", identity.lid),
        ["pkeys", index] => {
            let index = index
                .parse::<u16>()
                .ok()
                .filter(|&index| index < identity.pkey_table_len());
            let key = device
                .profile
                .partition_keys
                .get(usize::from(index.ok_or(ENOENT)?));
            format!("{:#06x}", key.unwrap_or(&0))
        }
        ["gids", index] => {
            gid(index).map(|entry| grouped(&entry.map_or([0; 16], |entry| entry.gid)))?
        }
        ["gid_attrs", "types", index] => match gid(index)?.ok_or(EINVAL)?.kind {
            GidKind::RoceV2 => "RoCE v2".into(),
            GidKind::RoceV1 | GidKind::InfiniBand => "IB/RoCE v1".into(),
        },
        ["gid_attrs", "ndevs", index] => {
            require(gid(index)?.is_some() && identity.ethernet, EINVAL)?;
            identity.interface_name.clone()
        }
        ["hw_counters", "out_of_buffer"] => network.out_of_buffer(device.counters)?.to_string(),
        _ => return Err(ENOENT),
    })
}
