//! The history of a run: the submit result and the outcome of every task, and the checks of the guarantees against it.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Instant;

use striped_executor::{Latency, Order, Report, Stats, WhenFull, WhenUnorderedFull};

use crate::checkpoints::CheckpointRecord;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Keyed,
    Unordered,
    Delayed,
    /// A timer that was set through a `Context`.
    Timer,
}

/// The origin of a task. Under `Order::PerProducer`, order is guaranteed only among the tasks of one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Handle { client: usize },
    Producer { client: usize, generation: u32 },
    Stripe { executor: usize, stripe: usize },
}

/// The destination and source of a task.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub executor: usize,
    pub stripe: usize,
    pub is_urgent: bool,
    pub source: Option<Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acceptance {
    Accepted,
    /// The submit was rejected, or the timer was cancelled through its context.
    Rejected,
    /// The call is in progress, or its result is unknown, for example because its future was dropped.
    Unknown,
}

/// The record of one task. Times of type `u64` are logical timestamps from `History::record_event`.
#[derive(Clone, Debug)]
pub struct TaskRecord {
    pub address: Address,
    pub kind: TaskKind,
    /// Whether it was submitted by the closure of `keep_warm`, or by a keyed or unordered task that was.
    pub is_warm_up: bool,
    /// The task that submitted it, or `None` if a client did.
    pub parent: Option<usize>,
    /// Whether it is one stripe's part of a multi-key task.
    pub is_joint: bool,
    /// Whether `try_cancel` has returned `true`.
    pub is_withdrawn: bool,
    pub acceptance: Acceptance,
    /// The timestamps of the start and the return of the submit call.
    pub submit_interval: Range<u64>,
    /// The bounds of the deadline of a timer or delayed task.
    pub deadline: Option<RangeInclusive<Instant>>,
    pub has_no_delay: bool,
    /// Whether an error has reported the task's status as `TaskStatus::NotRun`.
    pub is_reported_not_run: bool,
    pub ran_at: Option<u64>,
    pub has_panicked: bool,
    pub is_dropped: bool,
    pub commit: Commit,
}

impl TaskRecord {
    pub fn runs_as_warm_up(&self) -> bool {
        self.is_warm_up && matches!(self.kind, TaskKind::Keyed | TaskKind::Unordered)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commit {
    Pending,
    Done,
    Failed,
}

/// One key of one publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Topic {
    pub executor: usize,
    pub client: usize,
    pub key: u8,
}

#[derive(Default)]
pub struct TopicRecord {
    pub last_published: u64,
    pub last_delivered: u64,
}

#[derive(Default)]
pub struct ExecutorRecord {
    pub published_count: u64,
    pub delivered_count: u64,
    /// The maximum number of tasks that have no record: the proxies of publishers that changed threads, and the repairs of
    /// stripes that were not poisoned.
    pub max_untracked_count: u64,
    /// The number of calls that may have reported a failed hook: recoveries, and failed or unfinished flushes.
    pub failure_report_count: u64,
    /// Whether a client has begun to drain, close or abort the executor.
    pub is_stopping: bool,
    pub is_closed_individually: bool,
    pub is_aborted: bool,
    /// Whether `recover` has been called, after which lost work no longer fails checkpoints.
    pub was_recovered: bool,
}

#[derive(Default)]
pub struct History {
    pub tasks: Vec<TaskRecord>,
    pub topics: BTreeMap<Topic, TopicRecord>,
    pub executors: [ExecutorRecord; 3],
    /// Indexed by offset.
    pub checkpoints: Vec<CheckpointRecord>,
    pub run_count: u64,
    /// All events in order. Its length is the current logical timestamp.
    pub trace: Vec<String>,
    pub violations: Vec<String>,
}

impl History {
    /// Appends `event` to the trace and returns its logical timestamp.
    pub fn record_event(&mut self, event: String) -> u64 {
        self.trace.push(event);
        self.trace.len() as u64
    }

    /// Records a violation if `condition` is false. Tasks cannot use `assert!`, as the executor catches panics.
    pub fn check(&mut self, condition: bool, describe: impl FnOnce(&Self) -> String) {
        if !condition {
            self.violations.push(describe(self));
        }
    }

    pub fn check_task(&mut self, id: usize, condition: bool, violation: &str) {
        self.check(condition, |history| format!("task {id} {violation}: {:?}", history.tasks[id]));
    }

    /// Returns the IDs of the keyed and unordered tasks that were accepted before `time` and match `filter`.
    fn find_accepted_before(&self, time: u64, filter: impl Fn(&TaskRecord) -> bool) -> Vec<usize> {
        let is_included = |task: &TaskRecord| {
            task.acceptance == Acceptance::Accepted
                && task.submit_interval.end < time
                && matches!(task.kind, TaskKind::Keyed | TaskKind::Unordered)
                && filter(task)
        };
        (0..self.tasks.len()).filter(|&id| is_included(&self.tasks[id])).collect()
    }

