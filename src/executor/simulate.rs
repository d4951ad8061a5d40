//! Starts an executor in a simulation, with an actor instead of each thread. A simulated executor has no monitor, so it
//! raises no alarms.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::launch::WorkerLauncher;
use crate::error::Error;
use crate::lane::ThreadLanes;
use crate::runtime::{Core, SimulatedRole, TaskRunner};
use crate::simulation::{ActorSpec, SimulationScheduler, StepChannel, StepOutcome};
use crate::sync::Doorbell;
use crate::warm_up;
use crate::worker::{HelperWorker, PoolRunner, StripeWorker};

/// The values that a worker on a real thread has in thread-local storage.
struct ActorLocals {
    role: SimulatedRole,
    lanes: ThreadLanes,
}

impl ActorLocals {
    /// Runs `step` with these values installed as the current thread's.
    fn run_step<R>(&mut self, step: impl FnOnce() -> R) -> R {
        self.swap_with_thread();
        // The thread that drives the simulation may be warming up.
        let result = warm_up::run_in_mode(false, step);
        self.swap_with_thread();
        result
    }

    fn swap_with_thread(&mut self) {
        self.role.swap();
        self.lanes.swap_with_current_thread();
    }
}

impl<S: 'static> WorkerLauncher<S> {
    /// Adds the actors of the workers and the supervisor to `scheduler`. After an error, every stripe has exited.
    pub fn start_actors(self, scheduler: &SimulationScheduler) -> Result<(), Error> {
        let launcher = Rc::new(self);
        let start_error = Rc::new(Cell::new(None));
        let core = &launcher.core;
        let abort: Rc<dyn Fn()> = {
            let core = Arc::clone(core);
            let final_states = Arc::clone(&launcher.final_states);
            Rc::new(move || {
                final_states.decide_to_drop();
                core.abort();
            })
        };

        let mut actors = Vec::new();
        for index in 0..count_worker_actors(core) {
            let worker = &core.workers[index];
            let channel = Rc::<StepChannel>::default();
            let body =
                Box::pin(Rc::clone(&launcher).run_worker_actor(index, Rc::clone(&channel), Rc::clone(&start_error)));
            let is_signalled = make_signal_check(&worker.doorbell);
            actors.push(ActorSpec {
                worker_id: Some(worker.id),
                channel,
                body,
                is_signalled,
                abort: Rc::clone(&abort),
            });
        }
        let channel = Rc::<StepChannel>::default();
        let body = Box::pin(run_supervisor_actor(Arc::clone(core), Rc::clone(&channel)));
        let is_signalled = make_signal_check(&core.supervisor_doorbell);
        actors.push(ActorSpec { worker_id: None, channel, body, is_signalled, abort });
        scheduler.add_actors(actors);

        let Some(error) = start_error.take() else { return Ok(()) };
        launcher.final_states.decide_to_drop();
        core.begin_draining();
        super::control::wait_terminated(core, None)?;
        Err(error)
    }

    /// The body of the actor of worker `index`. `start_error` receives the first error of any worker's startup.
    async fn run_worker_actor(
        self: Rc<Self>,
        index: usize,
        channel: Rc<StepChannel>,
        start_error: Rc<Cell<Option<Error>>>,
    ) {
        let status = &self.core.workers[index];
        status.set_exited(false);
        let allocation_outcome = self.allocate_histograms(index);
        let runner = TaskRunner::new(&self.core, index);
        let mut locals =
            ActorLocals { role: SimulatedRole::new(Rc::clone(&runner.context)), lanes: ThreadLanes::default() };
        let prepare_worker = || allocation_outcome.and_then(|()| self.run_start_hook(index));
        let record_error = |error| start_error.set(start_error.take().or(Some(error)));
        if let Some(mut lanes) = self.stripe_lanes.get(index).and_then(|cell| cell.try_lock()) {
            let mut worker = StripeWorker::new(PoolRunner::new(runner), &mut lanes, &self.lifecycle);
            let is_replacement = false;
            if let Err(error) = locals.run_step(|| worker.stripe.core.start(is_replacement, prepare_worker)) {
                record_error(error);
            }
            channel.run_steps(|choice| locals.run_step(|| worker.step_simulated(choice))).await;
            let state = locals.run_step(|| self.finish_stripe(&mut worker, index));
            let can_dispose_of_state = || {
                // A pending signal would keep the actor runnable.
                status.doorbell.take_signals();
                state.is_none() || self.final_states.is_decided()
            };
            channel.idle_until(can_dispose_of_state).await;
            locals.run_step(|| self.dispose_of_state(worker, index, state));
        } else {
            let helper = HelperWorker::new(PoolRunner::new(runner));
            if let Err(error) = locals.run_step(prepare_worker) {
                record_error(error);
            }
            channel.run_steps(|_| locals.run_step(|| helper.step_simulated())).await;
        }
        self.mark_exited(index);
    }
}

/// Returns the number of stripes, plus one if the executor has any helpers.
fn count_worker_actors(core: &Core) -> usize {
    core.workers.len().min(core.stripes.len() + 1)
}

/// Finishes the actors of an executor that has terminated. It does nothing outside a simulation.
pub(super) fn finish_simulated_actors(core: &Core) {
    if let Some(scheduler) = core.wait_strategy.simulation.and_then(SimulationScheduler::enter) {
        scheduler.finish_actors(core.first_actor..core.first_actor + count_worker_actors(core) + 1);
    }
}

fn make_signal_check(doorbell: &Arc<Doorbell>) -> Box<dyn Fn() -> bool> {
    let doorbell = Arc::clone(doorbell);
    Box::new(move || doorbell.is_signalled())
}

/// The simulated supervisor only completes a shutdown, because a simulation has no thread deaths and no CPU contention.
async fn run_supervisor_actor(core: Arc<Core>, channel: Rc<StepChannel>) {
    let mut quiescence = None;
    let waker = core.supervisor_doorbell.make_waker();
    let step = |_| {
        core.supervisor_doorbell.take_signals();
        core.poll_shutdown(&mut quiescence, Some(&waker));
        if core.is_closed() { StepOutcome::Done } else { StepOutcome::Idle { until: None, has_periodic_work: false } }
    };
    channel.run_steps(step).await;
}
