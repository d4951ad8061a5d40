//! Checkpoints, quiesces or drains several executors that submit to each other.

use std::fmt;
use std::mem::DropGuard;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::control::{BusyWorkers, find_busy_workers, wait_terminated};
use crate::error::{Error, ErrorKind};
use crate::runtime::{Core, OnPoison, Quiescence};
use crate::simulation::SimulationScheduler;
use crate::submit::{Handle, Reply, start_checkpoint};
use crate::wait::{Blockers, WaitRegistration};

/// The number of attempts to find a busy member. One scan can miss tasks that are moving between the members.
const MAX_BUSY_SCANS: usize = 1000;

/// A set of executors whose tasks submit to each other, such as the stages of a pipeline. The members may have
/// different state types, and may form a cycle.
///
/// A submit from a task or a hook of any member is an *inside* submit. Any other is an *outside* submit.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::{Executor, Group};
/// let checking = Executor::builder().stripes(1).build_with(|_| 100_i64)?;
/// let savings = Executor::builder().stripes(1).build_with(|_| 0_i64)?;
/// let savings_handle = savings.handle();
/// checking.execute("ann", move |balance| {
///     *balance -= 30;
///     savings_handle.execute("ann", |balance| *balance += 30).unwrap();
/// })?;
///
/// let group = Group::new().with(&checking).with(&savings);
/// let timeout = Duration::from_secs(60);
/// let read_balances = || [&checking, &savings].map(|member| member.broadcast(|balance| *balance).wait());
/// let balances = group.quiesce(timeout, read_balances)?;
/// assert_eq!(balances, [Ok(vec![70]), Ok(vec![30])]);
/// group.drain(timeout)?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Group {
    /// Sorted by the id of the first worker, so that overlapping groups quiesce their members in the same order.
    members: Vec<Arc<Core>>,
}

impl Group {
    /// Creates an empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an executor, given as itself or as a handle. Membership does not prevent it from being shut down.
    pub fn with<S: 'static>(mut self, member: &Handle<S>) -> Self {
        let core = member.get_shared_core();
        if let Err(index) = self.members.binary_search_by_key(&core.workers[0].id, |other| other.workers[0].id) {
            self.members.insert(index, Arc::clone(core));
        }
        self
    }

    /// Like [`Handle::start_checkpoint`], for all members. The hooks also see the effect of the submits between members
    /// that follow from earlier tasks, and they all see the same cut.
    ///
    /// # Errors
    /// It also fails with [`ErrorKind::Invalid`] while a checkpoint of another set of executors is in flight in a member.
    pub fn start_checkpoint(&self, offset: u64) -> Result<Reply<u64>, Error> {
        self.check_one_simulation()?;
        start_checkpoint(&self.members, offset)
    }

    /// Waits until no task is queued or running in any member, and then calls `action` while the group is quiescent.
    /// Meanwhile the members accept only the calling thread's submits, and the inside submits that result from them.
    ///
    /// Other outside submits wait regardless of the policy, and `try_execute` fails with [`ErrorKind::Full`]. Idle
    /// hooks, timers and sources are suspended.
    ///
    /// # Errors
    /// After an error, `action` has not been called, and the members resume.
    ///
    /// - [`ErrorKind::Timeout`] if `timeout` expires. The message names the workers that were still busy.
    /// - [`ErrorKind::Poisoned`] or [`ErrorKind::Closed`] if a member is poisoned or shut down.
    /// - [`ErrorKind::Deadlock`] if it is called from a member's task, or inside another `quiesce` of a member.
    pub fn quiesce<R>(&self, timeout: Duration, action: impl FnOnce() -> R) -> Result<R, Error> {
        let cores = self.validate_members()?;
        let started_at = self.read_clock();
        // The guard ends the quiesce on every path, including a panic in `action`.
        let mut quiesced_cores = DropGuard::new(Vec::new(), |cores: Vec<&Core>| {
            for core in cores {
                core.end_quiesce();
            }
        });
        for &core in &cores {
            begin_member_quiesce(core, &cores, timeout, started_at)?;
            quiesced_cores.push(core);
        }
        let worker_ids = Vec::from_iter(cores.iter().flat_map(|core| &core.workers).map(|worker| worker.id));
        let scheduler = cores.first().and_then(|core| SimulationScheduler::enter(core.wait_strategy.simulation?));
        let _suspension_guard = scheduler.map(|scheduler| scheduler.suspend_all_except(&worker_ids));
        wait_until_quiescent(&cores, OnPoison::Fail, timeout, started_at)?;
        Ok(action())
    }

    /// Rejects outside submits, stops sources, waits until the inside submits and the due timers have finished, and
    /// shuts every member down.
    ///
    /// A poisoned stripe cancels its tasks, as in any shutdown. Each member keeps its states for
    /// [`shutdown_with_states`](crate::Executor::shutdown_with_states) until it is dropped.
    ///
    /// # Errors
    /// - [`ErrorKind::Timeout`] if `timeout` expires. The message names the workers that were still busy. The members
    ///   then accept only inside submits, until `drain` is called again or each member is shut down.
    /// - [`ErrorKind::Deadlock`] if it is called from a member's task.
    pub fn drain(&self, timeout: Duration) -> Result<(), Error> {
        let cores = self.validate_members()?;
        let started_at = self.read_clock();
        for core in &cores {
            core.begin_closing(&cores);
        }
        wait_until_quiescent(&cores, OnPoison::Wait, timeout, started_at)?;
        for core in &cores {
            core.begin_draining();
        }
        for core in &cores {
            let remaining_timeout = timeout.saturating_sub(self.read_clock() - started_at);
            wait_terminated(core, Some(remaining_timeout))?;
        }
        Ok(())
    }

    /// Returns the current time, which is virtual if the members are simulated.
    fn read_clock(&self) -> Instant {
        self.members.first().map_or_else(Instant::now, |core| core.wait_strategy.now())
    }

    fn check_one_simulation(&self) -> Result<(), Error> {
        let is_in_other_simulation =
            |core: &&Arc<Core>| core.wait_strategy.simulation != self.members[0].wait_strategy.simulation;
        let Some(core) = self.members.iter().find(is_in_other_simulation) else { return Ok(()) };
        let message = "the members of a group must all belong to the same simulation, or all to none";
        Err(Error::new_invalid(message).with_executor(core.get_label()))
    }

    /// Returns the members, or an error if the calling thread cannot wait for one of them.
    fn validate_members(&self) -> Result<Vec<&Core>, Error> {
        self.check_one_simulation()?;
        for core in &self.members {
            let error = if core.wait_strategy.is_forked() {
                Error::from(ErrorKind::Forked)
            } else if core.is_caller_inside() || core.lifecycle.is_quiesced_by_caller() {
                let message = "deadlock: a group cannot wait for the task or the `quiesce` that it is called from";
                Error::new(ErrorKind::Deadlock, message)
            } else {
                continue;
            };
            return Err(error.with_executor(core.get_label()));
        }
        Ok(self.members.iter().map(Arc::as_ref).collect())
    }
}

