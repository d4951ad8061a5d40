//! Fires a stripe's due timers.
//!
//! A delayed task becomes a timer only when it leaves its lane. Until then, delayed tasks with later deadlines wait for
//! it. So do the timers of a `Context`, but only until one time slice of other tasks has run, since no backlog may
//! starve them.

use super::SliceBudget;
use super::core::StripeCore;
use super::state::State;
use super::timer_cutoff::{ProgressCounts, TimerCutoff};
use crate::error::catch_panic;
use crate::metrics::InternalTask;
use crate::os::Ticks;
use crate::timer::TimerStep;

/// The result of one time slice of timers.
#[derive(Default)]
pub(crate) struct TimerOutcome {
    pub fired_count: u64,
    /// The last timer panicked. The panic has been handled, and the batch has ended.
    pub has_panicked: bool,
    /// A due timer is waiting for a delayed task in a lane, so other tasks must run next.
    pub must_yield: bool,
}

#[derive(Default)]
pub(crate) struct TimerDriver {
    /// The count of other finished tasks when a due timer began to wait for a delayed task in a lane.
    task_count_at_wait: Option<u64>,
    /// `None` until the stripe is closing.
    cutoff: Option<TimerCutoff>,
}

impl TimerDriver {
    /// Fires due timers until `budget` is used up, and updates `now`. The caller ends the batch.
    #[inline(never)]
    pub fn fire_due_timers<S: 'static>(
        &mut self,
        core: &mut StripeCore<'_, S>,
        is_paused: bool,
        budget: SliceBudget,
        now: &mut Ticks,
    ) -> TimerOutcome {
        let clock = core.runner.core.clock;
        *now = clock.now();
        let mut now_ns = clock.now_ns();
        let cutoff = self.cutoff.filter(|_| core.can_run_tasks());
        let last_deadline = cutoff.map_or(u64::MAX, |cutoff| cutoff.deadline);
        let last_periodic_deadline = cutoff.map_or(u64::MAX, |cutoff| cutoff.periodic_deadline);

        let mut outcome = TimerOutcome::default();
        while (cutoff.is_some() || core.may_run_internal_tasks())
            && let Some(step) = self.take_due_timer(core, is_paused, now_ns.min(last_deadline), &mut outcome)
            && let State::Healthy(state) = &mut core.state
        {
            if let TimerStep::Due(mut due) = step {
                let late_ns = now_ns - due.deadline;
                let internal_task = InternalTask::Timer { late_ns };
                let origin = now.saturating_sub(clock.ns_to_ticks(late_ns));
                let callback = &mut due.timer.callback;
                let name = callback.get_name();
                let fire_timer = || {
                    core.runner.context.with_origin(origin, || callback.call(state));
                    true
                };
                let result = catch_panic(|| core.runner.meter.measure_internal_task(name, internal_task, fire_timer));
                now_ns = clock.now_ns();
                let cancelled_timer = core.timers.reschedule(due, now_ns, last_periodic_deadline);
                outcome.fired_count += 1;
                if let Err(message) = result {
                    core.handle_panic(message, Some(internal_task), now);
                    outcome.has_panicked = true;
                }
                core.drop_user_value(cancelled_timer);
            }
            *now = clock.now();
            if outcome.has_panicked || outcome.fired_count >= budget.tasks || *now >= budget.deadline {
                break;
            }
        }
        outcome
    }

    /// Takes the first timer that may fire at `now_ns`. Returns `None` if there is nothing to do.
    #[inline(always)]
    fn take_due_timer<S: 'static>(
        &mut self,
        core: &mut StripeCore<'_, S>,
        is_paused: bool,
        now_ns: u64,
        outcome: &mut TimerOutcome,
    ) -> Option<TimerStep<S>> {
        core.update_queued_deadline();
        let timers = &core.timers;
        // A delayed task's passage through its lane is not one of the other tasks.
        let count_other_tasks =
            || core.runner.worker.counters.count_dequeued_tasks() - timers.count_arrived_delayed_tasks();
        let queued_deadline = timers.earliest_queued_deadline.get();
        let waits_for_lanes = queued_deadline < now_ns
            && !is_paused
            && self.task_count_at_wait.is_none_or(|task_count| task_count == count_other_tasks());
        let step = timers.take_due_timer(now_ns, if waits_for_lanes { queued_deadline } else { u64::MAX });
        if step.is_none() {
            outcome.must_yield =
                waits_for_lanes && timers.get_next_wheel_deadline().is_some_and(|deadline| deadline <= now_ns);
            self.task_count_at_wait = outcome.must_yield.then(count_other_tasks);
        }
        step
    }

    /// Returns whether a closing stripe has a timer to fire. Each time that none is left before the cutoff, it
    /// increments the service count, which `Quiescence` waits for.
    #[cold]
    pub(super) fn check_closing_timers<S: 'static>(&mut self, core: &mut StripeCore<'_, S>) -> bool {
        if self.has_timer_before_cutoff(core) {
            return true;
        }
        core.status.increment_service_count();
        let counters = &core.runner.worker.counters;
        let counts = ProgressCounts {
            finished_tasks: counters.count_dequeued_tasks(),
            unfinished_tasks: core.status.count_unfinished(),
            fired_timers: counters.timers_fired.get(),
        };
        let get_now_ns = || core.timers.compute_deadline(std::time::Duration::ZERO);
        match &mut self.cutoff {
            Some(cutoff) => cutoff.advance(counts, get_now_ns),
            None => self.cutoff = Some(TimerCutoff::new(get_now_ns(), counts)),
        }
        self.has_timer_before_cutoff(core)
    }

    fn has_timer_before_cutoff<S: 'static>(&self, core: &mut StripeCore<'_, S>) -> bool {
        let Some(cutoff) = self.cutoff.filter(|_| core.can_run_tasks()) else { return false };
        core.update_queued_deadline();
        core.timers.get_next_deadline().is_some_and(|deadline| deadline <= cutoff.deadline)
    }
}
