//! The rounds in which a [`StripeWorker`] finds no task: it polls, runs the idle work, and finally parks.

use std::time::Duration;

use super::spin_control::SpinControl;
use super::stripe_worker::{Step, StripeWorker};
use super::wake_margin::WakeMargin;
use crate::config::Idle;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::os::minimize_timer_slack;
use crate::runtime::Phase;
use crate::stripe::{SliceBudget, Stripe};
use crate::sync::{ParkMode, Signals};

/// The number of lane polls between two readings of the clock. Counting rounds instead would lengthen the spin with
/// every lane and queue that the worker polls.
const POLLS_PER_CLOCK_READ: usize = 4096;
/// After a burst, the number of lane polls before the worker starts to fill its histograms. It exceeds the gaps within
/// a burst.
const POLLS_BEFORE_DRAIN: usize = 256;
/// The cost of polling one worker's unordered queues, in lane polls.
const POLLS_PER_QUEUE: usize = 8;
/// The cost of a round at a multi-key task or in a checkpoint, in lane polls.
const POLLS_PER_PEER_ROUND: usize = 16;
/// The cost of a round that reads the clock, in lane polls.
const POLLS_PER_SLOW_ROUND: usize = 64;
/// Within this time of a timer, every idle round reads the clock. It is well above the usual interval between readings.
const TIMER_PROXIMITY: Duration = Duration::from_micros(25);
/// The park timeout of a worker whose stripe has periodic work.
const SHORT_PARK_TIMEOUT: Duration = Duration::from_millis(1);
/// The other park timeout is the backstop for a lost notification. It equals the idle time so far, within these limits.
const MIN_BACKSTOP_TIMEOUT: Duration = Duration::from_millis(64);
const MAX_BACKSTOP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct IdleState {
    spin: SpinControl,
    /// The polls since the latest work or reading of the clock.
    poll_count: usize,
    /// Zero for a worker that must not spin.
    polls_per_clock_read: usize,
    /// From this time on, every idle round reads the clock.
    always_read_clock_from: Ticks,
    timer_proximity: Ticks,
    wake_margin: WakeMargin,
    has_reduced_timer_slack: bool,
}

impl IdleState {
    pub fn new(idle: Idle, clock: &Clock) -> Self {
        let may_spin = idle != Idle::Park;
        Self {
            spin: SpinControl::new(idle, clock),
            poll_count: 0,
            polls_per_clock_read: if may_spin { POLLS_PER_CLOCK_READ } else { 0 },
            always_read_clock_from: Ticks::MAX,
            timer_proximity: clock.duration_to_ticks(TIMER_PROXIMITY),
            wake_margin: if may_spin { WakeMargin::new(clock) } else { WakeMargin::default() },
            has_reduced_timer_slack: false,
        }
    }

    #[inline(always)]
    pub fn record_work(&mut self, has_log_backlog: bool) {
        self.spin.policy.record_work();
        self.poll_count = if has_log_backlog { POLLS_PER_CLOCK_READ - POLLS_BEFORE_DRAIN } else { 0 };
    }

    pub fn count_queue_polls(&mut self, queue_count: usize) {
        self.poll_count += queue_count * POLLS_PER_QUEUE;
    }

    pub fn count_peer_poll(&mut self) {
        self.poll_count += POLLS_PER_PEER_ROUND;
    }

    pub fn count_slow_poll(&mut self) {
        self.poll_count += POLLS_PER_SLOW_ROUND;
    }

    /// Must be called after the stripe's next timer or its set of sources may have changed.
    pub fn update_clock_read_time<S: 'static>(&mut self, stripe: &Stripe<'_, S>) {
        // A round that calls an idle hook or a source can take any time.
        self.always_read_clock_from = if stripe.has_idle_work() {
            Ticks::ZERO
        } else {
            stripe.core.next_timer_check.saturating_sub(self.timer_proximity)
        };
    }
}

impl<S: 'static> StripeWorker<'_, S> {
    /// For a round that has found nothing to run.
    #[inline(always)]
    pub(super) fn run_idle_round(&mut self) -> Step {
        let inbox = &self.stripe.core.lanes.normal;
        // A batch that is still being written does not mean that the burst has ended.
        if !inbox.saw_open_batch {
            self.backoff.record_empty_poll();
        }
        self.idle.poll_count += inbox.count_watched_lanes() + 1;
        if self.idle.poll_count < self.idle.polls_per_clock_read && self.now < self.idle.always_read_clock_from {
            return Step::Again;
        }
        self.run_idle_slow_path()
    }

    /// Runs the idle work, reads the clock, and decides whether to keep spinning.
    #[cold]
    #[inline(never)]
    fn run_idle_slow_path(&mut self) -> Step {
        // One message at a time, so that a task that arrives meanwhile does not wait for a whole time slice.
        let budget = SliceBudget { tasks: 1, ..self.scheduler.make_internal_budget(self.now) };
        let source_found_work = self.stripe.may_poll_sources() && self.poll_sources(budget);
        let stripe = &mut self.stripe;
        let hook_found_work = stripe.idle_hook.poll(&mut stripe.core, &mut stripe.pause, self.now);
        let runner = &self.pool.runner;
        self.now = runner.core.clock.now();
        if source_found_work || hook_found_work {
            self.record_work();
            return Step::Again;
        }
        // `poll_count` is not reset yet, so one poll separates each part of the drain from the next.
        if runner.meter.drain_log() && !runner.core.clock.is_virtual() {
            return Step::Again;
        }
        self.idle.poll_count = 0;

        if stripe.core.is_waiting_for_peers() && stripe.core.diagnose_peer_wait(!stripe.pause.is_paused(), self.now) {
            stripe.waiter_service.record_progress();
        }

        if stripe.core.lanes.phase >= Phase::Draining && stripe.core.lanes.is_drained() && runner.core.pool.is_drained()
        {
            return Step::Done;
        }
        if self.now >= stripe.core.next_timer_check || std::mem::take(&mut stripe.source_poller.is_pass_incomplete) {
            return Step::Again;
        }
        if stripe.core.timers.release_memory() {
            // The timers may have moved within the wheel.
            stripe.core.next_timer_check = Ticks::ZERO;
            return Step::Again;
        }
        let feed_task_count = runner.worker.counters.count_feed_tasks() - stripe.source_poller.panic_count;
        let should_spin = self.idle.spin.should_spin(runner, feed_task_count, self.now);
        if !should_spin && self.now < self.get_timer_wake_time() {
            return self.prepare_to_park();
        }
        self.run_maintenance_if_due();
        Step::Again
    }

