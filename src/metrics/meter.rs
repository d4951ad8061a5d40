//! Counts and times the tasks and hooks that a worker runs.

use std::ops::Range;

use super::counters::{Counter, Counters, InternalTask};
use super::histograms::Histograms;
#[cfg(feature = "slowest")]
use super::history::{Activity, Span};
use super::span_log::LogEntry;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::task::TaskName;

/// A source poll or an idle hook that finds no work is recorded only if it takes longer than this.
const MAX_IDLE_POLL_NS: u64 = 20_000;

#[derive(Clone)]
pub(crate) struct Meter<'a> {
    pub counters: &'a Counters,
    /// Counts the tasks that return: `Counters::completed` or `Counters::warm_ups`.
    pub completed_counter: &'a Counter,
    /// `None` if timing is off, and for warm-up tasks.
    histograms: Option<&'a Histograms>,
    pub clock: Clock,
}

impl<'a> Meter<'a> {
    pub fn new(counters: &'a Counters, histograms: Option<&'a Histograms>, clock: Clock) -> Self {
        Self { counters, completed_counter: &counters.completed, histograms, clock }
    }

    /// Returns the same worker's meter for warm-up tasks, which records no times.
    pub fn for_warm_ups(&self) -> Self {
        Self { completed_counter: &self.counters.warm_ups, histograms: None, ..*self }
    }

    /// Returns a copy whose clock is a compile-time constant. The clock must be the time-stamp counter.
    #[inline(always)]
    pub fn with_counter_clock(&self) -> Self {
        debug_assert!(self.clock.is_counter());
        Self { clock: self.clock.as_counter(), ..*self }
    }

    #[inline(always)]
    pub fn set_running_name(&self, name: &'static TaskName) {
        self.counters.running_name.store(Some(name));
    }

    /// Runs a task and counts it. If `submitted_at` is `Some`, also times it and returns its end time.
    ///
    /// If another task follows immediately, pass that end time as its `previous_end`, which saves one clock read.
    #[inline(always)]
    pub fn measure_task(
        &self,
        name: &'static TaskName,
        submitted_at: Option<Ticks>,
        previous_end: Option<Ticks>,
        run_task: impl FnOnce(),
    ) -> Option<Ticks> {
        let started_at = self.start_task(name, submitted_at, previous_end);
        run_task();
        self.end_task(started_at)
    }

    /// The part of [`Self::measure_task`] before the task. Returns its start time, if it is timed.
    #[inline(always)]
    pub fn start_task(
        &self,
        name: &'static TaskName,
        submitted_at: Option<Ticks>,
        previous_end: Option<Ticks>,
    ) -> Option<Ticks> {
        self.set_running_name(name);
        submitted_at.map(
            #[inline(always)]
            |submitted_at| self.record_task_start(submitted_at, previous_end.unwrap_or_else(|| self.clock.now())),
        )
    }

    /// The part of [`Self::measure_task`] after the task.
    #[inline(always)]
    pub fn end_task(&self, started_at: Option<Ticks>) -> Option<Ticks> {
        let ended_at = started_at.map(
            #[inline(always)]
            |started_at| self.record_task_end(started_at),
        );
        self.completed_counter.increment();
        ended_at
    }

    /// [`Self::measure_task`] for a task that is timed, and starts at `now`.
    #[inline(always)]
    pub fn measure_timed_task(
        &self,
        name: &'static TaskName,
        submitted_at: Ticks,
        now: Ticks,
        run_task: impl FnOnce(),
    ) -> Ticks {
        self.measure_task(name, Some(submitted_at), Some(now), run_task).unwrap_or(now)
    }

    /// Publishes the times of the task that is about to run, and returns its start time.
    #[inline(always)]
    fn record_task_start(&self, submitted_at: Ticks, now: Ticks) -> Ticks {
        let started_at = now.max(submitted_at);
        self.counters.submitted_at.set(submitted_at);
        self.counters.started_at.set(started_at);
        started_at
    }

    /// Runs a timer or a source poll as a hook. If `run_task` returns true, it found work and is counted as a task.
    #[inline(always)]
    pub fn measure_internal_task(
        &self,
        name: &'static TaskName,
        task: InternalTask,
        run_task: impl FnOnce() -> bool,
    ) -> bool {
        let found_work = self.poll_user_code(name, Some(task), run_task);
        if found_work {
            self.counters.record_internal_task(task);
            self.completed_counter.increment();
        }
        found_work
    }

    /// Records the times of a task or a hook that did not return.
    pub fn record_interrupted_task(&self, internal_task: Option<InternalTask>) {
        match (self.counters.started_at.get(), self.counters.hook_started_at.get()) {
            (Ticks::ZERO, Ticks::ZERO) => {}
            (Ticks::ZERO, started_at) => {
                let name = self.counters.running_name.load().unwrap_or(TaskName::EMPTY);
                self.record_hook(name, internal_task, started_at..self.clock.now());
            }
            (started_at, _) => {
                self.record_task_end(started_at);
            }
        }
    }

    /// Records the wait time and run time of the running task, and returns its end time.
    #[inline(always)]
    fn record_task_end(&self, started_at: Ticks) -> Ticks {
        let ended_at = self.clock.now();
        // Reloaded, because a broadcast's task replaces its record's timestamp with an earlier submit time.
        let submitted_at = self.counters.submitted_at.get();
        self.counters.started_at.set(Ticks::ZERO);
        if let Some(histograms) = self.histograms {
            // Reloaded, because the task may have called `label`.
            let name = self.counters.running_name.load();
            histograms.record_entry(LogEntry { name, submitted_at, started_at, ended_at });

            #[cfg(feature = "slowest")]
            self.record_span(
                Activity::Task,
                Span { submitted_at, started_at, ended_at },
                name.unwrap_or(TaskName::EMPTY),
            );
        }
        ended_at
    }

