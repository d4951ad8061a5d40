//! `stripectl tune`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use serde_json::json;
use striped_executor::load::Load;
use striped_executor::placement::{Intent, Plan, Request, Topology, format_cpu_list};
use striped_executor::{DEFAULT_LANE_BYTES, Idle};

use super::run::Trial;
use super::setup::{ExecutorConfig, ExecutorOptions, describe_idle_policy, parse_idle_policy};
use super::workload::Workload;
use super::{install_interrupt_handler, is_interrupted, validity};
use crate::files;
use crate::logs::percentiles::{self, parse_percentile};
use crate::logs::statistics::RunStatistics;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{
    Output, Progress, escape_controls, format_nanoseconds, format_table, format_warnings, make_row, parse_duration,
    parse_quantity,
};

/// Candidates whose medians differ by at most this fraction are tied, regardless of their spread.
const TIE_TOLERANCE: f64 = 0.05;

/// Measure placements, idle policies and lane sizes under a load, rank them, and write the best as a plan file
///
/// A placement option, --idle or --lane-bytes fixes that parameter, and only the other parameters are varied.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Tasks per second
    #[arg(long, default_value = "100k", value_parser = parse_quantity, conflicts_with = "trace_path")]
    rate: f64,
    /// The percentile of response time to rank by
    #[arg(long, default_value = "p99", value_parser = parse_percentile)]
    percentile: f64,
    /// The measured period of each run
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = parse_duration)]
    duration: Duration,
    /// The number of runs per candidate; the runs of different candidates are interleaved
    #[arg(long = "repeats", value_name = "REPEATS", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=1000))]
    repeat_count: u32,
    /// The idle policies to measure
    #[arg(long = "spins", value_name = "SPINS", value_delimiter = ',', default_value = "adaptive,spin,park")]
    #[arg(value_parser = parse_idle_policy)]
    idle_policies: Vec<Idle>,
    /// The lane sizes to measure, in bytes
    #[arg(long = "lanes", value_name = "LANES", value_delimiter = ',')]
    #[arg(default_values_t = [DEFAULT_LANE_BYTES, 16 * 1024])]
    lane_sizes: Vec<usize>,
    /// Write the selected plan to this file, for `Builder::plan_file`
    #[arg(long = "out", value_name = "FILE")]
    output_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    executor: ExecutorOptions,
}

/// Returns the distinct plans among: `base_config.plan`, the plan for each intent that `topology` can satisfy, and the
/// best plan that avoids the CPUs of `base_config.plan`.
fn list_placements(topology: &Topology, base_config: &ExecutorConfig) -> Vec<Plan> {
    let base_request = Request {
        stripes: base_config.stripe_count,
        producers: base_config.producer_count,
        share_cores: true,
        ..Request::default()
    };
    let base_cpus = Vec::from_iter(base_config.plan.hot_cpus());
    let mut intents = vec![Intent::Isolated, Intent::Spread, Intent::Cpus(base_cpus.iter().rev().copied().collect())];
    intents.extend(topology.nodes.iter().take(8).map(|node| Intent::Node(node.id)));
    let mut requests = Vec::from_iter(intents.into_iter().map(|intent| Request { intent, ..base_request.clone() }));
    requests.push(Request { taken: base_cpus, ..base_request });

    let mut plans = vec![base_config.plan.clone()];
    for request in &requests {
        if let Ok(plan) = topology.plan(request)
            && plans.iter().all(|existing| !existing.hot_cpus().eq(plan.hot_cpus()))
        {
            plans.push(plan);
        }
    }
    plans
}

struct Candidate {
    config: ExecutorConfig,
    /// The response time at `--percentile` in each run.
    latencies_ns: Vec<f64>,
    cpu_usages: Vec<f64>,
    was_overloaded: bool,
}

impl Candidate {
    fn new(config: ExecutorConfig) -> Self {
        Self { config, latencies_ns: Vec::new(), cpu_usages: Vec::new(), was_overloaded: false }
    }

