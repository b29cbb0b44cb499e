//! Datagram services and multicast groups.

use std::time::Duration;

use mlx5_direct::cm::{DatagramListener, DatagramTarget, Lookup, Membership, RejectReason};
use mlx5_direct::{Error, Inline, QpOptions, QpType, Request};

use super::*;
use crate::harness::{End, expect, pattern};

pub(super) fn datagram_end(host: &Host) -> Result<End> {
    let end = host.end(&cm::datagram_qp_options())?;
    end.qp.activate()?;
    Ok(end)
}

fn send(from: &mut End, target: &DatagramTarget, message: &[u8]) -> Outcome {
    from.qp
        .sender()
        .post(Request::send(1, Inline(message)).to(target))?;
    expect(&mut from.cq, 1).status()?;
    Ok(())
}

fn received(end: &mut End) -> Result<Vec<u8>> {
    Ok(expect(&mut end.cq, 2)
        .datagram()
        .context("a datagram")?
        .payload()
        .to_vec())
}

#[test]
fn a_service_is_found_by_its_address_and_reached() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = (datagram_end(net.server)?, datagram_end(net.client)?);
        let mut listener = DatagramListener::bind((net.server_ip, 0), &net.server_options())?;
        let address = listener.local_addr();
        let (question, answer) = (
            pattern(1, cm::MAX_LOOKUP_DATA),
            pattern(2, cm::MAX_ANSWER_DATA),
        );
        let qp = server.qp.handle();
        let (served, target) = both(
            || {
                let request = listener.request_timeout(PATIENCE)?;
                assert_eq!(request.private_data(), question);
                request.answer(&qp, &answer)
            },
            || cm::lookup(address, &net.client_options().private_data(&question)),
        );
        served?;
        let target = target?;
        assert_eq!(
            (target.qp(), target.private_data()),
            (qp.number(), &answer[..])
        );
        server.post_receive(2);
        send(&mut client, &target, b"found you")?;
        assert_eq!(received(&mut server)?, b"found you");
        Ok(())
    })
}

#[test]
fn a_lookup_tells_a_rejection_from_an_absent_service() -> Outcome {
    on_any_net(|net| {
        let mut listener = DatagramListener::bind((net.server_ip, 0), &net.server_options())?;
        let (peer, private_data) = (listener.local_addr(), pattern(3, cm::MAX_ANSWER_DATA));
        let mut lookup = Lookup::start(peer, &net.client_options())?;
        let (rejected, outcome) = both(
            || when_readable(&mut listener, DatagramListener::try_request)?.reject(&private_data),
            || when_readable(&mut lookup, Lookup::try_finish),
        );
        rejected?;
        assert_eq!(
            outcome.err(),
            Some(Error::Rejected {
                peer,
                reason: RejectReason::Application,
                private_data
            })
        );
        drop(listener);
        assert_eq!(
            cm::lookup(peer, &net.client_options()).err(),
            Some(Error::NoListener { peer })
        );
        Ok(())
    })
}

#[test]
fn a_group_delivers_to_its_members_until_they_leave() -> Outcome {
    on_any_net(|net| {
        let group = IpAddr::from([239, 1, 2, 3]);
        let (mut stays, mut leaves) = (datagram_end(net.server)?, datagram_end(net.server)?);
        let mut sender = datagram_end(net.client)?;
        let _member = Membership::join(group, net.server_ip, &stays.qp)?;
        let mut leaving = Membership::start(group, net.server_ip, &leaves.qp)?;
        when_readable(&mut leaving, |membership| Ok(membership.poll()?.map(drop)))?;
        let sending = Membership::join_to_send(group, net.client_ip, &sender.qp)?;
        let target = sending.target().context("a target")?;

        [&mut stays, &mut leaves]
            .into_iter()
            .for_each(|end| end.post_receive(2));
        send(&mut sender, target, b"to both")?;
        assert_eq!(
            [received(&mut stays)?, received(&mut leaves)?],
            [b"to both"; 2]
        );
        drop(leaving);
        [&mut stays, &mut leaves]
            .into_iter()
            .for_each(|end| end.post_receive(2));
        send(&mut sender, target, b"to one")?;
        assert_eq!(received(&mut stays)?, b"to one");
        assert!(leaves.cq.poll().is_none());
        Ok(())
    })
}

#[test]
fn a_qp_stays_in_a_group_until_its_last_membership_is_dropped() -> Outcome {
    on_any_net(|net| {
        let group = IpAddr::from([239, 1, 2, 5]);
        let (mut member, mut witness) = (datagram_end(net.server)?, datagram_end(net.server)?);
        let mut sender = datagram_end(net.client)?;
        let _witness = Membership::join(group, net.server_ip, &witness.qp)?;
        let sending = Membership::join_to_send(group, net.client_ip, &sender.qp)?;
        let target = sending.target().context("a target")?;
        let mut is_heard = |member: &mut End| {
            member.post_receive(2);
            witness.post_receive(2);
            send(&mut sender, target, b"news")?;
            received(&mut witness)?;
            anyhow::Ok(member.cq.wait_timeout(Duration::from_millis(200)).is_ok())
        };

        // A program joins again in this order once it has lost its membership.
        let first = Membership::join(group, net.server_ip, &member.qp)?;
        let second = Membership::join(group, net.server_ip, &member.qp)?;
        drop(first);
        assert!(is_heard(&mut member)?);
        drop(second);
        assert!(!is_heard(&mut member)?);

        // Nor does a membership undo the caller's own attachment.
        let third = Membership::join(group, net.server_ip, &member.qp)?;
        let path = *third
            .target()
            .context("a target")?
            .address_handle()
            .attributes();
        let gid = path.route.context("a route")?.destination;
        member.qp.attach_multicast(gid, path.lid)?;
        drop(third);
        assert!(is_heard(&mut member)?);
        member.qp.detach_multicast(gid, path.lid)?;
        assert!(!is_heard(&mut member)?);
        Ok(())
    })
}

#[test]
fn a_qp_or_an_address_that_does_not_fit_a_group_is_refused() -> Outcome {
    on_any_net(|net| {
        let (fitting, wrong_key) = (
            datagram_end(net.server)?,
            net.server.end(&QpOptions::new(QpType::Ud))?,
        );
        let group = IpAddr::from([239, 1, 2, 4]);
        for (group, local, end, complaint) in [
            (group, net.server_ip, &wrong_key, "datagram_qp_options"),
            (net.server_ip, net.server_ip, &fitting, "is not multicast"),
            (
                group,
                IpAddr::from([0; 4]),
                &fitting,
                "an address of the card",
            ),
        ] {
            let error = Membership::join(group, local, &end.qp)
                .unwrap_err()
                .to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(())
    })
}
