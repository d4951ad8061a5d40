//! The workload that the cases share, and the functions that time it.

use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use striped_peers::{Job, Sender};

use crate::rounds::{Metrics, compute_median, compute_trimmed_mean};

pub const LATENCY_SAMPLE_COUNT: usize = 4000;
/// The mean interval between sends in a latency measurement.
pub const SEND_INTERVAL_NS: f64 = 2000.0;

// Accesses are Relaxed, except to `IS_FINISHED`: one worker writes these, and the sender reads them only after it has
// acquired `IS_FINISHED`.
static SUM: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));
static IS_FINISHED: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));
static LATENCY_TICKS: CachePadded<[AtomicU64; LATENCY_SAMPLE_COUNT + 1]> =
    CachePadded::new([const { AtomicU64::new(0) }; _]);

/// Reads the lowest-overhead clock available. The processor may do so before the preceding instructions have completed.
#[inline(always)]
#[allow(unsafe_code)]
pub fn read_unordered_ticks() -> u64 {
    // SAFETY: every x86-64 processor supports `rdtsc`.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        EPOCH.elapsed().as_nanos() as u64 + 1
    }
}

/// Reads the same clock after all preceding instructions have completed.
#[inline(always)]
#[allow(unsafe_code)]
pub fn read_ticks() -> u64 {
    // SAFETY: every x86-64 processor supports `lfence`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    read_unordered_ticks()
}

pub static TICKS_PER_NS: LazyLock<f64> = LazyLock::new(|| {
    let start = Instant::now();
    let start_ticks = read_ticks();
    std::thread::sleep(Duration::from_millis(100));
    (read_ticks() - start_ticks) as f64 / start.elapsed().as_nanos() as f64
});

/// A 24-byte job that adds its `index` to `SUM`, and records its latency unless `sent_at_ticks` is zero. The job that
/// brings `SUM` to `final_sum` sets `IS_FINISHED`. This may be any job, because some peers do not preserve order.
#[derive(Clone, Copy, Default)]
pub struct SumJob {
    sent_at_ticks: u64,
    /// Starts at 1.
    pub index: u64,
    final_sum: u64,
}

impl SumJob {
    /// A job that runs the same code as a timed one, and changes no result.
    pub const NO_OP: Self = Self { sent_at_ticks: 1, index: 0, final_sum: u64::MAX };

    pub fn into_words(self) -> [u64; 3] {
        [self.sent_at_ticks, self.index, self.final_sum]
    }

    pub fn from_words([sent_at_ticks, index, final_sum]: [u64; 3]) -> Self {
        Self { sent_at_ticks, index, final_sum }
    }

    pub fn new_untimed(index: u64, final_sum: u64) -> Self {
        Self { sent_at_ticks: 0, index, final_sum }
    }
}

impl Job for SumJob {
    #[inline(always)]
    fn run(&self) {
        if self.sent_at_ticks != 0 {
            LATENCY_TICKS[self.index as usize].store(read_ticks().saturating_sub(self.sent_at_ticks), Relaxed);
        }
        let sum = SUM.load(Relaxed) + self.index;
        if sum == self.final_sum {
            SUM.store(0, Relaxed);
            // Release: pairs with the Acquire in `wait_for_last_job`.
            IS_FINISHED.store(1, Release);
        } else {
            SUM.store(sum, Relaxed);
        }
    }
}

/// Records the completion of a job that has no index, by decrementing `SUM`. `time_counted_jobs` initialises `SUM`
/// to the job count.
#[inline(always)]
pub fn count_completed_job() {
    let remaining_count = SUM.load(Relaxed) - 1;
    SUM.store(remaining_count, Relaxed);
    if remaining_count == 0 {
        // Release: pairs with the Acquire in `wait_for_last_job`.
        IS_FINISHED.store(1, Release);
    }
}

/// Sends `job_count` jobs that call `count_completed_job`, and returns the nanoseconds until the last has run.
#[inline(always)]
pub fn time_counted_jobs(job_count: u64, send_job: impl FnMut(u64)) -> f64 {
    SUM.store(job_count, Relaxed);
    let start_ticks = read_ticks();
    (0..job_count).for_each(send_job);
    wait_for_last_job();
    (read_ticks() - start_ticks) as f64 / *TICKS_PER_NS
}

/// Returns the rate, in millions per second, of `job_count` jobs that call `count_completed_job`. The same number of
/// jobs is sent first as a warm-up.
pub fn measure_counted_rate(job_count: u64, mut send_job: impl FnMut(u64)) -> f64 {
    let [_warm_up_ns, duration_ns] = [(); 2].map(|()| time_counted_jobs(job_count, &mut send_job));
    job_count as f64 / duration_ns * 1e3
}

/// Calls `send_job`, which must send one job that calls `count_completed_job`, and yields until that job has run.
pub fn send_and_yield_until_complete(send_job: impl FnOnce()) {
    SUM.store(1, Relaxed);
    send_job();
    // Relaxed: `wait_for_last_job` performs the Acquire load.
    while IS_FINISHED.load(Relaxed) == 0 {
        std::thread::yield_now();
    }
    wait_for_last_job();
}

/// Returns the sum of the indexes from 1 to `job_count`.
pub fn compute_final_sum(job_count: u64) -> u64 {
    black_box(job_count * (job_count + 1) / 2)
}

pub fn wait_for_last_job() {
    // Acquire: pairs with the Release in `SumJob::run` and in `count_completed_job`.
    assert!((0..1_u64 << 36).any(|_| IS_FINISHED.load(Acquire) == 1), "a job was lost or ran twice");
    IS_FINISHED.store(0, Relaxed);
}

