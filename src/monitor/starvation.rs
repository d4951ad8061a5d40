//! Decides whether a worker is starved, from its counters and the monitor's previous sample of them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::diagnosis;
use super::lanes::LaneTracker;
use crate::health::HealthStage;
use crate::os::Ticks;
use crate::report::{Alarm, Cause};
use crate::runtime::{Core, WorkerStatus};

/// The progress value of a worker that has no work. `read_progress` never returns it.
const NO_WORK: u64 = 0;

/// The scope of a stall. It is also the key that distinguishes one incident from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stall {
    /// The whole worker is stalled at this progress value.
    Worker(u64),
    Lane,
}

impl Stall {
    /// Returns whether the whole worker was stalled, and has made no progress since.
    pub fn is_ongoing(self, worker: &WorkerStatus) -> bool {
        // Relaxed: only the monitor calls this, and it wrote the value.
        self == Self::Worker(worker.samples.progress.load(Relaxed))
    }
}

/// The current state of a worker that has work.
#[derive(Clone, Copy, Debug)]
struct WorkerSample {
    progress: u64,
    /// The start time of the running task, if it is timed.
    task_started_at: Option<Ticks>,
}

/// A worker's progress value, and the time since which it has had that value.
#[derive(Clone, Copy, Debug)]
struct ProgressRecord {
    progress: u64,
    unchanged_since: Ticks,
}

/// Returns the worker's progress count plus one, so that it differs from `NO_WORK`.
fn read_progress(worker: &WorkerStatus) -> u64 {
    worker.counters.get_progress() + 1
}

/// Returns the time since which the worker has made no progress. `suspended_time` does not count as a stall.
fn compute_stall_start(sample: WorkerSample, previous: ProgressRecord, now: Ticks, suspended_time: Ticks) -> Ticks {
    let stall_start = if previous.progress == sample.progress {
        previous.unchanged_since
    } else {
        sample.task_started_at.unwrap_or(now)
    };
    stall_start.saturating_add(suspended_time).min(now)
}

/// Returns the current progress of the worker at `worker_index`, or `None` if it has no work.
fn observe_progress(core: &Core, worker_index: usize, now: Ticks, suspended_time: Ticks) -> Option<ProgressRecord> {
    let worker = &core.workers[worker_index];
    let previous = ProgressRecord {
        // Acquire: pairs with the Release in `sample_workers`, so `unchanged_since` is no older than `progress`.
        progress: worker.samples.progress.load(Acquire),
        unchanged_since: worker.samples.progress_since.get(),
    };
    let progress = read_progress(worker);
    let load = core.get_load(worker_index);
    let task_started_at = Some(worker.counters.started_at.get()).filter(|&ticks| ticks != Ticks::ZERO);
    // The queued tasks of a poisoned stripe are covered by its poison alarm.
    let has_runnable_backlog =
        load.queued_count > 0 && is_healthy(core, worker_index) && !worker.doorbell.is_deferring_warm_ups();
    if worker.has_exited() || (load.running_name.is_none() && !has_runnable_backlog) {
        return None;
    }
    let sample = WorkerSample { progress, task_started_at };
    Some(ProgressRecord { progress, unchanged_since: compute_stall_start(sample, previous, now, suspended_time) })
}

/// Returns the current time and the *suspended time*, by which the monitor's next sample is overdue.
///
/// A long delay most likely means that the whole process was suspended, so it is not attributed to a task. A delay of
/// up to a quarter of the starvation threshold is ordinary wake-up latency, and is returned as zero.
fn measure_suspension(core: &Core) -> (Ticks, Ticks) {
    let now = core.clock.ordered_now();
    // Acquire: pairs with the Release in `sample_workers`, so the samples account for every earlier suspension.
    let sampled_at = Ticks(core.sampled_at.load(Acquire));
    let period = core.clock.duration_to_ticks(super::compute_period(core));
    let delay = now.saturating_sub(sampled_at).saturating_sub(period);
    let was_suspended = core.clock.duration_between(Ticks::ZERO, delay) > core.starvation_threshold / 4;
    (now, if was_suspended { delay } else { Ticks::ZERO })
}

