//! Attributes the largest gaps of a spinning thread to interrupts and context switches.
//!
//! The kernel exposes only cumulative counters for these events. The thread therefore reads the counters after each
//! large gap, and periodically in between, so that the difference includes few unrelated events.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::terminal::format_nanoseconds;

const LARGE_GAP_THRESHOLD: Duration = Duration::from_micros(10);
const MAX_LARGE_GAPS: usize = 10;
const MIN_READ_INTERVAL: Duration = Duration::from_millis(2);
/// The minimum ratio of spin time to the time that reading the counters takes, which is long on a large host.
const MIN_SPIN_TO_READ_RATIO: u32 = 10;
/// An upper bound on the time that cold caches add to a read of the counters. A slower read was interrupted.
const COLD_READ_MARGIN: Duration = Duration::from_micros(200);
const CONTEXT_SWITCH_EVENT: &str = "switches to another thread";

#[derive(Serialize)]
pub struct LargeGap {
    #[serde(rename = "at_s")]
    start_seconds: f64,
    pub length_ns: u64,
    /// The length of the period before the gap that `event_counts` also covers.
    window_ns: u64,
    #[serde(rename = "events")]
    event_counts: BTreeMap<String, u64>,
    /// False if `/proc/interrupts` is unavailable, as in some containers.
    has_interrupt_counts: bool,
}

impl fmt::Display for LargeGap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:.3} s, with ", format_nanoseconds(self.length_ns as f64), self.start_seconds)?;
        if !self.event_counts.is_empty() {
            let events = Vec::from_iter(self.event_counts.iter().map(|(name, count)| format!("{name} ({count})")));
            f.write_str(&events.join(", "))
        } else if self.has_interrupt_counts {
            f.write_str("no event that the kernel counts: the cause is a hypervisor or firmware")
        } else {
            f.write_str("no known cause: /proc/interrupts is unreadable")
        }
    }
}

/// Records the largest gaps on one CPU, each with the increments of the kernel's event counters.
pub struct GapTracker {
    cpu: usize,
    counters: BTreeMap<String, u64>,
    last_read_time: Instant,
    next_read_time: Instant,
    min_read_duration: Duration,
    /// Sorted by descending length.
    pub largest_gaps: Vec<LargeGap>,
}

impl GapTracker {
    pub fn new(cpu: usize) -> Self {
        let start_time = Instant::now();
        let counters = read_counters(cpu);
        let end_time = Instant::now();
        Self {
            cpu,
            counters,
            last_read_time: end_time,
            next_read_time: end_time,
            min_read_duration: end_time - start_time,
            largest_gaps: Vec::new(),
        }
    }

    pub fn is_read_due(&self, now: Instant) -> bool {
        now >= self.next_read_time
    }

    /// Records a `gap` that began `start_offset` after the start of the measurement, and ended at `now`. Returns the
    /// duration for which this call was itself interrupted.
    pub fn record_gap(&mut self, start_offset: Duration, gap: Duration, now: Instant) -> Duration {
        let length_ns = gap.as_nanos() as u64;
        let insert_index = self.largest_gaps.partition_point(|other| other.length_ns >= length_ns);
        let is_among_largest = gap >= LARGE_GAP_THRESHOLD && insert_index < MAX_LARGE_GAPS;
        if !is_among_largest && !self.is_read_due(now) {
            return Duration::ZERO;
        }
        let previous_counters = std::mem::replace(&mut self.counters, read_counters(self.cpu));
        if is_among_largest {
            let large_gap = LargeGap {
                start_seconds: start_offset.as_secs_f64(),
                length_ns,
                window_ns: (now - self.last_read_time).saturating_sub(gap).as_nanos() as u64,
                event_counts: compute_increments(&previous_counters, &self.counters),
                has_interrupt_counts: self.counters.keys().any(|name| name != CONTEXT_SWITCH_EVENT),
            };
            self.largest_gaps.insert(insert_index, large_gap);
            self.largest_gaps.truncate(MAX_LARGE_GAPS);
        }
        let read_duration = now.elapsed();
        self.min_read_duration = self.min_read_duration.min(read_duration);
        let read_interval = (self.min_read_duration * MIN_SPIN_TO_READ_RATIO).max(MIN_READ_INTERVAL);
        self.next_read_time = now + read_duration + read_interval;
        if read_duration > 4 * self.min_read_duration + COLD_READ_MARGIN {
            // The new counters may already include the cause of this interruption, so the next gap needs the old ones.
            self.counters = previous_counters;
            return read_duration - self.min_read_duration;
        }
        self.last_read_time = now + read_duration;
        Duration::ZERO
    }
}

