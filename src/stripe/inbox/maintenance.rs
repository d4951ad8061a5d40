//! The work on an inbox's lanes between time slices: adding, arming and retiring them, and making them dormant.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{BatchState, Inbox, Lane};
use crate::error::catch_panic;
use crate::health::Health;
use crate::lane::{Head, Reader};
use crate::os::Ticks;
use crate::os::barrier;
use crate::stripe::watch::WatchState;

/// It is far longer than the time that a store takes to leave a store buffer.
const GRACE_PERIOD: Duration = Duration::from_micros(20);
/// Polling up to this many lanes costs less than making some of them dormant.
const ALWAYS_WATCHED_LANES: usize = if cfg!(striped_loom) { 1 } else { 8 };

impl<S> Inbox<S> {
    /// Handles a notification: watches the dormant and new lanes that have tasks, and retires the abandoned lanes.
    #[cold]
    pub fn refresh_lanes(&mut self) {
        self.dormant_lanes.extend(self.factory.take_new_readers().map(Lane::new));
        let needs_watching = |lane: &mut Lane<S>| lane.reader.is_abandoned() || lane.reader.peek_head() != Head::Empty;
        for lane in self.dormant_lanes.extract_if(.., needs_watching) {
            self.watched_lanes.push(Lane { watch_state: WatchState::Notified, ..Lane::new(lane.reader) });
        }
        self.has_single_busy_lane = false;
        self.retire_abandoned_lanes();
        // Each collection gets capacity for every lane, so that a warm stripe never allocates.
        let lane_count = self.watched_lanes.len() + self.dormant_lanes.len() + self.gated_lanes.len();
        self.watched_lanes.reserve(lane_count - self.watched_lanes.len());
        self.dormant_lanes.reserve(lane_count - self.dormant_lanes.len());
        self.merge_heap.reserve(lane_count.saturating_sub(self.merge_heap.len()));
    }

    pub fn retire_abandoned_lanes(&mut self) {
        let try_retire = |lane: &mut Lane<S>| {
            let has_unfinished_work = lane.reader.barrier.is_some() || lane.awaits_batch_end(&self.factory);
            !has_unfinished_work && self.factory.try_retire(&mut lane.reader)
        };
        let retired_count = self.watched_lanes.extract_if(.., try_retire).count();
        if retired_count > 0 {
            self.invalidate_indices();
        }
    }

    /// Must be called after lanes have been removed from `watched_lanes`.
    pub(super) fn invalidate_indices(&mut self) {
        self.has_single_busy_lane = false;
        self.can_resume = false;
    }

    /// If lane memory is low, frees the memory of the lanes that have had no time slice since `idle_since`.
    pub fn reclaim_idle_lanes(&mut self, idle_since: Ticks) {
        if self.factory.get_registry().is_low_on_memory() {
            let is_idle =
                |lane: &&mut Lane<S>| !matches!(lane.watch_state, WatchState::Polled { since } if since > idle_since);
            let idle_lanes = self.watched_lanes.iter_mut().chain(&mut self.dormant_lanes).filter(is_idle);
            Reader::reclaim_idle_memory(idle_lanes.map(|lane| &mut lane.reader));
        }
    }

    /// Frees the overflow memory of idle lanes, and returns whether any lane still has some.
    ///
    /// A lane retains the block that was read last. After an overflow, that block can use most of the limit that all
    /// the lanes share.
    pub fn reclaim_overflow_memory(&mut self) -> bool {
        let has_overflow = |reader: &mut Reader<S>| self.factory.has_overflow_memory(reader);
        let readers = self.watched_lanes.iter_mut().map(|lane| &mut lane.reader);
        Reader::reclaim_idle_memory(readers.filter_map(|reader| has_overflow(reader).then_some(reader)));
        self.watched_lanes.iter_mut().any(|lane| has_overflow(&mut lane.reader))
    }

    /// Returns whether a task can arrive without a notification. If not, the stripe may stop polling after one more
    /// poll.
    pub fn needs_polling(&self) -> bool {
        self.watched_lanes.iter().any(|lane| lane.watch_state.needs_polling())
    }

    /// Advances the lanes that have been idle for `idle_timeout` towards `Notified`. If `idle_timeout` is zero, it
    /// advances every lane.
    pub fn arm_idle_lanes(&mut self, now: Ticks, idle_timeout: Ticks) {
        let spec = &self.factory.get_registry().spec;
        for lane in &mut self.watched_lanes {
            if idle_timeout != Ticks::ZERO && (lane.counted_backlog > 0 || lane.is_ready()) {
                continue;
            }
            lane.watch_state = lane.watch_state.advance_idle_lane(now, idle_timeout, || {
                lane.reader.enable_notifications();
                if spec.has_grace_period {
                    spec.clock.ordered_now() + spec.clock.duration_to_ticks(GRACE_PERIOD)
                } else {
                    now
                }
            });
        }
    }

