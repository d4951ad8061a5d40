//! Applies the [`SpinPolicy`] on a real thread, and coordinates spinning during a feed with the supervisor.

use std::sync::atomic::Ordering::Relaxed;

use super::spin_policy::SpinPolicy;
use crate::config::Idle;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::os::thread;
use crate::runtime::TaskRunner;
use crate::stripe::MAINTENANCE_PERIOD;
use crate::sync::Signals;

/// The minimum interval between two reports of a gap to the supervisor, in multiples of the gap threshold.
const REPORT_INTERVAL_FACTOR: u64 = 10;

pub(super) struct SpinControl {
    pub policy: SpinPolicy,
    /// When the worker last found no work, or woke.
    last_idle_at: Ticks,
    /// A longer time between two idle rounds is a *gap*: either a long task, or another thread on the worker's CPU.
    gap_threshold: Ticks,
    has_unreported_gap: bool,
    next_report_at: Ticks,
}

impl SpinControl {
    pub fn new(idle: Idle, clock: &Clock) -> Self {
        Self {
            policy: SpinPolicy::new(idle, clock),
            last_idle_at: Ticks::ZERO,
            gap_threshold: clock.duration_to_ticks(MAINTENANCE_PERIOD),
            has_unreported_gap: false,
            next_report_at: Ticks::ZERO,
        }
    }

    pub fn record_wake_up(&mut self, now: Ticks) {
        self.policy.record_wake_up(now);
        self.last_idle_at = now;
    }

    /// For a worker that has found no work at `now`, and has run `feed_task_count` tasks that can be part of a feed.
    pub fn should_spin(&mut self, runner: &TaskRunner<'_>, feed_task_count: u64, now: Ticks) -> bool {
        self.has_unreported_gap |= now.saturating_sub(self.last_idle_at) > self.gap_threshold;
        self.last_idle_at = now;
        self.policy.record_idle(now, feed_task_count);
        self.policy.is_in_spin(now) || self.should_spin_for_feed(runner, now)
    }

    /// The short spin is over, so a system call here costs no more than parking would.
    ///
    /// Relaxed throughout: the flags only decide whether the worker spins, and the doorbell publishes `is_live`.
    fn should_spin_for_feed(&mut self, runner: &TaskRunner<'_>, now: Ticks) -> bool {
        let flags = &runner.worker.feed;
        let is_live = self.policy.is_in_feed(now);
        let is_new_feed = is_live && !flags.is_live.load(Relaxed);
        if is_new_feed && thread::is_real_time(0) {
            self.policy.reset_feed();
            return false;
        }
        if is_new_feed || !is_live {
            flags.is_live.store(is_live, Relaxed);
            self.has_unreported_gap = false;
        }
        let should_spin = is_live && !flags.is_spin_denied.load(Relaxed);
        // The supervisor can tell a long task from CPU contention.
        let reports_gap = should_spin && self.has_unreported_gap && now >= self.next_report_at;
        if reports_gap {
            self.has_unreported_gap = false;
            self.next_report_at = now + self.gap_threshold * REPORT_INTERVAL_FACTOR;
        }
        if is_new_feed || reports_gap {
            runner.core.supervisor_doorbell.notify(Signals::WAKE);
        }
        should_spin
    }
}
