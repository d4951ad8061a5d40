//! A timestamp that is propagated through the stages of a pipeline.

use std::time::Duration;

use super::get_current_worker;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::simulation::SimulationScheduler;
use crate::warm_up::is_warming_up;

/// The time at which a unit of work entered a pipeline. Capture it in each stage's closure, across stripes and
/// executors, and have the last stage [`record`](Self::record) it.
///
/// ```
/// use striped_executor::{Executor, Origin};
///
/// let books = Executor::builder().stripes(1).build()?;
/// let gateway = Executor::builder().stripes(1).build()?;
/// let next_stage = gateway.handle();
/// books.execute("XBT/CHF", move |_| {
///     let origin = Origin::of_task();
///     next_stage.execute("venue", move |_| _ = origin.record()).unwrap();
/// })?;
/// books.flush()?;
/// gateway.flush()?;
/// assert_eq!(gateway.latency().end_to_end.len(), 1);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// Zero if the time is unknown. `SIMULATED_BIT` is set if it came from a simulation's clock.
    ticks: u64,
}

/// No clock's tick count is large enough to set this bit.
const SIMULATED_BIT: u64 = 1 << 63;

impl Origin {
    /// Returns the current time.
    #[inline]
    pub fn now() -> Self {
        let clock = SimulationScheduler::current().map_or_else(Clock::get, |scheduler| scheduler.get_clock());
        Self::from_ticks(clock.now(), &clock)
    }

    /// `ticks` is a reading of `clock`, or zero for an unknown time.
    #[inline]
    fn from_ticks(Ticks(ticks): Ticks, clock: &Clock) -> Self {
        Self { ticks: if ticks != 0 && clock.is_simulated() { ticks | SIMULATED_BIT } else { ticks } }
    }

    /// Returns the time at which the running task was submitted, without reading the clock. In a timer it returns the
    /// deadline, and in a [`Latest`](crate::Latest)'s delivery the time at which the delivered value was published.
    /// Anywhere else, it returns the current time.
    ///
    /// In a task that is not [timed](crate::Timing), the result is [unknown](Self::is_known).
    #[inline]
    pub fn of_task() -> Self {
        let Some(context) = get_current_worker() else { return Self::now() };
        let counters = &context.get_worker().counters;
        let clock = &context.core.clock;
        let ticks = match context.origin_ticks.get() {
            Some(ticks) => ticks,
            None if counters.started_at.get() != Ticks::ZERO => counters.submitted_at.get(),
            None if counters.is_in_hook() => clock.now(),
            None => Ticks::ZERO,
        };
        Self::from_ticks(ticks, clock)
    }

    /// Returns false for the origin of a task that was not timed. Such an origin sorts before every other, and its
    /// [`elapsed`](Self::elapsed) time is `Duration::MAX`, so it never appears recent.
    #[inline]
    pub fn is_known(self) -> bool {
        self.ticks != 0
    }

    /// Returns the time since this origin. Returns `Duration::MAX` if the origin is unknown, or if it came from a
    /// simulation and the calling thread has none.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::Origin;
    /// let received = Origin::now();
    /// std::thread::sleep(Duration::from_millis(2));
    /// assert!(received.elapsed() > Duration::from_millis(1));
    /// ```
    #[inline]
    pub fn elapsed(self) -> Duration {
        self.try_elapsed().unwrap_or(Duration::MAX)
    }

    #[inline]
    fn try_elapsed(self) -> Option<Duration> {
        let clock =
            if self.ticks & SIMULATED_BIT == 0 { Clock::get() } else { SimulationScheduler::current()?.get_clock() };
        self.is_known().then(|| clock.duration_between(Ticks(self.ticks & !SIMULATED_BIT), clock.now()))
    }

    /// Adds the time since this origin to the calling stripe's [`Latency::end_to_end`](crate::Latency::end_to_end). The
    /// first call on a stripe allocates the histogram. Returns false, and records nothing, if the calling thread is not
    /// a worker, timing is off, the origin is unknown, or the task is a warm-up task.
    #[inline]
    pub fn record(self) -> bool {
        let Some(context) = get_current_worker().filter(|_| !is_warming_up()) else { return false };
        let Some(elapsed) = self.try_elapsed() else { return false };
        let worker = context.get_worker();
        let Some(histograms) = worker.histograms.get() else { return false };
        let Some(histogram) = histograms.end_to_end.get_or_allocate(worker.placement.node) else { return false };
        histogram.record(elapsed.as_nanos() as u64);
        true
    }
}
