//! A keyed submit that cannot take the fast path: its lane is full, closed or not yet open, or it is a future.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use super::capacity::{Fairness, FullPolicy, PendingSubmit, WaitOptions, block_until_accepted, wait_until_accepted};
use super::key::KeyFor;
use super::key::sealed::Address;
use super::lane_source::LaneSource;
use super::router::FastPath;
use super::submitter::{SendResult, Submitter};
use super::update::HintedTask;
use crate::admission::{AdmissionOptions, PushError, QueuedGuard, Readiness, WaiterCounts};
use crate::error::SubmitError;
use crate::lane::{CapacityWatch, Stamp, Writer};
use crate::metrics::{KeySample, begin_sample, is_sample_due};
use crate::runtime::{Core, OverfullQueue, WorkerContext, get_current_stripe};
use crate::simulation::SimulationScheduler;
use crate::task::Task;
use crate::wait::{WaitReason, WaitRegistration};
use crate::warm_up::is_warming_up;
use crate::worker_id::WorkerId;

struct PendingTask<'a, S, T, L> {
    submitter: &'a Submitter<S>,
    lanes: L,
    stripe: usize,
    /// `None` once the lane has accepted it.
    task: Option<T>,
    /// It is made once, so that the task's wait time includes the wait for capacity.
    stamp: Stamp,
    policy: FullPolicy,
}

impl<S: 'static, T: Task<S>, L: LaneSource<S>> PendingSubmit for PendingTask<'_, S, T, L> {
    type Output = ();

    fn try_push(&mut self) -> Result<(), PushError> {
        let submitter = self.submitter;
        let upstream_stripe = submitter.get_overflowing_stripe(self.policy);
        let may_overflow = upstream_stripe.is_some() || self.policy == FullPolicy::Overflow || is_warming_up();
        let task = self.task.take().expect("an accepted task is not pushed again");
        if let Err((error, task)) = submitter.push_to_lane(&mut self.lanes, self.stripe, self.stamp, task, may_overflow)
        {
            self.task = Some(task);
            return Err(error);
        }
        if let Some(upstream_stripe) = upstream_stripe {
            submitter.apply_backpressure(&mut self.lanes, self.stripe, &upstream_stripe);
        }
        Ok(())
    }

    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard) {
        let watch = self.lanes.with_lanes(|lanes| lanes[self.stripe].watch_capacity());
        register_lane_waiter(&self.submitter.core, self.stripe, watch, registration, waker, guard);
    }

    fn list_consumers(&self) -> Vec<WorkerId> {
        vec![self.submitter.core.workers[self.stripe].id]
    }

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts> {
        self.lanes.with_lanes(|lanes| Arc::clone(lanes[self.stripe].get_waiter_counts()))
    }

    fn get_fairness(&self) -> Fairness {
        Fairness::FuturesOnly
    }
}

impl<S: 'static, T: Task<S>, L> PendingTask<'_, S, T, L> {
    /// Returns a rejected task's closure to the caller, or drops the task if the policy discards it.
    fn into_result(self, outcome: Result<(), PushError>) -> SendResult<S, T> {
        let Err(push_error) = outcome else { return Ok(()) };
        let task = self.task.expect("a rejected task is returned by its lane");
        match self.submitter.reject_keyed(self.stripe, push_error, self.policy) {
            Some(error) => Err(SubmitError::new(error, task.into_closure())),
            None => Ok(()),
        }
    }
}

/// Registers `waker` to be woken when the lane of `watch` has capacity, or `stripe` stops accepting tasks.
pub(super) fn register_lane_waiter(
    core: &Core,
    stripe: usize,
    watch: CapacityWatch,
    registration: &mut WaitRegistration<Core>,
    waker: &Waker,
    guard: QueuedGuard,
) {
    core.stripes[stripe].wake_when(registration, WaitReason::Capacity, waker, move |core| {
        let _owned_guard = &guard;
        if core.stripes[stripe].health.can_make_progress() { watch.get_readiness() } else { Readiness::Ready }
    });
}

