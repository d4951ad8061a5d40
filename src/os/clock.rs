//! The process-wide clock: the processor's time-stamp counter if the kernel trusts it, and otherwise `Instant`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::{Ticks, counter};

/// The value of `Clock::tick_ns_q32` for a clock whose ticks are nanoseconds.
const ONE_NS_Q32: u64 = 1 << 32;

#[derive(Clone, Copy, Debug)]
enum ClockSource {
    /// The processor's time-stamp counter.
    Counter,
    /// Nanoseconds since the given instant.
    Instant(Instant),
    /// The virtual time of a simulation, in nanoseconds.
    Simulated(&'static AtomicU64),
    /// Nanoseconds that a test sets.
    #[cfg(test)]
    Manual(&'static AtomicU64),
}

/// A source of ticks. Every copy reads the same time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    source: ClockSource,
    /// The length of a tick in nanoseconds, as a fixed-point number with 32 fractional bits.
    tick_ns_q32: u64,
    can_order_events: bool,
}

impl Clock {
    pub fn get() -> Self {
        static CLOCK: OnceLock<Clock> = OnceLock::new();
        *CLOCK.get_or_init(|| {
            if counter::is_trusted()
                && let Some(clock) = Self::calibrate_counter()
            {
                return clock;
            }
            Self::from_ns_source(ClockSource::Instant(Instant::now()))
        })
    }

    fn from_ns_source(source: ClockSource) -> Self {
        Self { source, tick_ns_q32: ONE_NS_Q32, can_order_events: false }
    }

    /// Measures the counter's frequency against `Instant`. Returns `None` if the measurement is unusable.
    fn calibrate_counter() -> Option<Self> {
        let (start_ticks, start) = read_counter_and_instant()?;
        std::thread::sleep(Duration::from_millis(4));
        let (end_ticks, end) = read_counter_and_instant()?;
        let elapsed_ticks = u128::from(end_ticks.checked_sub(start_ticks)?);
        let elapsed_ns_q32 = (end - start).as_nanos() << 32;
        let tick_ns_q32 = elapsed_ns_q32.checked_div(elapsed_ticks)?.try_into().ok()?;
        let clock = Self { source: ClockSource::Counter, tick_ns_q32, can_order_events: false };
        let orders_events = counter::CAN_ORDER_EVENTS && (0..4096).all(|_| clock.ordered_now() < clock.ordered_now());
        Some(Self { can_order_events: orders_events, ..clock })
    }

    /// Returns a copy of the clock, which no longer orders events if the kernel has switched to another clocksource.
    pub fn recheck_trust(self) -> Self {
        Self { can_order_events: self.can_order_events && !counter::is_other_clocksource_active(), ..self }
    }

    /// Returns a clock and its time in nanoseconds, which advances only when the caller changes it.
    #[cfg(test)]
    pub fn new_manual() -> (Self, &'static AtomicU64) {
        static MANUAL_TIMES: LazyLock<boxcar::Vec<AtomicU64>> = LazyLock::new(boxcar::Vec::new);
        let index = MANUAL_TIMES.push(AtomicU64::new(1));
        let ticks = &MANUAL_TIMES[index];
        (Self::from_ns_source(ClockSource::Manual(ticks)), ticks)
    }

    /// Spins until `delay_ns` after `start`, or until `is_interrupted` returns `true`, and returns the current time. A
    /// virtual clock returns immediately.
    pub fn spin_for(&self, start: Ticks, delay_ns: u64, is_interrupted: impl Fn() -> bool) -> Ticks {
        loop {
            let now = self.now();
            if self.ns_between(start, now) >= delay_ns || self.is_virtual() || is_interrupted() {
                return now;
            }
            std::hint::spin_loop();
        }
    }

    /// Returns whether the time advances only when a simulation or a test sets it.
    #[inline(always)]
    pub fn is_virtual(&self) -> bool {
        !matches!(self.source, ClockSource::Counter | ClockSource::Instant(_))
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self.source, ClockSource::Simulated(_))
    }

    /// Returns the current time in nanoseconds, on the scale of [`instant_to_ns`].
    #[inline]
    pub fn now_ns(&self) -> u64 {
        if self.is_virtual() { self.now().0 } else { instant_to_ns(Instant::now()) }
    }

