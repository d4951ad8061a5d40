//! The stripe's end of a lane.

mod deadlines;
mod prefetch;
mod raw;
mod reclaim;
mod series;
mod start_check;
mod time_slice;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Waker;

pub(super) use prefetch::PrefetchCursor;
pub(super) use raw::RawReader;
pub(crate) use start_check::Barrier;
pub(crate) use time_slice::TimeSlice;

use super::header::Header;
use super::ring::CACHE_LINE_WORDS;
use super::stamp::{StampLayout, decode_submit_time};
use super::status::{LaneStatus, flag};
use crate::health::Health;
use crate::os::Ticks;
use crate::primitives::fence;
use crate::warm_up;

/// While lanes are being merged, a reader publishes its position only after it has advanced by this many bytes.
const READ_POSITION_STEP_BYTES: u64 = 2048;

/// The state of the front of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    Empty,
    /// The first task of an open batch. It can be run, but should normally wait until the batch is released.
    Held,
    Ready,
}

/// The consumer of a lane whose tasks take a state of type `S`.
pub(crate) struct Reader<S> {
    raw: RawReader,
    /// The multi-key task at which the lane has stopped. It is stored here so that it survives the thread.
    pub barrier: Option<Barrier<S>>,
}

impl<S> Reader<S> {
    pub(super) fn new(raw: RawReader) -> Self {
        Self { raw, barrier: None }
    }

    #[inline(always)]
    pub fn peek_head(&mut self) -> Head {
        match self.raw.load_next_header() {
            Header::EMPTY => Head::Empty,
            header if header.is_held() => Head::Held,
            _ => Head::Ready,
        }
    }

    /// Returns the sequence number of the next task, or `None` if the lane is empty or its records have no stamp.
    #[inline(always)]
    pub fn peek_sequence_number(&mut self) -> Option<u64> {
        let raw = &mut self.raw;
        if raw.load_next_header() == Header::EMPTY || raw.layout == StampLayout::Bare {
            return None;
        }
        // SAFETY: the cursor is at a published record that has a stamp, whose first word is the sequence number.
        Some(unsafe { raw.cursor.add(1).cast::<u64>().read() })
    }

    /// Returns the number of tasks that are submitted and unfinished. Everything that happened before their submits is
    /// visible after this call.
    pub fn count_backlog(&self) -> u64 {
        // Acquire: pairs with the Release in `Writer::count_submit`.
        self.raw.status.submitted_count.load(Acquire).saturating_sub(self.raw.finished_count)
    }

