//! An engine's worst day, on a stepped fabric and in one thread.

mod clock;
mod closing;
mod mid_message;
mod paths;

use mlx5_direct::Cause;
use mlx5_direct::Completion;
use mlx5_direct::cm::{self, Connection, Listener, Options};
use mlx5_direct::sim::{Fabric, Profile};

use crate::harness::{Outcome, PATIENCE, Rig, on_fabric};

/// Runs `test` on two RoCE cards, whose MTU is 1,024 bytes.
fn stepped(seed: u64, test: impl FnOnce(&Rig, &Fabric) -> Outcome) -> Outcome {
    let (fabric, profile) = (Fabric::stepped(seed), Profile::roce().tag_matching(true));
    on_fabric(fabric.clone(), profile, |rig| test(rig, &fabric))
}

fn cause(done: &Completion) -> Option<Cause> {
    done.status().err().map(|failure| failure.cause)
}

fn listen(rig: &Rig) -> mlx5_direct::Result<Listener> {
    Listener::bind_with((rig.a.card().ipv4(), 0), &Options::on(&rig.a.pd))
}

/// The server's end, on the first card, and the client's.
fn connection(rig: &Rig, listener: &mut Listener) -> anyhow::Result<(Connection, Connection)> {
    let options = Options::on(&rig.b.pd);
    let mut client = cm::Route::resolve(listener.local_addr(), &options)?.prepare(&options)?;
    client.start()?;
    let mut server = listener
        .request_timeout(PATIENCE)?
        .prepare(&Options::on(&rig.a.pd))?;
    server.start()?;
    client.establish()?;
    server.establish()?;
    Ok((server, client))
}
