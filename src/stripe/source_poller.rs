//! Polls a stripe's sources, in *passes* that each visit every source once.

use std::rc::Rc;

use super::core::StripeCore;
use super::pause::{InternalInput, Pause};
use super::state::State;
use super::{MAINTENANCE_PERIOD, SliceBudget};
use crate::error::catch_panic;
use crate::metrics::InternalTask;
use crate::os::Ticks;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SourceOutcome {
    NoWork,
    FoundWork,
    /// The panic has been handled.
    Panicked,
}

#[derive(Default)]
pub(crate) struct SourcePoller {
    /// The position in the current pass, from which the next time slice continues.
    cursor: usize,
    /// Only a complete pass that finds no work shows that there is none.
    has_pass_found_work: bool,
    /// The latest time slice ended within a pass.
    pub is_pass_incomplete: bool,
    /// The end of the backoff after a panic, or zero once a poll has followed it. Without it, a source that always
    /// panics would keep the worker from parking.
    backoff_until: Ticks,
    /// Polls that panicked do not count towards a live feed.
    pub panic_count: u64,
    /// The worker has just returned from a park on the poller, so the descriptors' readiness is current.
    pub has_fresh_events: bool,
}

impl SourcePoller {
    pub(super) fn is_backing_off(&self) -> bool {
        self.backoff_until != Ticks::ZERO
    }

    pub fn reset_backoff(&mut self) {
        self.backoff_until = Ticks::ZERO;
    }

    /// Makes passes until one finds no work or `budget` is used up, and then runs the batch-end hook. It updates `now`.
    #[inline(never)]
    pub(super) fn poll<S: 'static>(
        &mut self,
        core: &mut StripeCore<'_, S>,
        pause: &mut Pause,
        budget: SliceBudget,
        now: &mut Ticks,
    ) -> SourceOutcome {
        let executor = core.runner.core;
        if *now < self.backoff_until || !pause.try_admit_input(InternalInput::Sources, *now, &executor.clock) {
            return SourceOutcome::NoWork;
        }
        let max_task_count = if pause.has_backpressure() { 1 } else { core.limit_to_batch(budget.tasks) };
        self.reset_backoff();
        self.is_pass_incomplete = false;
        // Events are read only at the start of a pass, so another pass must follow this one.
        self.has_pass_found_work |= self.has_fresh_events && self.cursor != 0;

        let mut task_count = 0;
        while executor.lifecycle.is_open()
            && let State::Healthy(state) = &mut core.state
        {
            #[cfg(all(feature = "fd", unix))]
            if self.cursor == 0 && core.timers.sources.has_descriptors() {
                core.timers.sources.poll_descriptors(std::mem::take(&mut self.has_fresh_events));
            }
            let Some(source) = core.timers.sources.advance_pass(&mut self.cursor) else {
                if std::mem::take(&mut self.has_pass_found_work) {
                    continue;
                }
                break;
            };
            let meter = &core.runner.meter;
            let outcome =
                catch_panic(|| meter.measure_internal_task(source.name, InternalTask::Poll, || source.poll(state)));
            // Release the reference first: a state that is rebuilt after a panic may need the source's socket closed.
            let removed_source = Rc::into_inner(source);
            let found_work = match outcome {
                Ok(found_work) => found_work,
                Err(message) => {
                    core.handle_panic(message, Some(InternalTask::Poll), now);
                    core.drop_user_value(removed_source);
                    self.has_pass_found_work = true;
                    self.panic_count += 1;
                    self.backoff_until = *now + executor.clock.duration_to_ticks(MAINTENANCE_PERIOD);
                    return SourceOutcome::Panicked;
                }
            };
            core.drop_user_value(removed_source);
            self.has_pass_found_work |= found_work;
            task_count += u64::from(found_work);
            *now = executor.clock.now();
            if task_count >= max_task_count
                || *now >= budget.deadline.min(core.next_timer_check)
                || core.status.doorbell.is_signalled()
            {
                self.is_pass_incomplete = true;
                break;
            }
        }
        if task_count == 0 {
            return SourceOutcome::NoWork;
        }
        core.end_slice(task_count, /* is_warm_up */ false, now);
        SourceOutcome::FoundWork
    }
}
