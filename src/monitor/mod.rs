//! The monitor thread, which detects starved workers and raises alarms.
//!
//! It reads the workers' atomics and the kernel's view of their threads, and never waits for a worker. It changes the
//! workers' behaviour through only two flags: one marks the time-stamp counter as untrusted, and the other freezes the
//! flight recorder.

mod diagnosis;
mod incident;
mod lanes;
mod periodic_job;
mod starvation;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use incident::IncidentTracker;
use lanes::LaneTracker;
pub(crate) use periodic_job::PeriodicJob;
use starvation::Stall;

use crate::error::{Error, ErrorKind};
use crate::health::PoisonRecord;
use crate::report::{Alarm, Cause};
use crate::runtime::Core;

const MIN_PERIOD: Duration = Duration::from_millis(1);
const MAX_PERIOD: Duration = Duration::from_millis(100);
/// The period of the kernel's clocksource watchdog.
const CLOCKSOURCE_CHECK_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(crate) struct AlarmOptions {
    pub first_reminder_after: Duration,
    pub capture_stacks: bool,
}

/// The monitor's private state for one worker.
#[derive(Default)]
struct MonitoredWorker {
    lane_tracker: LaneTracker,
    stall_incident: IncidentTracker<Stall>,
    affinity_incident: IncidentTracker<()>,
    /// Its key is `PoisonRecord::sequence_number`.
    poison_incident: IncidentTracker<u32>,
    last_poison_number: u32,
    inside_limit_incident: IncidentTracker<()>,
    /// When the monitor found `has_hit_inside_limit` set, or `None` if the flag was clear at the last check.
    inside_limit_hit_at: Option<Instant>,
}

impl MonitoredWorker {
    fn check_stall(&mut self, core: &Core, worker_index: usize, options: AlarmOptions) {
        let fault = starvation::check_worker(core, worker_index);
        // Subtracting suspended time can take a stall back below the threshold, which is not a recovery.
        let is_ongoing = |stall: &Stall| stall.is_ongoing(&core.workers[worker_index]);
        self.stall_incident.update_incident(core, worker_index, options, fault, is_ongoing);
    }

    /// The incident stays open until no inside submit has been rejected for a whole `MAX_PERIOD`.
    fn check_inside_limit(&mut self, core: &Core, worker_index: usize, options: AlarmOptions) {
        if self.inside_limit_hit_at.is_some_and(|hit_at| hit_at.elapsed() < MAX_PERIOD) {
            return;
        }
        let limit_flag = &core.workers[worker_index].has_hit_inside_limit;
        // Relaxed, twice: the flag publishes no other data.
        let has_hit_limit = limit_flag.load(Relaxed) && limit_flag.swap(false, Relaxed);
        self.inside_limit_hit_at = has_hit_limit.then(Instant::now);
        let fault = has_hit_limit.then(|| ((), core.make_alarm(worker_index, Duration::ZERO, Cause::InsideLimit)));
        self.inside_limit_incident.update_incident(core, worker_index, options, fault, |()| false);
    }

    fn check_poison(&mut self, core: &Core, worker_index: usize, options: AlarmOptions) {
        let Some(stripe) = core.stripes.get(worker_index) else { return };
        let has_new_poison = stripe.health.get_poison_count() != self.last_poison_number;
        let new_poison = if has_new_poison { stripe.health.get_latest_poison() } else { None };
        let current_poison = stripe.health.get_current_poison();
        // A stripe that has already been recovered still gets its alarm, followed by its recovery.
        if new_poison.is_some() {
            self.update_poison_incident(core, worker_index, options, new_poison);
        }
        self.update_poison_incident(core, worker_index, options, current_poison);
    }

