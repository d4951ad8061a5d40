//! The builder's settings for alarms and error reports.

use std::time::Duration;

use super::Builder;
use crate::error::Error;
use crate::report::{Alarm, Recovery};

impl<S: 'static> Builder<S> {
    /// Sets how long a stripe that has work may finish no task before it counts as starved. The default is 10 s.
    pub fn starvation_threshold(self, starvation_threshold: Duration) -> Self {
        Self { starvation_threshold, ..self }
    }

    /// Sets the interval between an alarm and its first reminder. Each later interval is twice the previous one. The
    /// default is 30 s.
    pub fn first_reminder_after(mut self, interval: Duration) -> Self {
        self.alarms.first_reminder_after = interval;
        self
    }

    /// Includes the stalled thread's stack trace in each alarm.
    ///
    /// This reserves one unused real-time signal until the process exits. The signal may interrupt a C library's sleep
    /// or timed wait in the stalled thread. Those of Rust's standard library resume.
    ///
    /// Requires the `stack` feature.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let builder = Executor::builder().capture_stacks(true).on_starvation(|alarm| eprintln!("{:?}", alarm.stack));
    /// let executor = builder.stripes(1).build()?;
    /// # anyhow::Ok(())
    /// ```
    #[cfg(feature = "stack")]
    pub fn capture_stacks(mut self, is_enabled: bool) -> Self {
        self.alarms.capture_stacks = is_enabled;
        self
    }

    /// Sets the handler for alarms, which are otherwise logged. It runs on a separate thread.
    pub fn on_starvation(mut self, handler: impl Fn(&Alarm) + Send + Sync + 'static) -> Self {
        self.reporter.starvation.set_callback(handler);
        self
    }

    /// Sets the handler for recoveries, which are otherwise logged. A [`Recovery`] ends the incident that an alarm
    /// reported. The handler runs on the same thread as that for alarms.
    pub fn on_recovery(mut self, handler: impl Fn(&Recovery) + Send + Sync + 'static) -> Self {
        self.reporter.recovery.set_callback(handler);
        self
    }

    /// Sets the handler for the executor's internal errors, which are otherwise logged: a stripe that stopped, a thread
    /// that died or could not start, or timers that were dropped before they fired.
    pub fn on_error(mut self, handler: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.reporter.error.set_callback(handler);
        self
    }
}
