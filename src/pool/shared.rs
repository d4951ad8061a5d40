//! Accepts unordered tasks, distributes them over the workers' queues, and wakes a worker for each task.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32 as StdAtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::ledger::{self, Epoch, Ledger, PendingEpochs};
use super::local::LocalQueue;
use super::queues::{InjectionQueue, QueuedTask, SpawnedTasks};
use crate::admission::{AdmissionOptions, PushError, Readiness, WaiterCounts};
use crate::config::{Class, Timing};
use crate::error::ErrorKind;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::primitives::{AtomicBool, AtomicU32, fence};
use crate::sync::{Doorbell, ParkMode, Signals};
use crate::task::ErasedTask;
use crate::warm_up::{self, is_warming_up};

pub(crate) struct PoolSpec {
    /// The doorbells of all workers: first the stripes', then the helpers'.
    pub doorbells: Vec<Arc<Doorbell>>,
    pub stripe_count: usize,
    /// The indices of the workers that run unordered tasks, in ascending order.
    pub pool_workers: Vec<usize>,
    /// The number of tasks that an injection queue holds without overflow.
    pub queue_capacity: usize,
    /// The number of tasks by which an injection queue may exceed its capacity.
    pub max_overflow: usize,
    /// The additional overflow that is allowed for submits that must not wait.
    pub max_inside_overflow: usize,
    pub is_stealing_enabled: bool,
    pub timing: Timing,
    pub clock: Clock,
    /// In a simulation, the initial value of the sequence that selects each task's queue.
    pub simulation_selector_seed: Option<u32>,
    /// It is notified when a backlog may require another helper.
    pub supervisor_doorbell: Arc<Doorbell>,
}

/// The increment of the sequence that selects queues: 2^32 divided by the golden ratio. The sequence is uniform for any
/// number of queues, even if a thread alternates between executors.
const SELECTOR_INCREMENT: u32 = 0x9e37_79b9;

/// Advances the calling thread's queue selector, and returns its new value.
#[inline(always)]
fn advance_thread_selector() -> u32 {
    std::thread_local!(static THREAD_SELECTOR: Cell<Option<u32>> = const { Cell::new(None) });
    // Each thread has a different seed. Otherwise, threads that submit one task each would all select the same queue.
    static NEXT_SEED: StdAtomicU32 = StdAtomicU32::new(0);
    // Relaxed: any value is a valid seed.
    let previous_selector = THREAD_SELECTOR.get().unwrap_or_else(|| NEXT_SEED.fetch_add(SELECTOR_INCREMENT, Relaxed));
    let selector = previous_selector.wrapping_add(SELECTOR_INCREMENT);
    THREAD_SELECTOR.set(Some(selector));
    if cfg!(striped_loom) { 0 } else { selector }
}

pub(crate) struct Pool {
    pub spec: PoolSpec,
    /// The number of *targets*: the leading elements of `spec.pool_workers`, whose injection queues receive tasks. They
    /// are the stripes among the pool workers, or one helper if there is no such stripe.
    target_count: usize,
    pub(super) ledger: Ledger,
    /// Indexed by worker. The first submit allocates them, so an executor without unordered tasks does not.
    injection_queues: OnceLock<Box<[InjectionQueue]>>,
    /// The queue of the urgent class, which all pool workers share. The first urgent submit allocates it.
    urgent_queue: OnceLock<InjectionQueue>,
    /// Indexed by worker.
    pub(super) spawned_tasks: Box<[SpawnedTasks]>,
    /// The number of pool workers that are parked or about to park.
    parked_count: CachePadded<AtomicU32>,
    // Relaxed, for the atomics below: each is a counter or a hint, and orders no other access.
    /// Replaces the thread's selector in a simulation, because that depends on all earlier submits of the process.
    simulation_selector: Option<StdAtomicU32>,
    /// True if the supervisor needs no notification of a backlog, because it is polling or there are no helpers.
    pub is_supervisor_alerted: AtomicBool,
    is_warm_up_pause_requested: std::sync::atomic::AtomicBool,
    /// Indexed by `Class`.
    pub waiter_counts: [Arc<WaiterCounts>; 2],
    /// The number of rejected submits whose callers are expected to retry.
    pub retry_count: AtomicU64,
    pub rejected_count: CachePadded<AtomicU64>,
    pub discarded_count: AtomicU64,
    pub caller_completed_count: AtomicU64,
    pub caller_panicked_count: AtomicU64,
}

