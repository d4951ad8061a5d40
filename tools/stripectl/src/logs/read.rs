//! Reads interval logs and `.hgrm` files. Logs are read line by line, merged by tag and filtered by time, as in
//! HdrHistogram's log processor.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::decode::{Decoder, Precision};
use super::hgrm;
use super::intervals_csv::IntervalsCsv;
use super::percentiles::{DEFAULT_PERCENTILES, parse_percentile};
use super::series::{Point, Series};
use super::unit::{Unit, UnitHints, infer_units_per_second};
use crate::files;
use crate::terminal::{Progress, parse_quantity};

const MAX_LINE_BYTES: u64 = 8 << 20;
const MAX_TAGS: usize = 256;
const MAX_TAG_BYTES: usize = 1024;
/// The limit on the buckets of all tags together, which corresponds to 1 GiB.
const MAX_BUCKETS: usize = 1 << 27;
/// The length of the file prefix that is searched for an `.hgrm` header. Other output may precede the header.
const PREFIX_BYTES: u64 = 1 << 16;
const HGRM_PRECISION: Precision = Precision { significant_digits: 4, lowest_discernible: 1 };
/// In a log without a base time, timestamps are relative if the first precedes the start time by more than this.
const YEAR_SECONDS: f64 = 365.0 * 24.0 * 3600.0;
/// The number of directory levels that are searched for logs, which covers `DIR/run-N/latency.hlog`.
const MAX_SEARCH_DEPTH: u8 = 2;

#[derive(clap::Args, Clone, Default)]
pub struct ReadOptions {
    /// Include only intervals that start at least this many seconds after the start of their log
    #[arg(long = "from", value_name = "S", value_parser = parse_seconds)]
    pub from_seconds: Option<f64>,
    /// Include only intervals that start at most this many seconds after the start of their log
    #[arg(long = "to", value_name = "S", value_parser = parse_seconds)]
    pub to_seconds: Option<f64>,
    /// Skip malformed lines with a warning, instead of failing at the first
    #[arg(long = "skip-damaged")]
    pub skip_malformed: bool,
    /// Include only this tag; "" selects untagged intervals
    #[arg(long)]
    pub tag: Option<String>,
    /// Nanoseconds per unit of the values, for files that state no unit [default: values are shown with no unit]
    #[arg(long, value_name = "NS", value_parser = parse_quantity)]
    pub unit_ns: Option<f64>,
    /// The percentiles to report, such as 50,99,99.9 [default: from 50 to 99.999]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_percentile)]
    percentiles: Vec<f64>,
}

impl ReadOptions {
    pub fn has_explicit_percentiles(&self) -> bool {
        !self.percentiles.is_empty()
    }

    /// Returns the requested or default percentiles in ascending order, without duplicates.
    pub fn resolve_percentiles(&self) -> Vec<f64> {
        let mut percentiles =
            if self.percentiles.is_empty() { DEFAULT_PERCENTILES.into() } else { self.percentiles.clone() };
        percentiles.sort_by(f64::total_cmp);
        percentiles.dedup();
        percentiles
    }

    fn is_outside_time_range(&self, seconds: f64) -> bool {
        self.from_seconds.is_some_and(|from| seconds < from) || self.to_seconds.is_some_and(|to| seconds > to)
    }
}

fn parse_seconds(text: &str) -> anyhow::Result<f64> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds.is_finite() => Ok(seconds),
        _ => bail!("{:?} is not a number of seconds", truncate_text(text)),
    }
}

/// Parses a timestamp into seconds. Some writers use Unix time in a smaller unit.
fn parse_timestamp(text: &str) -> anyhow::Result<f64> {
    let timestamp = parse_seconds(text)?;
    Ok(timestamp / infer_units_per_second(timestamp).map_or(1.0, f64::from))
}

/// Truncates `text` for use in an error message.
fn truncate_text(text: &str) -> String {
    text.chars().take(40).collect()
}

