//! Detects conditions that make a measurement unreliable, and reports them as warnings.

use std::collections::BTreeSet;
use std::time::Duration;

use striped_executor::load::{Load, Outcome};
use striped_executor::placement::Topology;

use super::setup::ExecutorConfig;
use crate::host::jitter::{GapAttribution, Jitter, measure_jitter};
use crate::logs::percentiles::{DEFAULT_PERCENTILES, check_sample_count, compute_required_samples, get_value};
use crate::terminal::{format_nanoseconds, format_quantity};

/// A CPU on which a larger fraction of the time is stolen is reported as shared with another thread.
const MAX_STOLEN_FRACTION: f64 = 0.05;

/// Measures the jitter of the hot threads' CPUs. No executor may be running.
pub fn measure_host_jitter(config: &ExecutorConfig) -> anyhow::Result<Vec<Jitter>> {
    measure_jitter(&Vec::from_iter(config.plan.hot_cpus()), Duration::from_millis(300), GapAttribution::Disabled)
}

fn compute_send_rate(outcome: &Outcome) -> f64 {
    outcome.sent as f64 / outcome.sending_took.as_secs_f64().max(1e-9)
}

/// Whether tasks accumulated in a queue, instead of blocking their sender.
fn has_backlog(outcome: &Outcome) -> bool {
    outcome.finished_rate < 0.9 * compute_send_rate(outcome)
}

pub fn compute_achieved_rate(outcome: &Outcome) -> f64 {
    if has_backlog(outcome) { outcome.finished_rate } else { compute_send_rate(outcome) }
}

/// Whether the whole schedule was sent within 1% of `load.duration`, and ran without a backlog.
pub fn is_rate_sustained(load: &Load, outcome: &Outcome) -> bool {
    let is_on_schedule = outcome.sending_took <= load.duration.mul_f64(1.01) + Duration::from_millis(2);
    is_on_schedule && !outcome.cut_short && !has_backlog(outcome)
}

pub fn list_host_warnings(topology: &Topology, config: &ExecutorConfig, host_jitter: &[Jitter]) -> Vec<String> {
    let thread_count = config.stripe_count + config.producer_count;
    let pinned_count = config.plan.hot_cpus().count();
    let cores = BTreeSet::from_iter(config.plan.hot_cpus().filter_map(|id| Some(topology.cpu(id)?.core_or_id())));
    let mut warnings = Vec::new();
    if pinned_count < thread_count {
        let unpinned_count = thread_count - pinned_count;
        warnings.push(format!("CPUs are shared: {unpinned_count} of {thread_count} hot threads have no dedicated CPU"));
    }
    if cores.len() < pinned_count {
        warnings.push(format!("cores are shared: {pinned_count} hot threads run on {} cores", cores.len()));
    }
    if let Some(quota) = topology.cpu_quota
        && quota < thread_count as f64
    {
        warnings.push(format!("CPUs are throttled: the cgroup quota is {quota} CPUs, for {thread_count} hot threads"));
    }
    if config.plan.monitor.is_none() {
        warnings.push("there is no spare CPU, so collecting each interval briefly preempts a hot thread".into());
    }
    if cfg!(debug_assertions) {
        warnings.push("this is a debug build; use `cargo install` or `--release`".into());
    }
    for jitter in host_jitter {
        let stolen_fraction = jitter.compute_stolen_fraction();
        if stolen_fraction > MAX_STOLEN_FRACTION {
            let percent = stolen_fraction * 100.0;
            warnings.push(format!("CPU {} is shared: other work used {percent:.0}% of its time", jitter.cpu));
        }
    }
    warnings
}

pub fn list_run_warnings(load: &Load, outcome: &Outcome, host_jitter: &[Jitter]) -> Vec<String> {
    let times = &outcome.times;
    let sample_count = times.response.len();
    let mut warnings = Vec::new();
    if super::is_interrupted() {
        warnings.push(format!("the run was interrupted after {:.1?}, and is partial", outcome.sending_took));
    } else if !is_rate_sustained(load, outcome) {
        let suffix = if outcome.cut_short { "; it was ended early, so the true latencies are higher" } else { "" };
        warnings.push(format!(
            "the run was overloaded: it achieved {} tasks per second, of {} requested{suffix}",
            format_quantity(compute_achieved_rate(outcome)),
            format_quantity(load.rate)
        ));
    }
    let unfinished_count = outcome.sent.saturating_sub(sample_count);
    if unfinished_count > 0 {
        warnings.push(format!("{unfinished_count} tasks did not finish, and are excluded from the results"));
    }

    let mut reliable_percentiles = DEFAULT_PERCENTILES.to_vec();
    reliable_percentiles.retain(|&percentile| sample_count >= compute_required_samples(percentile));
    let compute_half_response_ns = |percentile| get_value(&times.response, percentile) / 2;
    let is_dominated_by_lag =
        |percentile| get_value(&times.lag, percentile) > compute_half_response_ns(percentile).max(1000);
    if let Some(&percentile) = reliable_percentiles.iter().find(|&&percentile| is_dominated_by_lag(percentile)) {
        let lag = format_nanoseconds(get_value(&times.lag, percentile) as f64);
        warnings.push(format!(
            "the generator was late, or blocked by a full queue: \
             at p{percentile}, its lag of {lag} is most of the response time"
        ));
    }
    // True if host jitter alone delays the fraction of tasks above `percentile` by half the response time at it.
    let is_at_noise_floor = |percentile: f64| {
        let delay_ns = compute_half_response_ns(percentile);
        let delayed_fraction: f64 = host_jitter.iter().map(|jitter| jitter.compute_delayed_fraction(delay_ns)).sum();
        delayed_fraction >= 1.0 - percentile / 100.0
    };
    if let Some(percentile) = reliable_percentiles.iter().find(|&&percentile| is_at_noise_floor(percentile)) {
        warnings.push(format!(
            "p{percentile} is at the host's noise floor: an idle spinning thread has similar delays; \
             see `stripectl jitter` and `stripectl doctor`"
        ));
    }
    if let Some(warning) = check_sample_count(sample_count, &DEFAULT_PERCENTILES) {
        warnings.push(warning);
    }
    warnings
}
