//! Unordered tasks, and the policies for the pool's full queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::capacity::{Fairness, FullPolicy, PendingSubmit, WaitOptions, block_until_accepted, wait_until_accepted};
use super::lane_source::LaneSource;
use super::rejection::is_retryable;
use super::request::Shape;
use super::submitter::Submitter;
use crate::admission::{AdmissionOptions, PushError, QueuedGuard, Readiness, WaiterCounts};
use crate::config::{Class, WhenFull, WhenUnorderedFull};
use crate::error::{Error, ErrorKind, SubmitError, catch_panic};
use crate::os::Ticks;
use crate::report::TaskPanic;
use crate::runtime::{Core, Loss, OverfullQueue, get_current_stripe, get_current_worker, run_on_caller};
use crate::sync::Signals;
use crate::task::{ErasedTask, Task};
use crate::wait::{WaitReason, WaitRegistration};
use crate::warm_up::is_warming_up;
use crate::worker_id::WorkerId;

/// A submitter backs off from a full queue, because taking each slot as it frees would make it share a cache line with
/// the worker. This is less than a worker needs for an empty task, so the queue does not run empty meanwhile.
const BACKOFF_PER_SLOT: Duration = Duration::from_nanos(8);
const MAX_BACKOFF: Duration = Duration::from_micros(32);

/// The shape of [`execute_any`](crate::Producer::execute_any).
pub struct Unordered<F>(pub(super) F);

impl<F: FnOnce() + Send + 'static> Task<()> for Unordered<F> {
    type Closure = F;

    #[inline(always)]
    fn run(self, (): &mut ()) {
        (self.0)();
    }

    fn into_closure(self) -> F {
        self.0
    }
}

impl<S: 'static, F: FnOnce() + Send + 'static> Shape<S> for Unordered<F> {
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, _: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let Err(task) = push_fast_path(&submitter.core, submitter.class, ErasedTask::new(self)) else { return Ok(()) };
        let mut pending = PendingUnordered::new(submitter, task, policy);
        let outcome = pending.apply_policy(submitter.when_unordered_full);
        outcome.map_err(|error| pending.into_error::<S, F>(submitter, error))
    }

    async fn send_async(self, submitter: &Submitter<S>, _: impl LaneSource<S>) -> Self::Output {
        let Err(task) = push_fast_path(&submitter.core, submitter.class, ErasedTask::new(self)) else { return Ok(()) };
        let mut pending = PendingUnordered::new(submitter, task, FullPolicy::Wait);
        let outcome = wait_until_accepted(&submitter.core, &mut pending, WaitOptions::FOR_FUTURE).await;
        outcome.map_err(|error| pending.into_error::<S, F>(submitter, error))
    }
}

/// Returns the task if other submits are waiting, or if the pool rejects it for any reason.
#[inline(always)]
fn push_fast_path(core: &Core, class: Class, task: ErasedTask) -> Result<(), ErasedTask> {
    if core.pool.waiter_counts[class as usize].has_waiters() {
        return Err(task);
    }
    let may_overflow = false;
    push_to_pool(core, class, task, None, may_overflow).map_err(|(_, task)| task)
}

/// Makes one attempt, which never waits. `called_at` is when the submit began, if that was earlier than now.
#[inline(always)]
fn push_to_pool(
    core: &Core,
    class: Class,
    task: ErasedTask,
    called_at: Option<Ticks>,
    may_overflow: bool,
) -> Result<(), (PushError, ErasedTask)> {
    if core.wait_strategy.is_forked() {
        return Err((PushError::Failed(ErrorKind::Forked), task));
    }
    let context = get_current_worker().filter(|context| std::ptr::eq(&*context.core, core));
    let local_queue = context.as_ref().and_then(|context| context.queue.as_ref());
    let check_access = || check_pool_access(core, class);
    let options = AdmissionOptions::new(&check_access, may_overflow);
    if let Err(rejection) = core.pool.push(task, class, local_queue, called_at, options) {
        core.notify_external_completion();
        return Err(rejection);
    }
    if core.wait_strategy.simulation.is_some() {
        // A simulated worker is never parked, so the pool has woken none.
        core.notify_all(Signals::UNORDERED);
    }
    Ok(())
}

/// The error is also `Quiesced` for a task that must be deferred until a checkpoint has been released.
fn check_pool_access(core: &Core, class: Class) -> Result<bool, PushError> {
    if class == Class::Normal && core.is_submit_after_checkpoint() {
        return Err(PushError::Quiesced);
    }
    core.check_access()
}

