//! Applies the panic policy, and manages a poisoned state. [`crate::health`] describes the stages.
//!
//! A poisoned state moves into the worker's context, where only `recover` can reach it. The worker continues with
//! unordered tasks, and the stripe's lanes keep their tasks.

use super::core::StripeCore;
use super::state::State;
use crate::config::PanicPolicy;
use crate::error::{ErrorKind, catch_panic};
use crate::health::HealthStage;
use crate::metrics::InternalTask;
use crate::os::Ticks;
use crate::report::TaskPanic;
use crate::runtime::{InterruptedWork, Phase};
use crate::sync::Signals;
use crate::task::TaskName;

const STATE_REPAIR: &TaskName = &TaskName::new("the repair of the state");

impl<S: 'static> StripeCore<'_, S> {
    pub(super) fn get_panic_policy(&self) -> PanicPolicy {
        match self.lifecycle.hooks.panic_policy.unwrap_or_default() {
            // A zero-sized state cannot be inconsistent.
            PanicPolicy::Poison if size_of::<S>() == 0 => PanicPolicy::Continue,
            policy => policy,
        }
    }

    /// Accounts for a panic in a keyed task, in a hook or in `internal_task`, applies the policy, and updates `now`.
    ///
    /// # Panics
    /// If the panic came from the library's own code. The thread then dies, and the supervisor replaces it.
    #[cold]
    #[inline(never)]
    pub fn handle_panic(&mut self, message: String, internal_task: Option<InternalTask>, now: &mut Ticks) {
        self.discard_open_batch();
        let counters = &self.runner.worker.counters;
        let is_in_lane = self.lanes.find_interrupted_lane().is_some();
        assert!(is_in_lane || counters.is_in_hook(), "the stripe's own loop panicked: {message}");
        let was_cancelling = !std::mem::take(&mut self.has_joint_failure)
            && is_in_lane
            && (matches!(self.state, State::Absent) || self.lanes.phase == Phase::Aborting);
        let work = match internal_task {
            Some(task) => InterruptedWork::Internal(task),
            None if is_in_lane && !was_cancelling => InterruptedWork::KeyedTask,
            None => InterruptedWork::Other,
        };
        let is_in_task = work != InterruptedWork::Other;
        let interruption = self.runner.make_interruption(work, message);
        let policy = if was_cancelling { PanicPolicy::Continue } else { self.get_panic_policy() };

        // If the state survives a task's panic, the batch-end hook still runs: at once, or after the repair.
        let is_batch_open = is_in_task && matches!(policy, PanicPolicy::Poison | PanicPolicy::Continue);
        if !is_batch_open && !was_cancelling {
            self.record_batch_failure(&interruption.panic);
        }
        if policy == PanicPolicy::Poison {
            self.poison(&interruption.panic, is_batch_open);
        }
        self.runner.record_loss(&interruption.panic);
        self.runner.report_interruption(&interruption);
        if was_cancelling {
            counters.cancelled_tasks.increment();
        }
        // This precedes the task's completion, so that a caller that has flushed the task sees the outcome.
        match policy {
            PanicPolicy::Poison | PanicPolicy::Continue => {}
            PanicPolicy::Restart => counters.restarts.increment(),
            PanicPolicy::Stop => self.stop(&interruption.panic),
        }
        self.finish_interrupted_task();
        if !is_batch_open {
            self.commit_batch();
        }

        if matches!(policy, PanicPolicy::Restart | PanicPolicy::Stop) {
            let state = self.take_state();
            self.drop_state(state);
        }
        if policy == PanicPolicy::Restart
            && let Err(cause) = self.build_state()
        {
            self.stop(cause);
        }
        *now = self.runner.core.clock.now();
        if is_batch_open
            && policy == PanicPolicy::Continue
            && let Err(message) = catch_panic(|| self.end_batch(now))
        {
            self.handle_panic(message, None, now);
        }
    }

