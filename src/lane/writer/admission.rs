//! The part of a submit that is not inlined: opening the lane, finding capacity, and checking the flags.
//!
//! The stripe may free an idle lane's memory at any time (see `reader::reclaim`), and only a counted submit prevents
//! that. So a submit first *prepares* space, which accesses no block. It then counts the task and reads the flags, and
//! only then starts the block. A submit that is rejected or must wait is therefore rarely counted at all.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::{AbandonedTail, AdmittedTask, LaneTail, Writer};
use crate::admission::{AdmissionOptions, AdmittedSubmit, AllocError, PushError, WaiterCounts};
use crate::error::ErrorKind;
use crate::lane::capacity::{CapacityWatch, LaneOverflow};
use crate::lane::record::Record;
use crate::lane::registry::{AllocationMode, LaneRegistry};
use crate::lane::ring::BlockRequest;
use crate::lane::status::flag;
use crate::os::{Ticks, fork};
use crate::primitives::{fence, lock};
use crate::sync::Signals;
use crate::task::{Task, Word};
use crate::warm_up;

/// A lane that requests two blocks within this interval switches to a larger set.
const BUSY_INTERVAL_NS: u64 = 1_000_000;

/// Space that has been found for a record, and that the writer may use once the task is counted.
#[derive(Clone, Copy)]
struct PreparedSpace {
    is_in_next_block: bool,
    /// The position up to which records may be written.
    end_position: u64,
}

impl<S> Writer<S> {
    /// Opens the lane now, at its full size if the budget allows.
    pub(in crate::lane) fn open_eagerly(&mut self) {
        // After a failure, the first submit tries again and reports the error.
        let _ = self.open_lane(AllocationMode::Eager);
    }

    fn open_lane(&mut self, mode: AllocationMode) -> Result<(), PushError> {
        let (status, tail) = match self.registry.take_over_lane(self.owner_id, mode)? {
            Some((status, abandoned)) => {
                self.cursor = abandoned.tail.block_start.wrapping_byte_add(abandoned.cursor_offset);
                (status, abandoned.tail)
            }
            None => {
                let (status, tail) = self.registry.open_lane(mode)?;
                self.cursor = tail.block_start;
                (status, tail)
            }
        };
        self.status = status;
        self.tail = Some(Box::new(tail));
        self.stamper.reload_lane_count(&self.registry.sequencer);
        Ok(())
    }

    /// Checks whether a task of type `T` would be accepted now. It may open the lane and prepare its next block.
    pub fn check_admission<T: Task<S>>(&mut self, options: AdmissionOptions<'_>) -> Result<(), PushError> {
        self.open_and_check_flags(options)?;
        self.prepare_space(Record::<S, T>::WORD_COUNTS[self.stamper.layout as usize], options)?;
        Ok(())
    }

    /// Counts a task, unless `push_fast_path` has counted it, and makes space for its record at the cursor. After `Ok`,
    /// the caller must call `write_record`.
    ///
    /// The space is for `unboxed_word_count` words if that is `Some` and the lane has spare capacity, and otherwise for
    /// `word_count` words. The returned `bool` is `true` in the first case.
    #[inline(never)]
    pub(super) fn admit_task(
        &mut self,
        word_count: usize,
        unboxed_word_count: Option<usize>,
        options: AdmissionOptions<'_>,
    ) -> Result<(AdmittedTask, bool), PushError> {
        fork::cache_generation();
        // This path is taken for each task at a parked stripe, and otherwise at least once for each block.
        warm_up::check_backlog(|| self.status.count_unfinished());
        loop {
            let mut space = None;
            let mut granted_word_count = None;
            if !self.is_submit_counted {
                self.open_and_check_flags(options)?;
                // This is decided in each iteration, because a reclaimed lane restarts with blocks that are too small.
                granted_word_count = unboxed_word_count.filter(|&count| self.has_spare_capacity(count));
                space = self.prepare_space(granted_word_count.unwrap_or(word_count), options)?;
                // The flags are checked below, whatever the result.
                let _ = self.count_submit();
            }
            self.is_submit_counted = false;
            let state = self.load_state_with_fence(flag::FENCE_TO_ADMIT);
            let result = self.check_flags(state, options);
            if result == Ok(true) {
                if state & flag::CHECK_ACCESS != 0 {
                    self.report_admission(options);
                }
                if let Some(space) = space {
                    self.claim_space(space);
                }
                let has_space = self.has_space_for(granted_word_count.unwrap_or(word_count), self.limit);
                assert!(has_space, "an admitted record must fit before `limit`");
                let admitted = AdmittedTask { record: self.cursor, status: Arc::as_ptr(&self.status) };
                return Ok((admitted, granted_word_count.is_some()));
            }
            self.undo_submit_count();
            // An error rejects the task. `Ok(false)` retries it, after the lane's memory was reclaimed.
            result?;
        }
    }

