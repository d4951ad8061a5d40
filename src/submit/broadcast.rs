//! One task for every stripe. All healthy stripes accept it or none does, and any two broadcasts run in the same
//! order on each.
//!
//! The caller pushes nothing until every lane has capacity. It checks and pushes under the lifecycle's transition lock.
//! So each push of one broadcast happens before each push of the next, and the order of submits carries that to the
//! stripes.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;

use super::capacity::{Fairness, FullPolicy, PendingSubmit, WaitOptions, block_until_accepted, wait_until_accepted};
use super::lane_source::LaneSource;
use super::reply::{Replies, Reply};
use super::request::Shape;
use super::slow_path::register_lane_waiter;
use super::submitter::Submitter;
use crate::admission::{PushError, QueuedGuard, WaiterCounts};
use crate::error::{Error, ErrorKind};
use crate::os::Ticks;
use crate::runtime::{Core, get_current_worker};
use crate::task::Task;
use crate::wait::WaitRegistration;
use crate::warm_up::is_warming_up;
use crate::worker_id::WorkerId;

/// The shape of [`broadcast`](crate::Producer::broadcast). `T` is the result of the closure.
pub struct Broadcast<F, T> {
    closure: F,
    result: PhantomData<fn() -> T>,
}

impl<F, T> Broadcast<F, T> {
    pub(super) fn new(closure: F) -> Self {
        Self { closure, result: PhantomData }
    }
}

impl<S: 'static, F: Fn(&mut S) -> T + Send + Sync + 'static, T: Send + 'static> Shape<S> for Broadcast<F, T> {
    type Output = Replies<T>;

    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Replies<T> {
        let mut pending = PendingBroadcast::new(submitter, lanes, self, policy);
        let options = policy.resolve(submitter.when_full.is_blocking());
        block_until_accepted(&submitter.core, &mut pending, options).unwrap_or_else(|error| {
            submitter.core.wait_strategy.yield_to_simulation();
            reject_on_all_stripes(submitter, error, policy)
        })
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Replies<T> {
        let policy = FullPolicy::Wait;
        let mut pending = PendingBroadcast::new(submitter, lanes, self, policy);
        let outcome = wait_until_accepted(&submitter.core, &mut pending, WaitOptions::FOR_FUTURE).await;
        outcome.unwrap_or_else(|error| reject_on_all_stripes(submitter, error, policy))
    }
}

/// Returns one stripe's part of a broadcast. Its timestamp gives its position in the order, so `called_at` carries the
/// earlier time at which a broadcast began to wait.
fn make_stripe_closure<S, T, F: Fn(&mut S) -> T>(
    broadcast: Arc<Broadcast<F, T>>,
    called_at: Option<Ticks>,
) -> impl FnOnce(&mut S) -> T {
    move |state| {
        if let Some(context) = get_current_worker().filter(|_| !is_warming_up()) {
            let counters = &context.get_worker().counters;
            counters.broadcasts.increment();
            if let Some(called_at) = called_at {
                counters.submitted_at.set(called_at);
            }
        }
        (broadcast.closure)(state)
    }
}

struct PendingBroadcast<'a, S, L, F, T> {
    submitter: &'a Submitter<S>,
    lanes: L,
    broadcast: Arc<Broadcast<F, T>>,
    policy: FullPolicy,
    /// The stripe whose lane was full at the latest attempt.
    full_stripe: usize,
    /// When the first attempt failed.
    called_at: Option<Ticks>,
}

