//! The tasks with the highest latency, each with its main cause.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use crossbeam_utils::CachePadded;

use super::history::Span;
use crate::os::clock::Clock;
use crate::task::TaskName;

/// One of the tasks with the highest latency, measured from the submit call to the task's end.
///
/// Needs the `slowest` feature.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(1).slowest_tasks(3).build()?;
/// executor.execute("key", |_| std::thread::sleep(Duration::from_millis(2)))?;
/// executor.flush()?;
/// let slowest = executor.take_slowest_tasks().remove(0);
/// println!("`{}` took {:?}: {}", slowest.task, slowest.wait + slowest.run, slowest.explanation);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct SlowTask {
    /// The wall-clock time of the submit call.
    pub submitted_at: SystemTime,
    /// The index of the stripe that ran the task. For a helper, it is the stripe count plus the helper's index.
    pub stripe: usize,
    /// The task's [`label`](crate::label) if it has one; otherwise the type name of its closure.
    pub task: &'static str,
    /// The time from the submit call to the task's start.
    pub wait: Duration,
    /// The time from the task's start to its end.
    pub run: Duration,
    /// The main cause of the latency.
    pub explanation: Explanation,
}

/// The main cause of a [`SlowTask`]'s latency.
///
/// Needs the `slowest` feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum Explanation {
    /// The task's own run time was at least as long as its wait time.
    LongItself,
    /// A single other task, with this name, ran for most of the wait time.
    BehindLongTask(&'static str),
    /// A single hook, timer or source, with this name, ran for most of the wait time.
    BehindHook(&'static str),
    /// The stripe was parked for most of the wait time.
    WokenFromParking,
    /// Several other tasks ran during the wait, and none of them took most of it.
    BehindBacklog,
    /// The stripe was neither parked nor running timed work. Either the submitting thread or the stripe's thread was
    /// descheduled, or the wait is the normal latency of passing a task between threads.
    InTransit,
}

impl fmt::Display for SlowTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stripe, task, wait, run, explanation, .. } = self;
        write!(f, "`{task}` waited {wait:.1?} and ran {run:.1?} on stripe {stripe}: {explanation}")
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LongItself => f.write_str("long itself"),
            Self::BehindLongTask(task) => write!(f, "behind the long task `{task}`"),
            Self::BehindHook(hook) => write!(f, "behind `{hook}`, which is no queued task"),
            Self::WokenFromParking => f.write_str("woken from parking"),
            Self::BehindBacklog => f.write_str("behind a backlog"),
            Self::InTransit => f.write_str("in transit: the ordinary hand-over, or a thread was off its CPU"),
        }
    }
}

#[derive(Clone, Copy)]
struct Entry {
    span: Span,
    name: &'static TaskName,
    explanation: Explanation,
}

/// One worker's slowest tasks.
pub(crate) struct SlowestTasks {
    /// The latency, in clock ticks, that a task must exceed to be inserted. Relaxed: it is a hint that readers reset.
    threshold: AtomicU64,
    /// Two lists, sorted by descending latency. Readers lock one at a time, so the worker can always lock the other.
    lists: CachePadded<[Mutex<Vec<Entry>>; 2]>,
    /// The slowest of the entries that readers have taken from `lists`. Its mutex also serializes the readers.
    taken_entries: Mutex<Vec<Entry>>,
    /// The maximum number of entries in each list.
    pub capacity: usize,
}

impl SlowestTasks {
    pub(super) fn new(capacity: usize) -> Self {
        let lists = CachePadded::new(std::array::from_fn(|_| Mutex::new(Vec::with_capacity(capacity + 1))));
        Self { threshold: AtomicU64::new(0), lists, taken_entries: Mutex::default(), capacity }
    }

    #[inline(always)]
    pub(super) fn is_above_threshold(&self, span: Span) -> bool {
        span.compute_latency().0 > self.threshold.load(Relaxed)
    }

    #[cold]
    pub(super) fn insert_task(&self, span: Span, name: &'static TaskName, explanation: Explanation) {
        // The third attempt covers a reader that moves from one list to the other between the first two.
        let Some(mut list) = self.lists.iter().cycle().take(3).find_map(|list| list.try_lock().ok()) else { return };
        let index = list.partition_point(|entry| entry.span.compute_latency() >= span.compute_latency());
        list.insert(index, Entry { span, name, explanation });
        list.truncate(self.capacity);
        let threshold = list.get(self.capacity - 1).map_or(0, |entry| entry.span.compute_latency().0);
        self.threshold.store(threshold, Relaxed);
    }

    /// Returns the slowest tasks since the executor started. If `should_take` is true, it instead returns those since
    /// the last such call. The caller sorts and truncates the result.
    pub fn collect_tasks(&self, should_take: bool, stripe: usize, clock: Clock) -> Vec<SlowTask> {
        let mut taken_entries = self.taken_entries.lock().unwrap_or_else(PoisonError::into_inner);
        let mut entries = Vec::with_capacity(3 * self.capacity);
        for list in self.lists.iter() {
            let mut list = list.lock().unwrap_or_else(PoisonError::into_inner);
            entries.extend_from_slice(&list);
            if should_take {
                list.clear();
                self.threshold.store(0, Relaxed);
            }
        }
        if should_take {
            taken_entries.extend_from_slice(&entries);
            taken_entries.sort_by_key(|entry| std::cmp::Reverse(entry.span.compute_latency()));
            taken_entries.truncate(self.capacity);
        } else {
            entries.extend_from_slice(&taken_entries);
        }
        let now = clock.now();
        let wall_time = SystemTime::now();
        let convert_entry = |Entry { span, name, explanation }: Entry| SlowTask {
            submitted_at: wall_time - clock.duration_between(span.submitted_at, now),
            stripe,
            task: name.as_str(),
            wait: clock.duration_between(span.submitted_at, span.started_at),
            run: clock.duration_between(span.started_at, span.ended_at),
            explanation,
        };
        entries.into_iter().map(convert_entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::{Activity, History};
    use super::*;
    use crate::os::Ticks;

    #[test]
    fn take_returns_the_slowest_tasks_of_the_interval_and_preserves_the_overall_slowest() {
        const NAME: &TaskName = &TaskName::new("");
        let history = History::new(2);
        let slowest = history.slowest.as_ref().unwrap();
        let (clock, _) = Clock::new_manual();
        let record_task = |run_ns| history.record_span(Activity::Task, Span::between(Ticks::ZERO, Ticks(run_ns)), NAME);
        let read_run_times = |should_take| {
            Vec::from_iter(slowest.collect_tasks(should_take, 0, clock).iter().map(|task| task.run.as_nanos()))
        };
        let peek_run_times = || read_run_times(false);
        let take_run_times = || read_run_times(true);

        for run_ns in [50, 900, 70, 800, 60] {
            record_task(run_ns);
        }
        assert_eq!(peek_run_times(), [900, 800]);
        assert_eq!(take_run_times(), [900, 800]);
        assert!(take_run_times().is_empty());
        record_task(10);
        assert_eq!(take_run_times(), [10]);
        assert_eq!(peek_run_times(), [900, 800]);
    }
}
