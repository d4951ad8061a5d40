//! The limits and the results of one uninterrupted run of keyed tasks.

use std::ops::Range;

use crate::metrics::Meter;
use crate::os::Ticks;
use crate::sync::Doorbell;

/// A period in which a stripe runs keyed tasks from one or more lanes.
pub(crate) struct TimeSlice<'a> {
    /// The number of tasks that may still run in this slice.
    pub remaining_task_count: u64,
    /// A clock reading from no later than the start of the slice.
    pub started_at: Ticks,
    pub(super) deadline: Ticks,
    /// When the next timer is due. No timed task starts at or after this time.
    pub timer_due_at: Ticks,
    /// When the latest task ended, or `None` if it was not timed.
    pub ended_at: Option<Ticks>,
    /// The length of the latest record, in whole cache lines.
    pub lines_per_task: u64,
    pub doorbell: &'a Doorbell,
    pub meter: &'a Meter<'a>,
    pub warm_up_meter: &'a Meter<'a>,
    /// Runs user code that cannot modify the state, such as look-ahead hints. It catches and reports a panic, which does
    /// not poison the stripe.
    pub panic_guard: &'a dyn Fn(&mut dyn FnMut()),
}

impl<'a> TimeSlice<'a> {
    #[inline(always)]
    pub fn new(max_task_count: u64, period: Range<Ticks>, doorbell: &'a Doorbell, meter: &'a Meter<'a>) -> Self {
        Self {
            remaining_task_count: max_task_count,
            started_at: period.start,
            deadline: period.end,
            timer_due_at: Ticks::MAX,
            ended_at: None,
            lines_per_task: 0,
            doorbell,
            meter,
            warm_up_meter: meter,
            panic_guard: &|code| code(),
        }
    }

    /// Returns whether the slice has reached its task limit or its deadline.
    #[inline(always)]
    pub fn is_exhausted(&self) -> bool {
        self.remaining_task_count == 0 || self.ended_at.is_some_and(|ended_at| ended_at >= self.deadline)
    }
}