#[derive(Default)]
pub struct Logs {
    /// The series of each tag. Untagged intervals have the key `""`.
    pub tags: BTreeMap<String, Series>,
    pub warnings: Vec<String>,
}

impl Logs {
    fn get_or_insert_series(&mut self, tag: &str, precision: Precision) -> anyhow::Result<&mut Series> {
        if !self.tags.contains_key(tag) {
            ensure!(
                self.tags.len() < MAX_TAGS && tag.len() <= MAX_TAG_BYTES,
                "the input exceeds the limit of {MAX_TAGS} tags, or of {MAX_TAG_BYTES} bytes per tag"
            );
            self.tags.insert(tag.to_owned(), Series::new(precision)?);
        }
        // Histograms with up to three significant digits cannot reach `MAX_BUCKETS`.
        if self.tags[tag].merged.sigfig() > 3 {
            let bucket_count: usize = self.tags.values().map(|series| series.merged.distinct_values()).sum();
            ensure!(
                bucket_count < MAX_BUCKETS,
                "the histograms of all tags exceed 1 GiB at this precision; select one tag with --tag"
            );
        }
        Ok(self.tags.get_mut(tag).expect("the tag was inserted above"))
    }
}

/// The start time and base time of a log, in seconds since the Unix epoch. They come from its header, or else from its
/// first interval.
#[derive(Default)]
struct TimeOrigin {
    start_time: Option<f64>,
    base_time: Option<f64>,
}

pub struct LogReader<'a> {
    options: &'a ReadOptions,
    percentiles: Vec<f64>,
    decoder: Decoder,
    csv: Option<IntervalsCsv>,
    logs: Logs,
    /// The tags that `--tag` has excluded.
    excluded_tags: BTreeSet<String>,
    // The remaining fields describe the current file.
    file_name: String,
    time_origin: TimeOrigin,
    unit_hints: UnitHints,
}

pub fn read_log_file(path: &Path, options: &ReadOptions) -> anyhow::Result<Logs> {
    LogReader::new(options, None)?.merge_files(&[path.into()])
}

impl<'a> LogReader<'a> {
    /// Creates a reader. If `csv_path` is given, each selected interval is also written to that file.
    pub fn new(options: &'a ReadOptions, csv_path: Option<&Path>) -> anyhow::Result<Self> {
        if let (Some(from), Some(to)) = (options.from_seconds, options.to_seconds) {
            ensure!(from <= to, "--from ({from}) is later than --to ({to})");
        }
        let percentiles = options.resolve_percentiles();
        let csv = csv_path.map(|path| IntervalsCsv::create(path, &percentiles)).transpose()?;
        Ok(Self {
            options,
            percentiles,
            decoder: Decoder::new(),
            csv,
            logs: Logs::default(),
            excluded_tags: BTreeSet::new(),
            file_name: String::new(),
            time_origin: TimeOrigin::default(),
            unit_hints: UnitHints::default(),
        })
    }

    pub fn flush_csv(&mut self) -> anyhow::Result<()> {
        self.csv.as_mut().map_or(Ok(()), IntervalsCsv::flush)
    }

    /// Reads `paths`, and merges their intervals by tag. Fails if their units differ, or if no interval is selected.
    pub fn merge_files(&mut self, paths: &[PathBuf]) -> anyhow::Result<Logs> {
        let mut first_file = None;
        for path in paths {
            let unit = self.read_file(path)?;
            let (first_path, first_unit) = *first_file.get_or_insert((path, unit));
            ensure!(
                unit == first_unit,
                "the values of {} are {}, and those of {} are {}; show them separately with --overlay, \
                 or specify a missing unit with --unit-ns",
                first_path.display(),
                first_unit.describe_values(),
                self.file_name,
                unit.describe_values()
            );
            for series in self.logs.tags.values_mut() {
                series.unit = unit;
            }
        }
        let excluded_tags = Vec::from_iter(std::mem::take(&mut self.excluded_tags));
        if !self.logs.tags.is_empty() {
            return Ok(std::mem::take(&mut self.logs));
        }
        match &self.options.tag {
            Some(tag) if !excluded_tags.is_empty() => bail!("there is no tag {tag:?}; the tags are {excluded_tags:?}"),
            _ => bail!("no interval starts between --from and --to"),
        }
    }

