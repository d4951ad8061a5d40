//! A helper's loop, which runs only unordered tasks.

use std::time::Duration;

use super::PoolRunner;
use crate::os::Ticks;
use crate::runtime::Core;
use crate::simulation::StepOutcome;
use crate::stripe::MAINTENANCE_PERIOD;
use crate::sync::{ParkMode, Signals};
use crate::wait::WakeSummary;

pub(crate) struct HelperWorker<'a> {
    pool: PoolRunner<'a>,
}

impl<'a> HelperWorker<'a> {
    /// Accounts for the task or hook that the helper's previous thread was running when it died, if any.
    pub fn new(pool: PoolRunner<'a>) -> Self {
        if let Some(interruption) = pool.runner.find_user_code_interruption(false) {
            pool.runner.report_interruption(&interruption);
        }
        Self { pool }
    }

    /// Returns when the helper has had no task for `keep_alive`, or the executor is closed and drained.
    pub fn run(&self, keep_alive: Duration) {
        let core = self.pool.runner.core;
        let clock = core.clock;
        let doorbell = &self.pool.runner.worker.doorbell;
        let counters = &self.pool.runner.worker.counters;
        let keep_alive = clock.duration_to_ticks(keep_alive);
        let mut last_busy_at = clock.now();
        let mut summary = WakeSummary { waiter_count: 1, ..WakeSummary::default() };
        loop {
            // A helper treats all signals alike.
            let is_signalled = doorbell.is_signalled() && doorbell.take_signals() != Signals::NONE;
            if is_signalled || summary.waiter_count > 0 {
                summary = core.pool_waiters.queue.wake_ready_waiters(core, true);
            }
            let warm_up_count = counters.warm_ups.get();
            if let Some(ended_at) = self.pool.run_next_task() {
                // Warm-up tasks do not keep a helper alive.
                if counters.warm_ups.get() == warm_up_count {
                    last_busy_at = ended_at;
                }
            } else if is_finished(core) {
                core.wake_draining_workers();
                return;
            } else if clock.now().saturating_sub(last_busy_at) >= keep_alive {
                return;
            } else {
                let retry_at = if summary.is_unfinished {
                    clock.now() + clock.duration_to_ticks(MAINTENANCE_PERIOD)
                } else {
                    Ticks::MAX
                };
                self.pool.park(retry_at.min(last_busy_at.saturating_add(keep_alive)), ParkMode::Normal);
            }
        }
    }

    /// Runs one round in a simulation, where a helper has no keep-alive time.
    pub fn step_simulated(&self) -> StepOutcome {
        let core = self.pool.runner.core;
        self.pool.runner.worker.doorbell.take_signals();
        core.pool_waiters.queue.wake_ready_waiters(core, true);
        if self.pool.run_next_task().is_some() {
            StepOutcome::Worked { keyed_count: 0 }
        } else if is_finished(core) {
            core.wake_draining_workers();
            StepOutcome::Done
        } else {
            StepOutcome::Idle { until: None, has_periodic_work: false }
        }
    }
}

fn is_finished(core: &Core) -> bool {
    core.is_closed() && core.pool.is_drained()
}
