//! Renders charts as SVG. plotters escapes the text that it draws.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::logs::unit::Unit;
use crate::terminal::{format_nanoseconds, format_quantity};

pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A colour-blind-safe palette.
const PALETTE: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(70, 70, 70),
    RGBColor(150, 130, 0),
];
const CHART_WIDTH: u32 = 920;
const PLOT_HEIGHT: u32 = 360;
/// The height in pixels of a row of the legend, which is below the plot.
const LEGEND_ROW_HEIGHT: usize = 21;
/// The approximate width in pixels of a character in the legend.
const CHARACTER_WIDTH: usize = 8;
pub const MAX_LINES: usize = 16;

pub fn make_font(size: i32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&RGBColor(30, 34, 40))
}

pub fn make_centred_font(size: i32) -> TextStyle<'static> {
    make_font(size).pos(Pos::new(HPos::Center, VPos::Center))
}

pub fn render_svg(size: (u32, u32), draw: impl FnOnce(&Canvas<'_>) -> anyhow::Result<()>) -> anyhow::Result<String> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    canvas.fill(&WHITE)?;
    draw(&canvas)?;
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}

pub struct Line {
    pub name: String,
    /// `(x, y)` coordinates, where y is a latency.
    pub points: Vec<(f64, f64)>,
}

#[derive(PartialEq)]
pub enum TickMode {
    /// A tick at each integer. The bounds of the axis are rounded outwards to integers.
    Integers,
    /// Up to ten ticks, at positions that plotters selects.
    Automatic,
}

pub struct XAxis<'a> {
    pub title: &'a str,
    pub tick_mode: TickMode,
    pub format_label: &'a dyn Fn(&f64) -> String,
}

/// Returns the minimum and the maximum of `values`, or `None` if there are no values.
fn find_bounds(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let mut values = values.peekable();
    values.peek()?;
    Some(values.fold((f64::MAX, f64::MIN), |(min, max), value| (min.min(value), max.max(value))))
}

/// Draws `lines` with a logarithmic y axis. The y values are nanoseconds if `unit` is known, and otherwise raw
/// histogram values.
pub fn draw_line_chart(axis: XAxis<'_>, lines: &[Line], unit: Unit) -> anyhow::Result<String> {
    let all_points = lines.iter().flat_map(|line| &line.points);
    let (min_x, max_x) = find_bounds(all_points.clone().map(|&(x, _)| x)).unwrap_or((0.0, 1.0));
    let (min_y, max_y) = find_bounds(all_points.map(|&(_, y)| y)).unwrap_or((1.0, 10.0));
    // A log can contain arbitrary values. Clamp them to a range in which plotters can generate ticks.
    let mut min_x = min_x.clamp(-1e12, 1e12);
    let mut max_x = max_x.clamp(-1e12, 1e12);
    let min_exponent = min_y.max(1.0).log10().floor();
    let max_exponent = (max_y.max(1.0).log10() + 0.01).ceil().min(30.0);
    let mut x_label_count = 10;
    if axis.tick_mode == TickMode::Integers {
        min_x = min_x.floor();
        max_x = max_x.ceil().max(min_x + 1.0);
        x_label_count = (max_x - min_x) as usize + 1;
    }
    let legend_positions = compute_legend_positions(lines);
    let legend_height = legend_positions.last().map_or(0, |&(_, top)| top as usize + LEGEND_ROW_HEIGHT);
    render_svg((CHART_WIDTH, PLOT_HEIGHT + legend_height as u32), |canvas| {
        let (plot, legend) = canvas.split_vertically(PLOT_HEIGHT);
        let mut builder = ChartBuilder::on(&plot);
        builder.margin(12).margin_right(36).x_label_area_size(44).y_label_area_size(64);
        let x_range = min_x..max_x.max(min_x + 1e-3);
        let y_range = min_exponent.min(max_exponent - 1.0)..max_exponent;
        let mut chart = builder.build_cartesian_2d(x_range, y_range)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(225, 228, 232))
            .label_style(make_font(15))
            .axis_desc_style(make_font(16))
            .x_desc(axis.title)
            .x_labels(x_label_count)
            .x_label_formatter(axis.format_label)
            .y_labels((max_exponent - min_exponent) as usize + 1)
            .y_label_formatter(&|&exponent| format_power_of_ten(exponent, unit))
            .draw()?;
        let project_point = |&(x, y): &(f64, f64)| (x.clamp(min_x, max_x), y.max(1.0).log10().min(max_exponent));
        for ((line, colour), &(left, top)) in lines.iter().zip(PALETTE.iter().cycle()).zip(&legend_positions) {
            let points = line.points.iter().map(project_point);
            chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
            if line.points.len() <= 30 {
                chart.draw_series(points.map(|point| Circle::new(point, 3, colour.filled())))?;
            }
            legend.draw(&Rectangle::new([(left, top + 4), (left + 18, top + 8)], colour.filled()))?;
            legend.draw_text(&line.name, &make_font(16), (left + 24, top))?;
        }
        Ok(())
    })
}