    fn compute_latency_statistics(&self) -> RunStatistics {
        RunStatistics::from_values(self.latencies_ns.iter().copied())
    }

    fn compute_median_cpu_usage(&self) -> Option<f64> {
        if self.cpu_usages.is_empty() {
            return None;
        }
        Some(RunStatistics::from_values(self.cpu_usages.iter().copied()).median)
    }

    /// Whether the median latency is within the tolerance, the spread of `best`, or this candidate's own spread.
    fn is_tied_with(&self, best: &RunStatistics) -> bool {
        !self.compute_latency_statistics().is_significantly_above(best, TIE_TOLERANCE)
    }

    /// Like [`is_tied_with`](Self::is_tied_with), but ignores this candidate's own spread.
    fn is_equivalent_to(&self, best: &RunStatistics) -> bool {
        let statistics = RunStatistics { spread: 0.0, ..self.compute_latency_statistics() };
        !statistics.is_significantly_above(best, TIE_TOLERANCE)
    }
}

fn list_candidates(
    options: &Options,
    topology: &Topology,
    base_config: &ExecutorConfig,
) -> anyhow::Result<Vec<Candidate>> {
    let plans = if options.executor.has_explicit_placement() {
        vec![base_config.plan.clone()]
    } else {
        list_placements(topology, base_config)
    };
    let idle_policies = base_config.plan.idle.map_or(options.idle_policies.clone(), |policy| vec![policy]);
    let lane_sizes = base_config.plan.lane_bytes.map_or(options.lane_sizes.clone(), |bytes| vec![bytes]);
    let mut candidates = Vec::new();
    for plan in plans {
        for &idle_policy in &idle_policies {
            for &lane_bytes in &lane_sizes {
                let mut config = base_config.clone();
                config.plan = Plan { idle: Some(idle_policy), lane_bytes: Some(lane_bytes), ..plan.clone() };
                // Build once, so that an invalid setting fails before any measurement.
                config.to_builder().build()?;
                candidates.push(Candidate::new(config));
            }
        }
    }
    Ok(candidates)
}

