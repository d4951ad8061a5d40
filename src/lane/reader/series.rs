//! The loops that run a *series*: consecutive records with the same header. They are compiled for each type of task, so
//! a series costs one indirect call, and the task's code is inlined.

use std::sync::Arc;

use super::RawReader;
use crate::lane::header::Header;
use crate::lane::record::VTable;
use crate::lane::stamp::{StampLayout, decode_ticks};
use crate::metrics::{Counter, Meter};
use crate::os::Ticks;
use crate::sync::Doorbell;
use crate::task::Word;

/// The limits at which a series stops. Its first record runs regardless of them.
#[derive(Default)]
pub(super) struct SeriesLimits {
    /// The greatest value of the reader's `finished_count`.
    pub end_count: u64,
    /// No timed task starts at or after this time.
    pub deadline: Ticks,
}

impl RawReader {
    /// Calls `run_task` with the payload of the record at the cursor, and of each consecutive record with the same
    /// header. It stops at `series_limits.end_count`, or when `doorbell` is signalled.
    ///
    /// # Safety
    /// The cursor is at a published record with the layout `StampLayout::Bare`. For every record of the same type,
    /// `read_word_count` returns its length, and it is sound to call `run_task` once with its payload.
    #[inline(always)]
    pub unsafe fn run_bare_records(
        &mut self,
        read_word_count: impl Fn(*const Word) -> usize,
        doorbell: &Doorbell,
        completed: &Counter,
        mut run_task: impl FnMut(*const Word),
    ) {
        debug_assert_eq!(self.layout, StampLayout::Bare);
        // The fields are copied to locals, because the atomic operations would force a reload in each iteration.
        // SAFETY: `self.status` keeps the allocation alive, and is not replaced during this call.
        let status = unsafe { &*Arc::as_ptr(&self.status) };
        let mut record = self.cursor;
        let mut finished_count = self.finished_count;
        let end_count = self.series_limits.end_count;
        let completed_offset = completed.get().wrapping_sub(finished_count);
        // SAFETY: the caller guarantees that the first record is published, and the loop continues only to a record
        // whose header it has loaded. Every published record is followed by a header in the same block.
        unsafe {
            let series_header = Header::load(record).without_held_tag();
            debug_assert!(series_header.is_task());
            loop {
                let next_record = record.add(read_word_count(record));
                self.advance_cursor(next_record);
                run_task(record.add(1));
                finished_count += 1;
                completed.set(completed_offset.wrapping_add(finished_count));
                status.set_finished_count(finished_count);
                if finished_count == end_count || Header::load(next_record) != series_header || doorbell.is_signalled()
                {
                    break;
                }
                record = next_record;
            }
        }
        self.finished_count = finished_count;
    }

    /// Like [`Self::run_bare_records`], but it times each task, and also stops at `series_limits.deadline`. The first task
    /// starts at `started_at`, and the result is the end time of the last.
    ///
    /// # Safety
    /// The cursor is at a published record whose vtable equals `vtable`, in a lane for which `is_every_task_timed` holds.
    /// For every record of that type, it is sound to call `run_task` once with its payload.
    #[inline(always)]
    pub unsafe fn run_timed_records(
        &mut self,
        vtable: &'static VTable,
        doorbell: &Doorbell,
        meter: &Meter<'_>,
        started_at: Ticks,
        mut run_task: impl FnMut(*const Word),
    ) -> Ticks {
        debug_assert!(self.is_every_task_timed && self.layout == StampLayout::Time);
        let meter = meter.with_counter_clock();
        let mut record = self.cursor;
        let mut now = started_at;
        // SAFETY: as in `run_bare_records`. Each record has one stamp word, which is its time word.
        unsafe {
            let series_header = Header::load(record).without_held_tag();
            debug_assert!(series_header.is_task());
            loop {
                let time_word = record.add(1).cast::<u64>().read();
                let payload = record.add(2);
                record = record.add(vtable.read_word_count(record, StampLayout::Time));
                self.advance_cursor(record);
                now = meter.measure_timed_task(&vtable.name, decode_ticks(time_word), now, || run_task(payload));
                self.finish_task();

                let limits = &self.series_limits;
                if self.finished_count == limits.end_count
                    || now >= limits.deadline
                    || Header::load(record) != series_header
                    || doorbell.is_signalled()
                {
                    return now;
                }
            }
        }
    }
}
