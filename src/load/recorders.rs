//! Records the latencies of a run's tasks, in one recorder per thread.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use hdrhistogram::Histogram;

use crate::metrics::{Buckets, Counter, PercentileTable};
use crate::os::Ticks;
use crate::os::clock::Clock;

/// The key and timestamps of one send. Move it into the task, and call [`time`](Self::time) there. `Shot::default()`
/// records nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Shot {
    /// The key that the load generated for this task.
    pub key: u64,
    pub(super) intended_at: Ticks,
    pub(super) sent_at: Ticks,
    pub(super) run_id: u32,
    pub(super) is_measured: bool,
}

impl Shot {
    /// Runs `work`, and records its latencies unless it is a warm-up task. Call it once, on any thread.
    #[inline]
    pub fn time<T>(self, work: impl FnOnce() -> T) -> T {
        let clock = Clock::get();
        let started_at = clock.now();
        let result = work();
        let ended_at = clock.now();
        // Warm-up tasks also get the recorder, so that it is allocated before the measured period.
        with_thread_recorder(self.run_id, |recorder| {
            if self.is_measured {
                let spans = [
                    (self.intended_at, ended_at),
                    (self.intended_at, self.sent_at),
                    (self.sent_at, started_at),
                    (started_at, ended_at),
                ];
                for (histogram, (start, end)) in recorder.histograms.iter().zip(spans) {
                    histogram.record(clock.ns_between(start, end));
                }
                // Release: pairs with the Acquire in `ThreadRecorders::count_measured_tasks`. It has one writer.
                recorder.measured_count.store(recorder.measured_count.load(Relaxed) + 1, Release);
            } else {
                recorder.warm_up_count.increment();
            }
        });
        result
    }

    /// Returns whether this task belongs to the measured period instead of the warm-up.
    pub fn is_measured(&self) -> bool {
        self.is_measured
    }
}

/// Latency histograms of a load's tasks, in nanoseconds. `Display` formats them as a table.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Times {
    /// The time from the intended send to the task's end, as a client observes it: the sum of `lag`, `wait` and `run`.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::metrics::serialize_percentiles"))]
    pub response: Histogram<u64>,
    /// The time from the intended send to the actual send, during which the sender was late or blocked on a full queue.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::metrics::serialize_percentiles"))]
    pub lag: Histogram<u64>,
    /// The time from the actual send to the task's start.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::metrics::serialize_percentiles"))]
    pub wait: Histogram<u64>,
    /// The time from the task's start to its end.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::metrics::serialize_percentiles"))]
    pub run: Histogram<u64>,
}

impl Times {
    /// Creates auto-resizing histograms, so that reading a short interval is cheap.
    pub(super) fn empty() -> Self {
        let [response, lag, wait, run] =
            [(); 4].map(|()| Histogram::new(3).expect("3 significant digits is a valid precision"));
        Self { response, lag, wait, run }
    }