/// Moves `core` to the `Quiesced` phase. If another thread is quiescing it, this first waits for that quiesce to end.
fn begin_member_quiesce(core: &Core, group: &[&Core], timeout: Duration, started_at: Instant) -> Result<(), Error> {
    let poll = |registration: &mut WaitRegistration<Core>, waker: Option<&Waker>| {
        if core.is_shut_down() {
            return Some(Err(ErrorKind::Closed));
        }
        if core.lifecycle.is_open() && core.begin_quiesce(group) {
            return Some(Ok(()));
        }
        if let Some(waker) = waker {
            core.wake_after_quiesce(registration, waker);
        }
        None
    };
    let strategy = core.wait_strategy.with_timeout(Some(timeout)).subtract_elapsed_time(started_at);
    let error = match strategy.block_until(&mut WaitRegistration::default(), poll, |_| Blockers::new()).flatten() {
        Ok(()) => return Ok(()),
        Err(ErrorKind::Timeout) => Error::new(ErrorKind::Timeout, "timed out waiting for another thread's `quiesce`"),
        Err(kind) => Error::from(kind),
    };
    Err(error.with_executor(core.get_label()))
}

fn wait_until_quiescent(
    cores: &[&Core],
    on_poison: OnPoison,
    timeout: Duration,
    started_at: Instant,
) -> Result<(), Error> {
    let Some(first_core) = cores.first() else { return Ok(()) };
    let mut quiescence = Quiescence::new(cores.to_vec(), on_poison, u64::MAX);
    let strategy = first_core.wait_strategy.with_timeout(Some(timeout)).subtract_elapsed_time(started_at);
    match strategy.block_until(&mut quiescence, Quiescence::poll, Quiescence::get_blockers) {
        Ok(outcome) => outcome,
        Err(kind) => Err(make_quiescence_error(cores, kind)),
    }
}

/// Attributes a failed wait to the first busy member. `cores` must not be empty.
fn make_quiescence_error(cores: &[&Core], kind: ErrorKind) -> Error {
    let busy_members = find_busy_members(cores);
    let (core, stripe) = match busy_members.first() {
        Some((core, workers)) => (*core, workers.first_index),
        None => (cores[0], None),
    };
    if kind != ErrorKind::Timeout {
        return core.make_wait_error(kind);
    }
    let names =
        Vec::from_iter(busy_members.iter().map(|(core, workers)| format!("{} of {}", workers.description, core.name)));
    let description = if names.is_empty() { "tasks that have just finished".into() } else { names.join("; ") };
    let message = format!("timed out waiting for the group to become quiescent; still busy: {description}");
    let error = core.make_wait_error(Error::new(kind, message));
    match stripe {
        Some(stripe) => error.with_stripe(stripe),
        None => error,
    }
}

fn find_busy_members<'a>(cores: &[&'a Core]) -> Vec<(&'a Core, BusyWorkers)> {
    for _ in 0..MAX_BUSY_SCANS {
        let busy_members = Vec::from_iter(cores.iter().filter_map(|&core| Some((core, find_busy_workers(core)?))));
        if !busy_members.is_empty() {
            return busy_members;
        }
    }
    Vec::new()
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.members.iter().map(|core| core.name)).finish()
    }
}