    fn report_admission(&mut self, options: AdmissionOptions<'_>) {
        let marker = &mut self.tail.as_mut().expect("the lane must be open").checkpoint_marker;
        let position = self.status.get_submitted_count() - 1;
        (options.on_admitted)(AdmittedSubmit { lane_id: self.status.get_id(), position, marker });
    }

    fn undo_submit_count(&mut self) {
        // Relaxed: the notification publishes it to a draining stripe, which may be waiting for this task.
        self.status.submitted_count.store(self.status.get_submitted_count() - 1, Relaxed);
        self.registry.doorbell.notify(self.registry.spec.signal | Signals::RECOUNT);
        // This disables the fast path, so that later submits are rejected before they are counted.
        self.set_limit(ptr::null_mut());
    }

    /// Opens the lane if necessary, and rejects the submit early if the flags already require that.
    fn open_and_check_flags(&mut self, options: AdmissionOptions<'_>) -> Result<(), PushError> {
        if self.tail.is_none() {
            // This check takes no lock. In a forked child, the registry's lock may never be released.
            self.registry.check_open()?;
            (options.check_access)()?;
            self.open_lane(AllocationMode::Lazy)?;
        }
        // Relaxed: this only rejects early. `admit_task` makes the final decision.
        self.check_flags(self.status.state.load(Relaxed), options)?;
        Ok(())
    }

    /// Checks whether a lane whose state is `state` accepts the caller's task. Returns `Ok(false)` if it does, but its
    /// memory was reclaimed; any prepared space is then invalid, and the caller must retry.
    fn check_flags(&mut self, state: u32, options: AdmissionOptions<'_>) -> Result<bool, PushError> {
        const RECLAIM_FLAGS: u32 = flag::RECLAIMING | flag::RECLAIMED;

        LaneRegistry::check_state_open(state)?;
        if state & flag::CHECK_ACCESS != 0 {
            self.run_access_check(options)?;
        }
        if state & flag::RELOAD_LANE_COUNT != 0 {
            // Acquire: pairs with the Release in `LaneRegistry::announce_lane_count`.
            self.status.state.fetch_and(!flag::RELOAD_LANE_COUNT, Acquire);
            self.stamper.reload_lane_count(&self.registry.sequencer);
        }
        if state & flag::PAUSE_WARM_UPS != 0 {
            // Relaxed: the flag publishes no data, and the stripe sets it again if the request is lost.
            self.status.state.fetch_and(!flag::PAUSE_WARM_UPS, Relaxed);
            if warm_up::is_warming_up() {
                warm_up::request_pause();
            }
        }
        if state & RECLAIM_FLAGS == 0 {
            return Ok(true);
        }
        // Acquire: pairs with the Release in `Reader::complete_reclaim`, after which the writer may write the sentinel.
        let previous_state = self.status.state.fetch_and(!RECLAIM_FLAGS, Acquire);
        if previous_state & flag::RECLAIMED == 0 {
            return Ok(true);
        }
        self.reset_to_sentinel();
        Ok(false)
    }

