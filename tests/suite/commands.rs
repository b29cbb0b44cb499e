//! How the command layer explains the kernel's refusals and keeps its events.

use std::time::Duration;

use mlx5_direct::sim::Fault;
use mlx5_direct::{
    AsyncEvent, Error, GidIndex, GlobalRoute, LinkLayer, PortNumber, Psn, QpAttributes, QpOptions,
    QpState,
};

use crate::harness::{Outcome, is_readable, on_any_card, on_embedded_card};

#[test]
fn a_refused_modify_names_the_state_the_fields_or_the_gid() -> Outcome {
    on_any_card(|rig| {
        let (connected, _peer) = rig.pair()?;
        let live = connected.qp.query()?.attributes;
        let mut address = live.address.unwrap();
        let good = QpAttributes {
            address: live.address,
            mtu: live.mtu,
            remote_qp: live.remote_qp,
            receive_psn: live.receive_psn,
            responder_depth: live.responder_depth,
            rnr_timer: live.rnr_timer,
            ..QpAttributes::for_state(QpState::ReadyToReceive)
        };
        let peer = rig.b.device.gids(PortNumber::FIRST)?[0].gid;
        address.route = Some(GlobalRoute::new(peer, GidIndex::new(7)));
        let mut cases = vec![
            (
                QpAttributes::for_state(QpState::ReadyToSend),
                "the QP is in INIT, and must be in RTR",
            ),
            (
                QpAttributes {
                    mtu: None,
                    rnr_timer: None,
                    ..good
                },
                "INIT to RTR lack mtu, rnr_timer",
            ),
            (
                QpAttributes {
                    send_psn: Some(Psn::new(1)),
                    ..good
                },
                "must not have send_psn",
            ),
            (
                QpAttributes {
                    responder_depth: Some(255),
                    ..good
                },
                "responder_depth is 255, over the limit",
            ),
            (
                QpAttributes {
                    port: Some(PortNumber::new(0)),
                    ..good
                },
                "ports count from 1",
            ),
        ];
        if rig
            .a
            .device
            .gids(PortNumber::FIRST)?
            .iter()
            .all(|entry| entry.index.get() != 7)
        {
            cases.push((
                QpAttributes {
                    address: Some(address),
                    ..good
                },
                "7 is an empty entry",
            ));
        }
        if rig.a.device.port(PortNumber::FIRST)?.link_layer == LinkLayer::Ethernet {
            address.route = None;
            cases.push((
                QpAttributes {
                    address: Some(address),
                    ..good
                },
                "give it a GID",
            ));
        }
        let end = rig.a.end(&QpOptions::default())?;
        for (attributes, complaint) in cases {
            let error = end.qp.modify(&attributes).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(end.qp.modify(&good)?)
    })
}

#[test]
fn an_eio_means_removal_only_when_the_device_is_gone() -> Outcome {
    on_embedded_card(|rig| {
        let (device, card) = (&rig.a.device, rig.a.card());
        card.fabric().fail_command(1, libc::EIO);
        assert!(matches!(
            device.create_pd(),
            Err(Error::Kernel {
                errno: libc::EIO,
                ..
            })
        ));
        assert_eq!(device.check_health(), Ok(()));
        card.remove();
        assert!(matches!(
            device.create_pd(),
            Err(Error::DeviceRemoved { .. })
        ));
        Ok(())
    })
}

#[test]
fn a_health_check_leaves_events_readable() -> Outcome {
    on_embedded_card(|rig| {
        let device = &rig.a.device;
        rig.a.card().inject(Fault::LinkDown)?;
        device.check_health()?;
        assert!(is_readable(device, Duration::ZERO));
        assert_eq!(
            device.next_event()?,
            Some(AsyncEvent::PortDown(PortNumber::FIRST))
        );
        assert_eq!(device.next_event()?, None);
        assert!(!is_readable(device, Duration::ZERO));
        Ok(())
    })
}
