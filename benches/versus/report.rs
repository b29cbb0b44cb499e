//! The results, as Markdown or as JSON.

use std::fmt;

use serde_json::{Map, Value, json};

use crate::growth::{COUNTS, Footprint, Growth, STEPS};
use crate::loops::{self, Set};
use crate::measure::{Cost, Measured};
use crate::rows::{FENCED, MAIN};
use crate::threads::{Contention, Spread};
use crate::workload::Column::{self, Fenced, Libmlx5, Raw, Safe};

pub struct Report {
    pub libmlx5: String,
    pub rows: Vec<Measured>,
    pub contention: Option<Contention>,
    pub growth: Vec<Growth>,
    pub footprint: Option<Footprint>,
}

/// One of our columns over libmlx5's.
struct Ratio {
    key: &'static str,
    name: &'static str,
    ours: Column,
    figure: fn(Cost) -> f64,
}

#[rustfmt::skip]
static RATIOS: [Ratio; 3] = [
    Ratio { key: "instructions", name: "instructions", ours: Safe, figure: |it| it.instructions },
    Ratio { key: "ns", name: "time", ours: Safe, figure: |it| it.ns },
    Ratio { key: "ns_with_lfence", name: "time, fenced", ours: Fenced, figure: |it| it.ns },
];

impl Ratio {
    fn of(&self, row: &Measured) -> Option<f64> {
        let figure = |column| row.costs.get(&column).copied().map(self.figure);
        Some(figure(self.ours)? / figure(Libmlx5)?).filter(|ratio| ratio.is_finite())
    }
}

struct Summary<'a> {
    ratio: &'a Ratio,
    mean: f64,
    worst: f64,
    worst_row: &'a str,
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

impl Report {
    pub fn cost(&self, row: &str, column: Column) -> Option<Cost> {
        let row = self.rows.iter().find(|it| it.name == row)?;
        row.costs.get(&column).copied()
    }

    /// The geometric mean over the main rows, if all of them were measured.
    fn mean(&self, figure: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let figures: Option<Vec<_>> = MAIN.iter().map(|row| figure(row.name)).collect();
        figures
            .map(|figures| geometric_mean(&figures))
            .filter(|mean| mean.is_finite())
    }

    /// Each ratio's name in JSON, its name in prose, and its value.
    fn means(&self) -> Vec<(&'static str, &'static str, f64)> {
        let ratio = |ours, theirs, of: fn(Cost) -> f64| {
            self.mean(|row| Some(of(self.cost(row, ours)?) / of(self.cost(row, theirs)?)))
        };
        let fenced = self.mean(|row| {
            let ours = (self.cost(&format!("{row}{FENCED}"), Safe)).or(self.cost(row, Safe))?;
            Some(ours.ns / self.cost(row, Libmlx5)?.ns)
        });
        #[rustfmt::skip]
        let means = [
            ("safe_over_libmlx5_instructions", "safe / libmlx5, instructions", ratio(Safe, Libmlx5, |it| it.instructions)),
            ("safe_over_libmlx5_ns", "safe / libmlx5, time", ratio(Safe, Libmlx5, |it| it.ns)),
            ("safe_with_lfence_over_libmlx5_ns", "safe with `lfence` / libmlx5, time", fenced),
        ];
        (means.into_iter())
            .filter_map(|(key, name, mean)| Some((key, name, mean?)))
            .collect()
    }

    /// The rows of one set, or the single calls.
    pub fn of(&self, set: Option<Set>) -> impl Iterator<Item = &Measured> {
        self.rows.iter().filter(move |row| row.set == set)
    }

