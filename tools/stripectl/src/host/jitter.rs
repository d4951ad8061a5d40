//! `stripectl jitter`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::json;
use striped_executor::hdrhistogram::Histogram;
use striped_executor::placement::pin_current_thread;

use super::gaps::{GapTracker, LargeGap};
use super::{CpuList, select_measured_cpus};
use crate::files;
use crate::logs::percentiles::{DEFAULT_PERCENTILES, Percentiles, make_header};
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{Output, Progress, escape_controls, format_nanoseconds, format_table, parse_duration};

/// A longer gap between two consecutive clock reads counts as an interruption.
const GAP_THRESHOLD: Duration = Duration::from_nanos(500);

/// Measure how often, and for how long, a spinning thread is interrupted on each CPU
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The CPUs to measure concurrently [default: this process's, and the isolated ones]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuList>,
    /// The duration of the measurement
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    duration: Duration,
    /// Write the result as JSON, for `stripectl plan --jitter`
    #[arg(long = "out", value_name = "FILE")]
    output_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
}

/// Whether a measurement also records the kernel events that coincide with its largest gaps.
#[derive(Clone, Copy)]
pub enum GapAttribution {
    Enabled,
    Disabled,
}

/// The interruptions of a spinning thread on one CPU.
pub struct Jitter {
    pub cpu: usize,
    gap_histogram: Histogram<u64>,
    largest_gaps: Vec<LargeGap>,
    /// The duration of the measurement, excluding the overhead of recording gaps.
    measured_ns: f64,
}

impl Jitter {
    /// Returns the fraction of the time during which an arriving task would wait longer than `delay_ns` for the CPU.
    pub fn compute_delayed_fraction(&self, delay_ns: u64) -> f64 {
        let excess_ns: f64 = self
            .gap_histogram
            .iter_recorded()
            .map(|bucket| bucket.value_iterated_to().saturating_sub(delay_ns) as f64 * bucket.count_at_value() as f64)
            .sum();
        (excess_ns / self.measured_ns).min(1.0)
    }

    /// Returns the fraction of the time during which the thread was interrupted.
    pub fn compute_stolen_fraction(&self) -> f64 {
        self.compute_delayed_fraction(0)
    }
}

fn measure_cpu(cpu: usize, duration: Duration, attribution: GapAttribution) -> anyhow::Result<Jitter> {
    pin_current_thread(cpu)?;
    let mut gap_histogram = Histogram::new_with_bounds(1, 1 << 40, 3)?;
    let mut tracker = match attribution {
        GapAttribution::Enabled => Some(GapTracker::new(cpu)),
        GapAttribution::Disabled => None,
    };
    let start_time = Instant::now();
    let mut previous_time = start_time;
    let mut overhead = Duration::ZERO;
    while previous_time - start_time < duration {
        let now = Instant::now();
        let gap = now - previous_time;
        let is_read_due = tracker.as_ref().is_some_and(|tracker| tracker.is_read_due(now));
        if gap > GAP_THRESHOLD || is_read_due {
            if gap > GAP_THRESHOLD {
                gap_histogram.saturating_record(gap.as_nanos() as u64);
            }
            let interrupted_duration = match &mut tracker {
                Some(tracker) => tracker.record_gap(previous_time - start_time, gap, now),
                None => Duration::ZERO,
            };
            // The recording overhead is excluded, but an interruption during the recording counts as the next gap.
            previous_time = Instant::now() - interrupted_duration;
            overhead += previous_time - now;
        } else {
            previous_time = now;
        }
    }
    let largest_gaps = tracker.map_or(Vec::new(), |tracker| tracker.largest_gaps);
    let measured_ns = (previous_time - start_time - overhead).as_nanos().max(1) as f64;
    Ok(Jitter { cpu, gap_histogram, largest_gaps, measured_ns })
}

/// Spins on all `cpus` concurrently for `duration`, and returns the jitter of each.
pub fn measure_jitter(cpus: &[usize], duration: Duration, attribution: GapAttribution) -> anyhow::Result<Vec<Jitter>> {
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for &cpu in cpus {
            threads.push(scope.spawn(move || measure_cpu(cpu, duration, attribution)));
        }
        // Progress is updated only once per second, because each update interrupts one of the threads.
        let progress = Progress::new("spinning", duration.as_secs());
        for _ in 0..duration.as_secs() {
            std::thread::sleep(Duration::from_secs(1));
            progress.advance(1);
        }
        threads.into_iter().map(|thread| thread.join().expect("`measure_cpu` does not panic")).collect()
    })
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    ensure!(!options.duration.is_zero(), "--duration must be greater than zero");
    options.overwrite.check_outputs(&[(&options.output_path, OutputFormat::Jitter)], [])?;
    let cpus = select_measured_cpus(options.cpus.as_ref())?;
    let results = measure_jitter(&cpus, options.duration, GapAttribution::Enabled)?;
    let mut rows = vec![make_header(&["CPU", "stolen time", "per second"], &DEFAULT_PERCENTILES)];
    let mut json_cpus = Vec::new();
    let mut largest_gaps = Vec::new();
    for jitter in &results {
        let gaps_per_second = jitter.gap_histogram.len() as f64 * 1e9 / jitter.measured_ns;
        let gap_percentiles = Percentiles::from_histogram(&jitter.gap_histogram);
        let stolen_fraction = jitter.compute_stolen_fraction();
        let mut row =
            vec![jitter.cpu.to_string(), format!("{:.4}%", stolen_fraction * 100.0), format!("{gaps_per_second:.0}")];
        row.extend(gap_percentiles.format_cells(format_nanoseconds));
        rows.push(row);
        json_cpus.push(json!({
            "cpu": jitter.cpu,
            "stolen_share": stolen_fraction,
            "per_second": gaps_per_second,
            "length_ns": gap_percentiles,
            "largest": jitter.largest_gaps,
        }));
        largest_gaps.extend(jitter.largest_gaps.iter().map(|gap| (jitter.cpu, gap)));
    }
    largest_gaps.sort_by_key(|(_, gap)| std::cmp::Reverse(gap.length_ns));
    let mut text = format!("Interruptions of over {GAP_THRESHOLD:?}, and their lengths\n{}\n", format_table(&rows));
    for (cpu, gap) in largest_gaps.iter().take(10) {
        text += &format!("CPU {cpu}: {}\n", escape_controls(&gap.to_string()));
    }
    let output = Output::new(text, json!({ "format": 1, "cpus": json_cpus }))?;
    if let Some(path) = &options.output_path {
        files::write_file(path, format!("{:#}\n", output.json))?;
    }
    Ok(output)
}

/// Returns the stolen fraction of each CPU in the file at `path`, which `stripectl jitter --out` wrote.
pub fn read_stolen_fractions(path: &Path) -> anyhow::Result<BTreeMap<usize, f64>> {
    #[derive(Deserialize)]
    struct JitterFile {
        cpus: Vec<CpuEntry>,
    }
    #[derive(Deserialize)]
    struct CpuEntry {
        cpu: usize,
        #[serde(rename = "stolen_share")]
        stolen_fraction: f64,
    }
    let file: JitterFile = serde_json::from_str(&files::read_text(path, 16)?)
        .with_context(|| format!("{} is not a result of `stripectl jitter`", path.display()))?;
    Ok(file.cpus.into_iter().map(|entry| (entry.cpu, entry.stolen_fraction)).collect())
}
