//! The results, as Markdown or as JSON.

use std::fmt;

use serde_json::{Map, Value, json};

use crate::growth::Footprint;
use crate::measure::{Cost, Measured};
use crate::rows::{FENCED, MAIN};
use crate::threads::{Contention, Spread};
use crate::workload::Column::{self, Floor, Libmlx5, Raw, Safe};

pub struct Report {
    pub libmlx5: String,
    pub rows: Vec<Measured>,
    pub contention: Option<Contention>,
    pub footprint: Option<Footprint>,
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
            ("raw_over_floor_instructions", "raw / floor, instructions", ratio(Raw, Floor, |it| it.instructions)),
        ];
        (means.into_iter())
            .filter_map(|(key, name, mean)| Some((key, name, mean?)))
            .collect()
    }

    pub fn json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            let mut object = json!({ "name": row.name });
            for (column, Cost { instructions, ns }) in &row.costs {
                object[column.name()] = json!({ "instructions": instructions, "ns": ns });
            }
            object
        });
        let means = self.means().into_iter();
        let spread =
            |Spread([low, median, high])| json!({ "p10": low, "p50": median, "p90": high });
        json!({
            "rows": rows.collect::<Value>(),
            "libmlx5_version": self.libmlx5,
            "means": means.map(|(key, _, mean)| (key.into(), mean.into())).collect::<Map<_, _>>(),
            "two_threads": self.contention.as_ref().map(|it| json!({
                "shared_sender_ns": spread(it.shared_sender),
                "libmlx5_ns": spread(it.libmlx5),
                "qp_per_thread_ns": spread(it.qp_per_thread),
                "speed_up": spread(it.speed_up),
                "races": it.races,
            })),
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
        if self.ns.is_finite() {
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

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "CPU cost on ordinary memory, beside {}", self.libmlx5)?;
        let is_main = |row: &Measured| MAIN.iter().any(|main| main.name == row.name);
        for rows in self.rows.chunk_by(|a, b| is_main(a) == is_main(b)) {
            heading(
                f,
                "Instructions / ns for one call",
                &Column::ALL.map(Column::name),
            )?;
            for row in rows {
                let cell = |column| row.costs.get(&column).map(Cost::to_string);
                line(
                    f,
                    &row.name,
                    &Column::ALL.map(cell).map(Option::unwrap_or_default),
                )?;
            }
        }
        let means = self.means();
        if !means.is_empty() {
            heading(f, "Geometric mean of the first table", &["ratio"])?;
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
