//! Parses the arrival times and keys of recorded traffic.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use crate::files;
use crate::logs::unit::infer_units_per_second;
use crate::terminal::{format_duration, parse_quantity};

const MAX_TRACE_MIB: u64 = 1024;
/// The number of lines that are sampled to decide whether data rows start with a number.
const SAMPLED_LINE_COUNT: usize = 1000;
const TOO_FEW_TIMESTAMPS: &str = "a trace requires at least two different timestamps";

struct TimeUnit {
    units_per_second: u32,
    symbol: &'static str,
    name: &'static str,
}

const TIME_UNITS: [TimeUnit; 4] = [
    TimeUnit { units_per_second: 1, symbol: "s", name: "seconds" },
    TimeUnit { units_per_second: 1000, symbol: "ms", name: "milliseconds" },
    TimeUnit { units_per_second: 1_000_000, symbol: "us", name: "microseconds" },
    TimeUnit { units_per_second: 1_000_000_000, symbol: "ns", name: "nanoseconds" },
];

#[derive(clap::Args, Clone)]
pub struct TraceOptions {
    /// The trace's timestamp column, by header or 1-based index [default: the column whose header names a time, or
    /// the one with Unix times, or the first]
    #[arg(long, value_name = "COLUMN", requires = "trace_path")]
    trace_column: Option<String>,
    /// The trace's key column, instead of --keys
    #[arg(long, value_name = "COLUMN", requires = "trace_path", conflicts_with = "keys")]
    trace_keys: Option<String>,
    /// The unit of the timestamps: s, ms, us or ns [default: inferred from the header or from Unix times, or seconds]
    #[arg(long, value_name = "UNIT", requires = "trace_path", value_parser = parse_time_unit)]
    trace_unit: Option<u32>,
    /// Multiply the replay speed by this factor
    #[arg(long, value_name = "FACTOR", requires = "trace_path", value_parser = parse_quantity)]
    trace_speed: Option<f64>,
}

/// Returns the units per second of the unit whose symbol is `text`.
fn parse_time_unit(text: &str) -> Result<u32, &'static str> {
    let unit = TIME_UNITS.iter().find(|unit| unit.symbol == text).ok_or("expected s, ms, us or ns")?;
    Ok(unit.units_per_second)
}

#[derive(Default)]
pub struct Trace {
    pub arrival_times: Vec<Duration>,
    /// The key of each arrival, numbered in order of first occurrence. Empty without `--trace-keys`.
    pub keys: Vec<u64>,
    pub warnings: Vec<String>,
}

/// The column layout of a trace, inferred from its first lines.
struct ColumnLayout<'a> {
    separator: char,
    /// Empty if the trace has no header row.
    headers: Vec<&'a str>,
    first_row: Vec<&'a str>,
}

fn has_numeric_prefix(cell: &str) -> bool {
    cell.trim_start_matches(['.', '-']).starts_with(|character: char| character.is_ascii_digit())
}

/// Returns `cell` without the message that may follow a timestamp, as in `1618678134.5: {...}`.
fn strip_message(cell: &str) -> &str {
    cell.split([' ', ':']).next().unwrap_or_default()
}

/// Splits `line` at each `separator` outside double quotes. Consecutive spaces count as one separator.
fn split_cells(line: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_cell_boundary = move |character| {
        is_quoted ^= character == '"';
        character == separator && !is_quoted
    };
    let cells = line.split(is_cell_boundary).map(|cell| cell.trim().trim_matches('"'));
    cells.filter(move |cell| separator != ' ' || !cell.is_empty())
}

fn tokenize_header(header: &str) -> Vec<String> {
    header.split(|character: char| !character.is_alphanumeric()).map(str::to_lowercase).collect()
}

/// Iterates over the trimmed, non-empty lines of `text`, with their 1-based line numbers.
fn iter_lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty())
}

impl<'a> ColumnLayout<'a> {
    /// Infers the layout of the trace `text`. Returns `None` if it has no data row.
    fn from_text(text: &'a str) -> Option<Self> {
        let lines = iter_lines(text).map(|(_, line)| line);
        // Headers, comments and other messages may also contain numbers. If at least half of the lines start with a
        // number, only those lines are data rows.
        let is_numeric_line = |line: &str| has_numeric_prefix(line.trim_start_matches('"'));
        let sample = Vec::from_iter(lines.clone().take(SAMPLED_LINE_COUNT));
        let numeric_count = sample.iter().filter(|line| is_numeric_line(line)).count();
        let mut start_index = 0;
        if 2 * numeric_count >= sample.len() {
            start_index = sample.iter().position(|line| is_numeric_line(line)).unwrap_or(0);
        }
        // Include the preceding line as a possible header, unless it would be mistaken for a data row.
        if start_index > 0 && Self::from_lines([sample[start_index - 1]]).is_none() {
            start_index -= 1;
        }
        Self::from_lines(lines.skip(start_index))
    }

