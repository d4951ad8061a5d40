//! The counts and flags that a lane's writer, reader and observers share.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::writer::AbandonedTail;
use crate::admission::{BudgetedMemory, WaiterCounts};
use crate::primitives::{AtomicBool, AtomicU32, AtomicU64, Mutex};
use crate::task::Word;

/// The flags in [`LaneStatus::state`]. While any of them is set, submits take the slow path.
pub(super) mod flag {
    /// The stripe may not be polling this lane, so the producer must notify its doorbell after publishing.
    pub const NOTIFY: u32 = 1 << 0;
    /// The executor is shut down.
    pub const CLOSED: u32 = 1 << 1;
    /// The producer must run the access check: the stripe may be poisoned or stopped, or the lifecycle's phase may
    /// reject some submitters.
    pub const CHECK_ACCESS: u32 = 1 << 2;
    /// No process-wide barrier is available, so the producer must fence before it checks `CLOSED`.
    pub const FENCE_TO_ADMIT: u32 = 1 << 3;
    /// The stripe has no grace period, so the producer must fence before it checks `NOTIFY`.
    pub const FENCE_TO_WAKE: u32 = 1 << 4;
    /// The producer must reload its copy of the stripe's lane count: see `stamp`.
    pub const RELOAD_LANE_COUNT: u32 = 1 << 5;
    /// The lane has been retired, and a new lane may reuse this status.
    pub const VACANT: u32 = 1 << 6;
    /// The stripe will free the lane's memory, unless the producer clears this flag first.
    pub const RECLAIMING: u32 = 1 << 7;
    /// The stripe has freed the lane's memory.
    pub const RECLAIMED: u32 = 1 << 8;
    /// The stripe has passed on a request to pause the warm-up tasks: see `warm_up`.
    pub const PAUSE_WARM_UPS: u32 = 1 << 9;
}

/// A lane that reuses a status continues its counts, so sums over a registry never decrease.
///
/// A submit accesses only the first two fields. They share a cache line, which other threads rarely read.
#[repr(C, align(128))]
pub(crate) struct LaneStatus {
    /// Incremented by the producer before it checks `CLOSED`, and decremented again if the task is rejected.
    pub(super) submitted_count: AtomicU64,
    /// The fork generation and the flags. Every submit reads it twice, and it is rarely written.
    pub(super) state: AtomicU32,
    /// Written by the stripe once a task has completed, panicked or been cancelled, and its metrics are recorded.
    finished_count: CachePadded<AtomicU64>,
    /// Written by a stripe that has a batch-end hook: the value of `finished_count` when the latest batch ended.
    committed_count: CachePadded<AtomicU64>,

    /// The number of bytes that the stripe has read, which it writes after each time slice and each block.
    read_position: CachePadded<AtomicU64>,
    /// Set by the producer while it has an open batch, whose first header it will write again.
    has_open_batch: CachePadded<AtomicBool>,
    /// The submits that are waiting for capacity in this lane.
    pub(super) waiter_counts: Arc<WaiterCounts>,
    /// The index of this status in its registry's `StatusTable`.
    pub(super) index: usize,
    /// The lane's only header while it has no memory. The writer links its first block from here.
    sentinel: UnsafeCell<Word>,
    /// Whether `abandoned_tail` is `Some`. Relaxed: it is only a hint, and a thread that acts on it locks that field.
    is_abandoned: AtomicBool,
    /// The state of a dropped writer. The stripe uses only `try_lock` on it, so it never blocks.
    pub(super) abandoned_tail: Mutex<Option<AbandonedTail>>,
    /// Memory that the reader could not free when it was dropped, because the writer might still access it.
    pub(super) orphaned_memory: Mutex<Vec<BudgetedMemory>>,
}

// SAFETY: `sentinel` is accessed only through `Header`, which uses atomic operations. All other fields are `Sync`.
unsafe impl Sync for LaneStatus {}

