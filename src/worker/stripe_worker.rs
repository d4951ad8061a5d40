//! The loop of a worker that runs a stripe. Each *round* polls for work, asks the [`Scheduler`] what to run, and runs
//! it for one time slice.
//!
//! A round never blocks, and takes its time from the executor's clock. So a simulation and the tests can drive it too.

use super::PoolRunner;
use super::backoff::ConsumerBackoff;
use super::idle::IdleState;
use super::schedule::{Action, ReadyWork, SLICE_DURATION, Scheduler};
use crate::config::{Class, Idle};
use crate::error::catch_panic;
use crate::lane::TimeSlice;
use crate::os::Ticks;
use crate::stripe::{SliceBudget, SourceOutcome, StateLifecycle, Stripe, StripeLanes};
use crate::sync::Signals;

/// An unordered task moves two cache lines between CPUs: its slot, and the queue's tail.
const LINES_PER_UNORDERED_TASK: u64 = 2;

/// What the loop must do after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Again,
    /// There is no work before the next signal or `deadline`.
    Park {
        deadline: Ticks,
    },
    /// The executor is closed, and the stripe is drained.
    Done,
}

/// How many rounds one call runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RoundLimit {
    One,
    /// Rounds run until one returns a step other than `Again`.
    Unlimited,
}

pub(crate) struct StripeWorker<'a, S> {
    pub stripe: Stripe<'a, S>,
    pub(super) scheduler: Scheduler,
    pub(super) backoff: ConsumerBackoff,
    pub(super) idle: IdleState,
    /// The latest reading of the clock. None is taken between finding a task and running it.
    pub(super) now: Ticks,
    /// The unordered tasks that have run since the worker last found none.
    unordered_streak: u64,
    pub(super) unordered_task_count: u64,
    /// The value of `Counters::warm_ups` after the latest time slice.
    warm_up_count: u64,
    /// In a simulation, the number of the drive that the latest step belonged to.
    pub(super) simulation_drive: u64,
    pub(super) pool: PoolRunner<'a>,
}

