//! `selftest`: every feature in loopback, and a probe of each assumption about silicon.

mod assumptions;
mod connected;
mod line_rate;
mod loans;
mod network;
mod rig;
mod scaling;
mod shared;
mod tag_assumptions;
mod tag_link;
mod tags;
mod trading;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Result, ensure};
use mlx5_direct::sim::Fabric;
use mlx5_direct::{ConnectOptions, Error};
use serde::Serialize;

use self::rig::{Card, Rig, Skip};
use crate::card::{DeviceArg, PathArgs};
use crate::{quantity, report};

/// A check says what it saw, or fails. [`Skip`] is the error of one that cannot run here.
type Check = (&'static str, fn(&Rig) -> Result<String>);

const CHECKS: &[Check] = &[
    ("rc-send", connected::send),
    ("rc-write", connected::write),
    ("rc-read", connected::read),
    ("rc-atomics", connected::atomics),
    ("rc-inline", connected::inline),
    ("rc-lists", connected::lists),
    ("loan", loans::loan),
    ("uc-send", connected::unreliable),
    ("counter-wrap", connected::counter_wrap),
    ("query-qp", connected::query),
    ("timestamps", connected::timestamps),
    ("srq", shared::srq),
    ("xrc-open-qp", shared::xrc),
    ("dc", scaling::dc),
    ("cq-resize", scaling::cq_resize),
    ("shared-sender", shared::sender),
    ("tag-list", tags::list),
    ("tag-rendezvous", tags::rendezvous),
    ("tag-endpoint", tags::endpoint),
    ("ud-send", network::datagram),
    ("create-flags", network::create_flags),
    ("cm-auto-cq", network::connection),
    ("raw-flow", network::raw_flow),
    ("multi-packet", line_rate::multi_packet),
    ("striding", line_rate::striding),
    ("compression", line_rate::compression),
    ("rss", line_rate::rss),
    ("feed", trading::feed),
    ("armed-order", trading::armed_order),
    ("assume-flush", assumptions::flush),
    ("assume-drain", assumptions::drain),
    ("assume-last-ack", assumptions::last_acknowledgement),
    ("assume-arm", assumptions::arm),
    ("assume-full-cq", assumptions::full_cq),
    ("assume-empty-read", assumptions::empty_read),
    ("assume-reconnect", assumptions::reconnect),
    ("assume-early-invalidate", loans::early_invalidation),
    ("assume-ud-error", assumptions::datagram_error),
    ("assume-tag-late-add", tag_assumptions::late_add),
    ("assume-tag-order", tag_assumptions::order),
    ("assume-tag-overflow", tag_assumptions::overflow),
    ("assume-tag-uncounted", tag_assumptions::failed_unexpected),
    ("assume-tag-abort", tag_assumptions::abort),
    (
        "assume-tag-software-rendezvous",
        tag_assumptions::software_rendezvous,
    ),
    ("assume-tag-few-buffers", tag_assumptions::few_buffers),
];

/// The whole run may take this many time-outs, which by default is under a minute.
const TIMEOUTS_IN_ALL: u32 = 6;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// Run only these checks, apart by commas
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    only: Vec<String>,
    /// How long each check may take
    #[arg(long, value_name = "SECONDS", default_value = "8", value_parser = quantity::count)]
    timeout: u64,
    #[command(flatten)]
    path: PathArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Pass,
    Fail,
    Skip,
}

#[derive(Debug, Serialize)]
struct Outcome {
    name: &'static str,
    result: Verdict,
    detail: String,
}

#[derive(Serialize)]
pub struct Report {
    device: String,
    simulated: bool,
    firmware: String,
    board: String,
    kernel: String,
    link_layer: String,
    version: &'static str,
    checks: Vec<Outcome>,
}