    /// Runs `options.check_access`, and clears `CHECK_ACCESS` if every submitter has access.
    fn run_access_check(&self, options: AdmissionOptions<'_>) -> Result<(), PushError> {
        // Acquire: pairs with the Release in `LaneRegistry::require_access_check`, after which the change that
        // restricts access is visible.
        fence(Acquire);
        let is_unrestricted = (options.check_access)()?;
        if is_unrestricted {
            // Relaxed: the fence below orders it.
            self.status.state.fetch_and(!flag::CHECK_ACCESS, Relaxed);
            // SeqCst: pairs with the fence in `LaneRegistry::require_access_check`.
            fence(SeqCst);
            let second_result = (options.check_access)();
            if second_result != Ok(true) {
                // Relaxed: only this thread acts on the flag.
                self.status.state.fetch_or(flag::CHECK_ACCESS, Relaxed);
            }
            second_result?;
        }
        Ok(())
    }

    /// Discards every pointer into the lane's memory, which the stripe has reclaimed.
    fn reset_to_sentinel(&mut self) {
        let mut tail = self.tail.take().expect("a reclaimed lane must be open");
        tail.ring.reset_after_reclaim();
        self.cursor = self.status.get_sentinel();
        *tail = LaneTail {
            checkpoint_marker: tail.checkpoint_marker,
            ..LaneTail::from_sentinel(tail.ring, self.cursor, self.status.get_read_position())
        };
        self.tail = Some(tail);
        self.set_limit(ptr::null_mut());
    }

    /// Returns `Ok(None)` if a record of `word_count` words already fits before `limit`.
    fn prepare_space(
        &mut self,
        word_count: usize,
        options: AdmissionOptions<'_>,
    ) -> Result<Option<PreparedSpace>, PushError> {
        if self.has_space_for(word_count, self.limit) {
            return Ok(None);
        }
        self.find_space(word_count, options.may_overflow).map(Some)
    }

    /// Finds space for a record of `word_count` words, and prepares the next block if the current one is too short.
    fn find_space(&mut self, word_count: usize, may_overflow: bool) -> Result<PreparedSpace, PushError> {
        let tail = self.tail.as_mut().expect("the lane must be open");
        let registry = &*self.registry;
        let is_throttled = !may_overflow && registry.is_throttled();
        // The additional word is the header that follows the record.
        let required_bytes = ((word_count + 1) * size_of::<Word>()) as u64;
        let write_position = tail.get_position(self.cursor);
        let block_end = tail.block_position + tail.block_bytes;
        let full_block_bytes = registry.spec.ring.get_block_bytes() as u64;
        let is_in_next_block = write_position + required_bytes > block_end;
        let start_position = if is_in_next_block { block_end } else { write_position };

        // Loading the read position takes a cache line from the stripe. So the cached value is used for as long as it
        // leaves a whole block free.
        let is_nearly_full = tail.cached_read_position + registry.lane_capacity < start_position + full_block_bytes;
        if is_nearly_full || !tail.ring.is_full_size() || is_throttled {
            tail.cached_read_position = self.status.get_read_position();
        }
        let capacity_end = tail.cached_read_position + registry.lane_capacity;
        let end_position = if start_position + required_bytes <= capacity_end && !is_throttled {
            capacity_end
        } else if may_overflow {
            start_position + full_block_bytes
        } else if write_position == tail.cached_read_position {
            // An empty lane always has capacity for one record.
            start_position + required_bytes
        } else {
            return Err(PushError::Full);
        };

        if is_in_next_block {
            let clock = &registry.spec.clock;
            let is_growing = !tail.ring.is_full_size();
            let now = if is_growing { clock.now() } else { Ticks::ZERO };
            let is_busy = is_growing
                && tail.ring.has_memory()
                && clock.ns_between(tail.block_requested_at, now) < BUSY_INTERVAL_NS;
            tail.block_requested_at = now;
            let backlog_bytes = write_position - tail.cached_read_position;
            let request = BlockRequest { min_bytes: required_bytes as usize, backlog_bytes, is_busy, may_overflow };
            let result = tail.ring.prepare_block(request, &registry.budgets);
            if is_growing || result.is_err() {
                registry.request_reclaim_if_needed();
            }
            result.map_err(|error| match error {
                AllocError::OutOfMemory => PushError::OutOfMemory,
                AllocError::AtLimit if may_overflow => PushError::OverflowLimit,
                AllocError::AtLimit => PushError::Full,
            })?;
        }
        Ok(PreparedSpace { is_in_next_block, end_position })
    }

