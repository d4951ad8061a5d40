//! The part of a reader that does not depend on the type of the stripe's state: its cursor, and how that advances.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::deadlines::DeadlineScan;
use super::prefetch::Prefetcher;
use super::series::SeriesLimits;
use crate::config::Timing;
use crate::lane::header::Header;
use crate::lane::registry::LaneSpec;
use crate::lane::ring::RingReader;
use crate::lane::stamp::StampLayout;
use crate::lane::status::{LaneStatus, flag};
use crate::task::Word;
use crate::warm_up;

/// A type-erased reader. It owns the tasks of all published records at or after its cursor.
pub(in crate::lane) struct RawReader {
    /// The next header to read, which is in the current block or is the lane's sentinel.
    pub(super) cursor: *mut Word,
    /// A local copy of the finished count in `status`, whose cache line an observer may have taken.
    pub(super) finished_count: u64,
    pub(super) series_limits: SeriesLimits,
    pub(super) status: Arc<LaneStatus>,
    pub(super) layout: StampLayout,
    /// Whether each record has one stamp word, which times its task by the time-stamp counter.
    pub(super) is_every_task_timed: bool,
    /// Whether a task has been taken from its record, and is not yet counted as finished.
    pub(super) is_in_task: bool,
    /// Whether the latest task that ran was a warm-up task.
    pub(super) was_warm_up: bool,
    /// The start of the current block, or the sentinel if the lane has no memory.
    block_start: *mut Word,
    /// The position of `block_start`, which is the total size of all earlier blocks.
    block_position: u64,
    /// Whether the lane has been retired, so that `status` may belong to another lane.
    pub(super) is_retired: bool,
    pub(super) prefetcher: Prefetcher,
    pub(super) deadline_scan: DeadlineScan,
    pub(super) ring: RingReader,
}

// SAFETY: all its pointers are into memory that `ring` or `status` owns, and those move with it. Every task is `Send`.
unsafe impl Send for RawReader {}

impl RawReader {
    pub fn new(ring: RingReader, status: Arc<LaneStatus>, spec: &LaneSpec) -> Self {
        let layout = spec.get_stamp_layout();
        let sentinel = status.get_sentinel();
        let finished_count = status.get_finished_count();
        let block_position = status.get_read_position();
        Self {
            cursor: sentinel,
            finished_count,
            series_limits: SeriesLimits::default(),
            status,
            layout,
            is_every_task_timed: layout == StampLayout::Time && spec.timing == Timing::Every && spec.clock.is_counter(),
            is_in_task: false,
            was_warm_up: false,
            block_start: sentinel,
            block_position,
            is_retired: false,
            prefetcher: Prefetcher::new(),
            deadline_scan: DeadlineScan::new(),
            ring,
        }
    }

    pub fn get_cursor(&self) -> *mut Word {
        self.cursor
    }

    /// Returns the header of the next task, or the empty header. It follows end-of-block markers.
    #[inline(always)]
    pub(super) fn load_next_header(&mut self) -> Header {
        loop {
            // SAFETY: the cursor starts at the sentinel, and moves only past a published record or to a linked block.
            // In both cases the writer initialised the header there before publishing, and `ring` owns its block.
            let header = unsafe { Header::load(self.cursor) };
            if !header.is_end_of_block() {
                return header;
            }
            self.advance_to_next_block(header);
        }
    }

    #[cold]
    #[inline(never)]
    fn advance_to_next_block(&mut self, end_marker: Header) {
        let mut block_position = self.block_position;
        if self.block_start != self.status.get_sentinel() {
            // The writer will access the first header of an open batch again, and that may be in an old set.
            block_position += self.ring.release_block(|| !self.status.has_open_batch());
        }
        self.move_to_block(end_marker.get_next_block(), block_position);
        self.status.set_read_position(block_position);
    }

    pub(super) fn move_to_block(&mut self, block_start: *mut Word, block_position: u64) {
        self.cursor = block_start;
        self.block_start = block_start;
        self.block_position = block_position;
    }

    /// Returns the number of the lane's bytes that precede the cursor.
    #[inline(always)]
    pub(super) fn get_position(&self) -> u64 {
        self.block_position + (self.cursor.addr() - self.block_start.addr()) as u64
    }

    /// Moves the cursor past the current record. This must precede taking the task, so that no task is taken twice.
    #[inline(always)]
    pub(super) fn advance_cursor(&mut self, next_record: *mut Word) {
        debug_assert!(next_record > self.cursor);
        debug_assert!(cfg!(striped_loom) || self.ring.is_in_current_block(next_record), "a record exceeds its block");
        // SAFETY: the pointer is to a field of `self`. The write is volatile, so that the value is in memory if the
        // thread dies during the task.
        unsafe { (&raw mut self.cursor).write_volatile(next_record) };
    }

    #[inline(always)]
    pub(super) fn set_in_task(&mut self, is_in_task: bool) {
        // SAFETY: the pointer is to a field of `self`. The write is volatile for the same reason as in
        // `advance_cursor`.
        unsafe { (&raw mut self.is_in_task).write_volatile(is_in_task) };
    }

    /// Must be called after a task's metrics have been recorded.
    #[inline(always)]
    pub(super) fn finish_task(&mut self) {
        self.finished_count += 1;
        self.status.set_finished_count(self.finished_count);
    }

    /// Must be called after a series of warm-up tasks.
    #[cold]
    pub(super) fn end_warm_up(&self) {
        warm_up::set_warming_up(false);
        if warm_up::take_pause_request() {
            // Relaxed: the flag publishes no data.
            self.status.state.fetch_or(flag::PAUSE_WARM_UPS, Relaxed);
        }
    }

    /// Moves past the next task and drops it. Returns `false` if the lane is empty.
    pub(super) fn drop_next_task(&mut self) -> bool {
        let header = self.load_next_header();
        if header == Header::EMPTY {
            return false;
        }
        let record = self.cursor;
        // SAFETY: the header is a task's, so `record` is a published record with this lane's layout. The cursor moves
        // past it first, so the task is dropped only once, even if its destructor panics.
        unsafe {
            let vtable = header.get_vtable();
            self.advance_cursor(record.add(vtable.read_word_count(record, self.layout)));
            (vtable.drop_task)(record.add(1 + self.layout as usize));
        }
        true
    }
}
