//! `stripectl compare`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::bench_summary;
use super::percentiles::{self, Percentiles, check_sample_count, compute_required_samples};
use super::read::{Logs, ReadOptions, find_log_files, read_log_file};
use super::series::Series;
use super::statistics::{Comparison, RunStatistics};
use super::unit::Unit;
use crate::charts::MAX_LINES;
use crate::html_report::HtmlReport;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{
    Output, Verdict, escape_controls, format_table, format_warnings, make_row, style_error, style_success,
    style_warning,
};
use crate::{files, settings};

/// A warning is reported if the sample counts of the runs differ by more than this fraction.
const SAMPLE_COUNT_TOLERANCE: f64 = 0.1;

/// Compare two sets of runs at each percentile; exit with 0 if B is shown to be no worse, 1 if it is worse, or 3 if
/// the result is inconclusive
///
/// Without --tag it compares `response`, or the only tag.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The baseline: a log or .hgrm file, a directory from `bench`, or a directory of those directories or of logs, as
    /// from `bench --repeats`
    #[arg(value_name = "A")]
    baseline_path: PathBuf,
    /// The candidate to compare with the baseline
    #[arg(value_name = "B")]
    candidate_path: PathBuf,
    #[command(flatten)]
    read_options: ReadOptions,
    /// Write an HTML report with the curves of A and B
    #[arg(long = "html", value_name = "FILE")]
    html_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
    /// Ignore a change of up to this percentage
    #[arg(long = "tolerance", value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u32))]
    tolerance_percent: u32,
}

/// The runs of the baseline or of the candidate.
struct RunSet {
    runs: Vec<Series>,
    /// The `summary.json` in the directory of the first log, or null.
    summary: Value,
    /// Whether a run is missing tasks, or has an unreadable summary.
    may_be_incomplete: bool,
}

impl RunSet {
    fn read_runs(path: &Path, options: &ReadOptions, warnings: &mut Vec<String>) -> anyhow::Result<Self> {
        let log_paths = find_log_files(path);
        let mut runs = Vec::new();
        for log_path in &log_paths {
            let Logs { mut tags, warnings: log_warnings } = read_log_file(log_path, options)?;
            warnings.extend(log_warnings);
            let series =
                if tags.len() == 1 { tags.pop_first().map(|(_, series)| series) } else { tags.remove("response") };
            runs.push(series.with_context(|| {
                format!(
                    "{} has no tag \"response\"; select one of {:?} with --tag",
                    log_path.display(),
                    Vec::from_iter(tags.keys())
                )
            })?);
        }
        let name = path.display();
        ensure!(!runs.is_empty(), "{name} has no .hlog file");
        ensure!(runs.iter().all(|run| !run.merged.is_empty()), "{name} has a run with no samples");
        let mut run_set = Self { runs, summary: Value::Null, may_be_incomplete: false };
        run_set.read_summaries(&log_paths, warnings);
        if run_set.runs.len() == 1 {
            warnings.push(match run_set.iter_first_run_intervals().count() {
                0 | 1 => format!("{name} is one run of one interval, so its spread is unknown"),
                interval_count => format!(
                    "{name} is one run, so its spread is computed from its {interval_count} intervals; \
                     repeated runs give a better estimate"
                ),
            });
        }
        Ok(run_set)
    }

    /// Reads the summary of each of `log_paths`, and appends the deduplicated warnings to `warnings`.
    fn read_summaries(&mut self, log_paths: &[PathBuf], warnings: &mut Vec<String>) {
        let mut paths_by_warning = BTreeMap::<String, Vec<&PathBuf>>::new();
        for (index, log_path) in log_paths.iter().enumerate() {
            let mut add_warning = |warning: &str| paths_by_warning.entry(warning.into()).or_default().push(log_path);
            match bench_summary::read_sibling_summary(log_path) {
                Ok(Some(summary)) => {
                    for warning in bench_summary::list_warnings(&summary) {
                        add_warning(warning);
                    }
                    if bench_summary::is_incomplete(&summary) {
                        self.may_be_incomplete = true;
                        add_warning("the summary does not confirm that all tasks ran, so the latencies may be too low");
                    }
                    if index == 0 {
                        self.summary = summary;
                    }
                }
                Ok(None) => {}
                Err(error) => {
                    self.may_be_incomplete = true;
                    add_warning(&format!("the run may be incomplete: {error:#}"));
                }
            }
        }
        for (warning, paths) in paths_by_warning {
            let suffix = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
            warnings.push(format!("{}{suffix}: {warning}", paths[0].display()));
        }
    }

    fn list_sample_counts(&self) -> Vec<u64> {
        self.runs.iter().map(|run| run.merged.len()).collect()
    }

