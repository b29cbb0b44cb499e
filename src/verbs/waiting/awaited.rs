//! Sleeping in a tokio runtime.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::Handle;

use super::{Sources, Wait, Waitable};
use crate::types::{Error, Result};

/// As [`block`](super::block). An output is returned in the very poll that took it, so a dropped
/// future loses none.
pub(crate) async fn suspend<W: Waitable>(waitable: &mut W, timeout: Duration) -> Result<W::Output> {
    // A queue that is never empty must not starve the thread's other tasks.
    tokio::task::coop::consume_budget().await;
    if let Some(output) = waitable.attempt()? {
        return Ok(output);
    }
    let mut wait = Wait::new(waitable, timeout);
    loop {
        let sources = waitable.sources();
        wait.suspend(sources).await?;
        if let Some(output) = waitable.attempt()? {
            return Ok(output);
        }
    }
}

impl Wait {
    async fn suspend(&mut self, sources: Sources<'_>) -> Result<()> {
        let limit = self.next_sleep(&sources)?;
        let failed = |error| Error::io(self.operation, &error);
        let runtime = Handle::current();
        let context = sources.device.map(|device| device.context());
        if let Some(context) = context {
            context.read_events_in(&runtime).map_err(failed)?;
        }
        let (runtime, seen) = (runtime.id(), self.alarms_seen);
        let alarm = context.map(|context| context.alarm());
        let mut raised = pin!(alarm.map(|alarm| alarm.raised_since(seen)));
        let mut timer = pin!(sources.timebase.elapse(limit));
        poll_fn(|task| {
            let mut woke = false;
            for watch in &sources.watches {
                woke |= watch.poll_readable(runtime, task)?.is_ready();
            }
            if woke
                || (raised.as_mut().as_pin_mut()).is_some_and(|it| it.poll(task).is_ready())
                || timer.as_mut().poll(task).is_ready()
            {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await
        .map_err(failed)?;
        sources.probe_if_stepped_round_is_due();
        self.alarms_seen = alarm.map_or(seen, |alarm| alarm.raised());
        Ok(())
    }
}
