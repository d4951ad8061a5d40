//! The parts of a [`StripeWorker`]'s round that apply only at a multi-key task or in a checkpoint.

use super::schedule::ReadyWork;
use super::stripe_worker::{Step, StripeWorker};
use crate::sync::Signals;

impl<S: 'static> StripeWorker<'_, S> {
    /// The start of a round in a checkpoint. Returns how many normal tasks may run, or `None` if the round must end.
    pub(super) fn begin_checkpoint_round(&mut self) -> Option<u64> {
        if self.is_pending(Signals::CHECKPOINT) {
            self.stripe.core.follow_checkpoint_instruction(&mut self.now);
        }
        if self.stripe.core.try_leave_checkpoint(self.now) {
            // Consecutive checkpoints would otherwise starve the sources.
            if self.stripe.may_poll_sources() {
                self.poll_sources(self.scheduler.make_internal_budget(self.now));
            }
            self.record_progress();
            return None;
        }
        self.idle.count_peer_poll();
        self.stripe.core.apply_gates()
    }

    /// Removes from `ready` what must wait for the checkpoint. Returns `false` if the round must end.
    pub(super) fn admit_work_in_checkpoint(&mut self, ready: &mut ReadyWork, has_normal_task: bool) -> bool {
        if self.is_pending(Signals::CHECKPOINT) {
            return false;
        }
        let core = &mut self.stripe.core;
        if core.is_at_barrier() {
            return true;
        }
        if core.must_yield_to_checkpoint(ready.has_task(), self.now)
            && !ready.normal
            && !core.lanes.pending.intersects(Signals::BATCH)
        {
            *ready = ReadyWork::default();
            self.now = self.pool.runner.core.clock.now();
        }
        // A paused stripe with a backlog stays busy, so that the wait graph shows who is waiting for it.
        core.try_set_busy(ready.has_task() || has_normal_task && self.stripe.pause.is_paused())
    }

    /// The start of a round at a multi-key task. Returns `None` if the stripe has its state, for other work.
    pub(super) fn run_barrier_round(&mut self, was_signalled: bool) -> Option<Step> {
        if self.stripe.core.poll_barrier(&mut self.now) {
            let is_warm_up = self.were_all_warm_ups(1);
            self.record_activity(!is_warm_up);
            return Some(Step::Again);
        }
        if !self.stripe.core.is_state_lent() {
            return None;
        }
        let needs_state = self.is_pending(Signals::REPAIR)
            || self.now >= self.stripe.core.next_timer_check
            || (self.is_pending(Signals::URGENT) && self.stripe.poll_urgent_lanes(self.now));
        if needs_state && self.stripe.core.try_withdraw_state() {
            return None;
        }
        if was_signalled {
            self.stripe.core.lanes.normal.disarm_ready_lanes(self.now);
        }
        let unordered = self.is_pending(Signals::UNORDERED) && self.poll_pool();
        if unordered {
            self.stripe.core.interrupt_peer_wait();
        }
        self.serve_waiters(!unordered);
        self.idle.count_peer_poll();
        Some(self.run_next_action(ReadyWork { unordered, ..ReadyWork::default() }, 0))
    }
}
