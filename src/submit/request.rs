//! Composes the shapes of tasks with the modes of sending them.
//!
//! A *shape* is what a task carries: a key, a reply, bytes, a delay. A *mode* is what happens at a full queue. Each
//! shape implements [`Shape`] once, and that serves every mode. The methods of `Producer` and `Handle` are shorthands
//! for common pairs.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::time::Duration;

use super::broadcast::Broadcast;
use super::bytes::WithBytes;
use super::capacity::FullPolicy;
use super::delayed::Delayed;
use super::key::{Key, KeyFor};
use super::lane_source::{BorrowedLanes, LaneSource};
use super::multi::{Multi, MultiWithReply, States};
use super::reply::WithReply;
use super::submitter::Submitter;
use super::unordered::Unordered;
use super::update::{OwnedKey, Update, UpdateWith};
use crate::error::SubmitError;
use crate::keyed::Keyed;
use crate::task::{LookAhead, PlainTask, TaskName};

/// A task for stripes with state `S`, together with its arguments. It is sealed: other crates cannot name it.
pub trait Shape<S> {
    /// The result of sending it.
    type Output;

    #[track_caller]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output;

    fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> impl Future<Output = Self::Output>;
}

/// The shape of [`execute`](crate::Producer::execute).
pub struct Plain<K, F> {
    pub(super) key: K,
    pub(super) closure: F,
}

impl<S: 'static, K: KeyFor<S>, F: FnOnce(&mut S) + Send + 'static> Shape<S> for Plain<K, F> {
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let address = lanes.compute_address(&self.key);
        submitter.send_keyed(lanes, address, self.key, PlainTask(self.closure), policy)
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let address = lanes.compute_address(&self.key);
        submitter.send_keyed_async(lanes, address, self.key, PlainTask(self.closure)).await
    }
}

/// Chooses the task of a [`Request`]. [`Producer::request`](crate::Producer::request) and
/// [`Handle::request`](crate::Handle::request) return it.
#[must_use = "choose a task, and then send the request"]
pub struct RequestBuilder<'a, S> {
    pub(super) submitter: &'a Submitter<S>,
    pub(super) lanes: BorrowedLanes<'a, S, false>,
}

impl<'a, S: 'static> RequestBuilder<'a, S> {
    /// Creates a request for [`execute`](crate::Producer::execute).
    #[inline(always)]
    #[track_caller]
    pub fn execute<K: KeyFor<S>, F>(self, key: K, task: F) -> Request<'a, S, Plain<K, F>>
    where
        F: FnOnce(&mut S) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Plain { key, closure: task } }
    }

    /// Creates a request for [`submit`](crate::Producer::submit).
    #[inline(always)]
    #[track_caller]
    pub fn submit<K: KeyFor<S>, F, T>(self, key: K, task: F) -> Request<'a, S, WithReply<K, F, T>>
    where
        F: FnOnce(&mut S) -> T + Send + 'static,
        T: Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: WithReply::new(key, task) }
    }

    /// Creates a request for [`execute_multi`](crate::Producer::execute_multi).
    #[inline(always)]
    #[track_caller]
    pub fn execute_multi<K: KeyFor<S>, F, const N: usize>(self, keys: [K; N], task: F) -> Request<'a, S, Multi<K, F, N>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Multi { keys, closure: task } }
    }

    /// Creates a request for [`submit_multi`](crate::Producer::submit_multi).
    #[inline(always)]
    #[track_caller]
    pub fn submit_multi<K: KeyFor<S>, F, T, const N: usize>(
        self,
        keys: [K; N],
        task: F,
    ) -> Request<'a, S, MultiWithReply<K, F, T, N>>
    where
        S: Send,
        F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
        T: Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: MultiWithReply { multi: Multi { keys, closure: task }, result: PhantomData } }
    }

    /// Creates a request for [`update_with`](crate::Producer::update_with).
    #[inline(always)]
    #[track_caller]
    pub fn update_with<K, F>(self, key: K, task: F) -> Request<'a, S, UpdateWith<K, F>>
    where
        S: LookAhead<K>,
        K: Hash + Send + 'static,
        F: FnOnce(&mut S, K) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: UpdateWith { key, closure: task } }
    }

    /// Creates a request for [`execute_with_bytes`](crate::Producer::execute_with_bytes).
    #[inline(always)]
    #[track_caller]
    pub fn execute_with_bytes<'b, K: Key, F>(
        self,
        key: K,
        bytes: &'b [u8],
        task: F,
    ) -> Request<'a, S, WithBytes<'b, K, F>>
    where
        F: FnOnce(&mut S, &[u8]) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: WithBytes { key, bytes, closure: task } }
    }

    /// Creates a request for [`execute_after`](crate::Producer::execute_after). The delay starts when the request is
    /// sent, and a timeout covers the waits for `delayed_bytes` and for the lane together.
    #[inline(always)]
    #[track_caller]
    pub fn execute_after<K: Key, F>(self, key: K, delay: Duration, task: F) -> Request<'a, S, Delayed<K, F>>
    where
        F: FnOnce(&mut S) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Delayed { key, delay, closure: task } }
    }

    /// Creates a request for [`execute_any`](crate::Producer::execute_any).
    #[inline(always)]
    #[track_caller]
    pub fn execute_any<F>(self, task: F) -> Request<'a, S, Unordered<F>>
    where
        F: FnOnce() + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Unordered(task) }
    }

    /// Creates a request for [`broadcast`](crate::Producer::broadcast). A rejection is reported in the
    /// [`Replies`](crate::Replies).
    #[inline(always)]
    #[track_caller]
    pub fn broadcast<F, T>(self, task: F) -> Request<'a, S, Broadcast<F, T>>
    where
        F: Fn(&mut S) -> T + Send + Sync + 'static,
        T: Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Broadcast::new(task) }
    }
}

