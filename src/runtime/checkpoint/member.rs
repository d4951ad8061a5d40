//! An executor's checkpoints in flight: starting one, and keeping later submits behind it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::loss::Loss;
use super::progress::{Checkpoint, Completion, Participant};
use crate::admission::{AdmittedSubmit, PushError};
use crate::config::Class;
use crate::error::{Error, ErrorKind};
use crate::os::Ticks;
use crate::pool::QueuedTask;
use crate::primitives::{AtomicU64, Mutex, lock};
use crate::runtime::{Core, get_current_worker_id};
use crate::sync::Signals;
use crate::task::ErasedTask;

const MAX_IN_FLIGHT: usize = 4096;

pub(super) struct InFlight {
    pub checkpoint: Arc<Checkpoint>,
    /// The outside unordered tasks that were submitted after it, and before the next one.
    deferred_tasks: Vec<QueuedTask>,
}

#[derive(Default)]
pub(super) struct State {
    /// Oldest first. All have the same members.
    pub in_flight: VecDeque<InFlight>,
    /// The first loss of each stripe since its latest recovery.
    pub losses: BTreeMap<usize, Loss>,
    /// The executor has a checkpoint hook, or has had a checkpoint.
    pub is_used: bool,
    started_count: u64,
}

impl State {
    fn get_members(&self) -> Option<&[Arc<Core>]> {
        Some(self.in_flight.back()?.checkpoint.get_members())
    }

    /// Returns whether a checkpoint is in flight, and the calling thread is outside its members.
    pub fn is_caller_outside(&self) -> bool {
        self.get_members().is_some_and(|members| !members.iter().any(|core| core.is_caller_inside()))
    }
}

#[derive(Default)]
pub(crate) struct Checkpoints {
    /// `State::started_count` while a checkpoint is in flight, and otherwise zero. It is written under the lock.
    latest_id: AtomicU64,
    /// The total length of the `deferred_tasks`. It is written under the lock.
    deferred_count: AtomicU64,
    pub(super) state: Mutex<State>,
}

impl Checkpoints {
    pub fn new(has_hook: bool) -> Self {
        Self { state: Mutex::new(State { is_used: has_hook, ..State::default() }), ..Self::default() }
    }

    #[inline]
    fn get_latest_id(&self) -> u64 {
        // Acquire: pairs with the Release in `retire_checkpoints`, after which the release has been signalled.
        self.latest_id.load(Acquire)
    }

    #[inline]
    pub fn is_in_flight(&self) -> bool {
        self.get_latest_id() != 0
    }

    pub fn has_deferred_tasks(&self) -> bool {
        self.count_deferred_tasks() > 0
    }

    pub(super) fn count_deferred_tasks(&self) -> u64 {
        // Acquire: pairs with the Release in `defer_unordered_task`, after which the pool's count includes the tasks.
        self.deferred_count.load(Acquire)
    }
}

/// Starts a checkpoint of `members`, which must be sorted, and takes `completion`. Returns `None` instead if another
/// thread is quiescing a member.
pub(crate) fn start_checkpoint(
    members: &[Arc<Core>],
    offset: u64,
    completion: &mut Option<Completion>,
) -> Option<Result<(), Error>> {
    let transition_guards = Vec::from_iter(members.iter().map(|core| core.lifecycle.lock_transitions()));
    for core in members {
        match core.check_phase() {
            Ok(_) => {}
            Err(PushError::Quiesced) => return None,
            Err(_) => return Some(Err(Error::from(ErrorKind::Closed).with_executor(core.get_label()))),
        }
    }
    let mut states = Vec::from_iter(members.iter().map(|core| lock(&core.checkpoints.state)));
    let mut loss_error = None;
    for (core, state) in members.iter().zip(&mut states) {
        state.is_used = true;
        if let Err(error) = check_can_join(state, members) {
            return Some(Err(error.with_executor(core.get_label())));
        }
        if let Some((&stripe, loss)) = state.losses.first_key_value() {
            loss_error.get_or_insert_with(|| core.make_loss_error(stripe, loss));
        }
    }
    let completion = completion.take().expect("a checkpoint starts once");
    if let Some(error) = loss_error {
        // The caller still owns the reply, so no waker runs under the locks.
        completion(Err(error));
        return Some(Ok(()));
    }

    let checkpoint = Arc::new(Checkpoint::new(members, offset, completion));
    for (core, state) in members.iter().zip(&mut states) {
        state.started_count += 1;
        state.in_flight.push_back(InFlight { checkpoint: Arc::clone(&checkpoint), deferred_tasks: Vec::new() });
        // Release: the flags below publish it, as they do a change of phase.
        core.checkpoints.latest_id.store(state.started_count, Release);
        core.pool.set_deferring(true);
        for (index, stripe) in core.stripes.iter().enumerate() {
            stripe.checkpoints.post(Participant::new(Arc::clone(&checkpoint), core, index));
            stripe.require_access_check();
        }
    }
    drop(states);
    // This precedes any signal to drain, so no stripe exits without having seen the checkpoint.
    checkpoint.notify_stripes(Signals::CHECKPOINT | Signals::FLUSH_BATCHES);
    drop(transition_guards);
    Some(Ok(()))
}

