//! The `Task` trait, task names, look-ahead hints, and type-erased storage for closures.

#[allow(unsafe_code)]
mod erased;
mod look_ahead;
mod multi;
mod name;
#[allow(unsafe_code)]
mod payload;

use std::sync::Arc;
use std::task::Waker;

pub(crate) use erased::{Callback, ErasedTask};
pub use look_ahead::{Hop, LookAhead, prefetch};
pub(crate) use multi::{BoxedState, JointFailure, PaddedState, StripeParticipant};
pub(crate) use name::TaskName;
pub(crate) use payload::{Payload, Word, count_words};

use crate::health::Health;

/// What a stripe does with a task that it has reached.
pub(crate) enum StartCheck<S> {
    Run,
    /// The submitter has withdrawn the task.
    Cancel,
    /// The task is this stripe's part of a multi-key task. The stripe drops it, and continues with the participant.
    Join(StripeParticipant<S>),
}

/// A unit of work for a stripe whose state has the type `S`.
pub(crate) trait Task<S>: Sized + Send + 'static {
    /// The user's closure. Its type names the task in reports, and a rejected submit returns it to the caller.
    type Closure: 'static;

    /// Whether the submitter may wait for the task's result.
    const IS_AWAITED: bool = false;

    /// Whether the task overrides `look_ahead`.
    const LOOKS_AHEAD: bool = false;

    /// Whether the task is submitted with a slice of bytes, and must be run with `run_with_bytes`.
    const TAKES_BYTES: bool = false;

    /// Whether running the task only sets a timer, whose deadline `get_deadline` returns.
    const IS_DELAYED: bool = false;

    /// Whether the task overrides `check_start`.
    const HAS_START_CHECK: bool = false;

    const NAME: TaskName = TaskName::of::<Self::Closure>();

    /// It is called when the task is next to run, and may be called again after it has returned `Run`.
    fn check_start(&mut self) -> StartCheck<S> {
        StartCheck::Run
    }

    fn run(self, state: &mut S);

    fn run_with_bytes(self, state: &mut S, _bytes: &[u8]) {
        self.run(state);
    }

    fn into_closure(self) -> Self::Closure;

    /// Prefetches the task's data for `hop`, and returns whether that is useful. See [`LookAhead`].
    fn look_ahead(&self, _state: &S, _bytes: &[u8], _hop: Hop) -> bool {
        false
    }

    /// Returns the deadline of the task's timer. It is called only if `IS_DELAYED` is `true`.
    fn get_deadline(&self) -> u64 {
        u64::MAX
    }

    /// Passes the health of a poisoned stripe to the task's waiter, and returns the waker to wake. It is called only if
    /// `IS_AWAITED` is `true`. See [`Sender`](crate::sync::oneshot::Sender).
    fn notify_poisoned(&mut self, _health: &Arc<Health>) -> Option<Waker> {
        None
    }
}

/// A task that only calls its closure.
pub(crate) struct PlainTask<F>(pub F);

impl<S, F: FnOnce(&mut S) + Send + 'static> Task<S> for PlainTask<F> {
    type Closure = F;

    #[inline(always)]
    fn run(self, state: &mut S) {
        (self.0)(state);
    }

    fn into_closure(self) -> F {
        self.0
    }
}