impl<S: 'static> Submitter<S> {
    /// Makes one attempt to push `task`, which never waits.
    #[inline(always)]
    pub(super) fn push_to_lane<T: Task<S>, L: LaneSource<S>>(
        &self,
        lanes: &mut L,
        stripe: usize,
        stamp: Stamp,
        task: T,
        may_overflow: bool,
    ) -> Result<(), (PushError, T)> {
        let options = AdmissionOptions {
            check_access: &|| self.check_access(stripe),
            on_admitted: &|submit| self.core.gate_submit(stripe, self.class, submit),
            may_overflow,
        };
        let bytes = lanes.get_bytes();
        let outcome = lanes.with_lanes(|lanes| Writer::push(lanes, stripe, task, bytes, L::IS_BATCH, stamp, options));
        outcome.map_err(|(error, task)| (self.refine_push_error(stripe, error), task))?;
        if let Some(scheduler) = self.core.wait_strategy.simulation.and_then(SimulationScheduler::enter) {
            scheduler.record_submit(self.core.first_actor + stripe);
        }
        Ok(())
    }

    /// For a submit to several stripes, under the transition lock: checks that `stripe` would accept a task of type `T`.
    pub(super) fn check_lane<T: Task<S>>(
        &self,
        lanes: &mut impl LaneSource<S>,
        stripe: usize,
        may_overflow: bool,
    ) -> Result<(), PushError> {
        let check_access = || self.check_access(stripe);
        let options = AdmissionOptions::new(&check_access, may_overflow);
        let outcome = lanes.with_lanes(|lanes| {
            let mut outcome = lanes[stripe].check_admission::<T>(options);
            if self.has_total_order
                && self.core.checkpoints.is_in_flight()
                && self.core.is_inside_submit_gated(stripe, lanes[stripe].get_lane_id())
            {
                outcome = Err(PushError::BehindGate);
            }
            if outcome.is_err() {
                for lane in lanes {
                    lane.release_after_rejection();
                }
            }
            outcome
        });
        outcome.map_err(|error| self.refine_push_error(stripe, error))
    }

    /// Pushes a task after [`Self::check_lane`], under the same lock.
    pub(super) fn push_checked<T: Task<S>>(
        &self,
        lanes: &mut impl LaneSource<S>,
        stripe: usize,
        task: T,
    ) -> Result<(), (PushError, T)> {
        let may_move = false;
        let stamp = lanes.with_lanes(|lanes| lanes[stripe].make_stamp(may_move));
        // An idle lane may have been reclaimed since the check. It then overflows, so that no stripe is skipped.
        let may_overflow = true;
        self.push_to_lane(lanes, stripe, stamp, task, may_overflow)?;
        if self.has_total_order && self.core.checkpoints.is_in_flight() {
            let (lane_id, task_count) =
                lanes.with_lanes(|lanes| (lanes[stripe].get_lane_id(), lanes[stripe].get_submitted_count()));
            self.core.record_part(stripe, lane_id, task_count);
        }
        Ok(())
    }

    /// Returns the calling stripe if the policy would make it wait. A stripe overflows the lane and pauses instead.
    pub(super) fn get_overflowing_stripe(&self, policy: FullPolicy) -> Option<Rc<WorkerContext>> {
        if policy == FullPolicy::ByPolicy && self.when_full.is_blocking() { get_current_stripe() } else { None }
    }

    /// Pauses `upstream_stripe` if its lane to `stripe` is more than half full.
    pub(super) fn apply_backpressure(
        &self,
        lanes: &mut impl LaneSource<S>,
        stripe: usize,
        upstream_stripe: &WorkerContext,
    ) {
        if let Some(overflow) = lanes.with_lanes(|lanes| lanes[stripe].get_overflow())
            && !overflow.is_drained()
        {
            upstream_stripe.record_overflow(&self.core, OverfullQueue::Lane { stripe, overflow });
        }
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    pub(super) fn send_slow_path<T: Task<S>, L: LaneSource<S>>(
        &self,
        mut lanes: L,
        address: Address,
        task: T,
        policy: FullPolicy,
    ) -> SendResult<S, T> {
        const { &T::NAME }.record_call_site();
        let stripe = match self.router.get_or_assign_stripe(address) {
            Ok(stripe) => stripe,
            Err(kind) => return Err(self.reject_unrouted(kind.into(), task.into_closure())),
        };
        let may_move = false;
        let stamp = lanes.with_lanes(|lanes| lanes[stripe].make_stamp(may_move));
        // A stripe's first attempt does not overflow, so that only a full lane causes back-pressure.
        let Err((error, task)) = self.push_to_lane(&mut lanes, stripe, stamp, task, policy == FullPolicy::Overflow)
        else {
            return Ok(());
        };
        self.apply_policy(PendingTask { submitter: self, lanes, stripe, task: Some(task), stamp, policy }, error)
    }

    #[inline(never)]
    fn apply_policy<T: Task<S>, L: LaneSource<S>>(
        &self,
        mut pending: PendingTask<'_, S, T, L>,
        error: PushError,
    ) -> SendResult<S, T> {
        let options = pending.policy.resolve(self.when_full.is_blocking());
        if !options.should_wait_after(error) {
            self.core.wait_strategy.yield_to_simulation();
            return pending.into_result(Err(error));
        }
        let outcome = block_until_accepted(&self.core, &mut pending, options);
        pending.into_result(outcome)
    }

    /// The async form of [`Self::send_keyed`].
    pub(super) async fn send_keyed_async<T: Task<S>, K: KeyFor<S>>(
        &self,
        lanes: impl LaneSource<S>,
        address: Address,
        key: K,
        task: T,
    ) -> SendResult<S, T> {
        let (hint, key_remainder) = key.split_hint();
        let encode_key = move |task: &HintedTask<K::Hint, T>, sample: &mut KeySample| {
            K::encode_key_parts(&task.hint, &key_remainder, sample)
        };
        self.send_routed_async(lanes, address, HintedTask { hint, task }, encode_key).await
    }

    /// The async form of [`Self::send_routed`]. It waits for capacity regardless of the builder's setting.
    pub(super) async fn send_routed_async<T: Task<S>, L: LaneSource<S>>(
        &self,
        mut lanes: L,
        address: Address,
        mut task: T,
        encode_key: impl Fn(&T, &mut KeySample),
    ) -> SendResult<S, T> {
        let stripe = match self.router.get_or_assign_stripe(address) {
            Ok(stripe) => stripe,
            Err(kind) => return Err(self.reject_unrouted(kind.into(), task.into_closure())),
        };
        let is_stamped = self.router.fast_path == FastPath::Stamped;
        if is_stamped && is_sample_due() {
            let mut sample = begin_sample();
            encode_key(&task, &mut sample);
            self.core.hot_keys.add_sample(&sample, Some(stripe), &self.core.clock);
        }

        let has_waiters = lanes.with_lanes(|lanes| lanes[stripe].get_waiter_counts().has_waiters());
        if !has_waiters {
            let outcome = if is_stamped {
                lanes.push_fast_path::<T, true>(stripe, task, lanes.get_bytes(), L::IS_BATCH)
            } else {
                lanes.push_fast_path::<T, false>(stripe, task, lanes.get_bytes(), L::IS_BATCH)
            };
            let Err(returned_task) = outcome else { return Ok(()) };
            task = returned_task;
        }
        // The future may move to another thread, and so to another lane.
        let may_move = true;
        let stamp = lanes.with_lanes(|lanes| lanes[stripe].make_stamp(may_move));
        let policy = FullPolicy::Wait;
        let mut pending = PendingTask { submitter: self, lanes, stripe, task: Some(task), stamp, policy };
        // A failed fast path may have counted the task, so a push must follow it at once.
        if !has_waiters && pending.try_push().is_ok() {
            return Ok(());
        }
        let outcome = wait_until_accepted(&self.core, &mut pending, WaitOptions::FOR_FUTURE).await;
        pending.into_result(outcome)
    }
}
