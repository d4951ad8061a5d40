//! Runs cases in interleaved rounds, and groups the results by the cache-line latency between the two CPUs. That
//! latency varies during a run, because a hypervisor migrates virtual CPUs between physical cores.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use striped_peers::measure_cache_line_latency_ns;

/// The highest cache-line latency at which two CPUs are classified as near.
const MAX_NEAR_LATENCY_NS: f64 = 100.0;
/// The number of round trips in each sample of the cache-line latency.
const ROUND_TRIP_COUNT: u64 = 2000;

/// The name and value of each metric from one round of one case.
pub type Metrics = Vec<(&'static str, f64)>;

/// The name of a metric that holds one task's latency. These samples are pooled over all rounds, so that there are
/// enough for the tail percentiles.
pub const LATENCY_SAMPLE_METRIC: &str = "sample";

/// A named benchmark case.
pub struct Case {
    pub name: String,
    /// Runs one round on the sender's CPU. The argument is the worker's CPU.
    pub run_round: Box<dyn Fn(usize) -> Metrics>,
}

impl Case {
    pub fn new(name: impl Into<String>, run_round: impl Fn(usize) -> Metrics + 'static) -> Self {
        Self { name: name.into(), run_round: Box::new(run_round) }
    }
}

/// A performance target: `metric` of `subject_case` divided by `metric` of `baseline_case` should satisfy `bound`.
pub struct Target {
    subject_case: &'static str,
    metric: &'static str,
    baseline_case: &'static str,
    bound: Bound,
}

impl Target {
    pub const fn new(
        subject_case: &'static str,
        metric: &'static str,
        baseline_case: &'static str,
        bound: Bound,
    ) -> Self {
        Self { subject_case, metric, baseline_case, bound }
    }
}

pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// Returns `None` if `values` is empty.
pub fn compute_median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Returns the mean of percentiles 30 to 70, which is reported as "mid". It is more precise than the median if the
/// clock's resolution is 10 ns.
pub fn compute_trimmed_mean(sorted_values: &[f64]) -> f64 {
    let central_values = &sorted_values[sorted_values.len() * 3 / 10..sorted_values.len() * 7 / 10];
    central_values.iter().sum::<f64>() / central_values.len() as f64
}

/// Returns the percentiles of the latency samples in `rounds`, or the median of each metric if there are no samples.
fn summarise_rounds(rounds: &[Metrics]) -> Metrics {
    let collect_values = |metric: &str| {
        Vec::from_iter(rounds.iter().flatten().filter(|(name, _)| *name == metric).map(|&(_, value)| value))
    };
    let mut samples = collect_values(LATENCY_SAMPLE_METRIC);
    if samples.is_empty() {
        return rounds[0].iter().filter_map(|&(name, _)| Some((name, compute_median(collect_values(name))?))).collect();
    }
    samples.sort_by(f64::total_cmp);
    let get_quantile = |per_mille: usize| samples[samples.len() * per_mille / 1000];
    vec![
        ("samples", samples.len() as f64),
        ("mid ns", compute_trimmed_mean(&samples)),
        ("p99 ns", get_quantile(990)),
        ("p99.9 ns", get_quantile(999)),
    ]
}

/// The results of the rounds that ran at one CPU distance, near or far.
#[derive(Default)]
struct DistanceResults<'a> {
    rounds_by_case: BTreeMap<&'a str, Vec<Metrics>>,
    cache_line_latencies_ns: Vec<f64>,
}

impl DistanceResults<'_> {
    fn summarise_metric(&self, case_name: &str, metric: &str) -> Option<f64> {
        let summary = summarise_rounds(self.rounds_by_case.get(case_name)?);
        summary.into_iter().find(|&(name, _)| name == metric).map(|(_, value)| value)
    }

    fn print_cases(&self, cases: &[Case]) {
        let mut column_names = Vec::new();
        for case in cases {
            let Some(rounds) = self.rounds_by_case.get(case.name.as_str()) else { continue };
            let (metric_names, values): (Vec<&str>, Vec<f64>) = summarise_rounds(rounds).into_iter().unzip();
            if metric_names != column_names {
                let header: String = metric_names.iter().map(|name| format!("{name:>11}")).collect();
                println!("{:40} rounds{header}", "");
                column_names = metric_names;
            }
            let cells: String = values.iter().map(|value| format!("{value:11.1}")).collect();
            println!("{:40} {:6}{cells}", case.name, rounds.len());
        }
    }

    fn print_targets(&self, targets: &[Target]) {
        for Target { subject_case, metric, baseline_case, bound } in targets {
            let Some(subject_value) = self.summarise_metric(subject_case, metric) else { continue };
            let Some(baseline_value) = self.summarise_metric(baseline_case, metric) else { continue };
            let ratio = subject_value / baseline_value;
            let (is_met, bound_text) = match bound {
                Bound::AtLeast(min_ratio) => (ratio >= *min_ratio, format!(">= {min_ratio}")),
                Bound::AtMost(max_ratio) => (ratio <= *max_ratio, format!("<= {max_ratio}")),
            };
            let status = if is_met { "met" } else { "MISSED" };
            println!("{status:6} {ratio:6.2}x ({bound_text:7}) {metric}: {subject_case} / {baseline_case}");
        }
    }
}

/// Runs `cases` round-robin until `duration` has elapsed, then prints the medians and the ratios of `targets` for each
/// CPU distance. A round is discarded if the distance changed while it ran.
pub fn compare_cases(cases: &[Case], targets: &[Target], worker_cpu: usize, duration: Duration) {
    let mut near_results = DistanceResults::default();
    let mut far_results = DistanceResults::default();
    let start = Instant::now();
    let mut was_far = measure_cache_line_latency_ns(worker_cpu, ROUND_TRIP_COUNT) > MAX_NEAR_LATENCY_NS;
    while start.elapsed() < duration {
        for case in cases {
            let metrics = (case.run_round)(worker_cpu);
            let latency_ns = measure_cache_line_latency_ns(worker_cpu, ROUND_TRIP_COUNT);
            let is_far = latency_ns > MAX_NEAR_LATENCY_NS;
            if is_far == was_far {
                let results = if is_far { &mut far_results } else { &mut near_results };
                results.rounds_by_case.entry(&case.name).or_default().push(metrics);
                results.cache_line_latencies_ns.push(latency_ns);
            }
            was_far = is_far;
        }
    }
    for (distance, results) in [("NEAR", near_results), ("FAR", far_results)] {
        let Some(latency_ns) = compute_median(results.cache_line_latencies_ns.clone()) else { continue };
        println!("\n{distance}: a cache line crosses in {latency_ns:.0} ns");
        results.print_cases(cases);
        results.print_targets(targets);
    }
}