    /// Iterates over the non-empty intervals of the first run.
    fn iter_first_run_intervals(&self) -> impl Iterator<Item = &Percentiles> {
        self.runs[0].points.iter().map(|point| &point.percentiles).filter(|interval| interval.sample_count > 0)
    }

    /// Returns the statistics of `percentile`, which is at `index` in the selected percentiles. The values are
    /// nanoseconds if the unit is known. An unknown spread is infinite.
    fn compute_statistics(&self, index: usize, percentile: f64) -> RunStatistics {
        let run_values =
            self.runs.iter().map(|run| run.unit.convert_value(percentiles::get_value(&run.merged, percentile) as f64));
        let mut statistics = RunStatistics::from_values(run_values);
        if let [run] = &self.runs[..] {
            let intervals = self.iter_first_run_intervals();
            let values =
                Vec::from_iter(intervals.map(|interval| run.unit.convert_value(interval.values[index].1 as f64)));
            statistics.spread =
                if values.len() > 1 { RunStatistics::from_values(values).spread } else { f64::INFINITY };
        }
        statistics
    }
}

/// Returns the normalized unit of all runs, or fails if their values are not comparable.
fn find_common_unit(baseline: &RunSet, candidate: &RunSet, warnings: &mut Vec<String>) -> anyhow::Result<Unit> {
    let first_unit = baseline.runs[0].unit;
    for run in baseline.runs.iter().chain(&candidate.runs) {
        ensure!(
            run.unit.normalize() == first_unit.normalize(),
            "the values of one run are {}, and those of another are {}; specify the missing unit with --unit-ns",
            first_unit.describe_values(),
            run.unit.describe_values()
        );
    }
    if first_unit.get_ns().is_none() {
        warnings.push("no run states its unit, so all are assumed to have the same one".into());
    }
    Ok(first_unit.normalize())
}

fn style_verdict(verdict: Verdict, text: &str) -> String {
    match verdict {
        Verdict::Pass => style_success(text),
        Verdict::Fail => style_error(text),
        Verdict::Inconclusive => style_warning(text),
    }
}

