//! Replies, which return a task's result to its submitter.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::capacity::FullPolicy;
use super::key::KeyFor;
use super::key::sealed::Address;
use super::lane_source::LaneSource;
use super::promise::{Outcome, Promise, ReplyTask, explain_cancellation};
use super::reply_polling::PollHistory;
use super::request::Shape;
use super::submitter::Submitter;
use crate::error::{Error, ErrorKind, ExecutorLabel, SubmitError, TaskStatus};
use crate::health::Health;
use crate::runtime::{Core, WaitStrategy};
use crate::simulation::SimulationScheduler;
use crate::sync::oneshot::{self, Receiver, Sender};
use crate::task::ErasedTask;
use crate::worker_id::WorkerId;

/// The pending result of a task. You can block on it, poll it, or await it on any async runtime. Dropping it does not
/// cancel the task; [`try_cancel`](Self::try_cancel) does.
///
/// Every error has a [`TaskStatus`]. After a timeout or a deadlock error, the task still runs.
///
/// If the task panics or is cancelled, the result is [`ErrorKind::Panicked`] or [`ErrorKind::Cancelled`]. If the task
/// is queued on a poisoned stripe, the result is [`ErrorKind::Poisoned`], and the task still runs after a repair. To
/// get its result then, keep the reply: use [`wait_timeout`](Self::wait_timeout) or [`try_take`](Self::try_take), or
/// await `&mut reply`.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::ErrorKind;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let mut reply = executor.submit("key", move |_| receiver.recv().unwrap())?;
/// assert!(reply.try_take().is_none());
/// assert_eq!(reply.wait_timeout(Duration::from_millis(1)).unwrap_err().kind(), ErrorKind::Timeout);
/// sender.send(7)?;
/// assert_eq!(reply.wait()?, 7);
/// # anyhow::Ok(())
/// ```
pub struct Reply<T> {
    /// `None` once the result has been taken. If the channel closes without a value, the task was dropped.
    receiver: Option<Receiver<Outcome<T>, Health>>,
    /// Whether the result that was taken reported that the task never ran.
    was_cancelled: bool,
    poll_history: PollHistory,
    worker: WorkerId,
    wait_strategy: WaitStrategy,
}

pub(super) type ReplyPromise<T> = Sender<Outcome<T>, Health>;

impl<T: Send + 'static> Promise for ReplyPromise<T> {
    type Value = T;

    const CAN_BE_WITHDRAWN: bool = true;

    #[inline(always)]
    fn try_start(&self) -> bool {
        Sender::try_start(self)
    }

    #[inline(always)]
    fn fulfill(self, outcome: Outcome<T>) {
        self.send(outcome);
    }

    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.notify(health)
    }
}

/// The shape of [`submit`](crate::Producer::submit). `T` is the result of the closure.
pub struct WithReply<K, F, T> {
    key: K,
    closure: F,
    result: PhantomData<fn() -> T>,
}

impl<K, F, T> WithReply<K, F, T> {
    #[inline(always)]
    pub(super) fn new(key: K, closure: F) -> Self {
        Self { key, closure, result: PhantomData }
    }
}

impl<S: 'static, K: KeyFor<S>, F: FnOnce(&mut S) -> T + Send + 'static, T: Send + 'static> Shape<S>
    for WithReply<K, F, T>
{
    type Output = Result<Reply<T>, SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let (stripe, closure) = submitter.route_closure(lanes.compute_address(&self.key), self.closure)?;
        let (promise, receiver) = oneshot::channel();
        let task = ReplyTask { closure, promise };
        submitter.send_keyed(lanes, Address::Index(stripe), self.key, task, policy)?;
        Ok(Reply::new(&submitter.core, stripe, receiver))
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let (stripe, closure) = submitter.route_closure(lanes.compute_address(&self.key), self.closure)?;
        let (promise, receiver) = oneshot::channel();
        let task = ReplyTask { closure, promise };
        submitter.send_keyed_async(lanes, Address::Index(stripe), self.key, task).await?;
        Ok(Reply::new(&submitter.core, stripe, receiver))
    }
}

impl<T> Reply<T> {
    #[inline(always)]
    fn new(core: &Core, stripe: usize, receiver: Receiver<Outcome<T>, Health>) -> Self {
        Self {
            receiver: Some(receiver),
            was_cancelled: false,
            poll_history: PollHistory::NotPolled,
            worker: core.workers[stripe].id,
            wait_strategy: core.wait_strategy,
        }
    }

