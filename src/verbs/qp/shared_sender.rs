//! A send queue that many threads post to.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::sender::shorthands;
use super::{QpHandle, Sender};
use crate::mlx5::operation::{Addressing, Operation};
use crate::mlx5::payload::{Inline, InlineSource, Payload, Source, Target};
use crate::mlx5::request::{Post, Request};
use crate::mlx5::sq::SharedSendRing;
use crate::types::{Refused, RemoteSlice};

struct Shared {
    ring: SharedSendRing,
    handle: QpHandle,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(queues) = self.handle.queues() {
            queues.register.remember(self.ring.register());
        }
    }
}

/// A send queue that any number of threads post to, through clones or references. It derefs to its
/// [`QpHandle`].
///
/// Each thread's requests reach the card in the order in which it posted them. A post costs two
/// locked instructions more than a [`Sender`]'s, and far more when threads collide, so prefer a
/// queue pair for each thread. There are no batches, since a caller's code would then run while
/// later requests wait for it.
///
/// # Progress
/// Posting is **lock-free, but not wait-free**. No call waits for another thread, allocates or
/// enters the kernel. A call that meets another while 16 or more requests are outstanding pauses
/// once, for about two microseconds, so that the other can post a run from its own cache. One caller
/// at a time rings the doorbell for all, for as long as the others finish requests faster than it
/// rings.
///
/// **Delivery is not lock-free.** A thread that is descheduled inside a post holds back the requests
/// behind its own until it runs again. The others' calls still return, with
/// [`Refusal::Full`](crate::Refusal::Full) once the queue has filled.
///
/// ```
/// # use mlx5_direct::{Device, QpOptions, sim};
/// # let device = Device::open_sim(&sim::Fabric::new().add_card(sim::Profile::roce()))?;
/// # let (pd, mut cq) = (device.create_pd()?, device.create_cq(1024)?);
/// # let qp = pd.create_qp(&QpOptions::default(), &cq, &cq)?;
/// # qp.connect(&qp.endpoint()?)?;
/// let (sender, mut receiver) = qp.split();
/// # let mut pool = pd.create_pool(2, 64)?;
/// # for _ in 0..2 { receiver.recv(9, pool.take().unwrap())?; }
/// let sender = sender.into_shared();
/// std::thread::scope(|threads| {
///     threads.spawn(|| sender.send_inline(1, b"bid").unwrap());
///     threads.spawn(|| sender.send_inline(2, b"ask").unwrap());
/// });
/// # for _ in 0..4 { cq.wait()?.status()?; }
/// # Ok::<(), mlx5_direct::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedSender(Arc<Shared>);

impl Sender {
    /// Lets many threads post. It allocates. What is staged stays so until a post or a flush.
    pub fn into_shared(self) -> SharedSender {
        SharedSender(Arc::new(Shared {
            // SAFETY: this sender ends here, and the handle keeps the ring's memory.
            ring: unsafe { SharedSendRing::new(&self.ring) },
            handle: self.handle.clone(),
        }))
    }
}

impl SharedSender {
    /// Posts one request, and rings the doorbell or leaves that to a thread that is about to. It is
    /// signalled unless it says otherwise.
    #[inline(always)]
    pub fn post<O: Operation, P: Payload, A: Addressing>(
        &self,
        request: impl Post<Operation = O, Payload = P, Addressing = A>,
    ) -> Result<(), Refused<P::Returned>> {
        self.0.ring.post(request.into_request())
    }

    shorthands!(&Self);

    /// Makes sure that every request posted so far will complete. If the last is unsignalled, it
    /// posts a no-op that has no completion of its own.
    pub fn flush(&self) {
        self.0.ring.flush();
    }

    /// The requests that have been posted and not yet polled. Other threads may change it at once.
    pub fn outstanding(&self) -> u32 {
        self.0.ring.outstanding()
    }

    /// Goes back to one producer, unless there are other clones.
    pub fn into_sender(mut self) -> Result<Sender, Self> {
        let Some(shared) = Arc::get_mut(&mut self.0) else {
            return Err(self);
        };
        Ok(Sender {
            // SAFETY: the last clone ends here, and the handle keeps the ring's memory.
            ring: unsafe { shared.ring.unshare() },
            windows: (shared.handle.queues()).and_then(|it| it.memory.windows.clone()),
            handle: shared.handle.clone(),
        })
    }
}

impl Deref for SharedSender {
    type Target = QpHandle;

    #[inline]
    fn deref(&self) -> &QpHandle {
        &self.0.handle
    }
}

impl fmt::Debug for SharedSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedSender")
            .field("qp", &self.0.handle)
            .field("outstanding", &self.outstanding())
            .finish()
    }
}
