//! The checks of checkpoints against the history.

use crate::history::{Acceptance, History, TaskKind, TaskRecord};

/// Times are logical timestamps. One that is not known yet is `u64::MAX`.
pub struct CheckpointRecord {
    pub started_at: u64,
    /// When `start_checkpoint` returned.
    pub returned_at: u64,
    /// When the client saw that it had succeeded.
    pub ended_by: u64,
    pub hook_times: Vec<u64>,
}

impl History {
    /// Must be called before `start_checkpoint`. Returns the offset to pass to it.
    pub fn record_checkpoint_start(&mut self) -> usize {
        let offset = self.checkpoints.len();
        let started_at = self.record_event(format!("checkpoint {offset} starts"));
        let record = CheckpointRecord { started_at, returned_at: u64::MAX, ended_by: u64::MAX, hook_times: Vec::new() };
        self.checkpoints.push(record);
        offset
    }

    /// Returns whether `task` is a keyed or unordered one that a client submitted before `time`, or descends from one.
    fn is_earlier_work(&self, task: &TaskRecord, time: u64) -> bool {
        task.acceptance == Acceptance::Accepted
            && matches!(task.kind, TaskKind::Keyed | TaskKind::Unordered)
            && task
                .parent
                .map_or(task.submit_interval.end < time, |parent| self.is_earlier_work(&self.tasks[parent], time))
    }

    /// Checks the checkpoint at `offset`, which has succeeded on `stripe_count` stripes.
    pub fn check_checkpoint(&mut self, offset: usize, stripe_count: usize) {
        let CheckpointRecord { started_at, returned_at, ref hook_times, .. } = self.checkpoints[offset];
        let hook_times = hook_times.clone();
        self.check(hook_times.len() == stripe_count, |_| format!("checkpoint {offset} ran {} hooks", hook_times.len()));
        let (Some(&first_hook_time), Some(&last_hook_time)) = (hook_times.first(), hook_times.last()) else { return };
        for id in 0..self.tasks.len() {
            let task = self.tasks[id].clone();
            if self.is_earlier_work(&task, started_at) {
                let may_be_lost = self.executors[task.address.executor].was_recovered;
                let is_included = match task.ran_at {
                    Some(ran_at) => ran_at < first_hook_time && (!task.has_panicked || may_be_lost),
                    None => task.is_withdrawn || task.is_warm_up || may_be_lost,
                };
                self.check_task(id, is_included, &format!("is missing from checkpoint {offset}"));
            } else if task.parent.is_none() && !task.address.is_urgent && task.submit_interval.start > returned_at {
                let is_excluded = task.ran_at.is_none_or(|ran_at| ran_at > last_hook_time);
                self.check_task(id, is_excluded, &format!("ran before a hook of the earlier checkpoint {offset}"));
            }
        }
    }
}
