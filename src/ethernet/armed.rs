//! Orders that are built ahead of time and fired later.

use crate::mlx5::operation::{Addressing, Operation};
use crate::mlx5::request::Request;
use crate::mlx5::sq::{Armable, Armed};
use crate::types::Refusal;
use crate::verbs::qp::Sender;

impl Sender {
    /// Builds an inline frame, send or write, with all of its options, and keeps it apart from the
    /// queue: no post, flush or drain sends it. It allocates nothing, and there may be any number.
    pub fn arm<O: Operation, P: Armable, A: Addressing>(
        &self,
        request: Request<O, P, A>,
    ) -> Result<Armed, Refusal> {
        self.ring.arm(request)
    }

    /// Posts a copy of what this sender armed, behind any earlier request, and rings the doorbell. A
    /// WQE of up to 256 bytes goes by BlueFlame. The request stays armed, whether or not it is refused.
    #[inline(always)]
    pub fn fire(&mut self, request: &Armed) -> Result<(), Refusal> {
        self.ring.fire(request)
    }
}
