//! Manages the workers' threads: replaces those that die, and starts helpers under a backlog.
//!
//! ```text
//! Vacant --backlog--> Pending --started--> Running --exited--> Vacant
//!                      |   ^------died-------'
//!                      '--five failed starts--> Abandoned
//! ```

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind};
use crate::os::thread;
use crate::report::Cause;
use crate::runtime::Core;

const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// If a thread dies after running this long, its death is unrelated to earlier ones, and the backoff is reset.
const BACKOFF_RESET_UPTIME: Duration = Duration::from_secs(10);
/// After this many consecutive threads fail to start, or die before finishing a task, the worker's tasks are cancelled.
const MAX_FAILED_STARTS: u32 = 5;
/// A backlog must persist this long before another helper is started.
const MIN_BACKLOG_DURATION: Duration = Duration::from_millis(1);

/// The supervisor's operations that depend on the type of the stripes' state.
pub(crate) trait Launcher: Send + Sync {
    fn start_thread(self: Arc<Self>, worker_index: usize) -> Result<JoinHandle<()>, Error>;

    /// Cancels the tasks of a worker that has no thread.
    fn cancel_queued_tasks(&self, worker_index: usize, cause: &Error);
}

/// The state of one worker's thread. See the module's documentation for the transitions.
enum ThreadSlot {
    Vacant,
    Running {
        handle: JoinHandle<()>,
        started_at: Instant,
        death_count: u32,
        failed_start_count: u32,
        /// The worker's count of finished tasks when this thread was started.
        initial_finished_count: u64,
    },
    Pending {
        start_at: Instant,
        death_count: u32,
        failed_start_count: u32,
    },
    Abandoned(Error),
}

/// Owns the workers' threads, and joins them when it is dropped. The executor must be closed before that.
pub(crate) struct WorkerThreads {
    launcher: Arc<dyn Launcher>,
    slots: Vec<ThreadSlot>,
    /// Threads whose workers have exited, but which have not terminated yet.
    exiting_threads: Vec<JoinHandle<()>>,
    backlog_since: Option<Instant>,
}

fn compute_backoff(failure_count: u32) -> Duration {
    INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(failure_count)).min(MAX_BACKOFF)
}

impl WorkerThreads {
    pub fn new(launcher: Arc<dyn Launcher>, worker_count: usize) -> Self {
        let slots = (0..worker_count).map(|_| ThreadSlot::Vacant).collect();
        Self { launcher, slots, exiting_threads: Vec::new(), backlog_since: None }
    }

    /// Takes ownership of the initial thread of the worker at `worker_index`.
    pub fn adopt_thread(&mut self, worker_index: usize, handle: JoinHandle<()>) {
        self.slots[worker_index] = ThreadSlot::Running {
            handle,
            started_at: Instant::now(),
            death_count: 0,
            failed_start_count: 0,
            initial_finished_count: 0,
        };
    }

    /// Joins, replaces and starts threads as needed. Returns whether to call it again after `BUSY_PERIOD`.
    pub(super) fn run_maintenance(&mut self, core: &Core) -> bool {
        // This comes first, so that the slot of a helper that has just exited is available for a new backlog.
        for (slot, worker) in self.slots.iter_mut().zip(&core.workers) {
            if matches!(slot, ThreadSlot::Running { .. })
                && worker.has_exited()
                && let ThreadSlot::Running { handle, .. } = std::mem::replace(slot, ThreadSlot::Vacant)
            {
                self.exiting_threads.push(handle);
            }
        }
        for handle in self.exiting_threads.extract_if(.., |handle| handle.is_finished()) {
            thread::reap_thread(handle);
        }
        let mut has_pending_work = self.check_backlog(core);
        for worker_index in 0..self.slots.len() {
            let slot = std::mem::replace(&mut self.slots[worker_index], ThreadSlot::Vacant);
            self.slots[worker_index] = self.advance_slot(core, worker_index, slot);
            has_pending_work |= matches!(self.slots[worker_index], ThreadSlot::Pending { .. });
        }
        has_pending_work
    }

