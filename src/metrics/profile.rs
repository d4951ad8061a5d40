//! A breakdown of an executor's work by task kind, key and stripe.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::latency::PercentileTable;

const MAX_DISPLAYED_KEYS: usize = 10;

/// A breakdown of the executor's work since it was built, returned by [`Handle::profile`](crate::Handle::profile).
///
/// It covers only timed work. `Display` formats it as tables.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Profile {
    /// Each kind of task, hook, timer and source, sorted by descending total run time.
    pub tasks: Vec<TaskKind>,
    /// Up to 32 of the most frequent keys, sorted by descending count.
    pub hot_keys: Vec<HotKey>,
    /// The time spent on timed work, including any that is still running, indexed by stripe.
    pub busy: Vec<Duration>,
    /// The time since the stripes started.
    pub elapsed: Duration,
}

/// The run times of one kind of work.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TaskKind {
    /// The kind's [`label`](crate::label) if it has one; otherwise its function and the line that first submitted it.
    ///
    /// Kinds with equal names get a numeric suffix. A stripe tracks up to 64 kinds, and merges any further ones under
    /// the name "other kinds".
    pub name: String,
    /// The run times in nanoseconds, accurate to 6%. Values above about 8 s are clamped.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::latency::serialize_percentiles"))]
    pub run: Histogram<u64>,
}

/// A frequently submitted key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct HotKey {
    /// The key as text, truncated to 45 bytes. An integer or a string appears as its value. Any other key appears as a
    /// tuple of the integers and strings that its `Hash` implementation writes.
    pub key: String,
    /// The index of the stripe that the key is routed to.
    pub stripe: usize,
    /// The estimated number of submits with this key. On average, at most one submit in 16 is sampled.
    pub count: u64,
}

impl Profile {
    /// Returns each stripe's `busy` time as a fraction of `elapsed`, from 0 to 1.
    pub fn busy_shares(&self) -> Vec<f64> {
        let elapsed = self.elapsed.max(Duration::from_nanos(1));
        self.busy.iter().map(|busy| busy.div_duration_f64(elapsed).min(1.0)).collect()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.tasks.iter().map(|kind| kind.name.escape_debug().to_string()));
        let rows = names.iter().zip(&self.tasks).map(|(name, kind)| (name.as_str(), &kind.run));
        write!(f, "{}", PercentileTable(&Vec::from_iter(rows)))?;
        for HotKey { key, stripe, count } in self.hot_keys.iter().take(MAX_DISPLAYED_KEYS) {
            write!(f, "\nkey {}: about {count} tasks, on stripe {stripe}", key.escape_debug())?;
        }
        for (stripe, busy_fraction) in self.busy_shares().into_iter().enumerate() {
            write!(f, "\nstripe {stripe}: {:.1}% busy", 100.0 * busy_fraction)?;
        }
        Ok(())
    }
}
