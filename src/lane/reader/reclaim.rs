//! Frees a lane's memory from the stripe's side, when its writer has been dropped or is idle.
//!
//! A writer accesses its blocks only while a submit is counted or a batch is open. So the stripe sets `RECLAIMING`,
//! issues a process-wide barrier, and checks the lane again. If no submit is counted and no batch is open, any later
//! submit will see the flag. An atomic update of the flags then decides the race: either the writer clears `RECLAIMING`
//! first and keeps the memory, or the stripe replaces it with `RECLAIMED`. In the second case both ends return to the
//! lane's *sentinel*, a header in its status, from which the writer links its next block.

use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Head, RawReader, Reader};
use crate::admission::MemoryBudget;
use crate::lane::header::Header;
use crate::lane::status::flag;
use crate::lane::status_table::StatusTable;
use crate::os::barrier;
use crate::primitives::lock;

impl RawReader {
    fn has_memory(&self) -> bool {
        self.cursor != self.status.get_sentinel()
    }

    /// Frees the sets and the current block. The writer must never access them again.
    fn free_memory(&mut self) {
        let position = self.get_position();
        let block_count = usize::from(self.has_memory());
        self.move_to_block(self.status.get_sentinel(), position);
        let allocations = self.ring.take_memory(block_count);
        drop(allocations);
    }
}

impl Drop for RawReader {
    /// Drops any remaining tasks. A stripe drains its lanes, so tasks remain only after a failure.
    fn drop(&mut self) {
        if self.is_retired {
            return;
        }
        // The writer may still access the memory, and it keeps the status alive. So the memory is moved to the status,
        // even if this function unwinds.
        let mut reader = DropGuard::new(self, |reader| {
            lock(&reader.status.orphaned_memory).extend(reader.ring.take_memory(usize::MAX));
        });
        let mut may_have_tasks = true;
        while may_have_tasks {
            // The panic hook reports a panic in a task's destructor. The later tasks must still be dropped.
            may_have_tasks = catch_unwind(AssertUnwindSafe(|| reader.drop_next_task())).unwrap_or(true);
        }
    }
}

impl<S> Reader<S> {
    fn is_idle(&mut self) -> bool {
        self.count_backlog() == 0 && !self.raw.status.has_open_batch() && self.peek_head() == Head::Empty
    }

    /// Frees the memory of each idle lane in `readers`. If there is any such lane, it issues one process-wide barrier.
    pub fn reclaim_idle_memory<'a>(readers: impl Iterator<Item = &'a mut Self>)
    where
        S: 'a,
    {
        let mut idle_readers = Vec::new();
        for reader in readers {
            if reader.is_idle() && reader.raw.has_memory() {
                idle_readers.push(reader);
            }
        }
        for reader in &idle_readers {
            // Relaxed: the barrier orders it.
            reader.raw.status.state.fetch_or(flag::RECLAIMING, Relaxed);
        }
        if !idle_readers.is_empty() && barrier::try_fence_all_threads() {
            for reader in idle_readers {
                reader.complete_reclaim();
            }
        }
    }

    /// Frees the lane's memory, unless the writer has become active since `RECLAIMING` was set.
    fn complete_reclaim(&mut self) {
        if !self.is_idle() {
            return;
        }
        let status = &self.raw.status;
        status.set_read_position(self.raw.get_position());
        debug_assert!(self.raw.has_memory());
        // SAFETY: `status` keeps the sentinel allocated. The cursor is in a block, so both ends have left the sentinel,
        // and the writer returns to it only after it sees `RECLAIMED`.
        unsafe { Header::clear(status.get_sentinel()) };
        let mark_reclaimed =
            |state| (state & flag::RECLAIMING != 0).then_some(state & !flag::RECLAIMING | flag::RECLAIMED);
        // Release: pairs with the Acquire in `Writer::check_flags`.
        if status.state.try_update(Release, Relaxed, mark_reclaimed).is_ok() {
            self.raw.free_memory();
        }
    }

    pub(in crate::lane) fn has_memory_from(&mut self, budget: &Arc<MemoryBudget>) -> bool {
        self.raw.ring.has_memory_from(budget)
    }

    pub fn is_abandoned(&self) -> bool {
        self.raw.status.is_abandoned()
    }

    /// If the lane is abandoned and empty, frees its memory, makes its status available for reuse, and returns `true`.
    pub(in crate::lane) fn try_retire(&mut self, statuses: &StatusTable) -> bool {
        if !self.is_abandoned() || self.peek_head() != Head::Empty {
            return false;
        }
        let status = Arc::clone(&self.raw.status);
        // The lock prevents a takeover, and makes every record of the lane's last writer visible.
        let Ok(mut abandoned_tail) = status.abandoned_tail.try_lock() else { return false };
        if abandoned_tail.is_none() || self.peek_head() != Head::Empty {
            return false;
        }
        *abandoned_tail = None;
        status.set_abandoned(false);
        status.set_read_position(self.raw.get_position());
        self.raw.free_memory();
        self.raw.is_retired = true;
        statuses.mark_unused(&status);
        // Release: pairs with the Acquire in `StatusTable::claim_status`.
        status.state.fetch_or(flag::VACANT, Release);
        true
    }
}
