//! The builder: its general settings, and the methods that build the executor.

mod alarms;
mod hooks;
mod placement;
mod unordered;
mod validation;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::assembly::assemble_executor;
use super::final_states::FinalStates;
use super::launch::ThreadSpec;
use super::{Context, Executor, SendContext};
use crate::config::{DEFAULT_LANE_BYTES, Idle, Order, Routing, Timing, WhenFull, WhenUnorderedFull};
use crate::error::{Error, ErrorKind, UserError};
use crate::monitor::{AlarmOptions, PeriodicJob};
use crate::os::clock::Clock;
use crate::placement::{CpuSelection, Intent, PlacementSpec, resolve_placement};
use crate::report::{Reporter, warn_once};
use crate::simulation::{Simulation, SimulationId, SimulationScheduler};
use crate::stripe::Hooks;
use crate::submit::{Handle, hash_key};

/// The number of items that a setter reads from an iterator. An infinite iterator is truncated to this length, and then
/// fails validation like any list that is too long.
const MAX_LIST_LENGTH: usize = 1 << 16;

/// Configures an [`Executor`] whose stripes have state of type `S`. The settings are validated when it is built.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder()
///     .name("books")
///     .stripes(2)
///     .stack_bytes(8 << 20)
///     .on_starvation(|alarm| eprintln!("{alarm}"))
///     .build_with(|_stripe| Vec::<u64>::with_capacity(1024))?;
/// assert_eq!(executor.stripe_count(), 2);
/// # anyhow::Ok(())
/// ```
#[must_use]
pub struct Builder<S = ()> {
    pub(super) name: String,
    pub(super) placement: PlacementSpec,
    /// An error from a setter. `build` returns it, so that every setter can be chained.
    pub(crate) deferred_error: Option<Error>,
    pub(super) lock_memory: bool,
    pub(super) huge_pages: bool,
    pub(super) lane_bytes: usize,
    pub(super) all_lanes_bytes: Option<usize>,
    pub(super) inside_bytes: usize,
    pub(super) delayed_bytes: Option<usize>,
    pub(super) timing: Timing,
    pub(super) order: Order,
    pub(super) idle: Idle,
    pub(super) starvation_threshold: Duration,
    pub(super) reporter: Reporter,
    pub(super) routing: Routing,
    /// The hash and the stripe index of each key that was passed to `dedicate`.
    pub(super) dedicated_keys: Vec<(u64, usize)>,
    pub(super) when_full: WhenFull,
    pub(super) when_unordered_full: Option<WhenUnorderedFull>,
    pub(super) unordered_capacity: usize,
    pub(super) stealing: bool,
    pub(super) reserved_stripes: Vec<usize>,
    pub(super) max_helpers: usize,
    pub(super) threads: ThreadSpec,
    pub(super) alarms: AlarmOptions,
    pub(crate) periodic_jobs: Vec<PeriodicJob>,
    pub(super) slowest_tasks: usize,
    #[cfg(feature = "recorder")]
    pub(crate) recorder_trigger: Option<Arc<crate::metrics::FreezeTrigger>>,
    pub(super) simulation: Option<SimulationId>,
    pub(super) hooks: Hooks<S>,
    pub(super) has_send_context: bool,
    pub(super) final_states: FinalStates<S>,
}

impl<S> Default for Builder<S> {
    fn default() -> Self {
        Self {
            name: "stripe".into(),
            placement: PlacementSpec {
                cpu_selection: CpuSelection::Automatic(None),
                intent: Intent::default(),
                producer_count: 0,
                lock_directory: None,
                is_strict: false,
            },
            deferred_error: None,
            lock_memory: false,
            huge_pages: false,
            lane_bytes: DEFAULT_LANE_BYTES,
            all_lanes_bytes: None,
            inside_bytes: 256 << 20,
            delayed_bytes: None,
            timing: Timing::default(),
            order: Order::default(),
            idle: Idle::default(),
            starvation_threshold: Duration::from_secs(10),
            reporter: Reporter::default(),
            routing: Routing::default(),
            dedicated_keys: Vec::new(),
            when_full: WhenFull::default(),
            when_unordered_full: None,
            unordered_capacity: 4096,
            stealing: true,
            reserved_stripes: Vec::new(),
            max_helpers: 0,
            threads: ThreadSpec {
                stack_bytes: None,
                start_hook: None,
                real_time_priority: None,
                min_helpers: 0,
                helper_keep_alive: Duration::from_secs(60),
            },
            alarms: AlarmOptions { first_reminder_after: Duration::from_secs(30), capture_stacks: false },
            periodic_jobs: Vec::new(),
            slowest_tasks: 0,
            #[cfg(feature = "recorder")]
            recorder_trigger: None,
            simulation: None,
            hooks: Hooks::default(),
            has_send_context: false,
            final_states: FinalStates::default(),
        }
    }
}

