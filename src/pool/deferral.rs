//! The pool's part in a checkpoint: counting a task now and queueing it later.

use super::ledger::DEFERRING;
use super::queues::QueuedTask;
use super::shared::Pool;
use crate::admission::{AdmissionOptions, PushError};
use crate::os::Ticks;
use crate::task::ErasedTask;

impl Pool {
    /// While `is_deferring` is `true`, each submit calls `AdmissionOptions::check_access`.
    pub fn set_deferring(&self, is_deferring: bool) {
        self.ledger.set_flag(DEFERRING, is_deferring);
    }

    /// Returns the number of normal tasks that the queues hold before their policy applies.
    pub fn get_total_capacity(&self) -> u64 {
        let queue_limit = self.spec.queue_capacity.saturating_add(self.spec.max_overflow);
        queue_limit.saturating_mul(self.get_targets().len()) as u64
    }

    /// Counts `erased_task` as submitted. The caller must pass the result to [`Self::push_deferred_task`].
    pub fn admit_deferred_task(
        &self,
        erased_task: ErasedTask,
        called_at: Ticks,
        check_access: &dyn Fn() -> Result<bool, PushError>,
    ) -> Result<QueuedTask, (PushError, ErasedTask)> {
        match self.admit_task(0, AdmissionOptions::new(check_access, /* may_overflow */ false)) {
            Ok((epoch, sequence_number)) => {
                Ok(self.make_queued_task(erased_task, epoch, sequence_number, Some(called_at)))
            }
            Err(error) => Err((error, erased_task)),
        }
    }

    /// Queues `task`, even if the queues are full. An earlier `push` must have allocated them.
    pub fn push_deferred_task(&self, task: QueuedTask) {
        let worker_index = self.get_targets()[self.select_target_index()];
        let queue = &self.get_injection_queues()[worker_index];
        if let Err(task) = queue.push(task)
            && queue.push_overflow(task, usize::MAX).is_err()
        {
            // The task has been accepted, so it cannot be rejected.
            std::alloc::handle_alloc_error(std::alloc::Layout::new::<QueuedTask>());
        }
        self.notify_task_queued(worker_index);
    }

    /// Counts the tasks that have ever finished or been rejected.
    pub fn count_finished(&self) -> u64 {
        self.ledger.count_finished()
    }

    /// Counts all submits, including rejected ones.
    pub fn count_submitted(&self) -> u64 {
        self.ledger.count_submitted()
    }
}
