//! A submitter that owns its lanes.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::batch::Batch;
use super::calls::{define_batchable_methods, define_submit_methods};
use super::capacity::FullPolicy;
use super::key::{At, Key, KeyFor};
use super::lane_source::{BorrowedLanes, OwnedLanes};
use super::reply::{Replies, Reply, WithReply};
use super::request::{Plain, RequestBuilder, Shape};
use super::submitter::Submitter;
use crate::error::{Error, SubmitError};
use crate::keyed::Keyed;
use crate::task::LookAhead;

/// Submits tasks with the least overhead, through its own lane to each stripe. It is `Send`, but not `Sync`.
///
/// Its queued tasks still run after it is dropped. Its lanes are then freed, unless a new producer reuses them first.
///
/// It takes 1,280 bytes, so that a submit follows few pointers. Keep it on the stack or in the state of its feed.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build_with(|_| 0_u64)?;
/// let mut producer = executor.producer();
/// let submit_trades = move || (1..=4).try_for_each(|lots| producer.execute("XBT", move |sum| *sum += lots));
/// std::thread::spawn(submit_trades).join().unwrap()?;
/// assert_eq!(executor.submit("XBT", |sum| *sum)?.wait()?, 10);
/// # anyhow::Ok(())
/// ```
pub struct Producer<S = ()> {
    lanes: OwnedLanes<S>,
    submitter: Arc<Submitter<S>>,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Producer>() == 1280);

impl<S: 'static> Producer<S> {
    pub(super) fn new(submitter: Arc<Submitter<S>>) -> Self {
        Self { lanes: OwnedLanes::open(&submitter.factories, submitter.router.clone()), submitter }
    }

    define_submit_methods!(&mut Self);

    #[inline(always)]
    pub(super) fn as_parts(&mut self) -> (&Submitter<S>, &mut OwnedLanes<S>) {
        (&self.submitter, &mut self.lanes)
    }

    #[inline(always)]
    fn borrow_lanes<const IS_BATCH: bool>(&mut self) -> (&Submitter<S>, BorrowedLanes<'_, S, IS_BATCH>) {
        (&self.submitter, BorrowedLanes::Producer(&mut self.lanes))
    }
}

define_batchable_methods!(Producer, &mut Self);

impl<S> fmt::Debug for Producer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("executor", &self.submitter.core.name).finish_non_exhaustive()
    }
}
