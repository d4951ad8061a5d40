//! Decides whether an idle worker keeps spinning. It is pure: the caller passes in the time.
//!
//! Every [`Idle`] strategy except `Park` spins for some time after any work. `Adaptive` also spins during a *feed*: a
//! stream of enough recent tasks, at intervals that are longer than its short spin but not than [`MAX_FEED_GAP`]. So an
//! isolated task or burst costs one short spin, and the end of a feed costs one spin of `MAX_FEED_GAP`.

use std::time::Duration;

use crate::config::{Idle, SHORT_SPIN_DURATION};
use crate::os::Ticks;
use crate::os::clock::Clock;

/// It exceeds the documented 100 ms, to tolerate a late message.
const MAX_FEED_GAP: Duration = Duration::from_millis(150);
/// A feed requires this many recent tasks.
const MIN_FEED_TASKS: u64 = 12;
const MAX_RECENT_TASKS: u64 = 32;

pub(super) struct SpinPolicy {
    /// The length of the spin that follows any work.
    spin_duration: Ticks,
    /// When the worker first found no work; `None` if it has had work since.
    idle_since: Option<Ticks>,
    /// The worker has parked since its latest work.
    has_parked: bool,
    /// `None` unless the strategy is `Adaptive`.
    feed_detector: Option<FeedDetector>,
}

struct FeedDetector {
    max_gap: Ticks,
    /// The stripe's total number of tasks at the latest idle round.
    total_task_count: u64,
    /// The time of the first idle round that saw `total_task_count`.
    tasks_ended_at: Ticks,
    /// The latest time at which the worker was known to be idle.
    last_idle_at: Ticks,
    /// A count of tasks that saturates at `MAX_RECENT_TASKS`, and halves for each `max_gap` without a task.
    recent_task_count: u64,
    /// Since the latest gap that exceeded `max_gap`, some gap has been longer than the short spin.
    has_gaps: bool,
}

impl FeedDetector {
    fn new(clock: &Clock) -> Self {
        Self {
            max_gap: clock.duration_to_ticks(MAX_FEED_GAP),
            total_task_count: 0,
            tasks_ended_at: Ticks::ZERO,
            last_idle_at: Ticks::ZERO,
            recent_task_count: 0,
            has_gaps: false,
        }
    }
}

impl SpinPolicy {
    pub fn new(idle: Idle, clock: &Clock) -> Self {
        let spin_duration = match idle {
            Idle::Adaptive => SHORT_SPIN_DURATION,
            Idle::SpinThenPark(duration) => duration,
            Idle::Spin => Duration::MAX,
            Idle::Park => Duration::ZERO,
        };
        Self {
            spin_duration: clock.duration_to_ticks(spin_duration),
            idle_since: None,
            has_parked: false,
            feed_detector: (idle == Idle::Adaptive).then(|| FeedDetector::new(clock)),
        }
    }

    #[inline(always)]
    pub fn record_work(&mut self) {
        self.idle_since = None;
    }

    /// Records that the worker found no work at `now`. `total_task_count` counts the tasks that can be part of a feed.
    pub fn record_idle(&mut self, now: Ticks, total_task_count: u64) {
        if self.idle_since.is_none() {
            self.idle_since = Some(now);
            self.has_parked = false;
        }
        let Some(detector) = &mut self.feed_detector else { return };
        if total_task_count != detector.total_task_count {
            let gap = detector.last_idle_at.saturating_sub(detector.tasks_ended_at);
            let halving_count = (gap.0 / detector.max_gap.0).min(u64::BITS as u64 - 1);
            let decayed_count = detector.recent_task_count >> halving_count;
            let new_task_count = total_task_count.wrapping_sub(detector.total_task_count);
            detector.has_gaps =
                decayed_count > 0 && gap <= detector.max_gap && (detector.has_gaps || gap > self.spin_duration);
            detector.recent_task_count = decayed_count.saturating_add(new_task_count).min(MAX_RECENT_TASKS);
            detector.total_task_count = total_task_count;
            detector.tasks_ended_at = now;
        }
        detector.last_idle_at = now;
    }

    /// Records that the worker was parked until `now`.
    pub fn record_wake_up(&mut self, now: Ticks) {
        if let Some(detector) = &mut self.feed_detector {
            detector.last_idle_at = now;
        }
    }

    /// Returns whether this is the first park since the latest work.
    pub fn record_park(&mut self) -> bool {
        !std::mem::replace(&mut self.has_parked, true)
    }

