//! HDR histogram buckets that one thread updates with plain stores, and from which an observer builds a `Histogram`.

use std::sync::OnceLock;

use hdrhistogram::Histogram;

use super::counters::Counter;
use crate::os::memory::NodeBinding;

/// About 73 minutes. A longer duration is clamped to this value, and counted as clamped.
pub(super) const MAX_NS: u64 = (1 << 42) - 1;
/// Each power of two has 1,024 buckets, which is hdrhistogram's layout for three significant digits.
const PRECISION_BITS: u32 = 10;
const BUCKET_COUNT: usize = compute_bucket_index(MAX_NS, PRECISION_BITS) + 1;
/// The counter of the values above `MAX_NS`.
const CLAMPED_INDEX: usize = BUCKET_COUNT;
/// The counter of the log entries that have no value for this histogram.
pub(super) const NO_VALUE_INDEX: usize = BUCKET_COUNT + 1;
const COUNTER_COUNT: usize = BUCKET_COUNT + 2;
/// The number of counters in a page of 4 KiB.
const COUNTERS_PER_PAGE: usize = 512;

/// Returns the index of the bucket for `ns`, where each power of two has `1 << precision_bits` buckets. `ns`
/// must be less than 2^53.
#[inline(always)]
pub(super) const fn compute_bucket_index(ns: u64, precision_bits: u32) -> usize {
    const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    const EXPONENT_BIAS: u64 = f64::MAX_EXP as u64 - 1;

    if ns < 2 << precision_bits {
        return ns as usize;
    }
    // The exponent and the leading bits of the mantissa are the index, apart from an offset. The conversion is exact,
    // and takes fewer instructions than finding the highest bit and shifting by it.
    let leading_bits = (ns as i64 as f64).to_bits() >> (MANTISSA_BITS - precision_bits);
    (leading_bits - ((EXPONENT_BIAS + precision_bits as u64 - 1) << precision_bits)) as usize
}

/// Returns the smallest value in the bucket at `index`.
pub(super) fn compute_lower_bound(index: usize, precision_bits: u32) -> u64 {
    let shift = (index >> precision_bits).saturating_sub(1);
    ((index - (shift << precision_bits)) as u64) << shift
}

pub(crate) fn create_empty_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, MAX_NS, 3).expect("`1..=MAX_NS` is a valid histogram range")
}

/// Returns the index of the counter for `ns` in [`Buckets`].
#[inline(always)]
pub(super) fn compute_counter_index(ns: u64) -> usize {
    if ns <= MAX_NS { compute_bucket_index(ns, PRECISION_BITS) } else { CLAMPED_INDEX }
}

/// Adds the `(index, count)` pairs of a [`Buckets`] to `histogram`, and returns the number of values that were clamped.
pub(super) fn add_counts_to_histogram(
    counts: impl Iterator<Item = (usize, u64)>,
    histogram: &mut Histogram<u64>,
) -> u64 {
    let mut clamped_count = 0;
    for (index, count) in counts.filter(|&(index, count)| count > 0 && index != NO_VALUE_INDEX) {
        histogram.saturating_record_n(compute_lower_bound(index, PRECISION_BITS).min(MAX_NS), count);
        if index == CLAMPED_INDEX {
            clamped_count += count;
        }
    }
    clamped_count
}

/// Fills `counters`, which must be empty and have a capacity of `N`, and prefaults its pages.
pub(super) fn initialize_counters<const N: usize>(mut counters: Vec<Counter>) -> Option<Box<[Counter; N]>> {
    counters.resize_with(N, Counter::default);
    // The allocator may have returned zero pages that are not mapped yet.
    for counter in counters.iter().step_by(COUNTERS_PER_PAGE) {
        std::hint::black_box(counter).set(0);
    }
    counters.into_boxed_slice().try_into().ok()
}

