//! A smoltcp device that carries one TCP session.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};

use arrayvec::ArrayVec;
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{IPV6_HEADER_LEN, Ipv4Packet, Ipv6Packet, TcpPacket};

use super::SessionOptions;
use super::path::{KernelPath, OPERATION, Path};
use super::progress::{Outgoing, Progress};
use crate::ethernet::LINK_HEADERS;
use crate::ethernet::flow::Flow;
use crate::mlx5::payload::Inline;
use crate::mlx5::request::Request;
use crate::types::{Cause, Error, FlowRule, IpMatch, PortMatch, QpType, Result};
use crate::verbs::cq::CompletionQueue;
use crate::verbs::memory::{Buffer, Pool};
use crate::verbs::qp::{QpOptions, Receiver, Sender};
use crate::verbs::{ConnectOptions, Device, Timestamp};

/// Room for the Ethernet, IPv6 and TCP headers of an armed order.
pub(super) const LONGEST_HEADERS: usize = 18 + IPV6_HEADER_LEN + smoltcp::wire::TCP_HEADER_LEN;
/// The least MTU of IPv4 that a host must take.
const LEAST_MTU: usize = 576;

/// When the card sent a segment that had data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendStamp {
    /// How many bytes the stream has up to the segment's end. A retransmission repeats a count.
    pub stream_end: u64,
    /// The card's stamp.
    pub timestamp: Timestamp,
}

/// The sending half, which smoltcp borrows beside a received frame.
#[derive(Debug)]
pub(super) struct Transmitter {
    pub(super) sender: Sender,
    cq: CompletionQueue,
    pool: Pool,
    /// The Ethernet header, and room for a packet after it.
    scratch: Box<[u8]>,
    pub(super) header: ArrayVec<u8, 18>,
    pub(super) progress: Progress,
    stamps: VecDeque<SendStamp>,
    failure: Option<Error>,
}

/// A [`smoltcp::phy::Device`] for one TCP session. [`Session`](super::Session) drives one for you.
///
/// Its medium is IP: it adds and removes the Ethernet header itself, so the stack needs no
/// neighbours, and the kernel goes on answering ARP. The card makes and checks the checksums.
#[derive(Debug)]
pub struct SessionDevice {
    _flow: Flow,
    receiver: Receiver,
    pub(super) cq: CompletionQueue,
    pub(super) transmitter: Transmitter,
    pub(super) kernel: Option<KernelPath>,
    local: SocketAddr,
    remote: SocketAddr,
    path: Path,
    /// Names this device on this path. No two are alike.
    pub(super) generation: u64,
    /// The longest packet that the buffers hold.
    capacity: usize,
    received_at: Option<Timestamp>,
    discards: u64,
}

fn next_generation() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn rule(local: SocketAddr, remote: SocketAddr, path: &Path) -> Result<FlowRule> {
    let ip = match (remote.ip(), local.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => IpMatch::V4 {
            source: Some(from.into()),
            destination: Some(to.into()),
        },
        (IpAddr::V6(from), IpAddr::V6(to)) => IpMatch::V6 {
            source: Some(from.into()),
            destination: Some(to.into()),
        },
        _ => {
            return Err(Error::invalid(
                OPERATION,
                "local",
                "is of another IP version than the peer",
            ));
        }
    };
    Ok(FlowRule {
        vlan: path.vlan.map(Into::into),
        ip: Some(ip),
        ports: Some(PortMatch::Tcp {
            source: Some(remote.port().into()),
            destination: Some(local.port().into()),
        }),
        ..FlowRule::default()
    })
}

/// The TCP segment of a packet that the card has verified or the stack has made.
fn segment(packet: &[u8]) -> Option<TcpPacket<&[u8]>> {
    let payload = match packet.first()? >> 4 {
        4 => Ipv4Packet::new_checked(packet).ok()?.payload(),
        _ => Ipv6Packet::new_checked(packet).ok()?.payload(),
    };
    TcpPacket::new_checked(payload).ok()
}

