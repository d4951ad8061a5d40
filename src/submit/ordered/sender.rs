//! The end of an ordered channel that submits tasks.

use std::fmt;
use std::mem::DropGuard;
use std::pin::pin;
use std::task::Waker;

use crate::error::{Error, ErrorKind, SubmitError};
use crate::runtime::{Core, get_current_stripe};
use crate::submit::capacity::FullPolicy;
use crate::submit::key::sealed::Address;
use crate::submit::lane_source::LaneSource;
use crate::submit::promise::{Outcome, ReplyTask};
use crate::submit::{KeyFor, Producer, States};
use crate::sync::result_ring::Writer;
use crate::task::TaskName;
use crate::wait::Blockers;
use crate::warm_up::is_warming_up;

/// Submits tasks whose results go to an [`OrderedReceiver`](crate::OrderedReceiver). It has its own lanes, as a
/// [`Producer`] does. See [`Handle::create_ordered_channel`](crate::Handle::create_ordered_channel).
///
/// While the channel is full, a submit waits for the receiver, regardless of the [`WhenFull`](crate::WhenFull) policy.
/// So a thread that owns both ends must receive before it exceeds the capacity. On a stripe, a blocking submit fails with
/// [`Full`](ErrorKind::Full) instead.
///
/// A rejected task takes no position in the channel. Once the receiver has been dropped, submits fail with
/// [`Closed`](ErrorKind::Closed). Dropping either end cancels no task.
pub struct OrderedSender<S, T> {
    producer: Producer<S>,
    writer: Writer<Outcome<T>>,
}

impl<S: 'static, T: Send + 'static> OrderedSender<S, T> {
    pub(super) fn new(producer: Producer<S>, writer: Writer<Outcome<T>>) -> Self {
        Self { producer, writer }
    }

    /// Like [`Producer::submit`], but the result goes to the channel.
    #[inline(always)]
    #[track_caller]
    pub fn submit<F>(&mut self, key: impl KeyFor<S>, task: F) -> Result<(), SubmitError<F>>
    where
        F: FnOnce(&mut S) -> T + Send + 'static,
    {
        self.send_keyed(key, task, FullPolicy::ByPolicy)
    }

    /// Like [`submit`](Self::submit), but fails with [`Full`](ErrorKind::Full) if the channel or the lane is full.
    #[inline(always)]
    #[track_caller]
    pub fn try_submit<F>(&mut self, key: impl KeyFor<S>, task: F) -> Result<(), SubmitError<F>>
    where
        F: FnOnce(&mut S) -> T + Send + 'static,
    {
        self.send_keyed(key, task, FullPolicy::Try)
    }

