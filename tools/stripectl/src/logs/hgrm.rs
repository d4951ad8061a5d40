//! Formats and parses percentile distributions in the `.hgrm` format, which HdrHistogram's plotter reads.

use std::path::Path;

use anyhow::{Context, ensure};
use striped_executor::hdrhistogram::Histogram;

use super::bench_summary;
use super::decode::Bucket;
use super::unit::{Unit, UnitHints, format_unit_comment};

/// The number of rows for each halving of the distance to percentile 100.
const TICKS_PER_HALF_DISTANCE: f64 = 5.0;
/// Preserves six decimals of values that have no known unit.
const FRACTION_MULTIPLIER: f64 = 1e6;

/// Formats `histogram` with its values divided by `scale`. If `unit` is known, the last line states the resulting unit.
pub fn format_distribution(histogram: &Histogram<u64>, unit: Unit, scale: f64) -> String {
    match unit {
        Unit::Known { ns } => format_table(histogram, scale) + &format_unit_comment(ns * scale),
        Unit::Unknown { multiplier } => format_table(histogram, multiplier * scale),
    }
}

fn format_table(histogram: &Histogram<u64>, scale: f64) -> String {
    let mut text = format!("{:>12} {:>14} {:>10} {:>14}\n\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)");
    let digits = usize::from(histogram.sigfig());
    let sample_count = histogram.len();
    // This loop reproduces the arithmetic of the reference implementation, in percent. The crate's quantile iterator
    // rounds differently, so its rows can differ by one sample.
    let mut cumulative_count = 0;
    let mut percentile = 0.0;
    for bucket in histogram.iter_recorded() {
        cumulative_count += bucket.count_at_value();
        let value = bucket.value_iterated_to() as f64 / scale;
        while 100.0 * cumulative_count as f64 / sample_count as f64 >= percentile {
            let quantile = percentile / 100.0;
            let inverse = 1.0 / (1.0 - quantile);
            // `next_up` matches Java, which rounds a tie in the last digit up.
            text += &format!("{value:12.digits$} {:2.12} {cumulative_count:10} {inverse:14.2}\n", quantile.next_up());
            let halving_count = ((100.0 / (100.0 - percentile)).ln() / 2_f64.ln()) as i32;
            let next_percentile = percentile + 100.0 / (TICKS_PER_HALF_DISTANCE * 2_f64.powi(halving_count + 1));
            // With a very large sample count, the increment falls below the precision of an `f64`.
            let has_next_row = next_percentile > percentile && cumulative_count < sample_count;
            percentile = if has_next_row { next_percentile } else { f64::INFINITY };
        }
        if cumulative_count == sample_count {
            text += &format!("{value:12.digits$} {:2.12} {cumulative_count:10}\n", 1.0);
        }
    }
    text += &format!(
        "#[Mean    = {:12.digits$}, StdDeviation   = {:12.digits$}]\n",
        histogram.mean() / scale,
        histogram.stdev() / scale
    );
    let max = histogram.max() as f64 / scale;
    text += &format!("#[Max     = {max:12.digits$}, Total count    = {sample_count:12}]\n");
    let sub_bucket_count = (2 * 10_u32.pow(histogram.sigfig().into())).next_power_of_two();
    text + &format!("#[Buckets = {:12}, SubBuckets     = {sub_bucket_count:12}]\n", histogram.buckets())
}

/// Whether `line` is the header row of a distribution.
pub fn is_header(line: &str) -> bool {
    line.trim_start_matches([' ', '\t', '"']).starts_with("Value") && line.contains("TotalCount")
}

struct Row {
    value: f64,
    cumulative_count: u64,
    is_last: bool,
}

/// Returns `None` if `line` is not `VALUE PERCENTILE COUNT [INVERSE]`.
fn parse_row(line: &str) -> Option<Row> {
    // Java uses the decimal separator of its locale, and also has a comma-separated format.
    let normalized = if line.contains([' ', '\t']) { line.replace(',', ".") } else { line.replace(',', " ") };
    let mut cells = normalized.split_whitespace();
    let value: f64 = cells.next()?.parse().ok()?;
    let quantile: f64 = cells.next()?.parse().ok()?;
    let cumulative_count = cells.next()?.parse().ok()?;
    // wrk2 rounds the quantile of several final rows to 1.000000, but only the last row has no finite inverse.
    let has_finite_inverse = cells.next().is_some_and(|inverse| inverse.parse().is_ok_and(f64::is_finite));
    let is_last = quantile >= 1.0 && !has_finite_inverse;
    (0.0..1e18).contains(&value).then_some(Row { value, cumulative_count, is_last })
}

/// Parses the first distribution in `text`, the contents of the file at `path`. All samples of a row get that row's
/// value, in nanoseconds if the unit is known.
pub fn parse_distribution(
    text: &str,
    path: &Path,
    default_unit_ns: Option<f64>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<(Unit, Vec<Bucket>)> {
    let mut lines = (1..).zip(text.lines().map(str::trim)).skip_while(|(_, line)| !is_header(line)).skip(1);
    let mut value_counts = Vec::new();
    let mut sample_count = 0;
    let mut max_value = 0.0;
    loop {
        let (line_number, line) = lines
            .next()
            .filter(|(_, line)| !line.starts_with('#'))
            .context("the distribution is truncated before the row for percentile 1.0")?;
        if line.is_empty() {
            continue;
        }
        let row = parse_row(line).with_context(|| format!("line {line_number} is not `VALUE PERCENTILE COUNT`"))?;
        ensure!(
            row.cumulative_count >= sample_count && row.value >= max_value,
            "line {line_number}: the value or the count is lower than in the previous row"
        );
        value_counts.push((row.value, row.cumulative_count - sample_count));
        sample_count = row.cumulative_count;
        max_value = row.value;
        if row.is_last {
            break;
        }
    }

    let mut hints = UnitHints::default();
    for line in text.lines().take_while(|line| !is_header(line)) {
        hints.record_comment(line);
    }
    for (_, line) in lines {
        if is_header(line) {
            warnings.push("the file has several distributions; only the first is read".into());
            break;
        }
        hints.record_comment(line);
    }
    if text.contains("Detailed Percentile spectrum") {
        // This heading identifies wrk2, which prints milliseconds.
        hints.stated_ns = Some(1e6);
    } else if hints.stated_ns.is_none() && bench_summary::has_matching_distribution(path, sample_count, max_value) {
        hints.stated_ns = Some(1.0);
    }
    let (unit_ns, warning) = hints.resolve_ns(default_unit_ns);
    if let Some(warning) = warning {
        warnings.push(warning.to_owned());
    }
    let (unit, multiplier) = match unit_ns {
        Some(ns) => (Unit::NANOSECOND, ns),
        None if value_counts.iter().all(|(value, _)| value.fract() == 0.0) => (Unit::Unknown { multiplier: 1.0 }, 1.0),
        None => (Unit::Unknown { multiplier: FRACTION_MULTIPLIER }, FRACTION_MULTIPLIER),
    };
    let buckets = value_counts
        .into_iter()
        .filter(|&(_, count)| count > 0)
        .map(|(value, count)| Bucket { lower_bound: (value * multiplier).round() as u64, count });
    Ok((unit, buckets.collect()))
}
