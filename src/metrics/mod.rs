//! Counters and histograms that one thread writes and any thread reads, and their snapshots.

mod buckets;
mod counter_list;
mod counters;
mod histograms;
#[cfg(feature = "slowest")]
mod history;
mod keys;
mod kinds;
mod latency;
mod meter;
mod profile;
#[cfg(feature = "recorder")]
mod recorder;
#[cfg(feature = "slowest")]
mod slowest;
mod snapshot;
mod span_log;

pub(crate) use buckets::create_empty_histogram;
pub(crate) use counter_list::StatsSource;
#[cfg(feature = "prometheus")]
pub(crate) use counter_list::{COUNTER_DESCRIPTIONS, CounterKind};
pub use counter_list::{StripeStats, Totals};
pub(crate) use counters::{Counter, Counters, InternalTask};
pub(crate) use histograms::Histograms;
#[cfg(feature = "slowest")]
pub(crate) use history::History;
#[cfg(feature = "publish")]
pub(crate) use keys::KeyCount;
pub(crate) use keys::{HotKeys, KeySample, begin_sample, is_sample_due, reset_sampling};
pub(crate) use kinds::KindCount;
pub use latency::Latency;
#[cfg(all(feature = "load", feature = "serde"))]
pub(crate) use latency::serialize_percentiles;
pub(crate) use meter::Meter;
pub use profile::{HotKey, Profile, TaskKind};
#[cfg(feature = "slowest")]
pub use slowest::{Explanation, SlowTask};
pub use snapshot::{Report, Stats};
#[cfg(feature = "load")]
pub(crate) use {buckets::Buckets, latency::PercentileTable};
#[cfg(feature = "recorder")]
pub(crate) use {
    history::{Activity, Span, WaitExplainer},
    recorder::{FreezeTrigger, RecordedSpan, Recorder},
};
