//! Validates the builder's settings.

use super::Builder;
use crate::config::{Timing, WhenFull};
use crate::error::Error;
use crate::lane::{MAX_LANE_BYTES, MIN_LANE_BYTES};
use crate::os::memory::Backing;
use crate::pool::MAX_UNORDERED_CAPACITY;

const MAX_HELPERS: usize = 4096;
const MAX_SLOWEST_TASKS: usize = 1024;

impl<S: 'static> Builder<S> {
    /// Returns an error for the first invalid setting.
    pub(super) fn validate_settings(&self) -> Result<(), Error> {
        if let Some(error) = &self.deferred_error {
            return Err(error.clone());
        }
        if let Some(message) = self.describe_invalid_setting() {
            return Err(Error::new_invalid(message));
        }
        #[cfg(feature = "recorder")]
        if self.recorder_trigger.is_some() && self.timing == Timing::Off {
            return Err(Error::new_invalid("`timing` is `Off`, but `flight_recorder` requires timed tasks"));
        }
        Ok(())
    }

    fn describe_invalid_setting(&self) -> Option<String> {
        let Self { lane_bytes, slowest_tasks, unordered_capacity, max_helpers, .. } = *self;
        let min_helpers = self.threads.min_helpers;
        let backing = Backing { node: None, huge_pages: self.huge_pages };
        let lane_footprint = backing.compute_footprint(lane_bytes.min(MAX_LANE_BYTES));

        let message = if !(MIN_LANE_BYTES..=MAX_LANE_BYTES).contains(&lane_bytes) {
            format!(
                "`lane_bytes` is {lane_bytes}; make it at least {MIN_LANE_BYTES} (two of the largest tasks) \
                 and at most {MAX_LANE_BYTES}"
            )
        } else if let Some(limit) = self.all_lanes_bytes
            && limit / 2 < lane_footprint
        {
            format!("`all_lanes_bytes` is {limit}; it must be at least two lanes of {lane_footprint} bytes")
        } else if self.timing == Timing::Sampled(0) {
            "`timing` is `Sampled(0)`; use a sampling interval of at least 1, or `Timing::Off`".into()
        } else if self.hooks.batch_limit.is_some_and(|limit| limit.task_count == 0) {
            "`max_tasks` of `batch_limit` is 0; it must be at least 1".into()
        } else if self.starvation_threshold.is_zero() {
            "`starvation_threshold` is zero; it must exceed the run time of the longest task".into()
        } else if self.alarms.first_reminder_after.is_zero() {
            "`first_reminder_after` is zero; it must be positive, or `Duration::MAX` to disable reminders".into()
        } else if let Some(priority) = self.threads.real_time_priority
            && !(1..=99).contains(&priority)
        {
            format!("`real_time_priority` is {priority}; it must be from 1 to 99")
        } else if slowest_tasks > MAX_SLOWEST_TASKS {
            format!("`slowest_tasks` is {slowest_tasks}; it must be at most {MAX_SLOWEST_TASKS}")
        } else if self.name.contains('\0') {
            format!("`name` is {:?}; a thread name must not contain a NUL character", self.name)
        } else if let WhenFull::Grow { max_bytes } = self.when_full
            && max_bytes / 2 < lane_bytes
        {
            format!("`max_bytes` of `when_full` is {max_bytes}; it must be at least twice `lane_bytes` ({lane_bytes})")
        } else if !(1..=MAX_UNORDERED_CAPACITY).contains(&unordered_capacity) {
            format!("`unordered_capacity` is {unordered_capacity}; it must be from 1 to {MAX_UNORDERED_CAPACITY}")
        } else if !(min_helpers..=MAX_HELPERS).contains(&max_helpers) {
            format!("`helpers` is {min_helpers}..={max_helpers}; its end must be from its start to {MAX_HELPERS}")
        } else {
            return None;
        };
        Some(message)
    }
}
