//! A keyed task that runs after a delay. It reserves memory, goes through a lane, and becomes a timer on its stripe.

use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::task::Waker;
use std::time::Duration;

use super::capacity::{Fairness, FullPolicy, PendingSubmit, WaitOptions, block_until_accepted, wait_until_accepted};
use super::key::Key;
use super::key::sealed::Address;
use super::lane_source::LaneSource;
use super::request::Shape;
use super::submitter::Submitter;
use crate::admission::{PushError, QueuedGuard, Readiness, Reservation, WaiterCounts};
use crate::error::{Error, ErrorKind, SubmitError};
use crate::os::clock::duration_to_ns;
use crate::runtime::{Core, StripeStatus, get_current_worker_id};
use crate::sync::Signals;
use crate::task::{Task, TaskName};
use crate::timer::Timers;
use crate::wait::{WaitReason, WaitRegistration};
use crate::worker_id::WorkerId;

/// Only a wait with a timeout advances a simulation's clock to its timers.
const SIMULATED_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The shape of [`execute_after`](crate::Producer::execute_after).
pub struct Delayed<K, F> {
    pub(super) key: K,
    pub(super) delay: Duration,
    pub(super) closure: F,
}

struct DelayedTask<F> {
    deadline_ns: u64,
    reservation: Reservation,
    closure: F,
}

impl<S: 'static, F: FnOnce(&mut S) + Send + 'static> Task<S> for DelayedTask<F> {
    type Closure = F;
    const IS_DELAYED: bool = true;
    const NAME: TaskName = TaskName::new("the setting of a delayed task");

    fn run(self, _: &mut S) {
        Timers::<S>::current().add_delayed_task(self.deadline_ns, self.closure, self.reservation);
    }

    fn into_closure(self) -> F {
        self.closure
    }

    fn get_deadline(&self) -> u64 {
        self.deadline_ns
    }
}

impl<S: 'static, K: Key, F: FnOnce(&mut S) + Send + 'static> Shape<S> for Delayed<K, F> {
    type Output = Result<(), SubmitError<F>>;

    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, mut policy: FullPolicy) -> Self::Output {
        let Self { key, delay, closure } = self;
        let mut pending = match PendingReservation::new::<F>(submitter, &key, delay) {
            Ok(pending) => pending,
            Err(kind) => return Err(submitter.reject_unrouted(kind.into(), closure)),
        };
        let outcome = match pending.reserve_fast_path() {
            Some(reservation) => Ok(reservation),
            None => pending.reserve_blocking(&mut policy),
        };
        let reservation = match outcome {
            Ok(reservation) => reservation,
            Err(error) => return pending.reject(error, policy, closure),
        };
        let _wake_guard = pending.wake_waiters_on_drop();
        let task = DelayedTask { deadline_ns: pending.deadline_ns, reservation, closure };
        submitter.send_routed(lanes, Address::Index(pending.stripe), task, policy, |_, sample| key.encode_key(sample))
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let Self { key, delay, closure } = self;
        let mut pending = match PendingReservation::new::<F>(submitter, &key, delay) {
            Ok(pending) => pending,
            Err(kind) => return Err(submitter.reject_unrouted(kind.into(), closure)),
        };
        let options = pending.resolve_options(FullPolicy::Wait);
        let reservation = match wait_until_accepted(&submitter.core, &mut pending, options).await {
            Ok(reservation) => reservation,
            Err(error) => return pending.reject(error, FullPolicy::Wait, closure),
        };
        let _wake_guard = pending.wake_waiters_on_drop();
        let task = DelayedTask { deadline_ns: pending.deadline_ns, reservation, closure };
        submitter
            .send_routed_async(lanes, Address::Index(pending.stripe), task, move |_, sample| key.encode_key(sample))
            .await
    }
}

/// A delayed task's claim on its stripe's `delayed_bytes`.
struct PendingReservation<'a, S> {
    submitter: &'a Submitter<S>,
    stripe: usize,
    status: &'a StripeStatus,
    byte_count: usize,
    deadline_ns: u64,
    waits_when_full: bool,
}

