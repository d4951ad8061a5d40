//! Stops an inbox's lanes at the gates of a checkpoint.
//!
//! The loops that run tasks know nothing of gates. Instead, no time slice has more tasks than any lane has before its
//! gate, and a lane that has reached its gate is not watched.

use super::{Inbox, Lane};
use crate::os::Ticks;
use crate::runtime::LaneCounts;

impl<S> Lane<S> {
    fn count_tasks_before_gate(&self, gates: &LaneCounts) -> u64 {
        let status = self.reader.get_status();
        gates.get(&status.get_id()).map_or(u64::MAX, |position| position.saturating_sub(status.get_finished_count()))
    }
}

impl<S> Inbox<S> {
    /// Returns the most tasks that the next time slice may have. If a lane has reached its gate, it stops watching that
    /// lane instead, and returns `None`.
    pub fn close_reached_gates(&mut self, gates: &LaneCounts) -> Option<u64> {
        let task_count = self.watched_lanes.iter().map(|lane| lane.count_tasks_before_gate(gates)).min();
        if task_count != Some(0) {
            return Some(task_count.unwrap_or(u64::MAX));
        }
        for mut lane in self.watched_lanes.extract_if(.., |lane| lane.count_tasks_before_gate(gates) == 0) {
            // Otherwise its producer would notify the doorbell for every task.
            lane.start_polling(Ticks::ZERO);
            self.gated_lanes.push(lane);
        }
        self.invalidate_indices();
        None
    }

    pub fn open_gates(&mut self, now: Ticks) {
        for mut lane in self.gated_lanes.drain(..) {
            lane.start_polling(now);
            self.watched_lanes.push(lane);
        }
        self.invalidate_indices();
        self.reset_counts();
    }

    /// Iterates over the lanes that may have tasks.
    pub(super) fn iter_active_lanes(&mut self) -> impl Iterator<Item = &mut Lane<S>> {
        self.watched_lanes.iter_mut().chain(&mut self.gated_lanes)
    }
}