    /// Uses the first non-comment line with a numeric cell as the first row. The preceding line is the header if it
    /// has the same number of cells.
    fn from_lines(lines: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut previous_line = "";
        for line in lines {
            let separator = ['\t', ';', ','].into_iter().find(|&separator| line.contains(separator)).unwrap_or(' ');
            let first_row = Vec::from_iter(split_cells(line, separator));
            if !line.starts_with('#') && first_row.iter().any(|cell| has_numeric_prefix(cell)) {
                let mut headers = Vec::from_iter(split_cells(previous_line, separator));
                if headers.len() != first_row.len() {
                    headers.clear();
                }
                return Some(Self { separator, headers, first_row });
            }
            previous_line = line.trim_start_matches(['#', ' ']);
        }
        None
    }

    /// Returns the 0-based index of `column`, which is a header or a 1-based index.
    fn find_column(&self, column: &str) -> anyhow::Result<usize> {
        let header_index = self.headers.iter().position(|header| header.eq_ignore_ascii_case(column));
        let numeric_index = column.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let column_count = self.first_row.len();
        header_index.or(numeric_index).filter(|&index| index < column_count).with_context(|| {
            format!("there is no column {column:?}; there are {column_count}, with the headers {:?}", self.headers)
        })
    }

    /// Returns the units per second of `column` if its first value is a Unix time.
    fn infer_unix_time_unit(&self, column: usize) -> Option<u32> {
        infer_units_per_second(strip_message(self.first_row[column]).replace(',', ".").parse().ok()?)
    }

    fn infer_timestamp_column(&self) -> anyhow::Result<usize> {
        let has_time_header = |&column: &usize| {
            tokenize_header(self.headers[column]).iter().any(|token| token.contains("time") || token == "ts")
        };
        let has_unix_time = |column: &usize| self.infer_unix_time_unit(*column).is_some();
        let time_columns = Vec::from_iter((0..self.headers.len()).filter(has_time_header));
        if let Some(&first_column) = time_columns.first() {
            return Ok(time_columns.into_iter().find(has_unix_time).unwrap_or(first_column));
        }
        // Another number, such as a trade id, can be in the range of Unix times.
        match Vec::from_iter((0..self.first_row.len()).filter(has_unix_time))[..] {
            [] => Ok(0),
            [column] => Ok(column),
            [first, second, ..] => bail!(
                "columns {} and {} could both be the timestamps; select one with --trace-column",
                first + 1,
                second + 1
            ),
        }
    }

    /// Returns the units per second of `column`, if its header or its Unix times determine them.
    fn infer_time_unit(&self, column: usize) -> Option<u32> {
        let tokens = self.headers.get(column).map_or(Vec::new(), |header| tokenize_header(header));
        match TIME_UNITS.iter().find(|unit| tokens.iter().any(|token| token == unit.symbol || token == unit.name)) {
            Some(unit) => Some(unit.units_per_second),
            None => self.infer_unix_time_unit(column),
        }
    }
}

/// Reads the trace at `path`, and adds a warning that states how much of it a run of `run_duration` replays.
pub fn read_trace(path: &Path, options: &TraceOptions, run_duration: Duration) -> anyhow::Result<Trace> {
    let text = files::read_text(path, MAX_TRACE_MIB)?;
    let mut trace = parse_trace(&text, options).with_context(|| path.display().to_string())?;
    let arrival_count = trace.arrival_times.len();
    let trace_duration = trace.arrival_times[arrival_count - 1];
    let replayed_count = trace.arrival_times.partition_point(|&time| time < run_duration);
    trace.warnings.push(if replayed_count < arrival_count {
        format!(
            "the run replays the first {replayed_count} of {arrival_count} arrivals, which span {trace_duration:.1?}"
        )
    } else {
        format!("the {arrival_count} arrivals span {}, and repeat until the run ends", format_duration(trace_duration))
    });
    for warning in &mut trace.warnings {
        *warning = format!("{}: {warning}", path.display());
    }
    Ok(trace)
}