struct PendingUnordered<'a> {
    core: &'a Arc<Core>,
    class: Class,
    /// `None` once the task has been accepted.
    task: Option<ErasedTask>,
    policy: FullPolicy,
    called_at: Ticks,
    fairness: Fairness,
    /// The caller is a stripe that the policy would make wait. It overflows the queue and pauses instead.
    causes_backpressure: bool,
    /// The task is a warm-up task that the policy would make wait. It overflows the queue instead.
    is_overflowing_warm_up: bool,
    backoff_until: Option<Instant>,
    /// Inside submits can keep the queues overfull indefinitely, as in a cycle of stages. A task that finds them
    /// overfull may also overflow once the workers have finished this many tasks in total, as if it had been queued at
    /// that moment.
    overdue_at_count: Option<u64>,
}

impl<'a> PendingUnordered<'a> {
    #[cold]
    fn new<S>(submitter: &'a Submitter<S>, task: ErasedTask, policy: FullPolicy) -> Self {
        let core = &submitter.core;
        let causes_backpressure = policy == FullPolicy::ByPolicy
            && is_blocking_setting(submitter.when_unordered_full)
            && get_current_stripe().is_some();
        let has_local_queue =
            get_current_worker().is_some_and(|context| Arc::ptr_eq(&context.core, core) && context.queue.is_some());
        Self {
            core,
            class: submitter.class,
            task: Some(task),
            policy,
            called_at: core.clock.now(),
            fairness: if causes_backpressure || has_local_queue { Fairness::Exempt } else { Fairness::AllSubmits },
            causes_backpressure,
            is_overflowing_warm_up: is_warming_up()
                && policy.resolve(is_blocking_setting(submitter.when_unordered_full)).waits_when_full,
            backoff_until: None,
            overdue_at_count: None,
        }
    }

    fn take_task(&mut self) -> ErasedTask {
        self.task.take().expect("an accepted task is not submitted again")
    }

    fn is_overdue(&self) -> bool {
        self.overdue_at_count.is_some_and(|count| self.core.pool.count_finished_by_workers() >= count)
    }

    /// Blocks if the policy waits, and otherwise applies `setting` to a full queue.
    #[cold]
    fn apply_policy(&mut self, setting: WhenUnorderedFull) -> Result<(), PushError> {
        let core = self.core;
        let mut options = self.policy.resolve(is_blocking_setting(setting));
        loop {
            // The first attempt of each wait is made at once.
            self.backoff_until = None;
            let error = match block_until_accepted(core, self, options) {
                Ok(()) => return Ok(()),
                Err(error) => error,
            };
            let applies_setting = error == PushError::Full && self.policy == FullPolicy::ByPolicy;
            // A warm-up task must not displace another task, occupy its caller, or wait for a quiesce to end.
            let discards_warm_up = is_warming_up()
                && self.policy == FullPolicy::ByPolicy
                && (error == PushError::Quiesced
                    || applies_setting && !matches!(setting, WhenUnorderedFull::AsLanes(_)));
            if discards_warm_up || applies_setting && setting == WhenUnorderedFull::AsLanes(WhenFull::Discard) {
                // Relaxed: it is only a statistic.
                core.pool.discarded_count.fetch_add(1, Relaxed);
                if !is_warming_up() {
                    core.record_discard(0);
                }
                return Ok(());
            }
            match setting {
                WhenUnorderedFull::DiscardOldest if applies_setting => self.discard_oldest_task(),
                WhenUnorderedFull::RunOnCaller if applies_setting => match self.run_task_on_caller() {
                    // No task may run on its caller during a quiesce or a checkpoint, so it waits for capacity instead.
                    Err(PushError::Quiesced) => options.waits_when_full = true,
                    outcome => return outcome,
                },
                _ => {
                    core.wait_strategy.yield_to_simulation();
                    return Err(error);
                }
            }
        }
    }

    fn discard_oldest_task(&mut self) {
        let core = self.core;
        let Some(oldest) = core.pool.discard_oldest(self.class) else {
            // The queue has capacity, but a preempted thread still holds its next slot.
            std::thread::yield_now();
            return;
        };
        if !oldest.is_warm_up() {
            core.record_loss(0, Loss::Discard);
        }
        let epoch = oldest.get_epoch();
        let name = oldest.erased_task.get_name().as_str();
        run_on_caller(core, epoch, || {
            // It is another caller's task, so a panic in its destructor must not reach this caller.
            if let Err(message) = catch_panic(|| drop(oldest)) {
                report_panic_on_caller(core, name, message);
            }
        });
        core.pool.finish_externally(epoch);
        core.notify_external_completion();
    }

