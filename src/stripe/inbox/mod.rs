//! A stripe's lanes of one class, and the order in which their tasks run.
//!
//! Under [`Order::Submission`] each record has a sequence number, and a round has three steps:
//!
//! 1. [`Inbox::poll_lanes`] reads the head of each watched lane, and counts the backlog of the busy ones.
//! 2. The worker handles the doorbell's signals, which adds the dormant lanes that have tasks to the watched lanes.
//! 3. [`Inbox::run_tasks`] scans the heads again and runs the oldest first, but only tasks that step 1 saw or counted.
//!
//! Suppose that task B is run, and that the submit of task A happened before that of B. Step 1 acquired B's header or
//! count, so every effect of A's submit is visible from then on: its notification in step 2, and its header in step 3.
//! A is older, so it ran first. With one watched lane no scan is needed, and the reader instead checks the doorbell
//! after loading each header.
//!
//! Under [`Order::PerProducer`] the lanes run in round-robin order.

mod gates;
mod maintenance;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::watch::WatchState;
use crate::config::Order;
use crate::lane::{Head, LaneFactory, Reader, TimeSlice};
use crate::metrics::Meter;
use crate::os::Ticks;

/// A lane runs this many tasks before the stripe counts its backlog, which takes a cache line from the producer.
const UNCOUNTED_TASKS: u64 = 16;
/// The maximum number of tasks that one call of [`Inbox::cancel_tasks`] drops from each lane.
const MAX_CANCELLED_PER_LANE: u64 = 16;

/// The state of a lane's open batch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BatchState {
    NotSeen,
    /// The stripe first saw the open batch at this time.
    OpenSince(Ticks),
    /// The tasks of an open batch run too, until a poll finds the lane empty.
    Flushing,
}

/// It is aligned, like `StripeLanes`, so that two stripes write to no common cache line.
#[repr(align(128))]
struct Lane<S> {
    reader: Reader<S>,
    /// The lane's head at the latest poll.
    head: Head,
    /// The number of tasks that a poll has counted, and that have not run yet.
    counted_backlog: u64,
    /// The number of tasks that have run since a poll found the lane empty.
    tasks_since_empty: u64,
    watch_state: WatchState,
    batch_state: BatchState,
}

impl<S> Lane<S> {
    fn new(reader: Reader<S>) -> Self {
        Self {
            reader,
            head: Head::Empty,
            counted_backlog: 0,
            tasks_since_empty: 0,
            watch_state: WatchState::Dormant,
            batch_state: BatchState::NotSeen,
        }
    }

    /// Returns whether the lane has finished tasks that wait for the batch-end hook. Such a lane must stay watched, so
    /// that [`Inbox::commit_tasks`] includes it.
    fn awaits_batch_end(&self, factory: &LaneFactory<S>) -> bool {
        factory.get_registry().spec.has_batch_end_hook && self.reader.has_uncommitted_tasks()
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.head == Head::Ready || (self.head == Head::Held && self.batch_state == BatchState::Flushing)
    }

    /// Runs at most `max_tasks` tasks, and none whose sequence number exceeds `max_sequence_number`.
    #[inline(always)]
    fn run_tasks(&mut self, state: &mut S, slice: &mut TimeSlice<'_>, max_tasks: u64, max_sequence_number: u64) {
        let was_empty = self.tasks_since_empty == 0;
        let task_count = self.reader.run_tasks(state, slice, max_tasks, max_sequence_number, was_empty);
        self.counted_backlog = self.counted_backlog.saturating_sub(task_count);
        self.tasks_since_empty += task_count;
        if self.batch_state != BatchState::Flushing {
            self.batch_state = BatchState::NotSeen;
        }
        // Otherwise the warm-up tasks of several producers could keep the worker from ever parking.
        if !(self.watch_state.is_armed() && self.reader.was_warm_up()) {
            self.start_polling(slice.started_at);
        }
    }

    /// The `NOTIFY` flag and `watch_state` change together, so they stay consistent if a task panics.
    #[inline(always)]
    fn start_polling(&mut self, since: Ticks) {
        if self.watch_state.is_armed() {
            self.reader.disable_notifications();
        }
        self.watch_state = WatchState::Polled { since };
    }
}

