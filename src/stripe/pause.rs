//! Back-pressure between stages.
//!
//! A task's submit cannot wait for capacity: its own stripe may be the only one that can free some, and it would run no
//! urgent task meanwhile. So the full lane overflows instead. The submitting stripe then pauses between tasks, and runs
//! only urgent ones, until that lane is half empty. Its own lanes fill meanwhile, so the pressure reaches the outside
//! producers.
//!
//! ```text
//! Running --an overflow--> Paused --the pause closes a cycle--> Throttled
//!    ^-----------------------'-------all queues have drained-------'
//! ```
//!
//! A pause is an edge in the wait graph. In a cycle, one member must continue, so it is throttled instead of paused. It
//! accepts only one task at a time from each outside lane, and calls its sources and its idle hook once a millisecond.
//! The cycle's backlog then shrinks, while a caller that the cycle depends on, or that would stop it, can still submit.

use std::sync::Arc;
use std::time::Duration;

use super::MAINTENANCE_PERIOD;
use super::core::StripeCore;
use crate::config::Class;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::runtime::{Backpressure, QueueId};
use crate::wait::{GraphWaiter, WaitGraph, WaitKind};

/// How often a paused stripe that spins checks whether its edge or the wait graph has changed.
const CYCLE_CHECK_PERIOD: Duration = Duration::from_micros(5);

/// The sources of work that no lane limits.
pub(super) enum InternalInput {
    Sources,
    IdleHook,
}

#[derive(Default)]
enum PauseState {
    #[default]
    Running,
    Paused {
        waiter: GraphWaiter<'static>,
        next_check_at: Ticks,
    },
    Throttled {
        /// Indexed by `InternalInput`.
        next_input_at: [Ticks; 2],
    },
}

#[derive(Default)]
pub(crate) struct Pause {
    state: PauseState,
    /// The overfull queues at the latest cycle check.
    checked_queues: Vec<QueueId>,
    /// Scratch space, so that a check that finds no change allocates nothing.
    current_queues: Vec<QueueId>,
}

impl Pause {
    pub fn is_paused(&self) -> bool {
        matches!(self.state, PauseState::Paused { .. })
    }

    /// Returns whether the stripe is paused or throttled.
    pub fn has_backpressure(&self) -> bool {
        !matches!(self.state, PauseState::Running)
    }

    /// Advances the state machine. While the stripe is paused, it also updates `now`.
    #[cold]
    pub(super) fn update<S: 'static>(&mut self, core: &StripeCore<'_, S>, now: &mut Ticks) {
        let worker = core.runner.worker;
        let normal_registry = &core.status.registries[Class::Normal as usize];
        let mut entries = core.runner.context.stripe_locals.backpressure.borrow_mut();
        // A stripe that runs no tasks cannot overflow a queue further.
        entries.retain(|entry| core.can_run_tasks() && !entry.is_released());
        if entries.is_empty() {
            normal_registry.set_throttled(false);
            self.state = PauseState::Running;
            return;
        }
        if !self.has_backpressure() {
            let blocker_cell = Some(Arc::clone(&worker.blocker));
            let waiter = GraphWaiter::new(WaitGraph::get_global(), worker.id, WaitKind::Pause, blocker_cell);
            self.state = PauseState::Paused { waiter, next_check_at: Ticks::ZERO };
        }
        let PauseState::Paused { waiter, next_check_at } = &mut self.state else { return };
        *now = core.runner.core.clock.now();
        if *now < *next_check_at {
            return;
        }
        *next_check_at = *now + core.runner.convert_rate_limit(CYCLE_CHECK_PERIOD);

        self.current_queues.clear();
        for entry in entries.iter() {
            entry.append_queue_ids(&mut self.current_queues);
        }
        if self.current_queues == self.checked_queues && !waiter.needs_check() {
            return;
        }
        self.checked_queues.clone_from(&self.current_queues);
        let blockers = Vec::from_iter(entries.iter().flat_map(Backpressure::get_blockers));
        let depends_on_itself = blockers.iter().any(|group| *group == [worker.id]);
        if depends_on_itself || waiter.is_deadlocked(blockers) {
            normal_registry.set_throttled(true);
            self.state = PauseState::Throttled { next_input_at: [Ticks::ZERO; 2] };
        }
    }

    /// Returns whether `input` may be polled at `now`. While the stripe is throttled, that is true once in each period.
    pub(super) fn try_admit_input(&mut self, input: InternalInput, now: Ticks, clock: &Clock) -> bool {
        let PauseState::Throttled { next_input_at } = &mut self.state else { return true };
        let next_input_at = &mut next_input_at[input as usize];
        if now < *next_input_at {
            return false;
        }
        *next_input_at = now + clock.duration_to_ticks(MAINTENANCE_PERIOD);
        true
    }

    /// Must be called before the worker parks, so that it is woken when a downstream queue drains.
    pub fn register_wake_ups<S>(&self, core: &StripeCore<'_, S>) {
        if self.has_backpressure() {
            let waker = core.status.doorbell.make_waker();
            for entry in core.runner.context.stripe_locals.backpressure.borrow_mut().iter_mut() {
                entry.wake_when_released(&waker);
            }
        }
    }
}
