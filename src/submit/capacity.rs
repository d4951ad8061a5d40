//! The one implementation of waiting for capacity, for every kind of queue, and for blocking calls and futures.
//!
//! A [`PendingSubmit`] knows how to try its push, and which condition to register when the queue is full.
//! `CapacityWait` supplies the rest: the policy, the timeout, the wait for a quiesce to end, and fairness.
//!
//! # Fairness
//!
//! Waiters sleep in a worker's `WaitQueue`, and are woken in the order in which they first registered. One that is
//! woken and finds the queue full again keeps its position. A new submit does not overtake them:
//!
//! | earlier waiters | a new future | a new blocking submit to a shared queue |
//! | --- | --- | --- |
//! | some are asleep | sleeps behind them | waits behind them |
//! | all are woken futures, and there are over four | sleeps behind them | waits behind them |
//! | all are woken futures, and there are at most four | yields to its runtime once | waits behind them |
//!
//! A runtime polls a task that has yielded many times for each task that another thread has woken, so yielding is fair
//! only among a few futures. For those, it spares each submit a round trip through the worker.
//!
//! A woken future may never be polled again. So if no future has been woken or has retried for 10 ms, a new future only
//! yields, and a blocking submit proceeds. A submit that does not wait ignores the waiters, so it is rejected or
//! discarded only if the queue is really full.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::admission::{PushError, QueuedGuard, WaiterCounts, WaiterGuard};
use crate::error::ErrorKind;
use crate::runtime::Core;
use crate::wait::WaitRegistration;
use crate::warm_up::is_warming_up;
use crate::worker_id::WorkerId;

/// The most woken futures that a new future yields to, instead of sleeping behind them.
const MAX_WAITERS_FOR_YIELD: u32 = 4;

/// What a submit does at a full queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FullPolicy {
    /// It follows the builder's setting.
    ByPolicy,
    /// It fails.
    Try,
    Timeout(Duration),
    /// It waits with no timeout, as every future does.
    Wait,
    /// The lane overflows, and no stripe pauses for it.
    Overflow,
}

impl FullPolicy {
    /// `setting_waits` is whether the builder's setting makes this submit wait.
    pub(super) fn resolve(self, setting_waits: bool) -> WaitOptions {
        let waits_when_full = match self {
            Self::ByPolicy => setting_waits,
            Self::Timeout(_) | Self::Wait => true,
            Self::Try | Self::Overflow => false,
        };
        let timeout = if let Self::Timeout(timeout) = self { Some(timeout) } else { None };
        WaitOptions { waits_when_full, waits_when_quiesced: self != Self::Try, timeout }
    }
}

#[derive(Clone, Copy)]
pub(super) struct WaitOptions {
    pub waits_when_full: bool,
    waits_when_quiesced: bool,
    pub timeout: Option<Duration>,
}

impl WaitOptions {
    /// A future waits with no timeout, regardless of the builder's setting.
    pub const FOR_FUTURE: Self = Self { waits_when_full: true, waits_when_quiesced: true, timeout: None };

    pub fn should_wait_after(self, error: PushError) -> bool {
        match error {
            PushError::Full => self.waits_when_full,
            PushError::Quiesced => self.waits_when_quiesced,
            PushError::BehindGate | PushError::OverflowLimit | PushError::OutOfMemory | PushError::Failed(_) => false,
        }
    }
}

/// Which new submits stay behind a queue's earlier waiters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fairness {
    /// Threads share the queue.
    AllSubmits,
    /// The queue is a lane, which only the futures of one thread compete for.
    FuturesOnly,
    /// The submit must not wait behind others.
    Exempt,
}

/// A submit that has not been accepted yet.
pub(super) trait PendingSubmit {
    type Output;

    /// Makes one attempt, which never waits. It is not called again after it succeeds.
    fn try_push(&mut self) -> Result<Self::Output, PushError>;

    /// Registers `waker` to be woken when the queue may have capacity. The registered condition must own `guard`.
    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard);

    /// Lists the workers of which one must make progress for the queue to have capacity.
    fn list_consumers(&self) -> Vec<WorkerId>;

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts>;

    fn get_fairness(&self) -> Fairness;

    /// Returning false makes a thread that is spinning skip an attempt.
    fn is_retry_due(&self) -> bool {
        true
    }
}

/// What fairness lets a submit do next.
enum NextAction {
    Push,
    Yield,
    WaitBehindOthers,
}

/// Blocks the thread until `pending` is accepted or fails. It takes a trait object, so that the wait is not compiled
/// again for each type of task.
#[inline(never)]
pub(super) fn block_until_accepted<T>(
    core: &Core,
    pending: &mut dyn PendingSubmit<Output = T>,
    options: WaitOptions,
) -> Result<T, PushError> {
    // The attempt of a warm-up task may overflow the queue instead.
    if is_warming_up() {
        return pending.try_push();
    }
    let mut wait_and_submit = (CapacityWait::new(core, options, /* is_future */ false), pending);
    let outcome = core.wait_strategy.with_timeout(options.timeout).block_until(
        &mut wait_and_submit,
        |(wait, pending), waker| wait.poll(*pending, waker),
        |(_, pending)| core.get_submit_blockers(pending.list_consumers()),
    );
    outcome.map_err(PushError::Failed).flatten()
}

