//! Runs: a request for each piece of a list, with one completion for them all.

use super::Sender;
use crate::mlx5::payload::Memory;
use crate::mlx5::request::Request;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused, RemoteSlice};
use crate::verbs::memory::BufferList;

/// A run has one doorbell, one CQE and one completion, which gives the list back whole, ready to be
/// posted again. Each piece takes a place in the queue, and is a message of its own. If any fails,
/// the completion has the first failure, and the pieces after that one were not carried out.
impl Sender {
    /// Sends each piece of `list` into the peer's next receive.
    #[inline]
    pub fn send_run(&mut self, id: u64, list: BufferList) -> Result<(), Refused<BufferList>> {
        let list = check_run(list.len(), list, false)?;
        self.ring
            .post_run(id, list, |_, piece| Request::send(id, piece))
    }

    /// Writes each piece of `list` to the start of the slice at the same place in `remotes`.
    #[inline]
    pub fn write_run(
        &mut self,
        id: u64,
        list: BufferList,
        remotes: &[RemoteSlice],
    ) -> Result<(), Refused<BufferList>> {
        let list = check_run(remotes.len(), list, false)?;
        (self.ring).post_run(id, list, |index, piece| {
            Request::write(id, piece, remotes[index])
        })
    }

    /// Fills each piece of `list` from the start of the slice at the same place in `remotes`.
    #[inline]
    pub fn read_run(
        &mut self,
        id: u64,
        list: BufferList,
        remotes: &[RemoteSlice],
    ) -> Result<(), Refused<BufferList>> {
        let list = check_run(remotes.len(), list, true)?;
        (self.ring).post_run(id, list, |index, piece| {
            Request::read(id, piece, remotes[index])
        })
    }
}

/// An empty piece has no segment, and so would put the later ones out of step with their slices.
#[inline]
fn check_run(
    expected: usize,
    list: BufferList,
    is_target: bool,
) -> Result<BufferList, Refused<BufferList>> {
    let reason = if expected == 0 || list.len() != expected || list.segments().len() != expected {
        Refusal::UnevenRun
    } else if is_target && !list.is_writable() {
        Refusal::ReadOnly
    } else {
        return Ok(list);
    };
    Err(unlikely(Refused {
        reason,
        buffer: list,
    }))
}
