//! The counters and current activity of a worker, which other threads can read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;

use crate::os::{Ticks, TicksCell};
use crate::task::TaskName;

/// A counter with a single writer, which therefore needs no atomic read-modify-write.
///
/// Relaxed, unless noted: a caller that needs exact values gets its ordering from `flush` or from termination.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline(always)]
    pub fn increment(&self) {
        self.add(1);
    }

    /// Like [`Self::increment`], but a thread that sees the new value also sees the writer's earlier increments.
    #[inline(always)]
    pub fn increment_in_order(&self) {
        // Release: pairs with the second fence in `SpanLog::take_snapshot`.
        self.0.store(self.get() + 1, Release);
    }

    #[inline(always)]
    pub fn decrement(&self) {
        self.set(self.get() - 1);
    }

    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

/// A task that originates in the stripe instead of a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InternalTask {
    Timer { late_ns: u64 },
    Poll,
}

/// The first fields are written for every task. No other thread writes to their cache line.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Counters {
    pub completed: Counter,
    /// The name of the running task or hook. It may be stale for a short time after a task ends.
    pub running_name: AtomicCell<Option<&'static TaskName>>,
    /// The start time of the running task if it is timed; otherwise zero.
    pub started_at: TicksCell,
    /// The submit time of the running task. It is valid only while `started_at` is not zero.
    pub submitted_at: TicksCell,
    /// The running task's epoch plus one if that task is unordered; otherwise zero.
    pub unordered_epoch: Counter,
    /// Incremented on entry to and exit from user code that is not a task, so it is odd while such code runs.
    pub hook_sequence: Counter,
    /// The start time of the running hook, timer or source poll if it is timed; otherwise zero.
    pub hook_started_at: TicksCell,
    /// Warm-up tasks that returned, which `completed` excludes.
    pub warm_ups: Counter,
    pub panicked: Counter,
    /// Queued tasks that were dropped without running.
    pub cancelled_tasks: Counter,
    pub other_panics: Counter,
    pub restarts: Counter,
    pub stolen: Counter,
    /// Finished tasks that were part of a broadcast.
    pub broadcasts: Counter,
    /// Finished tasks that were timers.
    pub timers_fired: Counter,
    /// Finished tasks that were polls of a source.
    pub polls: Counter,
    pub timers_pending: Counter,
    /// Timers that were pending when the stripe's state was dropped.
    pub timers_dropped: Counter,
    pub conflated: Counter,
    pub parks: Counter,
    pub found_parked: Counter,
    pub backstop_wakes: Counter,
    pub deepest_backlog: Counter,
    /// Written by producers.
    pub rejected: CachePadded<AtomicU64>,
    /// Rejections that the caller expects to retry, which `rejected` excludes. Written by producers.
    pub retries: CachePadded<AtomicU64>,
    /// Written by producers.
    pub discarded: CachePadded<AtomicU64>,
}

impl Counters {
    /// Returns a value that increases whenever the worker finishes a task, or enters or exits a hook.
    pub fn get_progress(&self) -> u64 {
        self.count_finished() + self.hook_sequence.get()
    }

    pub fn count_finished(&self) -> u64 {
        self.completed.get() + self.warm_ups.get() + self.panicked.get() + self.count_cancelled()
    }

    pub fn count_cancelled(&self) -> u64 {
        self.cancelled_tasks.get() + self.timers_dropped.get()
    }

    /// Counts the tasks that feed detection considers: all that ran, except broadcasts, timers and warm-up tasks.
    pub fn count_feed_tasks(&self) -> u64 {
        self.completed.get() + self.panicked.get() - self.broadcasts.get() - self.timers_fired.get()
    }

    /// Counts the finished timers and source polls, which pass through no queue.
    pub fn count_internal_tasks(&self) -> u64 {
        self.timers_fired.get() + self.polls.get() + self.timers_dropped.get()
    }

    /// Counts the finished tasks that came through a lane or through the pool.
    pub fn count_dequeued_tasks(&self) -> u64 {
        self.count_finished() - self.count_internal_tasks()
    }

    pub fn record_internal_task(&self, task: InternalTask) {
        let counter = if task == InternalTask::Poll { &self.polls } else { &self.timers_fired };
        counter.increment();
    }

    pub fn drop_pending_timers(&self) {
        self.timers_dropped.add(self.timers_pending.get());
        self.timers_pending.set(0);
    }

    /// Returns the start time of the running task or hook, or `None` if no timed work is running.
    pub fn get_busy_start_time(&self) -> Option<Ticks> {
        [&self.started_at, &self.hook_started_at].into_iter().map(TicksCell::get).find(|&ticks| ticks != Ticks::ZERO)
    }

    /// If a timed hook, timer or source poll is running, subtracts `duration` from its run time.
    pub fn exclude_from_hook(&self, duration: Ticks) {
        let started_at = self.hook_started_at.get();
        if started_at != Ticks::ZERO {
            self.hook_started_at.set(started_at + duration);
        }
    }

    pub fn is_in_hook(&self) -> bool {
        self.hook_sequence.get() % 2 == 1
    }
}
