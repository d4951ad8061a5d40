//! A wait in a simulation. Instead of blocking, the caller runs the actors until its condition holds.

use std::task::Waker;
use std::time::Duration;

use super::{WaitStrategy, get_current_worker_id};
use crate::error::ErrorKind;
use crate::os::clock::duration_to_ns;
use crate::simulation::{SimulationId, SimulationScheduler};
use crate::wait::{Blockers, GraphWaiter};

/// Tasks take no virtual time, so a wait during endless work would never time out. Instead, it times out after one
/// consecutive step for each microsecond of its timeout, within these limits.
const MIN_TIMEOUT_STEPS: u128 = 100_000;
const MAX_TIMEOUT_STEPS: u128 = 10_000_000;

/// While the actors are busy, the wait passes a waker to one poll in this many.
const STEPS_PER_WAKER_POLL: u64 = 256;

impl WaitStrategy {
    /// Must be called after a rejected submit or an unsuccessful poll. The caller may be in a retry loop, and on
    /// threads the stripes would make progress meanwhile.
    #[inline]
    pub fn yield_to_simulation(&self) {
        if let Some(scheduler) = self.simulation.and_then(SimulationScheduler::enter) {
            let is_task = get_current_worker_id().is_some();
            scheduler.yield_step(is_task);
            self.raise_deferred_panic();
        }
    }

    /// In a simulation, raises a panic that no handler handled. It does nothing inside a task, because the panic would
    /// only be caught again, even if that task is running on its caller.
    pub fn raise_deferred_panic(&self) {
        if let Some(simulation) = self.simulation
            && get_current_worker_id().is_none()
            && let Some(scheduler) = SimulationScheduler::find(simulation)
        {
            scheduler.raise_deferred_panic();
        }
    }

    /// The loop of [`Self::block_until`] in a simulation.
    #[cold]
    pub(super) fn drive_simulation<T>(
        self,
        simulation: SimulationId,
        poll: &mut dyn FnMut(Option<&Waker>) -> Option<T>,
        get_blockers: &dyn Fn() -> Blockers,
    ) -> Result<T, ErrorKind> {
        let scheduler = SimulationScheduler::enter(simulation).ok_or(ErrorKind::WrongThread)?;
        let mut wait = SimulatedWait::new(&self, &scheduler, get_blockers);
        scheduler.begin_drive();
        loop {
            let has_stepped = wait.step_scheduler();
            self.raise_deferred_panic();
            // Some waits end only after they have registered with the stripe. On threads they would, however busy it
            // is.
            let passes_waker = !has_stepped || (wait.busy_step_count + 1).is_multiple_of(STEPS_PER_WAKER_POLL);
            if let Some(value) = poll(passes_waker.then(Waker::noop)) {
                return Ok(value);
            }
            if has_stepped {
                wait.record_busy_step()?;
            } else {
                wait.handle_stall()?;
            }
        }
    }
}

/// The state of one simulated wait. A *stall* is an iteration in which no actor could run, or the actors were
/// livelocked.
struct SimulatedWait<'a> {
    scheduler: &'a SimulationScheduler,
    get_blockers: &'a dyn Fn() -> Blockers,
    /// `None` if the caller is not a worker.
    graph_waiter: Option<GraphWaiter<'static>>,
    /// The virtual time at which the wait times out.
    deadline_ns: Option<u64>,
    /// The limit of `busy_step_count`, and of `suspended_step_count`.
    max_step_count: u64,
    /// The number of steps since the latest stall.
    busy_step_count: u64,
    /// The number of steps that the wait has given to suspended actors.
    suspended_step_count: u64,
    /// The scheduler's `progress_count` at the latest stall, or at the start of the wait.
    last_progress_count: u64,
    /// The number of consecutive stalls that found `last_progress_count` unchanged.
    stall_count: usize,
    /// While `stall_count` is below this, a stall only wakes the actors.
    max_stall_count: usize,
}

impl<'a> SimulatedWait<'a> {
    fn new(
        strategy: &WaitStrategy,
        scheduler: &'a SimulationScheduler,
        get_blockers: &'a dyn Fn() -> Blockers,
    ) -> Self {
        let convert_to_steps =
            |timeout: Duration| timeout.as_micros().clamp(MIN_TIMEOUT_STEPS, MAX_TIMEOUT_STEPS) as u64;
        Self {
            scheduler,
            get_blockers,
            graph_waiter: strategy.make_graph_waiter(),
            deadline_ns: strategy
                .timeout
                .and_then(|timeout| scheduler.get_now_ns().checked_add(duration_to_ns(timeout))),
            max_step_count: strategy.timeout.map_or(u64::MAX, convert_to_steps),
            busy_step_count: 0,
            suspended_step_count: 0,
            last_progress_count: scheduler.progress_count.get(),
            stall_count: 0,
            // Detecting quiescence takes a few polls of each stripe, during which no task runs.
            max_stall_count: 4 * scheduler.count_actors() + 8,
        }
    }

    /// Runs one step. A worker prefers the actors that it is waiting for. Returns false for a stall.
    fn step_scheduler(&self) -> bool {
        let preferred_workers = if self.graph_waiter.is_some() { (self.get_blockers)().concat() } else { Vec::new() };
        self.scheduler.step(&preferred_workers) && !self.scheduler.is_livelocked()
    }

    fn record_busy_step(&mut self) -> Result<(), ErrorKind> {
        if self.busy_step_count >= self.max_step_count {
            return Err(ErrorKind::Timeout);
        }
        self.busy_step_count += 1;
        Ok(())
    }

    /// Tries to make progress possible by waking the actors, then by running a suspended actor, and finally by
    /// advancing the clock. Returns an error if the wait cannot succeed.
    fn handle_stall(&mut self) -> Result<(), ErrorKind> {
        self.busy_step_count = 0;
        let progress_count = self.scheduler.progress_count.get();
        if progress_count == self.last_progress_count {
            self.stall_count += 1;
        } else {
            self.last_progress_count = progress_count;
            self.stall_count = 0;
        }

        let get_blockers = self.get_blockers;
        if let Some(graph_waiter) = &mut self.graph_waiter
            && graph_waiter.is_deadlocked(get_blockers())
        {
            return Err(ErrorKind::Deadlock);
        }
        if self.stall_count < self.max_stall_count {
            self.scheduler.wake_all();
            return Ok(());
        }
        if self.suspended_step_count < self.max_step_count && self.scheduler.step_suspended(|| get_blockers().concat())
        {
            self.suspended_step_count += 1;
            return Ok(());
        }
        // Only a wait with a timeout may advance the clock.
        let deadline_ns = self.deadline_ns.ok_or(ErrorKind::Deadlock)?;
        let has_reached_timer = self.scheduler.advance_time(deadline_ns);
        if has_reached_timer { Ok(()) } else { Err(ErrorKind::Timeout) }
    }
}
