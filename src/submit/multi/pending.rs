//! Pushes the parts of a multi-key task to all its stripes, or to none.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;

use super::tasks::{Adapter, MultiTask, Part};
use crate::admission::{PushError, QueuedGuard, WaiterCounts};
use crate::error::{ErrorKind, SubmitError};
use crate::primitives::MutexGuard;
use crate::runtime::Core;
use crate::submit::capacity::{Fairness, FullPolicy, PendingSubmit};
use crate::submit::key::sealed::Hint;
use crate::submit::lane_source::LaneSource;
use crate::submit::slow_path::register_lane_waiter;
use crate::submit::submitter::Submitter;
use crate::submit::update::HintedTask;
use crate::sync::rendezvous::Participants;
use crate::wait::WaitRegistration;
use crate::warm_up::is_warming_up;
use crate::worker_id::WorkerId;

/// A task whose keys are on several stripes, and that has not been accepted yet.
pub(super) struct PendingMulti<'a, S, L, H, T, F, const N: usize> {
    submitter: &'a Submitter<S>,
    lanes: L,
    policy: FullPolicy,
    /// The first `stripe_count` elements are the distinct stripes.
    stripes: [u32; N],
    stripe_count: usize,
    hints: [Option<H>; N],
    /// `None` once it has been accepted.
    job: Option<Adapter<T, F, [u16; N], N>>,
    /// The stripe that rejected the latest attempt.
    failed_stripe: usize,
}

impl<'a, S: Send + 'static, L: LaneSource<S>, H: Hint<S>, T: MultiTask<S, F>, F: 'static, const N: usize>
    PendingMulti<'a, S, L, H, T, F, N>
{
    pub fn new(
        submitter: &'a Submitter<S>,
        lanes: L,
        policy: FullPolicy,
        key_stripes: [usize; N],
        hints: [H; N],
        task: T,
    ) -> Self {
        let mut stripes = [0; N];
        let mut stripe_count = 0;
        let state_indices = key_stripes.map(|stripe| {
            let index =
                stripes[..stripe_count].iter().position(|&other| other == stripe as u32).unwrap_or(stripe_count);
            stripes[index] = stripe as u32;
            stripe_count = stripe_count.max(index + 1);
            index as u16
        });
        let job = Some(Adapter::new(task, state_indices));
        Self {
            submitter,
            lanes,
            policy,
            stripes,
            stripe_count,
            hints: hints.map(Some),
            job,
            failed_stripe: key_stripes[0],
        }
    }

    fn iter_stripes(&self) -> impl Iterator<Item = usize> + use<S, L, H, T, F, N> {
        self.stripes.into_iter().take(self.stripe_count).map(|stripe| stripe as usize)
    }

    fn check_lanes(&mut self, may_overflow: bool) -> Result<(), PushError> {
        for stripe in self.iter_stripes() {
            self.failed_stripe = stripe;
            self.submitter.check_lane::<HintedTask<[Option<H>; N], Part<S, F>>>(
                &mut self.lanes,
                stripe,
                may_overflow,
            )?;
        }
        Ok(())
    }

    /// Releases `transition_guard` before it drops anything whose destructor is user code.
    ///
    /// It fails if a stripe has been poisoned since [`Self::check_lanes`]. The parts that were pushed are then cancelled.
    fn push_parts(&mut self, transition_guard: MutexGuard<'_, ()>) -> Result<(), PushError> {
        let job = self.job.take().expect("an accepted task is not pushed again");
        let state_indices = job.state_indices;
        let mut participants = Participants::<_, _, _, N>::new(&self.stripes[..self.stripe_count], job);

        for (index, stripe) in self.iter_stripes().enumerate() {
            let hint: [_; N] =
                std::array::from_fn(|key| self.hints[key].take_if(|_| usize::from(state_indices[key]) == index));
            let task = Part::<S, F> { participant: Some(participants.create_next()), closure: PhantomData };
            if let Err((error, part)) = self.submitter.push_checked(&mut self.lanes, stripe, HintedTask { hint, task })
            {
                drop(transition_guard);
                drop(part);
                self.job = participants.into_job();
                self.failed_stripe = stripe;
                return Err(error);
            }
        }
        drop(transition_guard);
        Ok(())
    }

    /// Returns a rejected task's closure to the caller, or drops the task if the policy discards it.
    pub fn into_result(self, outcome: Result<(), PushError>) -> Result<(), SubmitError<F>> {
        let Err(push_error) = outcome else { return Ok(()) };
        self.submitter.core.wait_strategy.yield_to_simulation();
        let reject_on_stripe = |stripe| self.submitter.reject_keyed(stripe, push_error, self.policy);
        if let Some(error) = reject_on_stripe(self.failed_stripe) {
            let job = self.job.expect("a rejected task has not started");
            return Err(SubmitError::new(error, job.task.into_closure()));
        }
        // Each stripe counts the discarded task.
        for stripe in self.iter_stripes().filter(|&stripe| stripe != self.failed_stripe) {
            reject_on_stripe(stripe);
        }
        Ok(())
    }
}

impl<S: Send + 'static, L: LaneSource<S>, H: Hint<S>, T: MultiTask<S, F>, F: 'static, const N: usize> PendingSubmit
    for PendingMulti<'_, S, L, H, T, F, N>
{
    type Output = ();

    fn try_push(&mut self) -> Result<(), PushError> {
        let submitter = self.submitter;
        if submitter.core.wait_strategy.is_forked() {
            return Err(PushError::Failed(ErrorKind::Forked));
        }
        let upstream_stripe = submitter.get_overflowing_stripe(self.policy);
        let transition_guard = submitter.core.lifecycle.lock_transitions();
        self.check_lanes(upstream_stripe.is_some() || is_warming_up())?;

        self.push_parts(transition_guard)?;
        if let Some(upstream_stripe) = upstream_stripe {
            for stripe in self.iter_stripes() {
                submitter.apply_backpressure(&mut self.lanes, stripe, &upstream_stripe);
            }
        }
        Ok(())
    }

    fn register(&mut self, registration: &mut WaitRegistration<Core>, waker: &Waker, guard: QueuedGuard) {
        let watch = self.lanes.with_lanes(|lanes| lanes[self.failed_stripe].watch_capacity());
        register_lane_waiter(&self.submitter.core, self.failed_stripe, watch, registration, waker, guard);
    }

    fn list_consumers(&self) -> Vec<WorkerId> {
        vec![self.submitter.core.workers[self.failed_stripe].id]
    }

    fn get_waiter_counts(&mut self) -> Arc<WaiterCounts> {
        self.lanes.with_lanes(|lanes| Arc::clone(lanes[self.failed_stripe].get_waiter_counts()))
    }

    /// See the same method of a broadcast.
    fn get_fairness(&self) -> Fairness {
        Fairness::Exempt
    }
}
