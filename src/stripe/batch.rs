//! The batch-end hook. It follows each time slice, unless a `batch_limit` lets the batch stay *open* for more slices.
//!
//! With a hook, a task is *committed* once the hook that follows it has ended, or is known never to run. A flush waits
//! for that. A failure is recorded before the commit, so the flush that the commit releases sees the failure.

use std::fmt;

use super::core::StripeCore;
use super::state::State;
use crate::error::{ErrorKind, TaskStatus};
use crate::os::Ticks;
use crate::sync::Signals;
use crate::task::TaskName;

const BATCH_END_HOOK: &TaskName = &TaskName::new("the batch-end hook");

/// While a batch is open, the signal `BATCH` is pending, so that each round checks whether it must end.
pub(super) struct OpenBatch {
    remaining_task_count: u64,
    deadline: Ticks,
}

impl<S: 'static> StripeCore<'_, S> {
    /// Returns how many of `task_count` keyed tasks may run in the next time slice.
    #[inline(always)]
    pub fn limit_keyed_slice(&self, task_count: u64) -> u64 {
        let Some(limit) = self.lifecycle.hooks.batch_limit else { return task_count };
        self.limit_to_batch(task_count.min(limit.task_count))
    }

    /// Must precede [`Self::end_slice`] for a slice of keyed tasks that began at `started_at`, unless all were warm-up
    /// tasks. Timers and sources only join a batch that is open.
    #[inline(always)]
    pub fn open_batch_if_limited(&mut self, started_at: Ticks) {
        if let Some(limit) = self.lifecycle.hooks.batch_limit
            && self.open_batch.is_none()
        {
            std::hint::cold_path();
            let deadline = started_at.saturating_add(self.runner.core.clock.duration_to_ticks(limit.duration));
            self.open_batch = Some(OpenBatch { remaining_task_count: limit.task_count, deadline });
            self.lanes.pending.insert(Signals::BATCH);
        }
    }

    /// Returns how many of `task_count` tasks fit in the open batch, if there is one.
    pub fn limit_to_batch(&self, task_count: u64) -> u64 {
        self.open_batch.as_ref().map_or(task_count, |batch| task_count.min(batch.remaining_task_count))
    }

    /// Must be called after a time slice of `task_count` tasks. Unless the batch stays open, it runs the hook and
    /// updates `now`.
    ///
    /// After a slice of only warm-up tasks, the hook is not recorded. Its submits are never warm-up tasks, because it
    /// may also handle the results of earlier tasks.
    #[inline(always)]
    pub fn end_slice(&mut self, task_count: u64, is_warm_up: bool, now: &mut Ticks) {
        if self.lifecycle.hooks.batch_end.is_some() {
            self.extend_or_end_batch(task_count, is_warm_up, now);
        }
    }

    #[inline(never)]
    fn extend_or_end_batch(&mut self, task_count: u64, is_warm_up: bool, now: &mut Ticks) {
        if let Some(batch) = &mut self.open_batch {
            batch.remaining_task_count = batch.remaining_task_count.saturating_sub(task_count);
        }
        if !self.is_batch_within_limit(*now) {
            self.run_batch_end_hook(is_warm_up, now);
        }
    }

    pub fn is_batch_within_limit(&self, now: Ticks) -> bool {
        self.open_batch.as_ref().is_some_and(|batch| batch.remaining_task_count > 0 && now < batch.deadline)
    }

    /// Runs the hook, if there is one, and then updates `now`.
    pub fn end_batch(&mut self, now: &mut Ticks) {
        self.run_batch_end_hook(/* is_warm_up */ false, now);
    }

    /// Closes the open batch without running the hook.
    pub(super) fn discard_open_batch(&mut self) {
        self.open_batch = None;
        self.lanes.pending.remove(Signals::BATCH);
    }

    fn run_batch_end_hook(&mut self, is_warm_up: bool, now: &mut Ticks) {
        self.discard_open_batch();
        let (Some(hook), State::Healthy(state)) = (&self.lifecycle.hooks.batch_end, &mut self.state) else { return };
        let run_hook = || {
            hook(state);
            true
        };
        let (_, ended_at) = self.runner.get_meter(is_warm_up).measure_hook(BATCH_END_HOOK, *now, run_hook);
        *now = ended_at;
        self.runner.worker.flush_failures.resolve();
        self.commit_batch();
    }

    /// Records a failure if there are finished tasks whose hook has failed or will never run. [`Self::commit_batch`]
    /// must follow.
    pub(super) fn record_batch_failure(&mut self, cause: impl fmt::Display) {
        if self.lanes.get_inboxes().iter().any(|inbox| inbox.has_uncommitted_tasks()) {
            let stripe = self.get_index();
            let message = format!("`on_batch_end` did not complete for a batch of tasks on stripe {stripe}: {cause}");
            let error = self.make_error(ErrorKind::Panicked, message).with_task_status(TaskStatus::Ran);
            self.runner.worker.flush_failures.record(error);
        }
    }

    pub(super) fn commit_batch(&mut self) {
        if self.lifecycle.hooks.batch_end.is_some() {
            for inbox in self.lanes.get_inboxes() {
                inbox.commit_tasks();
            }
        }
    }
}
