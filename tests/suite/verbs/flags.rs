//! A QP's creation flags reach the card, or are refused by name.

use mlx5_direct::sim::{Fabric, Profile, Via};
use mlx5_direct::{
    Device, DeviceOptions, Error, Inline, LinkLayer, QpFlags, QpNumber, QpOptions, QpType, Refusal,
    Request, Transport,
};

use super::{datagram_end, link_layer, refused};
use crate::harness::{Outcome, expect, filled, on_any_card, on_fabric, skip};

const TYPES: [QpType; 4] = [QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcInitiator];

#[test]
fn each_flag_is_taken_or_refused_by_name_on_each_type() -> Outcome {
    on_any_card(|rig| {
        let cq = rig.a.device.create_cq(256)?;
        let pads = rig.a.device.capabilities().pci_end_padding;
        for qp_type in TYPES {
            for (name, flag) in QpFlags::all().iter_names() {
                let created = rig
                    .a
                    .pd
                    .create_qp(&QpOptions::new(qp_type).flags(flag), &cq, &cq);
                let for_raw_packets = (QpFlags::SCATTER_FCS | QpFlags::STRIP_VLAN).contains(flag);
                if for_raw_packets || (flag == QpFlags::PCI_END_PADDING && !pads) {
                    refused(created, name);
                } else {
                    assert_eq!(created?.query()?.options.flags, flag);
                }
            }
        }
        Ok(())
    })
}

#[test]
fn a_flag_goes_by_whichever_command_takes_it_for_the_type() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        let fabric = rig.a.card().fabric();
        for transport in [Transport::Ioctl, Transport::Write] {
            let device = Device::open_sim_with(
                rig.a.card(),
                &DeviceOptions::default().transport(transport),
            )?;
            let (pd, cq) = (device.create_pd()?, device.create_cq(256)?);
            for qp_type in TYPES {
                let flags = QpFlags::PCI_END_PADDING | QpFlags::BLOCK_MULTICAST_LOOPBACK;
                fabric.start_command_log();
                pd.create_qp(&QpOptions::new(qp_type).flags(flags), &cq, &cq)?;
                let log = fabric.take_command_log();
                let creation = log
                    .iter()
                    .find(|it| it.name == "CREATE_QP")
                    .expect("a creation");
                let via = match (transport, qp_type) {
                    (Transport::Write, _) => Via::Write,
                    (_, QpType::Ud) => Via::Ioctl,
                    _ => Via::InvokeWrite,
                };
                assert_eq!((creation.via, creation.errno), (via, None));
                let shown = match via {
                    Via::Ioctl => "BLOCK_MULTICAST_LOOPBACK | END_PADDING".to_owned(),
                    _ => format!("flags: {},", flags.bits()),
                };
                assert!(creation.detail.contains(&shown), "{}", creation.detail);
            }
        }
        Ok(())
    })
}

#[test]
fn signal_all_completes_a_request_that_asks_for_no_signal() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair_with(&QpOptions::default().flags(QpFlags::SIGNAL_ALL))?;
        a.qp.sender().post(Request::nop(1).unsignalled())?;
        expect(&mut a.cq, 1).status()?;
        let mut batch = a.qp.sender().batch();
        batch.post(Request::nop(2))?;
        batch.ring_unsignalled();
        Ok(expect(&mut a.cq, 2).status()?)
    })
}

#[test]
fn a_source_qpn_is_what_the_receiver_sees() -> Outcome {
    const BORROWED: QpNumber = QpNumber::new(0x4321);
    on_any_card(|rig| {
        refused(
            rig.a
                .end(&QpOptions::default().source_qpn(BORROWED))
                .map(drop),
            "source QPN is only for UD on InfiniBand",
        );
        let created = datagram_end(&rig.a, QpOptions::new(QpType::Ud).source_qpn(BORROWED));
        if link_layer(&rig.a)? == LinkLayer::Ethernet {
            refused(created.map(drop), "source QPN is only for UD on InfiniBand");
            return Ok(());
        }
        if let Err(Some(Error::NeedsNetRaw { .. })) =
            created.as_ref().map_err(anyhow::Error::downcast_ref)
        {
            return skip("it needs CAP_NET_RAW");
        }
        let (mut a, mut b) = (created?, datagram_end(&rig.b, QpOptions::new(QpType::Ud))?);
        let to = a.qp.recipient(&b.qp.endpoint()?)?;
        let plain =
            a.qp.sender()
                .post(Request::send(0, Inline(b"no header")).to(&to));
        assert_eq!(plain.unwrap_err().reason, Refusal::WrongQpType);
        let header = [0x08, 0, 0, 0];
        (0..2).for_each(|id| b.post_receive(id));
        a.qp.sender()
            .post(Request::send_ipoib(0, &to, header, Inline(b"packet")))?;
        a.qp.sender().post(Request::send_ipoib(
            1,
            &to,
            header,
            filled(&mut a.pool, b"packet"),
        ))?;
        for id in 0..2 {
            let done = expect(&mut b.cq, id);
            let datagram = done.datagram().expect("a datagram");
            assert_eq!(
                (datagram.source_qp(), datagram.payload()),
                (BORROWED, &b"\x08\0\0\0packet"[..])
            );
        }
        let on_plain_qp =
            b.qp.sender()
                .post(Request::send_ipoib(0, &to, header, Inline(b"")));
        assert_eq!(on_plain_qp.unwrap_err().reason, Refusal::WrongQpType);
        Ok(())
    })
}

#[test]
fn a_source_qpn_without_the_privilege_and_an_unknown_flag_are_refused_by_name() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        rig.a.card().set_net_raw(false);
        // Linux 6.12 asks for the privilege in its write command, and not in its ioctl method.
        let device = Device::open_sim_with(
            rig.a.card(),
            &DeviceOptions::default().transport(Transport::Write),
        )?;
        let (options, cq) = (QpOptions::new(QpType::Ud), device.create_cq(256)?);
        let borrowed = options.clone().source_qpn(QpNumber::new(9));
        refused(
            device.create_pd()?.create_qp(&borrowed, &cq, &cq),
            "CAP_NET_RAW",
        );
        // The kernel would take this one, which makes the send queue wait for another QP.
        let managed_send = QpFlags::from_bits_retain(1 << 3);
        refused(
            rig.a.end(&options.flags(managed_send)).map(drop),
            "unknown bits 0x8",
        );
        Ok(())
    })
}