impl<'a, S: 'static> PendingReservation<'a, S> {
    /// `F` is the type of the task's closure.
    fn new<F>(submitter: &'a Submitter<S>, key: &impl Key, delay: Duration) -> Result<Self, ErrorKind> {
        let deadline_ns = submitter.core.clock.now_ns().saturating_add(duration_to_ns(delay));
        let stripe = submitter.find_stripe(key)?;
        let status = &submitter.core.stripes[stripe];
        let byte_count = Timers::<S>::get_delayed_task_bytes::<F>();
        Ok(Self { submitter, stripe, status, byte_count, deadline_ns, waits_when_full: false })
    }

    fn reserve_fast_path(&self) -> Option<Reservation> {
        if self.status.delayed_waiter_counts.has_waiters() {
            return None;
        }
        self.status.delayed_budget.try_reserve(self.byte_count)
    }

    /// Subtracts its own duration from any timeout in `policy`.
    #[cold]
    fn reserve_blocking(&mut self, policy: &mut FullPolicy) -> Result<Reservation, PushError> {
        let core = &self.submitter.core;
        let started_at = core.wait_strategy.now();
        let options = self.resolve_options(*policy);
        let outcome = block_until_accepted(core, self, options);
        if let FullPolicy::Timeout(timeout) = policy {
            *timeout = timeout.saturating_sub(core.wait_strategy.now() - started_at);
        }
        if outcome.as_ref().is_err_and(|&error| error == PushError::Full) {
            core.wait_strategy.yield_to_simulation();
        }
        outcome
    }

    fn resolve_options(&mut self, policy: FullPolicy) -> WaitOptions {
        // A quiesce waits for each running task, and no timer fires meanwhile, so a task must not wait by default.
        let mut options = policy.resolve(self.submitter.when_full.is_blocking() && get_current_worker_id().is_none());
        options.waits_when_full &= self.byte_count <= self.status.delayed_budget.get_limit_bytes();
        if self.submitter.core.wait_strategy.simulation.is_some() {
            options.timeout.get_or_insert(SIMULATED_TIMEOUT);
        }
        self.waits_when_full = options.waits_when_full;
        options
    }

    /// If the lane rejects or discards the task, or its future is dropped, the reservation is released without any
    /// progress of the stripe. The stripe must then be signalled to check its waiters.
    fn wake_waiters_on_drop(&self) -> DropGuard<&'a StripeStatus, impl FnOnce(&'a StripeStatus) + use<'a, S>> {
        DropGuard::new(self.status, |status: &'a StripeStatus| {
            // SeqCst: pairs with the fence in `register`. Either this sees the waiter, or the waiter's condition sees
            // the released bytes.
            fence(SeqCst);
            if status.delayed_waiter_counts.has_queued_waiters() {
                status.doorbell.notify(Signals::WAITERS);
            }
        })
    }

    /// Returns `Ok` if the policy discards the task.
    #[cold]
    fn reject<F>(&self, push_error: PushError, policy: FullPolicy, closure: F) -> Result<(), SubmitError<F>> {
        let stripe = self.stripe;
        let Some(mut error) = self.submitter.reject_keyed(stripe, push_error, policy) else { return Ok(()) };
        if push_error == PushError::Full {
            let limit = self.status.delayed_budget.get_limit_bytes();
            let message =
                format!("the delayed tasks of stripe {stripe} would exceed {limit} bytes; increase `delayed_bytes`");
            error =
                Error::new(ErrorKind::Full, message).with_stripe(stripe).with_executor(self.submitter.core.get_label());
        }
        Err(SubmitError::new(error, closure))
    }
}

impl<S: 'static> PendingSubmit for PendingReservation<'_, S> {
    type Output = Reservation;

    fn try_push(&mut self) -> Result<Reservation, PushError> {
        self.submitter.check_accepting(self.stripe)?;
        if let Some(reservation) = self.status.delayed_budget.try_reserve(self.byte_count) {
            return Ok(reservation);
        }
        // No timer fires, and so no memory is released, until the caller's own quiesce ends.
        if self.waits_when_full && self.submitter.core.lifecycle.is_quiesced_by_caller() {
            return Err(PushError::Failed(ErrorKind::Deadlock));
        }
        Err(self.submitter.refine_push_error(self.stripe, PushError::Full))
    }

    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard) {
        let stripe = self.stripe;
        let byte_count = self.byte_count;
        // SeqCst: pairs with the fence in `wake_waiters_on_drop`.
        fence(SeqCst);
        self.status.wake_when(registration, WaitReason::Progress, waker, move |core| {
            let _owned_guard = &guard;
            let status = &core.stripes[stripe];
            let has_capacity =
                status.delayed_budget.get_used_bytes() + byte_count <= status.delayed_budget.get_limit_bytes();
            Readiness::from(has_capacity || !status.health.can_make_progress())
        });
    }

    fn list_consumers(&self) -> Vec<WorkerId> {
        vec![self.submitter.core.workers[self.stripe].id]
    }

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts> {
        Arc::clone(&self.status.delayed_waiter_counts)
    }

    fn get_fairness(&self) -> Fairness {
        Fairness::AllSubmits
    }
}
