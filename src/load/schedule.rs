//! Computes the intended send time and the key of each task of a load. This module reads no clock.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp1, Zipf};

use super::{Arrivals, Keys, Load};
use crate::error::Error;

const MAX_RATE: f64 = 1e9;
const MAX_SENDERS: usize = 1024;
const MAX_RUN_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

impl Load {
    /// Validates the settings. [`run`](Self::run) also calls this.
    ///
    /// # Errors
    /// If a setting is invalid. The message names the setting.
    pub fn check(&self) -> Result<(), Error> {
        if !(self.rate > 0.0 && self.rate <= MAX_RATE) {
            let message = format!("`rate` is {:?}; it must be above 0 and at most 1e9 tasks per second", self.rate);
            return Err(Error::new_invalid(message));
        }
        if !(1..=MAX_SENDERS).contains(&self.senders) {
            return Err(Error::new_invalid(format!(
                "`senders` is {}; it must be from 1 to {MAX_SENDERS}",
                self.senders
            )));
        }
        if self.duration.is_zero() || self.duration.saturating_add(self.warm_up) > MAX_RUN_DURATION {
            return Err(Error::new_invalid(format!(
                "`duration` is {:?} and `warm_up` is {:?}; `duration` must be above zero, and their sum at most a year",
                self.duration, self.warm_up
            )));
        }
        if self.interval < Duration::from_millis(1) {
            return Err(Error::new_invalid(format!("`interval` is {:?}; it must be at least 1 ms", self.interval)));
        }
        self.check_arrivals()?;
        self.check_keys()
    }

    fn check_arrivals(&self) -> Result<(), Error> {
        let message = match &self.arrivals {
            Arrivals::Bursts(0) => "the burst size in `arrivals` is 0; it must be at least 1",
            Arrivals::Trace(times) if !times.is_sorted() => "the trace times in `arrivals` must be non-decreasing",
            Arrivals::Trace(times) if times.first() == times.last() => "a trace needs at least two different times",
            _ => return Ok(()),
        };
        Err(Error::new_invalid(message))
    }

    fn check_keys(&self) -> Result<(), Error> {
        let trace_len = if let Arrivals::Trace(times) = &self.arrivals { times.len() } else { 0 };
        if !self.trace_keys.is_empty() && self.trace_keys.len() != trace_len {
            return Err(Error::new_invalid(format!(
                "`trace_keys` has {} keys, but `arrivals` has {trace_len} trace times; the counts must be equal",
                self.trace_keys.len()
            )));
        }
        match self.keys {
            Keys::Uniform(0) => Err(Error::new_invalid("the key count in `keys` is 0; it must be at least 1")),
            Keys::Zipf { count, exponent } if Zipf::new(count as f64, exponent).is_err() => Err(Error::new_invalid(
                format!("`keys` is {:?}; `count` must be at least 1, and `exponent` at least 0", self.keys),
            )),
            _ => Ok(()),
        }
    }

    /// Returns the due time and the key of each task that sender `sender_index` sends. Times are in nanoseconds from
    /// the start of the measured period, and are negative in the warm-up.
    pub(super) fn generate_schedule(&self, sender_index: usize) -> impl Iterator<Item = (i64, u64)> {
        let mut random = SmallRng::seed_from_u64(self.seed ^ (sender_index as u64) << 32);
        let gap_ns = 1e9 / self.rate;
        let sender_count = self.senders as u64;
        let zipf = match self.keys {
            Keys::Zipf { count, exponent } => Zipf::new(count as f64, exponent).ok(),
            _ => None,
        };
        let warm_up_ns = self.warm_up.as_nanos() as f64;
        let duration_ns = self.duration.as_nanos() as f64;
        let mut is_warm_up = true;
        let mut arrival_index = sender_index as u64;
        let mut poisson_ns = 0.0;
        std::iter::from_fn(move || {
            let due_ns = loop {
                let offset_ns = match &self.arrivals {
                    Arrivals::Constant => arrival_index as f64 * gap_ns,
                    Arrivals::Bursts(size) => (arrival_index - arrival_index % u64::from(*size)) as f64 * gap_ns,
                    Arrivals::Trace(times) => compute_trace_offset_ns(times, arrival_index),
                    Arrivals::Poisson => {
                        poisson_ns += random.sample::<f64, _>(Exp1) * gap_ns * sender_count as f64;
                        poisson_ns
                    }
                };
                arrival_index += sender_count;
                if !is_warm_up {
                    if offset_ns.round() < duration_ns {
                        break offset_ns;
                    }
                    return None;
                }
                if offset_ns < warm_up_ns {
                    break (offset_ns - warm_up_ns).floor();
                }
                // The schedule restarts for the measured period, so that its arrivals don't depend on `warm_up`.
                is_warm_up = false;
                arrival_index = sender_index as u64;
                poisson_ns = 0.0;
            };
            let key = if !self.trace_keys.is_empty() {
                self.trace_keys[((arrival_index - sender_count) % self.trace_keys.len() as u64) as usize]
            } else if let Keys::Uniform(count) = self.keys {
                random.random_range(..count)
            } else if let Some(zipf) = zipf {
                random.sample(zipf) as u64 - 1
            } else {
                0
            };
            Some((due_ns as i64, key))
        })
    }
}

