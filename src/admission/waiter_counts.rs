//! Counts the submits that are waiting for capacity in one queue, so that a new submit can avoid overtaking them.
//!
//! Relaxed throughout: the counts affect only fairness. `submit::capacity` describes how they are used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::os::clock::{duration_to_ns, instant_to_ns};

/// A future may never be polled again after it is woken. After this time, other submits stop waiting for it.
const WOKEN_FUTURE_TIMEOUT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct WaiterCounts {
    /// The number of submits that have had to wait, and have not completed.
    total_count: AtomicU32,
    /// The number of `QueuedGuard`s: waiters that are asleep, and blocking calls, which always retry when woken.
    queued_count: AtomicU32,
    /// When a future was last woken, or last retried after that.
    last_activity_ns: AtomicU64,
}

impl WaiterCounts {
    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        self.get_total_count() > 0
    }

    pub fn get_total_count(&self) -> u32 {
        self.total_count.load(Relaxed)
    }

    fn record_future_activity(&self) {
        self.last_activity_ns.store(instant_to_ns(Instant::now()), Relaxed);
    }

    pub fn has_queued_waiters(&self) -> bool {
        self.queued_count.load(Relaxed) > 0
    }

    /// Returns whether the futures that have been woken can still be expected to retry.
    pub fn is_future_active(&self) -> bool {
        let elapsed_ns = instant_to_ns(Instant::now()).saturating_sub(self.last_activity_ns.load(Relaxed));
        elapsed_ns < duration_to_ns(WOKEN_FUTURE_TIMEOUT)
    }
}

/// Counts a submit as a waiter until it is dropped.
pub(crate) struct WaiterGuard(Arc<WaiterCounts>);

impl WaiterGuard {
    /// A retry shows that the runtime is polling, however long ago the futures were woken.
    pub fn record_future_retry(&self) {
        self.0.record_future_activity();
    }

    pub fn new(counts: &Arc<WaiterCounts>) -> Self {
        counts.total_count.fetch_add(1, Relaxed);
        Self(Arc::clone(counts))
    }
}

impl Drop for WaiterGuard {
    fn drop(&mut self) {
        self.0.total_count.fetch_sub(1, Relaxed);
    }
}

/// Counts a waiter as queued until it is dropped.
pub(crate) struct QueuedGuard {
    counts: Arc<WaiterCounts>,
    is_future: bool,
}

impl QueuedGuard {
    pub fn new(waiter: &WaiterGuard, is_future: bool) -> Self {
        waiter.0.queued_count.fetch_add(1, Relaxed);
        Self { counts: Arc::clone(&waiter.0), is_future }
    }
}

impl Drop for QueuedGuard {
    fn drop(&mut self) {
        if self.is_future {
            self.counts.record_future_activity();
        }
        self.counts.queued_count.fetch_sub(1, Relaxed);
    }
}