    /// Checks a flush of `executor`, or only of its `stripe`, that started at `time` and returned `Ok`.
    pub fn check_flushed(&mut self, executor: usize, stripe: Option<usize>, time: u64, settings: &Settings) {
        let is_covered = |task: &TaskRecord| {
            task.address.executor == executor
                && stripe.is_none_or(|stripe| task.kind == TaskKind::Keyed && task.address.stripe == stripe)
        };
        for id in self.find_accepted_before(time, is_covered) {
            let task = self.tasks[id].clone();
            self.check_task(id, task.is_dropped, "had not finished when a flush returned");
            self.check_task(
                id,
                task.ran_at.is_some() || may_discard(settings, &task) || task.is_joint,
                "was flushed, and never ran",
            );
            if settings.has_batch_end_hook
                && task.kind == TaskKind::Keyed
                && task.ran_at.is_some()
                && !task.has_panicked
            {
                self.check_task(id, task.commit != Commit::Pending, "was flushed before its batch ended");
                let is_reported = self.executors[executor].failure_report_count > 0;
                self.check_task(
                    id,
                    task.commit == Commit::Done || is_reported,
                    "was flushed although its batch-end hook failed",
                );
            }
        }
    }

    pub fn check_quiescent(&mut self) {
        for id in self.find_accepted_before(u64::MAX, |_| true) {
            self.check_task(id, self.tasks[id].is_dropped, "had not finished during a quiesce");
        }
    }

    /// Checks that if one keyed submit returned before another started, their tasks ran in that order.
    pub fn check_order(&mut self, settings: &[Settings]) {
        let mut latest_submit_starts = BTreeMap::new();
        for id in self.list_in_run_order(TaskKind::Keyed) {
            let TaskRecord { address, submit_interval, parent, .. } = self.tasks[id].clone();
            let source = match (settings[address.executor].order, address.source) {
                (Order::PerProducer, None) => continue,
                (Order::PerProducer, source) => source,
                _ => None,
            };
            let queue = (address.executor, address.stripe, address.is_urgent, source);
            let [latest_outside_start, latest_inside_start] = latest_submit_starts.entry(queue).or_insert([0, 0]);
            // During a checkpoint, inside submits pass the later outside ones.
            let may_be_gated = parent.is_none()
                && !address.is_urgent
                && self.checkpoints.iter().any(|checkpoint| {
                    checkpoint.started_at < submit_interval.end && submit_interval.start < checkpoint.ended_by
                });
            let is_in_order = submit_interval.end > *latest_outside_start
                && (may_be_gated || submit_interval.end > *latest_inside_start);
            self.check_task(id, is_in_order, "was overtaken by a later submit");
            let latest_start = if parent.is_none() { latest_outside_start } else { latest_inside_start };
            *latest_start = submit_interval.start.max(*latest_start);
        }
    }

    /// Checks that no delayed task fired before an already accepted one with an earlier deadline on the same stripe.
    pub fn check_deadline_order(&mut self) {
        let fired_ids = self.list_in_run_order(TaskKind::Delayed);
        for (index, &id) in fired_ids.iter().enumerate() {
            let task = &self.tasks[id];
            let has_overtaken = |earlier: &TaskRecord| {
                let deadlines = earlier.deadline.as_ref().zip(task.deadline.as_ref());
                (earlier.address.executor, earlier.address.stripe) == (task.address.executor, task.address.stripe)
                    && task.submit_interval.end < earlier.submit_interval.start
                    && deadlines.is_some_and(|(earlier, own_deadline)| own_deadline.end() < earlier.start())
            };
            let is_overtaken = fired_ids[..index].iter().any(|&earlier| has_overtaken(&self.tasks[earlier]));
            self.check_task(id, !is_overtaken, "fired after a task with a later deadline");
        }
    }

    fn list_in_run_order(&self, kind: TaskKind) -> Vec<usize> {
        let mut ids = Vec::from_iter(0..self.tasks.len());
        ids.retain(|&id| self.tasks[id].kind == kind && self.tasks[id].ran_at.is_some());
        ids.sort_by_key(|&id| self.tasks[id].ran_at);
        ids
    }

