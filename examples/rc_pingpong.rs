//! A ping-pong over RC queue pairs that are connected by hand. It talks to rdma-core's
//! `ibv_rc_pingpong`, as client or as server, and with `--transport` to `ibv_uc_pingpong` and
//! `ibv_ud_pingpong`.
//!
//! The two sides swap their addresses over TCP. Then the client sends a message and the server
//! sends it back, `-n` times.
//!
//! ```sh
//! cargo run --example rc_pingpong -- -d mlx5_0
//! ibv_rc_pingpong -d mlx5_0 192.0.2.1
//! ```

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use mlx5_direct::{
    Buffer, CompletionQueue, Datagram, Device, Endpoint, Gid, GidChoice, GidIndex, Lid, Mtu, Op,
    Psn, QpNumber, QpOptions, QpType, QueuePair, Recipient, Request,
};

/// `-c` has the first byte of each page be zero.
const PAGE: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, ValueEnum)]
enum Transport {
    Rc,
    Uc,
    Ud,
}

#[derive(Parser)]
struct Args {
    /// The type of the queue pairs
    #[arg(long, default_value = "rc", ignore_case = true)]
    transport: Transport,
    /// The server's TCP port
    #[arg(short, default_value_t = 18515)]
    port: u16,
    /// The card [default: the first]
    #[arg(short)]
    device: Option<String>,
    /// The index of the local GID [default: none on InfiniBand, a routable one on RoCE]
    #[arg(short)]
    gid_index: Option<u8>,
    /// How many round trips
    #[arg(short = 'n', default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    count: u64,
    /// The bytes in each message
    #[arg(short, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// Check each message; give it on both sides
    #[arg(short)]
    check: bool,
    /// The server's address [default: be the server]
    server: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let size = args.size as usize;
    let device = match &args.device {
        Some(name) => Device::open(name)?,
        None => Device::open(
            &Device::list()?
                .first()
                .context("this host has no card")?
                .name,
        )?,
    };

    // A datagram's receive begins with room for its network header.
    let (qp_type, header) = match args.transport {
        Transport::Rc => (QpType::Rc, 0),
        Transport::Uc => (QpType::Uc, 0),
        Transport::Ud => (QpType::Ud, Datagram::HEADER_BYTES),
    };
    let mut options = QpOptions::new(qp_type).send_depth(4).receive_depth(4);
    // `ibv_rc_pingpong` does not negotiate, and this is its default.
    options.connection.mtu = Some(Mtu::Bytes1024);
    if let Some(index) = args.gid_index {
        options.connection.gid = GidChoice::Index(GidIndex::new(index));
        options.connection.always_route = true;
    }
    let pd = device.create_pd()?;
    let mut cq = device.create_cq(options.send_cq_capacity() + options.receive_cq_capacity())?;
    let mut qp = pd.create_qp(&options, &cq, &cq)?;
    let mut pool = pd.create_pool(3, header + size)?;
    let mut buffer = || pool.take().context("no free buffer");
    qp.receiver().recv(0, buffer()?)?;

    // Each side is ready to receive before the other learns that it may send.
    let local = qp.endpoint()?;
    let routed = args.gid_index.is_some() || local.lid == Lid::new(0);
    let ours = encode(&local, routed);
    let recipient;
    if let Some(server) = &args.server {
        let host = server.trim().trim_matches(['[', ']']);
        let mut socket = TcpStream::connect((host, args.port))
            .with_context(|| format!("cannot reach {host}"))?;
        socket.write_all(ours.as_bytes())?;
        recipient = join(&qp, &decode(&mut socket, &local)?)?;
        socket.write_all(b"done\0")?;
    } else {
        let (mut socket, _) = TcpListener::bind((Ipv6Addr::UNSPECIFIED, args.port))?.accept()?;
        recipient = join(&qp, &decode(&mut socket, &local)?)?;
        socket.write_all(ours.as_bytes())?;
        socket.read_exact(&mut [0; 5])?;
    }