impl<'a, S: 'static> StripeWorker<'a, S> {
    pub fn new(pool: PoolRunner<'a>, lanes: &'a mut StripeLanes<S>, lifecycle: &'a StateLifecycle<S>) -> Self {
        let clock = pool.runner.core.clock;
        let idle = if pool.is_cancel_only { Idle::Park } else { pool.runner.worker.placement.idle };
        Self {
            stripe: Stripe::new(pool.runner.clone(), lanes, lifecycle, idle),
            scheduler: Scheduler::new(clock.duration_to_ticks(SLICE_DURATION)),
            backoff: ConsumerBackoff::default(),
            idle: IdleState::new(idle, &clock),
            now: clock.now(),
            unordered_streak: 0,
            unordered_task_count: 0,
            warm_up_count: pool.runner.worker.counters.warm_ups.get(),
            simulation_drive: 0,
            pool,
        }
    }

    /// Runs until the executor is closed and the stripe is drained.
    pub fn run(&mut self) {
        loop {
            match self.run_rounds_catching_panics(RoundLimit::Unlimited) {
                Step::Again => {}
                Step::Park { deadline } => self.park(deadline),
                Step::Done => return,
            }
        }
    }

    /// Runs until the worker would park. Returns whether the executor is closed and the stripe is drained.
    pub fn run_until_idle(&mut self) -> bool {
        loop {
            match self.step() {
                Step::Again => {}
                Step::Park { .. } => return false,
                Step::Done => return true,
            }
        }
    }

    /// Runs one round.
    pub fn step(&mut self) -> Step {
        self.run_rounds_catching_panics(RoundLimit::One)
    }

    /// A loom model has too few rounds for time slices to grow by themselves.
    #[cfg(striped_loom)]
    pub fn step_with_full_slice(&mut self) {
        self.scheduler.record_slice(Class::Normal, super::schedule::MAX_SLICE_TASKS, Ticks::ZERO);
        self.step();
    }

    /// The loop is inside the panic boundary, so that a poll makes no call.
    fn run_rounds_catching_panics(&mut self, limit: RoundLimit) -> Step {
        catch_panic(|| self.run_rounds(limit)).unwrap_or_else(|message| {
            self.handle_panic(message);
            Step::Again
        })
    }

    #[cold]
    fn handle_panic(&mut self, message: String) {
        self.stripe.core.handle_panic(message, None, &mut self.now);
        self.warm_up_count = self.pool.runner.worker.counters.warm_ups.get();
        self.scheduler.record_interruption();
        if self.stripe.idle_hook.take_panic_flag() {
            self.stripe.waiter_service.record_progress();
        } else {
            self.record_work();
        }
    }

    #[inline(never)]
    fn run_rounds(&mut self, limit: RoundLimit) -> Step {
        loop {
            let step = self.run_round();
            if step != Step::Again || limit == RoundLimit::One {
                return step;
            }
        }
    }

    #[inline(always)]
    fn run_round(&mut self) -> Step {
        let core = &mut self.stripe.core;
        let has_normal_task = core.lanes.normal.poll_lanes(&self.pool.runner.meter);
        if core.lanes.pending == Signals::NONE
            && self.now < core.next_timer_check
            && !self.pool.runner.worker.doorbell.is_signalled()
        {
            self.run_next_action(ReadyWork { normal: has_normal_task, ..ReadyWork::default() }, u64::MAX)
        } else {
            self.run_round_slow_path(has_normal_task)
        }
    }

    #[inline(always)]
    pub(super) fn run_next_action(&mut self, ready: ReadyWork, max_normal_tasks: u64) -> Step {
        let has_traffic = match self.scheduler.choose_action(ready, self.now) {
            Action::Urgent(budget) => self.run_keyed_slice(Class::Urgent, budget),
            Action::Normal(budget) => {
                self.run_keyed_slice(Class::Normal, SliceBudget { tasks: budget.tasks.min(max_normal_tasks), ..budget })
            }
            Action::Unordered => self.run_unordered_task(),
            Action::Sources(budget) => self.poll_sources(budget),
            Action::Timers(budget) => {
                // Timers do not extend the spin.
                self.run_timer_slice(budget);
                return Step::Again;
            }
            Action::Idle => return self.run_idle_round(),
        };
        self.record_activity(has_traffic);
        Step::Again
    }

    /// A round that has a signal or a timer to handle, besides the normal lanes.
    #[inline(never)]
    fn run_round_slow_path(&mut self, has_normal_task: bool) -> Step {
        let signals = self.stripe.handle_signals();
        let was_signalled = signals != Signals::NONE;
        let mut max_normal_tasks = u64::MAX;
        let is_in_checkpoint = self.stripe.core.is_in_checkpoint();
        if is_in_checkpoint {
            let Some(task_count) = self.begin_checkpoint_round() else { return Step::Again };
            max_normal_tasks = task_count;
        }
        let is_at_barrier = self.stripe.core.is_at_barrier();
        if is_at_barrier && let Some(step) = self.run_barrier_round(was_signalled) {
            return step;
        }
        if self.is_pending(Signals::REPAIR) {
            self.stripe.core.run_repairs();
        }
        let is_poisoned = self.stripe.core.is_poisoned();
        let mut is_paused = is_at_barrier;
        if self.is_pending(Signals::PAUSE) && !is_at_barrier {
            self.idle.count_slow_poll();
            is_paused = self.stripe.update_pause(&mut self.now);
        }
        is_paused |= max_normal_tasks == 0;
        if is_paused && was_signalled {
            self.stripe.core.lanes.normal.disarm_ready_lanes(self.now);
        }
        let normal = has_normal_task && !is_paused;
        let unordered = self.is_pending(Signals::UNORDERED) && self.poll_pool();
        self.serve_waiters(is_poisoned || !(normal || unordered));

        if is_poisoned {
            if self.stripe.core.try_leave_poisoned_state(&mut self.now) {
                self.record_work();
                return Step::Again;
            }
            self.idle.update_clock_read_time(&self.stripe);
            return self.run_next_action(ReadyWork { unordered, ..ReadyWork::default() }, 0);
        }
        let urgent = self.is_pending(Signals::URGENT) && self.stripe.poll_urgent_lanes(self.now);
        if self.is_pending(Signals::BATCH) && !self.can_extend_batch(normal || urgent) {
            self.stripe.core.end_batch(&mut self.now);
            self.record_work();
            return Step::Again;
        }
        let timers = self.stripe.poll_timers(self.now);
        if self.is_pending(Signals::TIMERS) && self.stripe.core.timers.sources.is_empty() {
            self.stripe.core.lanes.pending.remove(Signals::TIMERS);
        }
        let sources = self.is_pending(Signals::TIMERS) && self.stripe.may_poll_sources();
        self.idle.update_clock_read_time(&self.stripe);

        let mut ready = ReadyWork { urgent, normal, unordered, timers, sources };
        // `poll_urgent_lanes` may have taken a signal since the start of the round.
        if self.stripe.core.is_in_checkpoint() && !self.admit_work_in_checkpoint(&mut ready, has_normal_task) {
            return Step::Again;
        }
        let is_idle = !ready.has_task();

        if is_idle && is_at_barrier {
            // The worker must lend the state again before it parks.
            return Step::Again;
        }
        if is_idle && self.unordered_streak > 0 {
            let task_count = std::mem::take(&mut self.unordered_streak);
            let is_budget_exhausted = false;
            self.apply_backoff(task_count, LINES_PER_UNORDERED_TASK, is_budget_exhausted);
            return Step::Again;
        }
        if is_idle && was_signalled {
            // The signal may have added lanes that this round's poll did not cover.
            self.record_activity(signals != Signals::WARM_UP);
            return Step::Again;
        }
        self.run_next_action(ready, max_normal_tasks)
    }

    #[inline(always)]
    pub(super) fn is_pending(&self, signal: Signals) -> bool {
        self.stripe.core.lanes.pending.intersects(signal)
    }

    fn can_extend_batch(&self, has_keyed_task: bool) -> bool {
        has_keyed_task && self.stripe.core.can_run_tasks() && self.stripe.core.is_batch_within_limit(self.now)
    }

    /// Returns whether the pool has a task that this worker may run.
    pub(super) fn poll_pool(&mut self) -> bool {
        if self.stripe.pause.is_paused() {
            return self.pool.has_urgent_task();
        }
        let has_task = self.pool.has_task();
        if !has_task && let Some(queue) = &self.pool.runner.context.queue {
            self.idle.count_queue_polls(queue.count_victims());
        }
        has_task
    }

    /// Frees memory that callers are waiting for, and wakes the callers that can continue.
    pub(super) fn serve_waiters(&mut self, is_idle: bool) {
        if self.is_pending(Signals::RECLAIM) {
            self.stripe.waiter_service.reclaim_idle_lanes(&mut self.stripe.core, self.now);
        }
        if self.is_pending(Signals::OVERFLOW) {
            self.stripe.core.lanes.reclaim_overflow_memory();
        }
        if self.is_pending(Signals::WAITERS) {
            self.stripe.waiter_service.wake_waiters(&mut self.stripe.core, is_idle, self.now);
        }
    }

    /// Runs keyed tasks of one class, and then the batch-end hook. Returns whether any was not a warm-up task.
    #[inline(always)]
    fn run_keyed_slice(&mut self, class: Class, budget: SliceBudget) -> bool {
        if !self.stripe.core.can_run_tasks() {
            self.stripe.core.cancel_keyed_tasks();
            self.scheduler.record_interruption();
            return true;
        }
        // Only the doorbell ends a slice early, and urgent lanes that are being polled do not notify it.
        let polls_urgent_lanes = class == Class::Normal && self.is_pending(Signals::URGENT);
        let max_task_count = if polls_urgent_lanes { 1 } else { self.stripe.core.limit_keyed_slice(budget.tasks) };
        let runner = &self.pool.runner;
        let mut slice =
            TimeSlice::new(max_task_count, self.now..budget.deadline, &runner.worker.doorbell, &runner.meter);
        let catch_and_report = |code: &mut dyn FnMut()| runner.catch_and_report(code);
        slice.panic_guard = &catch_and_report;
        slice.warm_up_meter = &runner.warm_up_meter;
        if !self.scheduler.must_timers_yield(self.now) {
            slice.timer_due_at = self.stripe.core.next_timer_check;
        }
        self.stripe.core.run_keyed_tasks(class, &mut slice);

        let task_count = max_task_count - slice.remaining_task_count;
        let is_budget_exhausted = slice.is_exhausted();
        let lines_per_task = slice.lines_per_task;
        let ended_at = slice.ended_at.unwrap_or_else(|| runner.meter.clock.now());
        self.scheduler.record_slice(class, task_count, ended_at.saturating_sub(self.now));
        let started_at = std::mem::replace(&mut self.now, ended_at);
        let is_warm_up = self.were_all_warm_ups(task_count);
        if task_count > 0 {
            if !is_warm_up {
                self.stripe.core.open_batch_if_limited(started_at);
            }
            self.stripe.core.end_slice(task_count, is_warm_up, &mut self.now);
        }
        if class == Class::Normal && !polls_urgent_lanes {
            self.apply_backoff(task_count, lines_per_task, is_budget_exhausted);
        }
        !is_warm_up
    }

    /// Returns whether the `task_count` tasks that have run since the previous call were all warm-up tasks.
    #[inline(always)]
    pub(super) fn were_all_warm_ups(&mut self, task_count: u64) -> bool {
        let total_count = self.pool.runner.worker.counters.warm_ups.get();
        let previous_count = std::mem::replace(&mut self.warm_up_count, total_count);
        total_count != previous_count && total_count - previous_count == task_count
    }

    /// Returns `false` if it was a warm-up task.
    fn run_unordered_task(&mut self) -> bool {
        let ended_at =
            if self.stripe.pause.is_paused() { self.pool.run_next_urgent_task() } else { self.pool.run_next_task() };
        if let Some(ended_at) = ended_at {
            self.now = ended_at;
            self.unordered_task_count += 1;
        }
        self.unordered_streak += 1;
        !self.were_all_warm_ups(1)
    }

    fn run_timer_slice(&mut self, budget: SliceBudget) {
        let stripe = &mut self.stripe;
        let budget = SliceBudget { tasks: stripe.core.limit_to_batch(budget.tasks), ..budget };
        let is_paused = stripe.pause.is_paused() || stripe.core.is_waiting_for_peers();
        let outcome = stripe.timer_driver.fire_due_timers(&mut stripe.core, is_paused, budget, &mut self.now);
        if outcome.must_yield {
            self.scheduler.exhaust_timer_budget();
        }
        self.scheduler.record_timers(outcome.fired_count);
        if outcome.has_panicked {
            self.scheduler.record_interruption();
        } else if outcome.fired_count > 0 {
            stripe.core.end_slice(outcome.fired_count, /* is_warm_up */ false, &mut self.now);
        }
        self.record_progress();
    }

    /// Returns whether a source found work or panicked.
    pub(super) fn poll_sources(&mut self, budget: SliceBudget) -> bool {
        let outcome = self.stripe.poll_sources(budget, &mut self.now);
        if outcome == SourceOutcome::Panicked {
            self.scheduler.record_interruption();
        }
        outcome != SourceOutcome::NoWork
    }

    #[inline(always)]
    fn apply_backoff(&mut self, task_count: u64, lines_per_task: u64, is_budget_exhausted: bool) {
        let delay_ns = self.backoff.compute_delay_ns(task_count, lines_per_task, is_budget_exhausted);
        if delay_ns > 0 {
            self.spin_for(delay_ns);
        }
    }

    #[inline(never)]
    fn spin_for(&mut self, delay_ns: u64) {
        let runner = &self.pool.runner;
        self.now = runner.core.clock.spin_for(self.now, delay_ns, || runner.worker.doorbell.is_signalled());
    }

    /// Only traffic extends the spin. Warm-up tasks and polls that find no work are not traffic.
    #[inline(always)]
    pub(super) fn record_activity(&mut self, has_traffic: bool) {
        if has_traffic {
            self.idle.record_work(self.pool.runner.meter.has_log_backlog());
        }
        self.record_progress();
    }

    /// Records progress, and restarts the spin that follows any work.
    #[inline(always)]
    pub(super) fn record_work(&mut self) {
        self.record_activity(/* has_traffic */ true);
    }

    #[inline(always)]
    pub(super) fn record_progress(&mut self) {
        self.stripe.waiter_service.record_progress();
        self.run_maintenance_if_due();
    }

    #[inline(always)]
    pub(super) fn run_maintenance_if_due(&mut self) {
        if self.stripe.lane_maintenance.is_due(self.now) {
            self.run_maintenance();
        }
    }

    #[cold]
    #[inline(never)]
    fn run_maintenance(&mut self) {
        self.stripe.lane_maintenance.run_periodic_work(self.stripe.core.lanes, self.now);
        self.detect_pool_use();
        // The tick counter and `Instant` may have drifted apart.
        self.recheck_timers();
    }

    /// Recomputes the time of the next timer, if there is one. Returns whether a timer is due.
    pub(super) fn recheck_timers(&mut self) -> bool {
        let is_due = self.stripe.core.next_timer_check != Ticks::MAX && self.stripe.core.check_timers();
        self.idle.update_clock_read_time(&self.stripe);
        is_due
    }

    /// The submitter that creates the pool's queues notifies every worker, but it may be preempted before it does.
    pub(super) fn detect_pool_use(&mut self) {
        if self.pool.runner.can_use_pool() {
            self.stripe.core.lanes.pending.insert(Signals::UNORDERED);
        }
    }
}