    /// Checks that every task accepted by the terminated `executor` ran, unless the model may have cancelled it.
    pub fn check_nothing_is_lost(&mut self, executor: usize, settings: &Settings, stats: &Stats) {
        let is_aborted = self.executors[executor].is_aborted;
        let has_failed = |stripe: &striped_executor::StripeStats| stripe.stopped.is_some() || stripe.poisoned.is_some();
        for id in 0..self.tasks.len() {
            let task = self.tasks[id].clone();
            if task.address.executor != executor {
                continue;
            }
            self.check_task(id, task.is_dropped, "has leaked");
            if task.ran_at.is_some() {
                self.check_task(id, task.acceptance != Acceptance::Rejected, "was rejected but ran");
                self.check_task(id, !task.is_reported_not_run, "was reported as not run but ran");
            } else if task.acceptance == Acceptance::Accepted {
                let stripe = &stats.stripes[task.address.stripe];
                let may_be_cancelled = match task.kind {
                    TaskKind::Unordered => false,
                    TaskKind::Keyed if task.is_joint => stats.stripes.iter().any(has_failed),
                    TaskKind::Keyed => has_failed(stripe),
                    TaskKind::Delayed | TaskKind::Timer => {
                        has_failed(stripe) || stripe.restarts > 0 || !task.has_no_delay
                    }
                };
                self.check_task(id, may_be_cancelled || is_aborted || may_discard(settings, &task), "was lost");
            }
        }
        if !is_aborted && !stats.stripes.iter().any(has_failed) {
            let mut topics = self.topics.iter().filter(|(topic, _)| topic.executor == executor);
            let stale_topic =
                topics.find(|(_, record)| record.last_delivered != record.last_published).map(|(&topic, _)| topic);
            self.check(stale_topic.is_none(), |_| format!("the last value of {stale_topic:?} was not delivered"));
        }
    }

    /// Checks that the counters of the terminated `executor` match the history.
    pub fn check_counters(&mut self, executor: usize, report: &Report, stats: &Stats, latency: &Latency) {
        let count_tasks = |predicate: &dyn Fn(&TaskRecord) -> bool| {
            self.tasks.iter().filter(|task| task.address.executor == executor && predicate(task)).count() as u64
        };
        let is_cancelled = |task: &TaskRecord| task.acceptance == Acceptance::Accepted && task.ran_at.is_none();
        let ExecutorRecord { published_count, delivered_count, max_untracked_count, .. } = self.executors[executor];

        // A delayed task that has reached its stripe is counted twice: once for its registration and once as a timer.
        let dropped_delayed_count =
            report.timers_dropped - count_tasks(&|task| task.kind == TaskKind::Timer && is_cancelled(task));
        let registration_count =
            dropped_delayed_count + count_tasks(&|task| task.kind == TaskKind::Delayed && task.ran_at.is_some());
        let completed =
            count_tasks(&|task| task.ran_at.is_some() && !task.has_panicked) + registration_count + delivered_count;
        let cancelled = count_tasks(&is_cancelled) + published_count - delivered_count - stats.total.conflated;
        // If a stripe is poisoned while a multi-key task is being pushed, the other stripes cancel their parts.
        let is_uncertain = |task: &TaskRecord| {
            task.acceptance == Acceptance::Unknown || task.is_joint && task.acceptance == Acceptance::Rejected
        };
        let unknown_count = count_tasks(&|task| is_uncertain(task) && task.ran_at.is_none());
        let panicked = count_tasks(&|task| task.has_panicked);

        // The registration of a delayed task can be a warm-up task, but no timer is.
        let min_warm_ups = count_tasks(&|task| task.runs_as_warm_up() && task.ran_at.is_some() && !task.has_panicked);
        let max_warm_ups = min_warm_ups + count_tasks(&|task| task.is_warm_up && task.kind == TaskKind::Delayed);
        let warm_ups = stats.total.warm_ups;

        let are_counters_consistent = report.terminated
            && (min_warm_ups..=max_warm_ups).contains(&warm_ups)
            && latency.run.len() <= report.completed + report.panicked
            && report.accepted == report.completed + report.panicked + report.cancelled
            && report.panicked == panicked
            && (completed..=completed + max_untracked_count).contains(&(report.completed + warm_ups))
            && (cancelled..=cancelled + unknown_count + max_untracked_count).contains(&report.cancelled);
        self.check(are_counters_consistent, |_| {
            format!(
                "executor {executor}: {report}, {warm_ups} warm-ups; expected {completed} completed with \
                 {min_warm_ups} to {max_warm_ups} warm-ups, {panicked} panicked, {cancelled} cancelled"
            )
        });
    }
}

fn may_discard(settings: &Settings, task: &TaskRecord) -> bool {
    match task.kind {
        _ if task.is_withdrawn => true,
        // A warm-up task is discarded if it meets a quiesce, or would displace another task or run on its caller.
        TaskKind::Keyed | TaskKind::Delayed | TaskKind::Unordered if task.is_warm_up => true,
        TaskKind::Keyed | TaskKind::Delayed => settings.when_full == WhenFull::Discard,
        TaskKind::Unordered => matches!(
            settings.when_unordered_full,
            WhenUnorderedFull::DiscardOldest | WhenUnorderedFull::AsLanes(WhenFull::Discard)
        ),
        TaskKind::Timer => false,
    }
}
