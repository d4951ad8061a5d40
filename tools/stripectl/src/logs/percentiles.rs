//! Computes and formats the percentiles in tables and JSON results.

use serde::ser::SerializeMap;
use striped_executor::hdrhistogram::Histogram;

use crate::terminal::make_row;

pub const DEFAULT_PERCENTILES: [f64; 6] = [50.0, 90.0, 99.0, 99.9, 99.99, 99.999];
/// A percentile with fewer samples above it is statistically unreliable.
const MIN_TAIL_SAMPLES: f64 = 10.0;

/// Serialized as `count`, `max`, and a `percentiles` map from percentile to value.
#[derive(Clone, Default)]
pub struct Percentiles {
    pub sample_count: u64,
    /// `(percentile, value)` pairs in ascending order.
    pub values: Vec<(f64, u64)>,
    pub max: u64,
}

impl Percentiles {
    pub fn new(histogram: &Histogram<u64>, percentiles: &[f64]) -> Self {
        let values = percentiles.iter().map(|&percentile| (percentile, get_value(histogram, percentile))).collect();
        Self { sample_count: histogram.len(), values, max: histogram.max() }
    }

    /// Computes the [`DEFAULT_PERCENTILES`] of `histogram`.
    pub fn from_histogram(histogram: &Histogram<u64>) -> Self {
        Self::new(histogram, &DEFAULT_PERCENTILES)
    }

    /// Returns the sample count, each percentile and the maximum, in the column order of [`make_header`].
    pub fn format_cells(&self, format_value: impl Fn(f64) -> String) -> Vec<String> {
        let mut cells = vec![self.sample_count.to_string()];
        for value in self.values.iter().map(|&(_, value)| value).chain([self.max]) {
            cells.push(if self.sample_count == 0 { "-".into() } else { format_value(value as f64) });
        }
        cells
    }
}

/// Returns a header row: `leading_columns`, `count`, a column for each of `percentiles`, and `max`.
pub fn make_header(leading_columns: &[&str], percentiles: &[f64]) -> Vec<String> {
    let mut header = make_row(leading_columns);
    header.push("count".into());
    header.extend(percentiles.iter().map(|percentile| format!("p{percentile}")));
    header.push("max".into());
    header
}

/// Like the reference implementation, this first subtracts one ULP, so that a rounding error cannot increase the rank.
pub fn convert_to_quantile(percentile: f64) -> f64 {
    percentile.next_down() / 100.0
}

/// Returns the value at `percentile`, or 0 if `histogram` is empty.
pub fn get_value(histogram: &Histogram<u64>, percentile: f64) -> u64 {
    if histogram.is_empty() { 0 } else { histogram.value_at_quantile(convert_to_quantile(percentile)) }
}

pub fn compute_required_samples(percentile: f64) -> u64 {
    (MIN_TAIL_SAMPLES * 100.0 / (100.0 - percentile)).round() as u64
}

/// Returns a warning that names the first of `percentiles` for which `sample_count` is too small, if there is one.
pub fn check_sample_count(sample_count: u64, percentiles: &[f64]) -> Option<String> {
    let &percentile = percentiles.iter().find(|&&percentile| sample_count < compute_required_samples(percentile))?;
    let required_count = compute_required_samples(percentile);
    Some(format!("{sample_count} samples are too few for p{percentile} and above, which need {required_count}"))
}

/// Parses a percentile such as `p99.9` or `99.9`.
pub fn parse_percentile(text: &str) -> Result<f64, String> {
    match text.trim().trim_start_matches(['p', 'P']).parse() {
        Ok(percentile) if (0.0..100.0).contains(&percentile) => Ok(percentile),
        _ => Err(format!("{text:?} is not a percentile below 100, such as p99 or p99.9")),
    }
}

impl serde::Serialize for Percentiles {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entries = self.values.iter().map(|&(percentile, value)| (percentile.to_string(), value.into()));
        let mut map = serializer.serialize_map(Some(3))?;
        map.serialize_entry("count", &self.sample_count)?;
        map.serialize_entry("max", &self.max)?;
        map.serialize_entry("percentiles", &serde_json::Map::from_iter(entries))?;
        map.end()
    }
}
