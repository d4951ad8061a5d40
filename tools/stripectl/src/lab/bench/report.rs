//! Builds the `report.html` of a run.

use std::path::Path;

use serde_json::Value;
use striped_executor::{Explanation, SlowTask};

use super::summary::compute_submit_offset_seconds;
use super::{LOG_FILE_NAME, PeerRuns, RESPONSE_TAG};
use crate::html_report::HtmlReport;
use crate::lab::run::RunResult;
use crate::logs::percentiles::DEFAULT_PERCENTILES;
use crate::logs::read::{ReadOptions, read_log_file};
use crate::logs::report::make_percentile_rows;
use crate::terminal::{format_duration, make_row};
use crate::{charts, settings};

const MAX_LISTED_STALLS: usize = 12;

/// Builds the report from the log files in `directory` and those of `peer_runs`, so that it matches their contents.
pub fn build_report(
    title: &str,
    directory: &Path,
    peer_runs: &PeerRuns,
    result: &RunResult,
    summary: &Value,
    warnings: &[String],
) -> anyhow::Result<HtmlReport> {
    let read_run_log = |directory: &Path| read_log_file(&directory.join(LOG_FILE_NAME), &ReadOptions::default());
    let mut logs = read_run_log(directory)?;
    for (name, peer_run) in peer_runs {
        if let Some(series) = read_run_log(&peer_run.directory)?.tags.remove(RESPONSE_TAG) {
            logs.tags.insert(format!("response of {name}"), series);
        }
    }
    let mut report = HtmlReport::new(title, warnings);
    report.add_table("Percentiles", &make_percentile_rows(&logs, &DEFAULT_PERCENTILES), &[0]);
    report.add_latency_charts(&logs, |tag| tag == RESPONSE_TAG)?;
    report.add_chart("Tasks by stripe", charts::draw_bar_chart(&result.stripe_task_counts)?);
    report.add_table("The slowest tasks", &make_slow_task_rows(result), &[4, 5]);
    for (heading, pointer) in settings::SECTIONS {
        // These tables have an empty header row.
        let mut rows = vec![Vec::new()];
        rows.extend(settings::format_section(summary, pointer).into_iter().map(|(name, value)| vec![name, value]));
        report.add_table(heading, &rows, &[0, 1]);
    }
    Ok(report)
}

/// Whether `task` was queued behind `predecessor`, and was delayed either by it or by the same cause.
fn is_delayed_behind(task: &SlowTask, predecessor: &SlowTask) -> bool {
    let predecessor_start = predecessor.submitted_at + predecessor.wait;
    let task_start = task.submitted_at + task.wait;
    let expected_explanation = match predecessor.explanation {
        Explanation::LongItself => Explanation::BehindLongTask(predecessor.task),
        common_cause => common_cause,
    };
    task.explanation == expected_explanation
        && task.stripe == predecessor.stripe
        && predecessor_start < task_start
        && task.submitted_at < predecessor_start + predecessor.run
}

/// Returns a row for each stall, followed by a row that summarizes the tasks delayed behind it, if there are any.
fn make_slow_task_rows(result: &RunResult) -> Vec<Vec<String>> {
    let tasks = &result.slowest_tasks;
    let stalls = tasks.iter().filter(|task| !tasks.iter().any(|predecessor| is_delayed_behind(task, predecessor)));
    let mut rows = vec![make_row(["time", "stripe", "wait", "run", "task", "cause"])];
    for stall in stalls.take(MAX_LISTED_STALLS) {
        rows.push(vec![
            format!("{:.3} s", compute_submit_offset_seconds(&result.outcome, stall)),
            stall.stripe.to_string(),
            format_duration(stall.wait),
            format_duration(stall.run),
            stall.task.into(),
            stall.explanation.to_string(),
        ]);
        let delayed_tasks = Vec::from_iter(tasks.iter().filter(|task| is_delayed_behind(task, stall)));
        if let Some(max_wait) = delayed_tasks.iter().map(|task| task.wait).max() {
            let wait_cell = format!("up to {}", format_duration(max_wait));
            let task_cell = format!("↳ {} more of the slowest", delayed_tasks.len());
            rows.push(make_row(["", "", &wait_cell, "", &task_cell, "queued behind it"]));
        }
    }
    rows
}
