//! `stripectl bench`.

mod directory;
mod report;
mod summary;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde_json::json;
use striped_executor::IntervalLog;
use striped_executor::load::{Interval, Outcome};
use striped_executor::placement::Topology;

use super::run::{Peer, Trial};
use super::setup::ExecutorOptions;
use super::workload::Workload;
use super::{install_interrupt_handler, is_interrupted, validity};
use crate::files;
use crate::host::jitter::Jitter;
use crate::logs::hgrm;
use crate::logs::percentiles::{DEFAULT_PERCENTILES, Percentiles, make_header};
use crate::logs::unit::Unit;
use crate::terminal::{
    Output, Progress, escape_controls, format_duration, format_nanoseconds, format_quantity, format_table,
    format_warnings, parse_duration, parse_quantity,
};

const LOG_FILE_NAME: &str = "latency.hlog";
const MAX_BUFFERED_INTERVALS: usize = 60;
const RESPONSE_TAG: &str = "response";
const TAGS: [&str; 4] = [RESPONSE_TAG, "lag", "wait", "run"];

/// Run an executor under an open-loop load, and write its latency as a log, .hgrm files, JSON and an HTML report
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Tasks per second, such as 250000, 250k or 1.5M
    #[arg(long, default_value = "100k", value_parser = parse_quantity, conflicts_with = "trace_path")]
    rate: f64,
    /// The measured period
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// The output directory [default: the first unused one of bench-1, bench-2, ...]
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Overwrite a previous run in the output directory
    #[arg(long)]
    force: bool,
    /// The number of runs; several are written to DIR/run-1 and so on, for `stripectl compare`
    #[arg(long = "repeats", value_name = "REPEATS", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeat_count: u32,
    /// Afterwards, run these peers under the same load; their logs are written to DIR/peers
    #[arg(long = "against", value_enum, value_delimiter = ',', value_name = "PEERS")]
    peers: Vec<Peer>,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    executor: ExecutorOptions,
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let topology = Topology::of_this_host()?;
    let config = options.executor.resolve_config(&topology)?;
    let (load, load_warnings) = options.workload.build_load(options.rate, options.duration, config.producer_count)?;
    let trial = Trial { config: &config, workload: &options.workload, load: &load };
    // Validate the configuration before deleting a previous run.
    config.to_builder().build()?;
    if !options.peers.is_empty() {
        trial.check_peer_requirements()?;
    }
    let output_directory = directory::prepare_output_directory(options)?;
    install_interrupt_handler()?;
    let host_jitter = validity::measure_host_jitter(&config)?;
    let benchmark =
        Benchmark { options, topology: &topology, trial, host_jitter: &host_jitter, load_warnings: &load_warnings };
    if options.repeat_count == 1 {
        return benchmark.run_and_report(&output_directory);
    }
    let mut texts = Vec::new();
    let mut summaries = Vec::new();
    for run_number in 1..=options.repeat_count {
        let output = benchmark.run_and_report(&output_directory.join(format!("run-{run_number}")))?;
        texts.push(output.text);
        summaries.push(output.json);
        if is_interrupted() {
            break;
        }
    }
    Output::new(texts.join("\n\n"), json!({ "runs": summaries }))
}

struct PeerRun {
    outcome: Outcome,
    directory: PathBuf,
}

/// The run of each peer, keyed by its name.
type PeerRuns = BTreeMap<String, PeerRun>;

struct Benchmark<'a> {
    options: &'a Options,
    topology: &'a Topology,
    trial: Trial<'a>,
    host_jitter: &'a [Jitter],
    /// The warnings from parsing the trace, if there is one.
    load_warnings: &'a [String],
}