pub fn spin_for_ns(duration_ns: f64) {
    let deadline_ticks = read_ticks() + (duration_ns * *TICKS_PER_NS) as u64;
    while read_ticks() < deadline_ticks {}
}

/// Sends `job_count` jobs in batches of `batch_size`, and returns the nanoseconds until the last job has run.
#[inline(never)]
fn time_jobs(sender: &mut impl Sender<SumJob>, job_count: u64, batch_size: u32) -> f64 {
    let final_sum = compute_final_sum(job_count);
    let start_ticks = read_ticks();
    if batch_size == 1 {
        for index in 1..job_count + 1 {
            sender.send(SumJob::new_untimed(index, final_sum));
        }
    } else {
        for first_index in (1..job_count + 1).step_by(batch_size as usize) {
            let jobs = (0..batch_size).map(|offset| SumJob::new_untimed(first_index + u64::from(offset), final_sum));
            sender.send_all(jobs);
        }
    }
    wait_for_last_job();
    (read_ticks() - start_ticks) as f64 / *TICKS_PER_NS
}

/// Returns the rate in millions of jobs per second, measured over about 10 ms after a warm-up.
pub fn measure_rate(sender: &mut impl Sender<SumJob>, batch_size: u32) -> f64 {
    time_jobs(sender, 8192, batch_size);
    let ns_per_job = time_jobs(sender, 32768, batch_size) / 32768.0;
    let job_count = ((10e6 / ns_per_job) as u64).max(32768).next_multiple_of(batch_size.into());
    job_count as f64 / time_jobs(sender, job_count, batch_size) * 1e3
}

/// Returns the median nanoseconds from the first send of a burst of `job_count` jobs to the end of its last job.
pub fn measure_burst_ns(sender: &mut impl Sender<SumJob>, job_count: u64) -> f64 {
    let durations_ns = (0..200).map(|_| {
        spin_for_ns(3000.0);
        time_jobs(sender, job_count, 1)
    });
    compute_median(durations_ns.collect()).expect("`durations_ns` is not empty")
}

/// One sample of each duration for each job.
pub struct LatencySamples {
    /// The time from the start of the send call until the job runs.
    pub one_way_ns: Vec<f64>,
    /// The duration of the send call.
    pub submit_ns: Vec<f64>,
}

/// Sends `sample_count` timed jobs. Before each, it calls `wait_before_send` with the job's zero-based index.
pub fn measure_latencies<S: Sender<SumJob>>(
    sender: &mut S,
    sample_count: usize,
    mut wait_before_send: impl FnMut(&mut S, usize),
) -> LatencySamples {
    let mut submit_ticks = Vec::with_capacity(sample_count);
    let final_sum = compute_final_sum(sample_count as u64);
    for index in 1..=sample_count as u64 {
        wait_before_send(sender, submit_ticks.len());
        let sent_at_ticks = read_ticks();
        sender.send(SumJob { sent_at_ticks, index, final_sum });
        submit_ticks.push(read_ticks() - sent_at_ticks);
    }
    wait_for_last_job();
    let convert_to_ns = |ticks: u64| ticks as f64 / *TICKS_PER_NS;
    LatencySamples {
        one_way_ns: LATENCY_TICKS[1..=sample_count].iter().map(|ticks| convert_to_ns(ticks.load(Relaxed))).collect(),
        submit_ns: submit_ticks.into_iter().map(convert_to_ns).collect(),
    }
}

/// Sends `sample_count` timed jobs about `gap_ns` apart, and returns the samples in ascending order.
fn measure_paced_latencies(sender: &mut impl Sender<SumJob>, sample_count: usize, gap_ns: f64) -> LatencySamples {
    let mut jitter_rng = fastrand::Rng::with_seed(1);
    let mut samples =
        measure_latencies(sender, sample_count, |_, _| spin_for_ns(gap_ns * (0.9 + 0.2 * jitter_rng.f64())));
    samples.one_way_ns.sort_by(f64::total_cmp);
    samples.submit_ns.sort_by(f64::total_cmp);
    samples
}

/// Returns the trimmed mean of the one-way latencies of `sample_count` jobs that are sent about `gap_ns` apart.
pub fn measure_mid_latency_ns(sender: &mut impl Sender<SumJob>, sample_count: usize, gap_ns: f64) -> f64 {
    compute_trimmed_mean(&measure_paced_latencies(sender, sample_count, gap_ns).one_way_ns)
}

/// Returns the metrics of the headline suite for `sender`: its rate, latencies and burst durations.
pub fn measure_sender(mut sender: impl Sender<SumJob>) -> Metrics {
    let rate = measure_rate(&mut sender, 1);
    let LatencySamples { one_way_ns, submit_ns } =
        measure_paced_latencies(&mut sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS);
    vec![
        ("M tasks/s", rate),
        ("mid ns", compute_trimmed_mean(&one_way_ns)),
        ("p99 ns", one_way_ns[LATENCY_SAMPLE_COUNT * 99 / 100]),
        ("p99.9 ns", one_way_ns[LATENCY_SAMPLE_COUNT * 999 / 1000]),
        ("submit ns", compute_trimmed_mean(&submit_ns)),
        ("2 in ns", measure_burst_ns(&mut sender, 2)),
        ("10 in ns", measure_burst_ns(&mut sender, 10)),
        ("100 in ns", measure_burst_ns(&mut sender, 100)),
        ("1000 in ns", measure_burst_ns(&mut sender, 1000)),
    ]
}
