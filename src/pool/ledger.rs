//! The accounting of unordered tasks: the admission flags, and the per-epoch task counts that a flush waits for.
//!
//! Unordered tasks finish in any order, so a total count cannot show that all tasks before a flush have finished. Each
//! task is therefore counted in an epoch. A flush starts a new epoch, and waits until the earlier epochs are drained,
//! which means that their submitted and finished counts are equal.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::primitives::{AtomicU32, AtomicU64, fence};

const EPOCH_COUNT: usize = if cfg!(striped_loom) { 2 } else { 8 };

/// The admission flag that rejects every submit.
pub(super) const CLOSED: u32 = 1;
/// The admission flag that makes each submit call `AdmissionOptions::check_access`.
pub(super) const CHECK_ACCESS: u32 = 2;

/// Like `CHECK_ACCESS`, but it is set while a checkpoint is in flight.
pub(super) const DEFERRING: u32 = 4;

type EpochCounts = CachePadded<[AtomicU64; EPOCH_COUNT]>;

/// The index of the epoch in which a task was counted. The task must be counted as finished in it exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct Epoch(pub u8);

/// A bit set of the epochs that a flush has not yet seen drained.
///
/// It is shared between the flushing caller and the workers that evaluate its wait condition.
pub(crate) struct PendingEpochs(AtomicU8);

impl PendingEpochs {
    pub fn contains(&self, epoch: Epoch) -> bool {
        // Acquire: pairs with the Release in `remove`, after which the effects of the epoch's tasks are visible.
        (self.0.load(Acquire) >> epoch.0) & 1 == 1
    }

    fn contains_index(&self, epoch_index: usize) -> bool {
        self.contains(Epoch(epoch_index as u8))
    }

    fn remove(&self, epoch_index: usize) {
        // Release: pairs with the Acquire in `contains`.
        self.0.fetch_and(!(1 << epoch_index), Release);
    }
}

/// The result of [`Ledger::record_submit`].
pub(super) struct SubmitRecord {
    pub epoch: Epoch,
    /// The number of earlier submits with the same queue and epoch index.
    pub sequence_number: u64,
    /// The admission flags, loaded after the submit was counted.
    pub flags: u32,
}

/// The fields that every submit reads, and that are rarely written.
#[derive(Default)]
struct AdmissionState {
    flags: AtomicU32,
    /// It only increases. The index of the current epoch is this value modulo `EPOCH_COUNT`.
    epoch_number: AtomicU64,
}

pub(super) struct Ledger {
    admission: CachePadded<AdmissionState>,
    /// One element for each worker's queue, so that submitters to different queues share no cache line.
    submitted_counts: Box<[EpochCounts]>,
    /// One element for each worker, which is its only writer, and a last element for all other threads.
    finished_counts: Box<[EpochCounts]>,
}

impl Ledger {
    pub fn new(worker_count: usize) -> Self {
        let make_counts = |length| (0..length).map(|_| EpochCounts::default()).collect();
        Self {
            admission: CachePadded::default(),
            submitted_counts: make_counts(worker_count),
            finished_counts: make_counts(worker_count + 1),
        }
    }

    fn get_worker_count(&self) -> usize {
        self.submitted_counts.len()
    }

    /// Counts a task as submitted to the queue of `worker_index`.
    ///
    /// The task must later be counted as finished, even if the returned flags reject it.
    #[inline(always)]
    pub fn record_submit(&self, worker_index: usize) -> SubmitRecord {
        // Relaxed: a flush checks every epoch, so a stale value is harmless.
        let epoch_index = self.admission.epoch_number.load(Relaxed) as usize % EPOCH_COUNT;
        // SeqCst, here and in the load of `flags`: pairs with the fence in `is_drained`, which follows `close`. Either
        // the draining worker sees this count, or this thread sees `CLOSED`.
        let sequence_number = self.submitted_counts[worker_index][epoch_index].fetch_add(1, SeqCst);
        // loom models a SeqCst access as AcqRel, so it needs an explicit fence.
        #[cfg(striped_loom)]
        fence(SeqCst);
        let flags = self.admission.flags.load(SeqCst);
        SubmitRecord { epoch: Epoch(epoch_index as u8), sequence_number, flags }
    }

    /// Counts a task as finished. Only the thread of `worker_index` calls this.
    #[inline(always)]
    pub fn record_worker_finish(&self, worker_index: usize, epoch: Epoch) {
        let count = &self.finished_counts[worker_index][usize::from(epoch.0)];
        // Release: pairs with the Acquire in `count_unfinished`, after which the task's effects and counts are visible.
        count.store(count.load(Relaxed) + 1, Release);
    }

    /// Counts a task as finished. Any thread may call this.
    pub fn record_external_finish(&self, epoch: Epoch) {
        // Release: as in `record_worker_finish`.
        self.finished_counts[self.get_worker_count()][usize::from(epoch.0)].fetch_add(1, Release);
    }

    pub fn close(&self) {
        // Relaxed: the fence in `is_drained` orders it.
        self.admission.flags.fetch_or(CLOSED, Relaxed);
    }

    pub fn set_flag(&self, flag: u32, is_set: bool) {
        // Release, in both branches: pairs with the load of `flags` in `record_submit`, after which the lifecycle's new
        // phase or the new checkpoint is visible.
        if is_set {
            self.admission.flags.fetch_or(flag, Release);
        } else {
            self.admission.flags.fetch_and(!flag, Release);
        }
    }

