//! Decides whether a worker may spin during a feed: only while no other thread contends for its CPU, and the cgroup's
//! CPU quota is sufficient.
//!
//! The supervisor queries the kernel, so that a spinning worker makes no system call. The worker only notifies it when
//! a feed begins, and after an unusually long gap between two iterations of its loop.
//!
//! ```text
//! Allowed --long run-queue wait, or frequent preemption--> Denied --CPU available for a whole denial--> Allowed
//! ```
//!
//! A worker that parks regains its CPU at each wake-up, so it cannot detect contention. A denial therefore ends based
//! on the CPU's idle time. Spinning again as a probe would delay the feed by a kernel time slice on each attempt.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::os::thread::{self, SchedulerStats};
use crate::placement::can_spin_within_quota;
use crate::runtime::{Core, WorkerStatus};

/// A run-queue wait of at least this, and at least a tenth of the window, is contention. Less is kernel housekeeping.
const MIN_CONTENDED_WAIT: Duration = Duration::from_millis(2);
/// This many preemptions, at 80 or more per second, are also contention: each time, the other thread may have to wait
/// until the worker's kernel time slice ends.
const MIN_CONTENDED_PREEMPTIONS: u64 = 20;
/// The mean interval between preemptions at 80 per second.
const MAX_PREEMPTION_INTERVAL_US: u64 = 12_500;
const MIN_WINDOW_DURATION: Duration = Duration::from_millis(250);
const MIN_DENIAL_DURATION: Duration = Duration::from_millis(100);
/// If contention recurs within this time after a denial, the next denial is twice as long, up to this limit.
const MAX_DENIAL_DURATION: Duration = Duration::from_millis(3200);
const QUOTA_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The change in a thread's scheduler statistics between two samples.
#[derive(Clone, Copy)]
struct SampleWindow {
    duration: Duration,
    /// The time spent runnable but not running.
    run_queue_time: Duration,
    preemption_count: u64,
}

impl SampleWindow {
    fn from_samples(start: SchedulerSample, end: SchedulerSample) -> Self {
        Self {
            duration: end.sampled_at - start.sampled_at,
            run_queue_time: end.stats.run_queue_time.saturating_sub(start.stats.run_queue_time),
            preemption_count: end.stats.preemption_count.saturating_sub(start.stats.preemption_count),
        }
    }

    fn is_contended(self) -> bool {
        let is_frequently_preempted = self.preemption_count >= MIN_CONTENDED_PREEMPTIONS
            && self.duration <= Duration::from_micros(MAX_PREEMPTION_INTERVAL_US * self.preemption_count);
        is_frequently_preempted || self.run_queue_time >= MIN_CONTENDED_WAIT.max(self.duration / 10)
    }

    fn is_complete(self) -> bool {
        self.duration >= MIN_WINDOW_DURATION || self.run_queue_time >= MIN_CONTENDED_WAIT
    }
}

#[derive(Clone, Copy)]
struct SchedulerSample {
    sampled_at: Instant,
    stats: SchedulerStats,
}

#[derive(Clone, Copy)]
enum SpinPermission {
    /// `window_start` is `Some` during a feed.
    Allowed { window_start: Option<SchedulerSample> },
    /// `available_time` is the result of `read_available_time` at `denied_at`.
    Denied { denied_at: Instant, duration: Duration, available_time: Option<Duration> },
}

impl SpinPermission {
    fn is_unexpired_denial(self, now: Instant) -> bool {
        matches!(self, Self::Denied { denied_at, duration, .. } if now - denied_at < duration)
    }
}

#[derive(Clone, Copy)]
struct PastDenial {
    ended_at: Instant,
    /// The nominal duration, without any renewals.
    duration: Duration,
}

struct WorkerContention {
    permission: SpinPermission,
    last_denial: Option<PastDenial>,
}

#[derive(Clone, Copy)]
struct QuotaCheck {
    checked_at: Instant,
    is_sufficient: bool,
}

pub(super) struct CpuContention {
    workers: Vec<WorkerContention>,
    cached_quota: Option<QuotaCheck>,
}

impl CpuContention {
    pub fn new(core: &Core) -> Self {
        let create_state =
            |_| WorkerContention { permission: SpinPermission::Allowed { window_start: None }, last_denial: None };
        Self { workers: core.get_stripe_workers().iter().map(create_state).collect(), cached_quota: None }
    }

