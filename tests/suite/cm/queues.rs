//! The CQs that a connection makes when the caller gives none.

use mlx5_direct::{CompletionQueue, Error, QpOptions, Srq, SrqOptions};

use super::*;
use crate::harness::{filled, next, on_embedded_card};

const SRQ_DEPTH: u32 = 300;

/// What the caller gives, in one of the eight combinations.
struct Given {
    send_cq: Option<CompletionQueue>,
    receive_cq: Option<CompletionQueue>,
    srq: Option<Srq>,
    options: Options,
}

impl Given {
    fn each(host: &Host) -> impl Iterator<Item = Result<Self>> {
        (0..8).map(|bits| {
            let cq = |bit: u32| {
                (bits & bit != 0)
                    .then(|| host.device.create_cq(1000))
                    .transpose()
            };
            let srq = (bits & 4 != 0)
                .then(|| host.pd.create_srq(&SrqOptions::new(SRQ_DEPTH)))
                .transpose()?;
            let (send_cq, receive_cq) = (cq(1)?, cq(2)?);
            let mut options = Options::on(&host.pd).timeout(PATIENCE);
            // The receive depth is granted as 128, and a CQ made for 65 would be too small.
            options.qp = QpOptions::default().send_depth(100).receive_depth(65);
            options.qp.srq = srq.as_ref().map(Srq::handle);
            options.send_cq = send_cq.as_ref().map(CompletionQueue::handle);
            options.receive_cq = receive_cq.as_ref().map(CompletionQueue::handle);
            Ok(Self {
                send_cq,
                receive_cq,
                srq,
                options,
            })
        })
    }

    /// Passes a message each way between `ours`, made from these options, and `theirs`.
    fn exchange(&mut self, ours: &mut Connection, theirs: &mut Connection) -> Outcome {
        assert_eq!(ours.send_cq().is_some(), self.send_cq.is_none());
        assert_eq!(ours.receive_cq().is_some(), self.receive_cq.is_none());
        let buffer = filled(&mut ours.pd().create_pool(1, 64)?, b"");
        match &mut self.srq {
            Some(srq) => srq.recv(1, buffer)?,
            None => ours.receiver().recv(1, buffer)?,
        }
        let buffer = filled(&mut theirs.pd().create_pool(1, 64)?, b"");
        theirs.receiver().recv(2, buffer)?;
        theirs.sender().send_inline(3, b"in")?;
        ours.sender().send_inline(4, b"out")?;
        assert_eq!(
            next(self.receive_cq.as_mut().or(ours.receive_cq()).unwrap()).data(),
            b"in"
        );
        assert_eq!(
            next(self.send_cq.as_mut().or(ours.send_cq()).unwrap()).status(),
            Ok(())
        );
        Ok(())
    }

    fn assert_unused(&mut self) {
        for cq in self.send_cq.iter_mut().chain(&mut self.receive_cq) {
            assert!(cq.poll().is_none());
            assert_eq!(cq.check_health(), Ok(()));
        }
    }
}

#[test]
fn the_missing_cqs_are_made_and_the_callers_serve_again() -> Outcome {
    on_any_net(|net| {
        for given in Given::each(net.client) {
            let mut given = given?;
            let (mut server, mut client) = net.pair_with(&net.server_options(), &given.options)?;
            let receives = given
                .srq
                .as_ref()
                .map_or(client.qp().options().receive_depth, |srq| srq.depth());
            assert!(receives >= if given.srq.is_some() { SRQ_DEPTH } else { 128 });
            assert!(
                client
                    .receive_cq()
                    .is_none_or(|cq| cq.capacity() >= receives)
            );
            assert!(client.send_cq().is_none_or(|cq| cq.capacity() >= 100));
            given.exchange(&mut client, &mut server)?;
            drop((server, client));
            given.assert_unused();
        }
        // The accepting side, with the same options twice.
        for given in Given::each(net.server) {
            let mut given = given?;
            for _ in 0..2 {
                let (mut server, mut client) =
                    net.pair_with(&given.options, &net.client_options())?;
                given.exchange(&mut server, &mut client)?;
            }
        }
        Ok(())
    })
}

/// A whole handshake on one thread, so that its commands come in a fixed order.
fn handshake(
    listener: &mut Listener,
    server: &Options,
    client: &Options,
) -> mlx5_direct::Result<[Connection; 2]> {
    let mut client = cm::Route::resolve(listener.local_addr(), client)?.prepare(client)?;
    client.start()?;
    let mut server = listener.request_timeout(PATIENCE)?.prepare(server)?;
    server.start()?;
    client.establish()?;
    server.establish()?;
    Ok([server, client])
}

#[test]
fn a_failure_at_each_step_leaves_nothing_behind_and_the_options_usable() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let fabric = rig.a.card().fabric();
        for (server, client) in Given::each(net.server).zip(Given::each(net.client)) {
            let (mut server, mut client) = (server?, client?);
            // The first QP makes each device allocate a UAR, which it keeps.
            handshake(&mut net.listen()?, &server.options, &client.options)?;
            let before = fabric.live_objects();
            for nth in 1.. {
                let mut listener = net.listen()?;
                fabric.fail_command(nth, libc::ENOSPC);
                let outcome = handshake(&mut listener, &server.options, &client.options);
                let is_past_the_last = fabric.cancel_failures() > 0;
                if let Err(error) = &outcome {
                    assert!(
                        matches!(
                            error,
                            Error::Kernel {
                                errno: libc::ENOSPC,
                                ..
                            }
                        ),
                        "step {nth}: {error}"
                    );
                }
                if is_past_the_last {
                    assert!(nth > 20 && outcome.is_ok(), "step {nth}");
                    break;
                }
                drop((outcome, listener));
                assert_eq!(fabric.live_objects(), before, "step {nth}");
            }
            server.assert_unused();
            let (mut ours, mut theirs) = net.pair_with(&net.server_options(), &client.options)?;
            client.exchange(&mut theirs, &mut ours)?;
        }
        Ok(())
    })
}

#[test]
fn an_srq_gets_back_the_entries_that_a_dropped_connection_never_polled() -> Outcome {
    on_any_net(|net| {
        let mut srq = net.server.pd.create_srq(&SrqOptions::new(4))?;
        let mut pool = net.server.pd.create_pool(1, 64)?;
        let options = net.server_options().qp(QpOptions::default().srq(&srq));
        let (mut server, mut client) = net.pair_with(&options, &net.client_options())?;
        srq.recv(1, filled(&mut pool, b""))?;
        let cq = server.receive_cq().context("a CQ")?;
        cq.arm(mlx5_direct::Wake::Any)?;
        client.sender().send_inline(2, b"unread")?;
        when_readable(cq, |_| Ok(Some(())))?;
        drop(server);
        assert_eq!((srq.outstanding(), pool.available()), (0, 1));
        Ok(())
    })
}
