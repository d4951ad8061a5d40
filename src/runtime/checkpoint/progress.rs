//! One checkpoint, which the stripes of all its members share.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::Class;
use crate::error::{Error, catch_panic};
use crate::primitives::{Mutex, lock};
use crate::runtime::Core;
use crate::sync::Signals;

/// Delivers a checkpoint's result to its caller.
pub(crate) type Completion = Box<dyn FnOnce(Result<u64, Error>) + Send>;

/// A number of tasks for each of some lanes of one stripe, by the lane's id.
pub(crate) type LaneCounts = BTreeMap<usize, u64>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Draining,
    Sealed,
    Released,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Busy,
    Idle,
    InHook,
    Finished,
}

#[derive(Default)]
struct StripeProgress {
    role: Role,
    /// The counts before the gates. An urgent lane's gate stops no task. It only marks the tasks that the checkpoint must wait for.
    gates: LaneCounts,
    /// The counts up to the latest passing task in each lane.
    passing_counts: LaneCounts,
}

struct Progress {
    stage: Stage,
    /// The stripes of all members, in order.
    stripes: Box<[StripeProgress]>,
    /// The stripes that are `Busy` while it is `Draining`, and those that are not `Finished` while it is `Sealed`.
    awaited_count: usize,

    /// Some state is not that of the cut, so no hook may run.
    is_inconsistent: bool,
    first_error: Option<Error>,
    /// `None` once the result has been delivered.
    completion: Option<Completion>,
}

pub(crate) struct Checkpoint {
    offset: u64,
    /// Each member refers to the checkpoint only until it is released, so the cycle of references ends then.
    members: Box<[Arc<Core>]>,
    progress: Mutex<Progress>,
}

impl Checkpoint {
    pub(super) fn new(members: &[Arc<Core>], offset: u64, completion: Completion) -> Self {
        let stripe_count = members.iter().map(|core| core.stripes.len()).sum();
        let progress = Progress {
            stage: Stage::Draining,
            stripes: (0..stripe_count).map(|_| StripeProgress::default()).collect(),
            awaited_count: stripe_count,

            is_inconsistent: false,
            first_error: None,
            completion: Some(completion),
        };
        Self { offset, members: members.into(), progress: Mutex::new(progress) }
    }

    pub(super) fn get_members(&self) -> &[Arc<Core>] {
        &self.members
    }

    pub(super) fn is_released(&self) -> bool {
        lock(&self.progress).stage == Stage::Released
    }

    /// Iterates over the stripes in the order of `Progress::stripes`, each as its executor and its index there.
    fn iter_stripes(&self) -> impl Iterator<Item = (&Core, usize)> {
        self.members.iter().flat_map(|core| (0..core.stripes.len()).map(move |stripe| (&**core, stripe)))
    }

    /// Returns the index in `Progress::stripes` of a member's `stripe`.
    fn get_slot(&self, core: &Core, stripe: usize) -> usize {
        let earlier_members = self.members.iter().take_while(|member| !std::ptr::eq(&***member, core));
        earlier_members.map(|member| member.stripes.len()).sum::<usize>() + stripe
    }

    pub(super) fn notify_stripes(&self, signals: Signals) {
        for (core, stripe) in self.iter_stripes() {
            core.stripes[stripe].doorbell.notify(signals);
        }
    }

    /// Posts a gate, unless the lane has one. Returns whether it had none.
    pub(super) fn post_gate(&self, core: &Core, stripe: usize, lane_id: usize, position: u64) -> bool {
        let mut progress = lock(&self.progress);
        let gates = &mut progress.stripes[self.get_slot(core, stripe)].gates;
        let is_new = !gates.contains_key(&lane_id);
        gates.entry(lane_id).or_insert(position);
        is_new
    }

