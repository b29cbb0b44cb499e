//! Armed orders on a TCP session.

use arrayvec::ArrayVec;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, TCP_HEADER_LEN, TcpPacket};

use super::Session;
use super::device::LONGEST_HEADERS;
use crate::mlx5::payload::InlineParts;
use crate::mlx5::request::Request;
use crate::mlx5::sq::Armed;
use crate::types::refusal::unlikely;
use crate::types::{Error, Refusal, Result};

/// Bytes for a [`Session`], in a frame that is ready to go. Only [`Session::fire`] sends it, so
/// dropping it cancels it.
#[derive(Clone, Debug)]
#[must_use = "an order does nothing until it is fired"]
pub struct Order {
    frame: Armed,
    headers: usize,
    /// The device and the path that its headers are for.
    generation: u64,
}

impl Order {
    /// What firing it adds to the stream.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.frame.bytes()[self.headers..]
    }

    /// Those bytes, to patch. A change does not reach what has been fired already.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.frame.bytes_mut()[self.headers..]
    }
}

/// How an order joined its stream. Either way the stack now owns its bytes, and retransmits them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fired {
    /// The card has it.
    Sent,
    /// It waits for a poll, behind earlier bytes, the peer's window or a full ring, or it is longer
    /// than a segment.
    Queued,
}

impl Session {
    /// Builds the frame for an order of up to [`max_order`](field@super::SessionOptions::max_order)
    /// bytes. It allocates nothing and sends nothing.
    pub fn arm(&self, bytes: &[u8]) -> Result<Order> {
        Error::check_limit(
            "arm an order",
            "its length",
            bytes.len() as u64,
            self.max_order,
        )?;
        if bytes.is_empty() {
            return Err(Error::invalid("arm an order", "its length", "is zero"));
        }
        let (local, remote, transmitter) = (
            self.device.local(),
            self.device.remote(),
            &self.device.transmitter,
        );
        let len = TCP_HEADER_LEN + bytes.len();
        let ip = IpRepr::new(
            local.ip().into(),
            remote.ip().into(),
            IpProtocol::Tcp,
            len,
            super::HOP_LIMIT,
        );
        let mut packet = ArrayVec::from([0; LONGEST_HEADERS]);
        packet.truncate(ip.header_len() + TCP_HEADER_LEN);
        ip.emit(&mut packet[..], &ChecksumCapabilities::ignored());
        let mut tcp = TcpPacket::new_unchecked(&mut packet[ip.header_len()..]);
        tcp.set_src_port(local.port());
        tcp.set_dst_port(remote.port());
        tcp.set_header_len(TCP_HEADER_LEN as u8);
        tcp.set_ack(true);
        tcp.set_psh(true);
        let parts = [&transmitter.header[..], &packet, bytes];
        Ok(Order {
            frame: transmitter
                .sender
                .arm(Request::frame(0, InlineParts(&parts)).offload_checksums())?,
            headers: transmitter.header.len() + packet.len(),
            generation: self.device.generation,
        })
    }

    /// Adds the order's bytes to the stream, whole or not at all. The doorbell rings first, and the
    /// stack gets its copy afterwards. The order stays armed, and can be patched and fired again.
    ///
    /// # Errors
    /// [`Refusal::Full`] while the send buffer lacks room, after which a
    /// [wait](Self::wait_timeout) ends once it has enough. Another error if the session cannot send.
    #[inline]
    pub fn fire(&mut self, order: &mut Order) -> Result<Fired> {
        if order.generation != self.device.generation {
            self.arm_again(order)?;
        }
        let len = order.bytes().len();
        let socket = self
            .sockets
            .get_mut::<smoltcp::socket::tcp::Socket<'_>>(self.socket);
        if !socket.may_send() || self.failure.is_some() {
            return Err(self.ending());
        }
        if socket.send_capacity() - socket.send_queue() < len {
            unlikely(self).awaited_room = Some(len);
            return Err(Refusal::Full.into());
        }
        let transmitter = &mut self.device.transmitter;
        let (progress, end) = (&mut transmitter.progress, self.written + len as u64);
        let mut fired = Fired::Queued;
        if progress.sent == self.written && end <= progress.window_end && len <= self.segment_size {
            let header =
                &mut order.frame.bytes_mut()[order.headers - TCP_HEADER_LEN..][..TCP_HEADER_LEN];
            let mut tcp = TcpPacket::new_unchecked(header);
            tcp.set_seq_number(progress.next_sequence());
            tcp.set_ack_number(progress.acknowledgement);
            tcp.set_window_len(progress.window);
            order.frame.set_id(end);
            if transmitter.sender.fire(&order.frame).is_ok() {
                (progress.sent, fired) = (end, Fired::Sent);
            }
        }
        let taken = socket.send_slice(order.bytes());
        debug_assert_eq!(taken, Ok(len), "the socket was open and had room");
        self.note_written(len);
        Ok(fired)
    }

    /// For an order of another session, or from before the path changed.
    #[cold]
    fn arm_again(&self, order: &mut Order) -> Result<()> {
        *order = self.arm(order.bytes())?;
        Ok(())
    }
}
