//! Reports an incident: one alarm when it opens, reminders at doubling intervals, and a recovery when it closes.

use std::time::{Duration, Instant};

use super::AlarmOptions;
#[cfg(all(feature = "stack", target_os = "linux"))]
use crate::os::stack::capture_stack_trace as capture_stack;
use crate::report::{Alarm, Recovery};
use crate::runtime::Core;

struct OpenIncident<K> {
    /// Distinguishes this incident from the next one.
    key: K,
    started_at: Instant,
    last_reported_at: Instant,
    reminder_count: u32,
}

impl<K> OpenIncident<K> {
    fn is_reminder_due(&self, now: Instant, first_reminder_after: Duration) -> bool {
        now - self.last_reported_at >= first_reminder_after.saturating_mul(2_u32.saturating_pow(self.reminder_count))
    }
}

/// The open incident, if any, for one type of fault on one worker.
pub(super) struct IncidentTracker<K>(Option<OpenIncident<K>>);

impl<K> Default for IncidentTracker<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: PartialEq> IncidentTracker<K> {
    /// Reports any recovery, alarm or reminder that is due.
    ///
    /// `fault` is the worker's current fault, with a key that is constant for the whole incident. If it is `None`, the
    /// open incident is closed, unless `is_ongoing` returns true for its key.
    pub fn update_incident(
        &mut self,
        core: &Core,
        worker_index: usize,
        options: AlarmOptions,
        fault: Option<(K, Alarm)>,
        is_ongoing: impl Fn(&K) -> bool,
    ) {
        let now = Instant::now();
        let is_resolved = |incident: &mut OpenIncident<K>| match &fault {
            Some((key, _)) => *key != incident.key,
            None => !is_ongoing(&incident.key),
        };
        if let Some(incident) = self.0.take_if(is_resolved) {
            core.reporter.recovery.report(&Recovery {
                executor: core.name.into(),
                stripe: worker_index,
                helper: core.get_helper_number(worker_index),
                after: now - incident.started_at,
            });
        }
        let Some((key, mut alarm)) = fault else { return };
        match &mut self.0 {
            None => {
                #[cfg(feature = "recorder")]
                if let Some(trigger) = &core.trigger {
                    trigger.freeze();
                }
                let started_at = now.checked_sub(alarm.stalled_for).unwrap_or(now);
                self.0 = Some(OpenIncident { key, started_at, last_reported_at: now, reminder_count: 0 });
            }
            Some(incident) if incident.is_reminder_due(now, options.first_reminder_after) => {
                incident.last_reported_at = now;
                incident.reminder_count += 1;
                alarm.reminder = incident.reminder_count;
            }
            Some(_) => return,
        }
        if options.capture_stacks && alarm.task.is_some() && !alarm.stalled_for.is_zero() {
            let thread_id = core.workers[worker_index].get_thread_id();
            let stack = thread_id.ok_or("the thread has exited").and_then(capture_stack);
            alarm.stack = Some(stack.unwrap_or_else(|reason| format!("    stack unavailable: {reason}")));
        }
        core.reporter.starvation.report(&alarm);
    }
}

#[cfg(not(all(feature = "stack", target_os = "linux")))]
fn capture_stack(_thread_id: u32) -> Result<String, &'static str> {
    Err("only Linux is supported")
}
