//! A stripe's part in a multi-key task whose keys are on several stripes.
//!
//! Each of those stripes has a record of the task, and all have such records in the same order (see
//! `submit::multi`). A stripe that reaches its record runs no later normal task, and lends its state to the task's
//! [rendezvous](crate::sync::rendezvous). The last stripe to do so runs the task. Each stripe then takes its state back
//! and finishes its record before it does anything else, so after a panic no code sees the state before the policy does.
//!
//! A waiting stripe withdraws its state for one time slice at a time, to run urgent tasks, timers or a repair. It runs
//! unordered tasks without it. Its sources and its idle hook are suspended.

use std::panic::resume_unwind;
use std::rc::Rc;

use super::core::StripeCore;
use super::peer_wait::Peer;
use super::state::State;
use super::{MAINTENANCE_PERIOD, StripeLanes};
use crate::error::catch_panic;
use crate::lane::{Barrier, Reader};
use crate::os::Ticks;
use crate::runtime::{Loss, Phase, TaskRunner};
use crate::sync::Signals;
use crate::sync::rendezvous::Outcome;
use crate::task::{BoxedState, ErasedTask, JointFailure, StripeParticipant, TaskName};
use crate::timer::{Timers, with_borrowed_timers};
use crate::warm_up;

const BARRIER_WAIT: &TaskName = &TaskName::new("the wait for a multi-key task");

fn get_barrier_lane<S>(lanes: &mut StripeLanes<S>) -> &mut Reader<S> {
    lanes.normal.find_barrier_lane().expect("the signal `BARRIER` is pending only while a lane has a barrier")
}

fn get_barrier<S>(lanes: &mut StripeLanes<S>) -> &mut Barrier<S> {
    get_barrier_lane(lanes).barrier.as_mut().expect("`find_barrier_lane` returns a lane that has a barrier")
}

fn finish_job<S>(participant: &mut StripeParticipant<S>, outcome: Outcome<JointFailure>, runner: &TaskRunner<'_>) {
    let has_waiter = participant.finish_job(outcome);
    if has_waiter {
        for (stripe, _) in participant.iter_others() {
            runner.core.stripes[stripe as usize].doorbell.notify(Signals::WAKE);
        }
    }
}

fn run_job<S>(
    participant: &mut StripeParticipant<S>,
    is_warm_up: bool,
    runner: &TaskRunner<'_>,
) -> Outcome<JointFailure> {
    let mut stripes_with_timers = Vec::new();
    if runner.core.has_send_context {
        stripes_with_timers
            .extend(participant.iter_others().map(|(stripe, _)| stripe as usize).chain([runner.context.index]));
    }
    let run_task = || catch_panic(|| warm_up::run_in_mode(is_warm_up, || participant.run_job()));
    match with_borrowed_timers(&runner.context, &stripes_with_timers, run_task) {
        Ok(true) => Outcome::Completed,
        Ok(false) => Outcome::Cancelled,
        Err(message) => Outcome::Failed(JointFailure::new(message, runner.context.take_pending_reply())),
    }
}

impl<S: 'static> StripeCore<'_, S> {
    pub fn is_at_barrier(&self) -> bool {
        self.lanes.pending.intersects(Signals::BARRIER)
    }

    /// Lends the state, and runs or finishes the task if it can. Returns whether the task has finished, and then updates
    /// `now`. A panic of the task propagates.
    pub fn poll_barrier(&mut self, now: &mut Ticks) -> bool {
        if self.open_batch.is_some() {
            self.end_batch(now);
        }
        let is_cancelling = matches!(self.state, State::Absent) || self.lanes.phase == Phase::Aborting;

        if is_cancelling {
            self.runner.core.record_loss(self.get_index(), Loss::Cancellation);
            get_barrier(self.lanes).participant.cancel();
        }
        // After the death of a thread, the participant has lent the previous state.
        if matches!(self.state, State::Healthy(_)) && !get_barrier(self.lanes).participant.is_lending() {
            self.lend_state();
        }
        let participant = &get_barrier(self.lanes).participant;

        let has_ended = participant.is_running() || participant.get_outcome().is_some();
        if has_ended {
            self.finish_barrier(now);
        }
        has_ended
    }

    fn lend_state(&mut self) {
        let context = &self.runner.context;
        if context.core.has_send_context {
            self.timers = self.spare_timers.take().unwrap_or_else(|| Rc::new(Timers::new(context)));
            Timers::<S>::lend(context);
        }
        if let State::Healthy(state) = std::mem::replace(&mut self.state, State::Lent) {
            get_barrier(self.lanes).participant.lend(state);
        }
    }

    fn restore_state(&mut self, state: BoxedState<S>) {
        let context = &self.runner.context;
        if context.core.has_send_context {
            self.spare_timers = Some(std::mem::replace(&mut self.timers, Timers::reclaim(context)));
        }
        self.state = State::Healthy(state);
    }

