//! Finds the earliest deadline among the delayed tasks that are still in a lane.
//!
//! A scan cursor runs ahead of the reader's cursor, and reads each record once. It maintains a monotonic queue: a
//! deadline is kept only while no later record has an earlier one, so the front of the queue is the minimum.

use std::collections::VecDeque;

use super::Reader;
use crate::lane::header::Header;
use crate::task::Word;

/// The counts are on the same scale as the lane's finished count.
pub(super) struct DeadlineScan {
    /// The header after the last scanned record. It is valid only while that record is unread.
    next_record: *mut Word,
    scanned_count: u64,
    /// Ascending in both fields.
    candidates: VecDeque<DeadlineCandidate>,
}

struct DeadlineCandidate {
    /// The lane's finished count once this task has finished.
    finished_count: u64,
    deadline: u64,
}

impl DeadlineScan {
    pub const fn new() -> Self {
        Self { next_record: std::ptr::null_mut(), scanned_count: 0, candidates: VecDeque::new() }
    }

    fn push_deadline(&mut self, deadline: u64) {
        while self.candidates.back().is_some_and(|last| last.deadline >= deadline) {
            self.candidates.pop_back();
        }
        self.candidates.push_back(DeadlineCandidate { finished_count: self.scanned_count, deadline });
    }

    fn remove_finished_tasks(&mut self, finished_count: u64) {
        while self.candidates.front().is_some_and(|first| first.finished_count <= finished_count) {
            self.candidates.pop_front();
        }
    }
}

impl<S> Reader<S> {
    /// Must be called between time slices. The scan stops at an open batch.
    pub fn find_earliest_deadline(&mut self) -> Option<u64> {
        let layout = self.raw.layout;
        let finished_count = self.raw.finished_count;
        let scan = &mut self.raw.deadline_scan;
        scan.remove_finished_tasks(finished_count);
        if scan.scanned_count <= finished_count {
            scan.next_record = self.raw.cursor;
            scan.scanned_count = finished_count;
        }
        loop {
            // SAFETY: `next_record` is at or after the reader's cursor and follows only published headers, so it is at
            // a header in a block that has not been released. The records are unread, and the writer never accesses a
            // published payload.
            unsafe {
                let record = scan.next_record;
                let header = Header::load(record);
                if header.is_end_of_block() {
                    scan.next_record = header.get_next_block();
                    continue;
                }
                if header == Header::EMPTY || header.is_held() {
                    return scan.candidates.front().map(|first| first.deadline);
                }
                scan.scanned_count += 1;
                let vtable = header.get_vtable();
                if let Some(read_deadline) = vtable.read_deadline {
                    scan.push_deadline(read_deadline(record.add(1 + layout as usize)));
                }
                scan.next_record = record.add(vtable.read_word_count(record, layout));
            }
        }
    }
}