    /// Updates `FeedFlags::is_spin_denied` for each worker that runs a stripe.
    pub fn update_spin_permissions(&mut self, core: &Core) {
        let now = Instant::now();
        self.cached_quota = self.cached_quota.filter(|quota| now - quota.checked_at < QUOTA_CHECK_PERIOD);
        for (contention, worker) in self.workers.iter_mut().zip(core.get_stripe_workers()) {
            // Relaxed throughout: these flags only decide whether the worker spins.
            if worker.feed.is_live.load(Relaxed) {
                let quota = self
                    .cached_quota
                    .get_or_insert_with(|| QuotaCheck { checked_at: now, is_sufficient: can_spin_within_quota() });
                contention.update_during_feed(worker, now, quota.is_sufficient);
            } else if !contention.permission.is_unexpired_denial(now) {
                contention.permission = SpinPermission::Allowed { window_start: None };
            }
            let is_denied = matches!(contention.permission, SpinPermission::Denied { .. });
            if worker.feed.is_spin_denied.load(Relaxed) != is_denied {
                worker.feed.is_spin_denied.store(is_denied, Relaxed);
            }
        }
    }
}

impl WorkerContention {
    fn update_during_feed(&mut self, worker: &WorkerStatus, now: Instant, is_quota_sufficient: bool) {
        // Without a sample, spinning is denied. That includes a thread whose contention cannot be measured.
        let thread_id = worker.get_thread_id().filter(|&id| is_quota_sufficient && !thread::is_real_time(id));
        let stats = thread_id.and_then(thread::read_scheduler_stats);
        let sample = stats.map(|stats| SchedulerSample { sampled_at: now, stats });
        if self.permission.is_unexpired_denial(now) {
            return;
        }
        self.permission = match (self.permission, sample) {
            (SpinPermission::Allowed { window_start: None }, Some(_)) => {
                SpinPermission::Allowed { window_start: sample }
            }
            (SpinPermission::Allowed { window_start: Some(start) }, Some(end))
                if !SampleWindow::from_samples(start, end).is_contended() =>
            {
                let is_complete = SampleWindow::from_samples(start, end).is_complete();
                SpinPermission::Allowed { window_start: Some(if is_complete { end } else { start }) }
            }
            (SpinPermission::Allowed { .. }, _) => SpinPermission::Denied {
                denied_at: now,
                duration: self.compute_denial_duration(now),
                available_time: read_available_time(worker, sample),
            },
            (SpinPermission::Denied { denied_at, duration, available_time: previous_time }, _) => {
                let available_time = read_available_time(worker, sample);
                // The kernel counts idle time in units of 10 ms, so the fraction is approximate.
                let was_available = match (available_time, previous_time) {
                    (Some(current), Some(previous)) => current.saturating_sub(previous) >= (now - denied_at) * 3 / 4,
                    _ => true,
                };
                if was_available && sample.is_some() {
                    self.last_denial = Some(PastDenial { ended_at: now, duration });
                    SpinPermission::Allowed { window_start: sample }
                } else {
                    SpinPermission::Denied { denied_at: now, duration, available_time }
                }
            }
        };
    }

    fn compute_denial_duration(&self, now: Instant) -> Duration {
        match self.last_denial {
            Some(denial) if now - denial.ended_at < MAX_DENIAL_DURATION => MAX_DENIAL_DURATION.min(2 * denial.duration),
            _ => MIN_DENIAL_DURATION,
        }
    }
}

/// Returns the cumulative time that the CPU of `worker` has spent idle or running that worker.
fn read_available_time(worker: &WorkerStatus, sample: Option<SchedulerSample>) -> Option<Duration> {
    Some(sample?.stats.run_time + thread::read_cpu_idle_time(worker.placement.cpu?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_contended(duration_ms: u64, run_queue_us: u64, preemption_count: u64) -> bool {
        let duration = Duration::from_millis(duration_ms);
        let run_queue_time = Duration::from_micros(run_queue_us);
        SampleWindow { duration, run_queue_time, preemption_count }.is_contended()
    }

    #[test]
    fn long_waits_and_frequent_preemptions_are_contention_but_kernel_housekeeping_is_not() {
        assert!(is_contended(6, 3000, 1));
        assert!(is_contended(100, 12_000, 3));
        assert!(is_contended(300, 100, 30));
        assert!(!is_contended(100, 3000, 1));
        assert!(!is_contended(1, 500, 1));
        assert!(!is_contended(100, 100, 10));
    }
}
