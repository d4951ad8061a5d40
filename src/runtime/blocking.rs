//! How a thread waits for a stripe: it spins, then yields, and then sleeps until it is woken.
//!
//! The condition is polled like a future. Before it sleeps, the thread passes no waker, so a short wait costs the
//! stripe nothing. A thread that is itself a worker also wakes each millisecond, to check the wait graph for a cycle.
//!
//! `simulated_wait` replaces all this in a simulation.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::{Parker, Unparker};

use super::{get_current_worker, get_current_worker_id};
use crate::error::ErrorKind;
use crate::os::clock::ns_to_instant;
use crate::os::fork;
use crate::simulation::{SimulationId, SimulationScheduler};
use crate::wait::{Blockers, GraphWaiter, WaitGraph, WaitKind};

/// The time, from the start of a wait, at which it stops spinning.
const SPIN_LIMIT: Duration = Duration::from_micros(10);
/// The time, from the start of a wait, at which it stops yielding.
const YIELD_LIMIT: Duration = Duration::from_micros(200);
const MAX_DEADLOCK_CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// The interval between the polls of [`WaitStrategy::sleep_until`].
const SLEEP_POLL_INTERVAL: Duration = Duration::from_micros(250);

/// The number of polls between two readings of the clock, in [`WaitStage::EagerSpin`].
const EAGER_POLLS_PER_CLOCK_READ: u32 = 256;
/// The maximum number of spin-loop hints between two polls, in [`WaitStage::BackoffSpin`].
const MAX_SPINS_PER_POLL: u32 = 8;

/// What a waiting thread does between two polls.
enum WaitStage {
    /// For a value whose cache line no other thread is using.
    EagerSpin,
    /// For a value whose cache line the stripe is still writing.
    BackoffSpin,
    Yield,
    Sleep,
}

/// The parameters of a blocking wait.
#[derive(Clone, Copy)]
pub(crate) struct WaitStrategy {
    pub(super) timeout: Option<Duration>,
    /// The awaited thread can run while this one spins.
    may_spin: bool,
    polls_eagerly: bool,
    fork_generation: u32,
    /// A wait for a simulated executor drives this simulation instead of blocking.
    pub simulation: Option<SimulationId>,
}

impl WaitStrategy {
    pub fn new(may_spin: bool, simulation: Option<SimulationId>) -> Self {
        Self { timeout: None, may_spin, polls_eagerly: false, fork_generation: fork::get_generation(), simulation }
    }

    pub fn with_timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// For a poll that takes no cache line from the awaited thread.
    pub fn with_eager_polling(self) -> Self {
        Self { polls_eagerly: true, ..self }
    }

    /// Returns the current time on the clock that measures the timeout, which is virtual in a simulation.
    pub fn now(&self) -> Instant {
        match self.simulation.and_then(SimulationScheduler::enter) {
            Some(scheduler) => ns_to_instant(scheduler.get_now_ns()),
            None => Instant::now(),
        }
    }

    /// Returns this strategy with its timeout reduced by the time since `started_at`.
    pub fn subtract_elapsed_time(self, started_at: Instant) -> Self {
        self.with_timeout(self.timeout.map(|timeout| timeout.saturating_sub(self.now() - started_at)))
    }

    /// Returns whether this process is a forked child, in which the awaited threads do not exist.
    pub fn is_forked(&self) -> bool {
        self.fork_generation != fork::get_generation()
    }

    /// Calls `poll` on `awaited` until it returns a value. If `poll` gets a waker and returns `None`, it must arrange
    /// for that waker to be woken. `get_blockers` returns the workers that must make progress for the wait to end.
    #[inline(always)]
    pub fn block_until<A, T>(
        self,
        awaited: &mut A,
        mut poll: impl FnMut(&mut A, Option<&Waker>) -> Option<T>,
        get_blockers: impl Fn(&A) -> Blockers,
    ) -> Result<T, ErrorKind> {
        if self.is_forked() {
            return Err(ErrorKind::Forked);
        }
        if let Some(value) = poll(awaited, None) {
            return Ok(value);
        }
        if let Some(simulation) = self.simulation {
            let awaited = RefCell::new(awaited);
            let mut poll = |waker: Option<&Waker>| poll(&mut awaited.borrow_mut(), waker);
            return self.drive_simulation(simulation, &mut poll, &|| get_blockers(&awaited.borrow()));
        }
        self.block_thread(awaited, poll, get_blockers)
    }

