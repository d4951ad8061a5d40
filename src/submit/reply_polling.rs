//! Decides whether a future whose reply is pending registers its waker, or first yields to its runtime once.
//!
//! A wake-up from a stripe moves the waker, the runtime's task and the runtime's queue between cores, which costs more
//! than the rest of a call. If the runtime has other tasks to run, a short task's reply arrives meanwhile, and a yield
//! avoids all of that. Otherwise the yield only adds a poll. So each thread yields for as long as that succeeds, and
//! after a failure tries it again only occasionally.

use std::cell::Cell;

/// After a yield that was followed by no reply, this many replies register their wakers at once.
const REPLIES_BETWEEN_TRIALS: u8 = 32;

thread_local!(static REPLIES_UNTIL_YIELD: Cell<u8> = const { Cell::new(REPLIES_BETWEEN_TRIALS) });

/// The earlier polls of one reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PollHistory {
    NotPolled,
    Yielded,
    Registered,
}

impl PollHistory {
    /// Must be called in each poll that finds the reply pending. Returns whether the future is to yield.
    #[inline]
    pub fn record_pending(&mut self) -> bool {
        let remaining_count = REPLIES_UNTIL_YIELD.get();
        *self = match *self {
            Self::NotPolled if remaining_count == 0 => Self::Yielded,
            Self::NotPolled => {
                REPLIES_UNTIL_YIELD.set(remaining_count - 1);
                Self::Registered
            }
            Self::Yielded => {
                REPLIES_UNTIL_YIELD.set(REPLIES_BETWEEN_TRIALS);
                Self::Registered
            }
            Self::Registered => Self::Registered,
        };
        *self == Self::Yielded
    }

    #[inline]
    pub fn record_ready(self) {
        if self == Self::Yielded {
            REPLIES_UNTIL_YIELD.set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls a reply that is pending in `pending_count` polls, and returns the number of its yields.
    fn count_yields(pending_count: usize) -> usize {
        let mut history = PollHistory::NotPolled;
        let yield_count = (0..pending_count).filter(|_| history.record_pending()).count();
        history.record_ready();
        yield_count
    }

    #[test]
    fn a_thread_yields_for_each_fast_reply_and_for_few_slow_ones() {
        let period = usize::from(REPLIES_BETWEEN_TRIALS) + 1;
        assert_eq!((0..10 * period).map(|_| count_yields(100)).sum::<usize>(), 10);
        assert_eq!((0..10 * period).map(|_| count_yields(1)).sum::<usize>(), 9 * period + 1);
    }
}
