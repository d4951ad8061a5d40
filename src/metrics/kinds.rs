//! A worker's run-time histograms for each kind of work, in a fixed-size hash table that only that worker writes.

use crossbeam_utils::atomic::AtomicCell;

use super::buckets::{compute_bucket_index, compute_lower_bound, initialize_counters};
use super::counters::Counter;
use crate::task::TaskName;

/// Each power of two has 8 buckets, so a bucket's midpoint is within 6% of its values.
const PRECISION_BITS: u32 = 3;
/// About 8 s. A longer run time is clamped to this value.
pub(super) const MAX_NS: u64 = (1 << 33) - 1;
const BUCKET_COUNT: usize = compute_bucket_index(MAX_NS, PRECISION_BITS) + 1;
const SLOT_COUNT: usize = 64;
/// Each slot has a histogram, and so have the kinds that found no free slot.
const COUNTER_COUNT: usize = (SLOT_COUNT + 1) * BUCKET_COUNT;
const OVERFLOW_NAME: &TaskName = &TaskName::new("other kinds");

/// Indexed by the hash of a name's address, with linear probing. No entry is ever removed.
struct NameTable([AtomicCell<Option<&'static TaskName>>; SLOT_COUNT]);

impl NameTable {
    /// Returns the slot of `name`, or `SLOT_COUNT` if the table is full.
    #[inline(always)]
    fn find_or_insert_name(&self, name: &'static TaskName) -> usize {
        let hash = (std::ptr::from_ref(name).addr() as u32).wrapping_mul(0x9e37_79b9);
        let first_slot = (hash >> (32 - SLOT_COUNT.ilog2())) as usize;
        let is_in_first_slot = self.0[first_slot].load().is_some_and(|stored| std::ptr::eq(stored, name));
        if is_in_first_slot { first_slot } else { self.probe_slots(name, first_slot) }
    }

    #[cold]
    #[inline(never)]
    fn probe_slots(&self, name: &'static TaskName, first_slot: usize) -> usize {
        for position in first_slot..first_slot + SLOT_COUNT {
            let slot = position % SLOT_COUNT;
            if self.0[slot].load().is_none_or(|stored| std::ptr::eq(stored, name)) {
                self.0[slot].store(Some(name));
                return slot;
            }
        }
        SLOT_COUNT
    }
}

pub(super) struct KindHistograms {
    names: NameTable,
    /// The buckets of each slot in turn.
    counts: Box<[Counter; COUNTER_COUNT]>,
}

/// A number of runs of one kind that took about the same time.
pub(crate) struct KindCount {
    pub name: &'static TaskName,
    pub run_ns: u64,
    pub count: u64,
}

impl KindHistograms {
    /// Allocates the table and prefaults its pages. Returns `None` if the allocation fails.
    pub fn new() -> Option<Self> {
        let mut counts = Vec::new();
        counts.try_reserve_exact(COUNTER_COUNT).ok()?;
        Some(Self {
            names: NameTable(std::array::from_fn(|_| AtomicCell::new(None))),
            counts: initialize_counters(counts)?,
        })
    }

    /// Only the worker may call it.
    #[inline(always)]
    pub fn create_recorder(&self) -> KindRecorder<'_> {
        KindRecorder { kinds: self, name: Some(OVERFLOW_NAME), buckets: self.get_buckets(SLOT_COUNT) }
    }

    #[inline(always)]
    fn get_buckets(&self, slot: usize) -> &[Counter; BUCKET_COUNT] {
        let (histograms, _) = self.counts.as_chunks();
        &histograms[slot]
    }

    pub fn get_counters(&self) -> &[Counter] {
        &*self.counts
    }

    /// Returns the run times that result from recording the `(name, run_ns)` pairs of `pending_runs` on top of
    /// `counts`, which holds `(index, count)` pairs of `get_counters`. They are grouped by kind.
    pub fn complete_snapshot(
        &self,
        mut counts: Vec<(usize, u64)>,
        pending_runs: impl Iterator<Item = (&'static TaskName, u64)>,
    ) -> Vec<KindCount> {
        let names = NameTable(self.names.0.each_ref().map(|name| AtomicCell::new(name.load())));
        for (name, run_ns) in pending_runs {
            counts.push((names.find_or_insert_name(name) * BUCKET_COUNT + compute_clamped_index(run_ns), 1));
        }
        counts.sort_unstable();
        let decode_count = |(index, count): (usize, u64)| KindCount {
            name: names.0.get(index / BUCKET_COUNT).and_then(AtomicCell::load).unwrap_or(OVERFLOW_NAME),
            run_ns: compute_midpoint(index % BUCKET_COUNT),
            count,
        };
        counts.into_iter().map(decode_count).collect()
    }
}

/// Records a series of run times. It looks up a name only if that differs from the previous one.
pub(super) struct KindRecorder<'a> {
    kinds: &'a KindHistograms,
    name: Option<&'static TaskName>,
    buckets: &'a [Counter; BUCKET_COUNT],
}

impl KindRecorder<'_> {
    /// Increments exactly one counter, as [`SpanLog`](super::span_log::SpanLog) requires.
    #[inline(always)]
    pub fn record_in_order(&mut self, name: Option<&'static TaskName>, run_ns: u64) {
        let get_address = |name: Option<&TaskName>| name.map_or(std::ptr::null(), std::ptr::from_ref);
        if get_address(name) != get_address(self.name) {
            self.name = name;
            self.buckets =
                self.kinds.get_buckets(self.kinds.names.find_or_insert_name(name.unwrap_or(TaskName::EMPTY)));
        }
        self.buckets[compute_clamped_index(run_ns)].increment_in_order();
    }
}

#[inline(always)]
fn compute_clamped_index(run_ns: u64) -> usize {
    compute_bucket_index(run_ns.min(MAX_NS), PRECISION_BITS)
}

fn compute_midpoint(bucket_index: usize) -> u64 {
    compute_lower_bound(bucket_index, PRECISION_BITS).midpoint(compute_lower_bound(bucket_index + 1, PRECISION_BITS))
}