/// Combines the `(percentile, verdict)` pairs in `verdicts`. Returns the overall verdict and a sentence that states it.
fn combine_verdicts(verdicts: &[(f64, Verdict)], may_be_incomplete: bool) -> (Verdict, String) {
    let list_percentiles = |expected: Verdict| {
        let matching = verdicts.iter().filter(|(_, verdict)| *verdict == expected);
        Vec::from_iter(matching.map(|(percentile, _)| format!("p{percentile}"))).join(", ")
    };
    let [failed, inconclusive, passed] = [Verdict::Fail, Verdict::Inconclusive, Verdict::Pass].map(list_percentiles);
    if !failed.is_empty() {
        (Verdict::Fail, format!("B is worse than A at {failed}."))
    } else if !inconclusive.is_empty() {
        (Verdict::Inconclusive, format!("B is not shown to be no worse than A at {inconclusive}."))
    } else if may_be_incomplete {
        (Verdict::Inconclusive, "B is not shown to be no worse than A, because a run of B may be incomplete.".into())
    } else {
        (Verdict::Pass, format!("B is no worse than A at {passed}."))
    }
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let inputs = [find_log_files(&options.baseline_path), find_log_files(&options.candidate_path)].concat();
    options.overwrite.check_outputs(&[(&options.html_path, OutputFormat::Html)], &inputs)?;
    let mut warnings = Vec::new();
    let percentiles = options.read_options.resolve_percentiles();
    let baseline = RunSet::read_runs(&options.baseline_path, &options.read_options, &mut warnings)?;
    let candidate = RunSet::read_runs(&options.candidate_path, &options.read_options, &mut warnings)?;
    let unit = find_common_unit(&baseline, &candidate, &mut warnings)?;
    let format_value = |value: f64| unit.format_value(value);

    let sample_counts = [baseline.list_sample_counts(), candidate.list_sample_counts()];
    let min_samples = sample_counts.iter().flatten().copied().min().unwrap_or(0);
    let max_samples = sample_counts.iter().flatten().copied().max().unwrap_or(0);
    ensure!(
        min_samples >= compute_required_samples(percentiles[0]),
        "a run has only {min_samples} samples, too few to compare"
    );
    if (max_samples - min_samples) as f64 > max_samples as f64 * SAMPLE_COUNT_TOLERANCE {
        warnings.push(format!("the runs have from {min_samples} to {max_samples} samples, so their loads may differ"));
    }
    if let Some(warning) = check_sample_count(min_samples, &percentiles) {
        warnings.push(warning);
    }

    let tolerance = f64::from(options.tolerance_percent) / 100.0;
    let mut rows = vec![make_row(["", "A", "B", "change", "spread", "highest A", "highest B", ""])];
    let mut json_results = Vec::new();
    let mut verdicts = Vec::new();
    for (index, &percentile) in percentiles.iter().enumerate() {
        let baseline_statistics = baseline.compute_statistics(index, percentile);
        let candidate_statistics = candidate.compute_statistics(index, percentile);
        let comparison = Comparison::from_statistics(baseline_statistics, candidate_statistics, tolerance);
        let (verdict, label) = if min_samples < compute_required_samples(percentile) {
            // Most runs have too few samples for the highest default percentiles, so those are ignored if they pass.
            let is_counted = options.read_options.has_explicit_percentiles() || !comparison.is_pass();
            (is_counted.then_some(Verdict::Inconclusive), "too few samples")
        } else if comparison.is_pass() {
            (Some(Verdict::Pass), comparison.as_str())
        } else if comparison == Comparison::Worse {
            (Some(Verdict::Fail), comparison.as_str())
        } else {
            (Some(Verdict::Inconclusive), comparison.as_str())
        };
        if let Some(verdict) = verdict {
            verdicts.push((percentile, verdict));
        }
        let ratio = candidate_statistics.median / baseline_statistics.median.max(unit.convert_value(1.0));
        let change_percent = (ratio - 1.0) * 100.0;
        let spread = baseline_statistics.spread.max(candidate_statistics.spread);
        rows.push(vec![
            format!("p{percentile}"),
            format_value(baseline_statistics.median),
            format_value(candidate_statistics.median),
            format!("{change_percent:+.1}%"),
            if spread.is_finite() { format_value(spread) } else { "unknown".into() },
            format_value(baseline_statistics.max),
            format_value(candidate_statistics.max),
            verdict.map_or(label.into(), |verdict| style_verdict(verdict, label)),
        ]);
        json_results.push(json!({
            "percentile": percentile,
            "a": baseline_statistics,
            "b": candidate_statistics,
            "change_percent": change_percent,
            "verdict": label,
        }));
    }
    rows.push(vec!["runs".into(), baseline.runs.len().to_string(), candidate.runs.len().to_string()]);
    let [baseline_total, candidate_total] =
        sample_counts.each_ref().map(|counts| counts.iter().map(|&count| u128::from(count)).sum::<u128>());
    rows.push(vec!["samples".into(), baseline_total.to_string(), candidate_total.to_string()]);

    let (verdict, conclusion) = combine_verdicts(&verdicts, candidate.may_be_incomplete);
    let differences = settings::list_differences(&baseline.summary, &candidate.summary);
    let json = json!({
        "worse": verdict == Verdict::Fail,
        "passed": verdict == Verdict::Pass,
        "conclusion": conclusion,
        "repeats": [baseline.runs.len(), candidate.runs.len()],
        "samples": sample_counts,
        "unit_ns": unit.get_ns(),
        "percentiles": json_results,
        "differences": differences,
        "warnings": warnings,
    });
    let mut difference_rows = Vec::new();
    if !differences.is_empty() {
        difference_rows.push(make_row(["setting", "A", "B"]));
    }
    for cells in &differences {
        difference_rows.push(cells.iter().map(|cell| escape_controls(cell)).collect());
    }
    if let Some(path) = &options.html_path {
        let title = format!("A: {}; B: {}", options.baseline_path.display(), options.candidate_path.display());
        let mut report = HtmlReport::new(&title, &warnings);
        report.add_table(&conclusion, &rows, &[0, 7]);
        report.add_latency_charts(&select_charted_runs(baseline, candidate), |_| false)?;
        if !difference_rows.is_empty() {
            report.add_table("Settings that differ", &difference_rows, &[0, 1, 2]);
        }
        files::write_file(path, report.render_html())?;
    }
    let text = format!(
        "{}\n{conclusion}\n{}{}",
        format_table(&rows),
        format_table(&difference_rows),
        format_warnings(&warnings)
    );
    Ok(Output { verdict, ..Output::new(text, json)? })
}

/// Returns up to `MAX_LINES / 2` runs of each set, tagged with their legend labels.
fn select_charted_runs(baseline: RunSet, candidate: RunSet) -> Logs {
    let mut logs = Logs::default();
    for (name, run_set) in [("A", baseline), ("B", candidate)] {
        let has_repeats = run_set.runs.len() > 1;
        for (run_number, run) in (1..).zip(run_set.runs).take(MAX_LINES / 2) {
            let label = if has_repeats { format!("{name}, run {run_number}") } else { name.into() };
            logs.tags.insert(label, run);
        }
    }
    logs
}
