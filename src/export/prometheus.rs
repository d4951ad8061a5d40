//! Exposes an executor's metrics through a collector of the `prometheus` crate.

use std::collections::HashMap;

use hdrhistogram::Histogram;
use prometheus::core::{Collector, Desc};
use prometheus::proto::{self, Bucket, Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType, Quantile, Summary};

use crate::metrics::{COUNTER_DESCRIPTIONS, CounterKind, Latency, Stats, StripeStats};
use crate::report::Alarm;
use crate::submit::Handle;

const QUANTILES: [f64; 6] = [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0];

/// The type of a metric, and the source of its value.
#[derive(Clone, Copy)]
enum MetricSource {
    StripeCounter(fn(&StripeStats) -> u64),
    StripeGauge(fn(&StripeStats) -> u64),
    Stopped,
    StarvedSeconds,
    Summary(fn(&Latency) -> &Histogram<u64>),
    /// Unlike a summary's quantiles, buckets can be summed across stripes, and evaluated over any time window.
    Histogram(fn(&Latency) -> &Histogram<u64>),
    ExecutorCounter(fn(&Stats) -> u64),
    HelperCount,
}

impl MetricSource {
    fn get_metric_type(self) -> MetricType {
        match self {
            Self::StripeCounter(_) | Self::ExecutorCounter(_) => MetricType::COUNTER,
            Self::StripeGauge(_) | Self::Stopped | Self::StarvedSeconds | Self::HelperCount => MetricType::GAUGE,
            Self::Summary(_) => MetricType::SUMMARY,
            Self::Histogram(_) => MetricType::HISTOGRAM,
        }
    }
}

/// The name, help text and source of each metric that is not in `COUNTER_DESCRIPTIONS`.
const OTHER_METRICS: [(&str, &str, MetricSource); 18] = [
    (
        "lateness_seconds",
        "Time from a timer's deadline to its start.",
        MetricSource::Summary(|latency| &latency.lateness),
    ),
    ("active", "1 while a task is running.", MetricSource::StripeGauge(|stripe| stripe.active.into())),
    ("stopped", "1 once the stripe has stopped, or the executor is shut down.", MetricSource::Stopped),
    (
        "poisoned",
        "1 while the stripe is poisoned.",
        MetricSource::StripeGauge(|stripe| stripe.poisoned.is_some().into()),
    ),
    (
        "starved_seconds",
        "Duration of the stripe's current stall; 0 if it is not starved.",
        MetricSource::StarvedSeconds,
    ),
    (
        "wait_seconds",
        "Time from submit to task start, since the executor started.",
        MetricSource::Summary(|latency| &latency.wait),
    ),
    (
        "run_seconds",
        "Time from task start to task end, since the executor started.",
        MetricSource::Summary(|latency| &latency.run),
    ),
    ("task_wait_seconds", "Time from submit to task start.", MetricSource::Histogram(|latency| &latency.wait)),
    ("task_run_seconds", "Time from task start to task end.", MetricSource::Histogram(|latency| &latency.run)),
    (
        "task_end_to_end_seconds",
        "Time from an origin to its last stage.",
        MetricSource::Histogram(|latency| &latency.end_to_end),
    ),
    (
        "timer_lateness_seconds",
        "Time from a timer's deadline to its start.",
        MetricSource::Histogram(|latency| &latency.lateness),
    ),
    (
        "end_to_end_seconds",
        "Time from an origin to its last stage.",
        MetricSource::Summary(|latency| &latency.end_to_end),
    ),
    (
        "executor_completed_total",
        "Completed tasks, including those run by helpers and submitting threads.",
        MetricSource::ExecutorCounter(|stats| stats.total.completed),
    ),
    (
        "executor_panicked_total",
        "Panicked tasks, including those run by helpers and submitting threads.",
        MetricSource::ExecutorCounter(|stats| stats.total.panicked),
    ),
    (
        "executor_rejected_total",
        "Rejected submits, including unordered ones.",
        MetricSource::ExecutorCounter(|stats| stats.total.rejected),
    ),
    (
        "executor_discarded_total",
        "Tasks that were dropped by a full-queue policy.",
        MetricSource::ExecutorCounter(|stats| stats.total.discarded),
    ),
    (
        "executor_unlogged_reports_total",
        "Reports that were dropped by the log's rate limit.",
        MetricSource::ExecutorCounter(|stats| stats.unlogged_reports),
    ),
    ("executor_helpers", "Number of running helper threads.", MetricSource::HelperCount),
];

