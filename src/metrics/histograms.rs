//! The timing data of one worker.

use hdrhistogram::Histogram;

use super::buckets::{Buckets, LazyBuckets, NO_VALUE_INDEX, add_counts_to_histogram, compute_counter_index};
use super::counters::Counter;
use super::kinds::{self, KindCount, KindHistograms};
use super::span_log::{LogEntry, SpanLog};
use crate::os::Ticks;
use crate::os::clock::Clock;

/// The number of log entries that one drain records. A task that arrives meanwhile waits for all of them.
const ENTRIES_PER_DRAIN: u64 = 32;

/// `wait`, `run` and `kinds` are filled from `log`. The alignment keeps other threads' data out of its cache line.
#[repr(C, align(128))]
pub(crate) struct Histograms {
    log: SpanLog,
    /// The longest run time that `kinds` does not clamp.
    max_kind_duration: Ticks,
    /// The total time by which run times have exceeded that.
    pub excess_ns: Counter,
    clock: Clock,
    wait: Buckets,
    run: Buckets,
    kinds: KindHistograms,
    pub end_to_end: LazyBuckets,
    pub lateness: LazyBuckets,
    #[cfg(feature = "slowest")]
    pub history: Option<super::History>,
    pub created_at: Ticks,
}

#[inline(always)]
fn compute_wait_ns(entry: LogEntry, clock: &Clock) -> Option<u64> {
    (entry.submitted_at < LogEntry::INTERNAL_TASK).then(|| clock.ns_between(entry.submitted_at, entry.started_at))
}

#[inline(always)]
fn compute_duration_ns(entry: LogEntry, clock: &Clock) -> u64 {
    clock.ns_between(entry.started_at, entry.ended_at)
}

#[inline(always)]
fn compute_run_ns(entry: LogEntry, clock: &Clock) -> Option<u64> {
    (entry.submitted_at != LogEntry::HOOK).then(|| compute_duration_ns(entry, clock))
}

impl Histograms {
    /// Allocates the histograms, with `wait` and `run` on `numa_node`. Returns `None` if an allocation fails.
    pub fn new(numa_node: Option<usize>, clock: Clock) -> Option<Self> {
        Some(Self {
            log: SpanLog::new()?,
            max_kind_duration: clock.ns_to_ticks(kinds::MAX_NS),
            excess_ns: Counter::default(),
            clock,
            wait: Buckets::new(numa_node)?,
            run: Buckets::new(numa_node)?,
            kinds: KindHistograms::new()?,
            end_to_end: LazyBuckets::default(),
            lateness: LazyBuckets::default(),
            #[cfg(feature = "slowest")]
            history: None,
            created_at: clock.now(),
        })
    }

    /// Only the worker may call it.
    #[inline(always)]
    pub(super) fn record_entry(&self, entry: LogEntry) {
        // A snapshot could not tell whether a drain has added an entry's excess, so it is added here.
        if entry.ended_at.0.wrapping_sub(entry.started_at.0) > self.max_kind_duration.0 {
            std::hint::cold_path();
            self.record_excess(entry.started_at, entry.ended_at);
        }
        let is_log_full = self.log.append_entry(entry);
        if is_log_full {
            std::hint::cold_path();
            self.drain_log();
        }
    }

    #[inline(never)]
    fn record_excess(&self, started_at: Ticks, ended_at: Ticks) {
        self.excess_ns.add(self.clock.ns_between(started_at + self.max_kind_duration, ended_at));
    }

    /// Moves a few entries from the log to the histograms, and returns whether any remain. Only the worker may call it.
    #[inline(never)]
    pub(super) fn drain_log(&self) -> bool {
        // These copies stay in registers.
        let clock = self.clock;
        let wait_counters = self.wait.get_counters();
        let run_counters = self.run.get_counters();
        let mut kinds = self.kinds.create_recorder();
        self.log.drain_entries(ENTRIES_PER_DRAIN, |entry| {
            let mut record_times = std::convert::identity(
                #[inline(always)]
                |wait_ns: Option<u64>, run_ns: Option<u64>, duration_ns| {
                    wait_counters[wait_ns.map_or(NO_VALUE_INDEX, compute_counter_index)].increment_in_order();
                    run_counters[run_ns.map_or(NO_VALUE_INDEX, compute_counter_index)].increment_in_order();
                    kinds.record_in_order(entry.name, duration_ns);
                },
            );
            // Most entries are tasks with short times, for which every range check is resolved at compile time.
            match clock.convert_short_intervals([entry.submitted_at, entry.started_at, entry.ended_at]) {
                Some([wait_ns, run_ns]) => record_times(Some(wait_ns.into()), Some(run_ns.into()), run_ns.into()),
                None => record_times(
                    compute_wait_ns(entry, &clock),
                    compute_run_ns(entry, &clock),
                    compute_duration_ns(entry, &clock),
                ),
            }
        })
    }

    #[inline(always)]
    pub(super) fn has_log_backlog(&self) -> bool {
        self.log.count_entries() >= ENTRIES_PER_DRAIN
    }

    /// Adds the wait times to `histogram`, and returns the number of values that were clamped.
    pub(super) fn add_wait_times(&self, histogram: &mut Histogram<u64>) -> u64 {
        self.add_times(&self.wait, compute_wait_ns, histogram)
    }

    /// Adds the run times to `histogram`, and returns the number of values that were clamped.
    pub(super) fn add_run_times(&self, histogram: &mut Histogram<u64>) -> u64 {
        self.add_times(&self.run, compute_run_ns, histogram)
    }

    fn add_times(
        &self,
        buckets: &Buckets,
        compute_ns: fn(LogEntry, &Clock) -> Option<u64>,
        histogram: &mut Histogram<u64>,
    ) -> u64 {
        let snapshot = self.log.take_snapshot(buckets.get_counters());
        let pending_ns = snapshot.pending_entries.into_iter().filter_map(|entry| compute_ns(entry, &self.clock));
        let pending_counts = pending_ns.map(|ns| (compute_counter_index(ns), 1));
        add_counts_to_histogram(snapshot.counts.into_iter().chain(pending_counts), histogram)
    }

    pub fn collect_kinds(&self) -> Vec<KindCount> {
        let snapshot = self.log.take_snapshot(self.kinds.get_counters());
        let pending_entries = snapshot.pending_entries.into_iter();
        let pending_runs = pending_entries.map(|entry| (entry.get_name(), compute_duration_ns(entry, &self.clock)));
        self.kinds.complete_snapshot(snapshot.counts, pending_runs)
    }
}
