//! A host that restarts in no time, which the other has to find out by itself.

use std::time::Duration;

use mlx5_direct::cm::State;
use mlx5_direct::sim::Fault;

use super::Sessions;

/// Twice what the probes should need.
const PATIENCE_SECONDS: u32 = 24;

impl Sessions<'_> {
    pub(super) fn restart_a_host(&mut self) {
        let host = self.dice.roll(0..2);
        self.trace(format_args!("host {host} restarts"));
        // A fault in a handshake can leave a connection without markers.
        let has_markers = !self.mishaps.network && !self.mishaps.host;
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

        for at in 0..self.ends.len() {
            let end = &mut self.ends[at];
            let state = end
                .whole
                .as_deref()
                .or(end.link.as_ref())
                .map(|it| it.state());
            if !has_markers || state != Some(State::Established) {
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
}
