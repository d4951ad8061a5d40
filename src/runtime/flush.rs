//! Waiting for the tasks that an executor has accepted so far.

use std::sync::Arc;
use std::task::Waker;

use super::{Core, StripeStatus};
use crate::admission::Readiness;
use crate::error::Error;
use crate::health::HealthStage;
use crate::lane::LaneStatus;
use crate::pool::PendingEpochs;
use crate::sync::Signals;
use crate::wait::{Blockers, WaitReason, WaitRegistration};

/// A flush that sees no progress asks the stripe to run open batches at this poll, and then once in each interval.
const FIRST_BATCH_FLUSH_POLL: u32 = 16;
const BATCH_FLUSH_INTERVAL_POLLS: u32 = 64;

/// What a flush does about a poisoned stripe.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnPoison {
    Fail,
    /// The executor is closing, so the stripe is about to cancel its tasks.
    Wait,
}

/// One condition that a flush waits for.
#[derive(Clone, Copy)]
struct FlushStep<'a> {
    stripe: usize,
    /// A lane, and the number of its tasks that must finish. `None` in the stripe's last step, which checks its health.
    target: Option<(&'a Arc<LaneStatus>, u64)>,
}

/// Returns whether the first `task_count` tasks of `lane` have finished, including any batch-end hook that follows
/// them.
fn is_flushed(stripe: &StripeStatus, lane: &LaneStatus, task_count: u64) -> bool {
    if stripe.has_batch_end_hook() { lane.has_committed(task_count) } else { lane.has_finished(task_count) }
}

pub(crate) struct Flush<'a> {
    core: &'a Core,
    /// The remaining steps, in reverse order.
    steps: Vec<FlushStep<'a>>,
    /// The epochs of the unordered tasks to wait for, after the steps.
    epochs: Option<Arc<PendingEpochs>>,
    on_poison: OnPoison,
    /// The current lane's count of finished tasks at the latest poll.
    last_finished_count: u64,
    polls_without_progress: u32,
    registration: WaitRegistration<Core>,
}

impl<'a> Flush<'a> {
    /// A flush of the keyed tasks of `stripes`. It reads all the counts now, so later tasks do not prolong it.
    pub fn for_stripes(core: &'a Core, stripes: impl DoubleEndedIterator<Item = usize>, on_poison: OnPoison) -> Self {
        let mut steps = Vec::new();
        for stripe in stripes.rev() {
            steps.push(FlushStep { stripe, target: None });
            let status = &core.stripes[stripe];
            for lane in status.registries.iter().flat_map(|registry| registry.iter_live_lanes()) {
                let task_count = lane.get_submitted_count();
                if !is_flushed(status, lane, task_count) {
                    steps.push(FlushStep { stripe, target: Some((lane, task_count)) });
                }
            }
        }
        Self {
            core,
            steps,
            epochs: None,
            on_poison,
            last_finished_count: 0,
            polls_without_progress: 0,
            registration: WaitRegistration::default(),
        }
    }

    /// A flush of all keyed and unordered tasks.
    pub fn for_executor(core: &'a Core, on_poison: OnPoison) -> Self {
        let epochs = core.pool.is_used().then(|| Arc::new(core.pool.begin_flush()));
        Self { epochs, ..Self::for_stripes(core, 0..core.stripes.len(), on_poison) }
    }

    pub fn get_pending_stripe(&self) -> Option<usize> {
        self.steps.last().map(|step| step.stripe)
    }

    /// Returns `None` while the flush is pending. `waker` is then woken when it can advance.
    pub fn poll(&mut self, waker: Option<&Waker>) -> Option<Result<(), Error>> {
        if let Some(outcome) = self.advance() {
            return Some(outcome);
        }
        let waker = waker?;
        self.register_waker(waker);
        // The worker may have exited before the registration. If the flush advances now, it must register elsewhere.
        let step_count = self.steps.len();
        let outcome = self.advance();
        if outcome.is_none() && self.steps.len() != step_count {
            waker.wake_by_ref();
        }
        outcome
    }