    /// Returns each histogram with its field name.
    pub fn named(&self) -> [(&'static str, &Histogram<u64>); 4] {
        [("response", &self.response), ("lag", &self.lag), ("wait", &self.wait), ("run", &self.run)]
    }

    fn get_histograms_mut(&mut self) -> [&mut Histogram<u64>; 4] {
        [&mut self.response, &mut self.lag, &mut self.wait, &mut self.run]
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PercentileTable(&self.named()).fmt(f)
    }
}

/// The latencies and task counts that one thread has recorded in one run.
struct ThreadRecorder {
    /// In the order of `Times::named`.
    histograms: [Buckets; 4],
    measured_count: AtomicU64,
    warm_up_count: Counter,
}

/// The recorders of all the threads that have run a task of one run.
pub(super) struct ThreadRecorders {
    pub run_id: u32,
    recorders: boxcar::Vec<Arc<ThreadRecorder>>,
}

/// One thread's recorders, each with the id of its run.
type LocalRecorders = Vec<(u32, Arc<ThreadRecorder>)>;

fn lock_active_runs() -> MutexGuard<'static, Vec<Weak<ThreadRecorders>>> {
    static ACTIVE_RUNS: Mutex<Vec<Weak<ThreadRecorders>>> = Mutex::new(Vec::new());
    ACTIVE_RUNS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `record` with the calling thread's recorder for `run_id`. Does nothing if no recorder can be created.
#[inline]
fn with_thread_recorder(run_id: u32, record: impl FnOnce(&ThreadRecorder)) {
    thread_local!(static LOCAL_RECORDERS: RefCell<LocalRecorders> = const { RefCell::new(Vec::new()) });
    LOCAL_RECORDERS.with_borrow_mut(|local_recorders| {
        let existing_index = local_recorders.iter().position(|&(id, _)| id == run_id);
        if let Some(index) = existing_index.or_else(|| add_recorder(local_recorders, run_id)) {
            record(&local_recorders[index].1);
        }
    });
}

/// Returns the index of a new recorder in `local_recorders`, or `None` if the run has ended or allocation fails.
#[cold]
fn add_recorder(local_recorders: &mut LocalRecorders, run_id: u32) -> Option<usize> {
    local_recorders.retain(|(_, recorder)| Arc::strong_count(recorder) > 1);
    let run = lock_active_runs().iter().filter_map(Weak::upgrade).find(|run| run.run_id == run_id)?;
    let histograms = [Buckets::new(None)?, Buckets::new(None)?, Buckets::new(None)?, Buckets::new(None)?];
    let recorder =
        Arc::new(ThreadRecorder { histograms, measured_count: AtomicU64::new(0), warm_up_count: Counter::default() });
    run.recorders.push(Arc::clone(&recorder));
    local_recorders.push((run_id, recorder));
    Some(local_recorders.len() - 1)
}

impl ThreadRecorders {
    pub fn new() -> Arc<Self> {
        static NEXT_RUN_ID: AtomicU32 = AtomicU32::new(1);
        // Relaxed: the id only has to be unique.
        let run = Arc::new(Self { run_id: NEXT_RUN_ID.fetch_add(1, Relaxed), recorders: boxcar::Vec::new() });
        let mut active_runs = lock_active_runs();
        active_runs.retain(|other| other.strong_count() > 0);
        active_runs.push(Arc::downgrade(&run));
        run
    }

    /// Returns the number of measured tasks that have been recorded.
    pub fn count_measured_tasks(&self) -> u64 {
        // Acquire: pairs with the Release in `Shot::time`.
        self.recorders.iter().map(|(_, recorder)| recorder.measured_count.load(Acquire)).sum()
    }

    /// Returns the number of warm-up tasks that have finished.
    pub fn count_warm_up(&self) -> u64 {
        self.recorders.iter().map(|(_, recorder)| recorder.warm_up_count.get()).sum()
    }

    /// Returns the number of finished tasks, including those of the warm-up.
    pub fn count_finished(&self) -> u64 {
        self.count_measured_tasks() + self.count_warm_up()
    }
}

/// Reads the latencies that a run has recorded since the previous read.
pub(super) struct IntervalReader {
    /// For each recorder, the bucket counts at the previous read.
    previous_counts: Vec<[Vec<u64>; 4]>,
    pub total: Times,
}

impl IntervalReader {
    pub fn new() -> Self {
        Self { previous_counts: Vec::new(), total: Times::empty() }
    }

    /// Allocates `previous_counts` for each new recorder. Calling this in the warm-up keeps the allocations out of the
    /// measured period.
    pub fn allocate_counts(&mut self, run: &ThreadRecorders) {
        let recorder_count = self.previous_counts.len().max(run.recorders.count());
        self.previous_counts.resize_with(recorder_count, || [(); 4].map(|()| Buckets::create_zeroed_counts()));
    }

    /// Returns the latencies recorded since the previous call, and adds them to `total`.
    pub fn read_interval(&mut self, run: &ThreadRecorders) -> Times {
        let mut interval = Times::empty();
        self.allocate_counts(run);
        for (index, recorder) in run.recorders.iter() {
            // A recorder that was added after `allocate_counts` is read in the next interval.
            let Some(previous_counts) = self.previous_counts.get_mut(index) else { continue };
            let sources = recorder.histograms.iter().zip(previous_counts);
            let destinations = interval.get_histograms_mut().into_iter().zip(self.total.get_histograms_mut());
            for ((buckets, previous), (interval_histogram, total_histogram)) in sources.zip(destinations) {
                buckets.read_deltas(previous, |ns, count| {
                    interval_histogram.record_n(ns, count).expect("the histogram is auto-resizing");
                    total_histogram.record_n(ns, count).expect("the histogram is auto-resizing");
                });
            }
        }
        interval
    }
}