/// Returns the label of the y axis at `exponent`, which is empty unless `exponent` is an integer.
fn format_power_of_ten(exponent: f64, unit: Unit) -> String {
    if exponent.fract() != 0.0 {
        return String::new();
    }
    match unit {
        Unit::Known { .. } => format_nanoseconds(10_f64.powf(exponent)).replace(".00", "").replace(".0", ""),
        Unit::Unknown { multiplier } => {
            let value = 10_f64.powf(exponent) / multiplier;
            if value < 1.0 { value.to_string() } else { format_quantity(value) }
        }
    }
}

/// Returns the top left corner of each legend entry. Entries run left to right, and wrap at the chart's width.
fn compute_legend_positions(lines: &[Line]) -> Vec<(i32, i32)> {
    const LEFT_MARGIN: usize = 76;
    let mut positions = Vec::new();
    let mut left = LEFT_MARGIN;
    let mut top = 0;
    for line in lines.iter().take(MAX_LINES) {
        let width = 44 + CHARACTER_WIDTH * line.name.chars().count();
        if left > LEFT_MARGIN && left + width > CHART_WIDTH as usize {
            left = LEFT_MARGIN;
            top += LEGEND_ROW_HEIGHT;
        }
        positions.push((left as i32, top as i32));
        left += width;
    }
    positions
}

/// Draws one bar per stripe. `task_counts` is indexed by stripe.
pub fn draw_bar_chart(task_counts: &[u64]) -> anyhow::Result<String> {
    let max_y = task_counts.iter().max().map_or(1, |&max_count| max_count + max_count / 10 + 1) as f64;
    let stripe_count = task_counts.len();
    render_svg((CHART_WIDTH, 220), |canvas| {
        let mut builder = ChartBuilder::on(canvas);
        builder.margin(12).margin_right(36).x_label_area_size(44).y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(-0.5..stripe_count as f64 - 0.5, 0.0..max_y)?;
        let format_index = |x: &f64| if x.fract() == 0.0 { format!("{:.0}", x.abs()) } else { String::new() };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(225, 228, 232))
            .label_style(make_font(15))
            .axis_desc_style(make_font(16))
            .x_desc("stripe")
            .x_labels(stripe_count.clamp(2, 16))
            .x_label_formatter(&format_index)
            .y_labels(4)
            .y_label_formatter(&|&count| format_quantity(count))
            .draw()?;
        let half_width = if stripe_count < 4 { 0.1 * stripe_count as f64 } else { 0.4 };
        chart.draw_series(task_counts.iter().enumerate().map(|(index, &count)| {
            let x = index as f64;
            Rectangle::new([(x - half_width, 0.0), (x + half_width, count as f64)], PALETTE[0].filled())
        }))?;
        Ok(())
    })
}