    fn run_task_on_caller(&mut self) -> Result<(), PushError> {
        let core = self.core;
        // An urgent task is treated as a normal one, because its keyed submits would be blocked behind this thread's gates.
        let check_access = || check_pool_access(core, Class::Normal);
        let outcome = core.pool.admit_task(0, AdmissionOptions::new(&check_access, /* may_overflow */ false));
        if let Ok((epoch, _)) = outcome {
            let task = self.take_task();
            let name = task.get_name().as_str();
            // The task is not finished until its panic has been reported, so the handler runs as a part of it.
            run_on_caller(core, epoch, || {
                let counter = match catch_panic(|| task.run(&mut ())) {
                    Ok(()) => &core.pool.caller_completed_count,
                    Err(message) => {
                        report_panic_on_caller(core, name, message);
                        &core.pool.caller_panicked_count
                    }
                };
                // Relaxed: `finish_externally` publishes it.
                counter.fetch_add(1, Relaxed);
            });
            core.pool.finish_externally(epoch);
        }
        core.notify_external_completion();
        outcome.map(|_| ())
    }

    /// `F` must be the type of the task's closure.
    #[cold]
    fn into_error<S: 'static, F: FnOnce() + Send + 'static>(
        mut self,
        submitter: &Submitter<S>,
        error: PushError,
    ) -> SubmitError<F> {
        let pool = &self.core.pool;
        if is_retryable(error, self.policy) {
            // Relaxed: it is only a statistic.
            pool.retry_count.fetch_add(1, Relaxed);
        }
        let error = match error {
            PushError::Full | PushError::Quiesced | PushError::BehindGate => ErrorKind::Full.into(),
            PushError::Failed(kind) => kind.into(),
            PushError::OverflowLimit => self.core.report_inside_limit(pool.spec.pool_workers[0]),
            PushError::OutOfMemory => Error::new(
                ErrorKind::Unavailable,
                "cannot allocate a queue of unordered tasks; decrease `unordered_capacity`, \
                 or `max_bytes` of `WhenFull::Grow`",
            ),
        };
        submitter.reject_unrouted(error, self.take_task().downcast::<Unordered<F>>().0)
    }
}

impl PendingSubmit for PendingUnordered<'_> {
    type Output = ();

    fn try_push(&mut self) -> Result<(), PushError> {
        let is_overdue = self.is_overdue();
        let may_overflow = self.causes_backpressure || self.is_overflowing_warm_up || is_overdue;
        let outcome = match push_to_pool(self.core, self.class, self.take_task(), Some(self.called_at), may_overflow) {
            Err((PushError::Quiesced, task)) if self.class == Class::Normal => self
                .core
                .defer_unordered_task(task, self.called_at)
                .inspect_err(|_| self.core.notify_external_completion()),
            outcome => outcome,
        };
        let Err((error, task)) = outcome else {
            if self.causes_backpressure
                && let Some(upstream_stripe) = get_current_stripe()
            {
                upstream_stripe.record_overflow(self.core, OverfullQueue::Pool(self.class));
            }
            return Ok(());
        };
        self.task = Some(task);
        if error == PushError::Full && self.backoff_until.is_none() && self.core.wait_strategy.simulation.is_none() {
            let backoff = (BACKOFF_PER_SLOT * self.core.pool.spec.queue_capacity as u32).min(MAX_BACKOFF);
            self.backoff_until = Some(Instant::now() + backoff);
        }
        // An outside submit that cannot overflow continues to wait.
        Err(if is_overdue && error == PushError::OverflowLimit { PushError::Full } else { error })
    }

    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard) {
        let class = self.class;
        let pool = &self.core.pool;
        if self.overdue_at_count.is_none() || self.is_overdue() {
            self.overdue_at_count = pool.is_overfull(class).then(|| pool.count_finished_and_queued(class));
        }
        let overdue_at_count = self.overdue_at_count;
        self.core.wait_for_pool(registration, WaitReason::Capacity, waker, move |core| {
            let _owned_guard = &guard;
            match overdue_at_count {
                Some(count) if core.pool.count_finished_by_workers() >= count => Readiness::Ready,
                // The waiter must register again to set its count.
                None if core.pool.is_overfull(class) => Readiness::Ready,
                _ => core.pool.get_capacity_readiness(class),
            }
        });
    }

    fn list_consumers(&self) -> Vec<WorkerId> {
        self.core.list_pool_workers()
    }

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts> {
        Arc::clone(&self.core.pool.waiter_counts[self.class as usize])
    }

    fn get_fairness(&self) -> Fairness {
        self.fairness
    }

    fn is_retry_due(&self) -> bool {
        self.backoff_until.is_none_or(|backoff_until| Instant::now() >= backoff_until)
    }
}

fn is_blocking_setting(setting: WhenUnorderedFull) -> bool {
    matches!(setting, WhenUnorderedFull::AsLanes(policy) if policy.is_blocking())
}

fn report_panic_on_caller(core: &Core, task: &'static str, message: String) {
    let panic = TaskPanic { stripe: core.workers.len(), task, message };
    core.record_loss(0, Loss::Panic(panic.clone()));
    core.report_panic(&panic);
}
