//! Posting to a pool's peers.

use super::{DcPeer, DcPool};
use crate::mlx5::operation::Operation;
use crate::mlx5::operation::shape::Connected;
use crate::mlx5::payload::{Inline, Payload, Source, Target};
use crate::mlx5::request::{Post, Request};
use crate::types::refusal::unlikely;
use crate::types::{PartlyPosted, Refusal, Refused, RemoteSlice};

impl DcPool {
    /// Posts for a peer that has no initiator open.
    #[inline(never)]
    fn open_and_post<O: Operation, P: Payload>(
        &mut self,
        peer: DcPeer,
        request: Request<O, P>,
    ) -> Result<(), Refused<P::Returned>> {
        self.open_for(peer);
        match self.ring_for(peer) {
            Some((ring, destination)) => ring.post(request.signalled().addressed(destination)),
            None => self.park(peer, request),
        }
    }

    #[inline(always)]
    fn open_for(&mut self, peer: DcPeer) {
        if (self.peer(peer)).is_some_and(|it| it.route.is_closed()) {
            self.open(peer.index);
        }
    }

    /// Whether a post to `peer` would not be refused as full. If it would, the caller may sleep, and
    /// any initiator's quiet requests may be what makes room.
    fn has_room(&mut self, peer: DcPeer) -> bool {
        let has_room = self.peer(peer).is_none() || self.may_park(peer.index);
        if !has_room {
            for initiator in &mut self.initiators {
                initiator.qp.sender().ring.note_room_ask();
            }
        }
        has_room
    }

    #[cold]
    #[inline(never)]
    fn park<O: Operation, P: Payload>(
        &mut self,
        peer: DcPeer,
        request: Request<O, P>,
    ) -> Result<(), Refused<P::Returned>> {
        if self.peer(peer).is_none() {
            return Err(request.refuse(Refusal::UnknownPeer));
        }
        let has_room = self.has_room(peer);
        let state = &mut self.peers[peer.index as usize];
        let request = request.addressed(&state.destination);
        self.parking.park(&mut state.parked, request, has_room)?;
        self.note_parked(peer.index);
        Ok(())
    }

    /// Posts a send, write, read or atomic to `peer`. It is always signalled, or a turn might never end.
    ///
    /// It is refused as [`Refusal::Full`] if the peer has [`depth`](field@super::DcPoolOptions::depth)
    /// requests outstanding, or has had its share of the backlog.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<R: Post<Addressing = Connected>>(
        &mut self,
        peer: DcPeer,
        request: R,
    ) -> Result<(), Refused<R::Returned>> {
        let request = request.into_request();
        match self.ring_for(peer) {
            Some((ring, destination)) => ring.post(request.signalled().addressed(destination))?,
            None => unlikely(self).open_and_post(peer, request.moved())?,
        }
        Ok(())
    }

    /// Posts requests of one shape to `peer`, with one doorbell and one CQE, and returns how many. It
    /// draws no more from `requests` than the peer has room for.
    ///
    /// A refused request's memory comes back in the error, and those before it have been posted.
    #[inline(always)]
    pub fn post_many<R: Post<Addressing = Connected>>(
        &mut self,
        peer: DcPeer,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, PartlyPosted<R::Returned>> {
        self.open_for(peer);
        if let Some((ring, destination)) = self.ring_for(peer) {
            return ring
                .post_many(&mut requests.map(|it| it.into_request().addressed(destination)));
        }
        let mut posted = 0;
        while self.has_room(peer)
            && let Some(request) = requests.next()
        {
            (self.park(peer, request.into_request())).map_err(|refused| refused.after(posted))?;
            posted += 1;
        }
        Ok(posted)
    }

    /// Sends `source` into the next receive of the peer's target.
    #[inline(always)]
    pub fn send<S: Source>(
        &mut self,
        peer: DcPeer,
        id: u64,
        source: S,
    ) -> Result<(), Refused<S::Returned>> {
        self.post(peer, Request::send(id, source))
    }

    /// Sends a copy of `bytes`, which must fit the pool's `max_inline`.
    #[inline(always)]
    pub fn send_inline(&mut self, peer: DcPeer, id: u64, bytes: &[u8]) -> Result<(), Refused<()>> {
        self.post(peer, Request::send(id, Inline(bytes)))
    }

    /// Writes `source` to the start of `remote`.
    #[inline(always)]
    pub fn write<S: Source>(
        &mut self,
        peer: DcPeer,
        id: u64,
        source: S,
        remote: RemoteSlice,
    ) -> Result<(), Refused<S::Returned>> {
        self.post(peer, Request::write(id, source, remote))
    }

    /// Fills the length of `target` from the start of `remote`.
    #[inline(always)]
    pub fn read<T: Target>(
        &mut self,
        peer: DcPeer,
        id: u64,
        target: T,
        remote: RemoteSlice,
    ) -> Result<(), Refused<T>> {
        self.post(peer, Request::read(id, target, remote))
    }
}