    /// Must be called for an inside submit to a lane that may have a gate. Behind the gate of a normal lane, the task
    /// cannot run before the hooks, so the checkpoint fails.
    pub(super) fn record_inside_submit(&self, core: &Core, stripe: usize, class: Class, lane_id: usize) {
        let mut progress = lock(&self.progress);
        let is_draining = progress.stage == Stage::Draining;
        let gates = &mut progress.stripes[self.get_slot(core, stripe)].gates;
        if class == Class::Urgent {
            gates.remove(&lane_id);
        } else if is_draining && gates.contains_key(&lane_id) {
            let message = "the checkpoint has failed, because a task submitted through a producer that an outside thread \
                           had used since the checkpoint's start; give tasks a producer of their own, or a handle";
            progress.is_inconsistent = true;
            let error = Error::new_invalid(message).with_stripe(stripe).with_executor(core.get_label());
            progress.first_error.get_or_insert(error);
        }
    }

    pub(super) fn is_draining_with_gate(&self, core: &Core, stripe: usize, lane_id: usize) -> bool {
        let progress = lock(&self.progress);
        progress.stage == Stage::Draining && progress.stripes[self.get_slot(core, stripe)].gates.contains_key(&lane_id)
    }

    pub(super) fn record_passing_task(&self, core: &Core, stripe: usize, lane_id: usize, task_count: u64) {
        let mut progress = lock(&self.progress);
        if progress.stage == Stage::Draining {
            progress.stripes[self.get_slot(core, stripe)].passing_counts.insert(lane_id, task_count);
        }
    }

    /// Fails the checkpoint because a member's `stripe` has lost work, unless its hook has already ended.
    pub(super) fn fail(&self, core: &Core, stripe: usize, error: &Error) {
        let transition_guards = Vec::from_iter(self.members.iter().map(|core| core.lifecycle.lock_transitions()));
        let mut progress = lock(&self.progress);
        if progress.stage == Stage::Released || progress.stripes[self.get_slot(core, stripe)].role == Role::Finished {
            return;
        }
        progress.is_inconsistent = true;
        progress.first_error.get_or_insert_with(|| error.clone());
        if progress.stage == Stage::Draining {
            let deliver_result = self.release(&mut progress);
            drop((progress, transition_guards));
            deliver_result();
        }
    }

    /// Returns a function that delivers the result, which must be called without any lock.
    fn release(&self, progress: &mut Progress) -> impl FnOnce() + use<'_> {
        progress.stage = Stage::Released;
        self.notify_stripes(Signals::CHECKPOINT);
        let completion = progress.completion.take();
        let result = progress.first_error.clone().map_or(Ok(self.offset), Err);
        move || {
            for core in &self.members {
                core.retire_checkpoints();
            }
            if let Some(completion) = completion {
                completion(result);
            }
            for core in &self.members {
                // A waker is user code. The panic hook reports its panic.
                let _ = catch_panic(|| core.lifecycle.wake_quiesce_waiters());
            }
        }
    }

    fn try_seal(&self, progress: &mut Progress) {
        if progress.stage == Stage::Draining && progress.awaited_count == 0 && self.is_drained(progress) {
            progress.stage = Stage::Sealed;
            progress.awaited_count = progress.stripes.len();
            self.notify_stripes(Signals::CHECKPOINT);
        }
    }

    /// Returns whether no task before the cut is left. Every stripe must be idle.
    fn is_drained(&self, progress: &Progress) -> bool {
        // Helpers and callers may be running unordered tasks that submit more. If the counts are equal when read in this
        // order, there was a moment without such a task, and no code that could submit one runs afterwards.
        let pools = || self.members.iter().map(|core| &core.pool);
        let deferred_count: u64 = self.members.iter().map(|core| core.checkpoints.count_deferred_tasks()).sum();
        let finished_count: u64 = pools().map(|pool| pool.count_finished()).sum();
        let submitted_count: u64 = pools().map(|pool| pool.count_submitted()).sum();
        if submitted_count != finished_count + deferred_count {
            return false;
        }
        self.iter_stripes().zip(&progress.stripes).all(|((core, stripe), stripe_progress)| {
            let mut lanes = core.stripes[stripe].registries.iter().flat_map(|registry| registry.iter_live_lanes());
            lanes.all(|lane| lane.has_finished(stripe_progress.gates.get(&lane.get_id()).copied().unwrap_or(u64::MAX)))
        })
    }
}

