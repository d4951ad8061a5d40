//! Accumulates the intervals of one tag in bounded memory, as a merged histogram and as a time series.

use anyhow::anyhow;
use striped_executor::hdrhistogram::Histogram;

use super::decode::{Bucket, Precision};
use super::percentiles::{Percentiles, convert_to_quantile};
use super::unit::Unit;

/// A series that reaches this length is downsampled: each pair of points becomes one with the higher values.
const MAX_POINTS: usize = 1024;

/// The percentiles of one interval, or of several consecutive intervals.
#[derive(Clone)]
pub struct Point {
    /// The start of the first interval, relative to the start of its log. There is no length, because writers
    /// interpret that column differently.
    pub start_seconds: f64,
    pub percentiles: Percentiles,
}

pub struct Series {
    /// All intervals, at the precision of the first one, as in the reference implementation.
    pub merged: Histogram<u64>,
    pub points: Vec<Point>,
    pub interval_count: u64,
    pub unit: Unit,
    intervals_per_point: u64,
}

impl Point {
    /// Adds the sample count of `next`, and keeps the higher value of each percentile.
    fn merge_point(&mut self, next: &Self) {
        let merged = &mut self.percentiles;
        for ((_, value), &(_, next_value)) in merged.values.iter_mut().zip(&next.percentiles.values) {
            *value = next_value.max(*value);
        }
        merged.sample_count = merged.sample_count.saturating_add(next.percentiles.sample_count);
        merged.max = merged.max.max(next.percentiles.max);
    }
}

impl Series {
    pub(super) fn new(Precision { significant_digits, lowest_discernible }: Precision) -> anyhow::Result<Self> {
        let highest_trackable = lowest_discernible.saturating_mul(2);
        let mut merged = Histogram::new_with_bounds(lowest_discernible, highest_trackable, significant_digits)
            .map_err(|error| anyhow!("the histogram's header is corrupt: {error}"))?;
        merged.auto(true);
        Ok(Self { merged, points: Vec::new(), interval_count: 0, unit: Unit::NANOSECOND, intervals_per_point: 1 })
    }

    /// Adds the `buckets` of an interval to `self.merged`, and returns the `percentiles` of that interval alone. Each
    /// value is the upper bound of its bucket.
    pub(super) fn merge_buckets(&mut self, buckets: &[Bucket], percentiles: &[f64]) -> anyhow::Result<Percentiles> {
        let sample_count = buckets
            .iter()
            .try_fold(0_u64, |sum, bucket| sum.checked_add(bucket.count))
            .filter(|sum| sum.saturating_add(self.merged.len()) < 1 << 62)
            .ok_or_else(|| anyhow!("the total sample count exceeds 62 bits"))?;
        let compute_rank = |index: usize| match percentiles.get(index) {
            Some(&percentile) => (convert_to_quantile(percentile) * sample_count as f64).ceil() as u64,
            None => u64::MAX,
        };
        let mut values = Vec::with_capacity(percentiles.len());
        let mut cumulative_count = 0;
        let mut next_rank = compute_rank(0);
        for bucket in buckets {
            self.merged
                .record_n(bucket.lower_bound, bucket.count)
                .map_err(|error| anyhow!("cannot record the value {}: {error}", bucket.lower_bound))?;
            cumulative_count += bucket.count;
            while cumulative_count >= next_rank {
                values.push((percentiles[values.len()], self.merged.highest_equivalent(bucket.lower_bound)));
                next_rank = compute_rank(values.len());
            }
        }
        let max = buckets.last().map_or(0, |bucket| self.merged.highest_equivalent(bucket.lower_bound));
        values.extend(percentiles[values.len()..].iter().map(|&percentile| (percentile, max)));
        Ok(Percentiles { sample_count, values, max })
    }

    pub(super) fn add_point(&mut self, point: Point) {
        match self.points.last_mut() {
            Some(last) if !self.interval_count.is_multiple_of(self.intervals_per_point) => last.merge_point(&point),
            _ => self.points.push(point),
        }
        self.interval_count += 1;
        if self.interval_count == MAX_POINTS as u64 * self.intervals_per_point {
            self.downsample_points();
        }
    }

    fn downsample_points(&mut self) {
        let (pairs, _) = self.points.as_chunks::<2>();
        let mut merged_points = Vec::with_capacity(pairs.len());
        for [first, second] in pairs {
            let mut point = first.clone();
            point.merge_point(second);
            merged_points.push(point);
        }
        self.points = merged_points;
        self.intervals_per_point *= 2;
    }
}