/// A Prometheus collector that reads an executor's metrics at each scrape.
///
/// The metrics are named `striped_*`. All have the label `executor`, and per-stripe metrics have the label `stripe`.
///
/// Needs the `prometheus` feature.
///
/// ```
/// use striped_executor::{Executor, prometheus};
///
/// let executor = Executor::builder().name("books").stripes(1).build()?;
/// let registry = prometheus::Registry::new();
/// registry.register(Box::new(executor.prometheus_collector()))?;
/// let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather())?;
/// assert!(text.contains(r#"striped_completed_total{executor="books",stripe="0"} 0"#));
/// # anyhow::Ok(())
/// ```
pub struct PrometheusCollector<S> {
    handle: Handle<S>,
    families: Vec<(Desc, MetricSource)>,
}

impl<S> std::fmt::Debug for PrometheusCollector<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PrometheusCollector").field("handle", &self.handle).finish_non_exhaustive()
    }
}

impl<S: 'static> Handle<S> {
    /// Returns a collector to register with a Prometheus registry. Executors in one registry must have distinct names.
    ///
    /// Needs the `prometheus` feature.
    pub fn prometheus_collector(&self) -> PrometheusCollector<S> {
        let labels = HashMap::from([("executor".to_owned(), self.core().name.to_owned())]);
        let counters = COUNTER_DESCRIPTIONS.iter().map(|counter| match counter.kind {
            CounterKind::Monotonic => {
                (format!("{}_total", counter.name), counter.summary, MetricSource::StripeCounter(counter.get_value))
            }
            CounterKind::Gauge | CounterKind::Maximum => {
                (counter.name.to_owned(), counter.summary, MetricSource::StripeGauge(counter.get_value))
            }
        });
        let other_metrics = OTHER_METRICS.map(|(name, help, source)| (name.to_owned(), help, source));
        let families = counters.chain(other_metrics).map(|(name, help, source)| {
            let descriptor = Desc::new(format!("striped_{name}"), help.into(), Vec::new(), labels.clone());
            (descriptor.expect("the metric names are valid"), source)
        });
        PrometheusCollector { handle: self.clone(), families: families.collect() }
    }
}

impl<S: 'static> Collector for PrometheusCollector<S> {
    fn desc(&self) -> Vec<&Desc> {
        self.families.iter().map(|(descriptor, _)| descriptor).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let stats = self.handle.stats();
        let alarms = self.handle.detect_starvation();
        let is_shut_down = self.handle.is_shutdown();
        let latencies = (0..stats.stripes.len()).map(|index| self.handle.stripe_latency(index)).collect();
        let snapshot = ScrapeSnapshot { stats, alarms, is_shut_down, latencies };
        self.families.iter().map(|(descriptor, source)| snapshot.build_family(descriptor, *source)).collect()
    }
}

/// The values that one scrape reads from the executor.
struct ScrapeSnapshot {
    stats: Stats,
    alarms: Vec<Alarm>,
    is_shut_down: bool,
    /// Indexed by stripe.
    latencies: Vec<Latency>,
}

impl ScrapeSnapshot {
    fn build_family(&self, descriptor: &Desc, source: MetricSource) -> MetricFamily {
        let mut metrics = Vec::new();
        if matches!(source, MetricSource::ExecutorCounter(_) | MetricSource::HelperCount) {
            metrics.push(add_labels(self.build_metric(source, 0), descriptor, None));
        } else {
            for index in 0..self.stats.stripes.len() {
                metrics.push(add_labels(self.build_metric(source, index), descriptor, Some(index)));
            }
        }
        let mut family = MetricFamily::default();
        family.set_name(descriptor.fq_name.clone());
        family.set_help(descriptor.help.clone());
        family.set_field_type(source.get_metric_type());
        family.set_metric(metrics);
        family
    }

