//! Scenarios: shell scripts whose opening comment says what they need and where they run.
//! `docs/vm.md` describes that comment.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use super::programs::Program;
use crate::vm::command::Setting;

/// One script of `xtask/scenarios`.
#[derive(Debug, Default)]
pub struct Scenario {
    pub name: String,
    pub script: PathBuf,
    pub needs: Vec<Program>,
    /// It leaves the guest unfit for other scenarios.
    pub spoils_guest: bool,
    pub quick: Vec<Setting>,
    pub full: Vec<Setting>,
}

impl Scenario {
    /// The quick settings, or else those of `--full` that are not among them.
    pub fn settings(&self, full: bool) -> impl Iterator<Item = &Setting> {
        let listed = if full { &self.full } else { &self.quick };
        listed
            .iter()
            .filter(move |setting| !full || !self.quick.contains(setting))
    }
}

/// Every scenario in `directory`, by name.
pub fn load(directory: &Path) -> Result<Vec<Scenario>> {
    let mut scenarios = Vec::new();
    for file in fs::read_dir(directory)? {
        let script = file?.path();
        if script
            .extension()
            .is_some_and(|extension| extension == "sh")
        {
            let scenario = parse(&fs::read_to_string(&script)?)
                .with_context(|| format!("in {}", script.display()))?;
            let name = script
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            scenarios.push(Scenario {
                name,
                script,
                ..scenario
            });
        }
    }
    scenarios.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(scenarios)
}

fn parse(script: &str) -> Result<Scenario> {
    let mut scenario = Scenario::default();
    let header = script.lines().filter_map(|line| line.strip_prefix("#:"));
    let common = header
        .clone()
        .filter_map(|line| line.trim_start().strip_prefix("with "))
        .flat_map(str::split_whitespace);
    for line in header {
        let mut words = line.split_whitespace();
        match words.next().unwrap_or_default() {
            "quick" => scenario
                .quick
                .extend(settings(common.clone().chain(words))?),
            "full" => scenario.full.extend(settings(common.clone().chain(words))?),
            "with" => {}
            "needs" => scenario
                .needs
                .extend(words.map(str::parse).collect::<Result<Vec<_>>>()?),
            "spoils-guest" => scenario.spoils_guest = true,
            other => bail!("`#: {other}` is none of quick, full, with, needs and spoils-guest"),
        }
    }
    ensure!(
        !scenario.quick.is_empty() || !scenario.full.is_empty(),
        "without a `#: quick` or `#: full` line it would never run"
    );
    Ok(scenario)
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct Line {
    #[command(flatten)]
    setting: Setting,
}

/// Reads options of `cargo xtask vm`, once for each combination of the `{a,b}` choices in them.
/// Two cards are the default here, so that most scenarios can share a boot.
fn settings<'a>(words: impl Iterator<Item = &'a str>) -> Result<Vec<Setting>> {
    let mut lines = vec![String::from("--cards 2")];
    for word in words {
        let (before, rest) = word.split_once('{').unwrap_or((word, "}"));
        let (choices, after) = rest
            .split_once('}')
            .with_context(|| format!("`{word}` lacks its `}}`"))?;
        lines = lines
            .iter()
            .flat_map(|line| {
                choices
                    .split(',')
                    .map(move |choice| format!("{line} {before}{choice}{after}"))
            })
            .collect();
    }
    lines
        .iter()
        .map(|line| Ok(Line::try_parse_from(line.split_whitespace())?.setting))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::workspace;
    use crate::vm::Link::{Eth, Ib};

    #[test]
    fn choices_multiply() -> Result<()> {
        let scenario = parse(
            "# Text.\n#: quick --link {ib,eth} {,--user}\n#: full --cards 1 --env A={x,y}z\n",
        )?;
        let quick: Vec<_> = scenario
            .quick
            .iter()
            .map(|run| (run.machine.link, run.user, run.machine.cards))
            .collect();
        assert_eq!(
            quick,
            [
                (Ib, false, 2),
                (Ib, true, 2),
                (Eth, false, 2),
                (Eth, true, 2)
            ]
        );
        assert_eq!(scenario.full[1].env, [("A".into(), "yz".into())]);
        assert_eq!(scenario.full[1].machine.cards, 1);
        Ok(())
    }

    #[test]
    fn common_options_reach_every_run() -> Result<()> {
        let scenario = parse("#: quick --package c\n#: with --package a,b\n#: full\n")?;
        assert_eq!(scenario.quick[0].machine.packages.whole, ["a", "b", "c"]);
        assert_eq!(scenario.full[0].machine.packages.whole, ["a", "b"]);
        Ok(())
    }

    #[test]
    fn a_scenario_cannot_drop_out_through_a_typing_error() {
        for header in [
            "# quick",
            "#: quik",
            "#: quick --lnk ib",
            "#: quick --link {ib",
            "#: quick\n#: needs suite",
        ] {
            assert!(parse(header).is_err(), "{header}");
        }
    }

    #[test]
    fn our_scenarios_are_well_formed() -> Result<()> {
        assert!(!load(&workspace().join("xtask/scenarios"))?.is_empty());
        Ok(())
    }
}