impl<'a, S: 'static, L: LaneSource<S>, F, T> PendingBroadcast<'a, S, L, F, T> {
    fn new(submitter: &'a Submitter<S>, lanes: L, broadcast: Broadcast<F, T>, policy: FullPolicy) -> Self {
        Self { submitter, lanes, broadcast: Arc::new(broadcast), policy, full_stripe: 0, called_at: None }
    }

    /// Checks that every healthy stripe would accept a task of the type that `_make_task` returns.
    fn check_all_lanes<U: Task<S>>(
        &mut self,
        _make_task: &impl Fn(usize) -> (U, Reply<T>),
        may_overflow: bool,
    ) -> Result<(), PushError> {
        let submitter = self.submitter;
        for stripe in 0..submitter.factories.len() {
            match submitter.check_lane::<U>(&mut self.lanes, stripe, may_overflow) {
                // A poisoned or stopped stripe gets its own error, and does not keep the task from the others.
                Ok(()) | Err(PushError::Failed(ErrorKind::Poisoned | ErrorKind::Stopped)) => {}
                Err(error) => {
                    self.full_stripe = stripe;
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

impl<S: 'static, L: LaneSource<S>, F, T> PendingSubmit for PendingBroadcast<'_, S, L, F, T>
where
    F: Fn(&mut S) -> T + Send + Sync + 'static,
    T: Send + 'static,
{
    type Output = Replies<T>;

    fn try_push(&mut self) -> Result<Replies<T>, PushError> {
        let submitter = self.submitter;
        let core = &submitter.core;
        if core.wait_strategy.is_forked() {
            return Err(PushError::Failed(ErrorKind::Forked));
        }
        let broadcast = Arc::clone(&self.broadcast);
        let called_at = self.called_at;
        let make_task = |stripe| Reply::with_task(core, stripe, make_stripe_closure(Arc::clone(&broadcast), called_at));
        let upstream_stripe = submitter.get_overflowing_stripe(self.policy);

        let transition_guard = core.lifecycle.lock_transitions();
        if let Err(error) = self.check_all_lanes(&make_task, upstream_stripe.is_some() || is_warming_up()) {
            drop(transition_guard);
            self.called_at.get_or_insert_with(|| core.clock.now());
            return Err(error);
        }

        let mut outcomes = Vec::with_capacity(submitter.factories.len());
        for stripe in 0..submitter.factories.len() {
            let (task, reply) = make_task(stripe);
            let outcome = submitter.push_checked(&mut self.lanes, stripe, task);
            outcomes.push(outcome.map(|()| reply).map_err(|(error, _)| error));
        }
        drop(transition_guard);

        if let Some(upstream_stripe) = upstream_stripe {
            for stripe in 0..outcomes.len() {
                submitter.apply_backpressure(&mut self.lanes, stripe, &upstream_stripe);
            }
        }
        let replies = outcomes
            .into_iter()
            .enumerate()
            .map(|(stripe, outcome)| outcome.map_err(|error| reject_on_stripe(submitter, stripe, error, self.policy)));
        Ok(Replies::new(replies))
    }

    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard) {
        let watch = self.lanes.with_lanes(|lanes| lanes[self.full_stripe].watch_capacity());
        register_lane_waiter(&self.submitter.core, self.full_stripe, watch, registration, waker, guard);
    }

    fn list_consumers(&self) -> Vec<WorkerId> {
        vec![self.submitter.core.workers[self.full_stripe].id]
    }

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts> {
        self.lanes.with_lanes(|lanes| Arc::clone(lanes[self.full_stripe].get_waiter_counts()))
    }

    /// It needs all lanes to have capacity at one moment, which waiting behind each lane's waiters could prevent
    /// indefinitely.
    fn get_fairness(&self) -> Fairness {
        Fairness::Exempt
    }
}

fn reject_on_all_stripes<S: 'static, T>(submitter: &Submitter<S>, error: PushError, policy: FullPolicy) -> Replies<T> {
    Replies::new((0..submitter.factories.len()).map(|stripe| Err(reject_on_stripe(submitter, stripe, error, policy))))
}

/// A broadcast that the policy discards has the error `Cancelled` in its replies.
fn reject_on_stripe<S: 'static>(
    submitter: &Submitter<S>,
    stripe: usize,
    error: PushError,
    policy: FullPolicy,
) -> Error {
    let make_cancellation =
        || Error::from(ErrorKind::Cancelled).with_stripe(stripe).with_executor(submitter.core.get_label());
    submitter.reject_keyed(stripe, error, policy).unwrap_or_else(make_cancellation)
}