    let send = |qp: &mut QueuePair, round, message: Buffer| -> Result<()> {
        let request = Request::send(round, message.part(header..header + size)?);
        match &recipient {
            Some(peer) => qp.sender().post(request.to(peer))?,
            None => qp.sender().post(request)?,
        }
        Ok(())
    };
    let start = Instant::now();
    let mut sending = 0;
    for round in 0..args.count {
        if args.server.is_some() {
            let mut ping = buffer()?;
            ping[header..]
                .iter_mut()
                .enumerate()
                .for_each(|(at, byte)| *byte = pattern(round, at));
            send(&mut qp, round, ping)?;
            sending += 1;
            let pong = receive(&mut cq, &mut sending)?;
            let intact = || {
                pong[header..]
                    .iter()
                    .copied()
                    .eq((0..size).map(|at| pattern(round, at)))
            };
            ensure!(!args.check || intact(), "message {round} came back changed");
            qp.receiver().recv(round + 1, pong)?;
        } else {
            let ping = receive(&mut cq, &mut sending)?;
            let intact = || {
                ping.len() == header + size
                    && ping[header..].iter().step_by(PAGE).all(|&byte| byte == 0)
            };
            ensure!(
                !args.check || intact(),
                "message {round} is not what -c sends"
            );
            qp.receiver().recv(round + 1, buffer()?)?;
            send(&mut qp, round, ping)?;
            sending += 1;
        }
    }
    for _ in 0..sending {
        cq.wait_timeout(PATIENCE)?.status()?;
    }
    let each = start.elapsed().div_f64(args.count as f64);
    println!(
        "{} round trips of {size} bytes, {each:.2?} each",
        args.count
    );
    Ok(())
}

/// Takes the queue pair to RTS. Only UD then has to name its peer in each send.
fn join(qp: &QueuePair, peer: &Endpoint) -> Result<Option<Recipient>> {
    if qp.options().qp_type.is_connected() {
        qp.connect(peer)?;
        return Ok(None);
    }
    qp.activate()?;
    Ok(Some(qp.recipient(peer)?))
}

fn pattern(round: u64, at: usize) -> u8 {
    if at.is_multiple_of(PAGE) {
        0
    } else {
        (round as usize + at + at / 251) as u8
    }
}

/// Waits for a message, and for our own send to end, which puts its buffer back in the pool.
fn receive(cq: &mut CompletionQueue, sending: &mut u32) -> Result<Buffer> {
    let mut message = None;
    while message.is_none() || *sending > 0 {
        let done = cq.wait_timeout(PATIENCE)?;
        done.status()?;
        match done.op() {
            Op::Send => *sending -= 1,
            _ => message = done.into_buffer(),
        }
    }
    message.context("a receive without its buffer")
}

/// `LID:QP:PSN:GID` in hexadecimal, and a NUL. A zero GID asks for no routing header.
fn encode(local: &Endpoint, routed: bool) -> String {
    let gid = if routed {
        u128::from_be_bytes(local.gid.octets())
    } else {
        0
    };
    format!(
        "{:04x}:{:06x}:{:06x}:{gid:032x}\0",
        local.lid.get(),
        local.qp.get(),
        local.psn.get()
    )
}

fn decode(socket: &mut TcpStream, local: &Endpoint) -> Result<Endpoint> {
    let mut text = [0; 52];
    socket
        .read_exact(&mut text)
        .context("the peer sent no address")?;
    let fields: Vec<_> = str::from_utf8(&text[..51])?.split(':').collect();
    let [lid, qp, psn, gid] = fields[..]
        .try_into()
        .context("the peer's address is malformed")?;
    let mut remote = *local;
    remote.lid = Lid::new(u16::from_str_radix(lid, 16)?);
    remote.qp = QpNumber::new(u32::from_str_radix(qp, 16)?);
    remote.psn = Psn::new(u32::from_str_radix(psn, 16)?);
    remote.gid = Gid::new(u128::from_str_radix(gid, 16)?.to_be_bytes());
    remote.read_depth = 1;
    Ok(remote)
}