impl LaneStatus {
    pub(super) fn new(index: usize) -> Arc<Self> {
        let status = Arc::new(Self {
            submitted_count: AtomicU64::new(0),
            state: AtomicU32::new(0),
            finished_count: CachePadded::default(),
            committed_count: CachePadded::default(),
            read_position: CachePadded::default(),
            has_open_batch: CachePadded::default(),
            waiter_counts: Arc::default(),
            index,
            sentinel: UnsafeCell::new(Word::UNINIT),
            is_abandoned: AtomicBool::new(false),
            abandoned_tail: Mutex::default(),
            orphaned_memory: Mutex::default(),
        });
        #[cfg(striped_loom)]
        crate::models::shims::make_word_cells(status.get_sentinel().addr(), 1);
        status
    }

    /// Returns an id that is unique among the lanes that currently hold tasks.
    pub fn get_id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline(always)]
    pub(super) fn get_sentinel(&self) -> *mut Word {
        self.sentinel.get()
    }

    pub(super) fn get_read_position(&self) -> u64 {
        // Acquire: pairs with the Release in `set_read_position`. The earlier blocks are then in the `spare` queue.
        self.read_position.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn set_read_position(&self, position: u64) {
        // Release: pairs with the Acquire in `get_read_position`.
        self.read_position.store(position, Release);
    }

    pub(super) fn has_open_batch(&self) -> bool {
        // Acquire: pairs with the Release in `set_batch_open`. After `false`, the producer's accesses to the held
        // record are complete.
        self.has_open_batch.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn set_batch_open(&self, is_open: bool) {
        // Release: pairs with the Acquire in `has_open_batch`.
        self.has_open_batch.store(is_open, Release);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// The caller must hold the lock on `abandoned_tail`.
    pub(super) fn set_abandoned(&self, is_abandoned: bool) {
        self.is_abandoned.store(is_abandoned, Relaxed);
    }

    pub(super) fn is_reclaimed(&self) -> bool {
        // Relaxed: the result only determines when the producer is woken.
        self.state.load(Relaxed) & flag::RECLAIMED != 0
    }

    #[inline(always)]
    pub fn get_submitted_count(&self) -> u64 {
        // Relaxed: by coherence, the result includes every submit that happens before this call.
        self.submitted_count.load(Relaxed)
    }

    pub fn get_finished_count(&self) -> u64 {
        // Acquire: pairs with the Release in `set_finished_count`. The caller then sees the tasks' effects and metrics.
        self.finished_count.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn set_finished_count(&self, total: u64) {
        // Release: pairs with the Acquire in `get_finished_count`.
        self.finished_count.store(total, Release);
    }

    pub(super) fn get_committed_count(&self) -> u64 {
        // Acquire: pairs with the Release in `set_committed_count`. The caller then sees the effects or the failure of
        // the batch-end hook.
        self.committed_count.load(Acquire)
    }

    pub(super) fn set_committed_count(&self, total: u64) {
        // Release: pairs with the Acquire in `get_committed_count`.
        self.committed_count.store(total, Release);
    }

    /// Returns the number of tasks that were accepted and have not finished, including a running one.
    pub fn count_unfinished(&self) -> u64 {
        // The submitted count is read first, so that tasks submitted and run between the two loads are not counted.
        let submitted_count = self.get_submitted_count();
        submitted_count.saturating_sub(self.get_finished_count())
    }

    /// Returns whether the first `task_count` tasks have finished, ignoring a submit that was counted, then rejected.
    pub fn has_finished(&self, task_count: u64) -> bool {
        let finished_count = self.get_finished_count();
        finished_count >= task_count || finished_count >= self.get_submitted_count()
    }

    /// Like [`Self::has_finished`], but also requires that the batch-end hook after those tasks has ended.
    pub fn has_committed(&self, task_count: u64) -> bool {
        let committed_count = self.get_committed_count();
        committed_count >= task_count || committed_count >= self.get_submitted_count()
    }
}