impl<S: 'static> Builder<S> {
    /// Sets the name that appears in errors, alarms and thread names. The default is `stripe`.
    ///
    /// Threads are named `NAME-0` for a stripe, `NAME-h0` for a helper, `NAME-monitor`, and `NAME-super` for the
    /// supervisor. `NAME` is truncated so that a thread name fits Linux's limit of 15 bytes.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets the maximum size of each lane, from 1,152 bytes to 1 GiB. The default is 128 KiB.
    pub fn lane_bytes(self, lane_bytes: usize) -> Self {
        Self { lane_bytes, ..self }
    }

    /// Limits the total memory of all the lanes to one stripe, excluding overflow. The stripe's urgent lanes have a
    /// separate limit of the same size. The default is 64 MiB, or the size of 64 lanes if that is larger.
    ///
    /// From three quarters of `limit`, lanes stop growing, and idle lanes release their memory. At `limit`, a lane that
    /// has no memory counts as full.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(1).all_lanes_bytes(4 << 20).inside_bytes(16 << 20).build()?;
    /// # anyhow::Ok(())
    /// ```
    pub fn all_lanes_bytes(self, limit: usize) -> Self {
        Self { all_lanes_bytes: Some(limit), ..self }
    }

    /// Limits the memory by which submits from stripes' tasks and hooks may overflow one stripe's lanes, or its
    /// unordered queue. The default is 256 MiB. A submit that exceeds the limit returns its task in an error, and
    /// raises an alarm.
    pub fn inside_bytes(self, inside_bytes: usize) -> Self {
        Self { inside_bytes, ..self }
    }

    /// Limits the memory of one stripe's pending [delayed tasks](crate::Handle::execute_after). Each task takes 96
    /// bytes, plus the size of its captures if that exceeds 56 bytes. The default is
    /// [`inside_bytes`](Self::inside_bytes), and at least 1 MiB.
    ///
    /// At `limit`, [`when_full`](Self::when_full) applies, except that a submit from a task is rejected instead of
    /// waiting.
    pub fn delayed_bytes(self, limit: usize) -> Self {
        Self { delayed_bytes: Some(limit), ..self }
    }

    /// Selects the tasks that are timed. The default is [`Timing::Every`].
    pub fn timing(self, timing: Timing) -> Self {
        Self { timing, ..self }
    }

    /// Sets whether order is preserved across producers. The default is [`Order::Submission`], which preserves it.
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Sets the strategy of an idle stripe. The default is [`Idle::Adaptive`], which spins during a live feed, and
    /// otherwise parks after 50 µs.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// Sets the method that maps a key to a stripe. The default is [`Routing::Hash`].
    pub fn routing(self, routing: Routing) -> Self {
        Self { routing, ..self }
    }

    /// Routes `key` to `stripe`. That stripe then receives only its dedicated keys, and no unordered tasks.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(2).dedicate("XBT/USD", 1).build()?;
    /// assert_eq!(executor.stripe_of("XBT/USD"), 1);
    /// assert!((0..100).all(|key| executor.stripe_of(key) == 0));
    /// # anyhow::Ok(())
    /// ```
    pub fn dedicate(mut self, key: impl std::hash::Hash, stripe: usize) -> Self {
        self.dedicated_keys.push((hash_key(&key), stripe));
        self
    }

    /// Sets the policy for a full queue. The default is [`WhenFull::Wait`].
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// Sets the stack size of stripes and helpers. The default is the standard library's.
    pub fn stack_bytes(mut self, stack_bytes: usize) -> Self {
        self.threads.stack_bytes = Some(stack_bytes);
        self
    }

    /// Moves the final states to the [`Executor`] as soon as the stripes exit.
    ///
    /// Without this setting, if a handle or a [`Group`](crate::Group) shuts the stripes down first, each thread sleeps
    /// and retains its state until the `Executor` is shut down or dropped.
    pub fn keep_states(self) -> Self
    where
        S: Send,
    {
        self.final_states.decide_to_keep();
        self
    }

    /// Makes each stripe record its `slowest_tasks` slowest timed tasks, at most 1,024, for
    /// [`Handle::slowest_tasks`](crate::Handle::slowest_tasks). It costs the stripe a few stores per task.
    ///
    /// Requires the `slowest` feature.
    #[cfg(feature = "slowest")]
    pub fn slowest_tasks(self, slowest_tasks: usize) -> Self {
        Self { slowest_tasks, ..self }
    }

    /// Runs the executor in `simulation` instead of on threads. A simulated executor has four stripes by default.
    /// `None` selects threads, so that one function can build a program for both modes.
    ///
    /// In a simulation, the settings for CPUs, memory pages, the idle strategy, alarms and interval logs have no
    /// effect, and there is at most one helper. Build the executor on the simulation's thread.
    pub fn simulated<'a>(self, simulation: impl Into<Option<&'a Simulation>>) -> Self {
        Self { simulation: simulation.into().map(|simulation| simulation.scheduler.id), ..self }
    }

    /// Builds the executor and starts its threads. `make_state` receives the stripe's index. It runs on each stripe's
    /// thread after that thread is pinned, so `S` need not be `Send`.
    ///
    /// # Errors
    /// Fails if a setting is invalid, a CPU is unavailable, a thread cannot start, or `make_state` panics. No thread is
    /// left running.
    pub fn build_with(self, make_state: impl Fn(usize) -> S + Send + Sync + 'static) -> Result<Executor<S>, Error> {
        self.build_executor(move |_, index| Ok(make_state(index)))
    }

    /// Like [`build_with`](Self::build_with), but `make_state` can fail.
    ///
    /// ```
    /// # use std::error::Error;
    /// # use striped_executor::{ErrorKind, Executor};
    /// let open_journal = |stripe| std::fs::File::open(format!("missing/journal-{stripe}"));
    /// let error = Executor::builder().stripes(1).try_build_with(open_journal).unwrap_err();
    /// assert_eq!((error.kind(), error.stripe()), (ErrorKind::HookFailed, Some(0)));
    /// assert!(error.source().is_some_and(|source| source.is::<std::io::Error>()));
    /// ```
    ///
    /// # Errors
    /// An error from `make_state` is the source of an [`ErrorKind::HookFailed`]. If `make_state` fails later, during a
    /// restart, its stripe stops.
    pub fn try_build_with<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        self,
        make_state: impl Fn(usize) -> Result<S, E> + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        self.build_executor(move |_, index| make_state(index).map_err(E::into))
    }

    /// Like [`build_with`](Self::build_with), but `make_state` receives its stripe's [`Context`]. Timers and sources
    /// are dropped with the state for which they were registered.
    ///
    /// With `Executor::builder::<S>()`, this closure and the hooks need no type annotations.
    pub fn build_with_context(
        self,
        make_state: impl Fn(Context<S>) -> S + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        self.build_executor(move |handle, index| Ok(make_state(Context::new(handle, index))))
    }

    /// Like [`build_with_context`](Self::build_with_context), for a state that must be `Send`.
    pub fn build_with_send_context(
        self,
        make_state: impl Fn(SendContext<S>) -> S + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        let builder = Self { has_send_context: true, ..self };
        builder.build_executor(move |handle, index| Ok(make_state(SendContext::new(handle, index))))
    }

    fn build_executor(
        self,
        make_state: impl Fn(&Handle<S>, usize) -> Result<S, UserError> + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        self.validate_settings()?;
        match self.simulation {
            Some(simulation) => self.build_simulated(simulation, make_state),
            None => self.build_threaded(make_state),
        }
    }

    fn build_simulated(
        mut self,
        simulation: SimulationId,
        make_state: impl Fn(&Handle<S>, usize) -> Result<S, UserError> + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        let scheduler = SimulationScheduler::enter(simulation).ok_or(ErrorKind::WrongThread)?;
        let placement = self.placement.resolve_simulated()?;
        if scheduler.seed.is_none() {
            // An unseeded simulation runs tasks in submission order, even across lanes.
            self.order = Order::Submission;
        }
        self.huge_pages = false;

        let (handle, launcher) = assemble_executor(self, placement, scheduler.get_clock(), make_state)?;
        let final_states = Arc::clone(&launcher.final_states);
        launcher.start_actors(&scheduler)?;
        Ok(Executor { handle, final_states, observer_threads: Some(Vec::new()) })
    }

    fn build_threaded(
        mut self,
        make_state: impl Fn(&Handle<S>, usize) -> Result<S, UserError> + Send + Sync + 'static,
    ) -> Result<Executor<S>, Error> {
        let placement = resolve_placement(&self.placement, self.idle)?;
        self.prepare_memory()?;
        for warning in &placement.warnings {
            warn_once(format!("{}: {warning}", self.name));
        }
        let alarms = self.alarms;
        let periodic_jobs = std::mem::take(&mut self.periodic_jobs);

        let (handle, launcher) = assemble_executor(self, placement, Clock::get().recheck_trust(), make_state)?;
        let final_states = Arc::clone(&launcher.final_states);
        let observer_threads = launcher.start_threads(alarms, periodic_jobs)?;
        Ok(Executor { handle, final_states, observer_threads: Some(observer_threads) })
    }
}

impl Builder<()> {
    /// Builds an executor whose stripes have no state. See [`build_with`](Self::build_with).
    pub fn build(self) -> Result<Executor<()>, Error> {
        self.keep_states().build_with(|_| ())
    }
}

impl<S> fmt::Debug for Builder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).field("placement", &self.placement).finish_non_exhaustive()
    }
}
