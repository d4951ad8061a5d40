//! Look-ahead: prefetch cursors run ahead of the reader's cursor, and call each task's hint to prefetch its data.
//!
//! There is one cursor for each [`Hop`]. Each stays `PREFETCH_DISTANCE` tasks behind the previous one, so that the data
//! which that one prefetched is in the cache. The cursors advance in bursts, without reading the clock in between, so
//! that many cache misses overlap.
//!
//! Only a task that has a hint triggers a burst, and never the first task after the lane was empty. The next header may
//! be in another cache line, and an isolated task must not wait for that line.

use super::{RawReader, TimeSlice};
use crate::lane::header::Header;
use crate::lane::stamp::StampLayout;
use crate::metrics::Meter;
use crate::os::Ticks;
use crate::task::{Hop, TaskName, Word};

const HOPS: [Hop; 3] = [Hop::First, Hop::Second, Hop::Third];
/// The number of tasks between two bursts, and between two cursors.
const PREFETCH_DISTANCE: u64 = 12;
/// The number of tasks for which a hop is skipped after its hints were not useful.
const BACKOFF_TASKS: u64 = 1024;

const LOOK_AHEAD_NAME: &TaskName = &TaskName::new("a state's `look_ahead`");

/// The counts are on the same scale as the lane's finished count.
pub(in crate::lane) struct PrefetchCursor {
    /// The header after the last visited record. It is valid only while that record is unread.
    next_record: *mut Word,
    visited_count: u64,
    /// The value of `visited_count` at which the current burst ends.
    end_count: u64,
    /// The cursor is inactive until the lane's finished count reaches this value.
    backoff_end_count: u64,
}

/// The prefetch cursors of one lane.
pub(super) struct Prefetcher {
    cursors: [PrefetchCursor; HOPS.len()],
    /// The lane's finished count at which the next burst is due.
    pub next_burst_count: u64,
}

impl Prefetcher {
    pub const fn new() -> Self {
        Self { cursors: [const { PrefetchCursor::new() }; _], next_burst_count: 0 }
    }
}

impl PrefetchCursor {
    const fn new() -> Self {
        Self { next_record: std::ptr::null_mut(), visited_count: 0, end_count: 0, backoff_end_count: 0 }
    }

    pub fn get_next_record(&self) -> *mut Word {
        self.next_record
    }

    #[inline(always)]
    fn is_active(&self, finished_count: u64) -> bool {
        finished_count >= self.backoff_end_count
    }

    /// Calls `run_hint` with the next record, and with each consecutive record that has the same header, up to
    /// `end_count`. Returns whether any call returned `true`.
    ///
    /// # Safety
    /// The next record is published and unread. For every record of the same type, `read_word_count` returns its
    /// length, and it is sound to call `run_hint` with it.
    #[inline(always)]
    pub unsafe fn visit_consecutive_records(
        &mut self,
        read_word_count: impl Fn(*mut Word) -> usize,
        mut run_hint: impl FnMut(*mut Word) -> bool,
    ) -> bool {
        debug_assert!(self.visited_count < self.end_count);
        let mut record = self.next_record;
        let mut visited_count = self.visited_count;
        let end_count = self.end_count;
        let mut is_useful = false;
        // SAFETY: the caller guarantees that the first record is published, and the loop continues only to a record
        // whose header it has loaded. Every published record is followed by a header in the same block.
        unsafe {
            let series_header = Header::load(record);
            debug_assert!(series_header.is_task());
            loop {
                let next_record = record.add(read_word_count(record));
                visited_count += 1;
                // The cursor advances before the hint runs, in case the hint panics.
                self.next_record = next_record;
                self.visited_count = visited_count;
                is_useful |= run_hint(record);
                if visited_count == end_count || Header::load(next_record) != series_header {
                    return is_useful;
                }
                record = next_record;
            }
        }
    }

