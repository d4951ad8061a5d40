//! Runs user code on a worker's thread, and accounts for code that panics or whose thread dies.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Core, Loss, WorkerContext, WorkerStatus};
use crate::error::{Error, ErrorKind, catch_panic};
use crate::metrics::{InternalTask, Meter};
use crate::os::Ticks;
use crate::pool::Epoch;
use crate::report::TaskPanic;
use crate::task::TaskName;
use crate::warm_up;

const THREAD_DEATH_MESSAGE: &str = "its thread died";

/// User code that did not return, because it panicked or its thread died.
pub(crate) struct Interruption {
    pub panic: TaskPanic,
    work: InterruptedWork,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InterruptedWork {
    KeyedTask,
    Internal(InternalTask),
    UnorderedTask(Epoch),
    /// A hook, a listener or a destructor.
    Other,
}

#[derive(Clone)]
pub(crate) struct TaskRunner<'a> {
    pub core: &'a Core,
    pub worker: &'a WorkerStatus,
    pub meter: Meter<'a>,
    pub warm_up_meter: Meter<'a>,
    pub context: Rc<WorkerContext>,
}

impl<'a> TaskRunner<'a> {
    /// The thread must take the role of `context` before it runs user code: see [`RoleGuard`](super::RoleGuard).
    pub fn new(core: &'a Arc<Core>, worker_index: usize) -> Self {
        let worker = &core.workers[worker_index];
        let meter = worker.make_meter(core.clock);
        Self {
            core,
            worker,
            warm_up_meter: meter.for_warm_ups(),
            meter,
            context: WorkerContext::new(core, worker_index),
        }
    }

    pub fn get_meter(&self, is_warm_up: bool) -> &Meter<'a> {
        if is_warm_up { &self.warm_up_meter } else { &self.meter }
    }

    /// Returns whether this worker runs unordered tasks, and one has been submitted.
    pub fn can_use_pool(&self) -> bool {
        self.context.queue.is_some() && self.core.pool.is_used()
    }

    /// Converts the period of a rate limit to ticks. It is zero in a simulation, whose clock would never pass it.
    pub fn convert_rate_limit(&self, period: Duration) -> Ticks {
        if self.core.clock.is_simulated() { Ticks::ZERO } else { self.core.clock.duration_to_ticks(period) }
    }

    /// Runs user code that is not a task. A panic is counted and reported.
    pub fn run_guarded(&self, name: &'static TaskName, code: impl FnOnce()) {
        self.catch_and_report(|| self.meter.run_hook(name, code));
    }

    /// As [`Self::run_guarded`], for code that calls `Meter::run_hook` itself.
    pub fn catch_and_report(&self, code: impl FnOnce()) {
        if let Err(message) = catch_panic(code) {
            self.report_interruption(&self.make_interruption(InterruptedWork::Other, message));
        }
    }

    /// Records the name and the run time of the interrupted code. [`Self::report_interruption`] must follow.
    #[cold]
    pub fn make_interruption(&self, work: InterruptedWork, message: String) -> Interruption {
        // A warm-up task that panics is reported and counted like any other.
        warm_up::set_warming_up(false);
        let message = self.core.get_label().append_seed(message);
        let panic = TaskPanic { stripe: self.context.index, task: self.meter.get_running_name(), message };
        let internal_task = if let InterruptedWork::Internal(task) = work { Some(task) } else { None };
        self.meter.record_interrupted_task(internal_task);
        Interruption { panic, work }
    }

    /// Returns the user code that the worker's previous thread was running when it died, if any.
    pub fn find_user_code_interruption(&self, was_in_keyed_task: bool) -> Option<Interruption> {
        let work = match self.worker.get_unordered_epoch() {
            Some(epoch) => InterruptedWork::UnorderedTask(epoch),
            None if was_in_keyed_task => InterruptedWork::KeyedTask,
            None if self.worker.counters.is_in_hook() => InterruptedWork::Other,
            None => return None,
        };
        let interruption = self.make_interruption(work, THREAD_DEATH_MESSAGE.into());
        self.meter.clear_hook_state();
        Some(interruption)
    }

    /// Returns the interruption for a thread that died outside user code.
    pub fn make_worker_loop_interruption(&self) -> Interruption {
        let message = THREAD_DEATH_MESSAGE.into();
        let panic = TaskPanic { stripe: self.context.index, task: "the stripe's loop", message };
        Interruption { panic, work: InterruptedWork::Other }
    }

    /// Fails the checkpoints that follow `panic`. It must precede the report, whose handler may call `recover`.
    pub fn record_loss(&self, panic: &TaskPanic) {
        self.core.record_loss(self.context.index, Loss::Panic(panic.clone()));
    }

    /// Reports and counts `interruption`, and fails the pending reply. For a keyed task, the caller updates the lane.
    #[cold]
    pub fn report_interruption(&self, interruption: &Interruption) {
        let Interruption { panic, work } = interruption;
        let counters = &self.worker.counters;
        if let InterruptedWork::UnorderedTask(_) = work {
            self.record_loss(panic);
        }
        self.core.report_panic(panic);
        if *work == InterruptedWork::Other {
            counters.other_panics.increment();
        } else {
            counters.panicked.increment();
        }
        if let InterruptedWork::Internal(task) = *work {
            counters.record_internal_task(task);
        }

        if let Some(reply) = self.context.take_pending_reply() {
            let error = Error::new(ErrorKind::Panicked, panic.to_string());
            let mut error = error.with_stripe(panic.stripe).with_executor(self.core.get_label());
            // This may call a waker, which is user code. The panic hook reports a panic there.
            let _ = catch_panic(|| reply.run(&mut error));
        }
        self.meter.clear_hook_state();
        if let InterruptedWork::UnorderedTask(epoch) = *work {
            self.finish_unordered_task(epoch);
        }
    }

    #[inline(always)]
    pub fn finish_unordered_task(&self, epoch: Epoch) {
        self.meter.clear_running_name();
        self.worker.counters.unordered_epoch.set(0);
        self.core.pool.finish_on_worker(self.context.index, epoch);
    }
}