/// Updates the samples of every worker. The monitor calls it each time that it wakes.
pub(super) fn sample_workers<'a>(core: &Core, lane_trackers: impl Iterator<Item = &'a mut LaneTracker>) {
    let (now, suspended_time) = measure_suspension(core);
    for ((worker_index, worker), lane_tracker) in core.workers.iter().enumerate().zip(lane_trackers) {
        let record = observe_progress(core, worker_index, now, suspended_time)
            .unwrap_or(ProgressRecord { progress: NO_WORK, unchanged_since: now });
        // Relaxed: this thread wrote it.
        let is_stalled = record.progress != NO_WORK && record.progress == worker.samples.progress.load(Relaxed);
        diagnosis::update_cpu_window(worker, is_stalled, now);
        // A stall of the whole worker has its own alarm, which must not be followed by alarms for its lanes.
        let is_long_stall =
            is_stalled && core.clock.duration_between(record.unchanged_since, now) >= core.starvation_threshold / 2;
        if record.progress == NO_WORK || !is_healthy(core, worker_index) || is_long_stall {
            *lane_tracker = LaneTracker::default();
        }
        let lane_starved_since = match core.stripes.get(worker_index) {
            Some(stripe) => lane_tracker.sample_lanes(stripe, now, suspended_time),
            None => None,
        };
        worker.samples.lane_starved_since.set(lane_starved_since.unwrap_or(Ticks::ZERO));
        worker.samples.progress_since.set(record.unchanged_since);
        // Release: pairs with the Acquire in `observe_progress`.
        worker.samples.progress.store(record.progress, Release);
    }
    // Release: pairs with the Acquire in `measure_suspension`.
    core.sampled_at.store(now.0, Release);
}

/// Returns an alarm if the worker at `worker_index`, or one of its lanes, is currently starved.
pub(super) fn check_worker(core: &Core, worker_index: usize) -> Option<(Stall, Alarm)> {
    let (now, suspended_time) = measure_suspension(core);
    let record = observe_progress(core, worker_index, now, suspended_time)?;
    let stalled_for = core.clock.duration_between(record.unchanged_since, now);
    if stalled_for < core.starvation_threshold {
        return check_lanes(core, worker_index, now).map(|alarm| (Stall::Lane, alarm));
    }
    let alarm = core.make_alarm(worker_index, stalled_for, diagnosis::diagnose_stall(core, worker_index));
    // If the worker has made progress meanwhile, the alarm may describe the next task instead of the stalled one.
    let is_still_stalled = read_progress(&core.workers[worker_index]) == record.progress;
    is_still_stalled.then_some((Stall::Worker(record.progress), alarm))
}

/// Returns an alarm if a lane was starved at the monitor's last sample. Later time does not count, because the lane may
/// have made progress since.
fn check_lanes(core: &Core, worker_index: usize, now: Ticks) -> Option<Alarm> {
    let worker = &core.workers[worker_index];
    let starved_since = worker.samples.lane_starved_since.get();
    // Relaxed: a stale value only shortens the computed wait.
    let sampled_at = Ticks(core.sampled_at.load(Relaxed));
    if starved_since == Ticks::ZERO {
        return None;
    }
    let starved_for = core.clock.duration_between(starved_since + now.saturating_sub(sampled_at), now);
    if starved_for < core.starvation_threshold {
        return None;
    }
    let cause = diagnosis::diagnose_blocker(worker).unwrap_or(Cause::BacklogNotServed);
    Some(core.make_alarm(worker_index, starved_for, cause))
}

/// A helper has no state, so it is always healthy.
fn is_healthy(core: &Core, worker_index: usize) -> bool {
    core.stripes.get(worker_index).is_none_or(|stripe| stripe.health.get_stage() == HealthStage::Healthy)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREVIOUS: ProgressRecord = ProgressRecord { progress: 7, unchanged_since: Ticks(100) };
    const NOW: Ticks = Ticks(900);

    fn create_sample(progress: u64, task_started_at: Option<u64>) -> WorkerSample {
        WorkerSample { progress, task_started_at: task_started_at.map(Ticks) }
    }

    #[test]
    fn stall_starts_at_the_previous_record_only_if_progress_is_unchanged() {
        assert_eq!(compute_stall_start(create_sample(7, None), PREVIOUS, NOW, Ticks::ZERO), Ticks(100));
        assert_eq!(compute_stall_start(create_sample(8, None), PREVIOUS, NOW, Ticks::ZERO), Ticks(900));
        assert_eq!(compute_stall_start(create_sample(8, Some(850)), PREVIOUS, NOW, Ticks::ZERO), Ticks(850));
    }

    #[test]
    fn suspended_time_does_not_count_as_a_stall() {
        assert_eq!(compute_stall_start(create_sample(7, None), PREVIOUS, NOW, Ticks(780)), Ticks(880));
        assert_eq!(compute_stall_start(create_sample(8, Some(110)), PREVIOUS, NOW, Ticks(780)), Ticks(890));
    }

    #[test]
    fn start_time_in_the_future_is_not_a_stall() {
        assert_eq!(compute_stall_start(create_sample(8, Some(5000)), PREVIOUS, NOW, Ticks::ZERO), Ticks(900));
    }
}
