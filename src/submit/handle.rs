//! A submitter that any number of threads can share.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::batch::Batch;
use super::calls::{define_batchable_methods, define_submit_methods};
use super::capacity::FullPolicy;
use super::key::{At, Key, KeyFor};
use super::lane_source::BorrowedLanes;
use super::producer::Producer;
use super::reply::{Replies, Reply, WithReply};
use super::request::{Plain, RequestBuilder, Shape};
use super::submitter::Submitter;
use crate::error::{Error, SubmitError};
use crate::keyed::Keyed;
use crate::runtime::Core;
use crate::task::LookAhead;

/// Submits tasks from any thread, and observes the executor. An [`Executor`](crate::Executor) dereferences to it.
///
/// A thread's first submit to a stripe opens a small lane, which grows with the load. On that thread, all handles of
/// the executor share those lanes until the thread exits.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build_with(|_| 0_u64)?;
/// let handle = executor.handle();
/// std::thread::scope(|scope| {
///     for _ in 0..3 {
///         scope.spawn(|| handle.execute("XBT", |count| *count += 1).unwrap());
///     }
/// });
/// assert_eq!(handle.submit("XBT", |count| *count)?.wait()?, 3);
/// # anyhow::Ok(())
/// ```
pub struct Handle<S = ()> {
    submitter: Arc<Submitter<S>>,
}

impl<S: 'static> Handle<S> {
    pub(crate) fn new(submitter: Submitter<S>) -> Self {
        Self { submitter: Arc::new(submitter) }
    }

    pub(crate) fn core(&self) -> &Core {
        &self.submitter.core
    }

    pub(crate) fn get_shared_core(&self) -> &Arc<Core> {
        &self.submitter.core
    }

    /// Returns a producer, which has its own lane to each stripe. The lanes' memory is prefaulted.
    pub fn producer(&self) -> Producer<S> {
        Producer::new(Arc::clone(&self.submitter))
    }

    /// Returns a handle for the urgent priority class. Its keyed tasks overtake their stripe's normal backlog as soon
    /// as the running task ends, and keep their order among themselves. After 40 µs of urgent tasks, or 64 consecutive
    /// ones, one normal task runs.
    ///
    /// The urgent class has its own lanes, so a full normal lane does not block it. A producer from this handle is also
    /// urgent. Urgent unordered tasks share one queue, which every worker polls first, even if stealing is disabled.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(1).build_with(|_| Vec::new())?;
    /// let handle = executor.handle();
    /// let submit_both = move |_: &mut Vec<&str>| {
    ///     handle.execute("XBT", |events| events.push("quote")).unwrap();
    ///     handle.urgent().execute("XBT", |events| events.push("cancel")).unwrap();
    /// };
    /// executor.submit("XBT", submit_both)?.wait()?;
    /// assert_eq!(executor.submit("XBT", |events| events.clone())?.wait()?, ["cancel", "quote"]);
    /// # anyhow::Ok(())
    /// ```
    pub fn urgent(&self) -> &Self {
        self.submitter.urgent.as_ref().unwrap_or(self)
    }

    define_submit_methods!(&Self);

    #[inline(always)]
    pub(super) fn get_submitter(&self) -> &Submitter<S> {
        &self.submitter
    }

    #[inline(always)]
    pub(super) fn as_parts(&self) -> (&Submitter<S>, &Submitter<S>) {
        (&self.submitter, &self.submitter)
    }

    #[inline(always)]
    fn borrow_lanes<const IS_BATCH: bool>(&self) -> (&Submitter<S>, BorrowedLanes<'_, S, IS_BATCH>) {
        (&self.submitter, BorrowedLanes::Thread(&self.submitter))
    }
}

define_batchable_methods!(Handle, &Self);

impl<S> Clone for Handle<S> {
    fn clone(&self) -> Self {
        Self { submitter: Arc::clone(&self.submitter) }
    }
}

impl<S> fmt::Debug for Handle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("executor", &self.submitter.core.name).finish_non_exhaustive()
    }
}
