//! Diagnoses the cause of a stall from the kernel's view of the worker's thread, without involving the worker.

use std::time::Duration;

use crate::os::Ticks;
use crate::os::affinity;
use crate::os::thread::{self, ThreadState};
use crate::report::{Alarm, Cause};
use crate::runtime::{Core, WorkerStatus};

/// A runnable thread whose CPU usage is below this is starved of CPU time. One competing thread reduces it to 50%.
const MIN_CPU_PERCENT: u8 = 70;
/// A shorter window covers only one time slice of the kernel's scheduler, so its CPU usage is meaningless.
const MIN_WINDOW_NS: u64 = 5_000_000;

struct ThreadObservation {
    is_in_task: bool,
    state: Option<ThreadState>,
    cpu_percent: Option<u8>,
    /// The thread's affinity mask, if that differs from the CPU that it was pinned to.
    changed_affinity: Option<Vec<usize>>,
}

fn classify_stall(observation: ThreadObservation) -> Cause {
    let low_cpu_percent = observation.cpu_percent.filter(|&percent| percent < MIN_CPU_PERCENT);
    match (observation.state, low_cpu_percent, observation.changed_affinity) {
        (Some(ThreadState::Dead), ..) => Cause::ThreadDead,
        (Some(ThreadState::Runnable), Some(_), Some(cpus)) => Cause::PinDrifted { cpus },
        (Some(ThreadState::Runnable), Some(cpu_percent), None) => Cause::KeptOffCpu { cpu_percent },
        _ if !observation.is_in_task => Cause::BacklogNotServed,
        (Some(ThreadState::Runnable), None, _) => Cause::Computing,
        (Some(ThreadState::Blocked(kernel_function)), ..) => Cause::Blocked { kernel_function },
        (None, ..) => Cause::Unknown,
    }
}

/// Returns the affinity mask of a pinned worker's thread, if it is no longer exactly the pinned CPU.
fn read_changed_affinity(worker: &WorkerStatus) -> Option<Vec<usize>> {
    let pinned_cpu = worker.placement.cpu?;
    let cpus = affinity::get_thread_cpus(worker.get_thread_id()?).ok()?;
    (cpus != [pinned_cpu] && !worker.has_exited()).then_some(cpus)
}

/// Starts the window over which a stalled thread's CPU usage is measured. Only the monitor may call it.
///
/// The window restarts while the thread sleeps, because a sleeping thread is not waiting for a CPU.
pub(super) fn update_cpu_window(worker: &WorkerStatus, is_stalled: bool, now: Ticks) {
    let samples = &worker.samples;
    let Some(thread_id) = worker.get_thread_id().filter(|_| is_stalled) else {
        samples.cpu_sampled_at.set(Ticks::ZERO);
        return;
    };
    let needs_new_window = samples.cpu_sampled_at.get() == Ticks::ZERO
        || thread::read_thread_state(thread_id) != Some(ThreadState::Runnable);
    if needs_new_window && let Some(cpu_ns) = thread::get_cpu_time_ns(thread_id) {
        samples.cpu_ns.set(cpu_ns);
        samples.cpu_sampled_at.set(now);
    }
}

/// Returns `None` if there is no window, or if it is shorter than `MIN_WINDOW_NS`.
fn measure_cpu_percent(core: &Core, worker: &WorkerStatus) -> Option<u8> {
    let sampled_at = worker.samples.cpu_sampled_at.get();
    if sampled_at == Ticks::ZERO {
        return None;
    }
    let used_ns = thread::get_cpu_time_ns(worker.get_thread_id()?)?.saturating_sub(worker.samples.cpu_ns.get());
    let window_ns = core.clock.ns_between(sampled_at, core.clock.now());
    (window_ns >= MIN_WINDOW_NS).then(|| (used_ns * 100 / window_ns).min(100) as u8)
}

/// Returns the reason why the worker at `worker_index` makes no progress.
pub(super) fn diagnose_stall(core: &Core, worker_index: usize) -> Cause {
    let worker = &core.workers[worker_index];
    if let Some(cause) = diagnose_blocker(worker) {
        return cause;
    }
    classify_stall(ThreadObservation {
        is_in_task: core.get_load(worker_index).running_name.is_some(),
        state: worker.get_thread_id().map_or(Some(ThreadState::Dead), thread::read_thread_state),
        cpu_percent: measure_cpu_percent(core, worker),
        changed_affinity: read_changed_affinity(worker),
    })
}

/// Returns [`Cause::HeldUp`] if `worker` is waiting for another worker.
pub(super) fn diagnose_blocker(worker: &WorkerStatus) -> Option<Cause> {
    worker.blocker.load().map(|(executor, stripe)| Cause::HeldUp { executor, stripe })
}

/// Returns an alarm if the affinity of the worker at `worker_index` has changed since it was pinned.
pub(super) fn check_affinity(core: &Core, worker_index: usize) -> Option<Alarm> {
    let cpus = read_changed_affinity(&core.workers[worker_index])?;
    Some(core.make_alarm(worker_index, Duration::ZERO, Cause::PinDrifted { cpus }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use ThreadState::{Blocked, Dead, Runnable};

    #[test]
    fn each_observation_is_classified_as_the_expected_cause() {
        let futex_wait = Some("futex_wait".to_owned());
        let cases = [
            (true, Some(Runnable), Some(99), None, Cause::Computing),
            (true, Some(Runnable), None, None, Cause::Computing),
            (true, Some(Runnable), Some(99), Some(vec![0, 1]), Cause::Computing),
            (true, Some(Blocked(futex_wait.clone())), Some(0), None, Cause::Blocked { kernel_function: futex_wait }),
            (true, Some(Runnable), Some(50), None, Cause::KeptOffCpu { cpu_percent: 50 }),
            (false, Some(Runnable), Some(0), None, Cause::KeptOffCpu { cpu_percent: 0 }),
            (true, Some(Runnable), Some(10), Some(vec![3]), Cause::PinDrifted { cpus: vec![3] }),
            (false, Some(Blocked(None)), Some(0), None, Cause::BacklogNotServed),
            (false, Some(Runnable), Some(100), None, Cause::BacklogNotServed),
            (true, Some(Dead), None, None, Cause::ThreadDead),
            (true, None, None, None, Cause::Unknown),
        ];
        for (is_in_task, state, cpu_percent, changed_affinity, expected_cause) in cases {
            let observation = ThreadObservation { is_in_task, state, cpu_percent, changed_affinity };
            assert_eq!(classify_stall(observation), expected_cause);
        }
    }
}
