//! A worker's access to the pool: running unordered tasks, and parking so that such a task can wake it.

use crate::error::{Error, ErrorKind, TaskStatus, catch_panic};
use crate::os::Ticks;
use crate::pool::QueuedTask;
use crate::runtime::{InterruptedWork, Loss, TaskRunner};
use crate::sync::ParkMode;
use crate::warm_up;

pub(crate) struct PoolRunner<'a> {
    pub(super) runner: TaskRunner<'a>,
    /// The supervisor is acting for a worker that cannot get a thread, and only cancels that worker's tasks.
    pub(super) is_cancel_only: bool,
}

impl<'a> PoolRunner<'a> {
    pub fn new(runner: TaskRunner<'a>) -> Self {
        Self { runner, is_cancel_only: false }
    }

    /// For the supervisor, in place of a worker that cannot get a thread.
    pub fn for_cancelling(runner: TaskRunner<'a>) -> Self {
        if let Some(queue) = &runner.context.queue {
            queue.stop_stealing();
        }
        Self { runner, is_cancel_only: true }
    }

    #[inline(always)]
    pub(super) fn has_task(&self) -> bool {
        self.runner.context.queue.as_ref().is_some_and(|queue| queue.has_task(&self.runner.core.pool))
    }

    pub(super) fn has_urgent_task(&self) -> bool {
        self.runner.context.queue.is_some() && self.runner.core.pool.has_urgent_task()
    }

    /// Runs one unordered task, if there is one, and returns the time at which it ended.
    #[inline(never)]
    pub(super) fn run_next_task(&self) -> Option<Ticks> {
        let (task, is_stolen) = self.runner.context.queue.as_ref()?.take_task(&self.runner.core.pool)?;
        if is_stolen {
            self.runner.worker.counters.stolen.increment();
        }
        Some(self.run_task(task))
    }

    /// As [`Self::run_next_task`], for the urgent class only.
    pub(super) fn run_next_urgent_task(&self) -> Option<Ticks> {
        Some(self.run_task(self.runner.core.pool.take_urgent_task()?))
    }

    #[inline(always)]
    fn run_task(&self, task: QueuedTask) -> Ticks {
        let runner = &self.runner;
        let epoch = task.get_epoch();
        runner.worker.counters.unordered_epoch.set(u64::from(epoch.0) + 1);
        let ended_at = if self.is_cancel_only || runner.core.lifecycle.is_aborting() {
            self.cancel_task(task);
            None
        } else {
            let name = task.erased_task.get_name();
            let submitted_at = task.get_submit_time();
            let is_warm_up = task.is_warm_up();
            let run_task = || {
                warm_up::run_in_mode(is_warm_up, || task.erased_task.run(&mut ()));
                if is_warm_up {
                    runner.core.pool.forward_pause_request();
                }
            };
            match catch_panic(|| runner.get_meter(is_warm_up).measure_task(name, submitted_at, None, run_task)) {
                Ok(ended_at) => ended_at,
                Err(message) => {
                    runner
                        .report_interruption(&runner.make_interruption(InterruptedWork::UnorderedTask(epoch), message));
                    return runner.core.clock.now();
                }
            }
        };
        runner.finish_unordered_task(epoch);
        ended_at.unwrap_or_else(|| runner.core.clock.now())
    }

    #[cold]
    fn cancel_task(&self, task: QueuedTask) {
        let runner = &self.runner;
        runner.core.record_loss(runner.context.index, Loss::Cancellation);
        runner.meter.set_running_name(task.erased_task.get_name());
        runner.catch_and_report(|| drop(task));
        runner.worker.counters.cancelled_tasks.increment();
        let index = runner.context.index;
        if self.is_cancel_only && runner.core.get_helper_number(index).is_some() {
            let message =
                format!("{} could get no thread, and has cancelled its tasks", runner.core.format_role(index));
            let error = Error::new(ErrorKind::Cancelled, message).with_task_status(TaskStatus::Partial);
            runner
                .worker
                .flush_failures
                .record_transient(error.with_stripe(index).with_executor(runner.core.get_label()));
        }
    }

    /// Parks until a signal arrives, the pool has a task that this worker could take, or the clock reaches `deadline`.
    pub(super) fn park(&self, deadline: Ticks, mode: ParkMode) {
        let runner = &self.runner;
        let parked_at = runner.core.clock.now();
        let timeout = runner.core.clock.duration_between(parked_at, deadline);
        match &runner.context.queue {
            Some(queue) if mode != ParkMode::Paused => runner.core.pool.park(queue, mode, timeout),
            _ => runner.worker.doorbell.park_with_mode(mode, timeout, || true),
        }
        runner.meter.record_park(parked_at);
    }
}
