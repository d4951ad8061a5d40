//! The clock readings that a worker has not yet added to its histograms.
//!
//! A timed task only appends its readings to this ring buffer. The worker *drains* the oldest entries into the
//! histograms when it is idle or the buffer is full. An observer must count each entry once, without waiting for the
//! worker, which may be stuck in a task or preempted in the middle of a drain.
//!
//! Draining an entry increments exactly one counter in each histogram, and nothing else increments them. So the sum of
//! a histogram's counters is the number of entries that it includes. An observer copies the entries, and then scans the
//! histogram twice. Equal sums show that it did not change, and which of the copied entries it lacks. Unequal sums
//! show that the worker has drained another entry, so the observer retries only until the worker has passed its copy.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::atomic::AtomicCell;

use super::counters::Counter;
use crate::os::{Ticks, TicksCell};
use crate::task::TaskName;

/// Bursts of up to this many tasks are not interrupted by a drain.
const CAPACITY: usize = 1024;

/// One run of user code.
#[derive(Clone, Copy)]
pub(super) struct LogEntry {
    pub name: Option<&'static TaskName>,
    /// The submit time of a queued task, or else `INTERNAL_TASK` or `HOOK`, which no clock reaches.
    pub submitted_at: Ticks,
    pub started_at: Ticks,
    pub ended_at: Ticks,
}

impl LogEntry {
    /// A timer or a poll of a source, which has a run time but no wait time.
    pub const INTERNAL_TASK: Ticks = Ticks(1 << 63);
    /// User code that only the profile includes.
    pub const HOOK: Ticks = Ticks((1 << 63) + 1);

    #[inline(always)]
    pub fn get_name(&self) -> &'static TaskName {
        self.name.unwrap_or(TaskName::EMPTY)
    }
}

#[derive(Default)]
#[repr(align(32))]
struct Slot {
    name: AtomicCell<Option<&'static TaskName>>,
    submitted_at: TicksCell,
    started_at: TicksCell,
    ended_at: TicksCell,
}

impl Slot {
    #[inline(always)]
    fn read_entry(&self) -> LogEntry {
        LogEntry {
            name: self.name.load(),
            submitted_at: self.submitted_at.get(),
            started_at: self.started_at.get(),
            ended_at: self.ended_at.get(),
        }
    }
}

/// Only one thread may append and drain.
pub(super) struct SpanLog {
    appended_count: AtomicU64,
    drained_count: AtomicU64,
    slots: Box<[Slot; CAPACITY]>,
}

/// The counts of one histogram, and the entries that they do not include yet.
pub(super) struct HistogramSnapshot {
    /// The index and the value of each counter that is not zero.
    pub counts: Vec<(usize, u64)>,
    pub pending_entries: Vec<LogEntry>,
}

