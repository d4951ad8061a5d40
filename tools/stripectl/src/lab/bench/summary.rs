//! Builds the `summary.json` of a run.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use striped_executor::SlowTask;
use striped_executor::load::Outcome;
use striped_executor::placement::Topology;

use super::PeerRuns;
use crate::host::topology::summarize_topology;
use crate::lab::run::{RunResult, Trial};
use crate::lab::validity::compute_achieved_rate;
use crate::logs::percentiles::Percentiles;

pub fn build_summary(
    trial: &Trial<'_>,
    topology: &Topology,
    result: &RunResult,
    peer_runs: &PeerRuns,
    warnings: &[String],
) -> Value {
    let Trial { config, load, workload } = trial;
    let outcome = &result.outcome;
    json!({
        "format": 1,
        "settings": { "load": workload.to_json(load), "executor": config.to_json() },
        "host": describe_host(topology),
        "partial": outcome.cut_short,
        "sent": outcome.sent,
        "achieved_rate": compute_achieved_rate(outcome),
        "tags": serialize_latencies(outcome),
        "stripe_loads": result.stripe_task_counts,
        "cpu_cost": result.cpu_usage,
        "slowest": Vec::from_iter(result.slowest_tasks.iter().map(|task| serialize_slow_task(task, outcome))),
        "peers": BTreeMap::from_iter(peer_runs.iter().map(|(name, run)| (name, serialize_peer_outcome(&run.outcome)))),
        "warnings": warnings,
    })
}

fn serialize_peer_outcome(outcome: &Outcome) -> Value {
    json!({ "achieved_rate": compute_achieved_rate(outcome), "tags": serialize_latencies(outcome) })
}

fn serialize_latencies(outcome: &Outcome) -> Value {
    json!(BTreeMap::from(outcome.times.named().map(|(tag, histogram)| (tag, Percentiles::from_histogram(histogram)))))
}

/// Returns the time at which `task` was submitted, relative to the start of the measured period.
pub fn compute_submit_offset_seconds(outcome: &Outcome, task: &SlowTask) -> f64 {
    task.submitted_at.duration_since(outcome.began_at).unwrap_or_default().as_secs_f64()
}

fn serialize_slow_task(task: &SlowTask, outcome: &Outcome) -> Value {
    json!({
        "at_s": compute_submit_offset_seconds(outcome, task),
        "stripe": task.stripe,
        "task": task.task,
        "wait_ns": task.wait.as_nanos() as u64,
        "run_ns": task.run.as_nanos() as u64,
        "explanation": task.explanation.to_string(),
    })
}

fn describe_host(topology: &Topology) -> Value {
    let read_trimmed = |path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let cpu_model = read_trimmed("/proc/cpuinfo").and_then(|cpuinfo| {
        let (_, model) = cpuinfo.lines().find(|line| line.starts_with("model name"))?.split_once(": ")?;
        Some(model.to_owned())
    });
    json!({
        "name": read_trimmed("/proc/sys/kernel/hostname"),
        "processor": cpu_model,
        "topology": summarize_topology(topology),
        "kernel": read_trimmed("/proc/sys/kernel/osrelease"),
        "clocksource": read_trimmed("/sys/devices/system/clocksource/clocksource0/current_clocksource"),
        "isolated_cpus": topology.cpus_where(|cpu| cpu.isolated),
        "stripectl": env!("CARGO_PKG_VERSION"),
    })
}