    /// Marks the interrupted task as finished. If `on_panic` has not repaired a poisoned state, the waits that depend
    /// on the stripe fail from now on.
    pub(super) fn finish_interrupted_task(&mut self) {
        if let Some(lane) = self.lanes.find_interrupted_lane() {
            lane.finish_interrupted_task();
        }
        self.runner.meter.clear_running_name();
        if self.status.health.get_stage() == HealthStage::Reporting {
            self.status.health.set_stage(HealthStage::Poisoned);
        }
    }

    /// Moves the state to the worker's context, and rejects submits. The caller reports the panic, and then calls
    /// [`Self::finish_interrupted_task`].
    pub(super) fn poison(&mut self, panic: &TaskPanic, is_batch_open: bool) {
        let poisoned = State::Poisoned { is_batch_open, notified_count: None };
        if let State::Healthy(state) = std::mem::replace(&mut self.state, poisoned) {
            self.runner.context.stripe_locals.poisoned_state.set(Some(state));
        }
        self.next_timer_check = Ticks::MAX;
        let TaskPanic { stripe, task, message } = panic;
        let cause = format!("stripe {stripe} is poisoned by a panic in `{task}` ({message})");
        self.status.health.mark_poisoned(task, message.clone(), self.make_error(ErrorKind::Poisoned, cause));
        self.status.require_access_check();
        self.runner.core.monitor_doorbell.notify(Signals::WAKE);
        self.lanes.pending.insert(Signals::REPAIR);
    }

    /// Runs the requests that `recover` has sent from other threads. Each fails if the stripe is not poisoned.
    #[cold]
    pub fn run_repairs(&mut self) {
        for repair in self.status.repairs.take_all() {
            self.runner.run_guarded(STATE_REPAIR, || repair.run(&mut ()));
        }
        if !self.is_poisoned() {
            self.lanes.pending.remove(Signals::REPAIR);
        }
    }

    /// For a poisoned stripe: restores the state after a repair, or abandons it at a shutdown. Returns false if the
    /// stripe stays poisoned.
    #[cold]
    pub fn try_leave_poisoned_state(&mut self, now: &mut Ticks) -> bool {
        if self.status.health.get_stage() == HealthStage::Healthy {
            self.restore_repaired_state(now);
        } else if self.lanes.phase > Phase::Open {
            self.abandon_poisoned_state();
        } else {
            self.notify_poisoned_waiters();
            // Timers and urgent tasks wait for the repair, whatever signals have arrived since the panic.
            self.next_timer_check = Ticks::MAX;
            self.lanes.pending.remove(Signals::URGENT);
            return false;
        }
        self.lanes.pending.insert(Signals::URGENT);
        true
    }

    fn notify_poisoned_waiters(&mut self) {
        if let State::Poisoned { notified_count, .. } = &mut self.state {
            self.lanes.notify_reply_waiters(self.status, notified_count);
        }
    }

    fn restore_repaired_state(&mut self, now: &mut Ticks) {
        let state = self.runner.context.stripe_locals.poisoned_state.take().and_then(|state| state.downcast().ok());
        let state = State::Healthy(state.expect("a repair returns the state to the worker's context"));
        *now = self.runner.core.clock.now();
        self.next_timer_check = Ticks::ZERO;
        if let State::Poisoned { is_batch_open: true, .. } = std::mem::replace(&mut self.state, state) {
            self.end_batch(now);
        }
    }

    /// A shutdown does not wait for a repair. Without a state, the stripe cancels its queued tasks.
    fn abandon_poisoned_state(&mut self) {
        self.status.health.set_stage(HealthStage::Abandoned);
        self.notify_poisoned_waiters();
        self.state = State::Absent;
        self.commit_batch();
        if let Some(poison) = self.status.health.get_latest_poison() {
            let queued_count = self.status.count_unfinished();
            let consequence =
                format!("it was shut down before a repair, so its state and {queued_count} queued tasks are dropped");
            self.runner.core.reporter.error.report(&poison.make_error(ErrorKind::Poisoned, &consequence));
        }
        let state = self.runner.context.stripe_locals.poisoned_state.take();
        self.drop_state(state);
    }
}
