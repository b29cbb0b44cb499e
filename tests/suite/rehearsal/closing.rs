//! What a close says about the messages before it, and coming back after a crash.

use std::time::Duration;

use mlx5_direct::cm::{self, Options};
use mlx5_direct::sim::{Fault, Impairment};
use mlx5_direct::{Cause, Error};

use super::{cause, connection, listen, stepped};
use crate::harness::{Outcome, filled};

#[test]
fn a_close_succeeds_when_the_peer_closes_on_receiving_the_last_message() -> Outcome {
    (0..16).try_for_each(|seed| {
        stepped(seed, |rig, fabric| {
            let (mut server, mut client) = connection(rig, &mut listen(rig)?)?;
            let buffer = filled(&mut rig.a.pd.create_pool(1, 64)?, b"");
            server.receiver().recv(1, buffer)?;
            client.sender().send_inline(2, b"bye")?;
            while server.poll().is_none() {
                assert!(fabric.step());
            }
            server.close()?;
            client.wait_event()?;
            Ok(client.close()?)
        })
    })
}

#[test]
fn no_close_succeeds_once_a_message_is_known_to_be_lost() -> Outcome {
    for is_polled_first in [false, true] {
        stepped(1, |rig, _| {
            let (_server, mut client) = connection(rig, &mut listen(rig)?)?;
            (rig.a.card()).impair_paths_with(rig.b.card(), Impairment::partition());
            client.sender().send_inline(7, b"lost")?;
            if is_polled_first {
                assert_eq!(cause(&client.wait()?), Some(Cause::RetriesExhausted));
            }
            for _ in 0..2 {
                let closed = client.close();
                assert!(
                    matches!(closed, Err(Error::Failed(it)) if it.id == 7),
                    "{closed:?}"
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_pause_after_a_stale_rejection_goes_by_the_fabrics_clock() -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    for is_awaited in [false, true] {
        stepped(1, |rig, fabric| {
            let (_stale, client) = connection(rig, &mut listen(rig)?)?;
            let number = client.qp().number();
            rig.b.card().inject(Fault::LinkDown)?;
            drop(client);
            rig.b.card().inject(Fault::LinkUp)?;
            fabric.set_next_qp_number(number.get())?;

            // The second try finds no listener, which takes no time.
            let (nobody, options) = ((rig.a.card().ipv4(), 7471), Options::on(&rig.b.pd));
            let start = fabric.now();
            let refused = match is_awaited {
                true => runtime.block_on(cm::connect_async(nobody, &options)),
                false => cm::connect_with(nobody, &options),
            };
            assert!(matches!(refused, Err(Error::NoListener { .. })));
            assert!(fabric.now() - start >= Duration::from_millis(5));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_privileged_port_is_named_as_the_cause() -> Outcome {
    stepped(1, |rig, _| {
        let address = (rig.a.card().ipv4(), 80);
        let error = cm::Listener::bind_with(address, &Options::on(&rig.a.pd)).unwrap_err();
        assert!(error.to_string().contains("below 1024"), "{error}");
        Ok(())
    })
}