    /// Runs up to `max_task_count` tasks within `slice`, and returns how many it ran. It stops before a task whose
    /// sequence number exceeds `max_sequence_number`.
    ///
    /// The first task runs regardless of the slice's deadline and of the doorbell. Later tasks run only before the
    /// deadline, and while the doorbell is not signalled. If `was_empty` is `true`, the lane was empty before the first
    /// task, which therefore triggers no look-ahead.
    ///
    /// If a task panics, the caller must call `finish_interrupted_task`.
    #[inline(always)]
    pub fn run_tasks(
        &mut self,
        state: &mut S,
        slice: &mut TimeSlice<'_>,
        max_task_count: u64,
        max_sequence_number: u64,
        was_empty: bool,
    ) -> u64 {
        let mut raw = &mut self.raw;
        let start_count = raw.finished_count;
        let end_count = start_count + max_task_count.min(slice.remaining_task_count);
        let state = std::ptr::from_mut(state).cast::<()>();
        let mut ended_at = slice.ended_at;
        let mut word_count = 0;
        let mut header = raw.load_next_header();
        let mut is_other_lane_next = false;
        raw.set_in_task(true);
        while header != Header::EMPTY {
            let record = raw.cursor;
            let stamp_word_count = raw.layout as usize;
            // SAFETY: `header` is a task's, so `record` is a published record with this lane's layout. Unless that is
            // `Bare`, the first stamp word is the sequence number and the last is the time word. One `LaneFactory<S>`
            // created both ends of the lane, so the task takes an `S`. The cursor moves past the record before the task
            // is taken, so the task is taken only once.
            unsafe {
                let vtable = header.get_vtable();
                let is_warm_up = header.is_warm_up();
                let meter = std::hint::select_unpredictable(is_warm_up, slice.warm_up_meter, slice.meter);
                let mut series_end_count = end_count;
                word_count = vtable.word_counts[stamp_word_count];
                if !vtable.is_plain {
                    word_count = vtable.read_word_count(record, raw.layout);
                    if vtable.look_ahead.is_some() {
                        if raw.finished_count >= raw.prefetcher.next_burst_count
                            && !(was_empty && raw.finished_count == start_count)
                        {
                            let is_timed = raw.layout != StampLayout::Bare
                                && decode_submit_time(record.add(stamp_word_count).cast::<u64>().read()).is_some();
                            let started_at = is_timed.then(|| ended_at.unwrap_or_else(|| slice.meter.clock.now()));
                            ended_at = raw.run_look_ahead(state, slice, meter, started_at);
                        }
                        series_end_count = raw.prefetcher.next_burst_count.clamp(raw.finished_count + 1, end_count);
                    }
                    if vtable.check_start.is_some() {
                        series_end_count = raw.finished_count + 1;
                        is_other_lane_next =
                            self.peek_sequence_number().is_some_and(|number| number > max_sequence_number);
                        let must_run = !is_other_lane_next && self.check_start(header, slice);
                        raw = &mut self.raw;
                        if !must_run {
                            break;
                        }
                    }
                }
                raw.series_limits.end_count = series_end_count;
                if raw.layout == StampLayout::Bare {
                    meter.set_running_name(&vtable.name);
                    warm_up::set_warming_up(is_warm_up);
                    (vtable.run_bare_series)(raw, slice.doorbell, meter.completed_counter, state);
                } else {
                    let sequence_number = record.add(1).cast::<u64>().read();
                    if sequence_number > max_sequence_number {
                        is_other_lane_next = true;
                        break;
                    }
                    let submitted_at = decode_submit_time(record.add(stamp_word_count).cast::<u64>().read());
                    let mut now = Ticks::ZERO;
                    if submitted_at.is_some() {
                        now = *ended_at.get_or_insert_with(|| slice.meter.clock.now());
                        if now >= slice.timer_due_at {
                            slice.deadline = Ticks::ZERO;
                            break;
                        }
                    }
                    warm_up::set_warming_up(is_warm_up);
                    // Starting a series costs more than it saves on one task, which is typical while lanes are merged. The
                    // next header may be in another cache line, so an isolated task does not wait for it.
                    let is_isolated = was_empty && raw.finished_count == start_count;
                    if raw.is_every_task_timed
                        && max_sequence_number == u64::MAX
                        && (is_isolated || Header::load(record.add(word_count)) == header.without_held_tag())
                    {
                        raw.series_limits.deadline = slice.deadline.min(slice.timer_due_at);
                        ended_at = Some((vtable.run_timed_series)(raw, slice.doorbell, meter, state, now));
                    } else {
                        raw.advance_cursor(record.add(word_count));
                        let run_task = || (vtable.run_task)(record.add(1 + stamp_word_count), state);
                        ended_at = meter.measure_task(&vtable.name, submitted_at, ended_at, run_task);
                        raw.finish_task();
                    }
                }
                raw.was_warm_up = is_warm_up;
                if is_warm_up {
                    raw.end_warm_up();
                }
            }
            if raw.finished_count == end_count || ended_at.is_some_and(|ended_at| ended_at >= slice.deadline) {
                break;
            }
            header = raw.load_next_header();
            // The doorbell is checked after the header is loaded, so that this task cannot overtake a lane that
            // notified the doorbell before the task was submitted.
            if header.is_held() || slice.doorbell.is_signalled() {
                break;
            }
        }
        raw.set_in_task(false);
        // Merged lanes may run one task per call. If each call published the position, a producer that is waiting for
        // capacity would take its cache line after every task.
        if !is_other_lane_next || raw.get_position() - raw.status.get_read_position() >= READ_POSITION_STEP_BYTES {
            raw.status.set_read_position(raw.get_position());
        }
        let task_count = raw.finished_count - start_count;
        slice.remaining_task_count -= task_count;
        slice.ended_at = ended_at;
        slice.lines_per_task = (word_count / CACHE_LINE_WORDS) as u64;
        task_count
    }

