//! Decides which timers still fire while a stripe shuts down. It is pure: the caller passes in the time and the counts.
//!
//! A timer fires if it was due when the stripe learnt of the shutdown, or when the stripe's latest task or timer ended.
//! That *cutoff* advances only after every timer before it has fired. Once the backlog that the stripe had at the first
//! cutoff has run, fired timers advance it at most [`MAX_RENEWALS`] times. So a timer that keeps renewing itself, even
//! through tasks, does not prolong the shutdown. A periodic timer fires only for the periods that began before the
//! first cutoff. The other timers are dropped with the state.

const MAX_RENEWALS: u32 = 32;

/// A stripe's counts at one moment.
#[derive(Clone, Copy)]
pub(super) struct ProgressCounts {
    /// The finished tasks that came from a queue.
    pub finished_tasks: u64,
    pub unfinished_tasks: u64,
    pub fired_timers: u64,
}

/// Times are in the nanoseconds of timer deadlines.
#[derive(Clone, Copy)]
pub(super) struct TimerCutoff {
    pub deadline: u64,
    /// The first cutoff, which limits the later periods of a periodic timer.
    pub periodic_deadline: u64,
    /// The counts when `deadline` was set.
    counts: ProgressCounts,
    /// The value of `finished_tasks` once the backlog of the first cutoff has run.
    backlog_end: u64,
    remaining_renewals: u32,
}

impl TimerCutoff {
    pub fn new(now_ns: u64, counts: ProgressCounts) -> Self {
        Self {
            deadline: now_ns,
            periodic_deadline: now_ns,
            counts,
            backlog_end: counts.finished_tasks + counts.unfinished_tasks,
            remaining_renewals: MAX_RENEWALS,
        }
    }

    /// Moves the cutoff to the current time if the progress since the previous cutoff allows that. No timer may be due
    /// before the previous cutoff.
    pub fn advance(&mut self, counts: ProgressCounts, get_now_ns: impl FnOnce() -> u64) {
        let has_run_task = counts.finished_tasks != self.counts.finished_tasks;
        let has_fired_timer = counts.fired_timers != self.counts.fired_timers;
        // A submit that was counted may have been rejected, so the backlog can end early.
        let awaits_backlog = counts.finished_tasks < self.backlog_end && counts.unfinished_tasks > 0;
        if !has_run_task && (!has_fired_timer || awaits_backlog) {
            return;
        }
        let is_in_backlog = has_run_task && self.counts.finished_tasks < self.backlog_end;
        if has_fired_timer && !is_in_backlog {
            if self.remaining_renewals == 0 {
                return;
            }
            self.remaining_renewals -= 1;
        }
        self.deadline = get_now_ns();
        self.counts = counts;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_counts(finished_tasks: u64, unfinished_tasks: u64, fired_timers: u64) -> ProgressCounts {
        ProgressCounts { finished_tasks, unfinished_tasks, fired_timers }
    }

    #[test]
    fn the_cutoff_advances_only_after_progress() {
        let mut cutoff = TimerCutoff::new(10, make_counts(0, 0, 0));
        cutoff.advance(make_counts(0, 0, 0), || 20);
        assert_eq!(cutoff.deadline, 10);
        cutoff.advance(make_counts(1, 0, 0), || 30);
        assert_eq!((cutoff.deadline, cutoff.periodic_deadline), (30, 10));
    }

    #[test]
    fn timers_advance_the_cutoff_a_limited_number_of_times_after_the_backlog() {
        const BACKLOG: u64 = 100;
        let mut cutoff = TimerCutoff::new(0, make_counts(0, BACKLOG, 0));
        for step in 1..1000 {
            cutoff.advance(make_counts(step, BACKLOG.saturating_sub(step), step), || step);
        }
        assert_eq!(cutoff.deadline, BACKLOG + u64::from(MAX_RENEWALS));
    }
}
