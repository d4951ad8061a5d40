//! The atomic word through which other threads signal a worker, and on which the worker parks.
//!
//! The word holds the pending signals and the `PARKED` bit. Every modification is a read-modify-write, so either
//! `notify` sees `PARKED` and wakes the worker, or `park` sees the signal and does not block.

use std::ops::{BitAnd, BitOr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Wake, Waker};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::os::futex::Futex;
#[cfg(all(feature = "fd", unix))]
use crate::os::poller::Poller;

/// A bit set of the reasons for a notification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signals(u32);

impl Signals {
    pub const NONE: Self = Self(0);
    /// A normal lane is new, has been abandoned by its producer, or has a task that the stripe may not be polling for.
    pub const LANES: Self = Self(1 << 1);
    /// The equivalent of `LANES` for the urgent lanes.
    pub const URGENT: Self = Self(1 << 2);
    /// An unordered task is queued.
    pub const UNORDERED: Self = Self(1 << 3);
    /// A caller is waiting for tasks that may be in an open batch.
    pub const FLUSH_BATCHES: Self = Self(1 << 4);
    /// A caller has registered a waker, and is waiting for the worker to make progress.
    pub const WAITERS: Self = Self(1 << 5);
    /// No more tasks are accepted. The worker must run the queued tasks and exit.
    pub const DRAIN: Self = Self(1 << 6);
    /// The worker must cancel tasks instead of running them.
    pub const ABORT: Self = Self(1 << 7);
    /// A request to repair the stripe's state is pending.
    pub const REPAIR: Self = Self(1 << 8);
    /// A submit was counted and then rejected, so the stripe's cached backlog counts may be too large.
    pub const RECOUNT: Self = Self(1 << 9);
    /// Only inside submits are accepted, and a poisoned stripe no longer waits for a repair.
    pub const CLOSING: Self = Self(1 << 10);
    /// The lanes' memory budget is low, so the stripe should free the memory of idle lanes.
    pub const RECLAIM: Self = Self(1 << 11);
    /// A task of this stripe has exceeded a queue's capacity, so the stripe must pause.
    pub const PAUSE: Self = Self(1 << 12);
    /// The stripe has a new source or an earlier timer, or may resume running its timers and sources.
    pub const TIMERS: Self = Self(1 << 13);
    /// A lane has memory from the overflow budget, which must be freed as soon as the lane is idle.
    pub const OVERFLOW: Self = Self(1 << 14);
    /// Unparks the worker, and requests nothing else.
    pub const WAKE: Self = Self(1 << 15);
    /// A lane or the pool has a warm-up task. It is the only signal that does not unpark the worker.
    pub const WARM_UP: Self = Self(1 << 16);
    /// The stripe has deferred its batch-end hook. It is never sent, and is only pending.
    pub const BATCH: Self = Self(1 << 17);
    /// The stripe has reached a multi-key task. It is pending until that task has finished.
    pub const BARRIER: Self = Self(1 << 18);
    /// A checkpoint has started, has a new gate, or has reached its next stage.
    pub const CHECKPOINT: Self = Self(1 << 19);
    /// The stripe takes part in a checkpoint. It is never sent, and is only pending.
    pub const IN_CHECKPOINT: Self = Self(1 << 20);

    #[inline(always)]
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn insert(&mut self, signals: Self) {
        self.0 |= signals.0;
    }

    pub fn remove(&mut self, signals: Self) {
        self.0 &= !signals.0;
    }
}

impl BitAnd for Signals {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Signals {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

const PARKED: u32 = 1;
/// Set with `PARKED` if the worker accepts no unordered task, so that the pool does not wake it for one.
const PAUSED: u32 = 1 << 31;
/// Set with `PARKED` if the worker blocks in its poller instead of on the futex.
const POLLING: u32 = 1 << 30;

#[derive(Default)]
pub(crate) struct Doorbell {
    futex: CachePadded<Futex>,
    #[cfg(all(feature = "fd", unix))]
    poller: std::sync::OnceLock<Poller>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParkMode {
    /// The worker blocks on the futex.
    Normal,
    /// The worker blocks on the futex, but [`Doorbell::is_parked`] returns false.
    Paused,
    /// The worker blocks in its poller, so an event on a registered file descriptor also wakes it.
    Polling,
}

impl ParkMode {
    fn to_bits(self) -> u32 {
        match self {
            Self::Normal => PARKED,
            Self::Paused => PARKED | PAUSED,
            Self::Polling => PARKED | POLLING,
        }
    }
}

impl Doorbell {
    /// Adds `signals` to the pending signals. Returns true if this call woke the worker.
    pub fn notify(&self, signals: Signals) -> bool {
        // Release: pairs with the Acquire in `take_signals`, after which the cause of the signal is visible.
        let previous_bits = self.futex.word.fetch_or(signals.0, Release);
        let must_wake =
            previous_bits & !(PAUSED | POLLING | Signals::WARM_UP.0) == PARKED && signals != Signals::WARM_UP;
        if must_wake {
            self.wake_worker(previous_bits);
        }
        must_wake
    }

