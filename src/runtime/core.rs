//! The part of an executor that does not depend on the type of its state.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::{
    Checkpoints, Lifecycle, PoolWaiters, StripeStatus, WaitStrategy, WorkerLoad, WorkerStatus, get_current_worker_id,
};
use crate::error::{Error, ErrorKind, ExecutorLabel, TaskStatus};
use crate::lane::LaneRegistry;
use crate::metrics::{HotKeys, Latency};
use crate::os::clock::Clock;
use crate::placement::Plan;
use crate::pool::{Epoch, Pool};
use crate::primitives::{Mutex, lock};
use crate::report::{Alarm, Cause, Reporter, TaskPanic, format_role};
use crate::simulation::SimulationScheduler;
use crate::sync::{Doorbell, Signals};
use crate::wait::{Blockers, WaitQueue};
use crate::worker_id::WorkerId;

/// The submitting threads that are running or dropping an unordered task because the queues were full, each with that
/// task's epoch.
pub(super) type CallerThreads = Mutex<Vec<(WorkerId, Epoch)>>;

pub(crate) struct Core {
    pub name: &'static str,
    /// The seed of the simulation that runs the executor.
    pub seed: Option<u64>,
    pub plan: Plan,
    pub clock: Clock,
    pub stripes: Box<[StripeStatus]>,
    /// The worker of each stripe, at that stripe's index, and then one entry for each possible helper.
    pub workers: Box<[WorkerStatus]>,
    pub pool: Pool,
    pub callers: Arc<CallerThreads>,
    pub reporter: Reporter,
    /// The executor has no panic handler and no panic policy, so a simulation raises its panics in the driver.
    pub are_panics_unhandled: bool,
    /// The states were built with a `SendContext`, so every timer and source is `Send`.
    pub has_send_context: bool,
    pub hot_keys: HotKeys,
    #[cfg(feature = "recorder")]
    pub trigger: Option<Arc<crate::metrics::FreezeTrigger>>,
    pub wait_strategy: WaitStrategy,
    pub starvation_threshold: Duration,
    pub monitor_doorbell: Doorbell,
    pub supervisor_doorbell: Arc<Doorbell>,
    /// When the monitor last sampled the workers, in clock ticks.
    pub sampled_at: AtomicU64,
    /// In a simulation, the actor number of stripe 0.
    pub first_actor: usize,
    pub lifecycle: Lifecycle,
    pub checkpoints: Checkpoints,
    pub pool_waiters: PoolWaiters,
    /// The callers that wait for termination.
    pub exit_waiters: Arc<WaitQueue<Core>>,
}

impl Core {
    pub fn get_label(&self) -> ExecutorLabel {
        ExecutorLabel { name: self.name, seed: self.seed }
    }

    /// Returns the error for a wait that ended before the tasks that it waited for had finished.
    pub fn make_wait_error(&self, cause: impl Into<Error>) -> Error {
        cause.into().with_task_status(TaskStatus::Queued).with_executor(self.get_label())
    }

    pub fn get_stripe_workers(&self) -> &[WorkerStatus] {
        &self.workers[..self.stripes.len()]
    }

    pub fn get_helpers(&self) -> &[WorkerStatus] {
        &self.workers[self.stripes.len()..]
    }

    /// Iterates over the lane registries of all stripes, in both classes.
    pub fn iter_registries(&self) -> impl Iterator<Item = &Arc<LaneRegistry>> {
        self.stripes.iter().flat_map(|stripe| &stripe.registries)
    }

    pub fn get_load(&self, worker_index: usize) -> WorkerLoad {
        let worker = &self.workers[worker_index];
        // After the exit, a lane's count can only include a submit that is about to be rejected.
        let stripe = self.stripes.get(worker_index).filter(|_| !worker.has_exited());
        let unordered_count = self.pool.count_queued(worker_index);
        worker.compute_load(stripe.map_or(0, StripeStatus::count_unfinished), unordered_count)
    }

    /// Returns `None` if that worker runs a stripe.
    pub fn get_helper_number(&self, worker_index: usize) -> Option<usize> {
        worker_index.checked_sub(self.stripes.len())
    }