    /// Each ratio of the whole loops, if all of them were measured.
    fn summaries(&self) -> Vec<Summary<'_>> {
        let rows: Vec<_> = self.of(Some(Set::Whole)).collect();
        let all = loops::all().into_iter().filter(|row| row.set == Set::Whole);
        if loops::ONLY.is_some() || rows.len() != all.count() {
            return Vec::new();
        }
        let summary = |ratio: &'static Ratio| {
            let values: Vec<_> = rows
                .iter()
                .map(|row| ratio.of(row))
                .collect::<Option<_>>()?;
            let (&worst, row) = (values.iter().zip(&rows)).max_by(|a, b| a.0.total_cmp(b.0))?;
            Some(Summary {
                ratio,
                mean: geometric_mean(&values),
                worst,
                worst_row: &row.name,
            })
        };
        RATIOS.iter().filter_map(summary).collect()
    }

    pub fn json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            let mut object = json!({ "name": row.name });
            for (column, Cost { instructions, ns }) in &row.costs {
                object[column.name()] = json!({ "instructions": instructions, "ns": ns });
            }
            for (&name, &value) in &row.notes {
                object[name] = value.into();
            }
            if let Some(set) = row.set {
                object["set"] = match set {
                    Set::Whole => "whole_loops",
                    Set::Other => "other_loops",
                    Set::Cliff => "cliffs",
                }
                .into();
            }
            for ratio in &RATIOS {
                if let Some(value) = ratio.of(row) {
                    object["over_libmlx5"][ratio.key] = value.into();
                }
            }
            object
        });
        let summaries = self.summaries().into_iter().map(|it| {
            let figures =
                json!({ "geometric_mean": it.mean, "worst": it.worst, "worst_row": it.worst_row });
            (it.ratio.key.into(), figures)
        });
        let means = self.means().into_iter();
        let spread =
            |Spread([low, median, high])| json!({ "p10": low, "p50": median, "p90": high });
        let growth = self.growth.iter().map(|row| {
            let steps =
                (STEPS.iter().zip(row.ns)).map(|(step, ns)| (step.replace(' ', "_"), json!(ns)));
            (row.kind.into(), steps.collect::<Map<_, _>>().into())
        });
        json!({
            "rows": rows.collect::<Value>(),
            "libmlx5_version": self.libmlx5,
            "whole_loops": summaries.collect::<Map<_, _>>(),
            "means": means.map(|(key, _, mean)| (key.into(), mean.into())).collect::<Map<_, _>>(),
            "two_threads": self.contention.as_ref().map(|it| json!({
                "shared_sender_ns": spread(it.shared_sender),
                "libmlx5_ns": spread(it.libmlx5),
                "qp_per_thread_ns": spread(it.qp_per_thread),
                "speed_up": spread(it.speed_up),
                "races": it.races,
            })),
            "growth": { "counts": COUNTS, "ns": growth.collect::<Map<_, _>>() },
            "bytes": self.footprint.as_ref().map(|it| json!({
                "default_qp": it.default_qp,
                "smallest_qp": it.smallest_qp,
                "send_slot": it.send_slot,
                "receive_slot": it.receive_slot,
            })),
        })
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.instructions.is_finite() {
            f.pad(&format!("{:.1}", self.ns))
        } else if self.ns.is_finite() {
            f.pad(&format!("{:.0} / {:.1}", self.instructions, self.ns))
        } else {
            f.pad(&format!("{:.1}", self.instructions))
        }
    }
}

fn line<T: fmt::Display>(f: &mut fmt::Formatter<'_>, name: &str, cells: &[T]) -> fmt::Result {
    write!(f, "| {name:<34} |")?;
    (cells.iter()).try_for_each(|cell| write!(f, " {cell:>15} |"))?;
    writeln!(f)
}

fn heading(f: &mut fmt::Formatter<'_>, name: &str, columns: &[&str]) -> fmt::Result {
    writeln!(f)?;
    line(f, name, columns)?;
    let rule = format!("{:->17}|", ":").repeat(columns.len());
    writeln!(f, "|{:-<36}|{rule}", "")
}

fn cell(row: &Measured, column: Column) -> String {
    (row.costs.get(&column).map(Cost::to_string)).unwrap_or_default()
}

