//! No client holds up another.

use std::time::Duration;

use mlx5_direct::cm::{RejectReason, State};
use mlx5_direct::sim::Fault;
use mlx5_direct::tagged::TagOptions;
use mlx5_direct::{Error, QpOptions};

use super::asynchronous::run;
use super::*;
use crate::harness::on_embedded_card;

/// A listener that would wait for a silent client for longer than the test waits for anything.
fn patient_listener(net: &Net<'_>) -> Result<Listener> {
    let options = net.server_options().timeout(10 * PATIENCE);
    Ok(Listener::bind_with((net.server_ip, 0), &options)?)
}

#[test]
fn silent_clients_do_not_hold_up_a_healthy_one() -> Outcome {
    on_any_net(|net| {
        let (mut listener, options) = (patient_listener(net)?, net.client_options());
        let address = listener.local_addr();
        let mut silent = (0..20)
            .map(|_| net.knock(address))
            .collect::<Result<Vec<_>>>()?;
        let (server, client) = both(
            || listener.accept_timeout(PATIENCE),
            || cm::connect_with(address, &options),
        );
        assert_eq!(server?.peer_addr(), client?.local_addr());
        let (server, client) = run(async {
            Ok(tokio::try_join!(
                listener.accept_async(),
                cm::connect_async(address, &options)
            )?)
        })?;
        assert_eq!(server.peer_addr(), client.local_addr());

        // They were only slow.
        for client in silent.iter_mut().rev() {
            client.establish()?;
            deliver(client, &mut listener.accept_timeout(PATIENCE)?, b"late")?;
        }
        Ok(())
    })
}

#[test]
fn a_silent_client_is_dropped_in_time_and_gives_its_room_back() -> Outcome {
    on_any_net(|net| {
        let queues = QpOptions::default();
        let cq = net.server.device.create_cq(queues.send_cq_capacity())?;
        let options = net
            .server_options()
            .send_cq(&cq)
            .timeout(Duration::from_millis(20));
        let mut listener = Listener::bind_with((net.server_ip, 0), &options)?;
        let (room, mut silent) = (cq.unreserved(), net.knock(listener.local_addr())?);
        // The first call starts the handshake, so a slow start takes nothing from the second's time.
        assert!(is_readable(&listener, PATIENCE));
        for time in [Duration::ZERO, Duration::from_millis(300)] {
            let nobody = listener.accept_timeout(time);
            assert!(matches!(nobody, Err(Error::TimedOut { .. })));
        }
        assert_eq!(cq.unreserved(), room);
        while silent.wait_event().is_ok() {}
        assert_eq!(silent.state(), State::Closed);
        Ok(())
    })
}

#[test]
fn no_more_handshakes_overlap_than_the_backlog() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let options = net.server_options().backlog(4);
        let mut listener = Listener::bind_with((net.server_ip, 0), &options)?;
        let address = listener.local_addr();
        let _silent = (0..10)
            .map(|_| net.knock(address))
            .collect::<Result<Vec<_>>>()?;
        let (server, client) = both(
            || listener.accept_timeout(PATIENCE),
            || cm::connect_with(address, &net.client_options()),
        );
        assert_eq!(rig.a.card().qps().len(), 4);
        deliver(&mut client?, &mut server?, b"not crowded out")
    })
}

#[test]
fn a_client_that_comes_back_with_the_same_qp_number_gets_in() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        // The server never hears that the client went.
        let vanish = |client: Connection| {
            let number = client.qp().number();
            rig.b.card().inject(Fault::LinkDown)?;
            drop(client);
            rig.b.card().inject(Fault::LinkUp)?;
            anyhow::Ok(rig.b.card().fabric().set_next_qp_number(number.get())?)
        };
        let (_stale, client) = net.pair()?;
        vanish(client)?;
        let listener = net.listen()?;
        let once = net.knock(listener.local_addr())?.establish();
        let reason = RejectReason::StaleConnection;
        assert!(
            matches!(once, Err(Error::Rejected { reason: it, .. }) if it == reason),
            "{once:?}"
        );

        let (mut stale, client) = net.pair()?;
        vanish(client)?;
        let (mut server, mut client) = net.pair()?;
        deliver(&mut client, &mut server, b"back again")?;
        let ended = stale.wait_timeout(PATIENCE);
        assert!(matches!(ended, Err(Error::Disconnected { .. })));
        Ok(())
    })
}

#[test]
fn a_silent_client_gives_up_the_last_room_in_a_shared_cq() -> Outcome {
    on_any_net(|net| {
        let cq = net
            .server
            .device
            .create_cq(QpOptions::default().send_cq_capacity())?;
        let options = net.server_options().send_cq(&cq).timeout(10 * PATIENCE);
        let mut listener = Listener::bind_with((net.server_ip, 0), &options)?;
        let address = listener.local_addr();
        let _silent = (0..4)
            .map(|_| net.knock(address))
            .collect::<Result<Vec<_>>>()?;
        let (server, client) = both(
            || listener.accept_timeout(PATIENCE),
            || cm::connect_with(address, &net.client_options()),
        );
        assert_eq!(server?.peer_addr(), client?.local_addr());
        Ok(())
    })
}

#[test]
fn a_tag_link_that_is_kept_does_not_hold_a_removed_peers_room() -> Outcome {
    on_any_net(|net| {
        let (listener, options) = (net.listen()?, net.client_options());
        let one_peer = TagOptions::default().peers(1).send_depth(1024);
        let mut endpoint = net.client.pd.create_tag_endpoint(&one_peer)?;
        let mut kept = Vec::new();
        for _ in 0..6 {
            let route = cm::Route::resolve(listener.local_addr(), &options)?;
            let link = route.start_tagged(&mut endpoint, &options)?;
            endpoint.remove_peer(link.peer())?;
            kept.push(link);
        }
        Ok(())
    })
}