pub(crate) struct Inbox<S> {
    /// All the lanes that are not dormant or gated.
    watched_lanes: Vec<Lane<S>>,
    uses_submission_order: bool,
    /// An index into `watched_lanes`: the lane that ran last, or the only one that the latest poll found busy.
    current_index: usize,
    /// The latest poll found no busy lane other than that at `current_index`.
    has_single_busy_lane: bool,
    /// The latest poll found no task to run, but it found an open batch.
    pub saw_open_batch: bool,
    /// The latest time slice ended before all the tasks that its poll saw or counted had run. With many lanes, the next
    /// slice continues with those tasks, and skips the poll and the scan. That preserves the order, because the earlier
    /// scan included every task that must precede them.
    can_resume: bool,
    dormant_lanes: Vec<Lane<S>>,
    /// The lanes whose next task is behind a checkpoint's gate.
    gated_lanes: Vec<Lane<S>>,
    /// For each busy lane: the sequence number of its next task, and its index in `watched_lanes`.
    merge_heap: BinaryHeap<Reverse<(u64, usize)>>,
    factory: LaneFactory<S>,
}

impl<S> Inbox<S> {
    pub fn new(factory: LaneFactory<S>) -> Self {
        Self {
            watched_lanes: Vec::new(),
            uses_submission_order: factory.get_registry().spec.order == Order::Submission,
            current_index: 0,
            has_single_busy_lane: false,
            saw_open_batch: false,
            can_resume: false,
            dormant_lanes: Vec::new(),
            gated_lanes: Vec::new(),
            merge_heap: BinaryHeap::new(),
            factory,
        }
    }

    #[inline(always)]
    pub fn count_watched_lanes(&self) -> usize {
        self.watched_lanes.len()
    }

    /// Polls the watched lanes, and returns whether a task is ready to run.
    #[inline(always)]
    pub fn poll_lanes(&mut self, meter: &Meter<'_>) -> bool {
        if self.can_resume {
            return true;
        }
        let mut busy_count = 0;
        let mut last_busy_index = 0;
        let mut has_ready_lane = false;
        let mut total_backlog = 0;
        for (index, lane) in self.watched_lanes.iter_mut().enumerate() {
            lane.head = lane.reader.peek_head();
            if lane.head == Head::Empty {
                lane.tasks_since_empty = 0;
                lane.counted_backlog = 0;
                lane.batch_state = BatchState::NotSeen;
                continue;
            }
            if lane.is_ready() {
                has_ready_lane = true;
                if lane.counted_backlog == 0 && (busy_count > 0 || lane.tasks_since_empty >= UNCOUNTED_TASKS) {
                    lane.counted_backlog = lane.reader.count_backlog();
                }
            }
            busy_count += 1;
            last_busy_index = index;
            total_backlog += lane.counted_backlog;
        }
        if has_ready_lane {
            meter.record_backlog(total_backlog.max(1));
            self.has_single_busy_lane = busy_count == 1;
            if busy_count == 1 {
                self.current_index = last_busy_index;
            }
        } else {
            self.saw_open_batch = busy_count > 0;
        }
        has_ready_lane
    }

    /// Runs tasks from the lanes that the latest poll found busy, until `slice` ends or the doorbell is signalled.
    #[inline(always)]
    pub fn run_tasks(&mut self, state: &mut S, slice: &mut TimeSlice<'_>) {
        let must_merge = self.uses_submission_order && self.watched_lanes.len() > 1;
        if !self.has_single_busy_lane || (must_merge && self.is_another_lane_busy()) {
            if must_merge {
                self.run_oldest_first(state, slice);
            } else {
                self.run_round_robin(state, slice);
            }
            return;
        }
        let lane = &mut self.watched_lanes[self.current_index];
        let max_tasks =
            if lane.counted_backlog > 0 || must_merge { lane.counted_backlog.max(1) } else { UNCOUNTED_TASKS };
        lane.run_tasks(state, slice, max_tasks, u64::MAX);
    }

    /// The scan of step 3, optimized for the usual case in which it finds no newly busy lane.
    #[inline(always)]
    fn is_another_lane_busy(&mut self) -> bool {
        let mut lanes = self.watched_lanes.iter_mut().enumerate();
        lanes.any(|(index, lane)| index != self.current_index && lane.reader.peek_head() != Head::Empty)
    }