    /// Like [`Self::with_task`], but the task is type-erased, for a caller that does not send it through a lane.
    pub(crate) fn with_erased_task(
        core: &Core,
        stripe: usize,
        closure: impl FnOnce(&mut ()) -> T + Send + 'static,
    ) -> (ErasedTask, Self)
    where
        T: Send + 'static,
    {
        let (task, reply) = Self::with_task(core, stripe, closure);
        (ErasedTask::new(task), reply)
    }

    /// Returns a task that runs `closure` on `stripe`, and the reply for its result.
    pub(super) fn with_task<F>(core: &Core, stripe: usize, closure: F) -> (ReplyTask<F, ReplyPromise<T>>, Self) {
        let (promise, receiver) = oneshot::channel();
        (ReplyTask { closure, promise }, Self::new(core, stripe, receiver))
    }

    /// Returns a reply for work that cannot be withdrawn, and the function that completes it.
    pub(super) fn with_completion(core: &Core) -> (impl FnOnce(Result<T, Error>) + Send + use<T>, Self)
    where
        T: Send + 'static,
    {
        let (promise, receiver): (ReplyPromise<T>, _) = oneshot::channel();
        promise.try_start();
        (move |result| promise.fulfill(result.map_err(Box::new)), Self::new(core, 0, receiver))
    }

    /// Blocks until the result is available. The thread spins briefly, and then sleeps.
    ///
    /// # Errors
    /// The errors that are described for [`Reply`], and [`ErrorKind::Deadlock`] if the awaited task is queued behind
    /// the calling task.
    #[inline]
    pub fn wait(mut self) -> Result<T, Error> {
        self.wait_for_result(None)
    }

    /// Like [`wait`](Self::wait), but waits for at most `timeout`. It can be called again after [`ErrorKind::Timeout`].
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T, Error> {
        self.wait_for_result(Some(timeout))
    }

    /// Returns the result, or `None` if it is not available yet. The result can be taken once. Later calls return
    /// [`ErrorKind::Invalid`].
    #[inline]
    pub fn try_take(&mut self) -> Option<Result<T, Error>> {
        let result = self.poll_result(None);
        if result.is_none() {
            self.wait_strategy.yield_to_simulation();
        }
        result
    }

    /// Withdraws the task if it has not started, and returns whether it will never run. The result is then
    /// [`ErrorKind::Cancelled`] at once. The stripe drops the task when it reaches it, and counts it as cancelled.
    ///
    /// ```
    /// # use striped_executor::{Executor, Simulation};
    /// # let simulation = Simulation::new();
    /// let executor = Executor::builder().simulated(&simulation).build_with(|_| 0)?;
    /// let order = executor.submit("XBT", |position| *position += 5)?;
    /// assert!(order.try_cancel());
    /// assert_eq!(executor.submit("XBT", |position| *position)?.wait()?, 0);
    /// # anyhow::Ok(())
    /// ```
    pub fn try_cancel(&self) -> bool {
        self.receiver.as_ref().map_or(self.was_cancelled, Receiver::try_withdraw)
    }

    #[inline]
    fn poll_result(&mut self, waker: Option<&Waker>) -> Option<Result<T, Error>> {
        let Some(receiver) = &mut self.receiver else {
            let task_status = if self.was_cancelled { TaskStatus::NotRun } else { TaskStatus::Ran };
            return Some(Err(Error::new_invalid("the reply has already been taken")
                .with_task_status(task_status)
                .with_executor(self.get_label())));
        };
        let mut poll_outcome = if receiver.is_withdrawn() { Poll::Ready(None) } else { receiver.poll(waker) };
        let is_task_queued = true;
        let poison_error = receiver.get_notification().and_then(|health| health.get_wait_error(is_task_queued));
        if poison_error.is_some() && poll_outcome.is_pending() {
            // The task may have run since the first poll, and a later task may have poisoned the stripe again.
            poll_outcome = receiver.poll(None);
        }
        let Poll::Ready(received) = poll_outcome else {
            return match poison_error {
                Some(error) => Some(Err(error)),
                None if self.wait_strategy.is_forked() => Some(Err(self.make_error(ErrorKind::Forked))),
                None => None,
            };
        };
        let was_cancelled = received.is_none();
        let outcome = match received {
            Some(outcome) => outcome.map_err(|error| *error),
            None => {
                let explanation = receiver.get_notification().and_then(explain_cancellation);
                Err(explanation.unwrap_or_else(|| self.make_error(ErrorKind::Cancelled)))
            }
        };

        self.was_cancelled = was_cancelled;
        self.receiver = None;
        Some(outcome)
    }

