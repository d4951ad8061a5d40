//! The failures that a flush reports: a stripe's failed batch-end hooks, and the backlogs that a helper has cancelled.
//!
//! A hook can fail before its submitter calls `flush`, so a failure is kept until a flush has reported it. Every flush
//! that is in progress at that time reports it too. So does every later flush while the failure is *unresolved*: until
//! a later hook has returned, or the state has been repaired.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::error::Error;
use crate::primitives::{Mutex, lock};

/// Relaxed throughout: a flush reads these after the lane's `committed` count, or after the reply of `recover`.
#[derive(Default)]
pub(crate) struct FlushFailures {
    /// Written by the stripe.
    failure_count: AtomicU64,
    /// The highest `failure_count` that a flush has reported.
    reported_count: AtomicU64,
    /// Written by the stripe.
    is_unresolved: AtomicBool,
    latest_error: Mutex<Option<Error>>,
}

impl FlushFailures {
    pub fn record(&self, error: Error) {
        *lock(&self.latest_error) = Some(error);
        self.failure_count.fetch_add(1, Relaxed);
        self.is_unresolved.store(true, Relaxed);
    }

    /// Records a failure that only the flushes in progress, or else the next one, report.
    pub fn record_transient(&self, error: Error) {
        self.record(error);
        self.resolve();
    }

    pub fn resolve(&self) {
        // A store after every batch would take the cache line from the threads that flush.
        if self.is_unresolved.load(Relaxed) {
            self.is_unresolved.store(false, Relaxed);
        }
    }

    pub fn mark_all_reported(&self) {
        self.reported_count.fetch_max(self.failure_count.load(Relaxed), Relaxed);
    }

    /// A flush reads this when it begins, and passes it to [`Self::check_failures_since`].
    pub fn get_reported_count(&self) -> u64 {
        self.reported_count.load(Relaxed)
    }

    /// Returns the latest failure if it was recorded after the first `reported_count` failures, or is unresolved.
    pub fn check_failures_since(&self, reported_count: u64) -> Result<(), Error> {
        if self.failure_count.load(Relaxed) == reported_count && !self.is_unresolved.load(Relaxed) {
            return Ok(());
        }
        self.mark_all_reported();
        lock(&self.latest_error).clone().map_or(Ok(()), Err)
    }
}