    /// Runs the hints for `hop` up to `end_count`, the end of the lane, or an open batch. Returns whether any hint was
    /// useful, or `None` if no task had a hint.
    ///
    /// # Safety
    /// `next_record` is at or after the reader's cursor, `layout` is the lane's stamp layout, and `state` was derived
    /// from a `&mut` of the state that the lane's tasks take.
    #[inline(always)]
    unsafe fn run_hints(&mut self, hop: Hop, layout: StampLayout, state: *mut ()) -> Option<bool> {
        debug_assert!(Word::is_valid_address(self.next_record) && !state.is_null());
        let mut is_useful = None;
        while self.visited_count < self.end_count {
            // SAFETY: `next_record` is at or after the reader's cursor and follows only published headers, so it is at
            // a header in a block that has not been released. The vtable is the record's own, and the caller guarantees
            // `layout` and the type of `state`.
            unsafe {
                let header = Header::load(self.next_record);
                if header.is_end_of_block() {
                    self.next_record = header.get_next_block();
                } else if header == Header::EMPTY || header.is_held() {
                    break;
                } else if let Some(look_ahead) = header.get_vtable().look_ahead {
                    // The order is `None < Some(false) < Some(true)`.
                    is_useful = is_useful.max(Some(look_ahead(self, hop, layout, state)));
                } else {
                    let word_count = header.get_vtable().read_word_count(self.next_record, layout);
                    self.next_record = self.next_record.add(word_count);
                    self.visited_count += 1;
                }
            }
        }
        is_useful
    }
}

impl RawReader {
    /// Runs one burst of hints, and schedules the next. If `started_at` is `Some`, the burst is timed, and the result
    /// is its end time unless a hint panicked.
    ///
    /// # Safety
    /// `state` was derived from a `&mut` of the state that the lane's tasks take.
    #[inline(never)]
    pub(super) unsafe fn run_look_ahead(
        &mut self,
        state: *mut (),
        slice: &TimeSlice<'_>,
        meter: &Meter<'_>,
        started_at: Option<Ticks>,
    ) -> Option<Ticks> {
        debug_assert!(!state.is_null());
        self.set_in_task(false);
        let prefetcher = &mut self.prefetcher;
        let finished_count = self.finished_count;
        let read_cursor = self.cursor;
        let layout = self.layout;
        // The greatest number of tasks by which a cursor is ahead of the reader.
        let mut max_distance = 0;
        let mut run_burst = || {
            let active_count = prefetcher.cursors.iter().filter(|cursor| cursor.is_active(finished_count)).count();
            let mut target_count = finished_count + (active_count as u64 + 1) * PREFETCH_DISTANCE;
            let mut previous_hop_count = u64::MAX;
            let mut is_useful = false;
            let cursors_and_hops = prefetcher.cursors.iter_mut().zip(HOPS);
            for (cursor, hop) in cursors_and_hops.filter(|(cursor, _)| cursor.is_active(finished_count)) {
                if cursor.visited_count <= finished_count {
                    cursor.next_record = read_cursor;
                    cursor.visited_count = finished_count;
                }
                cursor.end_count = target_count.min(previous_hop_count);
                // SAFETY: a cursor that was not ahead of the reader has just been reset to the reader's cursor. The
                // caller guarantees the type of `state`.
                if unsafe { cursor.run_hints(hop, layout, state) } == Some(false) {
                    cursor.backoff_end_count = finished_count + BACKOFF_TASKS;
                } else {
                    target_count -= PREFETCH_DISTANCE;
                    previous_hop_count = cursor.visited_count;
                    is_useful = true;
                    max_distance = max_distance.max(cursor.visited_count - finished_count);
                }
            }
            is_useful
        };
        // A panic leaves `is_useful` false, so it also causes a backoff. Otherwise a hint that always panics would do
        // so for every task.
        let mut is_useful = false;
        let mut ended_at = None;
        (slice.panic_guard)(&mut || match started_at {
            Some(started_at) => {
                let (is_burst_useful, now) = meter.measure_hook(LOOK_AHEAD_NAME, started_at, &mut run_burst);
                is_useful = is_burst_useful;
                ended_at = Some(now);
            }
            None => is_useful = meter.run_hook(LOOK_AHEAD_NAME, &mut run_burst),
        });
        let tasks_until_burst = if is_useful { PREFETCH_DISTANCE.min(max_distance / 2 + 1) } else { BACKOFF_TASKS };
        self.prefetcher.next_burst_count = finished_count + tasks_until_burst;
        self.set_in_task(true);
        ended_at
    }
}