    fn get_timer_wake_time(&self) -> Ticks {
        self.stripe.core.next_timer_check.saturating_sub(self.idle.wake_margin.ticks)
    }

    /// The worker parks only if all lanes had notifications enabled *before* the poll that has just found no task.
    fn prepare_to_park(&mut self) -> Step {
        let now = self.now;
        let lanes = &mut *self.stripe.core.lanes;
        if lanes.normal.needs_polling() || lanes.urgent.needs_polling() || lanes.pending.intersects(Signals::URGENT) {
            for inbox in lanes.get_inboxes() {
                inbox.arm_idle_lanes(now, Ticks::ZERO);
            }
            return Step::Again;
        }
        let batch_due_at = self.stripe.lane_maintenance.retire_and_flush(lanes, now);
        // The next timer may have been cancelled.
        if batch_due_at <= now || self.recheck_timers() {
            return Step::Again;
        }

        if !self.stripe.core.is_at_barrier() {
            self.stripe.pause.register_wake_ups(&self.stripe.core);
        } else if !self.stripe.core.request_barrier_wake_up() {
            return Step::Again;
        }
        let clock = self.pool.runner.core.clock;
        let timeout = if self.stripe.has_periodic_work() {
            clock.duration_to_ticks(SHORT_PARK_TIMEOUT)
        } else {
            let idle_time = self.idle.spin.policy.get_idle_time(now);
            idle_time
                .clamp(clock.duration_to_ticks(MIN_BACKSTOP_TIMEOUT), clock.duration_to_ticks(MAX_BACKSTOP_TIMEOUT))
        };
        Step::Park { deadline: batch_due_at.min(now + timeout).min(self.get_timer_wake_time()) }
    }

    fn choose_park_mode(&self) -> ParkMode {
        if self.stripe.may_poll_sources() && self.stripe.core.timers.sources.has_descriptors() {
            ParkMode::Polling
        } else if self.stripe.pause.is_paused() {
            ParkMode::Paused
        } else {
            ParkMode::Normal
        }
    }

    #[cold]
    pub(super) fn park(&mut self, deadline: Ticks) {
        let worker = self.pool.runner.worker;
        let parked_at = self.now;
        if self.idle.spin.policy.record_park() {
            worker.counters.parks.increment();
        }
        let previous_backlog = self.stripe.core.status.count_unfinished();
        let is_for_timer = deadline == self.get_timer_wake_time();
        if is_for_timer && !self.idle.has_reduced_timer_slack {
            self.idle.has_reduced_timer_slack = true;
            minimize_timer_slack();
        }

        let mode = self.choose_park_mode();
        self.pool.park(deadline, mode);

        self.now = self.pool.runner.core.clock.now();
        self.stripe.source_poller.has_fresh_events = mode == ParkMode::Polling;
        if is_for_timer && self.now >= deadline {
            self.idle.wake_margin.record_wake_latency(self.now - deadline);
        }
        self.idle.spin.record_wake_up(self.now);
        let status = self.stripe.core.status;
        let warm_up_count: u64 = status.registries.iter().map(|registry| registry.take_deferred_warm_up_count()).sum();
        let new_keyed_count = status.count_unfinished().saturating_sub(previous_backlog + warm_up_count);
        let has_new_unordered_task = worker.doorbell.has_signal(Signals::UNORDERED) && self.pool.has_task();
        worker.counters.found_parked.add(new_keyed_count + u64::from(has_new_unordered_task));

        // An early return from the poller means a readable descriptor, which must not wait for the backstop poll.
        let is_descriptor_ready = mode == ParkMode::Polling && self.now < parked_at.midpoint(deadline);
        if !is_descriptor_ready {
            self.run_backstop_poll(parked_at);
        }
    }

    /// After a park that ended without a signal: polls every lane, in case a notification was lost.
    fn run_backstop_poll(&mut self, parked_at: Ticks) {
        let worker = self.pool.runner.worker;
        if worker.doorbell.is_signalled()
            || self.stripe.core.is_poisoned()
            || self.stripe.core.is_waiting_for_peers()
            || self.stripe.pause.is_paused()
        {
            return;
        }
        self.detect_pool_use();
        let runner = &self.pool.runner;
        self.stripe.core.lanes.refresh_inboxes();
        let has_task =
            self.stripe.core.lanes.get_inboxes().map(|inbox| inbox.poll_lanes(&runner.meter)).contains(&true);
        // A shorter park had another purpose, and may have ended during a submit that was about to notify.
        let was_backstop = runner.core.clock.duration_between(parked_at, self.now) > MIN_BACKSTOP_TIMEOUT / 2;
        if has_task && was_backstop && !worker.doorbell.is_signalled() {
            worker.counters.backstop_wakes.increment();
        }
    }
}