/// `pending` is accepted, if at all, in the poll that returns `Ready`. In a simulation that is the first poll.
pub(super) async fn wait_until_accepted<P: PendingSubmit>(
    core: &Core,
    pending: &mut P,
    options: WaitOptions,
) -> Result<P::Output, PushError> {
    // In a forked child, a thread of the parent may have held the wait queue's lock.
    if core.wait_strategy.is_forked() {
        return Err(PushError::Failed(ErrorKind::Forked));
    }
    if core.wait_strategy.simulation.is_some() {
        return block_until_accepted(core, pending, options);
    }
    let mut wait = CapacityWait::new(core, options, /* is_future */ true);
    std::future::poll_fn(|context| wait.poll(pending, Some(context.waker())).map_or(Poll::Pending, Poll::Ready)).await
}

struct CapacityWait<'a> {
    core: &'a Core,
    options: WaitOptions,
    is_future: bool,
    registration: WaitRegistration<Core>,
    /// Set from the first time that the submit sleeps or yields.
    waiter_guard: Option<WaiterGuard>,
    /// A blocking call counts as queued until it returns, and not only while it is asleep.
    blocking_guard: Option<QueuedGuard>,
}

impl<'a> CapacityWait<'a> {
    fn new(core: &'a Core, options: WaitOptions, is_future: bool) -> Self {
        let registration = WaitRegistration::default();
        Self { core, options, is_future, registration, waiter_guard: None, blocking_guard: None }
    }

    /// Returns `None` while the submit is pending. `waker` is then woken when it should be polled again.
    fn poll<T>(
        &mut self,
        pending: &mut dyn PendingSubmit<Output = T>,
        waker: Option<&Waker>,
    ) -> Option<Result<T, PushError>> {
        if waker.is_none() && !pending.is_retry_due() {
            return None;
        }
        if self.is_future
            && self.registration.is_registered()
            && let Some(waiter_guard) = &self.waiter_guard
        {
            waiter_guard.record_future_retry();
        }
        let outcome = match self.choose_next_action(pending) {
            NextAction::Push => pending.try_push(),
            NextAction::WaitBehindOthers => Err(PushError::Full),
            NextAction::Yield => {
                self.waiter_guard = Some(WaiterGuard::new(&pending.get_waiter_counts()));
                waker?.wake_by_ref();
                return None;
            }
        };
        match outcome {
            Err(error) if self.options.should_wait_after(error) => {
                self.register_waker(pending, error, waker?);
                None
            }
            outcome => Some(outcome),
        }
    }

    fn choose_next_action<T>(&self, pending: &mut dyn PendingSubmit<Output = T>) -> NextAction {
        let is_subject_to_fairness = match pending.get_fairness() {
            Fairness::AllSubmits => self.options.waits_when_full,
            Fairness::FuturesOnly => self.is_future,
            Fairness::Exempt => false,
        };
        // A registered waiter already has its position. Outside `Open`, the push must decide whether the caller may
        // submit at all.
        if !is_subject_to_fairness || self.registration.is_registered() || !self.core.lifecycle.is_open() {
            return NextAction::Push;
        }
        let counts = pending.get_waiter_counts();
        let waiter_count = counts.get_total_count();
        let has_yielded = self.waiter_guard.is_some();
        let can_yield = self.is_future && waiter_count <= MAX_WAITERS_FOR_YIELD;
        if waiter_count == 0 {
            NextAction::Push
        } else if counts.has_queued_waiters() || (!can_yield && counts.is_future_active()) {
            NextAction::WaitBehindOthers
        } else if self.is_future && !has_yielded {
            NextAction::Yield
        } else {
            NextAction::Push
        }
    }

    fn register_waker<T>(&mut self, pending: &mut dyn PendingSubmit<Output = T>, error: PushError, waker: &Waker) {
        if error == PushError::Quiesced {
            self.core.wake_after_quiesce(&mut self.registration, waker);
            return;
        }
        // A future that has moved to another thread waits for another lane, so the guard is replaced each time.
        let waiter_guard = self.waiter_guard.insert(WaiterGuard::new(&pending.get_waiter_counts()));
        if !self.is_future {
            self.blocking_guard = Some(QueuedGuard::new(waiter_guard, self.is_future));
        }
        pending.register(&mut self.registration, waker, QueuedGuard::new(waiter_guard, self.is_future));
        // A transition before the registration has woken only the earlier waiters, and the worker may be blocked.
        if self.core.is_closed() || self.core.check_access().is_err() {
            waker.wake_by_ref();
        }
    }
}
