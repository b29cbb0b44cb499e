//! Connects and disconnects many times, in a process of its own so that descriptors can be counted.
//!
//! With `MLX5_TEST_DEVICE` set this is the VM's test: it needs root and `rdma`, and connects from
//! the second card's network namespace. `MLX5_TEST_CYCLES` replaces the count of 1,000.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use mlx5_direct::cm::{self, Listener, Options};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Device, Error};
use nix::sched::{CloneFlags, setns};

const PATIENCE: Duration = Duration::from_secs(60);

fn serve(listener: &mut Listener, options: &Options) -> Result<()> {
    let mut connection = listener.request_timeout(PATIENCE)?.prepare(options)?;
    let buffer = connection
        .pd()
        .create_pool(1, 64)?
        .take()
        .context("a buffer")?;
    connection.receiver().recv(0, buffer)?;
    connection.establish()?;
    ensure!(connection.wait_timeout(PATIENCE)?.data() == b"cycle");
    ensure!(matches!(
        connection.wait_timeout(PATIENCE),
        Err(Error::Disconnected { .. })
    ));
    Ok(())
}

fn visit(address: SocketAddr, options: &Options, says_goodbye: bool) -> Result<()> {
    let mut connection = cm::connect_with(address, options)?;
    connection.sender().send_inline(0, b"cycle")?;
    connection.wait_timeout(PATIENCE)?.status()?;
    if says_goodbye {
        connection.disconnect()?;
    }
    Ok(())
}

/// Checks that the cycles change neither the process's descriptors nor what `objects` reports.
fn cycle(
    server: &Device,
    client: &Device,
    namespace: Option<&File>,
    objects: impl Fn() -> Result<String>,
) -> Result<()> {
    let options = |device: &Device| anyhow::Ok(Options::on(&device.create_pd()?).timeout(PATIENCE));
    let (server, client) = (options(server)?, options(client)?);
    let mut listener = Listener::bind_with("192.0.2.1:0", &server)?;
    let address = listener.local_addr();
    let mut run = |cycles: u32| {
        thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                namespace
                    .map(|namespace| setns(namespace, CloneFlags::CLONE_NEWNET))
                    .transpose()?;
                (0..cycles).try_for_each(|cycle| visit(address, &client, cycle % 2 == 0))
            });
            let served = (0..cycles).try_for_each(|_| serve(&mut listener, &server));
            visitor.join().expect("no panic").and(served)
        })?;
        anyhow::Ok((fs::read_dir("/proc/self/fd")?.count(), objects()?))
    };
    // The first QP makes each device allocate a UAR, which it keeps.
    let before = run(1)?;
    assert_eq!(
        run(env::var("MLX5_TEST_CYCLES").map_or(Ok(1000), |count| count.trim().parse())?)?,
        before
    );
    Ok(())
}

#[test]
fn connecting_and_disconnecting_leaves_nothing_behind() -> Result<()> {
    let Ok(name) = env::var("MLX5_TEST_DEVICE") else {
        let fabric = Fabric::new();
        let [server, client] =
            [(); 2].map(|()| Device::open_sim(&fabric.add_card(Profile::roce())));
        return cycle(&server?, &client?, None, || {
            Ok(format!("{:?}", fabric.live_objects()))
        });
    };
    let peer = Device::open(&env::var("MLX5_TEST_PEER_DEVICE")?)?;
    cycle(
        &Device::open(&name)?,
        &peer,
        Some(&File::open("/run/netns/peer")?),
        || {
            let counts = Command::new("rdma").args(["resource", "show"]).output()?;
            let counts = String::from_utf8(counts.stdout)?;
            ensure!(
                counts.contains("cm_id"),
                "`rdma resource show` printed {counts:?}"
            );
            Ok(counts)
        },
    )
}