    /// Performs any transition of `slot` that is due, and returns the new state.
    fn advance_slot(&self, core: &Core, worker_index: usize, slot: ThreadSlot) -> ThreadSlot {
        let worker = &core.workers[worker_index];
        let now = Instant::now();
        let finished_count = worker.counters.count_finished();
        match slot {
            ThreadSlot::Running { handle, started_at, death_count, failed_start_count, initial_finished_count }
                if handle.is_finished() || worker.get_thread_id().is_some_and(thread::is_dead) =>
            {
                thread::reap_thread(handle);
                worker.set_thread_id(0);
                if worker.has_exited() {
                    return ThreadSlot::Vacant;
                }
                report_thread_death(core, worker_index);
                let death_count = if now - started_at < BACKOFF_RESET_UPTIME { death_count + 1 } else { 1 };
                let had_started = finished_count > initial_finished_count || !worker.counters.is_in_hook();
                let failed_start_count = if had_started { 0 } else { failed_start_count + 1 };
                if failed_start_count == MAX_FAILED_STARTS {
                    let message = format!("{MAX_FAILED_STARTS} consecutive threads died during startup");
                    return self.abandon_worker(core, worker_index, Error::new(ErrorKind::ThreadLost, message));
                }
                let start_at = now + compute_backoff(death_count - 1);
                ThreadSlot::Pending { start_at, death_count, failed_start_count }
            }
            ThreadSlot::Pending { start_at, death_count, failed_start_count } if now >= start_at => {
                match Arc::clone(&self.launcher).start_thread(worker_index) {
                    Ok(handle) => {
                        if death_count > 0 {
                            worker.revival_count.increment();
                        }
                        ThreadSlot::Running {
                            handle,
                            started_at: now,
                            death_count,
                            failed_start_count,
                            initial_finished_count: finished_count,
                        }
                    }
                    Err(cause) => {
                        core.reporter.error.report(&cause.clone().with_executor(core.get_label()));
                        let failed_start_count = failed_start_count + 1;
                        if failed_start_count == MAX_FAILED_STARTS {
                            return self.abandon_worker(core, worker_index, cause);
                        }
                        let start_at = now + compute_backoff(failed_start_count);
                        ThreadSlot::Pending { start_at, death_count, failed_start_count }
                    }
                }
            }
            ThreadSlot::Abandoned(cause) => self.abandon_worker(core, worker_index, cause),
            unchanged_slot => unchanged_slot,
        }
    }

    /// Cancels the worker's queued tasks with `cause`, and returns the new state of its slot.
    fn abandon_worker(&self, core: &Core, worker_index: usize, cause: Error) -> ThreadSlot {
        self.launcher.cancel_queued_tasks(worker_index, &cause);
        // A helper's slot can be retried at the next backlog.
        if worker_index < core.stripes.len() { ThreadSlot::Abandoned(cause) } else { ThreadSlot::Vacant }
    }

    /// Schedules one more helper if a backlog has persisted. Returns whether the backlog must be checked again soon.
    fn check_backlog(&mut self, core: &Core) -> bool {
        let now = Instant::now();
        let helper_slots = &mut self.slots[core.stripes.len()..];
        let is_helper_pending = helper_slots.iter().any(|slot| matches!(slot, ThreadSlot::Pending { .. }));
        let Some(vacant_slot) = helper_slots.iter_mut().find(|slot| matches!(slot, ThreadSlot::Vacant)) else {
            return false;
        };
        if !core.pool.has_backlog() {
            // Poll for one more period, so that a steady stream of submits rarely has to notify the supervisor.
            let had_backlog = self.backlog_since.take().is_some();
            // Relaxed: if a submit reads the stale flag, that extra poll finds its task.
            let was_notified = core.pool.is_supervisor_alerted.swap(false, Relaxed);
            return had_backlog || was_notified;
        }
        let backlog_since = *self.backlog_since.get_or_insert(now);
        if now - backlog_since >= MIN_BACKLOG_DURATION && !is_helper_pending {
            *vacant_slot = ThreadSlot::Pending { start_at: now, death_count: 0, failed_start_count: 0 };
            self.backlog_since = Some(now);
        }
        true
    }
}

fn report_thread_death(core: &Core, worker_index: usize) {
    core.reporter.starvation.report(&core.make_alarm(worker_index, Duration::ZERO, Cause::ThreadDead));
    let message = format!("the thread of {} died, and will be replaced", core.format_role(worker_index));
    let error = Error::new(ErrorKind::ThreadLost, message).with_stripe(worker_index).with_executor(core.get_label());
    core.reporter.error.report(&error);
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        for slot in self.slots.drain(..) {
            if let ThreadSlot::Running { handle, .. } = slot {
                thread::reap_thread(handle);
            }
        }
        for handle in self.exiting_threads.drain(..) {
            thread::reap_thread(handle);
        }
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;
    use crate::os::clock::Clock;
    use crate::placement::{ResolvedPlacement, WorkerPlacement};

    #[test]
    fn first_submit_after_a_helper_has_exited_notifies_the_supervisor() {
        let builder =
            crate::Executor::builder().reserve_for_keyed([0]).helpers(0..=1).helper_keep_alive(Duration::ZERO);
        let placement =
            ResolvedPlacement { stripes: vec![(WorkerPlacement::UNPINNED, None)], ..ResolvedPlacement::default() };
        let (handle, launch) =
            crate::executor::assemble_executor(builder, placement, Clock::get(), |_, _| Ok(())).unwrap();
        let core = Arc::clone(&launch.core);
        let mut threads = WorkerThreads::new(Arc::new(launch), 2);
        for task_count in 1..=3 {
            core.supervisor_doorbell.take_signals();
            handle.execute_any(|| ()).unwrap();
            assert!(core.supervisor_doorbell.is_signalled());
            while core.workers[1].has_exited() && handle.stats().total.completed < task_count {
                threads.run_maintenance(&core);
            }
            while !core.workers[1].has_exited() {
                std::thread::yield_now();
            }
            // Emulates the supervisor from the helper's last notification until it parks for `IDLE_PERIOD`.
            while threads.run_maintenance(&core) {}
        }
    }
}