/// Parses `text` into arrival times that start at zero. Skips comments, and lines without a numeric timestamp.
fn parse_trace(text: &str, options: &TraceOptions) -> anyhow::Result<Trace> {
    files::check_line_endings(text)?;
    let layout = ColumnLayout::from_text(text).context(TOO_FEW_TIMESTAMPS)?;
    let time_column = match &options.trace_column {
        Some(column) => layout.find_column(column)?,
        None => layout.infer_timestamp_column()?,
    };
    let key_column = options.trace_keys.as_ref().map(|column| layout.find_column(column)).transpose()?;
    let known_unit = options.trace_unit.or_else(|| layout.infer_time_unit(time_column));
    let units_per_second = known_unit.unwrap_or(1);
    let may_have_decimal_comma =
        units_per_second == 1 && layout.separator == ',' && layout.headers.is_empty() && options.trace_column.is_none();
    let max_cell_count = if time_column > 0 || key_column.is_some() { usize::MAX } else { 2 };

    let mut trace = Trace::default();
    let mut key_ids = HashMap::new();
    let mut skipped_count = 0;
    let mut first_skipped_line = None;
    let mut row = Vec::new();
    for (line_number, line) in iter_lines(text) {
        row.clear();
        row.extend(split_cells(line, layout.separator).take(max_cell_count));
        let Some(cell) = row.get(time_column).filter(|cell| has_numeric_prefix(cell) && !line.starts_with('#')) else {
            skipped_count += 1;
            first_skipped_line.get_or_insert(line_number);
            continue;
        };
        let timestamp = strip_message(cell).replace(',', ".");
        let next_cell = row.get(time_column + 1).filter(|_| may_have_decimal_comma);
        let suffix = cell[timestamp.len()..].strip_prefix(':').or(next_cell.copied()).unwrap_or_default();
        ensure!(
            timestamp.contains('.') || !suffix.starts_with(|character: char| character.is_ascii_digit()),
            "line {line_number}: the timestamp could be a time of day or have a decimal comma; \
             use a decimal point, or pass --trace-column"
        );
        ensure!(
            time_column.max(key_column.unwrap_or(0)) == 0 || row.len() == layout.first_row.len(),
            "line {line_number}: expected {} columns as in the first row, found {}",
            layout.first_row.len(),
            row.len()
        );
        ensure!(
            known_unit.is_some() || !timestamp.parse::<u64>().is_ok_and(|integer| integer >= 1_000_000),
            "line {line_number}: {timestamp} is not a Unix time, so its unit is unknown; specify it with --trace-unit"
        );
        let unscaled_time = parse_exact_seconds(&timestamp)
            .with_context(|| format!("line {line_number}: {timestamp:?} is not a valid timestamp"))?;
        let arrival_time = unscaled_time / units_per_second;
        ensure!(
            trace.arrival_times.last().is_none_or(|&previous_time| previous_time <= arrival_time),
            "line {line_number}: the timestamp decreases; sort the trace"
        );
        trace.arrival_times.push(arrival_time);
        if let Some(key_column) = key_column {
            let next_id = key_ids.len() as u64;
            trace.keys.push(*key_ids.entry(row[key_column]).or_insert(next_id));
        }
    }

    let first_time = trace.arrival_times.first().copied().unwrap_or_default();
    let speed = options.trace_speed.unwrap_or(1.0);
    for time in &mut trace.arrival_times {
        let scaled_time = Duration::try_from_secs_f64((*time - first_time).as_secs_f64() / speed);
        *time = scaled_time.with_context(|| format!("--trace-speed {speed:?} is too small"))?;
    }
    ensure!(trace.arrival_times.first() != trace.arrival_times.last(), TOO_FEW_TIMESTAMPS);
    if options.trace_unit.is_none() || options.trace_column.is_none() {
        let unit = TIME_UNITS.iter().find(|unit| unit.units_per_second == units_per_second);
        trace.warnings.push(format!(
            "column {} is read as {}; see --trace-column and --trace-unit",
            time_column + 1,
            unit.map_or("", |unit| unit.name)
        ));
    }
    if let Some(line_number) = first_skipped_line {
        trace.warnings.push(format!("lines without a timestamp are skipped: {skipped_count}, from line {line_number}"));
    }
    Ok(trace)
}

/// Parses the integer and fractional parts separately, because an `f64` resolves a Unix time only to about 250 ns.
fn parse_exact_seconds(text: &str) -> Option<Duration> {
    if text.contains(['e', 'E', '-']) {
        return Duration::try_from_secs_f64(text.parse().ok()?).ok();
    }
    let (integer_digits, fraction_digits) = text.split_once('.').unwrap_or((text, ""));
    let fraction = Duration::try_from_secs_f64(format!("0.{fraction_digits}0").parse().ok()?).ok()?;
    Duration::from_secs(format!("0{integer_digits}").parse().ok()?).checked_add(fraction)
}
