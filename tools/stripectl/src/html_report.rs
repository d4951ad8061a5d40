//! A report as one self-contained HTML file. maud escapes all text; only the SVG charts are inserted unescaped.

use anstream::adapter::strip_str;
use maud::{DOCTYPE, Html, html};

use crate::charts::{self, Line, MAX_LINES, TickMode, XAxis};
use crate::logs::percentiles::{self, Percentiles};
use crate::logs::read::Logs;
use crate::logs::report::format_tag;
use crate::logs::series::Series;
use crate::logs::unit::Unit;

/// The upper bound of the percentile axis, which counts nines: 2 is p99, and 3 is p99.9.
const MAX_NINES: f64 = 9.0;
const STYLESHEET: &str = "\
    body{font:15px/1.45 system-ui,sans-serif;color:#1e2228;background:#fff;\
    max-width:940px;margin:24px auto;padding:0 16px}\
    h1{font-size:22px;overflow-wrap:anywhere}h2{font-size:17px;margin:28px 0 6px}svg{max-width:100%;height:auto}\
    table{border-collapse:collapse;font-variant-numeric:tabular-nums;font-size:14px}\
    th,td{padding:3px 10px;text-align:right;border-bottom:1px solid #e1e4e8;white-space:nowrap}\
    .text{text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:7em}\
    .warnings{background:#fff6dd;border-left:4px solid #e69f00;padding:8px 12px 8px 30px}";

pub struct HtmlReport {
    title: String,
    sections: Vec<Html>,
}

impl HtmlReport {
    pub fn new(title: &str, warnings: &[String]) -> Self {
        let warning_list = html! {
            @if !warnings.is_empty() {
                ul.warnings { @for warning in warnings { li { (warning) } } }
            }
        };
        Self { title: title.into(), sections: vec![warning_list] }
    }

    /// Adds the percentile curves of `logs`, and a timeline chart for each tag for which `has_timeline` is true.
    pub fn add_latency_charts(&mut self, logs: &Logs, has_timeline: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let mut charted_tags = Vec::from_iter(logs.tags.iter().filter(|(_, series)| !series.merged.is_empty()));
        let heading = if charted_tags.len() > MAX_LINES {
            format!("By percentile: the first {MAX_LINES} tags")
        } else {
            "By percentile".into()
        };
        charted_tags.truncate(MAX_LINES);

        // Only values with comparable units share an axis.
        let mut curves_by_unit = Vec::<(Unit, Vec<Line>)>::new();
        for &(tag, series) in &charted_tags {
            let unit = series.unit.normalize();
            let line = Line { name: format_tag(tag), points: compute_percentile_curve(series) };
            match curves_by_unit.iter_mut().find(|(other_unit, _)| *other_unit == unit) {
                Some((_, curves)) => curves.push(line),
                None => curves_by_unit.push((unit, vec![line])),
            }
        }
        let format_percentile =
            |nines: &f64| format!("{:.*}%", (*nines - 2.0).max(0.0) as usize, convert_nines_to_percentile(*nines));
        for (unit, curves) in curves_by_unit {
            let suffix = if unit.get_ns().is_some() { "" } else { " (no stated unit)" };
            let axis = XAxis { title: "percentile", tick_mode: TickMode::Integers, format_label: &format_percentile };
            self.add_chart(&format!("{heading}{suffix}"), charts::draw_line_chart(axis, &curves, unit)?);
        }

        let format_seconds = |seconds: &f64| format!("{}", (seconds * 1000.0).round() / 1000.0);
        for (tag, series) in charted_tags {
            if series.interval_count > 0 && has_timeline(tag) {
                let title = "seconds, at each interval's start";
                let axis = XAxis { title, tick_mode: TickMode::Automatic, format_label: &format_seconds };
                let chart = charts::draw_line_chart(axis, &compute_timeline(series), series.unit)?;
                self.add_chart(&format!("Over time: {}", format_tag(tag)), chart);
            }
        }
        Ok(())
    }

    pub fn add_chart(&mut self, heading: &str, svg: String) {
        self.sections.push(html! { h2 { (heading) } (Html::from_already_escaped(svg)) });
    }

    /// Adds a table whose header is `rows[0]`. The columns in `text_columns` are styled as text, the others as numbers.
    pub fn add_table(&mut self, heading: &str, rows: &[Vec<String>], text_columns: &[usize]) {
        self.sections.push(html! {
            h2 { (heading) }
            table { @for (row_index, row) in rows.iter().enumerate() {
                tr { @for (column, cell) in row.iter().map(|cell| strip_str(cell).to_string()).enumerate() {
                    @if row_index == 0 {
                        th.text[text_columns.contains(&column)] { (cell) }
                    } @else {
                        td.text[text_columns.contains(&column)] { (cell) }
                    }
                } }
            } }
        });
    }

    pub fn render_html(&self) -> String {
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width";
                    title { (self.title) }
                    style { (Html::from_already_escaped_const(STYLESHEET)) }
                }
                body { h1 { (self.title) } @for section in &self.sections { (section) } }
            }
        };
        document.into_string()
    }
}

fn convert_nines_to_percentile(nines: f64) -> f64 {
    100.0 * (1.0 - 0.1_f64.powf(nines))
}

/// Converts `value`, from a histogram of `series`, to the y coordinate that `charts::draw_line_chart` expects.
fn compute_y_coordinate(series: &Series, value: u64) -> f64 {
    value as f64 * series.unit.get_ns().unwrap_or(1.0)
}

/// Returns points whose x coordinate is the number of nines. The last is the maximum, at `log10(sample count)` nines.
fn compute_percentile_curve(series: &Series) -> Vec<(f64, f64)> {
    let last_nines = (series.merged.len() as f64).log10().min(MAX_NINES);
    let mut points = Vec::new();
    for nines in (0..).map(|step| f64::from(step) / 20.0).take_while(|&nines| nines < last_nines) {
        // At percentile 0, a histogram returns the lower bound of a bucket instead of the upper bound.
        let percentile = convert_nines_to_percentile(nines).max(1e-9);
        points.push((nines, compute_y_coordinate(series, percentiles::get_value(&series.merged, percentile))));
    }
    points.push((last_nines, compute_y_coordinate(series, series.merged.max())));
    points
}

/// Returns a line over time for the maximum, followed by one for each percentile in descending order.
fn compute_timeline(series: &Series) -> Vec<Line> {
    let mut points = Vec::from_iter(series.points.iter().filter(|point| point.percentiles.sample_count > 0));
    points.sort_by(|left, right| left.start_seconds.total_cmp(&right.start_seconds));
    let make_line = |name: String, get_value: &dyn Fn(&Percentiles) -> u64| Line {
        name,
        points: Vec::from_iter(
            points
                .iter()
                .map(|point| (point.start_seconds, compute_y_coordinate(series, get_value(&point.percentiles)))),
        ),
    };
    let max_sample_count = points.iter().map(|point| point.percentiles.sample_count).max().unwrap_or(0);
    let mut lines = vec![make_line("max".into(), &|interval| interval.max)];
    for (index, &(percentile, _)) in series.points[0].percentiles.values.iter().enumerate().rev() {
        // A percentile with too few samples per interval equals the maximum, so its line would cover that line.
        if index == 0 || max_sample_count >= percentiles::compute_required_samples(percentile) {
            lines.push(make_line(format!("p{percentile}"), &|interval| interval.values[index].1));
        }
    }
    lines
}
