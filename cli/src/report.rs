//! What every subcommand gives back.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::ops::Add;

use indicatif::{ProgressBar, ProgressStyle};
use mlx5_direct::tagged::TagEndpoint;
use serde::{Deserialize, Serialize};

/// The line that stands beside every figure from the software card.
pub const SIMULATED: &str =
    "The card is simulated: these times are a software model's, and say nothing of hardware.";

/// A result that prints as text or as JSON.
pub trait Report: Display + Serialize {
    /// Whether the command exits with success.
    fn passed(&self) -> bool {
        true
    }
}

/// A bar on standard error, which shows only on a terminal and vanishes when it is dropped.
pub fn progress(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}")
        .expect("a valid template");
    ProgressBar::new(steps).with_style(style)
}

/// Writes a line on standard error. A reader that has gone is no reason to stop.
pub fn remark(line: impl Display) {
    drop(writeln!(io::stderr(), "{line}"));
}

/// Who matched the tagged messages.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Matches {
    pub matched_by_card: u64,
    pub matched_in_software: u64,
}

impl Matches {
    pub fn of(endpoint: &TagEndpoint) -> Self {
        let statistics = endpoint.statistics();
        Self {
            matched_by_card: statistics.card_matches,
            matched_in_software: statistics.software_matches,
        }
    }
}

/// It saturates, since one side may be a peer's word.
impl Add for Matches {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            matched_by_card: self.matched_by_card.saturating_add(other.matched_by_card),
            matched_in_software: (self.matched_in_software)
                .saturating_add(other.matched_in_software),
        }
    }
}

impl Display for Matches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.matched_by_card, self.matched_in_software) {
            (card, 0) => write!(f, "{card} matched by the card"),
            (0, software) => write!(f, "{software} matched in software"),
            (card, software) => write!(f, "{card} matched by the card and {software} in software"),
        }
    }
}