    /// Formats a worker as "stripe N" or "helper N".
    pub fn format_role(&self, worker_index: usize) -> impl std::fmt::Display + use<> {
        format_role(worker_index, self.get_helper_number(worker_index))
    }

    /// Returns an alarm with the worker's current load.
    pub fn make_alarm(&self, worker_index: usize, stalled_for: Duration, cause: Cause) -> Alarm {
        let worker = &self.workers[worker_index];
        let load = self.get_load(worker_index);
        let is_caused_by_task = !stalled_for.is_zero() && cause != Cause::BacklogNotServed;
        Alarm {
            executor: self.name.into(),
            stripe: worker_index,
            helper: self.get_helper_number(worker_index),
            cpu: worker.placement.cpu,
            task: load.running_name.filter(|_| is_caused_by_task),
            stalled_for,
            backlog: load.queued_count,
            completed: worker.counters.completed.get(),
            cause,
            reminder: 0,
            stack: None,
        }
    }

    pub fn collect_latency(&self) -> Latency {
        Latency::from_histograms(self.workers.iter().filter_map(|worker| worker.histograms.get()))
    }

    /// Counts the tasks that have completed, panicked or been cancelled.
    pub fn count_finished(&self) -> u64 {
        let keyed_count: u64 = self.iter_registries().map(|registry| registry.count_finished()).sum();
        // Relaxed: the ledger publishes these counts.
        let caller_count =
            self.pool.caller_completed_count.load(Relaxed) + self.pool.caller_panicked_count.load(Relaxed);
        let internal_count: u64 =
            self.get_stripe_workers().iter().map(|worker| worker.counters.count_internal_tasks()).sum();
        keyed_count + internal_count + self.pool.count_finished_by_workers() + caller_count
    }

    /// Returns whether every accepted task and every checkpoint has finished.
    pub fn is_drained(&self) -> bool {
        !self.checkpoints.is_in_flight()
            && self.pool.is_drained()
            && self.iter_registries().all(|registry| registry.count_unfinished() == 0)
    }

    /// Returns the blockers of a submit that waits for one of `workers` to free capacity. During a quiesce it has none.
    pub fn get_submit_blockers(&self, workers: Vec<WorkerId>) -> Blockers {
        if self.check_access().is_ok() { vec![workers] } else { Blockers::new() }
    }

    pub fn wake_all_waiters(&self) {
        for stripe in &self.stripes {
            stripe.waiters.wake_all();
        }
        self.pool_waiters.queue.wake_all();
    }

    /// Raises the alarm for an inside submit to `worker_index` that exceeds `inside_bytes`, and returns its error.
    pub fn report_inside_limit(&self, worker_index: usize) -> Error {
        // Relaxed: the doorbell publishes the flag, or the monitor sees it in its next period.
        if !self.workers[worker_index].has_hit_inside_limit.swap(true, Relaxed) {
            self.monitor_doorbell.notify(Signals::WAKE);
        }
        let role = self.format_role(worker_index);
        let message = format!(
            "inside submits to {role} exceed their limit; submit less from one task, or increase `inside_bytes`"
        );
        Error::new(ErrorKind::Full, message)
    }

    pub fn report_panic(&self, panic: &TaskPanic) {
        self.reporter.panic.report(panic);
        if self.are_panics_unhandled
            && let Some(scheduler) = self.wait_strategy.simulation.and_then(SimulationScheduler::find)
        {
            scheduler.defer_panic(self.get_label().append_seed(format!("{}: {panic}", self.name)));
        }
    }

    pub fn notify_all(&self, signals: Signals) {
        for worker in &self.workers {
            worker.doorbell.notify(signals);
        }
    }

    /// Returns whether the calling thread is one that this executor must wait for before it terminates.
    pub fn is_caller_inside(&self) -> bool {
        let Some(id) = get_current_worker_id() else { return false };
        self.workers.iter().any(|worker| worker.id == id) || lock(&self.callers).iter().any(|&(caller, _)| caller == id)
    }
}
