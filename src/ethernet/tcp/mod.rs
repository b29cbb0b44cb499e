//! TCP to an exchange, by [`smoltcp`] on a raw packet QP.
//!
//! A [`Session`] is one connection with its stack. To drive smoltcp yourself, take the
//! [`SessionDevice`] under it.

mod device;
mod order;
mod path;
mod progress;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

pub use device::{RxToken, SendStamp, SessionDevice, TxToken};
pub use order::{Fired, Order};
pub use path::Path;
/// The stack, in the version that this crate uses.
pub use smoltcp;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpCidr, TCP_HEADER_LEN};
use zerocopy::FromZeros;

use crate::types::{Error, PortNumber, Result, setters};
use crate::verbs::Device;
use crate::verbs::waiting::{Deadline, Sources, Timebase, Waitable, block};

const HOP_LIMIT: u8 = 64;

/// How to open a [`Session`] or a [`SessionDevice`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    /// The card's port: the first.
    pub port: PortNumber,
    /// The address and port to connect from. The kernel chooses whatever is unspecified or zero.
    pub local: Option<SocketAddr>,
    /// A path to use instead of the kernel's, as an embedded card needs. Give all of `local` with
    /// it. The kernel then reserves no port.
    pub path: Option<Path>,
    /// The frames in each ring: 256.
    pub depth: u32,
    /// The longest armed order: 256 bytes.
    pub max_order: u32,
    /// The size of the send buffer and of the receive buffer: 64 KiB, and at most 1 GiB.
    pub buffer: u32,
    /// How long to wait for the next hop's address, and then for the peer: 10 s.
    pub connect_timeout: Duration,
    /// How long the peer may stay silent before the session fails: 30 s. An idle session probes the
    /// peer after a third of that.
    pub timeout: Duration,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            port: PortNumber::FIRST,
            local: None,
            path: None,
            depth: 256,
            max_order: 256,
            buffer: 64 << 10,
            connect_timeout: Duration::from_secs(10),
            timeout: Duration::from_secs(30),
        }
    }
}

impl SessionOptions {
    setters!(
        port: PortNumber,
        local: Option<SocketAddr>,
        path: Option<Path>,
        depth: u32,
        max_order: u32,
        buffer: u32,
        connect_timeout: Duration,
        timeout: Duration
    );
}

/// One TCP connection that bypasses the kernel. Nothing happens between calls, so [`poll`](Self::poll)
/// or [`wait_timeout`](Self::wait_timeout) often.
///
/// It sends and acknowledges without delay. Dropping it resets the connection, which loses what the
/// peer has not acknowledged: [`close`](Self::close) it first.
pub struct Session {
    device: SessionDevice,
    interface: Interface,
    /// The MTU that `interface` was made with.
    mtu: usize,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    timebase: Timebase,
    /// The bytes that the stack has been given.
    written: u64,
    /// The most data that both the path and the peer take in one segment.
    segment_size: usize,
    max_order: u32,
    failure: Option<Error>,
    /// The room for a send or an order that found too little, and that the caller may be waiting to repeat.
    awaited_room: Option<usize>,
}

fn stack_time(timebase: &Timebase) -> Instant {
    Instant::from_micros(timebase.now().as_micros() as i64)
}

fn interface(device: &mut SessionDevice, now: Instant) -> Interface {
    let mut config = Config::new(HardwareAddress::Ip);
    config.random_seed = RandomState::new().hash_one(());
    let mut interface = Interface::new(config, device, now);
    // With no prefix every peer is on the link, so the stack needs no routes.
    interface.update_ip_addrs(|all| all.extend([IpCidr::new(device.local().ip().into(), 0)]));
    interface
}

fn socket_buffer(len: u32) -> Result<SocketBuffer<'static>> {
    let bytes = u8::new_vec_zeroed(len as usize).map_err(|_| Error::NoMemory {
        operation: path::OPERATION,
        reason: format!("the heap has no room for a `buffer` of {len} bytes in each direction"),
    })?;
    Ok(SocketBuffer::new(bytes))
}