    /// Runs user code that is not a task. It publishes `name`, so that the monitor can detect and report a stall.
    #[inline(always)]
    pub fn run_hook<T>(&self, name: &'static TaskName, hook: impl FnOnce() -> T) -> T {
        self.set_running_name(name);
        self.counters.hook_sequence.increment();
        let result = hook();
        self.counters.hook_sequence.increment();
        self.clear_running_name();
        result
    }

    /// Runs `hook` as `run_hook` does, and times it if timing is on. Returns whether it found work.
    #[inline(always)]
    pub fn poll_hook(&self, name: &'static TaskName, hook: impl FnOnce() -> bool) -> bool {
        self.poll_user_code(name, None, hook)
    }

    #[inline(always)]
    fn poll_user_code(&self, name: &'static TaskName, task: Option<InternalTask>, code: impl FnOnce() -> bool) -> bool {
        if self.histograms.is_none() {
            return self.run_hook(name, code);
        }
        let (found_work, _) = self.measure_user_code(name, task, self.clock.now(), code);
        found_work
    }

    /// Runs `hook` as `run_hook` does, and times it from `started_at`. Returns whether it found work, and its end time.
    #[inline(always)]
    pub fn measure_hook(
        &self,
        name: &'static TaskName,
        started_at: Ticks,
        hook: impl FnOnce() -> bool,
    ) -> (bool, Ticks) {
        self.measure_user_code(name, None, started_at, hook)
    }

    /// If `code` finds work, it is recorded as `task`, or as a hook if that is `None`.
    #[inline(always)]
    fn measure_user_code(
        &self,
        name: &'static TaskName,
        task: Option<InternalTask>,
        started_at: Ticks,
        code: impl FnOnce() -> bool,
    ) -> (bool, Ticks) {
        self.counters.hook_started_at.set(self.histograms.map_or(Ticks::ZERO, |_| started_at));
        let (found_work, label) = self.run_hook(name, || {
            let found_work = code();
            (found_work, self.counters.running_name.load())
        });
        // Reloaded, because `keep_warm` excludes its closure from the time of a source poll.
        let started_at = started_at.max(self.counters.hook_started_at.get());
        self.counters.hook_started_at.set(Ticks::ZERO);
        let ended_at = self.clock.now();
        if found_work || self.clock.ns_between(started_at, ended_at) > MAX_IDLE_POLL_NS {
            self.record_hook(label.unwrap_or(name), task.filter(|_| found_work), started_at..ended_at);
        }
        (found_work, ended_at)
    }

    #[inline(always)]
    fn record_hook(&self, name: &'static TaskName, task: Option<InternalTask>, interval: Range<Ticks>) {
        let Some(histograms) = self.histograms else { return };
        let submitted_at = if task.is_some() { LogEntry::INTERNAL_TASK } else { LogEntry::HOOK };
        let Range { start: started_at, end: ended_at } = interval;
        histograms.record_entry(LogEntry { name: Some(name), submitted_at, started_at, ended_at });
        if let (Some(InternalTask::Timer { late_ns }), Some(lateness)) = (task, histograms.lateness.get()) {
            lateness.record(late_ns);
        }
        #[cfg(feature = "slowest")]
        self.record_span(Activity::Hook, Span::between(started_at, ended_at), name);
    }

    /// Returns whether tasks have deferred enough bookkeeping that an idle worker should soon call [`Self::drain_log`].
    #[inline(always)]
    pub fn has_log_backlog(&self) -> bool {
        self.histograms.is_some_and(Histograms::has_log_backlog)
    }

    /// For an idle worker: does a part of the bookkeeping that tasks have deferred. Returns whether any remains.
    #[inline]
    pub fn drain_log(&self) -> bool {
        self.histograms.is_some_and(Histograms::drain_log)
    }

    #[cfg(feature = "slowest")]
    #[inline(always)]
    pub fn record_span(&self, activity: Activity, span: Span, name: &'static TaskName) {
        if let Some(history) = self.histograms.and_then(|histograms| histograms.history.as_ref()) {
            history.record_span(activity, span, name);
        }
    }

    /// Clears the published state of a hook that may not have returned.
    pub fn clear_hook_state(&self) {
        self.counters.hook_started_at.set(Ticks::ZERO);
        if self.counters.is_in_hook() {
            self.counters.hook_sequence.increment();
            self.clear_running_name();
        }
    }

    /// Records a park that began at `_parked_at` and has just ended.
    pub fn record_park(&self, _parked_at: Ticks) {
        #[cfg(feature = "slowest")]
        self.record_span(
            Activity::Park,
            Span::between(_parked_at, self.clock.now()),
            const { &TaskName::new("parked") },
        );
    }

    /// Returns the name of the running task or hook, or an empty string if there is none.
    pub fn get_running_name(&self) -> &'static str {
        self.counters.running_name.load().map_or("", TaskName::as_str)
    }

    #[inline(always)]
    pub fn clear_running_name(&self) {
        self.counters.running_name.store(None);
    }

    #[inline(always)]
    pub fn record_backlog(&self, task_count: u64) {
        if task_count > self.counters.deepest_backlog.get() {
            self.counters.deepest_backlog.set(task_count);
        }
    }
}