    fn add_warning(&mut self, warning: &str) {
        self.logs.warnings.push(format!("{}: {warning}", self.file_name));
    }

    /// Adds the contents of `path` to `self.logs`, and returns the unit of the added values.
    fn read_file(&mut self, path: &Path) -> anyhow::Result<Unit> {
        self.file_name = path.display().to_string();
        self.time_origin = TimeOrigin::default();
        self.unit_hints = UnitHints::default();

        let describe_failure = || format!("cannot read {}", path.display());
        let mut input = files::open_input(path)?;
        let mut buffer = Vec::new();
        input.by_ref().take(PREFIX_BYTES).read_to_end(&mut buffer).with_context(describe_failure)?;
        let prefix = String::from_utf8_lossy(&buffer);
        files::check_line_endings(&prefix).with_context(|| self.file_name.clone())?;
        if prefix.lines().any(hgrm::is_header) {
            input.take(MAX_LINE_BYTES).read_to_end(&mut buffer).with_context(describe_failure)?;
            return self.read_hgrm(&String::from_utf8_lossy(&buffer), path).with_context(|| self.file_name.clone());
        }

        self.read_interval_log(buffer.chain(input), path.metadata().map_or(0, |metadata| metadata.len()))?;
        let (unit_ns, warning) = self.unit_hints.resolve_ns(self.options.unit_ns);
        if let Some(warning) = warning {
            self.add_warning(warning);
        }
        Ok(unit_ns.map_or(Unit::Unknown { multiplier: 1.0 }, |ns| Unit::Known { ns }))
    }

    fn read_hgrm(&mut self, text: &str, path: &Path) -> anyhow::Result<Unit> {
        ensure!(
            self.options.from_seconds.is_none() && self.options.to_seconds.is_none(),
            "an .hgrm file has no timestamps, so --from and --to do not apply"
        );
        let mut warnings = Vec::new();
        let (unit, buckets) = hgrm::parse_distribution(text, path, self.options.unit_ns, &mut warnings)?;
        for warning in &warnings {
            self.add_warning(warning);
        }
        let tag = self.options.tag.as_deref().unwrap_or_default();
        self.logs.get_or_insert_series(tag, HGRM_PRECISION)?.merge_buckets(&buckets, &[])?;
        Ok(unit)
    }

    fn read_interval_log(&mut self, input: impl Read, file_bytes: u64) -> anyhow::Result<()> {
        let mut input = BufReader::with_capacity(1 << 18, input);
        let file_name = self.file_name.clone();
        let progress = Progress::new("reading", file_bytes);
        let mut line = Vec::new();
        let mut interval_count = 0_u64;
        let mut skipped_count = 0_u64;
        let mut first_error = None;
        let mut unreported_bytes = 0;
        for line_number in 1_u64.. {
            line.clear();
            let line_bytes = input
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .with_context(|| format!("cannot read {file_name}"))? as u64;
            if line_bytes == 0 {
                break;
            }
            ensure!(
                line_bytes < MAX_LINE_BYTES,
                "{file_name}, line {line_number}: the line exceeds the limit of {} MiB",
                MAX_LINE_BYTES >> 20
            );
            unreported_bytes += line_bytes;
            if unreported_bytes >= 1 << 20 {
                progress.advance(unreported_bytes);
                unreported_bytes = 0;
            }
            // On valid input, `from_utf8` is several times faster than `from_utf8_lossy`.
            let text = str::from_utf8(&line).map_or_else(|_| String::from_utf8_lossy(&line), Into::into);
            match self.process_line(text.trim()) {
                Ok(is_interval) => interval_count += u64::from(is_interval),
                Err(_) if !line.ends_with(b"\n") && interval_count > 0 => self.add_warning(&format!(
                    "the last line, {line_number}, is truncated; \
                     the {interval_count} complete intervals before it were read"
                )),
                Err(error) if self.options.skip_malformed => {
                    skipped_count += 1;
                    first_error.get_or_insert(format!("line {line_number}: {error:#}"));
                }
                Err(error) => return Err(error.context(format!("{file_name}, line {line_number}"))),
            }
        }
        ensure!(
            interval_count > 0,
            "{file_name} has no interval{}",
            first_error.map_or(String::new(), |error| format!("; {error}"))
        );
        if let Some(error) = first_error {
            self.add_warning(&format!("{skipped_count} malformed lines were skipped, the first at {error}"));
        }
        Ok(())
    }

