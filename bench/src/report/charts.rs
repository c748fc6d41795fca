//! Latency against load, and cost against tenants.

use std::path::Path;

use plotters::prelude::*;

use super::Results;
use crate::cases::RATES;

const COLOURS: [RGBColor; 4] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(120, 120, 120),
];

type Line = (&'static str, Vec<(f64, f64)>);

pub fn draw(results: &Results, directory: &Path) -> anyhow::Result<()> {
    let latency = |id: &str| {
        let point = |rate| {
            Some((
                f64::from(rate),
                results.median(&format!("{id}-{rate}"), "p99 µs")?,
            ))
        };
        RATES.into_iter().filter_map(point).collect()
    };
    let lines = [
        ("namegate, UDP to PROXY TCP", latency("latency")),
        ("dnsdist, UDP to PROXY TCP", latency("latency-dnsdist")),
        ("dnsdist, UDP to UDP", latency("latency-dnsdist-plain")),
    ];
    chart(
        &directory.join("latency.svg"),
        ("queries a second", "p99 latency, µs"),
        &lines,
    )?;

    let cost = |cases: &[(f64, &str)]| {
        cases
            .iter()
            .filter_map(|(tenants, id)| Some((*tenants, results.median(id, "CPU µs")?)))
            .collect()
    };
    let lines = [
        (
            "namegate, proxy-tenant",
            cost(&[
                (1.0, "udp"),
                (100.0, "tenants-100"),
                (1000.0, "tenants-1000"),
            ]),
        ),
        (
            "dnsdist, PROXY TCP",
            cost(&[(1.0, "udp-dnsdist"), (1000.0, "tenants-1000-dnsdist")]),
        ),
        (
            "namegate, edns",
            cost(&[
                (1.0, "edns-1"),
                (1000.0, "edns-1000"),
                (10_000.0, "edns-10000"),
            ]),
        ),
        (
            "bare relay",
            cost(&[(1.0, "udp-relay"), (1000.0, "tenants-1000-relay")]),
        ),
    ];
    chart(
        &directory.join("tenants.svg"),
        ("tenants", "CPU µs for each answer"),
        &lines,
    )
}

/// Both axes are logarithmic. With no points, no file is written.
fn chart(path: &Path, (across, up): (&str, &str), lines: &[Line]) -> anyhow::Result<()> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let span = |pick: fn(&(f64, f64)) -> f64| {
        points()
            .map(pick)
            .reduce(f64::min)
            .zip(points().map(pick).reduce(f64::max))
    };
    let Some(((left, right), (low, high))) = span(|point| point.0).zip(span(|point| point.1))
    else {
        return Ok(());
    };

    let area = SVGBackend::new(path, (760, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut builder = ChartBuilder::on(&area);
    builder
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(75);
    let mut chart = builder.build_cartesian_2d(
        (left * 0.9..right * 1.1).log_scale(),
        (low / 2.0..high * 8.0).log_scale(),
    )?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(across)
        .y_desc(up)
        .x_label_formatter(&whole)
        .y_label_formatter(&whole);
    mesh.label_style(("sans-serif", 16))
        .max_light_lines(0)
        .draw()?;
    for ((name, points), colour) in lines
        .iter()
        .zip(COLOURS)
        .filter(|((_, points), _)| !points.is_empty())
    {
        let series =
            LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(3);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
        chart.draw_series(series)?.label(*name).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
