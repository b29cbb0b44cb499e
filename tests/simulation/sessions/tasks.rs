//! Runs futures a turn at a time, so that a seed can drop one wherever it stands.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use mlx5_direct::sim::Fabric;
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

pub struct Tasks(Runtime);

impl Tasks {
    pub fn new() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build();
        Self(runtime.expect("a runtime"))
    }

    /// Has the runtime look at its descriptors and run its own tasks, and then polls `future` once.
    pub fn turn<T>(&self, mut future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
        let polled = self.0.block_on(async {
            yield_now().await;
            poll_fn(|task| Poll::Ready(future.as_mut().poll(task))).await
        });
        match polled {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    /// Polls `future` once, and cancels it.
    pub fn once<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.turn(pin!(future))
    }

    /// `None` if `future` still sleeps when nothing is left to happen. A wait looks again only when
    /// one of its sources is ready, so these extra polls hide no lost wake-up.
    pub fn settle<T>(&self, fabric: &Fabric, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        (0..6).find_map(|_| {
            self.turn(future.as_mut()).or_else(|| {
                fabric.run_until_idle();
                None
            })
        })
    }
}