pub fn run(args: &Args) -> Result<Report> {
    const A_DAY: u64 = 24 * 3600;
    let checks = select(&args.only)?;
    let card = match args.device.profile()? {
        Some(profile) => Card::Embedded(Fabric::new().add_card(profile)),
        None => Card::Named(args.device.open()?.info().name.clone()),
    };
    let (device, connection) = (card.open()?, args.path.connection());
    let link_layer = device.port(connection.port)?.link_layer.to_string();
    let (start, timeout) = (Instant::now(), Duration::from_secs(args.timeout.min(A_DAY)));
    let bar = report::progress(checks.len() as u64);
    let outcomes = bar.wrap_iter(checks.into_iter()).map(|check| {
        bar.set_message(check.0);
        if start.elapsed() > timeout * TIMEOUTS_IN_ALL {
            let detail =
                "earlier checks used up the time: run it with --only, or raise --timeout".into();
            return Outcome {
                name: check.0,
                result: Verdict::Fail,
                detail,
            };
        }
        perform(check, &card, &connection, timeout)
    });
    let info = device.info().clone();
    Ok(Report {
        checks: outcomes.collect(),
        simulated: info.is_simulated(),
        device: info.name,
        firmware: info.firmware,
        board: info.board,
        kernel: nix::sys::utsname::uname()?
            .release()
            .to_string_lossy()
            .into_owned(),
        link_layer,
        version: env!("CARGO_PKG_VERSION"),
    })
}

fn select(only: &[String]) -> Result<Vec<Check>> {
    let wanted: Vec<_> = only
        .iter()
        .map(|name| name.trim().to_lowercase().replace(['_', ' '], "-"))
        .collect();
    let known: Vec<_> = CHECKS.iter().map(|check| check.0).collect();
    for name in &wanted {
        ensure!(
            known.contains(&name.as_str()),
            "no check is called {name:?}; there are {}",
            known.join(", ")
        );
    }
    Ok(CHECKS
        .iter()
        .copied()
        .filter(|check| wanted.is_empty() || wanted.iter().any(|name| name == check.0))
        .collect())
}

/// Whether the card or the host lacks what a check needs, as a port in switchdev mode lacks RDMA.
fn is_lack(error: &anyhow::Error) -> bool {
    error.is::<Skip>() || matches!(error.downcast_ref(), Some(Error::Unsupported { .. }))
}

/// Each check opens the card afresh on a thread of its own, so that one which hangs spoils no other.
fn perform(
    (name, check): Check,
    card: &Card,
    connection: &ConnectOptions,
    timeout: Duration,
) -> Outcome {
    let (card, connection) = (card.clone(), connection.clone());
    let (report, reported) = mpsc::channel();
    thread::spawn(move || {
        report.send(Rig::new(card, connection, timeout / 2).and_then(|rig| check(&rig)))
    });
    let (result, detail) = match reported.recv_timeout(timeout) {
        Ok(Ok(seen)) => (Verdict::Pass, seen),
        Ok(Err(error)) if is_lack(&error) => (Verdict::Skip, error.to_string()),
        Ok(Err(error)) => (Verdict::Fail, format!("{error:#}")),
        Err(RecvTimeoutError::Timeout) => {
            (Verdict::Fail, format!("it did not end within {timeout:?}"))
        }
        Err(RecvTimeoutError::Disconnected) => (Verdict::Fail, "it panicked".into()),
    };
    Outcome {
        name,
        result,
        detail,
    }
}

impl Report {
    fn count(&self, verdict: Verdict) -> usize {
        self.checks
            .iter()
            .filter(|check| check.result == verdict)
            .count()
    }
}