    /// Like [`submit`](Self::submit), but waits for the channel and the lane without blocking the async runtime. If the
    /// future is dropped before it is ready, the task has not been accepted.
    #[track_caller]
    pub fn submit_async<F>(&mut self, key: impl KeyFor<S>, task: F) -> impl Future<Output = Result<(), SubmitError<F>>>
    where
        F: FnOnce(&mut S) -> T + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        async move {
            let (submitter, lanes) = self.producer.as_parts();
            let (stripe, closure) = submitter.route_closure(lanes.compute_address(&key), task)?;
            if let Err(error) = wait_for_position_async(&submitter.core, &mut self.writer).await {
                return Err(submitter.reject_unrouted(error, closure));
            }
            let task = ReplyTask { closure, promise: self.writer.reserve(stripe as u32) };
            revoke_if_dropped(&mut self.writer, submitter.send_keyed_async(lanes, Address::Index(stripe), key, task))
                .await
        }
    }

    /// Like [`Producer::submit_multi`], but the result goes to the channel.
    #[inline(always)]
    #[track_caller]
    pub fn submit_multi<F, const N: usize>(&mut self, keys: [impl KeyFor<S>; N], task: F) -> Result<(), SubmitError<F>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
    {
        self.send_multi(keys, task, FullPolicy::ByPolicy)
    }

    /// The multi-key form of [`try_submit`](Self::try_submit).
    #[inline(always)]
    #[track_caller]
    pub fn try_submit_multi<F, const N: usize>(
        &mut self,
        keys: [impl KeyFor<S>; N],
        task: F,
    ) -> Result<(), SubmitError<F>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
    {
        self.send_multi(keys, task, FullPolicy::Try)
    }

    /// The multi-key form of [`submit_async`](Self::submit_async).
    #[track_caller]
    pub fn submit_multi_async<F, const N: usize>(
        &mut self,
        keys: [impl KeyFor<S>; N],
        task: F,
    ) -> impl Future<Output = Result<(), SubmitError<F>>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        async move {
            let (submitter, lanes) = self.producer.as_parts();
            let (keys, closure) = submitter.route_multi(&lanes, keys, task)?;
            if let Err(error) = wait_for_position_async(&submitter.core, &mut self.writer).await {
                return Err(submitter.reject_unrouted(error, closure));
            }
            let task = ReplyTask { closure, promise: self.writer.reserve(keys.get_first_stripe() as u32) };
            revoke_if_dropped(&mut self.writer, submitter.send_multi_async(lanes, keys, task)).await
        }
    }

    #[inline(always)]
    #[track_caller]
    fn send_keyed<F>(&mut self, key: impl KeyFor<S>, closure: F, policy: FullPolicy) -> Result<(), SubmitError<F>>
    where
        F: FnOnce(&mut S) -> T + Send + 'static,
    {
        let (submitter, lanes) = self.producer.as_parts();
        let (stripe, closure) = submitter.route_closure(lanes.compute_address(&key), closure)?;
        if let Err(error) = wait_for_position(&submitter.core, &mut self.writer, policy) {
            return Err(submitter.reject_unrouted(error, closure));
        }
        let task = ReplyTask { closure, promise: self.writer.reserve(stripe as u32) };
        submitter.send_keyed(lanes, Address::Index(stripe), key, task, policy)
    }

    #[inline(always)]
    #[track_caller]
    fn send_multi<F, const N: usize>(
        &mut self,
        keys: [impl KeyFor<S>; N],
        closure: F,
        policy: FullPolicy,
    ) -> Result<(), SubmitError<F>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
    {
        let (submitter, lanes) = self.producer.as_parts();
        let (keys, closure) = submitter.route_multi(&lanes, keys, closure)?;
        if let Err(error) = wait_for_position(&submitter.core, &mut self.writer, policy) {
            return Err(submitter.reject_unrouted(error, closure));
        }
        let task = ReplyTask { closure, promise: self.writer.reserve(keys.get_first_stripe() as u32) };
        submitter.send_multi(lanes, keys, task, policy)
    }
}

/// Returns `None` while the channel is full. `waker` is then woken when that may have changed.
#[inline(always)]
fn poll_position<V>(writer: &mut Writer<V>, waker: Option<&Waker>) -> Option<Result<(), Error>> {
    let has_capacity = writer.poll_capacity(waker);
    if writer.is_reader_dropped() {
        std::hint::cold_path();
        return Some(Err(Error::new(ErrorKind::Closed, "the receiver of the ordered channel has been dropped")));
    }
    has_capacity.then_some(Ok(()))
}

#[inline(always)]
fn wait_for_position<V>(core: &Core, writer: &mut Writer<V>, policy: FullPolicy) -> Result<(), Error> {
    poll_position(writer, None).unwrap_or_else(|| handle_full_channel(core, writer, policy))
}

#[cold]
#[inline(never)]
fn handle_full_channel<V>(core: &Core, writer: &mut Writer<V>, policy: FullPolicy) -> Result<(), Error> {
    if policy == FullPolicy::Try || is_warming_up() || get_current_stripe().is_some() {
        core.wait_strategy.yield_to_simulation();
        return Err(ErrorKind::Full.into());
    }
    core.wait_strategy.block_until(writer, poll_position, |_| Blockers::new())?
}

async fn wait_for_position_async<V>(core: &Core, writer: &mut Writer<V>) -> Result<(), Error> {
    if let Some(outcome) = poll_position(writer, None) {
        return outcome;
    }
    core.wait_strategy.await_ready(|waker| poll_position(writer, waker)).await?
}

/// Awaits `submit`, which owns the latest promise of `writer`. If it is dropped first, its task takes no position.
async fn revoke_if_dropped<V, R>(writer: &mut Writer<V>, submit: impl Future<Output = R>) -> R {
    let submit = pin!(submit);
    // It is declared after `submit`, so that it is dropped first.
    let revocation_guard = DropGuard::new(writer, |writer| writer.revoke_latest_promise());
    let outcome = submit.await;
    DropGuard::dismiss(revocation_guard);
    outcome
}

impl<S, T> fmt::Debug for OrderedSender<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OrderedSender").field("producer", &self.producer).finish_non_exhaustive()
    }
}