    pub fn get_status(&self) -> &LaneStatus {
        &self.raw.status
    }

    /// Returns whether the latest task that ran was a warm-up task.
    #[inline(always)]
    pub fn was_warm_up(&self) -> bool {
        self.raw.was_warm_up
    }

    /// Drops the next task, then calls `record_cancellation`. Returns `false` if the lane is empty.
    ///
    /// If the task's destructor panics, the caller must call `finish_interrupted_task`.
    pub fn cancel_next_task(&mut self, record_cancellation: impl FnOnce()) -> bool {
        self.raw.set_in_task(true);
        let is_cancelled = self.raw.drop_next_task();
        if is_cancelled {
            record_cancellation();
            self.finish_interrupted_task();
        }
        self.raw.set_in_task(false);
        is_cancelled
    }

    /// Passes `health` to each queued task that is awaited, and calls `wake` with the waker of its waiter. Returns the
    /// number of queued tasks.
    pub fn notify_poisoned(&mut self, health: &Arc<Health>, mut wake: impl FnMut(Waker)) -> u64 {
        let layout = self.raw.layout;
        let mut record = self.raw.cursor;
        let mut queued_count = 0;
        if let Some(barrier) = &self.barrier {
            if let Some(waker) = barrier.participant.notify(health) {
                wake(waker);
            }
            queued_count += 1;
        }
        loop {
            // SAFETY: `record` starts at the cursor and follows only published headers, so it is at a header in a block
            // that has not been released. The records are unread, and the writer never accesses a published payload.
            unsafe {
                let header = Header::load(record);
                if header == Header::EMPTY {
                    return queued_count;
                }
                if header.is_end_of_block() {
                    record = header.get_next_block();
                    continue;
                }
                let vtable = header.get_vtable();
                if let Some(waker) = (vtable.notify_poisoned)(record.add(1 + layout as usize), health) {
                    wake(waker);
                }
                record = record.add(vtable.read_word_count(record, layout));
            }
            queued_count += 1;
        }
    }

    /// Returns whether any task has finished since the latest `commit_finished_tasks`.
    pub fn has_uncommitted_tasks(&self) -> bool {
        self.raw.status.get_committed_count() != self.raw.status.get_finished_count()
    }

    /// Publishes to flushes that no batch-end hook is pending for the finished tasks.
    pub fn commit_finished_tasks(&self) {
        if self.has_uncommitted_tasks() {
            self.raw.status.set_committed_count(self.raw.status.get_finished_count());
        }
    }

    /// Returns whether a task of this lane was interrupted by a panic or by the death of the thread.
    pub fn is_interrupted(&self) -> bool {
        self.raw.is_in_task
    }

    /// Marks the interrupted task as finished. The caller must record it in the metrics first.
    pub fn finish_interrupted_task(&mut self) {
        let raw = &mut self.raw;
        raw.finished_count = raw.status.get_finished_count() + 1;
        raw.status.set_read_position(raw.get_position());
        raw.status.set_finished_count(raw.finished_count);
        raw.set_in_task(false);
    }

    /// Makes the producer notify the doorbell for each task. It takes effect after the grace period, if there is one.
    pub fn enable_notifications(&self) {
        // Relaxed: the fence below orders it.
        self.raw.status.state.fetch_or(flag::NOTIFY, Relaxed);
        // SeqCst: pairs with the fence in `Writer::load_state_with_fence`. Either the producer sees `NOTIFY`, or the
        // stripe's next poll of the lane sees the task.
        fence(SeqCst);
    }

    /// Stops the producer's notifications, because the stripe is polling this lane again.
    pub fn disable_notifications(&self) {
        // Relaxed: a producer that sees a stale value only sends a redundant notification.
        self.raw.status.state.fetch_and(!flag::NOTIFY, Relaxed);
    }
}
