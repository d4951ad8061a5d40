//! `stripectl sweep`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;
use serde_json::json;
use striped_executor::placement::Topology;

use super::run::Trial;
use super::setup::{ExecutorConfig, ExecutorOptions};
use super::workload::Workload;
use super::{install_interrupt_handler, is_interrupted, validity};
use crate::charts::{self, Line, TickMode, XAxis};
use crate::files;
use crate::html_report::HtmlReport;
use crate::logs::percentiles::{self, DEFAULT_PERCENTILES, Percentiles, make_header, parse_percentile};
use crate::logs::unit::Unit;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{
    Output, Progress, Verdict, format_nanoseconds, format_quantity, format_table, format_warnings, parse_duration,
    parse_quantity,
};

/// The number of additional runs that bisect between the highest rate that met the goal and the next higher rate.
const BISECTION_STEPS: u32 = 3;

/// Measure response time against offered rate, and find the highest rate that meets a latency goal
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The lowest rate
    #[arg(long = "from", value_name = "FROM", default_value = "100k", value_parser = parse_quantity)]
    min_rate: f64,
    /// The highest rate. The sweep ends earlier if the executor saturates
    #[arg(long = "to", value_name = "TO", default_value = "50M", value_parser = parse_quantity)]
    max_rate: f64,
    /// The number of rates, which are spaced geometrically
    #[arg(long = "steps", value_name = "STEPS", default_value_t = 10)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=1000))]
    step_count: u32,
    /// The rates to measure, instead of --from, --to and --steps
    #[arg(long, value_delimiter = ',', value_parser = parse_quantity)]
    #[arg(conflicts_with_all = ["min_rate", "max_rate", "step_count"])]
    rates: Vec<f64>,
    /// A latency goal such as 'p99<2us'. The exit status is 1 if no rate meets it
    #[arg(long, value_parser = parse_goal)]
    goal: Option<LatencyGoal>,
    /// The measured period at each rate
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_duration)]
    duration: Duration,
    /// Write an HTML report with the curve
    #[arg(long = "html", value_name = "FILE")]
    html_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    executor: ExecutorOptions,
}

#[derive(Clone, Copy)]
struct LatencyGoal {
    percentile: f64,
    /// The exclusive upper bound on the response time at `percentile`.
    limit: Duration,
}

fn parse_goal(text: &str) -> Result<LatencyGoal, String> {
    let (percentile, limit) = text.split_once('<').ok_or("expected a quoted goal such as 'p99<2us'")?;
    Ok(LatencyGoal {
        percentile: parse_percentile(percentile)?,
        limit: parse_duration(limit.trim_start_matches('=').trim())?,
    })
}

/// The measurement at one offered rate.
#[derive(Serialize)]
struct StepResult {
    rate: f64,
    achieved_rate: f64,
    #[serde(rename = "kept_up")]
    is_sustained: bool,
    meets_goal: Option<bool>,
    response: Percentiles,
}

/// Returns the highest rate that met the goal, and the next higher rate that was measured.
fn find_knee_bounds(steps: &[StepResult]) -> (Option<f64>, Option<f64>) {
    let passing_rates = steps.iter().filter(|step| step.meets_goal == Some(true)).map(|step| step.rate);
    let passing_rate = passing_rates.max_by(f64::total_cmp);
    let higher_rates = steps.iter().map(|step| step.rate).filter(|&rate| Some(rate) > passing_rate);
    (passing_rate, higher_rates.min_by(f64::total_cmp))
}

/// Returns the rates to measure, in ascending order.
fn list_rates(options: &Options) -> Vec<f64> {
    let mut rates = options.rates.clone();
    if rates.is_empty() {
        let ratio = (options.max_rate / options.min_rate).powf(1.0 / f64::from(options.step_count - 1));
        for step_index in 0..options.step_count {
            rates.push((options.min_rate * ratio.powi(step_index as i32)).round().max(1.0));
        }
    }
    rates.sort_by(f64::total_cmp);
    rates
}

fn measure_rate(
    options: &Options,
    config: &ExecutorConfig,
    percentiles: &[f64],
    rate: f64,
) -> anyhow::Result<StepResult> {
    let (load, _) = options.workload.build_load(rate, options.duration, config.producer_count)?;
    let trial = Trial { config, workload: &options.workload, load: &load };
    let outcome = trial.run_executor(None, |_| ())?.outcome;
    let is_sustained = validity::is_rate_sustained(&load, &outcome);
    let response = &outcome.times.response;
    let is_goal_met = |goal: LatencyGoal| {
        is_sustained
            && !response.is_empty()
            && u128::from(percentiles::get_value(response, goal.percentile)) < goal.limit.as_nanos()
    };
    Ok(StepResult {
        rate,
        achieved_rate: validity::compute_achieved_rate(&outcome),
        is_sustained,
        meets_goal: options.goal.map(is_goal_met),
        response: Percentiles::new(response, percentiles),
    })
}

