//! The part of a stripe that survives the death of its thread: its lanes, and the signals that it has taken.

use std::collections::VecDeque;

use super::checkpoint::Participation;
use super::inbox::Inbox;
use crate::config::Class;
use crate::lane::{LaneFactory, Reader};
use crate::runtime::{Participant, Phase, StripeStatus};
use crate::sync::Signals;

#[repr(align(128))]
pub(crate) struct StripeLanes<S> {
    pub normal: Inbox<S>,
    /// The signals that have been taken from the doorbell, and whose work is unfinished. If there are none, only the
    /// normal lanes can have work.
    pub pending: Signals,
    /// The latest phase that a signal has announced. It is never `Quiesced` or `ShuttingDown`.
    pub phase: Phase,
    pub urgent: Inbox<S>,
    pub(super) checkpoint: Option<Participation>,
    pub(super) later_checkpoints: VecDeque<Participant>,
}

impl<S> StripeLanes<S> {
    pub fn new(normal: LaneFactory<S>, urgent: LaneFactory<S>) -> Self {
        Self {
            normal: Inbox::new(normal),
            urgent: Inbox::new(urgent),
            pending: Signals::NONE,
            phase: Phase::Open,
            checkpoint: None,
            later_checkpoints: VecDeque::new(),
        }
    }

    #[cold]
    pub(super) fn handle_signals(&mut self, signals: Signals) {
        self.phase = self.phase.max(Phase::from_signals(signals));
        let flushes_batches = self.phase > Phase::Open || signals.intersects(Signals::FLUSH_BATCHES);
        for (inbox, lane_signal) in [(&mut self.normal, Signals::LANES), (&mut self.urgent, Signals::URGENT)] {
            if flushes_batches || signals.intersects(lane_signal) {
                inbox.refresh_lanes();
            }
            if signals.intersects(Signals::RECOUNT) {
                inbox.reset_counts();
            }
            if flushes_batches {
                inbox.flush_batches();
            }
        }

        let persistent_signals = Signals::URGENT
            | Signals::UNORDERED
            | Signals::WAITERS
            | Signals::RECLAIM
            | Signals::OVERFLOW
            | Signals::TIMERS
            | Signals::PAUSE
            | Signals::REPAIR
            | Signals::BARRIER
            | Signals::CHECKPOINT;
        self.pending.insert(signals & persistent_signals);
        if flushes_batches {
            self.pending.insert(Signals::URGENT);
        }
        if self.phase > Phase::Open {
            // It is never removed, so every later round takes the slow path.
            self.pending.insert(Signals::CLOSING);
        }
    }

    /// Starts watching every new or dormant lane that has a task, as if its producer had notified the doorbell.
    pub fn refresh_inboxes(&mut self) {
        self.handle_signals(Signals::LANES | Signals::URGENT);
    }

    #[inline(always)]
    pub fn get_inbox(&mut self, class: Class) -> &mut Inbox<S> {
        match class {
            Class::Normal => &mut self.normal,
            Class::Urgent => &mut self.urgent,
        }
    }

    pub fn get_inboxes(&mut self) -> [&mut Inbox<S>; 2] {
        [&mut self.normal, &mut self.urgent]
    }

    pub fn is_drained(&self) -> bool {
        let is_in_checkpoint = self.pending.intersects(Signals::CHECKPOINT | Signals::IN_CHECKPOINT);
        !is_in_checkpoint && self.normal.is_drained() && self.urgent.is_drained()
    }

    /// Frees the overflow memory of idle lanes. It requires the pending signal `OVERFLOW`, and removes it when none is
    /// left.
    pub fn reclaim_overflow_memory(&mut self) {
        let has_memory_left = self.get_inboxes().map(Inbox::reclaim_overflow_memory);
        if !has_memory_left.contains(&true) {
            self.pending.remove(Signals::OVERFLOW);
        }
    }

    /// Wakes the callers that wait for the reply of a queued task, so that they check the stripe's health.
    /// `notified_count` is the count of submitted tasks that earlier calls have covered.
    pub(super) fn notify_reply_waiters(&mut self, status: &StripeStatus, notified_count: &mut Option<u64>) {
        if *notified_count == Some(status.count_submitted()) {
            return;
        }
        self.refresh_inboxes();
        let queued_count: u64 = self.get_inboxes().into_iter().map(|inbox| inbox.notify_poisoned(&status.health)).sum();
        let finished_count: u64 = status.registries.iter().map(|registry| registry.count_finished()).sum();
        *notified_count = Some(queued_count + finished_count);
    }

    pub(super) fn find_interrupted_lane(&mut self) -> Option<&mut Reader<S>> {
        self.normal.find_interrupted_lane().or_else(|| self.urgent.find_interrupted_lane())
    }
}
