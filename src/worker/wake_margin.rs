//! How early a worker ends a park before a timer, so that the kernel's wake-up latency does not delay the timer.

use std::time::Duration;

use crate::os::Ticks;
use crate::os::clock::Clock;

const INITIAL_MARGIN: Duration = Duration::from_micros(60);
const MIN_MARGIN: Duration = Duration::from_micros(5);
const MAX_MARGIN: Duration = Duration::from_micros(250);

/// The default is a margin that stays zero, for a worker that must not spin.
#[derive(Default)]
pub(super) struct WakeMargin {
    pub ticks: Ticks,
    min_ticks: Ticks,
    max_ticks: Ticks,
}

impl WakeMargin {
    pub fn new(clock: &Clock) -> Self {
        Self {
            ticks: clock.duration_to_ticks(INITIAL_MARGIN),
            min_ticks: clock.duration_to_ticks(MIN_MARGIN),
            max_ticks: clock.duration_to_ticks(MAX_MARGIN),
        }
    }

    /// The margin converges to the latency that about one wake-up in nine exceeds.
    pub fn record_wake_latency(&mut self, latency: Ticks) {
        let ticks = if latency > self.ticks { self.ticks + self.ticks / 4 } else { self.ticks - self.ticks / 32 };
        self.ticks = ticks.clamp(self.min_ticks, self.max_ticks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_follows_the_usual_latency_and_ignores_outliers() {
        const WARM_UP_STEPS: u32 = 100;
        let clock = Clock::new_manual().0;
        let mut margin = WakeMargin::new(&clock);
        let mut random = fastrand::Rng::with_seed(1);
        let mut late_count = 0;
        for step in 0..WARM_UP_STEPS + 1000 {
            let latency = clock.ns_to_ticks(if step % 50 == 0 { 5_000_000 } else { random.u64(15_000..25_000) });
            let is_late = latency > margin.ticks;
            margin.record_wake_latency(latency);
            if step >= WARM_UP_STEPS {
                late_count += u32::from(is_late);
                assert!(margin.ticks < clock.ns_to_ticks(40_000));
            }
        }
        assert!(late_count < 150, "{late_count}");
    }
}
