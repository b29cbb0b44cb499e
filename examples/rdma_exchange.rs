//! Swaps one 16-byte message each way under tokio, with rdma-core's `rdma_server` or `rdma_client`.
//!
//! ```sh
//! cargo run --example rdma_exchange -- server
//! rdma_client -s 192.0.2.1
//! ```

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use mlx5_direct::Op;
use mlx5_direct::cm::{self, Connection};

const GREETING: &[u8; 16] = b"from mlx5-direct";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    Server,
    Client,
}

#[derive(Parser)]
struct Args {
    #[arg(ignore_case = true)]
    side: Side,
    /// The server's address
    #[arg(short, default_value = "0.0.0.0", required_if_eq("side", "client"))]
    server: String,
    /// The server's port
    #[arg(short, default_value_t = 7471)]
    port: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let address = (args.server.trim().trim_matches(['[', ']']), args.port);
    let options = cm::Options::default();
    let mut connection = match args.side {
        Side::Client => cm::connect_async(address, &options).await?,
        // Posting before the handshake spares the first message a retry.
        Side::Server => cm::Listener::bind(address)?
            .request_async()
            .await?
            .prepare(&options)?,
    };
    let buffer = connection.pd().create_pool(1, GREETING.len())?.take();
    connection
        .receiver()
        .recv(0, buffer.context("the pool is empty")?)?;
    connection.establish_async().await?;

    // The client speaks first.
    if args.side == Side::Server {
        finish(&mut connection).await?;
    }
    connection.sender().send_inline(1, GREETING)?;
    finish(&mut connection).await?;
    if args.side == Side::Client {
        finish(&mut connection).await?;
    }
    Ok(connection.disconnect()?)
}

async fn finish(connection: &mut Connection) -> Result<()> {
    let done = connection.wait_async().await?;
    done.status()?;
    if done.op() == Op::Receive {
        println!(
            "received from {}: {}",
            connection.peer_addr(),
            done.data().escape_ascii()
        );
    }
    Ok(())
}
