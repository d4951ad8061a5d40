//! A stripe's part in the oldest checkpoint in flight. `runtime::checkpoint` describes the protocol.
//!
//! The signal `CHECKPOINT` is pending until the stripe has read its next instruction, and `IN_CHECKPOINT` until it has left
//! the checkpoint. Meanwhile its sources and its idle hook are suspended.

use std::time::Duration;

use super::core::StripeCore;
use super::peer_wait::Peer;
use super::state::State;
use crate::config::Class;
use crate::error::{Error, ErrorKind, TaskStatus};
use crate::os::Ticks;
use crate::runtime::{Instruction, LaneCounts, Participant};
use crate::sync::Signals;
use crate::task::TaskName;

const CHECKPOINT_HOOK: &TaskName = &TaskName::new("the checkpoint hook");

/// Stripes that urgent tasks or timers keep busy might never be idle at the same time. So a stripe that has been busy for a
/// whole period suspends them at the start of each period, which all stripes compute from the same clock.
const SATURATION_PERIOD: Duration = Duration::from_millis(10);
const SUSPENSION_DURATION: Duration = Duration::from_micros(500);

enum Step {
    Busy,
    Idle,
    /// The stripe's hook has ended.
    Holding,
    /// The checkpoint has been released, and the stripe keeps its gates until its lanes have finished this many tasks.
    Leaving(LaneCounts),
}

pub(super) struct Participation {
    participant: Participant,
    step: Step,
    gates: LaneCounts,
    /// Since when the stripe has always had some work.
    saturated_since: Option<Ticks>,
}

impl<S: 'static> StripeCore<'_, S> {
    pub fn is_in_checkpoint(&self) -> bool {
        self.lanes.pending.intersects(Signals::CHECKPOINT | Signals::IN_CHECKPOINT)
    }

    /// Handles the pending signal `CHECKPOINT`, and updates `now`. A panic of the hook propagates.
    #[cold]
    pub fn follow_checkpoint_instruction(&mut self, now: &mut Ticks) {
        self.lanes.later_checkpoints.extend(self.status.checkpoints.take_all());
        if self.lanes.checkpoint.is_none() {
            self.lanes.checkpoint = self.lanes.later_checkpoints.pop_front().map(|participant| Participation {
                participant,
                step: Step::Busy,
                gates: LaneCounts::new(),
                saturated_since: None,
            });
        }

        let Some(participation) = &mut self.lanes.checkpoint else {
            self.lanes.pending.remove(Signals::CHECKPOINT);
            return;
        };
        self.lanes.pending.insert(Signals::IN_CHECKPOINT);
        match participation.participant.get_instruction() {
            Instruction::Drain(gates) => participation.gates = gates,
            Instruction::RunHook(offset) => {
                self.interrupt_peer_wait();
                let outcome = self.run_checkpoint_hook(offset);
                *now = self.runner.core.clock.now();
                self.finish_checkpoint_hook(outcome);
            }
            Instruction::SkipHook => self.finish_checkpoint_hook(Ok(())),
            Instruction::Hold => participation.step = Step::Holding,
            Instruction::Leave { gates, passing_counts } => {
                participation.gates = gates;
                participation.step = Step::Leaving(passing_counts);
                self.interrupt_peer_wait();
            }
        }
        self.lanes.pending.remove(Signals::CHECKPOINT);
    }

    /// Leaves a released checkpoint, unless a passing task is left. Returns whether it has, and the signal `CHECKPOINT` is
    /// then pending.
    pub fn try_leave_checkpoint(&mut self, now: Ticks) -> bool {
        let Some(Participation { step: Step::Leaving(passing_counts), .. }) = &self.lanes.checkpoint else {
            return false;
        };
        let mut lanes = self.status.registries[Class::Normal as usize].iter_live_lanes();
        if lanes.any(|lane| passing_counts.get(&lane.get_id()).is_some_and(|&count| lane.get_finished_count() < count))
        {
            return false;
        }
        self.runner.core.retire_checkpoints();
        self.lanes.checkpoint = None;
        self.lanes.pending.remove(Signals::IN_CHECKPOINT);
        self.lanes.pending.insert(Signals::CHECKPOINT);
        self.lanes.normal.open_gates(now);
        if !self.is_at_barrier() {
            self.end_peer_wait();
        }
        true
    }

