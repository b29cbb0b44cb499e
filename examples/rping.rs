//! An RDMA ping that talks to rdma-core's `rping`, as client or as server.
//!
//! For each ping the client names a source, which the server reads, and then a sink, to which
//! the server writes the text back. The server follows each with a message.
//!
//! ```sh
//! cargo run --example rping -- -s -a 192.0.2.1
//! rping -c -a 192.0.2.1 -C 10 -V
//! ```

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Parser, value_parser};
use mlx5_direct::cm::{self, Connection};
use mlx5_direct::{Access, Buffer, Error, Op, Pool, RemoteKey, RemoteSlice};

const MAX_SIZE: u16 = u16::MAX;
/// An address, a key and a length, each big-endian.
const MESSAGE: usize = 16;

#[derive(Parser)]
#[command(group(ArgGroup::new("side").required(true)))]
struct Args {
    /// Be the server, for one client
    #[arg(short, group = "side")]
    server: bool,
    /// Be the client
    #[arg(short, group = "side", requires = "address")]
    client: bool,
    /// The server's address [default: all of its IPv4 addresses]
    #[arg(short)]
    address: Option<String>,
    /// The server's port
    #[arg(short, default_value_t = 7174)]
    port: u16,
    /// How many pings the client sends [default: no end]
    #[arg(short = 'C', default_value_t = 0, hide_default_value = true)]
    count: u64,
    /// The bytes in each ping
    #[arg(short = 'S', default_value_t = 64, value_parser = value_parser!(u16).range(32..))]
    size: u16,
    /// Check that each echo equals its ping
    #[arg(short = 'V')]
    validate: bool,
    /// Print each ping
    #[arg(short)]
    verbose: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let anywhere = IpAddr::from(Ipv4Addr::UNSPECIFIED).to_string();
    let host = args
        .address
        .as_deref()
        .unwrap_or(&anywhere)
        .trim()
        .trim_matches(['[', ']']);
    if args.server {
        let mut listener = cm::Listener::bind((host, args.port))?;
        serve(listener.accept()?, &args)
    } else {
        let options = cm::Options::default().access(Access::REMOTE_READ | Access::REMOTE_WRITE);
        ping(cm::connect_with((host, args.port), &options)?, &args)
    }
}

fn ping(mut connection: Connection, args: &Args) -> Result<()> {
    let size = usize::from(args.size);
    let mut messages = connection.pd().create_pool(1, MESSAGE)?;
    let source = connection.pd().create_region(size, Access::REMOTE_READ)?;
    let sink = connection.pd().create_region(size, Access::REMOTE_WRITE)?;
    let mut echo = vec![0; size];
    for number in (0..).take_while(|&number| args.count == 0 || number < args.count) {
        // The server echoes up to the first zero byte.
        let letters = (b'a'..=b'z').cycle().skip((number % 26) as usize);
        let label = format!("rdma-ping-{number}: ").into_bytes();
        let text: Vec<u8> = label
            .into_iter()
            .chain(letters)
            .take(size - 1)
            .chain([0])
            .collect();
        source.write_at(0, &text)?;
        for region in [&source, &sink] {
            connection.receiver().recv(0, take(&mut messages)?)?;
            connection
                .sender()
                .send_inline(0, &describe(region.remote()))?;
            finish(&mut connection, Op::Receive)?;
        }
        sink.read_at(0, &mut echo)?;
        ensure!(
            !args.validate || echo == text,
            "the echo of ping {number} differs from it"
        );
        if args.verbose {
            println!("ping data: {}", echo[..size - 1].escape_ascii());
        }
    }
    println!("{} pings answered", args.count);
    Ok(connection.disconnect()?)
}

fn serve(mut connection: Connection, args: &Args) -> Result<()> {
    let mut messages = connection.pd().create_pool(1, MESSAGE)?;
    let mut texts = connection.pd().create_pool(1, MAX_SIZE.into())?;
    connection.receiver().recv(0, take(&mut messages)?)?;
    let mut served = 0u64;
    let mut serve_one = |connection: &mut Connection| -> Result<()> {
        let source = parse(&finish(connection, Op::Receive)?)?;
        let mut text = take(&mut texts)?;
        text.set_len(source.len() as usize)?;
        connection.sender().read(0, text, source)?;
        let mut text = finish(connection, Op::Read)?;
        let end = text
            .iter()
            .position(|&byte| byte == 0)
            .context("a ping has no end")?;
        if args.verbose {
            println!("server ping data: {}", text[..end].escape_ascii());
        }
        text.set_len(end + 1)?;
        go_ahead(connection, &mut messages)?;

        let sink = parse(&finish(connection, Op::Receive)?)?;
        connection.sender().write(0, text, sink)?;
        finish(connection, Op::Write)?;
        served += 1;
        go_ahead(connection, &mut messages)
    };
    let end = loop {
        if let Err(error) = serve_one(&mut connection) {
            break error;
        }
    };
    // A client ends the run by going away, which flushes or fails whatever was outstanding.
    if !matches!(
        end.downcast_ref(),
        Some(Error::Disconnected { .. } | Error::Failed(_))
    ) {
        return Err(end);
    }
    while connection.wait().is_ok() {}
    ensure!(
        messages.available() + texts.available() == 2,
        "a buffer did not come back"
    );
    println!("served {served} pings, then: {end}");
    Ok(())
}

fn take(pool: &mut Pool) -> Result<Buffer> {
    pool.take().context("the pool is empty")
}

/// Makes room for the client's next message, and asks for it.
fn go_ahead(connection: &mut Connection, messages: &mut Pool) -> Result<()> {
    connection.receiver().recv(0, take(messages)?)?;
    Ok(connection.sender().send_inline(0, &[0; MESSAGE])?)
}

/// Waits for the one outstanding request of that kind, and returns its buffer.
fn finish(connection: &mut Connection, op: Op) -> Result<Buffer> {
    loop {
        let done = connection.wait()?;
        if let Err(failure) = done.status() {
            // A flush does not say why, but the connection knows if it has lost its peer's host.
            return Err(match connection.check_health() {
                Err(lost @ Error::Unreachable { .. }) => lost.into(),
                _ => Error::from(failure).into(),
            });
        }
        if done.op() == op {
            return done.into_buffer().context("a request lost its buffer");
        }
    }
}

fn describe(slice: RemoteSlice) -> [u8; MESSAGE] {
    let words = u128::from(slice.address()) << 64 | u128::from(slice.key().get()) << 32;
    (words | u128::from(slice.len())).to_be_bytes()
}

fn parse(message: &[u8]) -> Result<RemoteSlice> {
    let words = u128::from_be_bytes(
        message
            .try_into()
            .context("a message has the wrong length")?,
    );
    let key = RemoteKey::new((words >> 32) as u32);
    Ok(RemoteSlice::new(
        (words >> 64) as u64,
        u64::from(words as u32),
        key,
    ))
}