    /// The loop of [`Self::block_until`] outside a simulation.
    #[inline(always)]
    fn block_thread<A, T>(
        self,
        awaited: &mut A,
        mut poll: impl FnMut(&mut A, Option<&Waker>) -> Option<T>,
        get_blockers: impl Fn(&A) -> Blockers,
    ) -> Result<T, ErrorKind> {
        #[cfg(feature = "recorder")]
        let _recorded_wait = super::recorded_wait::RecordedWait::begin();
        let started_at = Instant::now();
        let mut spin_count = 1;
        let mut sleeper = None;
        loop {
            let elapsed = started_at.elapsed();
            let remaining = self.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(elapsed));
            if remaining.is_zero() {
                return Err(ErrorKind::Timeout);
            }
            match self.choose_stage(elapsed) {
                WaitStage::EagerSpin => {
                    if let Some(value) = (0..EAGER_POLLS_PER_CLOCK_READ).find_map(|_| poll(awaited, None)) {
                        return Ok(value);
                    }
                }
                WaitStage::BackoffSpin => {
                    spin_count = (spin_count * 2).min(MAX_SPINS_PER_POLL);
                    for _ in 0..spin_count {
                        std::hint::spin_loop();
                    }
                }
                WaitStage::Yield => std::thread::yield_now(),
                WaitStage::Sleep => {
                    let sleeper = sleeper.get_or_insert_with(|| Sleeper::new(self.make_graph_waiter()));
                    if let Some(value) = poll(awaited, Some(&sleeper.waker)) {
                        return Ok(value);
                    }
                    sleeper.park(elapsed, remaining, || get_blockers(awaited))?;
                }
            }
            if let Some(value) = poll(awaited, None) {
                return Ok(value);
            }
        }
    }

    #[inline(always)]
    fn choose_stage(&self, elapsed: Duration) -> WaitStage {
        if self.may_spin && elapsed < SPIN_LIMIT {
            if self.polls_eagerly { WaitStage::EagerSpin } else { WaitStage::BackoffSpin }
        } else if elapsed < YIELD_LIMIT {
            WaitStage::Yield
        } else {
            WaitStage::Sleep
        }
    }

    /// Returns the calling thread's edge for the wait graph, or `None` if that thread is not a worker.
    pub(super) fn make_graph_waiter(&self) -> Option<GraphWaiter<'static>> {
        let kind = if self.timeout.is_some() { WaitKind::Timed } else { WaitKind::Unbounded };
        let blocker_cell = get_current_worker().map(|context| Arc::clone(&context.get_worker().blocker));
        Some(GraphWaiter::new(WaitGraph::get_global(), get_current_worker_id()?, kind, blocker_cell))
    }

    /// The async form of [`Self::block_until`], with no timeout. It can fail only in a simulation, which it drives.
    pub async fn await_ready<T>(self, mut poll: impl FnMut(Option<&Waker>) -> Option<T>) -> Result<T, ErrorKind> {
        if self.simulation.is_some() {
            return self.block_until(&mut (), |(), waker| poll(waker), |()| Blockers::new());
        }
        Ok(std::future::poll_fn(|context| poll(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)).await)
    }

    /// Waits for a `condition` that wakes no waker and depends on no worker, by polling it periodically.
    pub fn sleep_until(self, condition: impl Fn() -> bool) -> Result<(), ErrorKind> {
        let poll = |(): &mut (), waker: Option<&Waker>| {
            if let Some(waker) = waker {
                std::thread::sleep(SLEEP_POLL_INTERVAL);
                waker.wake_by_ref();
            }
            condition().then_some(())
        };
        self.block_until(&mut (), poll, |()| Blockers::new())
    }
}

/// The state of a wait that has reached [`WaitStage::Sleep`].
struct Sleeper {
    /// `None` if the thread is not a worker.
    graph_waiter: Option<GraphWaiter<'static>>,
    /// The wait does not use the thread's own park token, which belongs to the caller.
    parker: Parker,
    /// Unparks `parker`.
    waker: Waker,
}

impl Sleeper {
    #[cold]
    fn new(graph_waiter: Option<GraphWaiter<'static>>) -> Self {
        let parker = Parker::new();
        let waker = Waker::from(Arc::new(UnparkWaker(parker.unparker().clone())));
        Self { graph_waiter, parker, waker }
    }

    /// Parks for at most `remaining`. A worker first checks for a deadlock, and parks only until its next check.
    fn park(
        &mut self,
        elapsed: Duration,
        remaining: Duration,
        get_blockers: impl FnOnce() -> Blockers,
    ) -> Result<(), ErrorKind> {
        let mut timeout = remaining;
        if let Some(graph_waiter) = &mut self.graph_waiter {
            if graph_waiter.is_deadlocked(get_blockers()) {
                return Err(ErrorKind::Deadlock);
            }
            timeout = (elapsed / 8).min(MAX_DEADLOCK_CHECK_INTERVAL).min(remaining);
        }
        self.parker.park_timeout(timeout);
        Ok(())
    }
}

struct UnparkWaker(Unparker);

impl Wake for UnparkWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
