//! Summarizes a metric over repeated runs, and compares a candidate's summary with a baseline's.

use serde::Serialize;

/// Summary statistics of one metric over several runs.
#[derive(Clone, Copy, Serialize)]
pub struct RunStatistics {
    pub median: f64,
    /// The range of the values without the lowest and highest 10%, or infinity if it is unknown.
    pub spread: f64,
    #[serde(rename = "highest")]
    pub max: f64,
}

impl RunStatistics {
    pub fn from_values(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last_index = values.len() - 1;
        let trimmed_count = values.len() / 10;
        Self {
            median: values[last_index / 2].midpoint(values[last_index.div_ceil(2)]),
            spread: values[last_index - trimmed_count] - values[trimmed_count],
            max: values[last_index],
        }
    }

    /// Whether the median exceeds that of `other` by more than both spreads, and by more than the fraction `tolerance`.
    pub fn is_significantly_above(&self, other: &Self, tolerance: f64) -> bool {
        self.median - other.median > self.spread.max(other.spread).max(other.median * tolerance)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    Better,
    /// The candidate is lower by more than the tolerance, but within the spread.
    NoWorse,
    NoDifference,
    Inconclusive,
    Worse,
}

impl Comparison {
    /// Compares `candidate` with `baseline`; `tolerance` is a fraction. A large spread can change `Worse` to
    /// `Inconclusive`, but never to a passing result.
    pub fn from_statistics(baseline: RunStatistics, candidate: RunStatistics, tolerance: f64) -> Self {
        let is_above = |value: f64, reference: f64| value - reference > reference * tolerance;
        if candidate.is_significantly_above(&baseline, tolerance) {
            Self::Worse
        } else if is_above(candidate.median, baseline.median) || is_above(candidate.max, baseline.max) {
            Self::Inconclusive
        } else if baseline.is_significantly_above(&candidate, tolerance) {
            Self::Better
        } else if !is_above(baseline.median, candidate.median) {
            Self::NoDifference
        } else if baseline.spread.max(candidate.spread).is_finite() {
            Self::NoWorse
        } else {
            Self::Inconclusive
        }
    }

    pub fn is_pass(self) -> bool {
        matches!(self, Self::Better | Self::NoWorse | Self::NoDifference)
    }

    /// Returns the value of the `verdict` field in the JSON output, which scripts parse.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Better => "better",
            Self::NoWorse => "no worse",
            Self::NoDifference => "no difference",
            Self::Inconclusive => "can't tell",
            Self::Worse => "worse",
        }
    }
}