    /// For a paused stripe, whose producers would otherwise notify its doorbell for every task.
    pub fn disarm_ready_lanes(&mut self, now: Ticks) {
        for lane in self.watched_lanes.iter_mut().filter(|lane| lane.is_ready()) {
            lane.start_polling(now);
        }
    }

    pub fn has_many_lanes(&self) -> bool {
        self.watched_lanes.len() > ALWAYS_WATCHED_LANES
    }

    /// Stops watching the lanes that are `Notified` and empty. Returns whether it attempted a barrier.
    #[cold]
    pub fn make_idle_lanes_dormant(&mut self) -> bool {
        let is_idle = |lane: &Lane<S>| {
            let can_be_dormant = lane.watch_state == WatchState::Notified && !lane.awaits_batch_end(&self.factory);
            can_be_dormant && lane.reader.count_backlog() == 0
        };
        if !self.watched_lanes.iter().any(is_idle) {
            return false;
        }
        // A submit increments its lane's count before it reads the flags. After the barrier, either that count is
        // visible or the submit sees `NOTIFY`.
        if barrier::try_fence_all_threads() {
            let idle_lanes = self.watched_lanes.extract_if(.., |lane| is_idle(lane));
            self.dormant_lanes.extend(idle_lanes.map(|lane| Lane::new(lane.reader)));
            self.invalidate_indices();
        }
        true
    }

    /// For a simulation: makes the next round-robin start after the lane at `offset`, modulo the number of lanes.
    pub fn set_round_robin_offset(&mut self, offset: usize) {
        self.invalidate_indices();
        self.current_index = offset % self.watched_lanes.len().max(1);
    }

    /// Discards the counted backlogs, so that the next poll counts them again.
    pub fn reset_counts(&mut self) {
        self.can_resume = false;
        for lane in &mut self.watched_lanes {
            lane.counted_backlog = 0;
        }
    }

    /// Wakes the callers that wait for a queued task, so that they check `health`. Returns the number of queued tasks.
    pub fn notify_poisoned(&mut self, health: &Arc<Health>) -> u64 {
        let wake_waiter = |waker: Waker| {
            // A waker is user code. The panic hook reports its panic, and the other waiters must still be woken.
            let _ = catch_panic(|| waker.wake());
        };
        let mut queued_count = 0;
        for lane in self.iter_active_lanes() {
            queued_count += lane.reader.notify_poisoned(health, wake_waiter);
        }
        queued_count
    }

    /// Returns the earliest deadline of the delayed tasks that are still in the lanes.
    pub fn find_earliest_deadline(&mut self) -> Option<u64> {
        self.iter_active_lanes().filter_map(|lane| lane.reader.find_earliest_deadline()).min()
    }

    pub fn has_uncommitted_tasks(&self) -> bool {
        self.watched_lanes.iter().chain(&self.gated_lanes).any(|lane| lane.awaits_batch_end(&self.factory))
    }

    /// Marks the finished tasks as committed, so that the flushes that wait for them can return.
    pub fn commit_tasks(&self) {
        for lane in self.watched_lanes.iter().chain(&self.gated_lanes) {
            lane.reader.commit_finished_tasks();
        }
    }

    /// Allows the tasks of open batches to run, because a caller is waiting for them.
    pub fn flush_batches(&mut self) {
        for lane in self.iter_active_lanes() {
            lane.batch_state = BatchState::Flushing;
        }
    }

    /// Flushes each batch that has been open for `timeout`. Returns the earliest due time of the batches that were not
    /// flushing before the call, which is at most `now` if it flushed one.
    pub fn flush_overdue_batches(&mut self, now: Ticks, timeout: Ticks) -> Ticks {
        let mut earliest_due_at = Ticks::MAX;
        for lane in self.watched_lanes.iter_mut().filter(|lane| lane.head == Head::Held) {
            let open_since = match lane.batch_state {
                BatchState::NotSeen => now,
                BatchState::OpenSince(open_since) => open_since,
                BatchState::Flushing => continue,
            };
            let due_at = open_since.saturating_add(timeout);
            lane.batch_state = if now >= due_at { BatchState::Flushing } else { BatchState::OpenSince(open_since) };
            earliest_due_at = earliest_due_at.min(due_at);
        }
        earliest_due_at
    }

    /// Frees the memory of every lane. The registry must be closed and drained.
    pub fn clear(&mut self) {
        self.refresh_lanes();
        let all_lanes = self.watched_lanes.iter_mut().chain(&mut self.dormant_lanes);
        Reader::reclaim_idle_memory(all_lanes.map(|lane| &mut lane.reader));
        self.watched_lanes = Vec::new();
        self.dormant_lanes = Vec::new();
    }
}
