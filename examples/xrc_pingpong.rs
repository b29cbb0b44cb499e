//! A ping-pong over XRC. It talks to rdma-core's `ibv_xsrq_pingpong`, as client or as server.
//!
//! An XRC connection runs one way, so each side has an initiator that sends, a target that the
//! other's initiator is connected to, and a shared receive queue that each message names. The
//! server sends first, and the client sends each message back.
//!
//! ```sh
//! cargo run --example xrc_pingpong -- -d mlx5_0
//! ibv_xsrq_pingpong -d mlx5_0 192.0.2.1
//! ```

#![forbid(unsafe_code)]

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use mlx5_direct::{
    ConnectOptions, Device, Endpoint, Gid, GidChoice, GidIndex, Lid, Mtu, Psn, QpNumber, QpOptions,
    QpType, Request, SrqNumber, SrqOptions,
};

const PATIENCE: Duration = Duration::from_secs(60);
const END: &[u8; 4] = b"END\0";

#[derive(Parser)]
struct Args {
    /// The card
    #[arg(short)]
    device: String,
    /// The server's TCP port
    #[arg(short, default_value_t = 18515)]
    port: u16,
    /// The index of the local GID, which RoCE needs on both sides
    #[arg(short)]
    gid_index: Option<u8>,
    /// How many round trips
    #[arg(short = 'n', default_value_t = 5)]
    count: u64,
    /// The bytes in each message
    #[arg(short, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// The server's address [default: be the server]
    server: Option<String>,
}

/// What each side tells the other.
struct Address {
    target: Endpoint,
    initiator: Endpoint,
    srq: SrqNumber,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::open(&args.device)?;
    // `ibv_xsrq_pingpong` has one sequence number for both queue pairs, and this MTU by default.
    let connection = ConnectOptions {
        psn: Some(Psn::random()),
        mtu: Some(Mtu::Bytes1024),
        gid: args
            .gid_index
            .map_or(GidChoice::Auto, |it| GidChoice::Index(GidIndex::new(it))),
        always_route: args.gid_index.is_some(),
        ..ConnectOptions::default()
    };
    let (pd, domain) = (device.create_pd()?, device.create_xrc_domain()?);
    let (mut sent, mut received) = (device.create_cq(1)?, device.create_cq(1)?);
    let mut srq = pd.create_xrc_srq(&domain, &SrqOptions::new(1), &received)?;
    let target = domain.create_target(&connection)?;
    let options = QpOptions::new(QpType::XrcInitiator).send_depth(1);
    let mut initiator = pd.create_qp(&options.connection(connection), &sent, &sent)?;
    let mut pool = pd.create_pool(2, args.size as usize)?;
    let mut buffer = || pool.take().context("no free buffer");
    srq.recv(0, buffer()?)?;

    let ours = Address {
        target: target.endpoint()?,
        initiator: initiator.endpoint()?,
        srq: srq.number(),
    };
    let text = ours.encode(args.gid_index.is_some() || ours.target.lid == Lid::new(0));
    let mut socket = match &args.server {
        Some(host) => TcpStream::connect((host.trim().trim_matches(['[', ']']), args.port))?,
        None => {
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, args.port))?
                .accept()?
                .0
        }
    };
    socket.write_all(text.as_bytes())?;
    let theirs = Address::read(&mut socket, &ours.target)?;
    target.connect(&theirs.initiator)?;
    initiator.connect(&theirs.target)?;

    let mut send = |message| -> Result<()> {
        initiator
            .sender()
            .post(Request::send(0, message).to_srq(theirs.srq))?;
        Ok(sent.wait_timeout(PATIENCE)?.status()?)
    };
    for round in 0..args.count {
        let pattern = || (0..args.size).map(|at| (round as u32 + at + at / 251) as u8);
        if args.server.is_none() {
            let mut ping = buffer()?;
            ping.iter_mut()
                .zip(pattern())
                .for_each(|(to, byte)| *to = byte);
            send(ping)?;
        }
        let done = received.wait_timeout(PATIENCE)?;
        done.status()?;
        let message = done.into_buffer().context("a receive without its buffer")?;
        srq.recv(0, buffer()?)?;
        if args.server.is_some() {
            send(message)?;
        } else {
            ensure!(
                message.iter().copied().eq(pattern()),
                "message {round} came back changed"
            );
        }
    }

    // Neither side's target may go before the other has had its last acknowledgement.
    socket.write_all(END)?;
    socket.read_exact(&mut [0; END.len()])?;
    println!("{} round trips of {} bytes", args.count, args.size);
    Ok(())
}

impl Address {
    /// `LID:TARGET:INITIATOR:PSN:SRQ:GID` in hexadecimal, and a NUL. A zero GID asks for no routing.
    fn encode(&self, routed: bool) -> String {
        let Endpoint {
            lid, qp, psn, gid, ..
        } = self.target;
        let gid = if routed {
            u128::from_be_bytes(gid.octets())
        } else {
            0
        };
        let [target, initiator, psn, srq] =
            [qp.get(), self.initiator.qp.get(), psn.get(), self.srq.get()];
        format!(
            "{:04x}:{target:06x}:{initiator:06x}:{psn:06x}:{srq:06x}:{gid:032x}\0",
            lid.get()
        )
    }

    fn read(socket: &mut TcpStream, local: &Endpoint) -> Result<Self> {
        let mut text = [0; 66];
        socket
            .read_exact(&mut text)
            .context("the peer sent no address")?;
        let fields = str::from_utf8(&text[..65])?.split(':');
        let fields = fields.map(|field| u128::from_str_radix(field, 16));
        let [lid, target, initiator, psn, srq, gid] = fields.collect::<Result<Vec<_>, _>>()?[..]
        else {
            bail!("the peer's address is malformed");
        };
        let target = Endpoint {
            qp: QpNumber::new(target.try_into()?),
            psn: Psn::new(psn.try_into()?),
            lid: Lid::new(lid.try_into()?),
            gid: Gid::new(gid.to_be_bytes()),
            mtu: local.mtu,
            read_depth: 1,
        };
        let qp = QpNumber::new(initiator.try_into()?);
        Ok(Self {
            target,
            initiator: Endpoint { qp, ..target },
            srq: SrqNumber::new(srq.try_into()?),
        })
    }
}