    /// Runs the task if this stripe is its runner. Then takes the state back, and accounts for the outcome.
    fn finish_barrier(&mut self, now: &mut Ticks) {
        self.end_barrier_wait();
        let runner = &self.runner;
        let lane = get_barrier_lane(self.lanes);
        lane.start_barrier_task();
        let barrier = lane.barrier.as_mut().expect("`get_barrier_lane` returns a lane that has a barrier");
        let Barrier { name, submitted_at, is_warm_up, .. } = *barrier;
        let meter = runner.get_meter(is_warm_up);
        let is_runner = barrier.participant.is_running();
        let started_at = meter.start_task(if is_runner { name } else { BARRIER_WAIT }, submitted_at, None);
        if is_runner {
            let outcome = run_job(&mut barrier.participant, is_warm_up, runner);
            finish_job(&mut barrier.participant, outcome, runner);
        }
        let outcome = barrier.participant.get_outcome().expect("the rendezvous has ended");
        let returned_state = barrier.participant.reclaim_value();
        let barrier = lane.barrier.take();
        if let Some(state) = returned_state {
            self.restore_state(state);
        }

        let runner = &self.runner;
        let meter = runner.get_meter(is_warm_up);
        match outcome {
            Outcome::Completed => {
                drop(barrier);
                meter.end_task(started_at);
            }
            Outcome::Cancelled => {
                meter.counters.started_at.set(Ticks::ZERO);
                // The last participant drops the user's closure.
                runner.run_guarded(name, || drop(barrier));
                meter.counters.cancelled_tasks.increment();
            }
            Outcome::Failed(failure) => {
                drop(barrier);
                let message = failure.get_message().to_owned();
                runner.context.set_pending_reply(ErasedTask::new(failure));
                if !is_runner {
                    meter.set_running_name(name);
                }
                self.has_joint_failure = matches!(self.state, State::Healthy(_));
                resume_unwind(Box::new(message));
            }
        }
        if let Some(lane) = self.lanes.normal.find_interrupted_lane() {
            lane.finish_interrupted_task();
        }
        meter.clear_running_name();
        let started_at = std::mem::replace(now, runner.core.clock.now());
        match &mut self.state {
            State::Healthy(_) => {
                if !is_warm_up {
                    self.open_batch_if_limited(started_at);
                }
                self.end_slice(1, is_warm_up, now);
            }
            State::Poisoned { is_batch_open, .. } => *is_batch_open = true,
            State::Lent | State::Absent => self.commit_batch(),
        }
    }

    fn end_barrier_wait(&mut self) {
        self.lanes.pending.remove(Signals::BARRIER);
        // The counts include the barrier's record.
        self.lanes.normal.reset_counts();
        self.end_peer_wait();
        if std::mem::take(&mut self.has_work_after_barrier) {
            self.lanes.pending.insert(Signals::URGENT);
            self.next_timer_check = Ticks::ZERO;
        }
    }

    /// Takes the lent state back until the next [`Self::poll_barrier`]. Returns `false` if the task is about to run.
    pub fn try_withdraw_state(&mut self) -> bool {
        let participant = &mut get_barrier(self.lanes).participant;
        let Some(state) = participant.try_withdraw() else {
            self.has_work_after_barrier = true;
            self.lanes.pending.remove(Signals::URGENT);
            self.next_timer_check = Ticks::MAX;
            return false;
        };
        self.restore_state(state);
        self.interrupt_peer_wait();
        true
    }

    /// Returns the stripes that this one is waiting for, if it has lent its state.
    pub(super) fn list_barrier_peers(&mut self) -> Option<Vec<Peer>> {
        if !self.is_state_lent() {
            return None;
        }
        let core = self.runner.core;
        let awaited_stripes = get_barrier(self.lanes).participant.iter_others().filter(|&(_, is_awaited)| is_awaited);
        Some(awaited_stripes.map(|(stripe, _)| Peer::new(core, stripe as usize)).collect())
    }

    /// Returns `false` if the worker must not park, because the task has ended.
    pub fn request_barrier_wake_up(&mut self) -> bool {
        get_barrier(self.lanes).participant.request_wake_up()
    }

    /// For a stripe whose thread has died at a barrier: ends the rendezvous, so that the other stripes continue. The old
    /// state is lost, as it is after any death.
    pub(super) fn abandon_barrier(&mut self) {
        let Some(lane) = self.lanes.normal.find_barrier_lane() else { return };
        let Some(Barrier { participant, .. }) = &mut lane.barrier else { return };
        let was_running = participant.is_running();
        if was_running {
            // The replacement thread reports the death, and fails the reply.
            let failure = JointFailure::new("its thread died".into(), None);
            finish_job(participant, Outcome::Failed(failure), &self.runner);
        }
        participant.cancel();
        while participant.get_outcome().is_none() {
            std::thread::sleep(MAINTENANCE_PERIOD);
        }
        std::mem::forget(participant.reclaim_value());
        if was_running {
            lane.barrier = None;
            self.end_barrier_wait();
        }
    }
}