    /// Visits each lane at most once, starting after the lane that ran last.
    #[inline(never)]
    fn run_round_robin(&mut self, state: &mut S, slice: &mut TimeSlice<'_>) {
        // A resumed pass stops at the end of the list, so that a poll precedes each new pass.
        let skipped_count = if std::mem::take(&mut self.can_resume) { self.current_index + 1 } else { 0 };
        for _ in 0..self.watched_lanes.len() - skipped_count {
            let next_index = self.current_index + 1;
            self.current_index = if next_index < self.watched_lanes.len() { next_index } else { 0 };
            let lane = &mut self.watched_lanes[self.current_index];
            if lane.is_ready() {
                let max_tasks = if lane.counted_backlog > 0 { lane.counted_backlog } else { UNCOUNTED_TASKS };
                lane.run_tasks(state, slice, max_tasks, u64::MAX);
                if slice.is_exhausted() || slice.doorbell.is_signalled() {
                    self.can_resume = self.has_many_lanes() && self.current_index + 1 < self.watched_lanes.len();
                    return;
                }
            }
        }
    }

    /// Merges the lanes by sequence number. It stops at the first task that the latest poll neither saw nor counted.
    #[inline(never)]
    fn run_oldest_first(&mut self, state: &mut S, slice: &mut TimeSlice<'_>) {
        if !std::mem::take(&mut self.can_resume) {
            self.merge_heap.clear();
            let lanes = self.watched_lanes.iter_mut().enumerate();
            let entries = lanes.filter_map(|(index, lane)| Some(Reverse((lane.reader.peek_sequence_number()?, index))));
            self.merge_heap.extend(entries);
        }
        let has_many_lanes = self.has_many_lanes();
        loop {
            // The second oldest entry is a child of the heap's root.
            let second_oldest = self.merge_heap.as_slice().iter().skip(1).take(2).max();
            let max_sequence_number = second_oldest.map_or(u64::MAX, |&Reverse((sequence_number, _))| sequence_number);
            let Some(mut oldest) = self.merge_heap.peek_mut() else { return };
            let Reverse((_, lane_index)) = *oldest;
            let lane = &mut self.watched_lanes[lane_index];
            let was_head_seen = std::mem::replace(&mut lane.head, Head::Empty) != Head::Empty;
            let max_tasks = lane.counted_backlog.max(u64::from(was_head_seen));
            if max_tasks == 0 {
                return;
            }
            lane.run_tasks(state, slice, max_tasks, max_sequence_number);
            if let Some(next_sequence_number) = lane.reader.peek_sequence_number() {
                let Reverse((sequence_number, _)) = &mut *oldest;
                *sequence_number = next_sequence_number;
                // Dropping the `PeekMut` restores the heap's order.
                drop(oldest);
            } else {
                PeekMut::pop(oldest);
            }
            if slice.is_exhausted() || slice.doorbell.is_signalled() {
                self.can_resume = has_many_lanes;
                return;
            }
        }
    }

    /// Drops a few tasks from each lane, and counts them as cancelled.
    #[cold]
    pub fn cancel_tasks(&mut self, meter: &Meter<'_>) {
        self.can_resume = false;
        for lane in &mut self.watched_lanes {
            lane.counted_backlog = 0;
            for _ in 0..MAX_CANCELLED_PER_LANE {
                let had_task = lane.reader.cancel_next_task(|| meter.counters.cancelled_tasks.increment());
                if !had_task {
                    break;
                }
            }
        }
        self.retire_abandoned_lanes();
    }

    /// Returns the reader of the lane that has stopped at a multi-key task.
    pub fn find_barrier_lane(&mut self) -> Option<&mut Reader<S>> {
        self.watched_lanes.iter_mut().map(|lane| &mut lane.reader).find(|reader| reader.barrier.is_some())
    }

    /// Returns whether every accepted task has finished.
    pub fn is_drained(&self) -> bool {
        self.factory.get_registry().count_unfinished() == 0
    }

    /// Returns the reader of the lane whose task was interrupted by a panic or by the death of the thread.
    pub fn find_interrupted_lane(&mut self) -> Option<&mut Reader<S>> {
        self.can_resume = false;
        let lane = self.watched_lanes.iter_mut().find(|lane| lane.reader.is_interrupted())?;
        lane.counted_backlog = 0;
        Some(&mut lane.reader)
    }
}
