//! The main rows as an SVG bar chart, each bar a share of libmlx5's cost.

use std::fmt::Write;

use anyhow::{Context, Result};

use crate::measure::Cost;
use crate::report::Report;
use crate::rows::MAIN;
use crate::workload::Column;

const BARS: [(Column, &str, &str); 3] = [
    (Column::Safe, "safe API", "#1f6fb5"),
    (Column::Raw, "raw layer", "#7db8e8"),
    (Column::Floor, "C floor", "#a8a8a8"),
];
const LEFT: f64 = 130.0;
const TOP: f64 = 96.0;
/// The width of libmlx5's cost.
const PANEL: f64 = 330.0;
const GAP: f64 = 50.0;
const ROW: f64 = 38.0;
const BAR: f64 = 10.0;

fn text(svg: &mut String, x: f64, y: f64, style: &str, text: &str) -> Result<()> {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    Ok(writeln!(
        svg,
        r#"<text x="{x:.0}" y="{y:.0}" {style}>{text}</text>"#
    )?)
}

fn rectangle(svg: &mut String, [x, y, width, height]: [f64; 4], fill: &str) -> Result<()> {
    let size = format!(r#"width="{width:.1}" height="{height:.0}""#);
    Ok(writeln!(
        svg,
        r#"<rect x="{x:.0}" y="{y:.0}" {size} fill="{fill}"/>"#
    )?)
}

fn panel(
    svg: &mut String,
    report: &Report,
    x: f64,
    title: &str,
    of: fn(Cost) -> f64,
) -> Result<()> {
    text(svg, x, TOP - 28.0, r#"font-weight="bold""#, title)?;
    for (quarter, label) in (0..).zip(["0", "25%", "50%", "75%", "libmlx5"]) {
        let at = x + PANEL * f64::from(quarter) / 4.0;
        let colour = if quarter == 4 { "#c2410c" } else { "#dddddd" };
        rectangle(svg, [at, TOP - 4.0, 1.0, ROW * MAIN.len() as f64], colour)?;
        text(
            svg,
            at,
            TOP - 9.0,
            r#"text-anchor="middle" font-size="11""#,
            label,
        )?;
    }
    for (index, row) in (0..).zip(MAIN) {
        let figure = |column| {
            let figure = report.cost(row.name, column).map(of);
            (figure.filter(|it| it.is_finite())).context("the chart needs every row and its time")
        };
        for (bar, (column, _, colour)) in (0..).zip(BARS) {
            let y = TOP + ROW * f64::from(index) + BAR * f64::from(bar);
            let share = figure(column)? / figure(Column::Libmlx5)?;
            rectangle(svg, [x, y, PANEL * share, BAR - 1.0], colour)?;
            let label = format!("{:.0}%", 100.0 * share);
            text(
                svg,
                x + PANEL * share + 4.0,
                y + 8.0,
                r#"font-size="9""#,
                &label,
            )?;
        }
    }
    Ok(())
}

pub fn svg(report: &Report) -> Result<String> {
    let (width, height) = (
        LEFT + 2.0 * PANEL + 2.0 * GAP,
        TOP + ROW * MAIN.len() as f64 + 8.0,
    );
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" \
         width=\"{width}\" font-family=\"sans-serif\" font-size=\"13\" fill=\"#222222\">\n"
    );
    rectangle(&mut svg, [0.0, 0.0, width, height], "#ffffff")?;
    let title = format!(
        "CPU cost as a share of {}'s (less is better)",
        report.libmlx5
    );
    text(
        &mut svg,
        LEFT,
        22.0,
        r#"font-size="16" font-weight="bold""#,
        &title,
    )?;
    for (index, (_, name, colour)) in (0..).zip(BARS) {
        let x = LEFT + 110.0 * f64::from(index);
        rectangle(&mut svg, [x, 34.0, 12.0, 12.0], colour)?;
        text(&mut svg, x + 17.0, 45.0, "", name)?;
    }
    for (index, row) in (0..).zip(MAIN) {
        let y = TOP + ROW * f64::from(index) + 19.0;
        text(&mut svg, LEFT - 10.0, y, r#"text-anchor="end""#, row.name)?;
    }
    panel(&mut svg, report, LEFT, "Instructions", |it| it.instructions)?;
    panel(&mut svg, report, LEFT + PANEL + GAP, "Time", |it| it.ns)?;
    Ok(svg + "</svg>\n")
}