    /// Starts the prepared block if `space` is in it, and extends `limit` over `space`. The task must be counted.
    fn claim_space(&mut self, space: PreparedSpace) {
        if space.is_in_next_block {
            self.start_prepared_block();
        }
        let tail = self.tail.as_ref().expect("the lane must be open");
        let limit_offset = (space.end_position - tail.block_position).min(tail.block_bytes);
        self.set_limit(tail.block_start.wrapping_byte_add(limit_offset as usize));
    }

    fn start_prepared_block(&mut self) {
        let tail = self.tail.as_ref().expect("the lane must be open");
        let block = tail.ring.get_prepared_block();
        let is_overflow = block.has_memory_from(&self.registry.budgets.overflow);
        // The held record must stay valid until the batch is released. An extra block is freed as soon as it has been
        // read. The held record's own block can be reused if the stripe has flushed the batch and read past it.
        if tail.is_extra_block || block.is_extra() || block.as_ptr_range().contains(&self.held_record) {
            self.release_batch();
        }
        let tail = self.tail.as_mut().expect("the lane must be open");
        // SAFETY: the cursor is always at the lane's empty header. The task is counted and the flags were checked after
        // that, so the stripe cannot reclaim the lane's memory.
        self.cursor = unsafe { tail.start_block(self.cursor) };
        if is_overflow {
            // `spec.signal` is included because the stripe may not have received this lane's reader yet.
            self.registry.doorbell.notify(self.registry.spec.signal | Signals::OVERFLOW);
        }
    }

    /// Returns whether a large task can be stored unboxed, in a record of `word_count` words. That must leave enough
    /// capacity for later tasks, which may have to be boxed.
    fn has_spare_capacity(&mut self, word_count: usize) -> bool {
        let spec = &self.registry.spec.ring;
        let Some(tail) = self.tail.as_mut().filter(|tail| tail.ring.is_full_size()) else { return false };
        let write_position = tail.get_position(self.cursor);
        let is_under_half_full = |read_position: u64| write_position - read_position < spec.lane_bytes as u64 / 2;
        if !is_under_half_full(tail.cached_read_position) {
            tail.cached_read_position = self.status.get_read_position();
        }
        word_count * size_of::<Word>() < spec.get_block_bytes() / 2 && is_under_half_full(tail.cached_read_position)
    }

    /// Returns the condition on which to retry a push that failed with `PushError::Full`.
    pub fn watch_capacity(&self) -> CapacityWatch {
        let tail = self.tail.as_deref();
        CapacityWatch {
            registry: Arc::clone(&self.registry),
            status: Arc::clone(&self.status),
            backlog: tail.map_or(0..0, |tail| tail.cached_read_position..tail.get_position(self.cursor)),
            has_memory: tail.is_some_and(|tail| tail.ring.has_memory()),
            required_set_bytes: tail.map_or(0, |tail| tail.ring.required_set_bytes),
        }
    }

    #[inline]
    pub fn get_waiter_counts(&self) -> &Arc<WaiterCounts> {
        &self.status.waiter_counts
    }

    /// Returns the overflow caused by a push with `may_overflow`, or `None` if the lane is not open.
    pub fn get_overflow(&self) -> Option<LaneOverflow> {
        let write_position = self.tail.as_ref()?.get_position(self.cursor);
        let drained_position = write_position.saturating_sub(self.registry.lane_capacity / 2);
        Some(LaneOverflow::new(Arc::clone(&self.status), drained_position))
    }
}

impl<S> Drop for Writer<S> {
    /// Abandons the lane, so that another writer can take it over or the stripe can retire it.
    fn drop(&mut self) {
        self.release_batch();
        let Some(tail) = self.tail.take() else { return };
        // In a forked child, the lock on `abandoned_tail` may never be released.
        if self.registry.check_open() == Err(PushError::Failed(ErrorKind::Forked)) {
            return;
        }
        let cursor_offset = self.cursor.addr() - tail.block_start.addr();
        let mut slot = lock(&self.status.abandoned_tail);
        *slot = Some(AbandonedTail { tail: *tail, cursor_offset, owner_id: self.owner_id });
        self.status.set_abandoned(true);
        drop(slot);
        self.registry.doorbell.notify(self.registry.spec.signal);
    }
}
