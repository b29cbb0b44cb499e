//! The connected services: turning a WQE into a request, and finding the bytes of its packets.
//!
//! [`requester`](super::requester) sends the packets and [`responder`](super::responder) answers them.

use zerocopy::FromBytes;

use super::cqe::{Kind, Syndrome};
use super::memory::Buffer;
use super::mkey::{Accessor, Span};
use super::packet::{Atomic, Header, Operation};
use super::qp::MASK_24;
use super::wqe::{
    AtomicSegment, Control, DataSegment, Piece, RemoteSegment, Segments, Setback, XrcSegment,
    opcode,
};
use super::{Access, Mkey, Network, QpNumber, SrqNumber, Transport};

/// A request as its WQE describes it.
pub(super) struct Work {
    pub header: Header,
    pub len: usize,
    pub by: Accessor,
    /// The gather list of a send or a write, or the scatter list of a read or an atomic.
    pub list: Vec<u8>,
}

impl Header {
    /// A header with no options.
    pub(super) fn of(operation: Operation) -> Self {
        Self {
            operation,
            srq: None,
            dc: None,
            immediate: 0,
            solicited: false,
            service_level: 0,
        }
    }
}

impl Network {
    /// Reads a WQE and checks its local keys. Each packet checks its own part again.
    pub(super) fn parse_request(
        &mut self,
        qp: QpNumber,
        control: &Control,
        mut segments: Segments,
    ) -> Result<Work, Setback> {
        let transport = self.qps[qp].config.transport;
        let srq = match transport {
            Transport::Xrc => Some(SrqNumber(
                segments.take::<XrcSegment>("XRC segment")?.srq.get() & MASK_24,
            )),
            _ => None,
        };
        let reliable = transport != Transport::Uc;
        let mut operation = match control.opcode {
            opcode::SEND => Operation::Send(Kind::Send),
            opcode::SEND_IMMEDIATE => Operation::Send(Kind::SendImmediate),
            opcode::SEND_INVALIDATE => Operation::Send(Kind::SendInvalidate),
            opcode::WRITE => Operation::Write(segments.remote()?),
            opcode::WRITE_IMMEDIATE => Operation::WriteImmediate(segments.remote()?),
            opcode::READ if reliable => Operation::Read(segments.remote()?),
            opcode::COMPARE_SWAP | opcode::FETCH_ADD if reliable => {
                Operation::Atomic(segments.remote()?, segments.atomic(control.opcode)?)
            }
            other => return Err(Setback::bad_opcode(other, transport)),
        };

        let (by, list) = (self.accessor(qp), segments.0.to_vec());
        let len = if operation.fetches() {
            let list = segments.scatter_list()?;
            let len: u64 = list.iter().map(DataSegment::len).sum();
            let is_atomic = matches!(operation, Operation::Atomic(..));
            if len > self.max_message(by.card) || is_atomic && len != 8 {
                return Err(Syndrome::LocalLength.into());
            }
            self.scatter(by, list, len as usize)?.len()
        } else {
            let mut payload = Buffer::source();
            self.gather(by, segments, &mut payload)?;
            payload.len()
        };
        if let Operation::Write(span)
        | Operation::WriteImmediate(span)
        | Operation::Read(span)
        | Operation::Atomic(span, _) = &mut operation
        {
            span.len = len as u64;
        }
        let header = Header {
            operation,
            srq,
            dc: None,
            immediate: control.immediate.get(),
            solicited: control.flags & Control::SOLICITED != 0,
            service_level: self.qps[qp].attributes.address.service_level,
        };
        Ok(Work {
            header,
            len,
            by,
            list,
        })
    }

    /// Copies `len` bytes of a send or a write, from `offset` on, out of memory.
    pub(super) fn gather_part(
        &mut self,
        work: &Work,
        mut offset: usize,
        len: usize,
    ) -> Result<Vec<u8>, Syndrome> {
        let (mut segments, mut part) = (Segments(&work.list), Buffer::source());
        while part.len() < len
            && let Ok(Some(piece)) = segments.next_piece()
        {
            let wanted = len - part.len();
            let size = match piece {
                Piece::Inline(bytes) => {
                    let rest = bytes.get(offset..).unwrap_or_default();
                    part.push(&rest[..rest.len().min(wanted)]);
                    bytes.len()
                }
                Piece::Pointer(segment) => {
                    let span = segment.span().part(offset, wanted);
                    if span.len > 0 && !self.reach(work.by, span, Access::empty(), &mut part) {
                        return Err(Syndrome::LocalProtection);
                    }
                    segment.len() as usize
                }
            };
            offset = offset.saturating_sub(size);
        }
        Ok(part.to_vec())
    }

    /// The `len` bytes of a scatter list that start at `offset`.
    pub(super) fn scatter_part(
        &mut self,
        by: Accessor,
        list: &[DataSegment],
        mut offset: usize,
        len: usize,
    ) -> Result<Buffer<'static>, Syndrome> {
        let mut sink = Buffer::sink();
        let mut list = list.iter().take_while(|segment| !segment.is_end());
        while sink.len() < len {
            let segment = list.next().ok_or(Syndrome::LocalLength)?;
            let span = segment.span().part(offset, len - sink.len());
            if span.len > 0 && !self.reach(by, span, Access::LOCAL_WRITE, &mut sink) {
                return Err(Syndrome::LocalProtection);
            }
            offset = offset.saturating_sub(segment.len() as usize);
        }
        Ok(sink)
    }
}

impl Work {
    /// Where the result of a read or an atomic goes.
    pub fn scatter_list(&self) -> &[DataSegment] {
        <[DataSegment]>::ref_from_bytes(&self.list).unwrap_or_default()
    }
}

impl DataSegment {
    fn span(&self) -> Span {
        Span {
            key: self.key(),
            address: self.address.get(),
            len: self.len(),
        }
    }
}

impl Segments<'_> {
    /// The remote address. The length comes from the list that follows.
    fn remote(&mut self) -> Result<Span, Setback> {
        let remote: &RemoteSegment = self.take("remote address")?;
        Ok(Span {
            key: Mkey(remote.key.get()),
            address: remote.address.get(),
            len: 0,
        })
    }

    fn atomic(&mut self, opcode: u8) -> Result<Atomic, Setback> {
        let operands: &AtomicSegment = self.take("atomic segment")?;
        Ok(match opcode {
            opcode::FETCH_ADD => Atomic::FetchAdd(operands.swap_or_add.get()),
            _ => Atomic::CompareSwap {
                compare: operands.compare.get(),
                swap: operands.swap_or_add.get(),
            },
        })
    }
}