impl report::Report for Report {
    fn passed(&self) -> bool {
        self.count(Verdict::Fail) == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {}, firmware {}, Linux {}",
            self.device, self.link_layer, self.firmware, self.kernel
        )?;
        let width = self
            .checks
            .iter()
            .map(|check| check.name.len())
            .max()
            .unwrap_or(0);
        for Outcome {
            name,
            result,
            detail,
        } in &self.checks
        {
            let result = match result {
                Verdict::Pass => "pass",
                Verdict::Fail => "FAIL",
                Verdict::Skip => "skip",
            };
            writeln!(f, "{result}  {name:<width$}  {detail}")?;
        }
        let [passed, failed, skipped] =
            [Verdict::Pass, Verdict::Fail, Verdict::Skip].map(|verdict| self.count(verdict));
        writeln!(
            f,
            "selftest: {passed} passed, {failed} failed, {skipped} skipped"
        )?;
        if self.simulated {
            writeln!(f, "The card is simulated: this says nothing of hardware.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mlx5_direct::sim::{Defect, Profile, Quirks};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn on(profile: Profile, name: &str, timeout: Duration) -> Outcome {
        let card = Card::Embedded(Fabric::new().add_card(profile));
        perform(
            select(&[name.into()]).unwrap()[0],
            &card,
            &ConnectOptions::default(),
            timeout,
        )
    }

    #[test]
    fn each_check_fails_on_a_card_that_is_broken_in_its_way() {
        for (name, defect, symptom) in [
            ("rc-send", Defect::CorruptSend, "corrupt"),
            ("rc-write", Defect::CorruptWrite, "corrupt"),
            ("rc-read", Defect::CorruptRead, "corrupt"),
            ("rc-inline", Defect::CorruptSend, "corrupt"),
            ("rc-lists", Defect::CorruptSend, "corrupt"),
            ("uc-send", Defect::CorruptSend, "corrupt"),
            ("shared-sender", Defect::CorruptSend, "corrupt"),
            ("ud-send", Defect::CorruptDatagram, "corrupt"),
            ("srq", Defect::CorruptSrq, "corrupt"),
            ("tag-list", Defect::WrongTagMatch, "request"),
            ("tag-rendezvous", Defect::CorruptRendezvous, "corrupt"),
            ("tag-endpoint", Defect::CorruptRendezvous, "corrupt"),
            ("xrc-open-qp", Defect::CorruptXrc, "corrupt"),
            ("query-qp", Defect::WrongQueryState, "reports RTS"),
            (
                "create-flags",
                Defect::IgnoreBlockLoopback,
                "its own multicast",
            ),
            ("cm-auto-cq", Defect::CorruptSend, "corrupt"),
            ("raw-flow", Defect::IgnoreFlowRules, "no completion"),
            ("feed", Defect::IgnoreFlowRules, "no datagram"),
            ("armed-order", Defect::CorruptSend, "corrupt"),
        ] {
            // These can only fail by waiting.
            let timeout = if defect == Defect::IgnoreFlowRules {
                Duration::from_secs(6)
            } else {
                TIMEOUT
            };
            let outcome = on(
                Profile::roce().tag_matching(true).defect(defect),
                name,
                timeout,
            );
            assert!(
                outcome.result == Verdict::Fail && outcome.detail.contains(symptom),
                "{outcome:?}"
            );
        }
    }

    #[test]
    fn the_probes_report_which_reading_a_card_follows() {
        for (name, quirk) in [
            ("assume-tag-late-add", Quirks::SUSPEND_ALL_MATCHING),
            ("assume-tag-overflow", Quirks::SURVIVABLE_EAGER_OVERFLOW),
            (
                "assume-tag-software-rendezvous",
                Quirks::TWO_STEP_SOFTWARE_RENDEZVOUS,
            ),
            ("assume-tag-few-buffers", Quirks::NEEDS_33_BUFFERS),
            ("tag-list", Quirks::TWO_STEP_EAGER),
            ("tag-rendezvous", Quirks::SHORT_FIN),
        ] {
            let [plain, other] = [Quirks::empty(), quirk]
                .map(|quirks| on(Profile::infiniband().quirks(quirks), name, TIMEOUT));
            assert!(
                [plain.result, other.result] == [Verdict::Pass; 2] && plain.detail != other.detail,
                "{plain:?} {other:?}"
            );
        }
    }

    #[test]
    fn a_missing_feature_is_a_skip_that_says_why() {
        for (profile, name, reason) in [
            (Profile::infiniband(), "raw-flow", "InfiniBand"),
            (Profile::roce(), "tag-list", "tag"),
        ] {
            let outcome = on(profile, name, TIMEOUT);
            assert!(
                outcome.result == Verdict::Skip && outcome.detail.contains(reason),
                "{outcome:?}"
            );
        }
    }

    #[test]
    fn a_port_with_no_gid_table_passes_raw_frames_and_skips_rdma() {
        let switchdev = Profile::roce().limits(|limits| limits.gids = 0);
        let [frames, rdma] =
            ["raw-flow", "rc-send"].map(|name| on(switchdev.clone(), name, TIMEOUT));
        assert_eq!(
            (frames.result, rdma.result),
            (Verdict::Pass, Verdict::Skip),
            "{frames:?}"
        );
        assert!(rdma.detail.contains("switchdev"), "{rdma:?}");
    }

    #[test]
    fn a_check_that_hangs_fails() {
        let card = Card::Embedded(Fabric::new().add_card(Profile::roce()));
        let outcome = perform(
            ("hang", |_| {
                loop {
                    thread::park()
                }
            }),
            &card,
            &ConnectOptions::default(),
            Duration::from_millis(50),
        );
        assert!(
            outcome.result == Verdict::Fail && outcome.detail.contains("did not end"),
            "{outcome:?}"
        );
    }
}