impl SpanLog {
    /// Allocates the buffer and prefaults its pages. Returns `None` if the allocation fails.
    pub fn new() -> Option<Self> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(CAPACITY).ok()?;
        slots.resize_with(CAPACITY, Slot::default);
        // The allocator may have returned zero pages that are not mapped yet.
        for slot in &slots {
            std::hint::black_box(&slot.ended_at).set(Ticks::ZERO);
        }
        let slots = slots.into_boxed_slice().try_into().ok()?;
        Some(Self { appended_count: AtomicU64::new(0), drained_count: AtomicU64::new(0), slots })
    }

    /// Appends `entry`, and returns whether the buffer is now full. The caller must then drain some entries.
    #[inline(always)]
    #[must_use]
    pub fn append_entry(&self, entry: LogEntry) -> bool {
        // Relaxed, for both loads: only this thread writes the counts.
        let position = self.appended_count.load(Relaxed);
        let slot = &self.slots[position as usize % CAPACITY];
        slot.name.store(entry.name);
        slot.submitted_at.set(entry.submitted_at);
        slot.started_at.set(entry.started_at);
        slot.ended_at.set(entry.ended_at);
        // Release: pairs with the Acquire in `take_snapshot`, after which the entry is visible.
        self.appended_count.store(position + 1, Release);
        position + 1 - self.drained_count.load(Relaxed) == CAPACITY as u64
    }

    #[inline(always)]
    pub fn count_entries(&self) -> u64 {
        // Relaxed, for both loads: only this thread writes the counts.
        self.appended_count.load(Relaxed) - self.drained_count.load(Relaxed)
    }

    /// Passes up to `max_count` of the oldest entries to `record_entry`, and removes them. Returns whether any remain.
    ///
    /// `record_entry` must call [`Counter::increment_in_order`] on one counter of each histogram.
    #[inline(always)]
    pub fn drain_entries(&self, max_count: u64, mut record_entry: impl FnMut(LogEntry)) -> bool {
        // Relaxed, for both loads: only this thread writes the counts.
        let appended_count = self.appended_count.load(Relaxed);
        let start = self.drained_count.load(Relaxed);
        if start == appended_count {
            return false;
        }
        let end = appended_count.min(start + max_count);
        let slots = &*self.slots;
        for position in start..end {
            record_entry(slots[position as usize % CAPACITY].read_entry());
        }
        // Release: pairs with the Acquire in `take_snapshot`, after which the histograms include these entries.
        self.drained_count.store(end, Release);
        // Release: pairs with the fence in `take_snapshot`. An observer that has copied a slot after its reuse sees the
        // counts of the slot's earlier entry, and so does not use the copy.
        fence(Release);
        end < appended_count
    }

    /// Returns the contents of `histogram`, with every entry that was appended before this call.
    pub fn take_snapshot(&self, histogram: &[Counter]) -> HistogramSnapshot {
        let collect_counts = || {
            let counts = histogram.iter().map(Counter::get).enumerate();
            Vec::from_iter(counts.filter(|&(_, count)| count > 0))
        };
        // Acquire: pairs with the Release in `append_entry`.
        let end = self.appended_count.load(Acquire);
        loop {
            // Acquire: pairs with the Release in `drain_entries`.
            let start = self.drained_count.load(Acquire);
            let mut pending_entries =
                Vec::from_iter((start..end).map(|position| self.slots[position as usize % CAPACITY].read_entry()));
            // Acquire: pairs with the fence in `drain_entries`.
            fence(Acquire);
            let counts = collect_counts();
            // Acquire: pairs with the Release in `Counter::increment_in_order`. The second scan then sees every entry
            // that precedes one that the first scan saw, and the caller sees the name of each counted kind.
            fence(Acquire);
            if pending_entries.is_empty() {
                return HistogramSnapshot { counts, pending_entries };
            }
            let included_count: u64 = counts.iter().map(|&(_, count)| count).sum();
            if histogram.iter().map(Counter::get).sum::<u64>() == included_count {
                pending_entries.drain(..(included_count.min(end) - start) as usize);
                return HistogramSnapshot { counts, pending_entries };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    const BUCKET_COUNT: usize = 61;

    /// The entry at `position` belongs in the bucket `position % BUCKET_COUNT`.
    fn append_numbered_entry(log: &SpanLog, position: u64) -> bool {
        let ticks = Ticks(position);
        log.append_entry(LogEntry { name: None, submitted_at: ticks, started_at: ticks, ended_at: ticks })
    }

    fn get_bucket_index(entry: LogEntry) -> usize {
        entry.ended_at.0 as usize % BUCKET_COUNT
    }

    fn read_buckets(log: &SpanLog, histogram: &[Counter]) -> [u64; BUCKET_COUNT] {
        let snapshot = log.take_snapshot(histogram);
        let mut buckets = [0; BUCKET_COUNT];
        let pending_counts = snapshot.pending_entries.into_iter().map(|entry| (get_bucket_index(entry), 1));
        for (index, count) in snapshot.counts.into_iter().chain(pending_counts) {
            buckets[index] += count;
        }
        buckets
    }

    fn compute_expected_buckets(entry_count: u64) -> [u64; BUCKET_COUNT] {
        std::array::from_fn(|index| (entry_count + (BUCKET_COUNT - 1 - index) as u64) / BUCKET_COUNT as u64)
    }

    #[test]
    fn a_snapshot_is_exact_while_the_worker_is_suspended_anywhere_in_a_drain() {
        let log = SpanLog::new().unwrap();
        let histogram: [Counter; BUCKET_COUNT] = std::array::from_fn(|_| Counter::default());
        for position in 0..CAPACITY as u64 + 200 {
            if append_numbered_entry(&log, position) {
                log.drain_entries(50, |entry| {
                    assert_eq!(read_buckets(&log, &histogram), compute_expected_buckets(position + 1));
                    histogram[get_bucket_index(entry)].increment_in_order();
                    assert_eq!(read_buckets(&log, &histogram), compute_expected_buckets(position + 1));
                });
            }
        }
        assert_eq!(histogram.iter().map(Counter::get).sum::<u64>(), 250);
    }

    #[test]
    fn concurrent_snapshots_neither_omit_nor_repeat_an_entry() {
        let log = SpanLog::new().unwrap();
        let histogram: [Counter; BUCKET_COUNT] = std::array::from_fn(|_| Counter::default());
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _done_guard = std::mem::DropGuard::new(&is_done, |is_done| is_done.store(true, Relaxed));
            scope.spawn(|| {
                let mut rng = fastrand::Rng::with_seed(1);
                for position in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    if append_numbered_entry(&log, position) || rng.u8(..) == 0 {
                        log.drain_entries(rng.u64(1..300), |entry| {
                            histogram[get_bucket_index(entry)].increment_in_order();
                        });
                    }
                }
            });
            for _ in 0..2000 {
                let lower_bounds = compute_expected_buckets(log.appended_count.load(Acquire));
                let buckets = read_buckets(&log, &histogram);
                let upper_bounds = compute_expected_buckets(log.appended_count.load(Acquire));
                for (index, count) in buckets.iter().enumerate() {
                    assert!((lower_bounds[index]..=upper_bounds[index]).contains(count), "bucket {index}");
                }
            }
        });
    }
}
