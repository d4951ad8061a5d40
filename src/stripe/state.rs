//! Building, stopping and dropping a stripe's state.

use super::core::StripeCore;
use crate::config::PanicPolicy;
use crate::error::{Error, ErrorKind, catch_panic};
use crate::os::Ticks;
use crate::runtime::Phase;
use crate::task::{BoxedState, PaddedState, TaskName};

const STATE_CONSTRUCTOR: &TaskName = &TaskName::new("the building of the state");
const STOP_LISTENER: &TaskName = &TaskName::new("the stop listener");
const STATE_DESTRUCTOR: &TaskName = &TaskName::new("the drop of the state");

pub(super) enum State<S> {
    Healthy(BoxedState<S>),
    /// The state is lent to a multi-key task.
    Lent,
    /// The state is in the worker's context, where `recover` can reach it.
    Poisoned {
        /// The batch-end hook must run after the repair.
        is_batch_open: bool,
        /// The count of submitted tasks whose waiters have been notified.
        notified_count: Option<u64>,
    },
    /// The stripe cancels its keyed tasks.
    Absent,
}

impl<S: 'static> StripeCore<'_, S> {
    /// Accounts for the user code that the stripe's previous thread was running, if `is_replacement`. Unless the stripe
    /// has stopped, it then calls `prepare_thread`, and builds the state if that succeeds.
    pub fn start(
        &mut self,
        is_replacement: bool,
        prepare_thread: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.abandon_barrier();
        // The timers of a dead thread were lost with it.
        self.timers.count_all_as_dropped();
        self.discard_open_batch();
        self.record_batch_failure("its thread died");
        let mut death = self.runner.find_user_code_interruption(self.lanes.find_interrupted_lane().is_some());
        let has_stopped = self.status.health.get_stop_cause().is_some();
        let outcome = if has_stopped { Ok(()) } else { prepare_thread().and_then(|()| self.build_state()) };

        // The queued tasks may rely on data that only the lost state had.
        if is_replacement && matches!(self.state, State::Healthy(_)) && self.get_panic_policy() == PanicPolicy::Poison {
            let death = death.get_or_insert_with(|| self.runner.make_worker_loop_interruption());
            self.poison(&death.panic, false);
        }
        if is_replacement {
            let panic = death
                .as_ref()
                .map_or_else(|| self.runner.make_worker_loop_interruption().panic, |death| death.panic.clone());
            self.runner.record_loss(&panic);
        }
        if let Some(death) = death {
            self.runner.report_interruption(&death);
            self.finish_interrupted_task();
        }
        self.commit_batch();
        outcome
    }

    /// Builds the state, and calls the start listener.
    pub(super) fn build_state(&mut self) -> Result<(), Error> {
        let index = self.get_index();
        let lifecycle = self.lifecycle;
        let build = || {
            let mut state = Box::new(PaddedState::new((lifecycle.make_state)(index)?));
            if let Some(listener) = &lifecycle.hooks.start {
                listener(index, &mut state);
            }
            Ok(state)
        };
        let outcome = self.runner.meter.run_hook(STATE_CONSTRUCTOR, || catch_panic(build));
        if !matches!(outcome, Ok(Ok(_))) {
            self.drop_timers_and_sources();
        }
        if lifecycle.hooks.batch_end.is_some() || lifecycle.hooks.idle.is_some() || lifecycle.hooks.checkpoint.is_some()
        {
            self.status.set_has_internal_tasks();
        }
        self.next_timer_check = Ticks::ZERO;
        let error = match outcome {
            Ok(Ok(state)) => {
                self.state = State::Healthy(state);
                return Ok(());
            }
            Ok(Err(cause)) => {
                Error::from_source(ErrorKind::HookFailed, format!("cannot build the state of stripe {index}"), cause)
            }
            Err(panic) => {
                Error::new(ErrorKind::Panicked, format!("building the state of stripe {index} panicked: {panic}"))
            }
        };
        Err(error.with_stripe(index))
    }

    /// Rejects keyed tasks from now on, and reports `cause`.
    pub fn stop(&self, cause: impl std::fmt::Display) {
        let error = self.make_error(ErrorKind::Stopped, format!("stripe {} has stopped: {cause}", self.get_index()));
        self.status.health.mark_stopped(error.clone());
        self.status.require_access_check();
        self.runner.core.reporter.error.report(&error);
    }

    /// For a stripe that has drained: frees the lanes, drops the timers and sources, and returns the state if it is
    /// healthy.
    pub fn finish(&mut self) -> Option<S> {
        for inbox in self.lanes.get_inboxes() {
            inbox.clear();
        }
        self.runner.core.wake_draining_workers();
        let state = self.take_state();
        self.drop_timers_and_sources();
        state.map(|state| PaddedState::into_inner(*state))
    }

    /// Calls the stop listener, and then moves the state out.
    pub(super) fn take_state(&mut self) -> Option<BoxedState<S>> {
        let State::Healthy(mut state) = std::mem::replace(&mut self.state, State::Absent) else { return None };
        if let Some(listener) = &self.lifecycle.hooks.stop {
            self.runner.run_guarded(STOP_LISTENER, || listener(self.get_index(), &mut state));
        }
        Some(state)
    }

    /// Drops `state`, and then the timers and sources, which its destructor may have added to.
    pub fn drop_state<T>(&mut self, state: Option<T>) {
        self.drop_user_value(state);
        self.drop_timers_and_sources();
    }

    /// Drops a value whose destructor is user code.
    pub(super) fn drop_user_value<T>(&self, value: Option<T>) {
        if let Some(value) = value {
            self.runner.run_guarded(STATE_DESTRUCTOR, || drop(value));
        }
    }

    fn drop_timers_and_sources(&mut self) {
        // A timer's destructor may set another timer.
        loop {
            let timers = self.timers.take_timers();
            let sources = self.timers.sources.take_all();
            if timers.is_empty() && sources.is_empty() {
                return;
            }
            // Dropping is the normal end of a periodic timer, and an abort is a request to drop everything.
            let lost_count = timers.iter().filter(|timer| !timer.is_periodic()).count();
            if lost_count > 0 && self.lanes.phase < Phase::Aborting {
                let stripe = self.get_index();
                let message =
                    format!("stripe {stripe} dropped {lost_count} timers or delayed tasks that had not fired");
                self.runner.core.reporter.error.report(&self.make_error(ErrorKind::Cancelled, message));
            }
            for timer in timers {
                self.drop_user_value(Some(timer));
            }
            for source in sources {
                self.drop_user_value(Some(source));
            }
        }
    }
}
