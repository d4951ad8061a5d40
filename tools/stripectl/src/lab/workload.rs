//! The options that configure the generated load.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::json;
use striped_executor::load::{Arrivals, Keys, Load};

use super::trace::{TraceOptions, read_trace};
use crate::terminal::parse_duration;

const MAX_TASK_DURATION: Duration = Duration::from_secs(5);

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Load")]
pub struct Workload {
    /// The arrival process: constant, poisson, or burst:N for bursts of N tasks
    #[arg(long, default_value = "constant", value_parser = parse_arrivals)]
    arrivals: Arrivals,
    /// Replay the arrival times in this file, instead of sending at a given rate
    #[arg(long = "trace", value_name = "FILE", conflicts_with = "arrivals")]
    pub trace_path: Option<PathBuf>,
    #[command(flatten)]
    trace_options: TraceOptions,
    /// The key distribution: single, uniform:COUNT, or zipf:COUNT:EXPONENT; the numbers are optional
    #[arg(long, default_value = "uniform:1024", value_parser = parse_keys)]
    keys: Keys,
    /// The CPU time of each task
    #[arg(long = "cost", value_name = "TIME", default_value = "0ns", value_parser = parse_duration)]
    #[arg(alias = "task-cost")]
    pub task_cost: Duration,
    /// Inject one task of this duration, after a third of the run
    #[arg(long = "stall", value_name = "TIME", value_parser = parse_duration)]
    pub stall_duration: Option<Duration>,
    /// The duration of the unmeasured load before the measured period
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_duration, alias = "warmup")]
    warm_up: Duration,
    /// The random seed for the arrivals and the keys
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn parse_arrivals(text: &str) -> anyhow::Result<Arrivals> {
    Ok(match Vec::from_iter(text.split(':'))[..] {
        ["constant"] => Arrivals::Constant,
        ["poisson"] => Arrivals::Poisson,
        ["burst"] => Arrivals::Bursts(100),
        ["burst", size] => Arrivals::Bursts(size.parse()?),
        _ => bail!("expected constant, poisson, or burst:N"),
    })
}

fn parse_keys(text: &str) -> anyhow::Result<Keys> {
    let fields = Vec::from_iter(text.split(':'));
    let parse_count = || fields.get(1).map_or(Ok(1024), |count| count.parse());
    Ok(match fields[..] {
        ["single"] => Keys::Single,
        ["uniform"] | ["uniform", _] => Keys::Uniform(parse_count()?),
        ["zipf"] | ["zipf", _] => Keys::Zipf { count: parse_count()?, exponent: 1.0 },
        ["zipf", _, exponent] => Keys::Zipf { count: parse_count()?, exponent: exponent.parse()? },
        _ => bail!("expected single, uniform[:COUNT], or zipf[:COUNT[:EXPONENT]]"),
    })
}

/// Returns the mean rate, per second, of the part of `arrival_times` that a run of `duration` replays.
fn compute_trace_rate(arrival_times: &[Duration], duration: Duration) -> f64 {
    let last_index = arrival_times.len() - 1;
    if arrival_times[last_index] >= duration {
        arrival_times.partition_point(|&time| time < duration) as f64 / duration.as_secs_f64()
    } else {
        last_index as f64 / (arrival_times[last_index] - arrival_times[0]).as_secs_f64()
    }
}

impl Workload {
    /// Returns the load, and warnings that describe how the trace, if any, was parsed. A trace overrides `rate`.
    pub fn build_load(
        &self,
        rate: f64,
        duration: Duration,
        sender_count: usize,
    ) -> anyhow::Result<(Load, Vec<String>)> {
        let mut load = Load {
            rate,
            arrivals: self.arrivals.clone(),
            keys: self.keys,
            trace_keys: [].into(),
            senders: sender_count,
            warm_up: self.warm_up,
            duration,
            interval: (duration / 10).clamp(Duration::from_millis(200), Duration::from_secs(1)),
            seed: self.seed,
        };
        let mut warnings = Vec::new();
        if let Some(path) = &self.trace_path {
            let trace = read_trace(path, &self.trace_options, duration)?;
            load.rate = compute_trace_rate(&trace.arrival_times, duration);
            load.arrivals = Arrivals::Trace(trace.arrival_times.into());
            load.trace_keys = trace.keys.into();
            warnings = trace.warnings;
        }
        let longest_duration = self.task_cost.max(self.stall_duration.unwrap_or_default());
        ensure!(
            longest_duration <= MAX_TASK_DURATION,
            "--cost and --stall must be at most {MAX_TASK_DURATION:?}, got {longest_duration:?}"
        );
        load.check()?;
        Ok((load, warnings))
    }

    pub fn to_json(&self, load: &Load) -> serde_json::Value {
        let arrivals = match &self.trace_path {
            Some(path) => format!("trace {}", path.display()),
            None => format!("{:?}", self.arrivals),
        };
        json!({
            "rate": load.rate,
            "duration_s": load.duration.as_secs_f64(),
            "warm_up_s": load.warm_up.as_secs_f64(),
            "arrivals": arrivals,
            "keys": if load.trace_keys.is_empty() { format!("{:?}", load.keys) } else { "the trace's".into() },
            "cost_ns": self.task_cost.as_nanos() as u64,
            "stall_ns": self.stall_duration.map(|duration| duration.as_nanos() as u64),
            "seed": load.seed,
        })
    }
}
