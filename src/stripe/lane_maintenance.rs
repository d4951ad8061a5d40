//! Periodic work on a stripe's lanes: retiring abandoned ones, flushing overdue batches, and making idle ones dormant.

use std::time::Duration;

use super::{MAINTENANCE_PERIOD, StripeLanes};
use crate::config::Idle;
use crate::os::Ticks;
use crate::runtime::{Core, Phase};
use crate::sync::Signals;

/// How long an urgent lane is polled after a task. Each notification takes a cache line from the stripe, which slows a
/// burst.
const URGENT_POLL_TIMEOUT: Duration = Duration::from_micros(5);
/// A barrier interrupts every thread of the process, so the interval between two barriers doubles up to this.
const MAX_BARRIER_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct LaneMaintenance {
    pub(super) urgent_poll_timeout: Ticks,
    /// How long a batch may stay open before its tasks run anyway.
    batch_timeout: Ticks,
    period: Ticks,
    next_run_at: Ticks,
    barrier_interval: Ticks,
    max_barrier_interval: Ticks,
    next_barrier_at: Ticks,
}

impl LaneMaintenance {
    pub(super) fn new(executor: &Core, idle: Idle) -> Self {
        let clock = executor.clock;
        let period = clock.duration_to_ticks(MAINTENANCE_PERIOD);
        Self {
            urgent_poll_timeout: if idle == Idle::Park {
                Ticks::ZERO
            } else {
                clock.duration_to_ticks(URGENT_POLL_TIMEOUT)
            },
            batch_timeout: clock.duration_to_ticks(executor.starvation_threshold / 2),
            period,
            next_run_at: clock.now() + period,
            barrier_interval: period,
            max_barrier_interval: clock.duration_to_ticks(MAX_BARRIER_INTERVAL),
            next_barrier_at: Ticks::ZERO,
        }
    }

    #[inline(always)]
    pub fn is_due(&self, now: Ticks) -> bool {
        now >= self.next_run_at
    }

    /// Retires abandoned lanes, and flushes the batches that have been open too long. Returns when the next batch is
    /// due.
    pub fn retire_and_flush<S>(&self, lanes: &mut StripeLanes<S>, now: Ticks) -> Ticks {
        let timeout = if lanes.phase == Phase::Open { self.batch_timeout } else { Ticks::ZERO };
        let [normal_due_at, urgent_due_at] = lanes.get_inboxes().map(|inbox| {
            inbox.retire_abandoned_lanes();
            inbox.flush_overdue_batches(now, timeout)
        });
        if urgent_due_at <= now {
            lanes.pending.insert(Signals::URGENT);
        }
        normal_due_at.min(urgent_due_at)
    }

    pub fn run_periodic_work<S>(&mut self, lanes: &mut StripeLanes<S>, now: Ticks) {
        self.retire_and_flush(lanes, now);
        // On a worker that never parks, this poll is the backstop for a lost notification.
        if lanes.urgent.count_watched_lanes() > 0 {
            lanes.pending.insert(Signals::URGENT);
        }
        for inbox in lanes.get_inboxes().into_iter().filter(|inbox| inbox.has_many_lanes()) {
            inbox.arm_idle_lanes(now, self.period);
            if now >= self.next_barrier_at && inbox.make_idle_lanes_dormant() {
                self.next_barrier_at = now + self.barrier_interval;
                self.barrier_interval = (self.barrier_interval * 2).min(self.max_barrier_interval);
            }
        }
        self.next_run_at = now + self.period;
    }
}
