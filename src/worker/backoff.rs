//! Consumer backoff: keeps a stripe slightly behind a producer that submits continuously. Otherwise the stripe would
//! read each cache line while the producer is still writing it, which slows both threads.

/// A burst of fewer tasks is never delayed.
const MIN_BURST_TASKS: u64 = 32;
/// A round that reads this many cache lines is far enough behind the producer. A smaller task counts as one line.
const LONG_ROUND_LINES: u64 = 1024;
const MIN_DELAY_NS: u64 = 200;
const MAX_DELAY_NS: u64 = 1600;
/// If the producer writes cache lines at longer intervals than this, a delay has no benefit and the backoff ends.
const MAX_LINE_INTERVAL_NS: u64 = 50;
/// A large record takes longer to write. Each of its cache lines after the first allows this many empty polls.
const EMPTY_POLLS_PER_LINE: u64 = 32;

#[derive(Default)]
pub(super) struct ConsumerBackoff {
    /// The number of tasks that have run since the backoff was last reset.
    burst_task_count: u64,
    delay_ns: u64,
    /// The latest round was long, so the next round contains only its remainder.
    was_behind: bool,
    /// The number of further empty polls that do not reset the backoff.
    remaining_empty_polls: u64,
}

impl ConsumerBackoff {
    /// Returns the delay before the next poll, after a round of `task_count` tasks of about `lines_per_task` cache
    /// lines each. If `is_budget_exhausted`, the round has left a backlog.
    #[inline(always)]
    pub fn compute_delay_ns(&mut self, task_count: u64, lines_per_task: u64, is_budget_exhausted: bool) -> u64 {
        self.burst_task_count += task_count;
        self.remaining_empty_polls = lines_per_task.saturating_sub(1) * EMPTY_POLLS_PER_LINE;
        let line_count = task_count * lines_per_task.max(1);
        let is_behind = is_budget_exhausted || line_count >= LONG_ROUND_LINES;
        let was_behind = std::mem::replace(&mut self.was_behind, is_behind);
        if self.burst_task_count < MIN_BURST_TASKS || is_behind || was_behind {
            return 0;
        }
        if line_count * MAX_LINE_INTERVAL_NS < self.delay_ns {
            *self = Self::default();
        } else {
            self.delay_ns = (self.delay_ns * 2).clamp(MIN_DELAY_NS, MAX_DELAY_NS);
        }
        self.delay_ns
    }

    #[inline(always)]
    pub fn record_empty_poll(&mut self) {
        match self.remaining_empty_polls.checked_sub(1) {
            Some(remaining_count) => self.remaining_empty_polls = remaining_count,
            None => *self = Self::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the delay after each round of `task_counts`. `empty_poll_count` empty polls precede each round.
    fn compute_delays(task_counts: &[u64], lines_per_task: u64, empty_poll_count: usize) -> Vec<u64> {
        let is_budget_exhausted = false;
        let mut backoff = ConsumerBackoff::default();
        let mut delays = Vec::new();
        for &task_count in task_counts {
            for _ in 0..empty_poll_count {
                backoff.record_empty_poll();
            }
            delays.push(backoff.compute_delay_ns(task_count, lines_per_task, is_budget_exhausted));
        }
        delays
    }

    #[test]
    fn the_delay_grows_during_a_long_burst_and_ends_with_it() {
        assert_eq!(
            compute_delays(&[16, 40, 80, 160, 320, 640, 1024, 3, 3, 3], 0, 0),
            [0, 200, 400, 800, 1600, 1600, 0, 0, 0, 0]
        );
    }

    #[test]
    fn a_short_burst_is_not_delayed() {
        assert_eq!(compute_delays(&[1, 16, 10], 8, 0), [0; 3]);
    }

    #[test]
    fn empty_polls_reset_the_backoff_unless_the_records_are_large() {
        assert_eq!(compute_delays(&[16; 3], 1, 1), [0; 3]);
        assert_eq!(compute_delays(&[16; 3], 8, 100), [0, 200, 400]);
        assert_eq!(compute_delays(&[16; 3], 8, 1000), [0; 3]);
    }
}