pub(crate) struct Buckets {
    /// Declared first, so that it is dropped before `counts`.
    _node_binding: Option<NodeBinding>,
    counts: Box<[Counter; COUNTER_COUNT]>,
}

impl Buckets {
    /// Allocates the buckets on `numa_node` and prefaults their pages. Returns `None` if the allocation fails.
    pub fn new(numa_node: Option<usize>) -> Option<Self> {
        let mut counts = Vec::new();
        counts.try_reserve_exact(COUNTER_COUNT).ok()?;
        let node_binding = numa_node.map(|node| NodeBinding::new(counts.spare_capacity_mut(), node));
        Some(Self { _node_binding: node_binding, counts: initialize_counters(counts)? })
    }

    #[inline(always)]
    pub fn record(&self, ns: u64) {
        self.counts[compute_counter_index(ns)].increment();
    }

    #[inline(always)]
    pub(super) fn get_counters(&self) -> &[Counter; COUNTER_COUNT] {
        &self.counts
    }

    /// Returns the initial `previous_counts` for `read_deltas`, with its pages prefaulted.
    #[cfg(feature = "load")]
    pub fn create_zeroed_counts() -> Vec<u64> {
        (0..=BUCKET_COUNT).map(|_| std::hint::black_box(0)).collect()
    }

    /// Calls `on_delta(ns, increase)` for each bucket that differs from `previous_counts`, and updates that slice.
    #[cfg(feature = "load")]
    pub fn read_deltas(&self, previous_counts: &mut [u64], mut on_delta: impl FnMut(u64, u64)) {
        for (index, (count, previous_count)) in self.counts.iter().map(Counter::get).zip(previous_counts).enumerate() {
            if count != *previous_count {
                let increase = count - *previous_count;
                *previous_count = count;
                on_delta(compute_lower_bound(index, PRECISION_BITS).min(MAX_NS), increase);
            }
        }
    }

    /// Adds the counts to `histogram`, and returns the number of values that were clamped.
    pub(super) fn add_to_histogram(&self, histogram: &mut Histogram<u64>) -> u64 {
        add_counts_to_histogram(self.counts.iter().map(Counter::get).enumerate(), histogram)
    }
}

/// [`Buckets`] that are allocated on first use.
#[derive(Default)]
pub(crate) struct LazyBuckets(OnceLock<Buckets>);

impl LazyBuckets {
    #[inline]
    pub fn get(&self) -> Option<&Buckets> {
        self.0.get()
    }

    /// Returns `None` if the allocation fails. Only the worker's own thread may call it.
    #[inline]
    pub fn get_or_allocate(&self, numa_node: Option<usize>) -> Option<&Buckets> {
        if let Some(buckets) = self.get() {
            return Some(buckets);
        }
        let buckets = Buckets::new(numa_node)?;
        Some(self.0.get_or_init(|| buckets))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn histogram_from_buckets_equals_directly_recorded_histogram() {
        let buckets = Buckets::new(None).unwrap();
        let mut expected = create_empty_histogram();
        let mut rng = fastrand::Rng::with_seed(1);
        let boundary_values = (0..42).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        let random_values = (0..50_000).map(|_| rng.u64(..=MAX_NS) >> rng.u32(..42));
        for ns in boundary_values.chain(random_values) {
            buckets.record(ns);
            expected.record(ns).unwrap();
        }
        let mut actual = create_empty_histogram();
        assert_eq!(buckets.add_to_histogram(&mut actual), 0);
        assert_eq!(actual, expected);
    }

    #[test]
    fn value_above_the_range_is_clamped_and_counted() {
        let buckets = Buckets::new(None).unwrap();
        for ns in [MAX_NS, MAX_NS + 1, u64::MAX] {
            buckets.record(ns);
        }
        let mut histogram = create_empty_histogram();
        assert_eq!(buckets.add_to_histogram(&mut histogram), 2);
        assert_eq!(histogram.len(), 3);
        assert_eq!(histogram.max(), MAX_NS);
    }
}