fn measure_candidates(options: &Options, load: &Load, candidates: &mut [Candidate]) -> anyhow::Result<()> {
    let progress = Progress::new("tuning", u64::from(options.repeat_count) * candidates.len() as u64);
    for _ in 0..options.repeat_count {
        for candidate in candidates.iter_mut() {
            let trial = Trial { config: &candidate.config, workload: &options.workload, load };
            let result = trial.run_executor(None, |_| ())?;
            ensure!(!is_interrupted(), "interrupted; no plan was written");
            let latency_ns = percentiles::get_value(&result.outcome.times.response, options.percentile);
            candidate.latencies_ns.push(latency_ns as f64);
            if let Some(cpu_usage) = result.cpu_usage {
                candidate.cpu_usages.push(cpu_usage);
            }
            candidate.was_overloaded |= result.outcome.cut_short;
            progress.advance(1);
        }
    }
    Ok(())
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let inputs = options.executor.plan_path.iter().chain(&options.workload.trace_path);
    options.overwrite.check_outputs(&[(&options.output_path, OutputFormat::Plan)], inputs)?;
    let percentile = options.percentile;
    let topology = Topology::of_this_host()?;
    let base_config = options.executor.resolve_config(&topology)?;
    ensure!(
        base_config.stripe_count == base_config.plan.stripes.len(),
        "a plan requires a CPU for each of the {} stripes, but only {} are available",
        base_config.stripe_count,
        base_config.plan.stripes.len()
    );
    let (load, mut warnings) =
        options.workload.build_load(options.rate, options.duration, base_config.producer_count)?;
    let mut candidates = list_candidates(options, &topology, &base_config)?;
    install_interrupt_handler()?;
    let host_jitter = validity::measure_host_jitter(&base_config)?;
    warnings.extend(validity::list_host_warnings(&topology, &base_config, &host_jitter));
    measure_candidates(options, &load, &mut candidates)?;

    let compute_median = |index: usize| candidates[index].compute_latency_statistics().median;
    let mut ranking = Vec::from_iter(0..candidates.len());
    ranking.sort_by(|&left, &right| compute_median(left).total_cmp(&compute_median(right)));
    let best = candidates[ranking[0]].compute_latency_statistics();
    // Of the candidates that are equivalent to the best, select the one with the lowest CPU usage, in tenths of a CPU.
    // A tie selects the first candidate, which has the default settings.
    let selected_index = (0..candidates.len())
        .filter(|&index| candidates[index].is_equivalent_to(&best))
        .min_by_key(|&index| (candidates[index].compute_median_cpu_usage().unwrap_or(0.0) * 10.0).round() as u64)
        .unwrap_or(ranking[0]);
    let tied_count = candidates.iter().filter(|candidate| candidate.is_tied_with(&best)).count();
    let conclusion = if tied_count == 1 {
        format!("The winner has the lowest p{percentile}, by more than the spread between repeats.")
    } else {
        format!(
            "{tied_count} of {} candidates are tied at p{percentile}; \
             the winner has the lowest CPU usage among the best.",
            candidates.len()
        )
    };
    let sample_count = (load.rate * load.duration.as_secs_f64()) as u64;
    if sample_count < percentiles::compute_required_samples(percentile) {
        warnings.push(format!("{sample_count} samples per run are too few for p{percentile}; increase --duration"));
    }
    if candidates[selected_index].was_overloaded {
        warnings.push("even the winner was overloaded; decrease --rate".into());
    }

    let mut plan = candidates[selected_index].config.plan.clone();
    plan.reasons.retain(|reason| options.executor.has_explicit_placement() || !reason.contains("listed"));
    plan.reasons.push(format!("Tuned at {} tasks per second. {conclusion}", load.rate));
    if let Some(path) = &options.output_path {
        files::write_file(path, plan.to_toml())?;
    }

    let latency_header = format!("p{percentile}");
    let mut rows = vec![make_row(["stripes", "producers", "idle", "lane", &latency_header, "spread", "CPUs used", ""])];
    let mut json_candidates = Vec::new();
    for index in ranking {
        let candidate = &candidates[index];
        let statistics = candidate.compute_latency_statistics();
        let cpu_usage = candidate.compute_median_cpu_usage();
        let Plan { stripes, producers, idle, lane_bytes, .. } = &candidate.config.plan;
        let status = if index == selected_index {
            "winner"
        } else if candidate.is_equivalent_to(&best) {
            "no difference"
        } else if candidate.is_tied_with(&best) {
            "inconclusive"
        } else {
            ""
        };
        rows.push(vec![
            format_cpu_list(stripes),
            format_cpu_list(producers),
            describe_idle_policy(idle.unwrap_or_default()),
            format!("{} KiB", lane_bytes.unwrap_or(0) / 1024),
            format_nanoseconds(statistics.median),
            format_nanoseconds(statistics.spread),
            cpu_usage.map_or("unknown".into(), |usage| format!("{usage:.2}")),
            status.into(),
        ]);
        json_candidates.push(json!({
            "executor": candidate.config.to_json(),
            "response_ns": statistics,
            "cpu_cost": cpu_usage,
            "tied_with_best": candidate.is_tied_with(&best),
            "winner": index == selected_index,
        }));
    }
    let plan_text = match &options.output_path {
        Some(path) => format!("plan: {}", escape_controls(&path.display().to_string())),
        None => format!("\n{}", plan.to_toml()),
    };
    let text = format!("{}\n{conclusion}\n{plan_text}\n{}", format_table(&rows), format_warnings(&warnings));
    let json = json!({
        "percentile": percentile,
        "candidates": json_candidates,
        "verdict": conclusion,
        "plan": plan,
        "warnings": warnings,
    });
    Output::new(text, json)
}