    #[inline(always)]
    pub fn is_counter(&self) -> bool {
        matches!(self.source, ClockSource::Counter)
    }

    /// Returns a copy whose source is a compile-time constant, so that `now` has no branch. Requires `is_counter`.
    #[inline(always)]
    pub fn as_counter(self) -> Self {
        Self { source: ClockSource::Counter, ..self }
    }

    /// Returns whether an [`Self::ordered_now`] that happens before another, on any CPU, always has a smaller result.
    pub fn can_order_events(&self) -> bool {
        self.can_order_events
    }

    /// Returns the current time. The processor may read it slightly before earlier instructions have completed.
    #[inline(always)]
    pub fn now(&self) -> Ticks {
        // This compiles to one comparison, whereas a `match` would compile to a jump table.
        if self.is_counter() {
            return Ticks(counter::read_ticks());
        }
        std::hint::cold_path();
        // Relaxed: a simulated time is written by the thread that reads it.
        Ticks(if let ClockSource::Simulated(ticks) = self.source {
            ticks.load(Relaxed)
        } else {
            self.source.read_ticks()
        })
    }

    /// Returns the current time, read after all earlier instructions have completed.
    #[inline(always)]
    pub fn ordered_now(&self) -> Ticks {
        self.order_next_reading();
        self.now()
    }

    /// Waits for all earlier instructions to complete, so that the next `now` is equivalent to `ordered_now`.
    #[inline(always)]
    pub fn order_next_reading(&self) {
        counter::wait_for_earlier_instructions();
    }

    /// Returns the nanoseconds from `earlier` to `later`, or zero if skew between CPUs has reversed their order.
    #[inline(always)]
    pub fn ns_between(&self, earlier: Ticks, later: Ticks) -> u64 {
        let ns_q32 = u128::from(later.saturating_sub(earlier).0) * u128::from(self.tick_ns_q32);
        // An interval under four seconds needs only a 64-bit shift. That is faster, which matters because the next
        // reading of the clock waits for it.
        if let Ok(short_ns_q32) = u64::try_from(ns_q32) {
            return short_ns_q32 >> 32;
        }
        std::hint::cold_path();
        (ns_q32 >> 32) as u64
    }

    /// Returns [`Self::ns_between`] for each two consecutive `readings`, with fewer instructions. Returns `None` if they
    /// are out of order, and may do so if an interval exceeds a second.
    #[inline(always)]
    pub fn convert_short_intervals(&self, [first, second, third]: [Ticks; 3]) -> Option<[u32; 2]> {
        // The product of this and a tick's length fits in 64 bits.
        let max_ticks = (1 << self.tick_ns_q32.leading_zeros()) - 1;
        let intervals = [second.0.wrapping_sub(first.0), third.0.wrapping_sub(second.0)];
        if intervals[0] | intervals[1] > max_ticks {
            return None;
        }
        Some(intervals.map(|ticks| ((ticks * self.tick_ns_q32) >> 32) as u32))
    }

    pub fn duration_between(&self, earlier: Ticks, later: Ticks) -> Duration {
        Duration::from_nanos(self.ns_between(earlier, later))
    }

    /// Like [`Self::duration_to_ticks`], but avoids a 128-bit division if `ns` is under four seconds.
    #[inline]
    pub fn ns_to_ticks(&self, ns: u64) -> Ticks {
        if !self.is_counter() {
            return Ticks(ns);
        }
        match ns.checked_mul(1 << 32) {
            Some(ns_q32) => Ticks(ns_q32 / self.tick_ns_q32),
            None => self.duration_to_ticks(Duration::from_nanos(ns)),
        }
    }

    pub fn duration_to_ticks(&self, duration: Duration) -> Ticks {
        if !self.is_counter() {
            return Ticks(duration_to_ns(duration));
        }
        ((duration.as_nanos() << 32) / u128::from(self.tick_ns_q32)).try_into().map_or(Ticks::MAX, Ticks)
    }
}

/// Reads the counter and `Instant` at nearly the same time. Of several samples, it returns the fastest.
fn read_counter_and_instant() -> Option<(u64, Instant)> {
    let samples = (0..16).map(|_| (counter::read_ticks(), Instant::now(), counter::read_ticks()));
    let (ticks_before, instant, ticks_after) = samples.min_by_key(|&(before, _, after)| after.wrapping_sub(before))?;
    Some((ticks_before.midpoint(ticks_after), instant))
}