/// What a stripe must do next in a checkpoint.
pub(crate) enum Instruction {
    /// Run the tasks that precede these gates.
    Drain(LaneCounts),
    /// Run the hook with this offset, and then call [`Participant::finish_hook`].
    RunHook(u64),
    /// Call [`Participant::finish_hook`] without running the hook.
    SkipHook,
    /// Run no normal task, because another stripe's hook has not ended.
    Hold,
    /// Keep the gates until the passing tasks have finished, and then leave.
    Leave { gates: LaneCounts, passing_counts: LaneCounts },
}

/// One stripe's access to a checkpoint.
pub(crate) struct Participant {
    checkpoint: Arc<Checkpoint>,
    slot: usize,
}

impl Participant {
    pub(super) fn new(checkpoint: Arc<Checkpoint>, core: &Core, stripe: usize) -> Self {
        Self { slot: checkpoint.get_slot(core, stripe), checkpoint }
    }

    /// Must be called after each signal `CHECKPOINT`.
    pub fn get_instruction(&self) -> Instruction {
        let mut progress = lock(&self.checkpoint.progress);
        self.checkpoint.try_seal(&mut progress);
        let Progress { stage, is_inconsistent, ref mut stripes, .. } = *progress;
        let stripe = &mut stripes[self.slot];
        match (stage, stripe.role) {
            (Stage::Released, _) => {
                Instruction::Leave { gates: stripe.gates.clone(), passing_counts: stripe.passing_counts.clone() }
            }
            (Stage::Draining, _) => Instruction::Drain(stripe.gates.clone()),
            (Stage::Sealed, Role::Finished) => Instruction::Hold,
            (Stage::Sealed, Role::Idle) if !is_inconsistent => {
                stripe.role = Role::InHook;
                Instruction::RunHook(self.checkpoint.offset)
            }
            // In the role `InHook`, the hook has panicked or its thread has died, and that has failed the checkpoint.
            (Stage::Sealed, _) => Instruction::SkipHook,
        }
    }

    /// Promises that the stripe runs no user code before [`Self::try_resume`] succeeds, except for the hook.
    pub fn declare_idle(&self) {
        let mut progress = lock(&self.checkpoint.progress);
        progress.stripes[self.slot].role = Role::Idle;
        progress.awaited_count -= 1;
        self.checkpoint.try_seal(&mut progress);
    }

    /// For an idle stripe. Returns `false` if it must follow its next instruction instead.
    pub fn try_resume(&self) -> bool {
        let mut progress = lock(&self.checkpoint.progress);
        let is_draining = progress.stage == Stage::Draining;
        if is_draining {
            progress.stripes[self.slot].role = Role::Busy;
            progress.awaited_count += 1;
        }
        is_draining
    }

    pub fn finish_hook(&self, outcome: Result<(), Error>) {
        let mut progress = lock(&self.checkpoint.progress);
        if let Err(error) = &outcome {
            progress.first_error.get_or_insert_with(|| error.clone());
        }
        progress.stripes[self.slot].role = Role::Finished;
        progress.awaited_count -= 1;
        if progress.awaited_count == 0 {
            let deliver_result = self.checkpoint.release(&mut progress);
            drop(progress);
            deliver_result();
        }
    }

    /// For a stripe that only waits: returns the workers that it is waiting for, each as its executor and its index there.
    /// It also tries to seal the checkpoint, because no stripe is notified when a helper finishes a task.
    pub fn poll_awaited_workers(&self) -> Vec<(&Core, usize)> {
        let checkpoint = &*self.checkpoint;
        let mut progress = lock(&checkpoint.progress);
        checkpoint.try_seal(&mut progress);
        let is_awaited = |stripe: &StripeProgress| matches!(stripe.role, Role::Busy | Role::InHook);
        let stripes = checkpoint.iter_stripes().zip(&progress.stripes).filter(|(_, stripe)| is_awaited(stripe));
        let mut workers = Vec::from_iter(stripes.map(|(worker, _)| worker));
        if progress.stage == Stage::Draining {
            for core in &checkpoint.members {
                let helpers = core.stripes.len()..core.workers.len();
                let busy_helpers = helpers.filter(|&index| core.workers[index].get_unordered_epoch().is_some());
                workers.extend(busy_helpers.map(|index| (&**core, index)));
            }
        }
        workers
    }
}
