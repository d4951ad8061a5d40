//! The options that configure the executor under test.

use std::path::PathBuf;

use serde_json::json;
use striped_executor::placement::{Intent, Plan, Request, Topology};
use striped_executor::{Builder, Executor, Idle, Order, Timing};

use crate::host::plan::PlacementOptions;
use crate::terminal::{parse_duration, parse_quantity};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Executor")]
pub struct ExecutorOptions {
    /// The number of stripes [default: 1, or the plan file's]
    #[arg(long = "stripes", value_name = "STRIPES", value_parser = clap::value_parser!(u16).range(1..=8192))]
    stripe_count: Option<u16>,
    /// The number of producer threads [default: 1, or the plan file's]
    #[arg(long = "producers", value_name = "PRODUCERS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    producer_count: Option<u16>,
    /// Read the CPUs from a plan file, and also the lane size and idle policy if it sets them
    #[arg(long = "plan", value_name = "FILE", conflicts_with_all = ["stripe_count", "PlacementOptions"])]
    pub plan_path: Option<PathBuf>,
    /// The idle policy: adaptive, spin, park, or the duration to spin before parking [default: adaptive]
    #[arg(long = "idle", value_name = "IDLE", value_parser = parse_idle_policy)]
    idle_policy: Option<Idle>,
    /// The executor's timing mode, which the list of slowest tasks depends on: every, off, or sampled:N
    #[arg(long, default_value = "every", value_parser = parse_timing)]
    timing: Timing,
    /// Preserve task order only within each producer
    #[arg(long)]
    per_producer: bool,
    /// The size of each lane [default: 131072]
    #[arg(long, value_name = "BYTES", value_parser = parse_quantity)]
    lane_bytes: Option<f64>,
    #[command(flatten)]
    placement: PlacementOptions,
}

pub fn parse_idle_policy(text: &str) -> Result<Idle, String> {
    match text {
        "adaptive" => Ok(Idle::Adaptive),
        "spin" => Ok(Idle::Spin),
        "park" => Ok(Idle::Park),
        _ => parse_duration(text)
            .map(Idle::SpinThenPark)
            .map_err(|_| "expected adaptive, spin, park, or a duration such as 50us".into()),
    }
}

/// Returns the value of the `idle` setting in `summary.json`, which `compare` matches across releases.
pub fn describe_idle_policy(policy: Idle) -> String {
    match policy {
        Idle::SpinThenPark(spin_duration) => format!("spin {spin_duration:?}"),
        Idle::Spin => "never park".into(),
        Idle::Park => "park at once".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

fn parse_timing(text: &str) -> Result<Timing, String> {
    match (text, text.strip_prefix("sampled:").map(str::parse)) {
        ("every", _) => Ok(Timing::Every),
        ("off", _) => Ok(Timing::Off),
        (_, Some(Ok(period))) => Ok(Timing::Sampled(period)),
        _ => Err("expected every, off, or sampled:N".into()),
    }
}

/// The configuration of the executor under test, including the placement of its producers.
#[derive(Clone)]
pub struct ExecutorConfig {
    /// On a host with too few CPUs, the plan has fewer CPUs than there are threads.
    pub plan: Plan,
    pub stripe_count: usize,
    pub producer_count: usize,
    pub timing: Timing,
    order: Order,
}

impl ExecutorOptions {
    /// Whether `--plan` or a placement option was given.
    pub fn has_explicit_placement(&self) -> bool {
        self.plan_path.is_some() || self.placement.to_intent().is_some()
    }

    pub fn resolve_config(&self, topology: &Topology) -> anyhow::Result<ExecutorConfig> {
        let stripe_count = self.stripe_count.map_or(1, usize::from);
        let producer_count = self.producer_count.map_or(1, usize::from);
        let mut request =
            Request { stripes: stripe_count, producers: producer_count, share_cores: true, ..Request::default() };
        let mut plan = if let Some(path) = &self.plan_path {
            let plan = Plan::load(path)?;
            plan.check(topology)?;
            plan
        } else if let Some(intent) = self.placement.to_intent() {
            // `--cpus` may list CPUs for the stripes only.
            if let Intent::Cpus(cpus) = &intent {
                request.producers = producer_count.min(cpus.len().saturating_sub(stripe_count));
            }
            topology.plan(&Request { intent, ..request })?
        } else {
            let cpu_count = topology.cpus_where(|cpu| cpu.allowed).len();
            request.stripes = stripe_count.min(cpu_count);
            request.producers = producer_count.min(cpu_count.saturating_sub(stripe_count));
            topology.plan(&request)?
        };
        plan.idle = self.idle_policy.or(plan.idle);
        plan.lane_bytes = self.lane_bytes.map(|bytes| bytes as usize).or(plan.lane_bytes);
        Ok(ExecutorConfig {
            stripe_count: stripe_count.max(plan.stripes.len()),
            producer_count: self.producer_count.map_or(plan.producers.len().max(1), usize::from),
            plan,
            timing: self.timing,
            order: if self.per_producer { Order::PerProducer } else { Order::Submission },
        })
    }
}

impl ExecutorConfig {
    pub fn to_builder(&self) -> Builder {
        let builder = Executor::builder().name("bench").timing(self.timing).order(self.order).plan(self.plan.clone());
        if self.stripe_count > self.plan.stripes.len() { builder.stripes(self.stripe_count) } else { builder }
    }

    pub fn to_json(&self) -> serde_json::Value {
        json!({
            "stripes": self.stripe_count,
            "producers": self.producer_count,
            "stripe_cpus": self.plan.stripes,
            "producer_cpus": self.plan.producers,
            "idle": describe_idle_policy(self.plan.idle.unwrap_or_default()),
            "lane_bytes": self.plan.lane_bytes.unwrap_or(striped_executor::DEFAULT_LANE_BYTES),
            "timing": format!("{:?}", self.timing),
            "order": format!("{:?}", self.order),
        })
    }
}