impl Pool {
    pub fn new(spec: PoolSpec) -> Self {
        let worker_count = spec.doorbells.len();
        let pool_stripe_count = spec.pool_workers.partition_point(|&worker_index| worker_index < spec.stripe_count);
        Self {
            target_count: if spec.pool_workers.is_empty() { 0 } else { pool_stripe_count.max(1) },
            ledger: Ledger::new(worker_count),
            injection_queues: OnceLock::new(),
            urgent_queue: OnceLock::new(),
            spawned_tasks: (0..worker_count).map(|_| SpawnedTasks::new()).collect(),
            parked_count: CachePadded::default(),
            simulation_selector: spec.simulation_selector_seed.map(StdAtomicU32::new),
            is_supervisor_alerted: AtomicBool::new(worker_count == spec.stripe_count),
            is_warm_up_pause_requested: false.into(),
            waiter_counts: Default::default(),
            retry_count: AtomicU64::new(0),
            rejected_count: CachePadded::default(),
            discarded_count: AtomicU64::new(0),
            caller_completed_count: AtomicU64::new(0),
            caller_panicked_count: AtomicU64::new(0),
            spec,
        }
    }

    /// Returns the worker indices of the targets.
    pub(super) fn get_targets(&self) -> &[usize] {
        &self.spec.pool_workers[..self.target_count]
    }

    /// Returns the injection queues, indexed by worker. The slice is empty before the first submit.
    #[inline(always)]
    pub(super) fn get_injection_queues(&self) -> &[InjectionQueue] {
        self.injection_queues.get().map_or(&[], |queues| &**queues)
    }

    /// Returns the injection queues that receive tasks of `class`.
    fn iter_class_queues(&self, class: Class) -> impl Iterator<Item = &InjectionQueue> {
        let targets = if class == Class::Normal { self.get_targets() } else { &[] };
        let urgent_queue = self.urgent_queue.get().filter(|_| class == Class::Urgent);
        targets.iter().filter_map(|&worker_index| self.get_injection_queues().get(worker_index)).chain(urgent_queue)
    }

    #[inline(always)]
    pub fn has_urgent_task(&self) -> bool {
        self.urgent_queue.get().is_some_and(InjectionQueue::is_ready)
    }

    #[inline(always)]
    pub fn take_urgent_task(&self) -> Option<QueuedTask> {
        self.urgent_queue.get()?.pop()
    }

    /// Concurrent callers each allocate a set of queues, and one set is kept, so that no caller waits for another.
    #[cold]
    fn allocate_injection_queues(&self) -> Result<(), PushError> {
        let allocate_queue = |worker_index| {
            let capacity = if self.get_targets().contains(&worker_index) { self.spec.queue_capacity } else { 1 };
            InjectionQueue::new(capacity).map_err(|_| PushError::OutOfMemory)
        };
        let queues = (0..self.spec.doorbells.len()).map(allocate_queue).collect::<Result<_, _>>()?;
        let _ = self.injection_queues.set(queues);
        self.notify_workers_of_task();
        Ok(())
    }

    /// Sends `signals` to every pool worker.
    pub fn notify_workers(&self, signals: Signals) {
        for &worker_index in &self.spec.pool_workers {
            self.spec.doorbells[worker_index].notify(signals);
        }
    }

    fn notify_workers_of_task(&self) {
        self.notify_workers(if is_warming_up() { Signals::WARM_UP } else { Signals::UNORDERED });
    }

    /// Must be called after a warm-up task has run. It passes the worker's request for a pause to the next submitter.
    pub fn forward_pause_request(&self) {
        if warm_up::take_pause_request() {
            self.is_warm_up_pause_requested.store(true, Relaxed);
        }
    }

    #[cold]
    fn check_warm_up_backlog(&self) {
        warm_up::check_backlog(|| self.spec.pool_workers.iter().map(|&index| self.count_queued(index)).sum());
        if self.is_warm_up_pause_requested.swap(false, Relaxed) {
            warm_up::request_pause();
        }
    }

    /// Returns whether a submit has allocated the injection queues.
    pub fn is_used(&self) -> bool {
        self.injection_queues.get().is_some()
    }

    /// Returns the index in `get_targets` of the next task's target.
    #[inline(always)]
    pub(super) fn select_target_index(&self) -> usize {
        let selector = match &self.simulation_selector {
            Some(selector) => selector.fetch_add(SELECTOR_INCREMENT, Relaxed),
            None => advance_thread_selector(),
        };
        ((u64::from(selector) * self.target_count as u64) >> 32) as usize
    }