impl Session {
    /// Connects to `remote`, by the route and from the address that the kernel would use. The host's
    /// own ARP and TCP go on working. It needs `CAP_NET_RAW`.
    pub fn connect(device: &Device, remote: SocketAddr, options: &SessionOptions) -> Result<Self> {
        const LARGEST_WINDOW: u32 = 1 << 30;
        const YEARS: Duration = Duration::from_secs(1 << 30);
        Error::check_limit(path::OPERATION, "buffer", options.buffer, LARGEST_WINDOW)?;
        if options.buffer < options.max_order.max(1) {
            return Err(Error::invalid(
                path::OPERATION,
                "buffer",
                "is too small for one order",
            ));
        }
        let timebase = device.context().timebase();
        let mut device = SessionDevice::open(device, remote, options)?;
        let mut interface = interface(&mut device, stack_time(&timebase));
        let mut socket = Socket::new(
            socket_buffer(options.buffer)?,
            socket_buffer(options.buffer)?,
        );
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_hop_limit(Some(HOP_LIMIT));
        (socket.connect(interface.context(), device.remote(), device.local()))
            .map_err(|error| Error::invalid(path::OPERATION, "the peer", error.to_string()))?;
        let mut sockets = SocketSet::new(Vec::new());
        let mut session = Self {
            mtu: device.path().mtu,
            device,
            interface,
            socket: sockets.add(socket),
            sockets,
            timebase,
            written: 0,
            segment_size: 0,
            max_order: options.max_order,
            failure: None,
            awaited_room: None,
        };
        let is_answered =
            |it: &mut Self| !matches!(it.state(), State::SynSent | State::SynReceived);
        match session.run_until(options.connect_timeout, is_answered) {
            Err(Error::Disconnected { peer }) => return Err(Error::NoListener { peer }),
            Err(Error::TimedOut { .. }) => {
                return Err(Error::TimedOut {
                    operation: path::OPERATION,
                });
            }
            other => other?,
        }
        let timeout = options.timeout.min(YEARS);
        session.socket_mut().set_timeout(Some(timeout.into()));
        session
            .socket_mut()
            .set_keep_alive(Some((timeout / 3).into()));
        Ok(session)
    }

    #[inline]
    fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.socket)
    }

    #[inline]
    fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.socket)
    }

    /// Why the session cannot send.
    #[cold]
    fn ending(&self) -> Error {
        let peer = self.device.remote();
        self.failure.clone().unwrap_or(Error::Disconnected { peer })
    }

    /// Runs the stack: takes what has arrived, and sends what is due. It says whether anything moved.
    ///
    /// It enters the kernel only after a retransmission, to [`follow`](Self::follow) a changed path.
    ///
    /// # Errors
    /// [`Error::Disconnected`] once the peer has reset the connection or stayed silent for too long,
    /// or [`Error::Undelivered`] if it had not acknowledged every byte. What arrived can still be read.
    pub fn poll(&mut self) -> Result<bool> {
        if self.failure.is_some() {
            return Err(self.ending());
        }
        let now = stack_time(&self.timebase);
        if self.mtu != self.device.path().mtu {
            (self.interface, self.mtu) = (interface(&mut self.device, now), self.device.path().mtu);
        }
        let Self {
            interface,
            device,
            sockets,
            ..
        } = self;
        // The stack must count fired bytes as sent before it answers anything.
        let progress = &device.transmitter.progress;
        if progress.sent_by_stack < progress.sent {
            while interface.poll_egress(now, device, sockets) != PollResult::None {}
        }
        let was = self.state();
        let moved = self
            .interface
            .poll(now, &mut self.device, &mut self.sockets)
            != PollResult::None;
        self.device.transmitter.reap();
        let ip_header = if self.device.remote().is_ipv4() {
            IPV4_HEADER_LEN
        } else {
            IPV6_HEADER_LEN
        };
        let progress = &mut self.device.transmitter.progress;
        self.segment_size = progress
            .peer_segment_size
            .min(self.mtu - ip_header - TCP_HEADER_LEN);
        if std::mem::take(&mut progress.has_retransmitted) {
            self.look_for_trouble();
        }
        self.failure = self
            .device
            .known_failure()
            .err()
            .or_else(|| self.abrupt_end(was));
        self.failure.clone().map_or(Ok(moved), Err)
    }

    /// The error for a socket that has just closed without both sides' consent.
    fn abrupt_end(&self, was: State) -> Option<Error> {
        let (peer, lost) = (self.device.remote(), self.unacknowledged());
        match (was, self.state(), lost) {
            (State::Closed, ..) | (State::LastAck | State::TimeWait, _, 0) => None,
            (_, State::Closed, 0) => Some(Error::Disconnected { peer }),
            (_, State::Closed, _) => Some(Error::Undelivered {
                reason: format!("the session with {peer} ended with {lost} bytes unacknowledged"),
            }),
            _ => None,
        }
    }

    /// A retransmission may mean that the next hop has moved, or that the card has gone.
    #[cold]
    fn look_for_trouble(&mut self) {
        // The device remembers its failure, as it does in a forked child.
        if self.device.check_health().is_err() {
            return;
        }
        // A missing route may come back before the time-out.
        drop(self.device.kernel.as_ref().map(path::KernelPath::solicit));
        drop(self.follow());
    }

    /// Takes up any change of the route, the MAC addresses, the VLAN or the MTU, before it costs a
    /// retransmission. It enters the kernel, so call it when idle. A wait does so by itself.
    pub fn follow(&mut self) -> Result<()> {
        self.device.follow()
    }

    /// Sends by another path, for a session whose [`path`](field@SessionOptions::path) was given.
    pub fn set_path(&mut self, path: Path) -> Result<()> {
        self.device.set_path(path)
    }

    /// Adds as much of `bytes` to the stream as the send buffer has room for, sends what it can, and
    /// says how much it took. If that is not all, a [wait](Self::wait_timeout) ends once there is room.
    pub fn send(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.failure.is_some() {
            return Err(self.ending());
        }
        let taken = self
            .socket_mut()
            .send_slice(bytes)
            .map_err(|_| self.ending())?;
        self.note_written(taken);
        if taken < bytes.len() {
            self.awaited_room.get_or_insert(1);
        }
        // The bytes are taken, so a failure is for the next call to report.
        drop(self.poll());
        Ok(taken)
    }

    /// Moves bytes that polls have received into `buffer`, and says how many. It fails once they
    /// have all been read and the peer will send no more.
    pub fn recv(&mut self, buffer: &mut [u8]) -> Result<usize> {
        match self.socket_mut().recv_slice(buffer) {
            Ok(0) if self.failure.is_some() => Err(self.ending()),
            other => other.map_err(|_| self.ending()),
        }
    }

    /// How many bytes [`recv`](Self::recv) has to give.
    pub fn available(&self) -> usize {
        self.socket().recv_queue()
    }

    /// How many bytes have been sent or fired in all. A [`SendStamp`] names a segment by this count.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// How many of those the peer has not acknowledged.
    pub fn unacknowledged(&self) -> usize {
        self.socket().send_queue()
    }

    /// The connection's state.
    pub fn state(&self) -> State {
        self.socket().state()
    }

    /// The device under the stack, with the addresses, the path and the receive stamp.
    pub fn device(&self) -> &SessionDevice {
        &self.device
    }

    /// As [`SessionDevice::next_send_stamp`].
    pub fn next_send_stamp(&mut self) -> Option<SendStamp> {
        self.device.next_send_stamp()
    }

    /// Polls and sleeps until there is something to read, or the peer has closed. It fails as a poll
    /// does, or with [`Error::TimedOut`].
    ///
    /// After a send or a fire that found too little room, one wait also ends when there is enough.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.run_until(timeout, Self::take_news)
    }

    /// As [`wait_timeout`](Self::wait_timeout), on a tokio runtime with I/O and time enabled. It is
    /// cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<()> {
        use crate::verbs::waiting::{FOREVER, suspend};
        suspend(&mut Until::new(self, Self::take_news), FOREVER).await
    }

    /// A caller that has written as much as it was waiting to has found that room by itself.
    #[inline]
    fn note_written(&mut self, len: usize) {
        self.written += len as u64;
        self.awaited_room.take_if(|needed| *needed <= len);
    }

    /// Whether a wait is over.
    fn take_news(&mut self) -> bool {
        let room = self.socket().send_capacity() - self.socket().send_queue();
        let answered = self.awaited_room.take_if(|needed| *needed <= room);
        answered.is_some() || self.available() != 0 || !self.socket().may_recv()
    }

    /// Ends our side of the stream, and waits until the peer has acknowledged all of it. What the
    /// peer still sends can be read afterwards.
    pub fn close(&mut self, timeout: Duration) -> Result<()> {
        self.socket_mut().close();
        self.run_until(timeout, |it| {
            matches!(
                it.state(),
                State::FinWait2 | State::TimeWait | State::Closed
            )
        })
    }

    fn run_until(&mut self, timeout: Duration, is_done: fn(&mut Self) -> bool) -> Result<()> {
        block(&mut Until::new(self, is_done), timeout)
    }
}

