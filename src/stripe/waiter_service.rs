//! Wakes the callers that wait for a stripe, and frees the memory of idle lanes for those that need it.

use super::core::StripeCore;
use crate::os::Ticks;
use crate::runtime::Phase;
use crate::sync::Signals;
use crate::wait::WakeSummary;

/// Up to this many waiters are checked after every time slice. More are checked once a period, or when the stripe is
/// idle.
const MAX_WAITERS_PER_SLICE: usize = 16;
/// A lane that has had no task for this many periods counts as idle.
const IDLE_LANE_PERIODS: u64 = 10;

pub(crate) struct WaiterService {
    /// Some waiter's condition may have become true since the latest check.
    is_stale: bool,
    waiter_count: usize,
    /// Some waiter needs memory that other lanes hold.
    is_out_of_memory: bool,
    /// The rate limit of the expensive operations.
    period: Ticks,
    next_periodic_check_at: Ticks,
    next_reclaim_at: Ticks,
}

impl WaiterService {
    pub(super) fn new(period: Ticks) -> Self {
        Self {
            is_stale: true,
            waiter_count: 0,
            is_out_of_memory: false,
            period,
            next_periodic_check_at: Ticks::ZERO,
            next_reclaim_at: Ticks::ZERO,
        }
    }

    #[inline(always)]
    pub fn record_progress(&mut self) {
        self.is_stale = true;
    }

    /// Returns whether a rate limit has postponed work, so that the worker must not park for long.
    pub(super) fn has_deferred_work(&self, pending: Signals) -> bool {
        pending.intersects(Signals::RECLAIM) || (pending.intersects(Signals::WAITERS) && self.is_stale)
    }

    /// Wakes the waiters whose condition holds, including the pool's if the worker runs unordered tasks.
    pub fn wake_waiters<S>(&mut self, core: &mut StripeCore<'_, S>, is_idle: bool, now: Ticks) {
        let is_periodic_check = now >= self.next_periodic_check_at;
        if !self.is_stale || !(is_periodic_check || is_idle || self.waiter_count <= MAX_WAITERS_PER_SLICE) {
            return;
        }
        if is_periodic_check {
            self.next_periodic_check_at = now + self.period;
        }
        // A closing stripe increments the count only when it has no due timer: see `timer_cutoff`.
        if core.lanes.phase == Phase::Open {
            core.status.increment_service_count();
        }

        let executor = core.runner.core;
        let stripe_summary = core.status.waiters.wake_ready_waiters(executor, is_periodic_check);
        let pool_summary = if core.runner.context.queue.is_some() {
            executor.pool_waiters.queue.wake_ready_waiters(executor, is_periodic_check)
        } else {
            WakeSummary::default()
        };
        self.waiter_count = stripe_summary.waiter_count + pool_summary.waiter_count;
        self.is_stale = stripe_summary.is_unfinished || pool_summary.is_unfinished;
        self.is_out_of_memory = stripe_summary.is_out_of_memory;
        if self.waiter_count == 0 {
            core.lanes.pending.remove(Signals::WAITERS);
        }
        if self.is_out_of_memory {
            core.lanes.pending.insert(Signals::RECLAIM);
        }
    }

    #[cold]
    pub fn reclaim_idle_lanes<S>(&mut self, core: &mut StripeCore<'_, S>, now: Ticks) {
        if now < self.next_reclaim_at {
            return;
        }
        core.lanes.refresh_inboxes();
        // A lane that has had a task recently keeps its memory, unless another lane cannot get any.
        let idle_since =
            if self.is_out_of_memory { Ticks::MAX } else { now.saturating_sub(self.period * IDLE_LANE_PERIODS) };
        for inbox in core.lanes.get_inboxes() {
            inbox.reclaim_idle_lanes(idle_since);
        }
        core.lanes.pending.remove(Signals::RECLAIM);
        self.next_reclaim_at = now + self.period;
        self.is_stale = true;
    }
}
