//! The end of an ordered channel that receives results.

use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::error::{Error, ErrorKind};
use crate::runtime::Core;
use crate::submit::promise::{Outcome, explain_cancellation};
use crate::sync::result_ring::Reader;
use crate::wait::Blockers;

/// Receives the results of an [`OrderedSender`](crate::OrderedSender)'s tasks, in the order of their submits.
///
/// A task that panicked, or was cancelled or discarded, has an error in its position: [`ErrorKind::Panicked`] or
/// [`ErrorKind::Cancelled`].
///
/// An error for which [`is_task_queued`](Error::is_task_queued) is `true` takes no position, and the next call waits for
/// the same result again. It is [`ErrorKind::Poisoned`] if that task cannot run before a repair, and
/// [`ErrorKind::Deadlock`] if it depends on the caller.
pub struct OrderedReceiver<T> {
    reader: Reader<Outcome<T>>,
    core: Arc<Core>,
}

impl<T> OrderedReceiver<T> {
    pub(super) fn new(core: Arc<Core>, reader: Reader<Outcome<T>>) -> Self {
        Self { reader, core }
    }

    /// Blocks until the next result is available. Returns `None` once the channel [is finished](Self::is_finished).
    #[inline]
    pub fn recv(&mut self) -> Option<Result<T, Error>> {
        self.poll_result(None).unwrap_or_else(|| self.wait_for_result())
    }

    /// Like [`recv`](Self::recv), but also returns `None` if the next result is not available yet.
    #[inline]
    pub fn try_recv(&mut self) -> Option<Result<T, Error>> {
        let result = self.poll_result(None);
        if result.is_none() {
            self.core.wait_strategy.yield_to_simulation();
        }
        result.flatten()
    }

    /// Like [`recv`](Self::recv), but does not block the async runtime. Dropping the future loses no result.
    pub async fn recv_async(&mut self) -> Option<Result<T, Error>> {
        let strategy = self.core.wait_strategy;
        let outcome = strategy.await_ready(|waker| self.poll_result(waker)).await;
        outcome.unwrap_or_else(|kind| Some(Err(self.core.make_wait_error(kind))))
    }

    /// Returns whether the sender has been dropped, and every result has been received.
    pub fn is_finished(&self) -> bool {
        self.reader.is_finished()
    }

    /// Returns the result of `recv`, or `None` while it is pending.
    #[inline(always)]
    fn poll_result(&mut self, waker: Option<&Waker>) -> Option<Option<Result<T, Error>>> {
        match self.reader.poll_value(waker) {
            Poll::Ready(Ok(outcome)) => Some(Some(outcome.map_err(|error| *error))),
            Poll::Ready(Err(stripe)) => Some(Some(Err(self.make_cancellation_error(stripe as usize)))),
            Poll::Pending if self.reader.is_finished() => Some(None),
            Poll::Pending => self.find_wait_error().map(|error| Some(Err(error))),
        }
    }

    #[inline(never)]
    fn wait_for_result(&mut self) -> Option<Result<T, Error>> {
        let strategy = self.core.wait_strategy;
        let outcome = strategy.block_until(self, Self::poll_result, Self::get_blockers);
        outcome.unwrap_or_else(|kind| Some(Err(self.core.make_wait_error(kind))))
    }

    /// Returns an error if the next result cannot arrive.
    #[inline]
    fn find_wait_error(&self) -> Option<Error> {
        if self.core.wait_strategy.is_forked() {
            return Some(self.core.make_wait_error(ErrorKind::Forked));
        }
        if !self.reader.is_next_notified() {
            return None;
        }
        let health = &self.core.stripes[self.reader.get_next_tag()? as usize].health;
        let error = health.get_wait_error(/* is_task_queued */ true)?;
        // The task may have run since the first check, and a later task may have poisoned the stripe again.
        self.reader.is_next_notified().then_some(error)
    }

    fn get_blockers(&self) -> Blockers {
        Blockers::from_iter(self.reader.get_next_tag().map(|stripe| vec![self.core.workers[stripe as usize].id]))
    }

    #[cold]
    fn make_cancellation_error(&self, stripe: usize) -> Error {
        explain_cancellation(&self.core.stripes[stripe].health).unwrap_or_else(|| {
            Error::from(ErrorKind::Cancelled).with_stripe(stripe).with_executor(self.core.get_label())
        })
    }
}

impl<T> fmt::Debug for OrderedReceiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OrderedReceiver").field("executor", &self.core.name).finish_non_exhaustive()
    }
}