impl<'a, K: Hash + Eq + Send + 'static, V: Default + 'static> RequestBuilder<'a, Keyed<K, V>> {
    /// Creates a request for [`update`](crate::Producer::update).
    #[inline(always)]
    #[track_caller]
    pub fn update<F>(self, key: K, task: F) -> Request<'a, Keyed<K, V>, Update<OwnedKey<K>, F>>
    where
        F: FnOnce(&mut V) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Update { key: OwnedKey(key), closure: task } }
    }
}

impl<'a, V: Default + 'static> RequestBuilder<'a, Keyed<String, V>> {
    /// Creates a request for [`update_str`](crate::Producer::update_str).
    #[inline(always)]
    #[track_caller]
    pub fn update_str<'b, F>(self, key: &'b str, task: F) -> Request<'a, Keyed<String, V>, Update<&'b str, F>>
    where
        F: FnOnce(&mut V) + Send + 'static,
    {
        TaskName::of::<F>().record_call_site();
        Request { builder: self, shape: Update { key, closure: task } }
    }
}

/// A task that is ready to be sent in any mode: by policy, without waiting, with a timeout, or asynchronously.
///
/// Every mode returns what the task's own method on [`Producer`](crate::Producer) returns. The class is that of the
/// producer or handle, so use [`urgent`](crate::Handle::urgent) for an urgent request.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::{Executor, Keyed};
/// let executor = Executor::builder().stripes(1).build_with(|_| Keyed::<u64, usize>::new())?;
/// let mut producer = executor.producer();
/// producer.request().update(7, |count| *count += 1).try_send()?;
/// producer.request().execute_any(|| ()).send_timeout(Duration::from_secs(1))?;
///
/// tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
///     let add_length = |counts: &mut Keyed<u64, usize>, packet: &[u8]| *counts.entry(7).or_default() += packet.len();
///     executor.request().execute_with_bytes(7, b"35=D", add_length).send_async().await?;
///     let reply = executor.request().submit(7, |counts| counts[&7]).send_async().await?;
///     assert_eq!(reply.await?, 5);
///     anyhow::Ok(())
/// })?;
/// # anyhow::Ok(())
/// ```
#[must_use = "a request does nothing until it is sent"]
pub struct Request<'a, S, T> {
    builder: RequestBuilder<'a, S>,
    shape: T,
}

impl<S: 'static, T: Shape<S>> Request<'_, S, T> {
    #[inline(always)]
    fn send_with_policy(self, policy: FullPolicy) -> T::Output {
        self.shape.send(self.builder.submitter, self.builder.lanes, policy)
    }

    /// Follows the executor's policy at a full queue, as the task's own method does.
    #[inline(always)]
    pub fn send(self) -> T::Output {
        self.send_with_policy(FullPolicy::ByPolicy)
    }

    /// Never waits, discards or runs the task on the caller. Fails with [`Full`](crate::ErrorKind::Full) if the queue
    /// is full.
    #[inline(always)]
    pub fn try_send(self) -> T::Output {
        self.send_with_policy(FullPolicy::Try)
    }

    /// Waits for capacity, regardless of the policy, and fails with [`Timeout`](crate::ErrorKind::Timeout) after
    /// `timeout`.
    #[inline(always)]
    pub fn send_timeout(self, timeout: Duration) -> T::Output {
        self.send_with_policy(FullPolicy::Timeout(timeout))
    }

    /// Waits for capacity, regardless of the policy, without blocking the async runtime. If the future is dropped
    /// before it is ready, the task has not been accepted.
    pub async fn send_async(self) -> T::Output {
        self.shape.send_async(self.builder.submitter, self.builder.lanes).await
    }
}

impl<S> fmt::Debug for RequestBuilder<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBuilder").field("executor", &self.submitter.core.name).finish_non_exhaustive()
    }
}

impl<S, T> fmt::Debug for Request<'_, S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("executor", &self.builder.submitter.core.name).finish_non_exhaustive()
    }
}
