//! A stripe's state, and the keyed tasks that run against it.

use std::rc::Rc;

use super::batch::OpenBatch;
use super::inbox::Inbox;
use super::peer_wait::PeerWait;
use super::state::State;
use super::{StateLifecycle, StripeLanes};
use crate::config::Class;
use crate::error::{Error, ErrorKind};
use crate::lane::TimeSlice;
use crate::os::Ticks;
use crate::runtime::{Loss, Phase, StripeStatus, TaskRunner};
use crate::task::TaskName;
use crate::timer::Timers;

const CANCELLED_TASK_DROP: &TaskName = &TaskName::new("the drop of a cancelled task");

/// `state` has the methods that build and drop the user's state, `batch` those for the batch-end hook,
/// `barrier` and `checkpoint` those that involve other stripes, and `panic` those that handle a panic.
pub(crate) struct StripeCore<'a, S> {
    pub(super) state: State<S>,
    /// `None` unless a `batch_limit` has deferred the batch-end hook.
    pub(super) open_batch: Option<OpenBatch>,
    /// Urgent tasks and timers are not polled until a multi-key task has finished, because the state cannot be withdrawn.
    pub(super) has_work_after_barrier: bool,
    /// The panic that is unwinding is that of a multi-key task, which had the state.
    pub(super) has_joint_failure: bool,
    pub(super) peer_wait: PeerWait,
    pub lanes: &'a mut StripeLanes<S>,
    pub lifecycle: &'a StateLifecycle<S>,
    pub status: &'a StripeStatus,
    /// The time from which [`Self::check_timers`] must be called again. It is the maximum while no timer can fire. Any
    /// event that could make it earlier sends the signal `TIMERS`, which resets it to zero.
    pub next_timer_check: Ticks,
    pub timers: Rc<Timers<S>>,
    /// Empty timers, which replace `timers` while those are lent. It is `None` then, and before the first loan.
    pub(super) spare_timers: Option<Rc<Timers<S>>>,
    pub(super) runner: TaskRunner<'a>,
}

impl<'a, S: 'static> StripeCore<'a, S> {
    pub(super) fn new(runner: TaskRunner<'a>, lanes: &'a mut StripeLanes<S>, lifecycle: &'a StateLifecycle<S>) -> Self {
        Self {
            state: State::Absent,
            open_batch: None,
            has_work_after_barrier: false,
            has_joint_failure: false,
            peer_wait: PeerWait::default(),
            lanes,
            lifecycle,
            status: &runner.core.stripes[runner.context.index],
            next_timer_check: Ticks::MAX,
            timers: Timers::get_or_create(&runner.context),
            spare_timers: None,
            runner,
        }
    }

    pub(super) fn get_index(&self) -> usize {
        self.runner.context.index
    }

    /// Returns an error that names this stripe and its executor.
    pub(super) fn make_error(&self, kind: ErrorKind, message: String) -> Error {
        Error::new(kind, message).with_stripe(self.get_index()).with_executor(self.runner.core.get_label())
    }

    pub fn is_poisoned(&self) -> bool {
        matches!(self.state, State::Poisoned { .. })
    }

    pub fn is_state_lent(&self) -> bool {
        matches!(self.state, State::Lent)
    }

    /// Returns false if the stripe is poisoned, has lent its state, or cancels its tasks because it has no state or is aborting.
    #[inline(always)]
    pub fn can_run_tasks(&self) -> bool {
        matches!(self.state, State::Healthy(_)) && self.lanes.phase < Phase::Aborting
    }

    /// Timers, sources and the idle hook are suspended while the stripe is poisoned or quiesced, and end when it is
    /// closing. `timer_cutoff` describes the exception for timers that are due.
    pub fn may_run_internal_tasks(&self) -> bool {
        matches!(self.state, State::Healthy(_))
            && self.lanes.phase == Phase::Open
            && self.runner.core.lifecycle.is_open()
    }

    /// Runs keyed tasks of `class` until `slice` ends. It requires [`Self::can_run_tasks`].
    #[inline(always)]
    pub fn run_keyed_tasks(&mut self, class: Class, slice: &mut TimeSlice<'_>) {
        debug_assert!(self.can_run_tasks());
        if let State::Healthy(state) = &mut self.state {
            self.lanes.get_inbox(class).run_tasks(state, slice);
        }
        slice.meter.clear_running_name();
    }

    /// Drops a few tasks from each lane, and counts them as cancelled.
    #[cold]
    pub fn cancel_keyed_tasks(&mut self) {
        self.runner.core.record_loss(self.get_index(), Loss::Cancellation);
        self.runner.meter.set_running_name(CANCELLED_TASK_DROP);
        for inbox in self.lanes.get_inboxes() {
            inbox.cancel_tasks(&self.runner.meter);
        }
        self.runner.meter.clear_running_name();
        self.commit_batch();
    }

    /// Returns whether a timer is due, and updates `next_timer_check`.
    pub fn check_timers(&mut self) -> bool {
        if self.is_state_lent() {
            return false;
        }
        if !self.may_run_internal_tasks() {
            self.next_timer_check = Ticks::MAX;
            return false;
        }
        self.update_queued_deadline();
        let next_check = self.timers.compute_next_check_time();
        self.next_timer_check = next_check.unwrap_or(Ticks::ZERO);
        next_check.is_none()
    }

    /// Tells the timers the earliest deadline of the delayed tasks that are still in the lanes.
    pub(super) fn update_queued_deadline(&mut self) {
        let mut earliest_deadline = None;
        if self.timers.has_queued_delayed_tasks() {
            if self.status.doorbell.is_signalled() {
                // The task may be in a lane that is not watched yet. The next round takes the signal.
                self.lanes.refresh_inboxes();
            }
            earliest_deadline = self.lanes.get_inboxes().into_iter().filter_map(Inbox::find_earliest_deadline).min();
        }
        self.timers.earliest_queued_deadline.set(earliest_deadline.unwrap_or(u64::MAX));
    }
}
