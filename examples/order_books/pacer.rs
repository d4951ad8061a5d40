//! Delays each update to reproduce its recorded time offset from the first update.

use std::time::{Duration, Instant};

use anyhow::ensure;

/// A longer gap is an error, because it probably indicates an invalid timestamp or two recordings in one file.
const MAX_GAP_SECONDS: f64 = 600.0;

#[derive(Default)]
pub struct Pacer {
    /// The largest recorded timestamp so far, and the deadline that was computed for it.
    latest: Option<(f64, Instant)>,
}

impl Pacer {
    /// Calls `on_idle` in a loop until the update recorded at `timestamp_seconds` is due, as a feed that polls its socket
    /// would. Returns immediately if an earlier update had a larger timestamp.
    pub fn wait_until_due(&mut self, timestamp_seconds: f64, mut on_idle: impl FnMut()) -> anyhow::Result<()> {
        let (latest_seconds, deadline) = self.latest.get_or_insert((timestamp_seconds, Instant::now()));
        let gap_seconds = timestamp_seconds - *latest_seconds;
        ensure!(
            gap_seconds.abs() <= MAX_GAP_SECONDS,
            "timestamp {timestamp_seconds} is more than {MAX_GAP_SECONDS} s from the previous timestamp \
             {latest_seconds}; with --paced, timestamps must be in seconds"
        );
        if gap_seconds > 0.0 {
            *latest_seconds = timestamp_seconds;
            *deadline += Duration::from_secs_f64(gap_seconds);
            while Instant::now() < *deadline {
                on_idle();
            }
        }
        Ok(())
    }
}
