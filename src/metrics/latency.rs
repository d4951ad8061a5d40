//! Snapshots of the latency histograms.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::buckets::create_empty_histogram;
use super::histograms::Histograms;

/// The label and quantile of each reported percentile.
const PERCENTILES: [(&str, f64); 6] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("p99.99", 0.9999), ("max", 1.0)];

/// Latency histograms of finished tasks, in nanoseconds, with three significant digits.
///
/// `Display` formats them as a table of percentiles.
///
/// ```
/// # use std::time::Duration;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// executor.execute("key", |_| std::thread::sleep(Duration::from_millis(2)))?;
/// executor.flush()?;
/// assert!(executor.latency().run.value_at_quantile(0.99) > 1_900_000);
/// println!("{}", executor.stripe_latency(0));
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Latency {
    /// The time from the submit call to the task's start.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_percentiles"))]
    pub wait: Histogram<u64>,
    /// The time from the task's start to its end.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_percentiles"))]
    pub run: Histogram<u64>,
    /// The time from an [`Origin`](crate::Origin) to the task that recorded it.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_percentiles"))]
    pub end_to_end: Histogram<u64>,
    /// The time from a timer's deadline to its start.
    ///
    /// Timers, and source polls that find work, are recorded in `run` but not in `wait`.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_percentiles"))]
    pub lateness: Histogram<u64>,
    /// The number of values that exceeded the histograms' maximum of about 73 minutes, and were clamped to it.
    pub clamped: u64,
}

impl Latency {
    /// Merges the histograms of `workers` into one snapshot.
    pub(crate) fn from_histograms<'a>(workers: impl IntoIterator<Item = &'a Histograms>) -> Self {
        let mut latency = Self {
            wait: create_empty_histogram(),
            run: create_empty_histogram(),
            end_to_end: create_empty_histogram(),
            lateness: create_empty_histogram(),
            clamped: 0,
        };
        for histograms in workers {
            latency.clamped += histograms.add_wait_times(&mut latency.wait);
            latency.clamped += histograms.add_run_times(&mut latency.run);
            if let Some(buckets) = histograms.end_to_end.get() {
                latency.clamped += buckets.add_to_histogram(&mut latency.end_to_end);
            }
            if let Some(buckets) = histograms.lateness.get() {
                latency.clamped += buckets.add_to_histogram(&mut latency.lateness);
            }
        }
        latency
    }

    /// Returns the histograms of the tasks that finished between the snapshot `earlier` and this one.
    ///
    /// Nothing is reset, so any number of readers can track their own intervals.
    ///
    /// ```
    /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
    /// executor.execute("key", |_| ())?;
    /// executor.flush()?;
    /// let earlier = executor.latency();
    /// executor.execute("key", |_| ())?;
    /// executor.flush()?;
    /// assert_eq!(executor.latency().since(&earlier).run.len(), 1);
    /// # anyhow::Ok(())
    /// ```
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            wait: subtract_histogram(&self.wait, &earlier.wait),
            run: subtract_histogram(&self.run, &earlier.run),
            end_to_end: subtract_histogram(&self.end_to_end, &earlier.end_to_end),
            lateness: subtract_histogram(&self.lateness, &earlier.lateness),
            clamped: self.clamped.saturating_sub(earlier.clamped),
        }
    }
}

/// Returns `later` minus `earlier`. Each bucket's count saturates at zero.
fn subtract_histogram(later: &Histogram<u64>, earlier: &Histogram<u64>) -> Histogram<u64> {
    let mut difference = create_empty_histogram();
    for bucket in later.iter_recorded() {
        let ns = bucket.value_iterated_to();
        let count = bucket.count_at_value().saturating_sub(earlier.count_at(ns));
        if count > 0 {
            difference.saturating_record_n(ns, count);
        }
    }
    difference
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![("wait", &self.wait), ("run", &self.run)];
        for (name, histogram) in [("end to end", &self.end_to_end), ("lateness", &self.lateness)] {
            if !histogram.is_empty() {
                rows.push((name, histogram));
            }
        }
        write!(f, "{}", PercentileTable(&rows))?;
        if self.clamped > 0 {
            write!(f, "\n{} values exceeded the histograms' maximum, and were clamped to it", self.clamped)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Latency:\n{self}")
    }
}

/// Formats named histograms of nanoseconds as a table, with one row for each histogram.
pub(crate) struct PercentileTable<'a>(pub &'a [(&'a str, &'a Histogram<u64>)]);

impl fmt::Display for PercentileTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name_width = self.0.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        write!(f, "{:name_width$} {:>11}", "", "count")?;
        for (label, _) in PERCENTILES {
            write!(f, " {label:>9}")?;
        }
        for (name, histogram) in self.0 {
            write!(f, "\n{name:name_width$} {:>11}", histogram.len())?;
            for (_, quantile) in PERCENTILES {
                let duration = Duration::from_nanos(histogram.value_at_quantile(quantile));
                if histogram.is_empty() {
                    write!(f, " {:>9}", "-")?;
                } else if duration < Duration::from_micros(1) {
                    write!(f, " {duration:>9.0?}")?;
                } else {
                    write!(f, " {duration:>9.2?}")?;
                }
            }
        }
        Ok(())
    }
}

/// Serializes `histogram` as a map of its count and its values at `PERCENTILES`.
#[cfg(feature = "serde")]
pub(crate) fn serialize_percentiles<S: serde::Serializer>(
    histogram: &Histogram<u64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let get_value = |quantile| if histogram.is_empty() { 0 } else { histogram.value_at_quantile(quantile) };
    let percentiles = PERCENTILES.map(|(label, quantile)| (label, get_value(quantile)));
    serializer.collect_map([("count", histogram.len())].into_iter().chain(percentiles))
}
