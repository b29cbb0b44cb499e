//! The whole loops as an SVG bar chart, each bar a share of libmlx5's cost.

use std::fmt::Write;

use anyhow::{Context, Result};

use crate::loops::Set;
use crate::measure::Cost;
use crate::report::Report;
use crate::workload::Column;

const COLOUR: &str = "#1f6fb5";
const LEFT: f64 = 130.0;
const TOP: f64 = 76.0;
/// The width of libmlx5's cost.
const PANEL: f64 = 260.0;
const GAP: f64 = 120.0;
const ROW: f64 = 20.0;
const BAR: f64 = 13.0;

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
        rectangle(
            svg,
            [
                at,
                TOP - 4.0,
                1.0,
                ROW * report.of(Some(Set::Whole)).count() as f64,
            ],
            colour,
        )?;
        text(
            svg,
            at,
            TOP - 9.0,
            r#"text-anchor="middle" font-size="11""#,
            label,
        )?;
    }
    for (index, row) in (0..).zip(report.of(Some(Set::Whole))) {
        let figure = |column| {
            let figure = report.cost(&row.name, column).map(of);
            (figure.filter(|it| it.is_finite())).context("the chart needs every row and its time")
        };
        let y = TOP + ROW * f64::from(index);
        let share = figure(Column::Safe)? / figure(Column::Libmlx5)?;
        rectangle(svg, [x, y, PANEL * share, BAR], COLOUR)?;
        let label = format!("{:.0}%", 100.0 * share);
        text(
            svg,
            x + PANEL * share + 4.0,
            y + 11.0,
            r#"font-size="11""#,
            &label,
        )?;
    }
    Ok(())
}

pub fn svg(report: &Report) -> Result<String> {
    let (width, height) = (
        LEFT + 2.0 * PANEL + 2.0 * GAP,
        TOP + ROW * report.of(Some(Set::Whole)).count() as f64 + 8.0,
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
    for (index, row) in (0..).zip(report.of(Some(Set::Whole))) {
        let y = TOP + ROW * f64::from(index) + 11.0;
        text(&mut svg, LEFT - 10.0, y, r#"text-anchor="end""#, &row.name)?;
    }
    panel(&mut svg, report, LEFT, "Instructions", |it| it.instructions)?;
    panel(&mut svg, report, LEFT + PANEL + GAP, "Time", |it| it.ns)?;
    Ok(svg + "</svg>\n")
}