impl Benchmark<'_> {
    /// Calls `run_trial` with a callback that appends each interval to the log in `directory`.
    ///
    /// If the plan has a spare CPU, each interval is written immediately, so that the log survives a crash. Otherwise
    /// intervals are buffered, because a write would preempt a hot thread.
    fn record_log<T>(
        &self,
        directory: &Path,
        run_trial: impl FnOnce(&mut dyn FnMut(Interval)) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let path = directory.join(LOG_FILE_NAME);
        let describe_failure = || format!("cannot write {}", path.display());
        std::fs::create_dir_all(directory).with_context(describe_failure)?;
        let file = File::create_new(&path).with_context(describe_failure)?;
        let progress = Progress::new("measuring", self.trial.load.duration.as_millis() as u64);
        let batch_size = if self.trial.config.plan.monitor.is_some() { 1 } else { MAX_BUFFERED_INTERVALS };
        let mut log = None;
        let mut buffered_intervals = Vec::new();
        let mut write_result = Ok(());
        let trial_result = run_trial(&mut |interval| {
            let log = log
                .get_or_insert_with(|| IntervalLog::new(&file, SystemTime::now() - interval.start - interval.length));
            progress.advance(interval.length.as_millis() as u64);
            if !interval.length.is_zero() {
                buffered_intervals.push(interval);
            }
            if buffered_intervals.len() >= batch_size && write_result.is_ok() {
                write_result = write_intervals(log, &mut buffered_intervals);
            }
        })?;
        write_result.with_context(describe_failure)?;
        if let Some(log) = &mut log {
            write_intervals(log, &mut buffered_intervals).with_context(describe_failure)?;
        }
        Ok(trial_result)
    }

    /// Runs each distinct peer of `--against`, and writes its log below `directory`.
    fn run_peers(&self, directory: &Path, warnings: &mut Vec<String>) -> anyhow::Result<PeerRuns> {
        let mut peer_runs = PeerRuns::new();
        for &peer in &self.options.peers {
            if is_interrupted() {
                break;
            }
            let name = peer.to_name();
            if peer_runs.contains_key(&name) {
                continue;
            }
            let directory = directory.join("peers").join(&name);
            let outcome = self.record_log(&directory, |on_interval| self.trial.run_peer(peer, on_interval))?;
            if !validity::is_rate_sustained(self.trial.load, &outcome) {
                let achieved_rate = format_quantity(validity::compute_achieved_rate(&outcome));
                warnings.push(format!("{name} was overloaded: it achieved {achieved_rate} tasks per second"));
            }
            peer_runs.insert(name, PeerRun { outcome, directory });
        }
        Ok(peer_runs)
    }

    /// Runs the executor and the peers once, and writes all output files to `directory`.
    fn run_and_report(&self, directory: &Path) -> anyhow::Result<Output> {
        let Trial { config, load, .. } = self.trial;
        let result = self.record_log(directory, |on_interval| self.trial.run_executor(Some(directory), on_interval))?;
        let outcome = &result.outcome;
        let mut warnings = self.load_warnings.to_vec();
        warnings.extend(validity::list_host_warnings(self.topology, config, self.host_jitter));
        warnings.extend(validity::list_run_warnings(load, outcome, self.host_jitter));
        let peer_runs = self.run_peers(directory, &mut warnings)?;

        let summary = summary::build_summary(&self.trial, self.topology, &result, &peer_runs, &warnings);
        files::write_file(&directory.join("summary.json"), format!("{summary:#}\n"))?;
        for (tag, histogram) in outcome.times.named() {
            let distribution = hgrm::format_distribution(histogram, Unit::NANOSECOND, 1.0);
            files::write_file(&directory.join(format!("{tag}.hgrm")), distribution)?;
        }
        let mut title =
            format!("{} tasks per second, offered for {:.1?}", format_quantity(load.rate), outcome.sending_took);
        if !validity::is_rate_sustained(load, outcome) && !is_interrupted() {
            title +=
                &format!("; overloaded, it achieved {}", format_quantity(validity::compute_achieved_rate(outcome)));
        }
        let report = report::build_report(&title, directory, &peer_runs, &result, &summary, &warnings)?;
        let report_path = directory.join("report.html");
        files::write_file(&report_path, report.render_html())?;

        let mut text = format!("{title}\n\n{}\n", format_latency_table(outcome, &peer_runs));
        if let Some(task) = result.slowest_tasks.first() {
            let latency = format_duration(task.wait + task.run);
            text += &format!("slowest: {latency} in `{}`, {}\n", task.task, task.explanation);
        }
        text += &format!("report: {}\n", escape_controls(&report_path.display().to_string()));
        text += &format_warnings(&warnings);
        Output::new(text, summary)
    }
}

/// Formats a row for each tag of `outcome`, and a row for the response time of each peer.
fn format_latency_table(outcome: &Outcome, peer_runs: &PeerRuns) -> String {
    let mut rows = vec![make_header(&[""], &DEFAULT_PERCENTILES)];
    let mut add_row = |label: String, histogram| {
        let mut row = vec![label];
        row.extend(Percentiles::from_histogram(histogram).format_cells(format_nanoseconds));
        rows.push(row);
    };
    for (tag, histogram) in outcome.times.named() {
        add_row(tag.to_owned(), histogram);
    }
    for (name, peer_run) in peer_runs {
        add_row(format!("{name} response"), &peer_run.outcome.times.response);
    }
    format_table(&rows)
}

/// Drains `intervals` into `log`.
fn write_intervals(log: &mut IntervalLog<&File>, intervals: &mut Vec<Interval>) -> std::io::Result<()> {
    for interval in intervals.drain(..) {
        log.write(interval.start, interval.length, &interval.times.named())?;
    }
    Ok(())
}
