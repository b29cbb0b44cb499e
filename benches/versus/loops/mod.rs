//! Whole loops: what a program pays for each message, in steady state.
//!
//! To add rows, write a file that has `ROWS`, and name it below. A row's side is a plain function
//! that makes its queues, and gives the [`Probe`] the parts to measure; cliffs.rs has short ones.
//! libmlx5's side goes in any C file in peer/.

mod c_api;
mod cliffs;
mod dc;
mod echo;
mod frames;
mod loans;
mod orders;
pub mod program;
mod receives;
mod sends;
mod session;
mod stamps;
mod tags;
mod traffic;

use anyhow::Result;

use crate::peer::Peer;
use crate::probe::Probe;

#[rustfmt::skip]
const FILES: &[&[Loop]] = &[
    echo::ROWS,
    sends::ROWS,
    receives::ROWS,
    frames::ROWS,
    tags::ROWS,
    loans::ROWS,
    orders::ROWS,
    session::ROWS,
    stamps::ROWS,
    dc::ROWS,
    c_api::ROWS,
    cliffs::ROWS,
];

/// The table that a row is shown in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Set {
    /// The 20 loops of the geometric mean.
    Whole,
    /// Loops of the lean calls and of particular features.
    Other,
    Cliff,
}

pub type Ours = fn(&mut Probe) -> Result<()>;
pub type Theirs = fn(&mut Probe, &mut Peer) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Loop {
    pub name: &'static str,
    pub set: Set,
    pub ours: Option<Ours>,
    /// Ours with the `lfence` that libmlx5 has for each CQE. It is only timed.
    pub fenced: Option<Ours>,
    pub libmlx5: Option<Theirs>,
}

impl Loop {
    pub const fn new(name: &'static str, set: Set) -> Self {
        Self {
            name,
            set,
            ours: None,
            fenced: None,
            libmlx5: None,
        }
    }

    pub const fn ours(mut self, run: Ours) -> Self {
        self.ours = Some(run);
        self
    }

    pub const fn fenced(mut self, run: Ours) -> Self {
        self.fenced = Some(run);
        self
    }

    pub const fn libmlx5(mut self, run: Theirs) -> Self {
        self.libmlx5 = Some(run);
        self
    }
}

/// If it is set, the build has only the loops whose names begin with it, and no fenced twins or
/// single calls. The compiler then generates no code for the rest, which is most of a rebuild.
pub const ONLY: Option<&str> = option_env!("VERSUS_ONLY");

const fn begins_with(name: &str, start: &str) -> bool {
    let (name, start, mut at) = (name.as_bytes(), start.as_bytes(), 0);
    while at < start.len() && at < name.len() && name[at] == start[at] {
        at += 1;
    }
    at == start.len()
}

/// The rows of this build, and then room for more.
const BUILT: [Option<Loop>; 256] = {
    let (mut built, mut count, mut file) = ([None; 256], 0, 0);
    while file < FILES.len() {
        let mut rows = FILES[file];
        while let [row, rest @ ..] = rows {
            built[count] = match ONLY {
                None => Some(*row),
                Some(start) if begins_with(row.name, start) => Some(Loop {
                    fenced: None,
                    ..*row
                }),
                Some(_) => None,
            };
            (rows, count) = (rest, count + 1);
        }
        file += 1;
    }
    built
};

pub fn all() -> Vec<Loop> {
    let mut rows: Vec<_> = BUILT.into_iter().flatten().collect();
    rows.sort_by_key(|row| row.set);
    rows
}
