//! Determines the units of a log's values and timestamps. The format has no field for either, and writers differ.

use crate::terminal::format_nanoseconds;

const UNIT_COMMENT_PREFIX: &str = "#[Values are in ";
const UNIT_NAMES: [(&str, f64); 4] =
    [("nanoseconds", 1.0), ("microseconds", 1e3), ("milliseconds", 1e6), ("seconds", 1e9)];

/// The unit of the values in a parsed histogram.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Known {
        ns: f64,
    },
    /// A histogram stores integers, so its values are the file's values multiplied by `multiplier`.
    Unknown {
        multiplier: f64,
    },
}

impl Unit {
    pub const NANOSECOND: Self = Self::Known { ns: 1.0 };

    pub fn get_ns(self) -> Option<f64> {
        match self {
            Self::Known { ns } => Some(ns),
            Self::Unknown { .. } => None,
        }
    }

    /// Converts a histogram's `value` to nanoseconds, or to the file's original value if the unit is unknown.
    pub fn convert_value(self, value: f64) -> f64 {
        match self {
            Self::Known { ns } => value * ns,
            Self::Unknown { multiplier } => value / multiplier,
        }
    }

    /// Returns a unit that is equal for all histograms whose converted values can be compared.
    pub fn normalize(self) -> Self {
        if self.get_ns().is_some() { Self::NANOSECOND } else { self }
    }

    /// Formats a result of `convert_value`.
    pub fn format_value(self, converted: f64) -> String {
        match self {
            Self::Known { .. } => format_nanoseconds(converted),
            Self::Unknown { multiplier } => {
                // Three significant digits, limited to the histogram's precision.
                let decimals = (2.0 - converted.log10().floor()).clamp(0.0, multiplier.log10()) as usize;
                format!("{converted:.decimals$}")
            }
        }
    }

    /// Returns a phrase that completes "the values are ..." in an error message.
    pub fn describe_values(self) -> String {
        match self {
            Self::Known { ns } => format!("in units of {}", format_nanoseconds(ns)),
            Self::Unknown { multiplier: 1.0 } => "integers of no stated unit".into(),
            Self::Unknown { .. } => "fractions of no stated unit".into(),
        }
    }
}

/// Returns the comment line which states that a file's values are in units of `unit_ns`.
pub fn format_unit_comment(unit_ns: f64) -> String {
    match UNIT_NAMES.into_iter().find(|&(_, ns)| ns == unit_ns) {
        Some((name, _)) => format!("{UNIT_COMMENT_PREFIX}{name}]\n"),
        None => format!("{UNIT_COMMENT_PREFIX}units of {unit_ns} nanoseconds]\n"),
    }
}

/// Returns the unit that `line` states, in nanoseconds, or `None` if `line` is not a unit comment.
pub fn parse_unit_comment(line: &str) -> Option<f64> {
    let (unit, _) = line.trim_start().strip_prefix(UNIT_COMMENT_PREFIX)?.split_once(']')?;
    if let Some(quantity) = unit.strip_prefix("units of ") {
        return quantity.strip_suffix(" nanoseconds")?.parse().ok().filter(|ns: &f64| ns.is_finite() && *ns > 0.0);
    }
    UNIT_NAMES.into_iter().find(|&(name, _)| name == unit).map(|(_, ns)| ns)
}

/// The information in a file from which the unit of its values is inferred.
#[derive(Default)]
pub struct UnitHints {
    pub stated_ns: Option<f64>,
    is_from_jhiccup: bool,
    /// The largest entry in the log's max column.
    max_column_value: f64,
    /// The largest histogram value of the interval that has `max_column_value`.
    max_histogram_value: u64,
}

impl UnitHints {
    pub fn record_comment(&mut self, line: &str) {
        self.stated_ns = parse_unit_comment(line).or(self.stated_ns);
        self.is_from_jhiccup |= line.starts_with("#[Logged with jHiccup");
    }

    pub fn record_interval(&mut self, max_column: &str, histogram_max: u64) {
        if let Ok(column_value) = max_column.trim().parse::<f64>()
            && column_value > self.max_column_value
        {
            self.max_column_value = column_value;
            self.max_histogram_value = histogram_max;
        }
    }

    /// Returns the unit in nanoseconds, if it is known, and an optional warning. A unit that the file states overrides
    /// `default_unit_ns`, the value of `--unit-ns`, which applies to all input files.
    pub fn resolve_ns(&self, default_unit_ns: Option<f64>) -> (Option<f64>, Option<&'static str>) {
        // The max column is specified in milliseconds. By default, writers divide by 1e6 regardless of the unit, so a
        // divisor of 1e6 does not imply nanoseconds.
        let divisor = self.max_histogram_value as f64 / self.max_column_value;
        match (self.stated_ns, default_unit_ns) {
            (Some(stated_ns), Some(default_unit_ns)) if stated_ns != default_unit_ns => {
                (Some(stated_ns), Some("the file states its unit, so --unit-ns is ignored"))
            }
            (Some(ns), _) | (None, Some(ns)) => (Some(ns), None),
            (None, None) if self.is_from_jhiccup => (Some(1.0), None),
            (None, None) if (700.0..1400.0).contains(&divisor) => (
                Some(1e3),
                Some(
                    "the values are assumed to be microseconds, because the max column is 1/1000 of them; \
                     for nanoseconds pass --unit-ns 1",
                ),
            ),
            (None, None) => (
                None,
                Some(
                    "the file states no unit, so its values are shown without one; \
                     pass --unit-ns 1 for nanoseconds, 1k for microseconds or 1M for milliseconds",
                ),
            ),
        }
    }
}

/// Returns the units per second of `timestamp` if it is a Unix time in this century, in s, ms, µs or ns.
pub fn infer_units_per_second(timestamp: f64) -> Option<u32> {
    [1, 1000, 1_000_000, 1_000_000_000]
        .into_iter()
        .find(|&units| (1e9..4.2e9).contains(&(timestamp / f64::from(units))))
}
