//! How a stripe detects a lane's next task: by polling the lane, or by a notification from its producer. It is pure:
//! the caller passes in the time.
//!
//! ```text
//! Polled --idle--> Arming { until } --grace period ends--> Notified --a barrier, still empty--> Dormant
//!    ^---------------------'----------------a task------------'------------------------------------'
//! ```
//!
//! To *arm* a lane, the stripe sets the lane's `NOTIFY` flag, which a producer reads after it publishes a task. The
//! producer has no fence between that store and that load. So it can miss the flag while the stripe misses the task,
//! but only while the store is in its CPU's store buffer. The stripe therefore keeps polling for a grace period, and
//! polls once more after it. That argument depends on the hardware, so a park also has a timeout as a backstop. The
//! producers of a stripe that must not spin do execute a fence, and its grace period is zero.
//!
//! A lane is armed in three cases:
//!
//! - The worker is about to park, which it may do once all its lanes are `Notified`.
//! - The lane is urgent. A series of normal tasks then needs to check only the doorbell.
//! - The stripe has many lanes, and this one is idle.
//!
//! The grace period is sufficient for wake-ups, where a missed notification only costs time. It is not sufficient for
//! ordering, so each poll still includes the `Notified` lanes, and skips only the `Dormant` ones. Before a lane becomes
//! `Dormant`, the stripe makes every thread execute a fence, and then checks that the lane's backlog is zero. Any later
//! submit is guaranteed to see the flag. A new lane is created with the flag set, so it starts as `Dormant`.

use crate::os::Ticks;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchState {
    Polled {
        /// The start of the lane's latest time slice.
        since: Ticks,
    },
    Arming {
        /// The end of the grace period.
        until: Ticks,
    },
    Notified,
    Dormant,
}

impl WatchState {
    /// Returns the state of an idle lane at `now`. Once the lane has been idle for `idle_timeout`, it calls `arm_lane`,
    /// which returns the end of the grace period.
    pub fn advance_idle_lane(self, now: Ticks, idle_timeout: Ticks, arm_lane: impl FnOnce() -> Ticks) -> Self {
        let state = match self {
            Self::Polled { since } if now.saturating_sub(since) >= idle_timeout => Self::Arming { until: arm_lane() },
            other => other,
        };
        match state {
            Self::Arming { until } if now >= until => Self::Notified,
            other => other,
        }
    }

    /// Returns whether the lane's `NOTIFY` flag is set.
    #[inline(always)]
    pub fn is_armed(self) -> bool {
        !matches!(self, Self::Polled { .. })
    }

    /// Returns whether a task can arrive without a notification.
    pub fn needs_polling(self) -> bool {
        matches!(self, Self::Polled { .. } | Self::Arming { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_period_starts_when_the_flag_is_set() {
        // The thread is preempted between reading the time, at 105, and setting the flag, at 900.
        let grace_period_end = Ticks(900 + 20);
        let polled = WatchState::Polled { since: Ticks(100) };
        let arming = WatchState::Arming { until: grace_period_end };
        let mut state = polled;
        for (now, expected) in [(104, polled), (105, arming), (919, arming), (920, WatchState::Notified)] {
            state = state.advance_idle_lane(Ticks(now), Ticks(5), || grace_period_end);
            assert_eq!(state, expected, "at {now}");
        }
    }
}
