//! The clock of timer deadlines, which are nanoseconds on the timeline of `Instant`.
//!
//! The time-stamp counter is faster to read, but drifts from `Instant`. So it is used only to extrapolate over a few
//! microseconds, and always with a margin in the safe direction. A timer fires only after `Instant` itself has reached
//! its deadline.

use std::cell::Cell;
use std::time::Duration;

use crate::os::Ticks;
use crate::os::clock::Clock;

/// For this long after a reading of `Instant`, the time is extrapolated from the counter.
const MAX_EXTRAPOLATION_NS: u64 = 2000;

pub(super) struct DeadlineClock {
    clock: Clock,
    /// The ticks just *before* the latest reading of `Instant`, and that reading.
    anchor: Cell<(Ticks, u64)>,
    /// The latest result of [`Self::get_upper_bound_ns`].
    latest_ns: Cell<u64>,
}

impl DeadlineClock {
    pub fn new(clock: Clock) -> Self {
        Self { clock, anchor: Cell::new((Ticks::ZERO, 0)), latest_ns: Cell::new(0) }
    }

    /// Returns an upper bound of the current time, which exceeds it by less than 300 ns. The results never decrease.
    #[inline(always)]
    pub fn get_upper_bound_ns(&self) -> u64 {
        if !self.clock.is_counter() {
            return self.clock.now_ns();
        }
        let ticks = self.clock.as_counter().now();
        let (anchor_ticks, anchor_ns) = self.anchor.get();
        let elapsed_ns = self.clock.ns_between(Ticks::ZERO, Ticks(ticks.0.wrapping_sub(anchor_ticks.0)));
        let now_ns = if elapsed_ns < MAX_EXTRAPOLATION_NS {
            // The kernel can make `Instant` run 10% faster, to synchronize with a time server.
            anchor_ns + elapsed_ns + elapsed_ns / 8
        } else {
            self.reset_anchor(ticks)
        };
        self.latest_ns.set(now_ns.max(self.latest_ns.get()));
        self.latest_ns.get()
    }

    /// Reads `Instant`, stores that reading with `ticks` as the anchor, and returns it.
    #[inline(never)]
    fn reset_anchor(&self, ticks: Ticks) -> u64 {
        let now_ns = self.clock.now_ns();
        self.anchor.set((ticks, now_ns));
        now_ns
    }

    /// Returns when to check `deadline` again, or `None` if it has been reached. The result is early by more than the
    /// counter's error.
    pub fn compute_check_time(&self, deadline: u64) -> Option<Ticks> {
        let ticks = self.clock.now();
        let remaining_ns = deadline.saturating_sub(self.clock.now_ns());
        if remaining_ns == 0 {
            return None;
        }
        let delay = Duration::from_nanos(remaining_ns - remaining_ns / 1024);
        Some(ticks.saturating_add(self.clock.duration_to_ticks(delay)))
    }
}
