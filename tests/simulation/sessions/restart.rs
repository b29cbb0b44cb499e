//! A host that restarts in no time, which the other has to find out by itself.

use std::time::Duration;

use mlx5_direct::cm::State;
use mlx5_direct::sim::Fault;

use super::Sessions;

/// Twice what the probes should need.
const PATIENCE_SECONDS: u32 = 24;
/// The time between two routine tests of a peer that has no marker.
const TEST_PERIOD_SECONDS: u32 = 60;

impl Sessions<'_> {
    pub(super) fn restart_a_host(&mut self) {
        let host = self.dice.roll(0..2);
        self.trace(format_args!("host {host} restarts"));
        // A fault in a handshake can leave a connection without markers.
        let is_calm = !self.mishaps.network && !self.mishaps.host;
        (self.mishaps.network, self.mishaps.host) = (true, true);

        self.hosts[host]
            .card
            .inject(Fault::PowerLoss)
            .expect("a port");
        self.connecting.clear();
        (self.hosts[host].listener, self.hosts[host].tag_listener) = (None, None);
        for end in self.ends.iter_mut().filter(|end| end.host == host) {
            (end.whole, end.link) = (None, None);
        }
        for peer in &mut self.peers {
            peer.link
                .take_if(|_| self.endpoints[peer.endpoint].host == host);
        }
        self.hosts[host].card.inject(Fault::LinkUp).expect("a port");

        if self.hosts[1].is_foreign {
            // Without the pause the restart leaves no trace, and only a routine test finds it.
            let seconds = if self.dice.one_in(2) {
                self.pause();
                2 * PATIENCE_SECONDS
            } else {
                TEST_PERIOD_SECONDS + PATIENCE_SECONDS
            };
            let ends = (0..self.ends.len()).filter(|_| is_calm && host == 1);
            return ends.for_each(|at| _ = self.await_failed_keepalive(at, seconds));
        }
        for at in 0..self.ends.len() {
            let end = &mut self.ends[at];
            let state = end
                .whole
                .as_deref()
                .or(end.link.as_ref())
                .map(|it| it.state());
            if !is_calm || state != Some(State::Established) {
                continue;
            }
            let failure = (0..PATIENCE_SECONDS).find_map(|_| {
                self.fabric.advance(Duration::from_secs(1));
                let whole = end.whole.as_mut().map(|it| it.check_health());
                whole
                    .or(end.link.as_mut().map(|it| it.check_health()))?
                    .err()
            });
            let failure = failure.unwrap_or_else(|| panic!("end {at} never learns of the restart"));
            if failure.errno() == Some(libc::ECONNRESET) {
                self.tally.count("forgotten");
            }
        }
    }

    /// Only a whole connection can test a peer that has no marker.
    fn await_failed_keepalive(&mut self, at: usize, seconds: u32) -> Option<()> {
        (self.ends[at].whole.as_ref()?.state() == State::Established).then_some(())?;
        for _ in 0..seconds {
            self.fabric.advance(Duration::from_secs(1));
            while let Some(completion) = self.ends[at].whole.as_mut()?.poll() {
                self.complete(at, &completion);
            }
            if let Err(failure) = self.ends[at].whole.as_mut()?.check_health() {
                if failure.errno() == Some(libc::ENOTCONN) {
                    self.tally.count("failed-keepalive");
                }
                return Some(());
            }
        }
        panic!("end {at} never learns of the restart");
    }
}
