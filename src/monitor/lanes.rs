//! Detects a starved lane on a stripe that otherwise makes progress.
//!
//! A lane may have to wait for all tasks that were queued in its priority class when it was first sampled. So it counts
//! as starved only while its class finishes no task, or after the class has finished that many tasks from other lanes.

use crate::os::Ticks;
use crate::runtime::StripeStatus;

/// The task counts of a lane and of its whole class, at one time.
#[derive(Clone, Copy)]
struct LaneSample {
    finished_count: u64,
    class_finished_count: u64,
    class_submitted_count: u64,
}

/// A lane that has had a queued task since `first_sample`, and has finished none.
#[derive(Clone, Copy)]
struct WaitingLane {
    first_sample: LaneSample,
    /// The value in the most recent sample.
    class_finished_count: u64,
    /// The last time at which older tasks accounted for the lane's wait.
    starved_since: Ticks,
}

/// Applies `sample` to a lane's `previous` state. `suspended_time` does not count as starvation.
fn apply_sample(previous: Option<WaitingLane>, sample: LaneSample, now: Ticks, suspended_time: Ticks) -> WaitingLane {
    let class_finished_count = sample.class_finished_count;
    let Some(lane) = previous.filter(|lane| lane.first_sample.finished_count == sample.finished_count) else {
        return WaitingLane { first_sample: sample, class_finished_count, starved_since: now };
    };
    let is_behind_older_tasks = class_finished_count != lane.class_finished_count
        && class_finished_count < lane.first_sample.class_submitted_count;
    let starved_since =
        if is_behind_older_tasks { now } else { lane.starved_since.saturating_add(suspended_time).min(now) };
    WaitingLane { class_finished_count, starved_since, ..lane }
}

/// The state of a stripe's lanes, indexed by class and then by lane. A lane that has no queued task is `None`.
#[derive(Default)]
pub(super) struct LaneTracker([Vec<Option<WaitingLane>>; 2]);

impl LaneTracker {
    /// Samples the lanes of `stripe`. Returns the earliest `starved_since`, or `None` if no lane has a queued task.
    pub fn sample_lanes(&mut self, stripe: &StripeStatus, now: Ticks, suspended_time: Ticks) -> Option<Ticks> {
        for (lanes, registry) in self.0.iter_mut().zip(&stripe.registries) {
            if registry.count_unfinished() == 0 {
                lanes.clear();
                continue;
            }
            let finished_counts = Vec::from_iter(registry.iter_lanes().map(|lane| {
                let finished_count = lane.get_finished_count();
                (lane.count_unfinished() > 0).then_some(finished_count)
            }));
            // The class's counts are read last, so that they include every task that can precede a waiting lane.
            let class_finished_count = registry.count_finished();
            let class_submitted_count = registry.count_submitted();
            lanes.resize(finished_counts.len(), None);
            for (lane, finished_count) in lanes.iter_mut().zip(finished_counts) {
                *lane = finished_count.map(|finished_count| {
                    let sample = LaneSample { finished_count, class_finished_count, class_submitted_count };
                    apply_sample(*lane, sample, now, suspended_time)
                });
            }
        }
        self.0.iter().flatten().flatten().map(|lane| lane.starved_since).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples a lane that finishes no task, in a class with 100 submitted tasks, at times 1, 2 and so on.
    fn compute_starvation_start(class_finished_counts: &[u64]) -> u64 {
        let mut lane = None;
        for (&class_finished_count, now) in class_finished_counts.iter().zip(1..) {
            let sample = LaneSample { finished_count: 5, class_finished_count, class_submitted_count: 100 };
            lane = Some(apply_sample(lane, sample, Ticks(now), Ticks::ZERO));
        }
        lane.unwrap().starved_since.0
    }

    #[test]
    fn lane_behind_an_older_backlog_is_not_starved() {
        assert_eq!(compute_starvation_start(&[10, 40, 70, 99]), 4);
    }

    #[test]
    fn lane_is_starved_if_it_is_skipped_or_its_class_makes_no_progress() {
        assert_eq!(compute_starvation_start(&[10, 99, 150, 900]), 2);
        assert_eq!(compute_starvation_start(&[10, 10, 10]), 1);
    }
}