fn check_can_join(state: &State, members: &[Arc<Core>]) -> Result<(), Error> {
    if state.in_flight.len() >= MAX_IN_FLIGHT {
        let message = format!("{MAX_IN_FLIGHT} checkpoints are in flight; wait for the oldest one's reply");
        return Err(Error::new(ErrorKind::Full, message));
    }
    if state.get_members().is_some_and(|others| !others.iter().map(Arc::as_ptr).eq(members.iter().map(Arc::as_ptr))) {
        let message = "a checkpoint of another set of executors is in flight; start all of them on the same `Group`";
        return Err(Error::new_invalid(message));
    }
    Ok(())
}

impl Core {
    /// Returns whether a checkpoint is in flight, and a submit of the calling thread must stay behind it.
    pub fn is_submit_after_checkpoint(&self) -> bool {
        self.checkpoints.is_in_flight() && lock(&self.checkpoints.state).is_caller_outside()
    }

    /// Posts the gates that `submit` needs. It must be called before the record is published.
    #[inline]
    pub fn gate_submit(&self, stripe: usize, class: Class, submit: AdmittedSubmit<'_>) {
        let checkpoint_id = self.checkpoints.get_latest_id();
        if checkpoint_id != 0 && submit.marker.checked_for != Some((checkpoint_id, get_current_worker_id())) {
            self.post_gates(stripe, class, submit);
        }
    }

    #[cold]
    fn post_gates(&self, stripe: usize, class: Class, submit: AdmittedSubmit<'_>) {
        let AdmittedSubmit { lane_id, position, marker } = submit;
        let state = lock(&self.checkpoints.state);
        marker.checked_for = Some((state.started_count, get_current_worker_id()));
        let checkpoints = state.in_flight.iter().map(|entry| &entry.checkpoint);
        if state.is_caller_outside() {
            for checkpoint in checkpoints.rev() {
                if !checkpoint.post_gate(self, stripe, lane_id, position) {
                    break;
                }
                marker.gated_until_count = position + 1;
            }
            self.stripes[stripe].doorbell.notify(Signals::CHECKPOINT);
        } else if class == Class::Urgent || marker.gated_until_count > 0 {
            for checkpoint in checkpoints {
                checkpoint.record_inside_submit(self, stripe, class, lane_id);
            }
        }
    }

    /// Returns whether the caller is inside, and its submit to the given lane would be behind a gate. A part of a broadcast
    /// or multi-key task must then be rejected, because the other parts would pass their gates.
    pub fn is_inside_submit_gated(&self, stripe: usize, lane_id: usize) -> bool {
        let state = lock(&self.checkpoints.state);
        !state.is_caller_outside()
            && state.in_flight.iter().any(|entry| entry.checkpoint.is_draining_with_gate(self, stripe, lane_id))
    }

    /// Must be called under the transition lock for each part of a normal broadcast or multi-key task. The part is the last
    /// of the `task_count` tasks of its lane.
    pub fn record_part(&self, stripe: usize, lane_id: usize, task_count: u64) {
        let state = lock(&self.checkpoints.state);
        if !state.is_caller_outside() {
            for entry in &state.in_flight {
                entry.checkpoint.record_passing_task(self, stripe, lane_id, task_count);
            }
        }
    }

    /// Accepts an outside unordered task, which is queued once the checkpoints in flight have been released. The error is
    /// `Quiesced` if as many tasks are deferred as the pool's queues hold.
    pub fn defer_unordered_task(&self, task: ErasedTask, called_at: Ticks) -> Result<(), (PushError, ErasedTask)> {
        let mut state = lock(&self.checkpoints.state);
        let deferred_count = self.checkpoints.count_deferred_tasks();
        if deferred_count >= self.pool.get_total_capacity() {
            return Err((PushError::Quiesced, task));
        }
        let task = self.pool.admit_deferred_task(task, called_at, &|| self.check_phase())?;
        match state.in_flight.back_mut() {
            Some(entry) => {
                entry.deferred_tasks.push(task);
                // Release: pairs with the Acquire in `count_deferred_tasks`.
                self.checkpoints.deferred_count.store(deferred_count + 1, Release);
            }
            None => self.pool.push_deferred_task(task),
        }
        Ok(())
    }

    /// Removes the released checkpoints, and queues their deferred tasks. A stripe calls this before it joins the next one.
    pub fn retire_checkpoints(&self) {
        let mut state = lock(&self.checkpoints.state);
        while let Some(entry) = state.in_flight.pop_front_if(|entry| entry.checkpoint.is_released()) {
            let remaining_count = self.checkpoints.count_deferred_tasks() - entry.deferred_tasks.len() as u64;
            // Release: as in `defer_unordered_task`.
            self.checkpoints.deferred_count.store(remaining_count, Release);
            for task in entry.deferred_tasks {
                self.pool.push_deferred_task(task);
            }
        }
        if state.in_flight.is_empty() {
            // Release: pairs with the Acquire in `get_latest_id`.
            self.checkpoints.latest_id.store(0, Release);
            self.pool.set_deferring(false);
        }
    }
}
