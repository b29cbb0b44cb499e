//! From a peer straight to its initiator's ring. By way of the pool's table that costs a post ten
//! more instructions.

use std::num::NonZeroU64;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::{DcPeer, DcPool};
use crate::mlx5::dc::DcDestination;
use crate::mlx5::sq::SendRing;
use crate::types::refusal::unlikely;
use crate::verbs::qp::QueuePair;

/// An initiator's QP, in a box that a [`Route`] may point into. It lives as long as its pool.
pub(super) struct RoutedQp(NonNull<QueuePair>);

// SAFETY: it owns the QP, which may be sent.
unsafe impl Send for RoutedQp {}
// SAFETY: a shared reference gives only a shared QP.
unsafe impl Sync for RoutedQp {}

impl RoutedQp {
    pub(super) fn new(qp: QueuePair) -> Self {
        Self(Box::leak(Box::new(qp)).into())
    }

    /// For a peer of the same pool, which has that serial number.
    #[inline]
    pub(super) fn route(&self, serial: NonZeroU64) -> Route {
        Route {
            serial: Some(serial),
            qp: self.0,
        }
    }
}

impl Deref for RoutedQp {
    type Target = QueuePair;

    #[inline]
    fn deref(&self) -> &QueuePair {
        // SAFETY: a route is followed only while the whole pool is borrowed.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for RoutedQp {
    #[inline]
    fn deref_mut(&mut self) -> &mut QueuePair {
        // SAFETY: a route is followed only while the whole pool is borrowed.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for RoutedQp {
    fn drop(&mut self) {
        // SAFETY: `new` leaked the box, and the routes go with the pool.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// All that a post has to check, and to know.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The peer's, or `None` if the route is closed. So one comparison checks both.
    serial: Option<NonZeroU64>,
    qp: NonNull<QueuePair>,
}

impl Route {
    pub(super) const CLOSED: Self = Self {
        serial: None,
        qp: NonNull::dangling(),
    };

    #[inline]
    pub(super) fn is_closed(self) -> bool {
        self.serial.is_none()
    }
}

// SAFETY: it is followed only through `&mut` to its pool.
unsafe impl Send for Route {}
// SAFETY: a shared reference gives access to nothing behind the pointer.
unsafe impl Sync for Route {}

impl DcPool {
    /// The ring that a peer's requests may go straight to, and their address.
    #[inline(always)]
    pub(super) fn ring_for(&mut self, peer: DcPeer) -> Option<(&mut SendRing, &DcDestination)> {
        let state = self.peers.get(peer.index as usize)?;
        let (mut route, destination) = (state.route, &state.destination);
        if route.serial != Some(peer.serial) {
            return unlikely(None);
        }
        // SAFETY: an open route's QP is one of this pool's, which is borrowed, and never gives one up.
        let qp = unsafe { route.qp.as_mut() };
        Some((&mut qp.sender().ring, destination))
    }
}
