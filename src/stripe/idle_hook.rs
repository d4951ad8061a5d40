//! Calls a stripe's `on_idle` hook.

use super::MAINTENANCE_PERIOD;
use super::core::StripeCore;
use super::pause::{InternalInput, Pause};
use super::state::State;
use crate::os::Ticks;
use crate::task::TaskName;

const IDLE_HOOK: &TaskName = &TaskName::new("the idle hook");

#[derive(Default)]
pub(crate) struct IdleHook {
    /// The end of the backoff after a panic. Without it, a hook that always panics would keep the worker from parking.
    backoff_until: Ticks,
    is_running: bool,
}

impl IdleHook {
    /// Calls the hook, if there is one and it may run. Returns whether it found work. A panic propagates.
    pub fn poll<S: 'static>(&mut self, core: &mut StripeCore<'_, S>, pause: &mut Pause, now: Ticks) -> bool {
        let Some(hook) = &core.lifecycle.hooks.idle else { return false };
        let clock = &core.runner.core.clock;
        if !core.may_run_internal_tasks()
            || pause.is_paused()
            || core.is_waiting_for_peers()
            || now < self.backoff_until
            || !pause.try_admit_input(InternalInput::IdleHook, now, clock)
        {
            return false;
        }
        let State::Healthy(state) = &mut core.state else { return false };
        // These values remain only if the hook panics.
        self.backoff_until = now + clock.duration_to_ticks(MAINTENANCE_PERIOD);
        self.is_running = true;
        let found_work = core.runner.meter.poll_hook(IDLE_HOOK, || hook(state));
        self.reset_backoff();
        self.is_running = false;
        found_work
    }

    pub fn reset_backoff(&mut self) {
        self.backoff_until = Ticks::ZERO;
    }

    /// After a panic: returns whether it came from the idle hook, and clears that flag.
    pub fn take_panic_flag(&mut self) -> bool {
        std::mem::take(&mut self.is_running)
    }
}