    /// Returns whether the worker is parked, and has been notified of warm-up tasks and nothing else.
    pub fn is_deferring_warm_ups(&self) -> bool {
        self.is_parked() && self.has_signal(Signals::WARM_UP)
    }

    fn wake_worker(&self, _park_bits: u32) {
        #[cfg(all(feature = "fd", unix))]
        if _park_bits & POLLING != 0 {
            // The worker created the poller before it parked, but this thread has not synchronised with that, so
            // `OnceLock::get` could return `None`.
            self.poller.wait().wake();
            return;
        }
        self.futex.wake();
    }

    /// Returns the worker's poller, which the first call creates. Only the worker calls this.
    #[cfg(all(feature = "fd", unix))]
    pub fn get_or_create_poller(&self) -> std::io::Result<&Poller> {
        if let Some(poller) = self.poller.get() {
            return Ok(poller);
        }
        let poller = Poller::new()?;
        Ok(self.poller.get_or_init(|| poller))
    }

    /// Returns a waker that sends [`Signals::WAKE`].
    pub fn make_waker(self: &Arc<Self>) -> Waker {
        Waker::from(Arc::clone(self))
    }

    #[inline(always)]
    pub fn is_signalled(&self) -> bool {
        // Relaxed: `take_signals` synchronises. By coherence, this load sees every notification that happened before
        // the submit of a task that the worker has seen.
        self.futex.word.load(Relaxed) != 0
    }

    pub fn has_signal(&self, signals: Signals) -> bool {
        // Relaxed: the result is only a hint.
        Signals(self.futex.word.load(Relaxed)).intersects(signals)
    }

    /// Returns whether the worker is parked, is not paused, and has not been woken yet.
    pub fn is_parked(&self) -> bool {
        // Relaxed: the result is only a hint, unless the caller has executed a fence.
        self.futex.word.load(Relaxed) & !(POLLING | Signals::WARM_UP.0) == PARKED
    }

    /// Returns the pending signals and clears them. Only the worker calls this.
    pub fn take_signals(&self) -> Signals {
        // Acquire: pairs with the Release in `notify`.
        Signals(self.futex.word.swap(0, Acquire))
    }

    /// Blocks until a notification arrives or `timeout` elapses. Only the worker calls this.
    ///
    /// `is_still_idle` is called after `PARKED` has been set. If it returns false, the worker does not block.
    pub fn park(&self, timeout: Duration, is_still_idle: impl FnOnce() -> bool) {
        self.park_with_mode(ParkMode::Normal, timeout, is_still_idle);
    }

    /// Like [`Self::park`], but blocks as `mode` specifies.
    pub fn park_with_mode(&self, mode: ParkMode, timeout: Duration, is_still_idle: impl FnOnce() -> bool) {
        let park_bits = mode.to_bits();
        // Relaxed, for both updates: no read depends on them, and `take_signals` synchronises afterwards.
        let previous_bits = self.futex.word.fetch_or(park_bits, Relaxed);
        if previous_bits == 0 && is_still_idle() {
            match mode {
                #[cfg(all(feature = "fd", unix))]
                ParkMode::Polling => self.poller.wait().wait(timeout),
                _ => self.futex.wait(park_bits, timeout),
            }
        }
        self.futex.word.fetch_and(!park_bits, Relaxed);
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.notify(Signals::WAKE);
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_warm_up_signal_does_not_wake_the_worker_or_prevent_a_later_wake_up() {
        let doorbell = Doorbell::default();
        doorbell.park(Duration::ZERO, || {
            assert!(!doorbell.notify(Signals::WARM_UP));
            assert!(doorbell.is_deferring_warm_ups());
            assert!(doorbell.notify(Signals::LANES));
            assert!(!doorbell.is_deferring_warm_ups());
            false
        });
        assert_eq!(doorbell.take_signals(), Signals::WARM_UP | Signals::LANES);
    }
}
