//! `stripectl report`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::ensure;
use serde_json::{Value, json};

use super::hgrm;
use super::percentiles::{Percentiles, check_sample_count, make_header};
use super::read::{LogReader, Logs, ReadOptions, find_log_files};
use super::series::Series;
use super::unit::Unit;
use crate::files;
use crate::html_report::HtmlReport;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{Output, escape_controls, format_table, format_warnings, parse_quantity};

/// Merge interval logs by tag, or overlay them, as a table, .hgrm, CSV, HTML or JSON
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Interval logs or .hgrm files of any program, gzipped or not; directories from `bench`; or - for standard input
    #[arg(required = true, value_name = "FILE")]
    input_paths: Vec<PathBuf>,
    #[command(flatten)]
    read_options: ReadOptions,
    /// Show each FILE separately, instead of merging them
    #[arg(long)]
    overlay: bool,
    /// Write a row for each interval, in the unit of its log
    #[arg(long = "csv", value_name = "FILE")]
    csv_path: Option<PathBuf>,
    /// Write the distribution in HdrHistogram's format; if there are several tags, select one with --tag
    #[arg(long = "hgrm", value_name = "FILE")]
    hgrm_path: Option<PathBuf>,
    /// Divide the values in the .hgrm file by this number
    #[arg(long, default_value = "1", value_parser = parse_quantity)]
    scale: f64,
    /// Write a self-contained HTML report with charts
    #[arg(long = "html", value_name = "FILE")]
    html_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
}

pub fn format_tag(tag: &str) -> String {
    if tag.is_empty() { "(no tag)".into() } else { escape_controls(tag) }
}

/// Returns a header row, followed by a row for each tag.
pub fn make_percentile_rows(logs: &Logs, percentiles: &[f64]) -> Vec<Vec<String>> {
    let mut rows = vec![make_header(&[""], percentiles)];
    for (tag, series) in &logs.tags {
        let format_value = |value| series.unit.format_value(series.unit.convert_value(value));
        let mut row = vec![format_tag(tag)];
        row.extend(Percentiles::new(&series.merged, percentiles).format_cells(format_value));
        rows.push(row);
    }
    rows
}

fn serialize_series(series: &Series, percentiles: &[f64]) -> Value {
    let mut json = json!(Percentiles::new(&series.merged, percentiles));
    if matches!(series.unit, Unit::Unknown { multiplier } if multiplier != 1.0) {
        let convert_number = |number: &mut Value| {
            *number = number.as_f64().map(|value| series.unit.convert_value(value)).into();
        };
        convert_number(&mut json["max"]);
        if let Some(values) = json["percentiles"].as_object_mut() {
            for number in values.values_mut() {
                convert_number(number);
            }
        }
    }
    json["unit_ns"] = series.unit.get_ns().into();
    json["intervals"] = series.interval_count.into();
    json
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let outputs = [
        (&options.hgrm_path, OutputFormat::Hgrm),
        (&options.html_path, OutputFormat::Html),
        (&options.csv_path, OutputFormat::IntervalsCsv),
    ];
    let inputs = Vec::from_iter(options.input_paths.iter().flat_map(|path| find_log_files(path)));
    options.overwrite.check_outputs(&outputs, &inputs)?;
    let mut logs = read_inputs(options)?;
    let percentiles = options.read_options.resolve_percentiles();
    if let Some(path) = &options.hgrm_path {
        let tags = Vec::from_iter(logs.tags.keys());
        ensure!(tags.len() == 1, "an .hgrm file holds one tag; select one of {tags:?} with --tag");
        let series = &logs.tags[tags[0]];
        files::write_file(path, hgrm::format_distribution(&series.merged, series.unit, options.scale))?;
    }
    let min_sample_count = logs.tags.values().map(|series| series.merged.len()).filter(|&count| count > 0).min();
    if let Some(warning) = min_sample_count.and_then(|count| check_sample_count(count, &percentiles)) {
        logs.warnings.push(warning);
    }
    let rows = make_percentile_rows(&logs, &percentiles);
    if let Some(path) = &options.html_path {
        let title = Vec::from_iter(options.input_paths.iter().map(|path| path.display().to_string())).join(", ");
        let mut report = HtmlReport::new(&title, &logs.warnings);
        report.add_table("Percentiles", &rows, &[0]);
        report.add_latency_charts(&logs, |_| true)?;
        files::write_file(path, report.render_html())?;
    }
    let text = format_table(&rows) + &format_warnings(&logs.warnings);
    let tags = BTreeMap::from_iter(logs.tags.iter().map(|(tag, series)| (tag, serialize_series(series, &percentiles))));
    Output::new(text, json!({ "tags": tags, "warnings": logs.warnings }))
}

/// Merges all inputs by tag. With `--overlay`, it merges each argument separately, and prefixes its tags with its path.
fn read_inputs(options: &Options) -> anyhow::Result<Logs> {
    let mut reader = LogReader::new(&options.read_options, options.csv_path.as_deref())?;
    let mut combined = Logs::default();
    let group_size = if options.overlay { 1 } else { options.input_paths.len() };
    for group in options.input_paths.chunks(group_size) {
        let group_name = group[0].display();
        let log_paths = Vec::from_iter(group.iter().flat_map(|path| find_log_files(path)));
        let log_count = log_paths.len();
        ensure!(log_count > 0, "there is no .hlog file in {group_name}");
        let Logs { tags, warnings } = reader.merge_files(&log_paths)?;
        if log_count > 1 {
            combined.warnings.push(if options.overlay {
                format!("the {log_count} logs in {group_name} are merged")
            } else {
                format!("{log_count} files are merged by tag; --overlay shows them separately")
            });
        }
        combined.warnings.extend(warnings);
        for (tag, series) in tags {
            let label = if options.overlay { format!("{group_name} {tag}").trim_end().into() } else { tag };
            combined.tags.insert(label, series);
        }
    }
    reader.flush_csv()?;
    Ok(combined)
}