impl SessionDevice {
    /// Finds the path to `remote` in the kernel's tables, reserves a local port, and steers that
    /// session's frames, and no others, to the device. It needs `CAP_NET_RAW`.
    pub fn open(device: &Device, mut remote: SocketAddr, options: &SessionOptions) -> Result<Self> {
        remote.set_ip(remote.ip().to_canonical());
        let local = options
            .local
            .map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        let is_whole = |it: &SocketAddr| {
            it.port() != 0 && !it.ip().is_unspecified() && !it.ip().is_multicast()
        };
        if !is_whole(&remote) {
            return Err(Error::invalid(
                OPERATION,
                "the peer",
                format!("{remote} is not a host and a port"),
            ));
        }
        if local.is_some_and(|it| it.is_ipv4() != remote.is_ipv4()) {
            return Err(Error::invalid(
                OPERATION,
                "local",
                "is of another IP version than the peer",
            ));
        }
        let (kernel, local, path) = match (options.path, local.filter(is_whole)) {
            (Some(path), Some(local)) => (None, local, path),
            (None, _) if !device.info().is_embedded() => {
                let (kernel, local, path) =
                    KernelPath::resolve(device, local, remote, options.connect_timeout)?;
                (Some(kernel), local, path)
            }
            _ => {
                let reason = "must have `path` and a whole `local` if it has `path`, or if the card is embedded";
                return Err(Error::invalid(OPERATION, "the set of options", reason));
            }
        };
        if path.mtu < LEAST_MTU {
            return Err(Error::invalid(
                OPERATION,
                "the MTU",
                format!("is {}, below {LEAST_MTU}", path.mtu),
            ));
        }
        Error::check_limit(OPERATION, "the MTU", path.mtu as u64, u16::MAX)?;
        if options.depth == 0 {
            return Err(Error::invalid(OPERATION, "depth", "is zero"));
        }
        let qp_options = QpOptions::new(QpType::RawPacket)
            .send_depth(options.depth)
            .receive_depth(options.depth)
            .max_inline(options.max_order.saturating_add(LONGEST_HEADERS as u32))
            .connection(ConnectOptions::default().port(options.port));
        let domain = device.create_pd()?;
        let sends = device.create_cq(qp_options.send_cq_capacity())?;
        let cq = device.create_cq(qp_options.receive_cq_capacity())?;
        let (sender, mut receiver) = domain.create_qp(&qp_options, &sends, &cq)?.split();
        if !device.capabilities().ethernet.checksum {
            return Err(Error::unsupported(
                "a TCP session",
                "the card makes no checksums",
            ));
        }
        sender.activate()?;
        let (granted, frame_len) = (sender.options(), path.mtu + LINK_HEADERS);
        receiver.fill(
            0,
            &mut domain.create_pool(granted.receive_depth as usize, frame_len)?,
        )?;
        Ok(Self {
            _flow: receiver.create_flow(&rule(local, remote, &path)?)?,
            receiver,
            cq,
            transmitter: Transmitter {
                pool: domain.create_pool(granted.send_depth as usize, frame_len)?,
                stamps: VecDeque::with_capacity(granted.send_depth as usize),
                sender,
                cq: sends,
                scratch: vec![0; frame_len].into(),
                header: path.header(remote.ip()),
                progress: Progress::default(),
                failure: None,
            },
            kernel,
            local,
            remote,
            path,
            generation: next_generation(),
            capacity: path.mtu,
            received_at: None,
            discards: 0,
        })
    }

    /// The address and port to connect the stack's socket from.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// The peer.
    pub fn remote(&self) -> SocketAddr {
        self.remote
    }

    /// The path that frames take now. Its MTU never grows past the first.
    pub fn path(&self) -> Path {
        self.path
    }

