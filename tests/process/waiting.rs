//! What a sleep needs of the process.

use std::fs::{self, File};
use std::time::Duration;

use anyhow::Context;
use mlx5_direct::cm::{self, Listener, Options};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Device, Error};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::harness::{Outcome, PATIENCE};
use crate::{alone, in_child};

#[test]
fn a_first_awaited_wait_works_at_the_descriptor_limit() -> Outcome {
    let _alone = alone();
    in_child(|| {
        let card = Fabric::new().add_card(Profile::roce());
        let options = Options::on(&Device::open_sim(&card)?.create_pd()?);
        let mut listener = Listener::bind_with((card.ipv4(), 0), &options)?;
        let mut client = cm::Route::resolve(listener.local_addr(), &options)?.prepare(&options)?;
        client.start()?;
        let mut server = listener.request()?.prepare(&options)?;
        server.start()?;
        client.establish()?;
        let buffer = server.pd().create_pool(1, 64)?.take().context("a buffer")?;
        server.receiver().recv(1, buffer)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;

        let open = fs::read_dir("/proc/self/fd")?.count() as u64;
        setrlimit(
            Resource::RLIMIT_NOFILE,
            open,
            getrlimit(Resource::RLIMIT_NOFILE)?.1,
        )?;
        let _rest = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        runtime.block_on(async {
            assert!(
                timeout(Duration::from_millis(10), server.wait_async())
                    .await
                    .is_err()
            );
            client.sender().send_inline(2, b"still healthy")?;
            assert_eq!(
                timeout(PATIENCE, server.wait_async()).await??.data(),
                b"still healthy"
            );
            client.disconnect()?;
            let ended = timeout(PATIENCE, server.wait_async()).await?;
            assert!(matches!(ended, Err(Error::Disconnected { .. })));
            Ok(())
        })
    })
}
