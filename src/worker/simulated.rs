//! A [`StripeWorker`] as an actor of a simulation: it runs the same rounds, a few at a time, and never parks.

use super::stripe_worker::{Step, StripeWorker};
use crate::simulation::{StepOutcome, StepParameters};

/// Rounds that run no task come in short series, unless an idle hook always finds work.
const MAX_ROUNDS_PER_STEP: usize = 4;

impl<S: 'static> StripeWorker<'_, S> {
    pub fn step_simulated(&mut self, parameters: StepParameters) -> StepOutcome {
        let counters = &self.pool.runner.worker.counters;
        let previous_finished_count = counters.count_finished();
        self.now = self.pool.runner.core.clock.now();
        if self.simulation_drive != parameters.drive_count {
            self.simulation_drive = parameters.drive_count;
            // The backoff after a panic would otherwise last until the driver advances the clock.
            self.stripe.source_poller.reset_backoff();
            self.stripe.idle_hook.reset_backoff();
        }
        for _ in 0..MAX_ROUNDS_PER_STEP {
            self.scheduler.set_task_limit(parameters.max_task_count);
            if let Some(offset) = parameters.lane_offset {
                for inbox in self.stripe.core.lanes.get_inboxes() {
                    inbox.set_round_robin_offset(offset);
                }
            }
            match self.step() {
                Step::Again if counters.count_finished() != previous_finished_count => {
                    let keyed_count = counters.count_dequeued_tasks() - self.unordered_task_count;
                    return StepOutcome::Worked { keyed_count };
                }
                Step::Again => {}
                Step::Park { .. } => {
                    let stripe = &self.stripe;
                    let until = if stripe.core.may_run_internal_tasks() {
                        stripe.core.timers.get_next_deadline()
                    } else {
                        None
                    };
                    return StepOutcome::Idle {
                        until,
                        has_periodic_work: stripe.has_periodic_work() || stripe.may_poll_sources(),
                    };
                }
                Step::Done => return StepOutcome::Done,
            }
        }
        StepOutcome::Again
    }
}
