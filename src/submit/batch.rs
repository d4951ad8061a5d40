//! A batch of submits, which publishes each lane once.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;

use super::calls::define_batchable_methods;
use super::capacity::FullPolicy;
use super::key::{Key, KeyFor};
use super::lane_source::{BorrowedLanes, LaneSource};
use super::request::{Plain, Shape};
use super::submitter::Submitter;
use crate::error::SubmitError;
use crate::keyed::Keyed;
use crate::task::LookAhead;

/// Submits tasks during one call of [`Producer::batch`](crate::Producer::batch) or
/// [`Handle::batch`](crate::Handle::batch). It is not `Send`.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build()?;
/// let packet = [("XBT", 3), ("ETH", 5), ("XBT", 4)];
/// executor.producer().batch(|batch| {
///     packet.into_iter().try_for_each(|(pair, lots)| batch.execute(pair, move |_| println!("{lots} {pair}")))
/// })?;
/// assert_eq!(executor.shutdown().completed, 3);
/// # anyhow::Ok(())
/// ```
pub struct Batch<'a, S: 'static> {
    submitter: &'a Submitter<S>,
    lanes: BorrowedLanes<'a, S, true>,
    /// A handle's batch holds the calling thread's lanes, and must release them on the same thread.
    not_send: PhantomData<*mut ()>,
}

impl<'a, S: 'static> Batch<'a, S> {
    #[inline(always)]
    pub(super) fn new(submitter: &'a Submitter<S>, lanes: BorrowedLanes<'a, S, true>) -> Self {
        Self { submitter, lanes, not_send: PhantomData }
    }

    #[inline(always)]
    fn as_parts(&mut self) -> (&Submitter<S>, BorrowedLanes<'_, S, true>) {
        (self.submitter, self.lanes.reborrow())
    }

    /// Like [`Producer::execute`](crate::Producer::execute). `Ok` means that `task` is accepted, regardless of the
    /// other submits of the batch.
    #[inline(always)]
    #[track_caller]
    pub fn execute<F>(&mut self, key: impl KeyFor<S>, task: F) -> Result<(), SubmitError<F>>
    where
        F: FnOnce(&mut S) + Send + 'static,
    {
        Plain { key, closure: task }.send(self.submitter, self.lanes.reborrow(), FullPolicy::ByPolicy)
    }
}

define_batchable_methods!(Batch<'_>, &mut Self);

impl<S> Drop for Batch<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        release_lanes(self.lanes.reborrow());
    }
}

#[inline(never)]
fn release_lanes<S: 'static>(mut lanes: BorrowedLanes<'_, S, true>) {
    lanes.with_lanes(|lanes| {
        for lane in lanes {
            lane.release_batch();
        }
    });
}

impl<S> fmt::Debug for Batch<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("executor", &self.submitter.core.name).finish_non_exhaustive()
    }
}