/// Returns the increment of each counter that is higher in `current` than in `previous`.
fn compute_increments(previous: &BTreeMap<String, u64>, current: &BTreeMap<String, u64>) -> BTreeMap<String, u64> {
    let mut increments = BTreeMap::new();
    for (name, &count) in current {
        if let Some(&previous_count) = previous.get(name)
            && count > previous_count
        {
            increments.insert(name.clone(), count - previous_count);
        }
    }
    increments
}

/// Returns the interrupt counters of `cpu`, and the current thread's count of involuntary context switches.
fn read_counters(cpu: usize) -> BTreeMap<String, u64> {
    let read_text = |path| std::fs::read_to_string(path).unwrap_or_default();
    let status = read_text("/proc/thread-self/status");
    let switch_count =
        status.lines().find_map(|line| line.strip_prefix("nonvoluntary_ctxt_switches:")?.trim().parse().ok());
    let mut counters = parse_interrupt_counts(cpu, &read_text("/proc/interrupts"));
    if let Some(count) = switch_count {
        counters.insert(CONTEXT_SWITCH_EVENT.into(), count);
    }
    counters
}

/// Returns the counts of `cpu` in `table`, the contents of `/proc/interrupts`, which has one column per online CPU.
fn parse_interrupt_counts(cpu: usize, table: &str) -> BTreeMap<String, u64> {
    let mut lines = table.lines();
    let headers = Vec::from_iter(lines.next().unwrap_or_default().split_whitespace());
    let Some(column) = headers.iter().position(|header| *header == format!("CPU{cpu}")) else { return BTreeMap::new() };
    let parse_row = |line: &str| {
        let (label, remainder) = line.trim_start().split_once(':')?;
        let fields = Vec::from_iter(remainder.split_whitespace());
        let count = fields.get(column)?.parse().ok()?;
        let description = fields.get(headers.len()..)?;
        let device = description.last()?;
        let name = if label.parse::<u32>().is_ok() { format!("IRQ {label} {device}") } else { description.join(" ") };
        Some((name, count))
    };
    lines.filter_map(parse_row).collect()
}

#[test]
fn interrupt_column_is_selected_by_header_when_cpus_are_offline() {
    let table =
        "      CPU0  CPU4\n 27:  1  20  PCI-MSI 1-edge  eth0-rx\nLOC:  3  40  Local timer interrupts\nERR:  9\n";
    let expected = [("IRQ 27 eth0-rx".into(), 20), ("Local timer interrupts".into(), 40)];
    assert_eq!(parse_interrupt_counts(4, table), expected.into());
}

#[test]
fn interrupted_counter_read_is_reported_as_a_gap() {
    let mut tracker = GapTracker::new(0);
    tracker.min_read_duration = Duration::from_micros(50);
    // A `now` in the past simulates an interruption during the call.
    let delay = Duration::from_secs(1);
    let interrupted_duration = tracker.record_gap(Duration::ZERO, LARGE_GAP_THRESHOLD, Instant::now() - delay);
    assert!(interrupted_duration > delay / 2, "{interrupted_duration:?}");
    assert_eq!(tracker.largest_gaps.len(), 1);
}