impl Report {
    fn write_loops(&self, f: &mut fmt::Formatter<'_>, set: Set, title: &str) -> fmt::Result {
        let is_compared = set != Set::Cliff;
        let width = if is_compared { 6 } else { 1 };
        let [a, b, c] = RATIOS.each_ref().map(|ratio| ratio.name);
        if self.of(Some(set)).next().is_some() {
            heading(
                f,
                title,
                &["ours", "ns, fenced", "libmlx5", a, b, c][..width],
            )?;
        }
        for row in self.of(Some(set)) {
            let ratios = RATIOS.each_ref().map(|ratio| {
                ratio
                    .of(row)
                    .map(|it| format!("{it:.2}"))
                    .unwrap_or_default()
            });
            let cells = [
                [Safe, Fenced, Libmlx5].map(|column| cell(row, column)),
                ratios,
            ]
            .concat();
            line(f, &row.name, &cells[..width])?;
            for (name, value) in &row.notes {
                line(f, &format!("- {name}"), &[value])?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "CPU cost on ordinary memory, beside {}", self.libmlx5)?;
        self.write_loops(f, Set::Whole, "Instructions / ns for a message")?;
        let summaries = self.summaries();
        if !summaries.is_empty() {
            heading(
                f,
                "Those loops, ours / libmlx5",
                &["geometric mean", "worst", "worst row"],
            )?;
        }
        for it in summaries {
            let cells = [
                format!("{:.3}", it.mean),
                format!("{:.3}", it.worst),
                it.worst_row.into(),
            ];
            line(f, it.ratio.name, &cells)?;
        }
        self.write_loops(f, Set::Other, "Other loops")?;
        self.write_loops(f, Set::Cliff, "Cliffs")?;
        let is_main = |row: &Measured| MAIN.iter().any(|main| main.name == row.name);
        let calls: Vec<_> = self.of(None).collect();
        for rows in calls.chunk_by(|a, b| is_main(a) == is_main(b)) {
            let columns = [Safe, Raw, Libmlx5];
            heading(
                f,
                "Instructions / ns for one call",
                &columns.map(Column::name),
            )?;
            for row in rows {
                line(f, &row.name, &columns.map(|column| cell(row, column)))?;
            }
        }
        let means = self.means();
        if !means.is_empty() {
            heading(f, "Geometric mean of 14 single calls", &["ratio"])?;
        }
        for (_, name, mean) in means {
            line(f, name, &[format!("{mean:.3}")])?;
        }
        if let Some(it) = &self.contention {
            let title = format!("Two threads, {} races", it.races);
            heading(f, &title, &["p10", "median", "p90"])?;
            for (name, Spread(figures)) in [
                ("`SharedSender`, ns for a post", it.shared_sender),
                ("one libmlx5 QP, ns for a post", it.libmlx5),
                ("libmlx5 / `SharedSender`", it.speed_up),
                ("a QP per thread, ns for a post", it.qp_per_thread),
            ] {
                line(f, name, &figures.map(|figure| format!("{figure:.2}")))?;
            }
        }
        if !self.growth.is_empty() {
            let title = format!("Mean µs with {} / {}", COUNTS[0], COUNTS[1]);
            heading(f, &title, &[&STEPS[..], &["worst ratio"]].concat())?;
        }
        for row in &self.growth {
            let figure = |it: Option<f64>| it.map_or("-".into(), |it| format!("{it:.1}"));
            let both =
                |ns: [Option<f64>; 2]| ns.map(|ns| figure(ns.map(|ns| ns / 1e3))).join(" / ");
            let cells = [&row.ns.map(both)[..], &[figure(row.worst_ratio())]].concat();
            line(f, row.kind, &cells)?;
        }
        if let Some(it) = &self.footprint {
            heading(f, "Memory", &["bytes"])?;
            line(f, "a QP with the default options", &[it.default_qp])?;
            line(f, "a QP of depth 1", &[it.smallest_qp])?;
            line(f, "each further send slot", &[it.send_slot])?;
            line(f, "each further receive slot", &[it.receive_slot])?;
        }
        Ok(())
    }
}