    /// Sends by another path from now on. smoltcp reads the MTU only when an `Interface` is made.
    pub fn set_path(&mut self, mut path: Path) -> Result<()> {
        path.mtu = path.mtu.clamp(LEAST_MTU, self.capacity);
        if path.vlan != self.path.vlan {
            self._flow = self
                .receiver
                .create_flow(&rule(self.local, self.remote, &path)?)?;
        }
        if path != self.path {
            (self.path, self.generation) = (path, next_generation());
            self.transmitter.header = path.header(self.remote.ip());
        }
        Ok(())
    }

    /// Takes up any change in the kernel's tables. It enters the kernel. The old path stays while
    /// the kernel has no route, which is an error, or lacks the next hop's address.
    pub fn follow(&mut self) -> Result<()> {
        // A forked child would take the parent's news from their netlink socket.
        (self.cq.device().context()).check_not_forked("follow a session's path")?;
        let Some(kernel) = &self.kernel else {
            return Ok(());
        };
        kernel.tables.mark_empty();
        if kernel.tables.get().have_changed()
            && let Some(path) = kernel.look_up(self.receiver.device())?
        {
            self.set_path(path)?;
        }
        Ok(())
    }

    /// The stamp of the oldest segment with data that has been sent and not asked about. Only the
    /// latest [`depth`](field@SessionOptions::depth) are kept.
    pub fn next_send_stamp(&mut self) -> Option<SendStamp> {
        self.transmitter.reap();
        self.transmitter.stamps.pop_front()
    }

    /// The card's stamp on the last segment that brought data.
    pub fn received_at(&self) -> Option<Timestamp> {
        self.received_at
    }

    /// How many frames were thrown away for a bad checksum, their length or their VLAN.
    pub fn discards(&self) -> u64 {
        self.discards
    }

    /// Fails if the device's queues or its card have. It enters the kernel.
    pub fn check_health(&mut self) -> Result<()> {
        if let Err(error) = self
            .cq
            .check_health()
            .and(self.transmitter.cq.check_health())
        {
            self.transmitter.failure.get_or_insert(error);
        }
        self.transmitter.reap();
        self.known_failure()
    }

    #[inline]
    pub(super) fn known_failure(&self) -> Result<()> {
        self.transmitter.failure.clone().map_or(Ok(()), Err)
    }

    /// Where a frame's packet starts, if the frame is tagged as ours are.
    fn packet_start(&self, frame: &[u8]) -> Option<usize> {
        let header = &self.transmitter.header;
        (frame.len() > header.len() && frame[12..14] == header[12..14]).then_some(header.len())
    }
}

impl Transmitter {
    /// Frees the places of the frames that have left, and keeps their stamps.
    pub(super) fn reap(&mut self) {
        while let Some(done) = self.cq.poll() {
            match (done.status(), done.timestamp(), done.id()) {
                (Err(failure), ..) => drop(self.failure.get_or_insert(failure.into())),
                (_, Some(timestamp), stream_end @ 1..) => {
                    if self.stamps.len() == self.stamps.capacity() {
                        self.stamps.pop_front();
                    }
                    self.stamps.push_back(SendStamp {
                        stream_end,
                        timestamp,
                    });
                }
                _ => {}
            }
        }
    }

    fn has_room(&mut self) -> bool {
        if self.sender.room() == 0 {
            self.reap();
        }
        self.sender.room() != 0
    }

    /// Waits a moment for the card to send what it has, since destroying the queue would stop it.
    pub(super) fn finish(&mut self) {
        while self.sender.outstanding() != 0
            && self
                .cq
                .wait_timeout(std::time::Duration::from_secs(1))
                .is_ok()
        {}
    }

