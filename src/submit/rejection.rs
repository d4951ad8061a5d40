//! Why a submit is rejected, and how a rejection is counted and described.

use std::sync::atomic::Ordering::Relaxed;

use super::capacity::FullPolicy;
use super::submitter::Submitter;
use crate::admission::PushError;
use crate::config::WhenFull;
use crate::error::{Error, ErrorKind, SubmitError};
use crate::runtime::get_current_stripe;
use crate::warm_up::is_warming_up;

/// Returns whether `error` reports a full queue to a caller that overrode the policy, and so expects to retry.
pub(super) fn is_retryable(error: PushError, policy: FullPolicy) -> bool {
    policy != FullPolicy::ByPolicy
        && matches!(error, PushError::Full | PushError::Quiesced | PushError::Failed(ErrorKind::Timeout))
}

impl<S: 'static> Submitter<S> {
    /// Checks that the calling thread may submit to `stripe`. Returns `Ok(true)` if every thread may.
    pub(super) fn check_access(&self, stripe: usize) -> Result<bool, PushError> {
        let is_open_to_all = self.core.check_access()?;
        self.core.stripes[stripe].health.check_accepting().map_err(PushError::Failed)?;
        Ok(is_open_to_all)
    }

    /// Makes all the checks of a lane, except for capacity, for a call that has not reached one.
    pub(super) fn check_accepting(&self, stripe: usize) -> Result<(), PushError> {
        if self.core.wait_strategy.is_forked() {
            return Err(PushError::Failed(ErrorKind::Forked));
        }
        if self.core.is_closed() {
            return Err(PushError::Failed(ErrorKind::Closed));
        }
        self.check_access(stripe)?;
        Ok(())
    }

    /// A full lane stays full while its stripe waits for a poisoned one, so the submit fails as it would there.
    pub(super) fn refine_push_error(&self, stripe: usize, error: PushError) -> PushError {
        if error == PushError::Full && self.core.stripes[stripe].health.needs_repair() {
            PushError::Failed(ErrorKind::Poisoned)
        } else {
            error
        }
    }

    /// Counts a task that `stripe` has not accepted. Returns its error, or `None` if the policy discards the task.
    #[inline(never)]
    pub(super) fn reject_keyed(&self, stripe: usize, error: PushError, policy: FullPolicy) -> Option<Error> {
        let counters = &self.core.workers[stripe].counters;
        let may_discard = match error {
            PushError::Full => self.when_full == WhenFull::Discard,
            PushError::Quiesced => is_warming_up(),
            _ => false,
        };
        // Relaxed throughout: these are only statistics.
        if may_discard && policy == FullPolicy::ByPolicy {
            counters.discarded.fetch_add(1, Relaxed);
            if !is_warming_up() {
                self.core.record_discard(stripe);
            }
            return None;
        }
        let counter = if is_retryable(error, policy) { &counters.retries } else { &counters.rejected };
        counter.fetch_add(1, Relaxed);

        let error = match error {
            PushError::Full | PushError::Quiesced => ErrorKind::Full.into(),
            PushError::Failed(kind) => {
                self.core.stripes[stripe].health.explain_rejection(kind).unwrap_or_else(|| kind.into())
            }
            PushError::BehindGate => Error::new_invalid(
                "a task cannot submit to several stripes through a producer that an outside thread has used since a \
                 checkpoint's start; give tasks a producer of their own, or a handle",
            ),
            PushError::OverflowLimit => self.core.report_inside_limit(stripe),
            PushError::OutOfMemory => self.make_lane_allocation_error(stripe),
        };
        Some(error.with_stripe(stripe).with_executor(self.core.get_label()))
    }

    fn make_lane_allocation_error(&self, stripe: usize) -> Error {
        let settings = if matches!(self.when_full, WhenFull::Grow { .. }) {
            "`lane_bytes` or `when_full`'s `max_bytes`"
        } else {
            "`lane_bytes`"
        };
        let inside_setting = if get_current_stripe().is_some() { ", or `inside_bytes`" } else { "" };
        Error::new(
            ErrorKind::Unavailable,
            format!("cannot allocate a lane to stripe {stripe}; decrease {settings}{inside_setting}"),
        )
    }

    /// Counts the rejection of a task that has no stripe.
    pub(super) fn reject_unrouted<F>(&self, error: Error, closure: F) -> SubmitError<F> {
        // Relaxed: it is only a statistic.
        self.core.pool.rejected_count.fetch_add(1, Relaxed);
        SubmitError::new(error.with_executor(self.core.get_label()), closure)
    }
}