    #[inline]
    fn wait_for_result(&mut self, timeout: Option<Duration>) -> Result<T, Error> {
        let strategy = self.wait_strategy.with_timeout(timeout).with_eager_polling();
        let worker = self.worker;
        // A result that has already arrived is valid even in a forked child.
        if let Some(result) = self.poll_result(None) {
            return result;
        }
        strategy.block_until(self, Self::poll_result, |_| vec![vec![worker]]).map_err(|kind| self.make_error(kind))?
    }

    #[cold]
    fn make_error(&self, kind: ErrorKind) -> Error {
        let task_status = if kind == ErrorKind::Cancelled { TaskStatus::NotRun } else { TaskStatus::Queued };
        Error::from(kind).with_task_status(task_status).with_stripe(self.worker.index).with_executor(self.get_label())
    }

    /// Looks up the simulation's seed, so that a reply need not store it.
    fn get_label(&self) -> ExecutorLabel {
        let scheduler = self.wait_strategy.simulation.and_then(SimulationScheduler::find);
        ExecutorLabel { name: self.worker.executor.as_str(), seed: scheduler.and_then(|scheduler| scheduler.seed) }
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.wait_strategy.simulation.is_some() {
            return Poll::Ready(self.wait_for_result(None));
        }
        if let Some(result) = self.poll_result(None) {
            self.poll_history.record_ready();
            return Poll::Ready(result);
        }
        let should_yield = self.poll_history.record_pending();
        if should_yield {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.poll_result(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("stripe", &self.worker.index).finish_non_exhaustive()
    }
}

/// The replies to a broadcast, one for each stripe. Call [`wait`](Self::wait) or await it to get all the results, or
/// iterate over it to get each stripe's reply or rejection.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build_with(|stripe| stripe * 10)?;
/// assert_eq!(executor.broadcast(|state| *state).wait()?, [0, 10]);
/// # anyhow::Ok(())
/// ```
#[must_use = "a rejection is reported only in the replies"]
pub struct Replies<T>(Vec<Result<Reply<T>, Error>>);

impl<T> Replies<T> {
    pub(super) fn new(replies: impl Iterator<Item = Result<Reply<T>, Error>>) -> Self {
        Self(replies.collect())
    }

    /// Blocks until all the results are available, and returns them in stripe order, or the first stripe's error. That
    /// error's [`TaskStatus`] describes the whole broadcast, so it is `NotRun` only if no stripe runs the task.
    pub fn wait(self) -> Result<Vec<T>, Error> {
        let mut results = Vec::with_capacity(self.0.len());
        let mut replies = self.into_iter();
        while let Some(reply) = replies.next() {
            let result = reply.and_then(Reply::wait);
            results.push(result.map_err(|error| with_broadcast_status(error, results.len(), replies.as_slice()))?);
        }
        Ok(results)
    }
}

/// Sets the status of one stripe's `error` to that of the whole broadcast. The `completed_count` stripes before it have
/// run the task, and `later_replies` holds the replies of the stripes after it.
fn with_broadcast_status<T>(error: Error, completed_count: usize, later_replies: &[Result<Reply<T>, Error>]) -> Error {
    let accepted_count = later_replies.iter().filter(|reply| reply.is_ok()).count();
    let task_status = match error.task_status() {
        TaskStatus::NotRun if completed_count + accepted_count == 0 => TaskStatus::NotRun,
        TaskStatus::NotRun => TaskStatus::Partial,
        _ if accepted_count < later_replies.len() => TaskStatus::Partial,
        _ if accepted_count > 0 => TaskStatus::Queued,
        own_status => own_status,
    };
    if task_status == TaskStatus::Partial {
        let consequence = "other stripes may run this broadcast, so don't send it again to all";
        return error.with_consequence(error.kind(), consequence).with_task_status(task_status);
    }
    error.with_task_status(task_status)
}

impl<T> IntoIterator for Replies<T> {
    type Item = Result<Reply<T>, Error>;
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<T: Send + 'static> IntoFuture for Replies<T> {
    type Output = Result<Vec<T>, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut results = Vec::with_capacity(self.0.len());
            let mut replies = self.into_iter();
            while let Some(reply) = replies.next() {
                let result = match reply {
                    Ok(reply) => reply.await,
                    Err(rejection) => Err(rejection),
                };
                results.push(result.map_err(|error| with_broadcast_status(error, results.len(), replies.as_slice()))?);
            }
            Ok(results)
        })
    }
}

impl<T> fmt::Debug for Replies<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.0).finish()
    }
}