struct Until<'a> {
    session: &'a mut Session,
    is_done: fn(&mut Session) -> bool,
    /// The stack's next timer.
    due: Deadline,
}

impl<'a> Until<'a> {
    fn new(session: &'a mut Session, is_done: fn(&mut Session) -> bool) -> Self {
        Self {
            session,
            is_done,
            due: Deadline::NEVER,
        }
    }
}

impl Waitable for Until<'_> {
    type Output = ();

    const OPERATION: &'static str = "wait for a TCP session";

    fn attempt(&mut self) -> Result<Option<()>> {
        let session = &mut *self.session;
        if (session.device.kernel.as_ref()).is_some_and(|it| it.tables.may_be_readable()) {
            // A missing route may come back before the time-out.
            drop(session.follow());
        }
        let health = session.device.cq.prepare_to_sleep();
        session.poll()?;
        health?;
        let now = stack_time(&session.timebase);
        let delay = match session.device.cq.is_ready() {
            // The send ring was full, so the stack has left these frames.
            true => Some(Duration::ZERO),
            false => session
                .interface
                .poll_delay(now, &session.sockets)
                .map(Into::into),
        };
        // A stack that has work due is waiting for the card to send, which takes a moment.
        let delay = delay.map_or(Duration::MAX, |it| it.max(Duration::from_micros(10)));
        self.due = Deadline::after(session.timebase.clone(), delay);
        Ok((self.is_done)(session).then_some(()))
    }

    fn sources(&self) -> Sources<'_> {
        let device = &self.session.device;
        let tables = device.kernel.as_ref().map(|it| it.tables.watch());
        device.cq.sources().watching(tables).or_at(&self.due)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A forked child shares the parent's rings.
        if self
            .device
            .cq
            .device()
            .context()
            .check_not_forked("end a TCP session")
            .is_err()
        {
            return;
        }
        if !matches!(
            self.state(),
            State::FinWait2 | State::TimeWait | State::Closed
        ) {
            self.socket_mut().abort();
            drop(self.poll());
        }
        self.device.transmitter.finish();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("local", &self.device.local())
            .field("remote", &self.device.remote())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
