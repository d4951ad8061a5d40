//! Decides when `keep_warm` calls its closure. [`crate::warm_up`] describes what happens to the closure's tasks.

use std::time::Duration;

use super::lane_source::LaneSource;
use super::submitter::Submitter;
use crate::lane::Writer;
use crate::os::Ticks;
use crate::runtime::get_current_worker;
use crate::warm_up;

const WARM_UP_INTERVAL: Duration = Duration::from_micros(50);
/// The interval after a request for a pause. At most ten calls then add tasks during a worker's longest park.
const PAUSE_DURATION: Duration = Duration::from_millis(100);

impl<S: 'static> Submitter<S> {
    /// Returns the current time if the closure is to be called now. [`Self::end_warm_up`] must then follow it.
    #[inline(always)]
    pub(super) fn begin_warm_up(&self, mut lanes: impl LaneSource<S>) -> Option<Ticks> {
        let now = self.core.clock.now();
        lanes.with_lanes(|writers| now >= writers[0].warm_up_due_at && self.check_warm_up(writers, now)).then_some(now)
    }

    #[inline(never)]
    fn check_warm_up(&self, writers: &mut [Writer<S>], now: Ticks) -> bool {
        writers[0].warm_up_due_at = self.compute_due_time(now, WARM_UP_INTERVAL);
        let is_nested = warm_up::is_warming_up();
        if is_nested || !self.core.lifecycle.is_open() || self.core.wait_strategy.is_forked() {
            return false;
        }
        !writers.iter().any(Writer::has_backlog)
    }

    fn compute_due_time(&self, now: Ticks, interval: Duration) -> Ticks {
        now + self.core.clock.ns_to_ticks(interval.as_nanos() as u64)
    }

    #[inline(never)]
    pub(super) fn end_warm_up(&self, mut lanes: impl LaneSource<S>, started_at: Ticks) {
        if warm_up::take_pause_request() {
            let due_at = self.compute_due_time(self.core.clock.now(), PAUSE_DURATION);
            lanes.with_lanes(|writers| writers[0].warm_up_due_at = due_at);
        }
        // The time of the closure is not part of the source poll that has called it.
        if let Some(context) = get_current_worker() {
            context.get_worker().counters.exclude_from_hook(self.core.clock.now().saturating_sub(started_at));
        }
    }
}
