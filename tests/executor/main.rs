//! Tests of the executor's guarantees through its public API. docs/guarantees.md maps each guarantee to its tests.

mod alarms;
mod batches;
mod checkpoint_failures;
mod checkpoints;
mod conflation;
mod deadlocks;
mod delayed;
mod exports;
mod fairness;
mod flushes;
mod full_queues;
mod helpers;
mod hooks;
mod interval_log;
mod keep_warm;
mod lifecycle;
mod multi_key;
mod observability;
mod order;
mod ordered_channel;
mod overload;
mod panics;
mod parking;
mod planning;
mod poison;
mod profile;
mod replies;
mod requests;
mod routing;
mod sequences;
mod settings;
mod simulated_failures;
mod simulated_waits;
mod simulation;
mod sources;
mod stages;
mod stealing;
mod support;
mod task_status;
mod timers;
mod traces;
mod updates;
mod urgent;

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod linux;
