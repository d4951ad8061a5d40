//! Tasks that send their closure's result to a reply, or to a position in an ordered channel.

use std::sync::Arc;
use std::task::Waker;

use crate::error::{Error, ErrorKind, TaskStatus};
use crate::health::Health;
use crate::runtime::get_current_worker;
use crate::task::{ErasedTask, StartCheck, Task};

/// The error is boxed, so that a small result shares a cache line with its channel's state.
pub(super) type Outcome<T> = Result<T, Box<Error>>;

/// The destination of one task's outcome. Dropping it reports that the task was cancelled.
pub(super) trait Promise: Send + Sized + 'static {
    type Value;

    /// Whether the type overrides `try_start`.
    const CAN_BE_WITHDRAWN: bool = false;

    /// Returns `false` if the receiver has withdrawn the task.
    fn try_start(&self) -> bool {
        true
    }

    fn fulfill(self, outcome: Outcome<Self::Value>);

    /// Consumes the promise of a task that has been rejected.
    fn discard(self) {}

    /// See [`Task::notify_poisoned`].
    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker>;
}

/// The promise of a running task, as the worker's `pending_reply`. If the task panics, the worker runs it with the error.
struct PendingPromise<P>(P);

impl<P: Promise> Task<Error> for PendingPromise<P> {
    type Closure = Self;

    fn run(self, error: &mut Error) {
        self.0.fulfill(Err(Box::new(error.clone().with_task_status(TaskStatus::Ran))));
    }

    fn into_closure(self) -> Self {
        self
    }
}

pub(super) struct ReplyTask<F, P> {
    pub closure: F,
    pub promise: P,
}

impl<S, P: Promise, F: FnOnce(&mut S) -> P::Value + Send + 'static> Task<S> for ReplyTask<F, P> {
    type Closure = F;

    const IS_AWAITED: bool = true;
    const HAS_START_CHECK: bool = P::CAN_BE_WITHDRAWN;

    #[inline]
    fn check_start(&mut self) -> StartCheck<S> {
        if self.promise.try_start() { StartCheck::Run } else { StartCheck::Cancel }
    }

    #[inline]
    fn run(self, state: &mut S) {
        let Self { closure, promise } = self;

        let context = get_current_worker().expect("keyed tasks run on stripes");
        context.set_pending_reply(ErasedTask::new(PendingPromise(promise)));
        let value = closure(state);
        let promise = context.take_pending_reply().expect("a stripe runs one task at a time");
        promise.downcast::<PendingPromise<P>>().0.fulfill(Ok(value));
    }

    fn into_closure(self) -> F {
        self.promise.discard();
        self.closure
    }

    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.promise.notify_poisoned(health)
    }
}

/// Returns the error for a task that was dropped, if the cause is a poisoned stripe with the given `health`.
pub(super) fn explain_cancellation(health: &Health) -> Option<Error> {
    Some(health.get_current_poison()?.make_error(ErrorKind::Cancelled, "this task was cancelled before it ran"))
}