/// Returns the time of arrival `arrival_index` in a repeating trace. The trace's mean gap separates the repetitions.
fn compute_trace_offset_ns(times: &[Duration], arrival_index: u64) -> f64 {
    let trace_len = times.len() as u64;
    let get_offset_ns = |index: u64| (times[index as usize] - times[0]).as_nanos() as f64;
    let period_ns = get_offset_ns(trace_len - 1) * trace_len as f64 / (trace_len - 1) as f64;
    (arrival_index / trace_len) as f64 * period_ns + get_offset_ns(arrival_index % trace_len)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_load(arrivals: Arrivals) -> Load {
        Load {
            rate: 1e6,
            arrivals,
            warm_up: Duration::from_micros(2),
            duration: Duration::from_micros(6),
            ..Load::default()
        }
    }

    fn list_due_times_us(load: &Load, sender_index: usize) -> Vec<f64> {
        load.generate_schedule(sender_index).map(|(ns, _)| ns as f64 / 1e3).collect()
    }

    #[test]
    fn constant_burst_and_trace_arrivals_have_the_expected_due_times() {
        assert_eq!(list_due_times_us(&make_load(Arrivals::Constant), 0), [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(list_due_times_us(&Load { senders: 2, ..make_load(Arrivals::Constant) }, 1), [-1.0, 1.0, 3.0, 5.0]);
        assert_eq!(
            list_due_times_us(&make_load(Arrivals::Bursts(3)), 0),
            [-2.0, -2.0, -2.0, 0.0, 0.0, 0.0, 3.0, 3.0, 3.0]
        );
        let trace = Arrivals::Trace([7000, 7500, 10_000].map(Duration::from_nanos).into());
        assert_eq!(list_due_times_us(&make_load(trace), 0), [-2.0, -1.5, 0.0, 0.5, 3.0, 4.5, 5.0]);
    }

    #[test]
    fn trace_keys_are_paired_with_trace_times() {
        let trace = Arrivals::Trace([7000, 7500, 10_000].map(Duration::from_nanos).into());
        let load = Load { trace_keys: [4, 5, 6].into(), ..make_load(trace) };
        assert_eq!(Vec::from_iter(load.generate_schedule(0).map(|(_, key)| key)), [4, 5, 4, 5, 6, 4, 5]);
        assert!(load.check().is_ok());
        assert!(Load { trace_keys: [4].into(), ..load }.check().is_err());
    }

    #[test]
    fn poisson_gaps_and_zipf_keys_have_the_expected_distributions() {
        let keys = Keys::Zipf { count: 3, exponent: 1.0 };
        let load = Load {
            keys,
            warm_up: Duration::ZERO,
            duration: Duration::from_millis(110),
            ..make_load(Arrivals::Poisson)
        };
        let tasks = Vec::from_iter(load.generate_schedule(0));
        let assert_close = |count: usize, expected: f64| {
            assert!((count as f64 / expected - 1.0).abs() < 0.03, "count is {count}, expected {expected}")
        };
        assert_close(tasks.len(), 110_000.0);
        assert_close(
            tasks.windows(2).filter(|pair| pair[1].0 - pair[0].0 > 1000).count(),
            110_000.0 / std::f64::consts::E,
        );
        for (key, expected) in [(0, 60_000.0), (1, 30_000.0), (2, 20_000.0)] {
            assert_close(tasks.iter().filter(|&&(_, task_key)| task_key == key).count(), expected);
        }
    }

    #[test]
    fn invalid_settings_are_rejected() {
        let make_trace_load = |times: &[u64]| Load {
            arrivals: Arrivals::Trace(times.iter().copied().map(Duration::from_secs).collect()),
            ..Load::default()
        };
        let invalid_loads = [
            Load { rate: f64::NAN, ..Load::default() },
            Load { rate: 0.0, ..Load::default() },
            Load { senders: 0, ..Load::default() },
            Load { duration: Duration::MAX, ..Load::default() },
            Load { keys: Keys::Uniform(0), ..Load::default() },
            Load { keys: Keys::Zipf { count: 5, exponent: f64::NAN }, ..Load::default() },
            Load { arrivals: Arrivals::Bursts(0), ..Load::default() },
            make_trace_load(&[]),
            make_trace_load(&[1, 1]),
            make_trace_load(&[2, 1]),
        ];
        assert!(Load::default().check().is_ok());
        for load in invalid_loads {
            assert!(load.check().is_err(), "{load:?}");
        }
    }
}