    /// `stripe_index` is ignored for a metric of the whole executor.
    fn build_metric(&self, source: MetricSource, stripe_index: usize) -> Metric {
        let stripes = &self.stats.stripes;
        match source {
            MetricSource::StripeCounter(get_value) => build_counter(get_value(&stripes[stripe_index])),
            MetricSource::StripeGauge(get_value) => build_gauge(get_value(&stripes[stripe_index]) as f64),
            MetricSource::Stopped => {
                let is_stopped = self.is_shut_down || stripes[stripe_index].stopped.is_some();
                build_gauge(is_stopped.into())
            }
            MetricSource::StarvedSeconds => {
                let alarm = self.alarms.iter().find(|alarm| alarm.stripe == stripe_index);
                build_gauge(alarm.map_or(0.0, |alarm| alarm.stalled_for.as_secs_f64()))
            }
            MetricSource::Summary(get_histogram) => build_summary(get_histogram(&self.latencies[stripe_index])),
            MetricSource::Histogram(get_histogram) => build_histogram(get_histogram(&self.latencies[stripe_index])),
            MetricSource::ExecutorCounter(get_value) => build_counter(get_value(&self.stats)),
            MetricSource::HelperCount => build_gauge(self.stats.helpers as f64),
        }
    }
}

fn add_labels(mut metric: Metric, descriptor: &Desc, stripe_index: Option<usize>) -> Metric {
    let mut labels = descriptor.const_label_pairs.clone();
    if let Some(index) = stripe_index {
        let mut label = LabelPair::default();
        label.set_name("stripe".into());
        label.set_value(index.to_string());
        labels.push(label);
    }
    metric.set_label(labels);
    metric
}

fn build_counter(value: u64) -> Metric {
    let mut counter = Counter::default();
    counter.set_value(value as f64);
    let mut metric = Metric::default();
    metric.set_counter(counter);
    metric
}

fn build_gauge(value: f64) -> Metric {
    let mut gauge = Gauge::default();
    gauge.set_value(value);
    let mut metric = Metric::default();
    metric.set_gauge(gauge);
    metric
}

fn build_summary(durations: &Histogram<u64>) -> Metric {
    let build_quantile = |fraction: f64| {
        let seconds = if durations.is_empty() { f64::NAN } else { durations.value_at_quantile(fraction) as f64 / 1e9 };
        let mut quantile = Quantile::default();
        quantile.set_quantile(fraction);
        quantile.set_value(seconds);
        quantile
    };
    let mut summary = Summary::default();
    summary.set_sample_count(durations.len());
    summary.set_sample_sum(durations.mean() * durations.len() as f64 / 1e9);
    summary.set_quantile(QUANTILES.map(build_quantile).into());
    let mut metric = Metric::default();
    metric.set_summary(summary);
    metric
}

/// The buckets' upper bounds are 1, 2.5 and 5 times each power of ten, from 100 ns to 5 s.
fn build_histogram(durations: &Histogram<u64>) -> Metric {
    let upper_bounds = (1..9).flat_map(|power| [10, 25, 50].map(|factor| factor * 10_u64.pow(power)));
    let build_bucket = |upper_bound_ns: u64| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(upper_bound_ns as f64 / 1e9);
        bucket.set_cumulative_count(durations.count_between(0, upper_bound_ns));
        bucket
    };
    let mut histogram = proto::Histogram::default();
    histogram.set_sample_count(durations.len());
    histogram.set_sample_sum(durations.mean() * durations.len() as f64 / 1e9);
    histogram.set_bucket(upper_bounds.map(build_bucket).collect());
    let mut metric = Metric::default();
    metric.set_histogram(histogram);
    metric
}