    /// Parses `line`, and records it if it is selected. Returns whether it is an interval, selected or not.
    fn process_line(&mut self, line: &str) -> anyhow::Result<bool> {
        let TimeOrigin { start_time, base_time } = &mut self.time_origin;
        for (prefix, time) in [("#[StartTime:", &mut *start_time), ("#[BaseTime:", &mut *base_time)] {
            if let Some(remainder) = line.strip_prefix(prefix) {
                let is_delimiter = |character: char| character.is_whitespace() || character == ']';
                *time = Some(parse_timestamp(remainder.trim_start().split(is_delimiter).next().unwrap_or(""))?);
            }
        }
        if line.is_empty() || line.starts_with('#') || line.trim_start_matches('"').starts_with("StartTimestamp") {
            self.unit_hints.record_comment(line);
            return Ok(false);
        }

        let (tag, fields) = line.strip_prefix("Tag=").and_then(|tagged| tagged.split_once(',')).unwrap_or(("", line));
        let mut fields = fields.split(',');
        let [Some(start), Some(length), Some(max), Some(histogram), None] = std::array::from_fn(|_| fields.next())
        else {
            bail!("{:?} is not `[Tag=NAME,]START,LENGTH,MAX,HISTOGRAM`", truncate_text(line));
        };
        let timestamp = parse_timestamp(start)?;
        // The length is validated, but not used.
        parse_seconds(length)?;
        let start_time = *start_time.get_or_insert(timestamp);
        let is_relative = timestamp < start_time - YEAR_SECONDS;
        let base_time = *base_time.get_or_insert(if is_relative { start_time } else { 0.0 });
        let start_seconds = timestamp + base_time - start_time;
        if self.options.is_outside_time_range(start_seconds) {
            return Ok(true);
        }
        if self.options.tag.as_ref().is_some_and(|requested_tag| requested_tag != tag) {
            if self.excluded_tags.len() < MAX_TAGS {
                self.excluded_tags.insert(truncate_text(tag));
            }
            return Ok(true);
        }

        let (precision, buckets) = self.decoder.decode_histogram(histogram.trim())?;
        let series = self.logs.get_or_insert_series(tag, precision)?;
        let point = Point { start_seconds, percentiles: series.merge_buckets(buckets, &self.percentiles)? };
        self.unit_hints.record_interval(max, point.percentiles.max);
        if let Some(csv) = &mut self.csv {
            csv.write_interval(&self.file_name, tag, &point)?;
        }
        series.add_point(point);
        Ok(true)
    }
}

/// Returns `path` itself if it is a file, and otherwise the logs in that directory and its direct subdirectories.
pub fn find_log_files(path: &Path) -> Vec<PathBuf> {
    find_log_files_to_depth(path, MAX_SEARCH_DEPTH)
}

fn find_log_files_to_depth(path: &Path, depth: u8) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(path) else { return vec![path.to_owned()] };
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    paths.retain(|path| {
        if path.is_dir() {
            depth > 1
        } else {
            [".hlog", ".hlog.gz"].iter().any(|extension| path.to_string_lossy().ends_with(extension))
        }
    });
    paths.sort();
    paths.iter().flat_map(|path| find_log_files_to_depth(path, depth - 1)).collect()
}
