//! Measures the latency of transferring a cache line between two CPUs.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use crate::pin_current_thread;

/// Returns the one-way latency in nanoseconds between the calling thread's CPU and `cpu`, which must be a different
/// CPU. The result is the median of five samples of `round_trip_count` round trips each.
pub fn measure_cache_line_latency_ns(cpu: usize, round_trip_count: u64) -> f64 {
    const SAMPLE_COUNT: u64 = 5;
    let counter = CachePadded::new(AtomicU64::new(0));
    // Relaxed: the counter publishes no other data.
    let wait_and_increment = |expected: u64| {
        while counter.load(Relaxed) != expected {}
        counter.store(expected + 1, Relaxed);
    };
    // The new thread inherits the caller's CPU affinity, so the caller must not spin until that thread is pinned.
    let pinned_barrier = Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin_current_thread(cpu);
            pinned_barrier.wait();
            for round_trip in 0..SAMPLE_COUNT * round_trip_count {
                wait_and_increment(2 * round_trip + 1);
            }
        });
        pinned_barrier.wait();
        let mut durations = Vec::from_iter((0..SAMPLE_COUNT).map(|sample_index| {
            let start = Instant::now();
            for round_trip in sample_index * round_trip_count..(sample_index + 1) * round_trip_count {
                wait_and_increment(2 * round_trip);
            }
            start.elapsed()
        }));
        durations.sort_unstable();
        durations[durations.len() / 2].as_nanos() as f64 / (2 * round_trip_count) as f64
    })
}