/// Measures each rate and then bisects. Returns the results ordered by rate, without that of an interrupted run.
fn measure_steps(options: &Options, config: &ExecutorConfig, percentiles: &[f64]) -> anyhow::Result<Vec<StepResult>> {
    let rates = list_rates(options);
    let bisection_count = if options.goal.is_some() { BISECTION_STEPS } else { 0 };
    let progress = Progress::new("sweeping", rates.len() as u64 + u64::from(bisection_count));
    let add_step = |steps: &mut Vec<StepResult>, rate: f64| {
        let step = measure_rate(options, config, percentiles, rate)?;
        progress.advance(1);
        if !is_interrupted() {
            steps.push(step);
        }
        anyhow::Ok(())
    };
    // A small shortfall may be transient host noise. A shortfall of over 20% indicates saturation.
    let is_saturated = |step: &StepResult| !step.is_sustained && step.achieved_rate < step.rate * 0.8;
    let mut steps = Vec::new();
    for rate in rates {
        if is_interrupted() || steps.last().is_some_and(is_saturated) {
            break;
        }
        add_step(&mut steps, rate)?;
    }
    for _ in 0..bisection_count {
        if is_interrupted() {
            break;
        }
        let (Some(passing_rate), Some(failing_rate)) = find_knee_bounds(&steps) else { break };
        add_step(&mut steps, (passing_rate * failing_rate).sqrt().round())?;
    }
    steps.sort_by(|left, right| left.rate.total_cmp(&right.rate));
    Ok(steps)
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    ensure!(options.workload.trace_path.is_none(), "sweep does not support --trace, because a trace has a fixed rate");
    let Options { min_rate, max_rate, .. } = options;
    ensure!(min_rate < max_rate, "--from ({min_rate}) must be less than --to ({max_rate})");
    options.overwrite.check_outputs(&[(&options.html_path, OutputFormat::Html)], &options.executor.plan_path)?;
    let topology = Topology::of_this_host()?;
    let config = options.executor.resolve_config(&topology)?;
    install_interrupt_handler()?;
    let mut warnings = validity::list_host_warnings(&topology, &config, &validity::measure_host_jitter(&config)?);

    let mut percentiles = DEFAULT_PERCENTILES.to_vec();
    if let Some(goal) = options.goal {
        percentiles.push(goal.percentile);
    }
    percentiles.sort_by(f64::total_cmp);
    percentiles.dedup();
    let steps = measure_steps(options, &config, &percentiles)?;

    let (passing_rate, failing_rate) = find_knee_bounds(&steps);
    if let Some(step) = steps.iter().find(|step| step.meets_goal == Some(false) && Some(step.rate) < passing_rate) {
        warnings.push(format!(
            "the goal was missed at the lower rate of {}: the host is noisy, or the stripe parks",
            format_quantity(step.rate)
        ));
    }
    let required_samples = options.goal.map_or(0, |goal| percentiles::compute_required_samples(goal.percentile));
    if let Some(step) = steps.iter().rfind(|step| step.response.sample_count < required_samples) {
        warnings.push(format!(
            "rates of up to {} per second have too few samples for the goal; increase --duration",
            format_quantity(step.rate)
        ));
    }
    if is_interrupted() {
        warnings.push("the sweep was interrupted".into());
    }
    let conclusion = options.goal.map(|LatencyGoal { percentile, limit }| match passing_rate.map(format_quantity) {
        Some(rate) if failing_rate.is_none() => format!(
            "The knee was not reached: p{percentile} is still under {limit:?} at {rate} per second, \
             the highest rate measured."
        ),
        Some(rate) => format!("The highest rate with p{percentile} under {limit:?} is {rate} per second."),
        None => format!("No rate has p{percentile} under {limit:?}."),
    });
    let rows = make_step_rows(&steps, &percentiles);
    if let Some(path) = &options.html_path {
        let mut report =
            HtmlReport::new(conclusion.as_deref().unwrap_or("Response time against offered rate"), &warnings);
        report.add_chart("By rate", draw_rate_chart(&steps, &percentiles, options.goal)?);
        report.add_table("Response time", &rows, &[]);
        files::write_file(path, report.render_html())?;
    }
    let text = format!("{}\n{}{}", format_table(&rows), conclusion.unwrap_or_default(), format_warnings(&warnings));
    let json = json!({
        "steps": steps,
        "highest_rate": passing_rate,
        "knee_reached": passing_rate.is_some() && failing_rate.is_some(),
        "executor": config.to_json(),
        "warnings": warnings,
    });
    let verdict = if options.goal.is_none() || passing_rate.is_some() { Verdict::Pass } else { Verdict::Fail };
    Ok(Output { verdict, ..Output::new(text, json)? })
}

/// Draws a line for each of `percentiles` up to p99.9, for the percentile of `goal`, and for the limit of `goal`.
fn draw_rate_chart(steps: &[StepResult], percentiles: &[f64], goal: Option<LatencyGoal>) -> anyhow::Result<String> {
    let mut lines = Vec::new();
    for (index, &percentile) in percentiles.iter().enumerate().rev() {
        if percentile <= 99.9 || goal.is_some_and(|goal| goal.percentile == percentile) {
            let points = steps.iter().map(|step| (step.rate.log10(), step.response.values[index].1 as f64));
            lines.push(Line { name: format!("p{percentile}"), points: points.collect() });
        }
    }
    if let Some(LatencyGoal { percentile, limit }) = goal {
        let endpoints = [steps.first(), steps.last()].into_iter().flatten();
        let points = endpoints.map(|step| (step.rate.log10(), limit.as_nanos() as f64));
        lines.push(Line { name: format!("goal: p{percentile} under {limit:?}"), points: points.collect() });
    }
    let format_rate = |exponent: &f64| format_quantity(10_f64.powf(*exponent));
    let axis = XAxis { title: "tasks per second", tick_mode: TickMode::Integers, format_label: &format_rate };
    charts::draw_line_chart(axis, &lines, Unit::NANOSECOND)
}

fn make_step_rows(steps: &[StepResult], percentiles: &[f64]) -> Vec<Vec<String>> {
    let mut rows = vec![make_header(&["offered", "achieved"], percentiles)];
    for step in steps {
        let status = match step.meets_goal {
            _ if !step.is_sustained => "overloaded",
            Some(true) => "met",
            Some(false) => "missed",
            None => "",
        };
        let mut row = vec![format_quantity(step.rate), format_quantity(step.achieved_rate)];
        row.extend(step.response.format_cells(format_nanoseconds));
        row.push(status.into());
        rows.push(row);
    }
    rows
}
