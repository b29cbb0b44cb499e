//! What an open card says of itself.

use mlx5_direct::{
    Device, GidChoice, GidEntry, GidType, LinkLayer, PortInfo, PortNumber, PortState,
};

use super::Finding;

pub(super) fn examine(device: &Device) -> Vec<Finding> {
    let name = &device.info().name;
    let mut findings = vec![Finding::ok(
        "device",
        format!("{name} opens; firmware {}", device.info().firmware),
    )];
    for number in (1..=device.capabilities().ports).map(PortNumber::new) {
        let place = format!("{name} port {number}");
        match device
            .port(number)
            .and_then(|port| Ok((port, device.gids(number)?)))
        {
            Ok((port, gids)) => {
                let known = device.info().interfaces.first();
                let interface = gids
                    .iter()
                    .find_map(|entry| entry.interface.as_ref())
                    .or(known)
                    .map_or("INTERFACE", |it| it);
                findings.extend([
                    state(&place, &port, interface),
                    gid(&place, &port, &gids, interface),
                    mtu(&place, &port, interface),
                ]);
            }
            Err(error) => findings.push(Finding::fail(
                "port",
                format!("{place}: {error}"),
                "look in `dmesg` for mlx5 errors",
            )),
        }
    }
    findings.push(match device.capabilities().blueflame_bytes {
        0 => Finding::warn(
            "blueflame",
            format!("{name}: the kernel offers none, so each small send costs a PCIe read"),
            "it needs write combining: check that the kernel has no `nopat`, and that a hypervisor passes it through",
        ),
        bytes => Finding::ok("blueflame", format!("{name}: requests of up to {bytes} bytes go by BlueFlame")),
    });
    findings
}

fn state(place: &str, port: &PortInfo, interface: &str) -> Finding {
    let detail = format!("{place}: {}, {}", port.link_layer, port.state);
    match (port.state, port.link_layer) {
        (PortState::Active, _) => Finding::ok("port", detail),
        (_, LinkLayer::Ethernet) => Finding::fail(
            "port",
            detail,
            format!("run `ip link set {interface} up`, and check the cable"),
        ),
        (PortState::Down, _) => {
            Finding::fail("port", detail, "check the cable and the switch's port")
        }
        _ => Finding::fail(
            "port",
            detail,
            "the link is up but has no subnet manager: start `opensm` on one host",
        ),
    }
}

fn gid(place: &str, port: &PortInfo, table: &[GidEntry], interface: &str) -> Finding {
    if port.gid_table_len == 0 {
        return Finding::warn(
            "gids",
            format!("{place}: it has no GID table, so it carries raw frames but no RDMA"),
            "in switchdev mode, use a virtual function; otherwise set devlink's `enable_roce` and reload",
        );
    }
    if !table.is_empty() && table.iter().all(|entry| entry.foreign) {
        return Finding::warn(
            "gids",
            format!("{place}: all its GIDs belong to other network namespaces"),
            "give this namespace an interface on the card, with an address, or pass `--gid` one of theirs",
        );
    }
    let fix =
        format!("give the interface an address: `ip address add ADDRESS/PREFIX dev {interface}`");
    let Ok(entry) = GidChoice::Auto.pick(table) else {
        return Finding::fail("gids", format!("{place}: it has no GID"), fix);
    };
    let detail = format!("{place}: the default is GID {entry}");
    match entry.gid_type {
        GidType::RoceV1 | GidType::RoceV2 if entry.gid.is_link_local() => {
            Finding::warn("gids", format!("{detail}, which no router forwards"), fix)
        }
        GidType::RoceV1 => Finding::warn(
            "gids",
            format!("{detail}, and there is no RoCE v2 one"),
            "update the card's firmware",
        ),
        _ => Finding::ok("gids", detail),
    }
}

fn mtu(place: &str, port: &PortInfo, interface: &str) -> Finding {
    let detail = format!(
        "{place}: {} bytes, of a possible {}",
        port.active_mtu, port.max_mtu
    );
    match port.link_layer {
        _ if port.active_mtu >= port.max_mtu => Finding::ok("mtu", detail),
        LinkLayer::Ethernet => Finding::warn(
            "mtu",
            detail,
            format!(
                "for full bandwidth, run `ip link set {interface} mtu 4200`, and match it on the switches and peers"
            ),
        ),
        LinkLayer::InfiniBand => Finding::warn(
            "mtu",
            detail,
            "for full bandwidth, raise the MTU of the switch's port",
        ),
    }
}

#[cfg(test)]
mod tests {
    use mlx5_direct::Mtu;
    use mlx5_direct::sim::{Fabric, Profile};

    use super::super::Verdict;
    use super::*;

    fn open(profile: Profile) -> Device {
        Device::open_sim(&Fabric::stepped(0).add_card(profile)).unwrap()
    }

    #[test]
    fn a_sound_card_passes_and_one_without_blueflame_warns() {
        let problems = |profile| {
            examine(&open(profile))
                .into_iter()
                .filter(|it| it.result != Verdict::Ok)
                .map(|it| it.name)
        };
        assert_eq!(problems(Profile::infiniband()).count(), 0);
        assert!(problems(Profile::infiniband().blueflame(false)).eq(["blueflame"]));
    }

    #[test]
    fn each_port_fault_has_its_own_fix() {
        let fix = |finding: Finding| finding.fix.unwrap();
        let device = open(Profile::roce());
        let mut port = device.port(PortNumber::FIRST).unwrap();
        (port.state, port.active_mtu) = (PortState::Down, Mtu::Bytes1024);
        assert!(fix(state("", &port, "eth7")).contains("ip link set eth7 up"));
        assert!(fix(mtu("", &port, "eth7")).contains("ip link set eth7 mtu"));
        (port.state, port.link_layer) = (PortState::Initializing, LinkLayer::InfiniBand);
        assert!(fix(state("", &port, "ib0")).contains("opensm"));

        let mut table = device.gids(PortNumber::FIRST).unwrap();
        assert_eq!(gid("", &port, &table, "eth7").result, Verdict::Ok);
        table.retain(|entry| entry.gid.is_link_local());
        assert!(fix(gid("", &port, &table, "eth7")).contains("ip address add"));
        assert_eq!(gid("", &port, &[], "eth7").result, Verdict::Fail);
        table.iter_mut().for_each(|entry| entry.foreign = true);
        assert!(fix(gid("", &port, &table, "eth7")).contains("this namespace"));
        port.gid_table_len = 0;
        assert!(fix(gid("", &port, &[], "eth7")).contains("switchdev"));
    }
}