    fn update_poison_incident(
        &mut self,
        core: &Core,
        worker_index: usize,
        options: AlarmOptions,
        poison: Option<PoisonRecord>,
    ) {
        if let Some(poison) = &poison {
            self.last_poison_number = poison.sequence_number;
        }
        let fault = poison.map(|poison| (poison.sequence_number, make_poison_alarm(core, worker_index, poison)));
        self.poison_incident.update_incident(core, worker_index, options, fault, |_| false);
    }

    fn check_affinity(&mut self, core: &Core, worker_index: usize, options: AlarmOptions) {
        let fault = diagnosis::check_affinity(core, worker_index).map(|alarm| ((), alarm));
        // Relaxed: it is only used for statistics.
        core.workers[worker_index].samples.has_drifted.store(fault.is_some(), Relaxed);
        self.affinity_incident.update_incident(core, worker_index, options, fault, |()| false);
    }
}

fn make_poison_alarm(
    core: &Core,
    worker_index: usize,
    PoisonRecord { task_name: task, message, .. }: PoisonRecord,
) -> Alarm {
    core.make_alarm(worker_index, Duration::ZERO, Cause::Poisoned { task, message })
}

/// Runs the monitor's loop until the executor has terminated.
pub(crate) fn run_monitor(core: &Core, options: AlarmOptions) {
    let mut workers = Vec::from_iter(core.workers.iter().map(|_| MonitoredWorker::default()));
    let mut affinity_checked_at = Instant::now();
    let mut clocksource_trusted_at = core.clock.can_order_events().then(Instant::now);
    loop {
        if clocksource_trusted_at.is_some_and(|trusted_at| trusted_at.elapsed() >= CLOCKSOURCE_CHECK_PERIOD) {
            let is_trusted = check_clocksource(core);
            clocksource_trusted_at = is_trusted.then(Instant::now);
        }
        // Read before the final checks, so that a stall that ended during the drain gets its recovery.
        let is_terminated = core.is_terminated();
        starvation::sample_workers(core, workers.iter_mut().map(|worker| &mut worker.lane_tracker));
        let is_affinity_check_due = affinity_checked_at.elapsed() >= MAX_PERIOD;
        for (worker_index, worker) in workers.iter_mut().enumerate() {
            worker.check_stall(core, worker_index, options);
            worker.check_poison(core, worker_index, options);
            worker.check_inside_limit(core, worker_index, options);
            if is_affinity_check_due {
                worker.check_affinity(core, worker_index, options);
                affinity_checked_at = Instant::now();
            }
        }
        if is_terminated {
            return;
        }
        core.monitor_doorbell.park(compute_period(core), || true);
        core.monitor_doorbell.take_signals();
    }
}

/// Returns whether the kernel still trusts the time-stamp counter. If not, the lanes stop using it to order submits.
fn check_clocksource(core: &Core) -> bool {
    let is_trusted = core.clock.recheck_trust().can_order_events();
    if !is_trusted {
        for registry in core.iter_registries() {
            registry.mark_counter_untrusted();
        }
        let message = "the kernel no longer uses the time-stamp counter as its clocksource; task order is preserved, \
                       but measured wait times may be wrong until the process is restarted";
        core.reporter.error.report(&Error::new(ErrorKind::Unavailable, message).with_executor(core.get_label()));
    }
    is_trusted
}

/// Returns the interval between two of the monitor's samples.
fn compute_period(core: &Core) -> Duration {
    (core.starvation_threshold / 8).clamp(MIN_PERIOD, MAX_PERIOD)
}

/// Returns an alarm for each worker that is currently starved or poisoned.
pub(crate) fn detect_starvation(core: &Core) -> Vec<Alarm> {
    let find_alarm = |worker_index: usize| {
        if let Some((_, alarm)) = starvation::check_worker(core, worker_index) {
            return Some(alarm);
        }
        let poison = core.stripes.get(worker_index)?.health.get_current_poison()?;
        Some(make_poison_alarm(core, worker_index, poison))
    };
    (0..core.workers.len()).filter_map(find_alarm).collect()
}
