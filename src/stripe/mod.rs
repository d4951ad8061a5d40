//! A stripe: a partition of the keys, with its lanes, state, timers and sources.
//!
//! A stripe has no loop. Its worker asks what is ready, decides what to run and for how long, and passes in the time.
//!
//! | module | responsibility |
//! | --- | --- |
//! | `core`, `state`, `panic` | [`StripeCore`]: the user's state, and the code that runs against it |
//! | `barrier`, `checkpoint`, `peer_wait` | the stripe's part in a multi-key task or a checkpoint, and its wait for the others |
//! | `batch` | when the batch-end hook runs, and what a flush learns of it |
//! | `lanes`, `inbox`, `watch` | which lanes are polled, and which lane's task runs next |
//! | `lane_maintenance` | periodic work on the lanes |
//! | `timer_driver`, `timer_cutoff`, `source_poller`, `idle_hook` | the work that does not come from a lane |
//! | `pause` | back-pressure from a downstream stage |
//! | `waiter_service` | waking the callers that wait for this stripe |

mod barrier;
mod batch;
mod checkpoint;
mod core;
mod hooks;
mod idle_hook;
mod inbox;
mod lane_maintenance;
mod lanes;
mod panic;
mod pause;
mod peer_wait;
mod source_poller;
mod state;
mod timer_cutoff;
mod timer_driver;
mod waiter_service;
mod watch;

use std::time::Duration;

pub(crate) use hooks::{BatchLimit, Hooks, StateLifecycle};
use idle_hook::IdleHook;
use lane_maintenance::LaneMaintenance;
pub(crate) use lanes::StripeLanes;
use pause::Pause;
pub(crate) use source_poller::SourceOutcome;
use source_poller::SourcePoller;
use timer_driver::TimerDriver;
use waiter_service::WaiterService;

use self::core::StripeCore;
use crate::config::Idle;
use crate::os::Ticks;
use crate::runtime::{Phase, TaskRunner};
use crate::sync::Signals;

/// The period of lane maintenance, and of other work that is rate-limited.
pub(crate) const MAINTENANCE_PERIOD: Duration = Duration::from_millis(1);

/// A time slice ends after `tasks` tasks, or after the first task that is known to have ended at or after `deadline`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SliceBudget {
    pub tasks: u64,
    pub deadline: Ticks,
}

pub(crate) struct Stripe<'a, S> {
    pub core: StripeCore<'a, S>,
    pub timer_driver: TimerDriver,
    pub source_poller: SourcePoller,
    pub idle_hook: IdleHook,
    pub pause: Pause,
    pub waiter_service: WaiterService,
    pub lane_maintenance: LaneMaintenance,
}

impl<'a, S: 'static> Stripe<'a, S> {
    /// The stripe has no state until [`StripeCore::start`]. `idle` is its worker's strategy.
    pub fn new(
        runner: TaskRunner<'a>,
        lanes: &'a mut StripeLanes<S>,
        lifecycle: &'a StateLifecycle<S>,
        idle: Idle,
    ) -> Self {
        Self {
            timer_driver: TimerDriver::default(),
            source_poller: SourcePoller::default(),
            idle_hook: IdleHook::default(),
            pause: Pause::default(),
            waiter_service: WaiterService::new(runner.convert_rate_limit(MAINTENANCE_PERIOD)),
            lane_maintenance: LaneMaintenance::new(runner.core, idle),
            core: StripeCore::new(runner, lanes, lifecycle),
        }
    }

    /// Takes the signals from the doorbell, and returns them.
    pub fn handle_signals(&mut self) -> Signals {
        let doorbell = &self.core.status.doorbell;
        if !doorbell.is_signalled() {
            return Signals::NONE;
        }
        let signals = doorbell.take_signals();
        if signals.intersects(Signals::WARM_UP) {
            self.core.lanes.refresh_inboxes();
            if self.core.runner.can_use_pool() {
                self.core.lanes.pending.insert(Signals::UNORDERED);
            }
        }
        if signals.intersects(Signals::TIMERS) {
            self.core.next_timer_check = Ticks::ZERO;
        }
        self.core.lanes.handle_signals(signals);
        self.waiter_service.record_progress();
        signals
    }

    /// Returns whether back-pressure forbids normal and unordered tasks. It requires the pending signal `PAUSE`.
    pub fn update_pause(&mut self, now: &mut Ticks) -> bool {
        self.pause.update(&self.core, now);
        if !self.pause.has_backpressure() {
            self.core.lanes.pending.remove(Signals::PAUSE);
            self.waiter_service.record_progress();
        }
        self.pause.is_paused()
    }

    /// Returns whether an urgent task is ready. It requires the pending signal `URGENT`.
    pub fn poll_urgent_lanes(&mut self, now: Ticks) -> bool {
        let inbox = &mut self.core.lanes.urgent;
        let was_polled = inbox.needs_polling();
        let is_ready = inbox.poll_lanes(&self.core.runner.meter);
        if is_ready {
            // The order across producers requires this between the poll and the run: see `inbox`.
            self.handle_signals();
        } else if was_polled {
            inbox.arm_idle_lanes(now, self.lane_maintenance.urgent_poll_timeout);
        } else {
            self.core.lanes.pending.remove(Signals::URGENT);
        }
        is_ready
    }

    /// Returns whether a timer is due.
    pub fn poll_timers(&mut self, now: Ticks) -> bool {
        if now >= self.core.next_timer_check && self.core.check_timers() {
            return true;
        }
        self.core.lanes.phase > Phase::Open && self.timer_driver.check_closing_timers(&mut self.core)
    }

    pub fn may_poll_sources(&self) -> bool {
        !self.core.timers.sources.is_empty()
            && self.core.may_run_internal_tasks()
            && !self.pause.is_paused()
            && !self.core.is_waiting_for_peers()
    }

    pub fn poll_sources(&mut self, budget: SliceBudget, now: &mut Ticks) -> SourceOutcome {
        self.source_poller.poll(&mut self.core, &mut self.pause, budget, now)
    }

    /// Returns whether the stripe has user code that is polled whenever it is idle.
    pub fn has_idle_work(&self) -> bool {
        self.core.lifecycle.hooks.idle.is_some() || !self.core.timers.sources.is_empty()
    }

    /// Returns whether the stripe must be polled again soon, even without a notification.
    pub fn has_periodic_work(&self) -> bool {
        let needs_source_poll = self.may_poll_sources()
            && (self.core.timers.sources.has_source_without_descriptor() || self.source_poller.is_backing_off());
        self.pause.has_backpressure()
            || self.core.is_waiting_for_peers()
            || self.waiter_service.has_deferred_work(self.core.lanes.pending)
            || self.core.lifecycle.hooks.idle.is_some()
            || needs_source_poll
    }
}
