//! Executors on the caller's thread, under a virtual clock.
//!
//! A simulated executor is assembled like any other, but each of its threads is an *actor*, which a
//! [`SimulationScheduler`] steps. A handle is `Send` and a scheduler is not, so handles refer to their scheduler by a
//! [`SimulationId`], which is valid only on the scheduler's thread.

mod actor;
mod scheduler;

use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub(crate) use actor::{ActorSpec, StepChannel, StepOutcome, StepParameters};
pub(crate) use scheduler::{SimulationId, SimulationScheduler};

use crate::os::clock::{duration_to_ns, ns_to_instant};

/// Runs the executors that are built with [`Builder::simulated`](crate::Builder::simulated), on this thread and under
/// one virtual clock. The same program and seed give the same result in every process.
///
/// Tasks run only while the simulation is *driven*: by its methods, and by any wait, `await`, flush, shutdown or full
/// lane of those executors. A wait that can never end fails immediately with
/// [`ErrorKind::Deadlock`](crate::ErrorKind::Deadlock). Only [`advance`](Self::advance) and waits with a timeout
/// advance the clock.
///
/// A panic in a task, a timer or a hook is raised again in the call that was driving, so a failed assertion fails its
/// test. An executor that has an [`on_panic`](crate::Builder::on_panic) or a
/// [`panic_policy`](crate::Builder::panic_policy) handles its panics as it does on threads.
///
/// ```
/// use std::time::Duration;
/// use striped_executor::{Executor, Simulation};
///
/// let simulation = Simulation::new();
/// let orders = Executor::builder().simulated(&simulation).build_with(|_| "open")?;
/// orders.execute_after(7, Duration::from_secs(3600), |order| *order = "expired")?;
/// simulation.advance(Duration::from_secs(3599));
/// assert_eq!(orders.submit(7, |order| *order)?.wait()?, "open");
/// simulation.advance(Duration::from_secs(1));
/// assert_eq!(orders.submit(7, |order| *order)?.wait()?, "expired");
/// # anyhow::Ok(())
/// ```
pub struct Simulation {
    pub(crate) scheduler: Rc<SimulationScheduler>,
    started_at: Instant,
}

impl Simulation {
    /// Creates a simulation in which keyed tasks run in submission order, across all stripes and executors. Use it for
    /// backtests. Urgent tasks still run before the normal tasks of their stripe.
    pub fn new() -> Self {
        Self::from_optional_seed(None)
    }

    /// Creates a simulation in which `seed` selects one of the interleavings that threads could have. Use it to find
    /// ordering bugs. The messages of errors and panics include the seed.
    pub fn seeded(seed: u64) -> Self {
        Self::from_optional_seed(Some(seed))
    }

    fn from_optional_seed(seed: Option<u64>) -> Self {
        crate::metrics::reset_sampling();
        let scheduler = SimulationScheduler::new(seed);
        Self { started_at: ns_to_instant(scheduler.get_now_ns()), scheduler }
    }

    /// Runs tasks, and the timers that are due, until there are none.
    pub fn run_until_idle(&self) {
        self.scheduler.begin_drive();
        self.scheduler.raise_deferred_panic();
        while self.scheduler.step(&[]) {
            self.scheduler.raise_deferred_panic();
        }
    }

    /// Runs the queued tasks, and then advances the clock by `duration`. At each timer's deadline within that interval,
    /// it runs that timer and all the work that results from it.
    pub fn advance(&self, duration: Duration) {
        let end_ns = self.scheduler.get_now_ns().saturating_add(duration_to_ns(duration));
        self.run_until_idle();
        while self.scheduler.advance_time(end_ns) {
            self.run_until_idle();
        }
    }

    /// Returns the virtual time, as [`Context::now`](crate::Context::now) does. Only the differences between such times
    /// are reproducible.
    pub fn now(&self) -> Instant {
        ns_to_instant(self.scheduler.get_now_ns())
    }

    /// Returns the virtual time since the simulation was created.
    pub fn elapsed(&self) -> Duration {
        self.now() - self.started_at
    }
}

impl Default for Simulation {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Simulation {
    /// The simulation's executors can still be driven and shut down afterwards.
    fn drop(&mut self) {
        if let Some(seed) = self.scheduler.seed
            && std::thread::panicking()
        {
            eprintln!("to replay this failure, use `Simulation::seeded({seed})`");
        }
        self.scheduler.detach_owner();
        self.scheduler.raise_deferred_panic();
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Simulation")
            .field("seed", &self.scheduler.seed)
            .field("elapsed", &self.elapsed())
            .finish()
    }
}