    /// Sends the frame in the first `len` bytes of `scratch`.
    fn send(&mut self, mut len: usize) {
        let packet = &mut self.scratch[self.header.len()..len];
        let id = match segment(packet)
            .map(|it| (self.progress.on_outgoing(&it), it.payload().len()))
        {
            None => 0,
            Some((Outgoing::Send { stream_end }, _)) => stream_end,
            Some((Outgoing::Skip, _)) => return,
            Some((Outgoing::OnlyAcknowledge { sequence }, data)) => {
                len -= data;
                let packet = &mut self.scratch[self.header.len()..len];
                let packet_len = packet.len();
                let start = match packet[0] >> 4 {
                    4 => {
                        Ipv4Packet::new_unchecked(&mut *packet).set_total_len(packet_len as u16);
                        smoltcp::wire::IPV4_HEADER_LEN
                    }
                    _ => {
                        Ipv6Packet::new_unchecked(&mut *packet)
                            .set_payload_len((packet_len - IPV6_HEADER_LEN) as u16);
                        IPV6_HEADER_LEN
                    }
                };
                TcpPacket::new_unchecked(&mut packet[start..]).set_seq_number(sequence);
                0
            }
        };
        self.scratch[..self.header.len()].copy_from_slice(&self.header);
        let frame = &self.scratch[..len];
        let posted = if len <= self.sender.options().max_inline as usize {
            self.sender
                .post(Request::frame(id, Inline(frame)).offload_checksums())
                .map_err(Error::from)
        } else if let Some(mut buffer) = self.pool.take() {
            let post = |buffer| {
                self.sender
                    .post(Request::frame(id, buffer).offload_checksums())
            };
            (buffer.set(frame).map_err(Error::from)).and_then(|()| Ok({ post }(buffer)?))
        } else {
            // There is a buffer for each place in the queue, and a token is given only for a free place.
            Err(crate::types::Refusal::Full.into())
        };
        if let Err(error) = posted {
            self.failure.get_or_insert(error);
        }
    }
}

/// A received packet. Dropping it posts its buffer again.
#[derive(Debug)]
pub struct RxToken<'a> {
    receiver: &'a mut Receiver,
    frame: Option<Buffer>,
    packet_start: usize,
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(
            self.frame
                .as_ref()
                .map_or(&[], |frame| &frame[self.packet_start..]),
        )
    }
}

impl Drop for RxToken<'_> {
    fn drop(&mut self) {
        // Only a queue that has failed refuses, and its flushed receives report that.
        drop(
            self.frame
                .take()
                .map(|buffer| self.receiver.recv(0, buffer)),
        );
    }
}

/// A free place in the send queue.
#[derive(Debug)]
pub struct TxToken<'a>(&'a mut Transmitter);

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let start = self.0.header.len();
        let result = write(&mut self.0.scratch[start..start + len]);
        self.0.send(start + len);
        result
    }
}

impl phy::Device for SessionDevice {
    type RxToken<'a> = RxToken<'a>;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, _: Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        // A flood of bad frames must not hold up the stack's timers.
        for _ in 0..self.receiver.options().receive_depth {
            if !self.cq.is_ready() || !self.transmitter.has_room() {
                break;
            }
            let done = self.cq.poll()?;
            if let Err(failure) = done.status()
                && failure.cause != Cause::LocalLength
            {
                self.transmitter.failure.get_or_insert(failure.into());
                continue;
            }
            let is_verified = done.frame().is_some_and(|it| it.is_verified());
            let start = self.packet_start(done.data()).filter(|_| is_verified);
            let Some((packet_start, segment)) =
                start.and_then(|at| Some((at, segment(&done.data()[at..])?)))
            else {
                self.discards += 1;
                drop(
                    done.into_buffer()
                        .map(|buffer| self.receiver.recv(0, buffer)),
                );
                continue;
            };
            self.transmitter.progress.on_incoming(&segment);
            if !segment.payload().is_empty() {
                self.received_at = done.timestamp();
            }
            let token = RxToken {
                receiver: &mut self.receiver,
                frame: done.into_buffer(),
                packet_start,
            };
            return Some((token, TxToken(&mut self.transmitter)));
        }
        None
    }

    fn transmit(&mut self, _: Instant) -> Option<TxToken<'_>> {
        self.transmitter
            .has_room()
            .then_some(TxToken(&mut self.transmitter))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.path.mtu;
        capabilities.checksum.ipv4 = Checksum::None;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}