    /// Queues `erased_task` without waiting, or returns it with the error.
    ///
    /// `local_queue` is the caller's queue if it is a pool worker. `called_at` is the time at which the submit began,
    /// if that was before this call.
    #[inline(always)]
    pub fn push(
        &self,
        erased_task: ErasedTask,
        class: Class,
        local_queue: Option<&LocalQueue>,
        called_at: Option<Ticks>,
        options: AdmissionOptions<'_>,
    ) -> Result<(), (PushError, ErasedTask)> {
        let target_index = self.select_target_index();
        let local_worker_index = local_queue.map(|queue| queue.worker_index);
        let Some(worker_index) = local_worker_index.or(self.get_targets().get(target_index).copied()) else {
            return Err((PushError::Failed(ErrorKind::NoWorker), erased_task));
        };
        if !self.is_used()
            && let Err(error) = self.allocate_injection_queues()
        {
            return Err((error, erased_task));
        }
        let (epoch, sequence_number) = match self.admit_task(worker_index, options) {
            Ok(admission) => admission,
            Err(error) => return Err((error, erased_task)),
        };

        if is_warming_up() {
            self.check_warm_up_backlog();
        }
        let task = self.make_queued_task(erased_task, epoch, sequence_number, called_at);

        if class == Class::Urgent {
            return self.push_urgent(task, worker_index, options.may_overflow);
        }

        let push_result = match local_queue {
            Some(local_queue) => local_queue.push(task),
            None => self.get_injection_queues()[worker_index].push(task),
        };
        if let Err(task) = push_result {
            return self.push_slow_path(task, target_index, options.may_overflow);
        }
        self.notify_task_queued(worker_index);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn make_queued_task(
        &self,
        erased_task: ErasedTask,
        epoch: Epoch,
        sequence_number: u64,
        called_at: Option<Ticks>,
    ) -> QueuedTask {
        let is_timed = match self.spec.timing {
            Timing::Every => true,
            Timing::Sampled(period) => sequence_number.is_multiple_of(period.into()),
            Timing::Off => false,
        };
        let submitted_at = is_timed.then(|| called_at.unwrap_or_else(|| self.spec.clock.now()));
        QueuedTask::new(erased_task, epoch, submitted_at)
    }

    /// Tries the bounded queue of each target, starting at `first_target_index`, and then each overflow queue.
    #[cold]
    fn push_slow_path(
        &self,
        mut task: QueuedTask,
        first_target_index: usize,
        may_overflow: bool,
    ) -> Result<(), (PushError, ErasedTask)> {
        let (preceding_targets, remaining_targets) = self.get_targets().split_at(first_target_index);
        let targets = remaining_targets.iter().chain(preceding_targets).copied();
        let queues = self.get_injection_queues();
        for worker_index in targets.clone() {
            match queues[worker_index].push(task) {
                Ok(()) => {
                    self.notify_task_queued(worker_index);
                    return Ok(());
                }
                Err(rejected_task) => task = rejected_task,
            }
        }

        let max_overflow = self.get_max_overflow(may_overflow);
        let mut last_error = PushError::Full;
        for worker_index in targets {
            match queues[worker_index].push_overflow(task, max_overflow) {
                Ok(()) => {
                    self.notify_task_queued(worker_index);
                    return Ok(());
                }
                Err((error, rejected_task)) => {
                    last_error = error;
                    task = rejected_task;
                }
            }
        }
        Err(self.reject_task(task, last_error, may_overflow))
    }

    #[inline(never)]
    fn push_urgent(
        &self,
        task: QueuedTask,
        worker_index: usize,
        may_overflow: bool,
    ) -> Result<(), (PushError, ErasedTask)> {
        if self.urgent_queue.get().is_none()
            && let Ok(queue) = InjectionQueue::new(self.spec.queue_capacity)
        {
            let _ = self.urgent_queue.set(queue);
        }
        let Some(queue) = self.urgent_queue.get() else {
            return Err(self.reject_task(task, PushError::OutOfMemory, may_overflow));
        };
        if let Err(task) = queue.push(task)
            && let Err((error, task)) = queue.push_overflow(task, self.get_max_overflow(may_overflow))
        {
            return Err(self.reject_task(task, error, may_overflow));
        }
        self.notify_task_queued(worker_index);
        // The signal ends the time slice of each busy stripe, and wakes each paused stripe.
        self.notify_workers_of_task();
        Ok(())
    }

    fn get_max_overflow(&self, may_overflow: bool) -> usize {
        let inside_overflow = if may_overflow { self.spec.max_inside_overflow } else { 0 };
        self.spec.max_overflow.saturating_add(inside_overflow)
    }

    /// Counts an admitted `task` as finished, and returns the error and the closure for its submitter.
    fn reject_task(&self, task: QueuedTask, error: PushError, may_overflow: bool) -> (PushError, ErasedTask) {
        self.finish_externally(task.get_epoch());
        let error = if may_overflow && error == PushError::Full { PushError::OverflowLimit } else { error };
        (error, task.erased_task)
    }

    /// Returns whether any queue of `class` holds more tasks than its full-queue policy allows.
    pub fn is_overfull(&self, class: Class) -> bool {
        self.iter_class_queues(class).any(|queue| self.exceeds_limit(queue))
    }

    /// Returns the indices of the workers whose injection queue holds more tasks than its full-queue policy allows.
    pub fn find_overfull_workers(&self) -> impl Iterator<Item = usize> {
        self.get_targets().iter().copied().filter(|&worker_index| {
            self.get_injection_queues().get(worker_index).is_some_and(|queue| self.exceeds_limit(queue))
        })
    }

    fn exceeds_limit(&self, queue: &InjectionQueue) -> bool {
        queue.has_overflow() && queue.len() > self.spec.queue_capacity + self.spec.max_overflow
    }

    /// Returns [`Self::count_finished_by_workers`] plus the number of tasks that are now in the queues of `class`.
    pub fn count_finished_and_queued(&self, class: Class) -> u64 {
        let finished_count = self.count_finished_by_workers();
        let queued_count: usize = self.iter_class_queues(class).map(InjectionQueue::len).sum();
        finished_count + queued_count as u64
    }

    /// Returns whether a caller that found the queues of `class` full should retry.
    pub fn get_capacity_readiness(&self, class: Class) -> Readiness {
        let min_len = self.iter_class_queues(class).map(InjectionQueue::len).min().unwrap_or(0);
        let limit = self.spec.queue_capacity + self.spec.max_overflow;

        if min_len <= limit / 2 {
            Readiness::Ready
        } else if min_len < limit {
            Readiness::PartlyReady
        } else {
            Readiness::NotReady
        }
    }

    /// Removes the oldest task of a queue of `class` if that queue is full, and counts the task as discarded.
    ///
    /// The caller must drop the task, and then pass its epoch to `finish_externally`.
    pub fn discard_oldest(&self, class: Class) -> Option<QueuedTask> {
        let queue_index = if class == Class::Normal { self.select_target_index() } else { 0 };
        let queue = self.iter_class_queues(class).nth(queue_index)?;
        // While a queue has overflow, it rejects tasks even if its bounded part has capacity.
        if !queue.is_full() && !queue.has_overflow() {
            return None;
        }
        let oldest_task = queue.pop()?;
        self.discarded_count.fetch_add(1, Relaxed);
        Some(oldest_task)
    }

    /// Checks the admission flags, and counts a task as submitted. Returns its epoch and its sequence number.
    ///
    /// The executor does not terminate until the task has been counted as finished in that epoch.
    #[inline(always)]
    pub fn admit_task(&self, worker_index: usize, options: AdmissionOptions<'_>) -> Result<(Epoch, u64), PushError> {
        let check_flags = |flags: u32| -> Result<(), PushError> {
            if flags == 0 {
                return Ok(());
            }
            if flags & ledger::CLOSED != 0 {
                return Err(PushError::Failed(ErrorKind::Closed));
            }
            (options.check_access)()?;
            Ok(())
        };
        check_flags(self.ledger.get_flags())?;
        let record = self.ledger.record_submit(worker_index);
        if let Err(error) = check_flags(record.flags) {
            self.finish_externally(record.epoch);
            return Err(error);
        }
        Ok((record.epoch, record.sequence_number))
    }

    /// Sets whether each submit must call `AdmissionOptions::check_access`.
    pub fn require_access_check(&self, is_required: bool) {
        self.ledger.set_flag(ledger::CHECK_ACCESS, is_required);
    }

    /// Counts a task that no worker will run as finished in `epoch`.
    #[cold]
    pub fn finish_externally(&self, epoch: Epoch) {
        self.ledger.record_external_finish(epoch);
        // SeqCst: pairs with the fence in `Ledger::is_drained`. Either a draining worker sees the count, or this thread
        // sees `CLOSED` and wakes that worker.
        fence(SeqCst);
        if self.ledger.is_closed() {
            for doorbell in &self.spec.doorbells {
                doorbell.notify(Signals::LANES);
            }
        }
    }

    /// Counts a task as finished in `epoch`. Only the thread of `worker_index` calls this.
    #[inline(always)]
    pub fn finish_on_worker(&self, worker_index: usize, epoch: Epoch) {
        self.ledger.record_worker_finish(worker_index, epoch);
    }

    /// Ensures that a worker sees the task that was just pushed to a queue of the worker at `owner_index`.
    #[inline(always)]
    pub(super) fn notify_task_queued(&self, owner_index: usize) {
        // SeqCst: pairs with the fence in `park`. Either the parking worker sees the task, or this thread sees its
        // increment of `parked_count`.
        fence(SeqCst);
        if self.parked_count.load(Relaxed) > 0 || !self.is_supervisor_alerted.load(Relaxed) {
            self.wake_one_worker(owner_index);
        }
    }

    /// Parks the worker of `local_queue` on its doorbell, unless there is a task that it could take.
    pub fn park(&self, local_queue: &LocalQueue, mode: ParkMode, timeout: Duration) {
        // Relaxed, for both updates: the fence orders the increment, and a late decrement only makes a submitter check
        // the doorbells unnecessarily.
        self.parked_count.fetch_add(1, Relaxed);
        self.spec.doorbells[local_queue.worker_index].park_with_mode(mode, timeout, || {
            // SeqCst: pairs with the fence in `notify_task_queued`.
            fence(SeqCst);
            !local_queue.has_task(self)
        });
        self.parked_count.fetch_sub(1, Relaxed);
    }

    /// Wakes the worker at `owner_index`, or else one that can steal. If none is parked, notifies the supervisor.
    #[cold]
    fn wake_one_worker(&self, owner_index: usize) {
        // A helper may have no thread yet, so it is treated as for any task.
        if is_warming_up() && owner_index < self.spec.stripe_count {
            self.spec.doorbells[owner_index].notify(Signals::WARM_UP);
            return;
        }
        let stealing_workers = self.spec.pool_workers.iter().copied().filter(|&index| self.can_steal(index));
        for worker_index in std::iter::once(owner_index).chain(stealing_workers) {
            let doorbell = &self.spec.doorbells[worker_index];
            if !doorbell.is_parked() {
                continue;
            }
            let has_woken_worker = doorbell.notify(Signals::UNORDERED);
            if has_woken_worker {
                return;
            }
        }
        let was_alerted = self.is_supervisor_alerted.swap(true, Relaxed);
        if !was_alerted {
            self.spec.supervisor_doorbell.notify(Signals::UNORDERED);
        }
    }

    /// A helper has no other source of tasks, so it steals even if stealing is disabled.
    pub fn can_steal(&self, worker_index: usize) -> bool {
        self.spec.is_stealing_enabled || worker_index >= self.spec.stripe_count
    }

    /// Counts the tasks in the queues of `worker_index`. Urgent tasks are attributed to the first pool worker.
    pub fn count_queued(&self, worker_index: usize) -> u64 {
        let urgent_count = match self.urgent_queue.get() {
            Some(queue) if self.spec.pool_workers.first() == Some(&worker_index) => queue.len(),
            _ => 0,
        };
        let Some(queues) = self.injection_queues.get() else { return 0 };
        (queues[worker_index].len() + self.spawned_tasks[worker_index].len() + urgent_count) as u64
    }

    /// Ignores the warm-up tasks that wait at a parked worker.
    pub fn has_backlog(&self) -> bool {
        let has_backlog =
            |&index: &usize| self.count_queued(index) > 0 && !self.spec.doorbells[index].is_deferring_warm_ups();
        self.spec.pool_workers.iter().any(has_backlog)
    }

    pub fn close(&self) {
        self.ledger.close();
    }

    /// Returns whether every accepted task has finished.
    pub fn is_drained(&self) -> bool {
        self.ledger.is_drained()
    }

    /// Counts the tasks that have completed, panicked or been cancelled on a worker.
    pub fn count_finished_by_workers(&self) -> u64 {
        self.ledger.count_finished_by_workers()
    }

    pub fn begin_flush(&self) -> PendingEpochs {
        self.ledger.begin_flush()
    }

    /// Counts the unfinished tasks of `epochs`.
    pub fn count_unfinished_in(&self, epochs: &PendingEpochs) -> u64 {
        self.ledger.count_unfinished_in(epochs)
    }

    pub fn has_flushed(&self, epochs: &PendingEpochs) -> bool {
        self.ledger.has_flushed(epochs)
    }
}
