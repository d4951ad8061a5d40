//! Exports an executor's metrics in the formats of other tools. The metrics are read from atomics, on other threads
//! than the workers.

#[cfg(feature = "recorder")]
mod flight_recorder;
#[cfg(feature = "interval-log")]
mod interval_log;
#[cfg(feature = "recorder")]
mod perfetto;
#[cfg(feature = "prometheus")]
mod prometheus;
#[cfg(feature = "publish")]
mod publish;
#[cfg(feature = "recorder")]
mod trace_files;

#[cfg(feature = "recorder")]
pub use flight_recorder::Traces;
#[cfg(feature = "interval-log")]
pub use interval_log::IntervalLog;
#[cfg(feature = "prometheus")]
pub use prometheus::PrometheusCollector;
