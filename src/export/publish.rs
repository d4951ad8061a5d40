//! Publishes a snapshot for `stripectl top` once per second.
//!
//! Each snapshot is written as JSON to a new anonymous file, which stays open until the next snapshot is complete. A
//! reader finds it in `/proc/PID/fd`, which the kernel exposes only to the user who owns the process. So no reader
//! shares a lock or a memory mapping with the process, and no file remains after the process exits.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;
use serde_json::{Value, json};

use crate::executor::{Builder, collect_profile};
use crate::metrics::{KeyCount, Latency};
use crate::monitor::{PeriodicJob, detect_starvation};
use crate::os::create_anonymous_file;
use crate::runtime::Core;

const PUBLISH_PERIOD: Duration = Duration::from_secs(1);
const JOB_DESCRIPTION: &str = "publish the executor's snapshot";

impl<S: 'static> Builder<S> {
    /// Publishes this executor's metrics once per second, for `stripectl top PID`.
    ///
    /// They are readable by the user who owns the process, and they include the text of the hot keys.
    ///
    /// Needs the `publish` feature, and Linux. It has no effect in a simulation.
    ///
    /// ```
    /// let executor = striped_executor::Executor::builder().name("books").stripes(1).publish().build()?;
    /// # anyhow::Ok(())
    /// ```
    pub fn publish(mut self) -> Self {
        static NEXT_EXECUTOR_ID: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the id only has to be unique.
        let executor_id = NEXT_EXECUTOR_ID.fetch_add(1, Relaxed);
        let mut collector = SnapshotCollector::new();
        let mut published_file = None;
        let callback = Box::new(move |core: &Core| {
            let mut file = create_anonymous_file(c"striped-executor")?;
            file.write_all(collector.collect_snapshot(core, executor_id).to_string().as_bytes())?;
            // This closes the previous file.
            published_file.replace(file);
            Ok(())
        });
        self.periodic_jobs.retain(|job| job.description != JOB_DESCRIPTION);
        self.periodic_jobs.push(PeriodicJob { description: JOB_DESCRIPTION, period: PUBLISH_PERIOD, callback });
        self
    }
}

/// The cumulative metrics of one stripe.
struct StripeSample {
    finished_count: u64,
    busy_time: Duration,
    latency: Latency,
}

impl Default for StripeSample {
    fn default() -> Self {
        Self { finished_count: 0, busy_time: Duration::ZERO, latency: Latency::from_histograms([]) }
    }
}

/// Holds the cumulative metrics of the previous snapshot, from which the rates of the next one are computed.
struct SnapshotCollector {
    collected_at: Instant,
    stripe_samples: Vec<StripeSample>,
    /// Indexed by hash, because truncated keys can have the same text.
    key_counts: HashMap<u64, u64>,
}

fn summarize_histogram(histogram: &Histogram<u64>) -> Value {
    let get_value = |quantile| (!histogram.is_empty()).then(|| histogram.value_at_quantile(quantile));
    json!({ "count": histogram.len(), "p50": get_value(0.5), "p99": get_value(0.99), "max": get_value(1.0) })
}

impl SnapshotCollector {
    fn new() -> Self {
        Self { collected_at: Instant::now(), stripe_samples: Vec::new(), key_counts: HashMap::new() }
    }

    fn collect_snapshot(&mut self, core: &Core, executor_id: u64) -> Value {
        let profile = collect_profile(core);
        let alarms = detect_starvation(core);
        let now = Instant::now();
        let elapsed_seconds = (now - self.collected_at).as_secs_f64().max(1e-9);
        self.collected_at = now;
        let stripes = self.collect_stripes(core, &profile.busy, elapsed_seconds);
        let hot_keys = self.collect_hot_keys(core, profile.hot_keys.len(), elapsed_seconds);
        let kinds =
            profile.tasks.iter().map(|kind| json!({ "name": kind.name, "run_ns": summarize_histogram(&kind.run) }));
        json!({
            "format": 1,
            "id": executor_id,
            "name": core.name,
            "at_s": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            "stripes": stripes,
            "alarms": Vec::from_iter(alarms.iter().map(ToString::to_string)),
            "hot_keys": hot_keys,
            "kinds": Vec::from_iter(kinds),
        })
    }

    fn collect_stripes(&mut self, core: &Core, busy_times: &[Duration], elapsed_seconds: f64) -> Vec<Value> {
        self.stripe_samples.resize_with(core.stripes.len(), StripeSample::default);
        let mut stripes = Vec::with_capacity(core.stripes.len());
        for (index, (previous, worker)) in self.stripe_samples.iter_mut().zip(core.get_stripe_workers()).enumerate() {
            let current = StripeSample {
                finished_count: worker.counters.count_finished(),
                busy_time: busy_times[index],
                latency: Latency::from_histograms(worker.histograms.get()),
            };
            let interval_latency = current.latency.since(&previous.latency);
            let load = core.get_load(index);
            stripes.push(json!({
                "cpu": worker.placement.cpu,
                "rate": current.finished_count.saturating_sub(previous.finished_count) as f64 / elapsed_seconds,
                "backlog": load.queued_count,
                "running": load.running_name,
                "busy": (current.busy_time.saturating_sub(previous.busy_time).as_secs_f64() / elapsed_seconds).min(1.0),
                "wait_ns": summarize_histogram(&interval_latency.wait),
                "run_ns": summarize_histogram(&interval_latency.run),
            }));
            *previous = current;
        }
        stripes
    }

    fn collect_hot_keys(&mut self, core: &Core, max_key_count: usize, elapsed_seconds: f64) -> Vec<Value> {
        let mut entries = core.hot_keys.collect_counts();
        let current_counts = entries.iter().map(|entry| (entry.key.hash, entry.count)).collect();
        let previous_counts = std::mem::replace(&mut self.key_counts, current_counts);
        let compute_increase =
            |entry: &KeyCount| entry.count.saturating_sub(previous_counts.get(&entry.key.hash).copied().unwrap_or(0));
        // Sorting by the total count of a long run would hide a key that has only recently become hot.
        entries.sort_by_key(|entry| std::cmp::Reverse(compute_increase(entry)));
        let serialize_entry = |entry: &KeyCount| {
            let rate = compute_increase(entry) as f64 / elapsed_seconds;
            json!({ "key": entry.key.to_text(), "stripe": entry.stripe, "count": entry.count, "rate": rate })
        };
        entries.iter().take(max_key_count).map(serialize_entry).collect()
    }
}