    /// Returns the admission flags as a hint, so that a submit can be rejected without being counted.
    #[inline(always)]
    pub fn get_flags(&self) -> u32 {
        // Relaxed: the load in `record_submit` is authoritative.
        self.admission.flags.load(Relaxed)
    }

    pub fn is_closed(&self) -> bool {
        // Relaxed: the caller has executed a fence.
        self.admission.flags.load(Relaxed) & CLOSED != 0
    }

    /// The finished counts are loaded first. So if this returns 0, the epoch was drained at some time during the call.
    fn count_unfinished(&self, epoch_index: usize) -> u64 {
        // Acquire: pairs with the Release in `record_worker_finish` and `record_external_finish`.
        let finished_count: u64 = self.finished_counts.iter().map(|counts| counts[epoch_index].load(Acquire)).sum();
        // Relaxed: a task is counted as submitted before it is counted as finished.
        let submitted_count: u64 = self.submitted_counts.iter().map(|counts| counts[epoch_index].load(Relaxed)).sum();
        submitted_count - finished_count
    }

    fn is_epoch_drained(&self, epoch_index: usize) -> bool {
        self.count_unfinished(epoch_index) == 0
    }

    pub fn count_unfinished_in(&self, epochs: &PendingEpochs) -> u64 {
        let pending_indices = (0..EPOCH_COUNT).filter(|&epoch_index| epochs.contains_index(epoch_index));
        pending_indices.map(|epoch_index| self.count_unfinished(epoch_index)).sum()
    }

    pub fn is_drained(&self) -> bool {
        // SeqCst: pairs with the increment in `record_submit`. It also pairs with itself: if two workers finish the
        // last tasks concurrently, at least one of them sees both counts.
        fence(SeqCst);
        (0..EPOCH_COUNT).all(|epoch_index| self.is_epoch_drained(epoch_index))
    }

    /// Counts the tasks that have ever finished or been rejected. A later [`Self::count_submitted`] includes their submits.
    pub fn count_finished(&self) -> u64 {
        // Acquire: as in `count_unfinished`.
        self.finished_counts.iter().flat_map(|counts| counts.iter()).map(|count| count.load(Acquire)).sum()
    }

    pub fn count_submitted(&self) -> u64 {
        // Relaxed: as in `count_unfinished`.
        self.submitted_counts.iter().flat_map(|counts| counts.iter()).map(|count| count.load(Relaxed)).sum()
    }

    pub fn count_finished_by_workers(&self) -> u64 {
        let worker_counts = &self.finished_counts[..self.get_worker_count()];
        // Relaxed: no other read depends on the sum.
        worker_counts.iter().flat_map(|counts| counts.iter()).map(|count| count.load(Relaxed)).sum()
    }

    /// Returns the epochs that are not drained, which the caller passes to [`Self::has_flushed`].
    pub fn begin_flush(&self) -> PendingEpochs {
        let all_epoch_bits = u8::MAX >> (u8::BITS as usize - EPOCH_COUNT);
        let epochs = PendingEpochs(AtomicU8::new(all_epoch_bits));
        self.has_flushed(&epochs);
        epochs
    }

    /// Removes the drained epochs from `epochs`, and returns whether none is left.
    pub fn has_flushed(&self, epochs: &PendingEpochs) -> bool {
        for epoch_index in 0..EPOCH_COUNT {
            if epochs.contains_index(epoch_index) && self.is_epoch_drained(epoch_index) {
                epochs.remove(epoch_index);
            }
        }
        // Count later tasks in a drained epoch, so that they do not prolong this flush. Every call checks this, because
        // other flushes may have advanced the epoch until it wrapped around to a pending index.
        // Relaxed, for both accesses: as in `record_submit`.
        let epoch_number = self.admission.epoch_number.load(Relaxed);
        let current_index = epoch_number as usize % EPOCH_COUNT;
        if epochs.contains_index(current_index) && self.is_epoch_drained((current_index + 1) % EPOCH_COUNT) {
            self.admission.epoch_number.fetch_max(epoch_number + 1, Relaxed);
        }
        (0..EPOCH_COUNT).all(|epoch_index| !epochs.contains_index(epoch_index))
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_flush_completes_under_constant_load_after_other_flushes_advance_the_epoch() {
        for other_flush_count in 0..20 {
            let ledger = Ledger::new(1);
            // At least one task is unfinished at all times.
            let mut running_epoch = ledger.record_submit(0).epoch;
            let mut replace_running_task = || {
                let next_epoch = ledger.record_submit(0).epoch;
                ledger.record_worker_finish(0, running_epoch);
                running_epoch = next_epoch;
            };
            let pending_epochs = ledger.begin_flush();
            assert!(!ledger.has_flushed(&pending_epochs));
            for _ in 0..other_flush_count {
                replace_running_task();
                ledger.begin_flush();
            }

            let mut has_flushed = false;
            for _ in 0..3 {
                replace_running_task();
                has_flushed = ledger.has_flushed(&pending_epochs);
                if has_flushed {
                    break;
                }
            }
            assert!(has_flushed, "the flush is still pending after {other_flush_count} other flushes");
        }
    }
}
