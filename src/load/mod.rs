//! An open-loop load generator for benchmarking your own tasks. Needs the `load` feature.
//!
//! Sends follow a schedule that is independent of the system under test, and response time is measured from the
//! *intended* send time. This avoids coordinated omission: a stall is counted in every task that it delayed.
//!
//! ```
//! use std::time::Duration;
//! use striped_executor::{Executor, load::Load};
//!
//! let executor = Executor::builder().stripes(1).build_with(|_| 0_u64)?;
//! let load = Load { rate: 10_000.0, duration: Duration::from_millis(100), ..Load::default() };
//! let outcome = load.run(|_sender| {
//!     let mut producer = executor.producer();
//!     Ok(move |shot: striped_executor::load::Shot| {
//!         Ok(producer.execute(shot.key, move |orders| shot.time(|| *orders += 1))?)
//!     })
//! })?;
//! assert_eq!(outcome.times.response.len(), 1000);
//! println!("{outcome}");
//! # anyhow::Ok(())
//! ```

mod generator;
mod recorders;
mod schedule;

use std::sync::Arc;
use std::time::Duration;

pub use generator::{Interval, Outcome};
pub use recorders::{Shot, Times};

/// The arrival process of a load's tasks.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Arrivals {
    /// Arrivals at a constant interval.
    #[default]
    Constant,
    /// Independent arrivals with exponentially distributed gaps, as from many clients.
    Poisson,
    /// Evenly spaced bursts of this many tasks, with a mean rate of [`Load::rate`].
    Bursts(u32),
    /// Arrivals at these times, which must be non-decreasing. The trace repeats if the run is longer, and
    /// [`Load::rate`] is ignored.
    Trace(Arc<[Duration]>),
}

/// The distribution of the tasks' keys. Keys are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Keys {
    /// Every task has key 0.
    Single,
    /// A uniform distribution over this many keys.
    Uniform(u64),
    /// A Zipf distribution: the probability of key `k` is proportional to `1 / (k + 1)^exponent`.
    Zipf {
        /// The number of keys.
        count: u64,
        /// The skew of the distribution, which is about 1 in real traffic.
        exponent: f64,
    },
}

/// The configuration of a load. The same `seed` gives the same schedule and keys on every run.
#[derive(Clone, Debug)]
pub struct Load {
    /// The total rate of all senders, in tasks per second; at most 1e9.
    pub rate: f64,
    /// The arrival process.
    pub arrivals: Arrivals,
    /// The key distribution.
    pub keys: Keys,
    /// The key for each time in an [`Arrivals::Trace`]. If it is not empty, it overrides `keys`.
    pub trace_keys: Arc<[u64]>,
    /// The number of sender threads, at most 1,024. Arrivals are assigned to them round-robin.
    pub senders: usize,
    /// The length of the unmeasured warm-up period. Warm-up tasks that are still unsent when it ends are skipped.
    pub warm_up: Duration,
    /// The length of the measured period. `warm_up + duration` must be at most a year.
    pub duration: Duration,
    /// The reporting interval of [`Load::run_watched`].
    pub interval: Duration,
    /// The seed of the random arrival times and keys.
    pub seed: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            rate: 100_000.0,
            arrivals: Arrivals::Constant,
            keys: Keys::Uniform(1024),
            trace_keys: [].into(),
            senders: 1,
            warm_up: Duration::from_millis(200),
            duration: Duration::from_secs(1),
            interval: Duration::from_secs(1),
            seed: 0,
        }
    }
}
