//! What every subcommand gives back.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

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