    fn register_waker(&mut self, waker: &Waker) {
        let Some(&FlushStep { stripe, target }) = self.steps.last() else {
            let epochs = Arc::clone(self.epochs.as_ref().expect("a pending flush with no steps has epochs"));
            let condition = move |core: &Core| core.pool.has_flushed(&epochs).into();
            self.core.wait_for_pool(&mut self.registration, WaitReason::Progress, waker, condition);
            return;
        };
        let fails_on_poison = self.on_poison == OnPoison::Fail;
        let target = target.map(|(lane, task_count)| (Arc::clone(lane), task_count));
        let condition = move |core: &Core| {
            let status = &core.stripes[stripe];
            let has_failed = fails_on_poison && status.health.needs_repair();
            Readiness::from(
                has_failed || target.as_ref().is_none_or(|(lane, task_count)| is_flushed(status, lane, *task_count)),
            )
        };
        let status = &self.core.stripes[stripe];
        status.wake_when(&mut self.registration, WaitReason::Progress, waker, condition);
        status.doorbell.notify(Signals::FLUSH_BATCHES);
    }

    /// Removes the steps that are complete. Returns `None` while the flush is pending.
    fn advance(&mut self) -> Option<Result<(), Error>> {
        while let Some(&FlushStep { stripe, target }) = self.steps.last() {
            let status = &self.core.stripes[stripe];
            // The health is read before the lane, because a task finishes before its stripe becomes `Poisoned`.
            let stage = status.health.get_stage();
            if (stage == HealthStage::Poisoned || status.health.get_poisoned_blocker().is_some())
                && self.on_poison == OnPoison::Fail
                && let Some(error) = status.health.get_wait_error(self.has_unfinished_tasks())
            {
                return Some(Err(error));
            }
            match target {
                None if stage == HealthStage::Reporting => return None,
                // An exited stripe wakes no waiter, and its count can only include a submit that is about to be
                // rejected.
                Some(_) if self.core.workers[stripe].has_exited() && self.core.is_closed() => {}
                Some((lane, task_count)) if !is_flushed(status, lane, task_count) => {
                    self.flush_batches_if_stalled(status, lane);
                    return None;
                }
                _ => {}
            }
            self.steps.pop();
        }
        self.have_unordered_tasks_finished().then_some(Ok(()))
    }

    /// The awaited tasks may be in a batch that is still open, even on the calling thread.
    fn flush_batches_if_stalled(&mut self, stripe: &StripeStatus, lane: &LaneStatus) {
        let finished_count = lane.get_finished_count();
        if finished_count == self.last_finished_count {
            self.polls_without_progress = self.polls_without_progress.wrapping_add(1);
        } else {
            self.last_finished_count = finished_count;
            self.polls_without_progress = 0;
        }
        if self.polls_without_progress % BATCH_FLUSH_INTERVAL_POLLS == FIRST_BATCH_FLUSH_POLL {
            stripe.doorbell.notify(Signals::FLUSH_BATCHES);
        }
    }

    fn have_unordered_tasks_finished(&self) -> bool {
        self.epochs.as_ref().is_none_or(|epochs| self.core.pool.has_flushed(epochs))
    }

    /// Returns whether any awaited task, on any stripe, is unfinished.
    fn has_unfinished_tasks(&self) -> bool {
        let mut targets = self.steps.iter().filter_map(|step| step.target);
        targets.any(|(lane, task_count)| !lane.has_finished(task_count)) || !self.have_unordered_tasks_finished()
    }

    pub fn get_blockers(&self) -> Blockers {
        let core = self.core;
        if let Some(stripe) = self.get_pending_stripe() {
            return vec![vec![core.workers[stripe].id]];
        }
        let Some(epochs) = &self.epochs else { return Blockers::new() };
        // Each thread that is running one of the tasks must make progress. If some are still queued, so must a worker
        // that can take them. The runners are read first, so that a task that ends in between is not counted as queued.
        let runners = core.list_unordered_runners().into_iter().filter(|&(_, epoch)| epochs.contains(epoch));
        let mut blockers = Vec::from_iter(runners.map(|(id, _)| vec![id]));
        if core.pool.count_unfinished_in(epochs) > blockers.len() as u64 {
            blockers.push(core.list_workers_for_backlog());
        }
        blockers
    }
}