    fn run_checkpoint_hook(&mut self, offset: u64) -> Result<(), Error> {
        let stripe = self.get_index();
        let State::Healthy(state) = &mut self.state else {
            return Err(self.make_error(ErrorKind::Stopped, format!("stripe {stripe} has no state for the checkpoint")));
        };
        let Some(hook) = &self.lifecycle.hooks.checkpoint else { return Ok(()) };
        self.runner.meter.run_hook(CHECKPOINT_HOOK, || hook(state, offset)).map_err(|cause| {
            let context = format!("`on_checkpoint` has failed on stripe {stripe} at offset {offset}");
            let error = Error::from_source(ErrorKind::HookFailed, context, cause).with_task_status(TaskStatus::Partial);
            error.with_stripe(stripe).with_executor(self.runner.core.get_label())
        })
    }

    fn finish_checkpoint_hook(&mut self, outcome: Result<(), Error>) {
        let participation = self.lanes.checkpoint.as_mut().expect("only a participant has a hook to finish");
        participation.step = Step::Holding;
        participation.participant.finish_hook(outcome);
    }

    /// Stops polling the lanes that have reached their gates. Returns how many normal tasks may run before the next call,
    /// or `None` if the lanes must be polled again first.
    pub fn apply_gates(&mut self) -> Option<u64> {
        match &self.lanes.checkpoint {
            None => Some(u64::MAX),
            Some(Participation { step: Step::Holding, .. }) => Some(0),
            // The gates must open right after the last passing task.
            Some(Participation { step: Step::Leaving(_), gates, .. }) => {
                self.lanes.normal.close_reached_gates(gates).map(|_| 1)
            }
            Some(participation) => self.lanes.normal.close_reached_gates(&participation.gates),
        }
    }

    /// Returns whether urgent tasks and timers must wait. `has_work` is whether the stripe has any work.
    pub fn must_yield_to_checkpoint(&mut self, has_work: bool, now: Ticks) -> bool {
        let Some(participation) = &mut self.lanes.checkpoint else { return false };
        if !has_work || !matches!(participation.step, Step::Busy | Step::Idle) || self.runner.core.clock.is_virtual() {
            participation.saturated_since = None;
            return false;
        }
        let clock = &self.runner.core.clock;
        let period = clock.duration_to_ticks(SATURATION_PERIOD);
        now.saturating_sub(*participation.saturated_since.get_or_insert(now)) >= period
            && now.0 % period.0 < clock.duration_to_ticks(SUSPENSION_DURATION).0
    }

    /// Tells the checkpoint whether the stripe is about to run user code. Returns `false` if it must not.
    pub fn try_set_busy(&mut self, is_busy: bool) -> bool {
        if is_busy {
            self.interrupt_peer_wait();
        }
        let Some(participation) = &mut self.lanes.checkpoint else { return true };
        match participation.step {
            Step::Busy if !is_busy => {
                participation.step = Step::Idle;
                participation.participant.declare_idle();
            }
            Step::Idle if is_busy => {
                if !participation.participant.try_resume() {
                    return false;
                }
                participation.step = Step::Busy;
            }
            _ => {}
        }
        true
    }

    /// Returns the workers that this stripe is waiting for, if it is not busy.
    pub(super) fn poll_checkpoint_peers(&self) -> Option<Vec<Peer>> {
        let participation = self
            .lanes
            .checkpoint
            .as_ref()
            .filter(|participation| matches!(participation.step, Step::Idle | Step::Holding))?;
        let workers = participation.participant.poll_awaited_workers();
        Some(workers.into_iter().map(|(core, worker_index)| Peer::new(core, worker_index)).collect())
    }
}
