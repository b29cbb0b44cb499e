//! Letting go of handles, and the checks that only the end of a run allows.

use mlx5_direct::cm::State;
use mlx5_direct::sim::{Fault, LiveObjects};

use super::messages::Sender;
use super::{Host, Sessions};
use crate::ending::Holder;
use crate::memory::{BUFFERS, POISON};

impl Sessions<'_> {
    /// Drops a handle at random, and says whether there was one. Pools mostly stay to the last,
    /// since they show what has come back.
    pub(super) fn let_go_of_one(&mut self) -> bool {
        let mut holders: Vec<(usize, &mut dyn Holder)> = Vec::new();
        macro_rules! offer {
            ($list:ident: $($field:ident),*) => {
                for (at, item) in self.$list.iter_mut().enumerate() {
                    $(holders.push((at, &mut item.$field));)*
                }
            };
        }
        if self.dice.one_in(40) {
            offer!(hosts: pool);
        } else {
            offer!(hosts: device, pd, listener, tag_listener);
        }
        offer!(connecting: future);
        offer!(ends: whole, link, qp, send_cq, receive_cq);
        offer!(endpoints: handle);
        offer!(peers: link);
        let Some(chosen) = self.dice.find(&holders, |(_, holder)| holder.is_held()) else {
            return false;
        };
        let (at, holder) = holders.swap_remove(chosen);
        let (kind, handle) = (holder.kind(), holder.release());
        self.trace(format_args!("drop {kind} {at}"));
        if kind.ends_with("TagEndpoint") {
            self.tally.count("endpoint-dropped");
        }
        self.mishaps.cq_dropped |= kind.ends_with("CompletionQueue");
        drop(handle);
        self.hosts.iter_mut().for_each(Host::sweep);
        true
    }

    /// Says whether something was rightly leaked.
    pub fn end(mut self) -> bool {
        self.trace(format_args!("the faults end"));
        self.fabric.cancel_failures();
        for host in &self.hosts {
            host.card.inject(Fault::LinkUp).expect("a port");
        }
        if self.dice.one_in(5) {
            self.restart_a_host();
        }
        // Else nothing would test a drop with work in flight.
        if !self.dice.one_in(4) {
            self.finish_connections();
            self.finish_endpoints();
        }
        while self.let_go_of_one() || self.holds_any() {
            // A peer may still read what a handle has left behind.
            if self.dice.one_in(2) {
                self.step();
                self.receive_tagged();
                self.poll_endpoint();
                self.poll_end();
            }
        }
        self.fabric.run_until_idle();
        for host in &mut self.hosts {
            host.sweep();
            assert!(host.spare.iter().all(|buffer| buffer[..] == POISON));
            assert!(
                host.pool.is_none() || self.mishaps.unstopped || host.spare.len() == BUFFERS,
                "buffers were lost"
            );
            (host.pool, host.spare) = (None, Vec::new());
        }
        assert_eq!(self.fabric.violations(), []);
        assert_eq!(self.fabric.unknown_destroys(), 0);
        let live = self.fabric.live_objects();
        let leaked = live != LiveObjects::default();
        assert!(!leaked || self.mishaps.unstopped, "{live:?}");
        leaked
    }

    fn holds_any(&self) -> bool {
        self.hosts.iter().any(|host| {
            host.device.is_some()
                || host.pd.is_some()
                || host.listener.is_some()
                || host.tag_listener.is_some()
        })
    }

    /// One end of each connection disconnects. The other has to find that out in its sleep, and
    /// both to get every request back and every message that the sender was told had arrived.
    fn finish_connections(&mut self) {
        self.connecting.clear();
        self.hosts.iter_mut().for_each(|host| host.listener = None);
        for at in 0..self.ends.len() {
            let far = self.far_end(at);
            let is_told =
                !self.mishaps.network && !self.mishaps.host && far.is_none_or(|far| far < at);
            self.trace(format_args!(
                "end {at} finishes, told by its peer: {is_told}"
            ));
            let end = &mut self.ends[at];
            // It fails on a card that has been removed.
            if !is_told {
                end.whole.as_mut().map(|whole| whole.disconnect());
                end.link.as_mut().map(|link| link.disconnect());
            } else if end
                .whole
                .as_ref()
                .is_some_and(|it| it.state() == State::Established)
            {
                self.tally.count("learned-of-end");
            }
            if self
                .drain_whole(at)
                .or_else(|| self.drain_receive_cq(at))
                .is_some()
                && let Some(far) = far
                && !self.hosts[self.ends[at].host].may_lose
            {
                self.messages.assert_none_lost(Sender::End(far));
            }
        }
    }

    fn drain_whole(&mut self, at: usize) -> Option<()> {
        loop {
            let waiting = self.ends[at].whole.as_mut()?.wait_async();
            let woken = self.tasks.settle(&self.fabric, waiting);
            match woken.unwrap_or_else(|| panic!("end {at} sleeps for ever")) {
                Ok(completion) => self.complete(at, &completion),
                Err(_) => break,
            }
        }
        let end = &self.ends[at];
        assert_eq!(end.receives, 0, "receives of end {at} never ended");
        assert!(
            end.sends.is_empty() || end.close_was_tried,
            "{:?} never ended",
            end.sends
        );
        Some(())
    }

    /// Nobody reads the link's events here.
    fn drain_receive_cq(&mut self, at: usize) -> Option<()> {
        // Without these the QP may be gone, and its completions with it.
        self.ends[at]
            .qp
            .as_ref()
            .zip(self.ends[at].receive_cq.as_ref())?;
        // A dropped link cannot try again to flush.
        (self.ends[at].link.is_some() || !self.mishaps.host).then_some(())?;
        while self.ends[at].receives != 0 {
            let waiting = self.ends[at].receive_cq.as_mut()?.wait_async();
            let woken = self.tasks.settle(&self.fabric, waiting);
            let woken = woken.unwrap_or_else(|| panic!("the CQ of end {at} sleeps for ever"));
            self.complete(at, &woken.expect("every receive before a failure"));
        }
        Some(())
    }

    /// With receives to spare, every send has to end with no help, even if its peer is gone.
    fn finish_endpoints(&mut self) {
        self.hosts
            .iter_mut()
            .for_each(|host| host.tag_listener = None);
        let cancel_all = |world: &mut Self| {
            for endpoint in &mut world.endpoints {
                if let Some(handle) = &mut endpoint.handle {
                    endpoint
                        .receives
                        .values()
                        .for_each(|it| _ = handle.cancel(it.0));
                }
            }
        };
        // Choosy receives could fill the endpoint.
        cancel_all(self);
        let can_receive = self.hosts.iter().all(|host| host.pool.is_some());
        self.run_endpoints(can_receive);
        cancel_all(self);
        self.run_endpoints(false);
        for (at, endpoint) in self
            .endpoints
            .iter()
            .enumerate()
            .filter(|it| it.1.handle.is_some())
        {
            let (sends, receives) = (&endpoint.sends, endpoint.receives.keys());
            assert!(
                sends.is_empty() || !can_receive,
                "sends {sends:?} of endpoint {at} never ended"
            );
            assert!(
                receives.len() == 0,
                "receives {receives:?} of endpoint {at} never ended"
            );
        }
        for peer in self
            .peers
            .iter()
            .filter(|peer| can_receive && !peer.may_lose)
        {
            let endpoint = &self.endpoints[peer.endpoint];
            if let (Some(far), Some(_)) = (peer.far, &endpoint.handle)
                && !self.hosts[endpoint.host].may_lose
            {
                self.messages.assert_none_lost(Sender::Peer(far));
            }
        }
    }

    /// Until several rounds in a row bring no event.
    fn run_endpoints(&mut self, receiving: bool) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 4 {
            quiet_rounds += 1;
            (0..self.peers.len()).for_each(|at| _ = self.follow_link(at));
            for at in 0..self.endpoints.len() {
                if receiving && self.endpoints[at].receives.len() < 4 {
                    self.receive_tagged_at(at, None);
                }
                // A failure shows in the events.
                self.endpoints[at]
                    .handle
                    .as_mut()
                    .map(|it| it.check_health());
                self.fabric.run_until_idle();
                while let Some(event) = self.endpoints[at].handle.as_mut().and_then(|it| it.poll())
                {
                    self.on_tag_event(at, event);
                    quiet_rounds = 0;
                }
            }
            self.hosts.iter_mut().for_each(Host::sweep);
        }
    }
}