    pub fn reset_feed(&mut self) {
        if let Some(detector) = &mut self.feed_detector {
            detector.recent_task_count = 0;
        }
    }

    pub fn get_idle_time(&self, now: Ticks) -> Ticks {
        self.idle_since.map_or(Ticks::ZERO, |since| now.saturating_sub(since))
    }

    /// Returns whether `now` is within the spin that follows any work.
    pub fn is_in_spin(&self, now: Ticks) -> bool {
        self.get_idle_time(now) < self.spin_duration
    }

    pub fn is_in_feed(&self, now: Ticks) -> bool {
        self.feed_detector.as_ref().is_some_and(|detector| {
            detector.has_gaps
                && detector.recent_task_count >= MIN_FEED_TASKS
                && now.saturating_sub(detector.tasks_ended_at) < detector.max_gap
        })
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    /// Simulates a burst of `burst_size` tasks after each of `gaps_us`. Returns, for each burst, whether it found the
    /// worker spinning.
    fn simulate_bursts(idle: Idle, burst_size: u64, gaps_us: impl IntoIterator<Item = u64>) -> Vec<bool> {
        let (clock, _) = Clock::new_manual();
        let mut policy = SpinPolicy::new(idle, &clock);
        let mut now = Ticks(1);
        let mut total_task_count = 0;
        policy.record_idle(now, total_task_count);
        let mut was_spinning = Vec::new();
        for gap_us in gaps_us {
            now = now + Ticks(gap_us * 1000);
            was_spinning.push(policy.is_in_spin(now) || policy.is_in_feed(now));
            policy.record_wake_up(now);
            policy.record_work();
            total_task_count += burst_size;
            policy.record_idle(now, total_task_count);
        }
        was_spinning
    }

    fn count_parks(was_spinning: &[bool]) -> usize {
        was_spinning.iter().filter(|&&was_spinning| !was_spinning).count()
    }

    #[test]
    fn a_feed_is_detected_within_20_tasks_at_any_gap_up_to_100_ms() {
        for gap_us in [60, 1000, 100_000] {
            let was_spinning = simulate_bursts(Idle::Adaptive, 1, [gap_us; 100]);
            assert_eq!(count_parks(&was_spinning[..12]), 12, "gap of {gap_us} µs");
            assert_eq!(count_parks(&was_spinning[12..]), 0, "gap of {gap_us} µs");
        }
        assert_eq!(simulate_bursts(Idle::Adaptive, 10, [50_000; 4]), [false, false, true, true]);
    }

    #[test]
    fn isolated_tasks_and_bursts_are_not_a_feed() {
        for (burst_size, gap_us) in [(1, 200_000), (1000, 200_000), (1000, 5_000_000)] {
            assert_eq!(count_parks(&simulate_bursts(Idle::Adaptive, burst_size, [gap_us; 50])), 50);
        }
        let dense_burst_then_gap = [10_000].into_iter().chain([1; 100]).chain([60]);
        assert_eq!(count_parks(&simulate_bursts(Idle::Adaptive, 1, dense_burst_then_gap)), 2);
    }

    #[test]
    fn work_without_tasks_is_not_a_feed() {
        assert_eq!(count_parks(&simulate_bursts(Idle::Adaptive, 0, [1000; 50])), 50);
    }

    #[test]
    fn a_short_interruption_of_a_feed_costs_two_parks_and_a_long_one_resets_the_detector() {
        for (interruption_us, expected_parks) in [(140_000, 0), (200_000, 2), (2_000_000, 12)] {
            let gaps_us = repeat_n(1000, 40).chain([interruption_us]).chain(repeat_n(1000, 40));
            let was_spinning = simulate_bursts(Idle::Adaptive, 1, gaps_us);
            assert_eq!(count_parks(&was_spinning[40..]), expected_parks, "interruption of {interruption_us} µs");
        }
    }

    #[test]
    fn only_the_adaptive_strategy_spins_for_a_feed() {
        let spin_then_park = Idle::SpinThenPark(Duration::from_micros(500));
        let count_parks_at_gap = |idle, gap_us| count_parks(&simulate_bursts(idle, 1, [gap_us; 50]));
        assert_eq!(count_parks_at_gap(spin_then_park, 499), 0);
        assert_eq!(count_parks_at_gap(spin_then_park, 501), 50);
        assert_eq!(count_parks_at_gap(Idle::Park, 1), 50);
        assert_eq!(count_parks_at_gap(Idle::Spin, 1 << 40), 0);
    }
}