impl ClockSource {
    /// Never returns zero, which is reserved to mean that no time was recorded.
    #[cfg_attr(any(target_arch = "x86_64", target_arch = "aarch64"), cold)]
    #[inline(never)]
    fn read_ticks(self) -> u64 {
        match self {
            Self::Counter => counter::read_ticks(),
            Self::Instant(epoch) => epoch.elapsed().as_nanos() as u64 + 1,
            // Relaxed, in both arms: a virtual time is written by the thread that reads it.
            Self::Simulated(ticks) => ticks.load(Relaxed),
            #[cfg(test)]
            Self::Manual(ticks) => ticks.load(Relaxed),
        }
    }
}

/// An instant long before the process started, so that deadlines in the past also keep their order.
static EPOCH: LazyLock<Instant> = LazyLock::new(|| Instant::now().checked_sub(EPOCH_AGE).unwrap_or_else(Instant::now));
const EPOCH_AGE: Duration = Duration::from_secs(365 * 24 * 3600);

/// Returns the nanoseconds from `EPOCH` to `instant`, or zero if `instant` is earlier.
#[inline]
pub(crate) fn instant_to_ns(instant: Instant) -> u64 {
    duration_to_ns(instant.saturating_duration_since(*EPOCH))
}

pub(crate) fn ns_to_instant(ns: u64) -> Instant {
    *EPOCH + Duration::from_nanos(ns)
}

/// Returns `duration` in nanoseconds, saturating at `u64::MAX`.
#[inline(always)]
pub(crate) fn duration_to_ns(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

/// The time of one simulation. Copies of its clock may outlive it, so its atomic is reused instead of being freed.
pub(crate) struct VirtualTime(&'static AtomicU64);

/// The atomics of the `VirtualTime`s that have been dropped.
static FREE_TIME_CELLS: Mutex<Vec<&AtomicU64>> = Mutex::new(Vec::new());

impl VirtualTime {
    /// Every simulation starts at the same time, so that runs are reproducible.
    pub fn new() -> Self {
        let free_cell = FREE_TIME_CELLS.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let time = Self(free_cell.unwrap_or_else(|| Box::leak(Box::default())));
        time.set(duration_to_ns(EPOCH_AGE));
        time
    }

    pub fn set(&self, ns: u64) {
        // Relaxed: see `ClockSource::read_ticks`.
        self.0.store(ns, Relaxed);
    }

    pub fn get_clock(&self) -> Clock {
        Clock::from_ns_source(ClockSource::Simulated(self.0))
    }
}

impl Drop for VirtualTime {
    fn drop(&mut self) {
        FREE_TIME_CELLS.lock().unwrap_or_else(PoisonError::into_inner).push(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_out_of_order_give_zero_and_do_not_wrap() {
        assert_eq!(Clock::get().ns_between(Ticks(1_000_000), Ticks(999_000)), 0);
    }

    /// Checks that an interval measured by `get_clock` lies between an enclosed and an enclosing one measured by
    /// `Instant`.
    fn assert_agrees_with_instant(clock: Clock) {
        let outer_start = Instant::now();
        let start = clock.ordered_now();
        let inner_start = Instant::now();
        std::thread::sleep(Duration::from_millis(20));
        let inner = inner_start.elapsed();
        let end = clock.ordered_now();
        let outer = outer_start.elapsed();
        let measured = clock.duration_between(start, end);
        assert!(
            inner.mul_f64(0.99) < measured && measured < outer.mul_f64(1.01),
            "measured {measured:?}, expected between {inner:?} and {outer:?}"
        );
    }

    #[test]
    fn a_measured_interval_agrees_with_the_kernel_clock() {
        // Under an emulator the kernel reports the host's clocksource, so Arm's counter is tested even if untrusted.
        if cfg!(all(target_arch = "aarch64", target_os = "linux")) {
            let arm_clock = Clock::calibrate_counter().unwrap();
            assert!(!arm_clock.can_order_events());
            assert_agrees_with_instant(arm_clock);
        }
        assert_agrees_with_instant(Clock::get());
    }

    #[test]
    fn the_maximum_duration_saturates_to_the_maximum_ticks() {
        assert_eq!(Clock::get().duration_to_ticks(Duration::MAX), Ticks::MAX);
    }
}
