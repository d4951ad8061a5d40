//! The methods of `Handle` that close the executor or wait for its termination.

use std::task::Waker;
use std::time::Duration;

use crate::admission::Readiness;
use crate::error::{Error, ErrorKind};
use crate::placement::format_cpu_list;
use crate::primitives::lock;
use crate::runtime::Core;
use crate::submit::Handle;
use crate::wait::{WaitReason, WaitRegistration};

impl<S: 'static> Handle<S> {
    /// Starts a shutdown and returns immediately. Submits from outside the executor are rejected from now on.
    ///
    /// The stripes run the accepted tasks and the due timers. They also run the tasks that those submit to this
    /// executor, for at least 32 generations. Then they exit.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
    /// let handle = executor.handle();
    /// handle.close();
    /// assert!(handle.is_shutdown());
    /// if handle.wait_terminated(Some(Duration::from_secs(5))).is_err() {
    ///     handle.abort();
    ///     handle.wait_terminated(None)?;
    /// }
    /// assert!(handle.is_terminated());
    /// # anyhow::Ok(())
    /// ```
    pub fn close(&self) {
        self.core().shut_down();
    }

    /// Like [`close`](Self::close), but every submit is rejected, and tasks that have not started are dropped and
    /// counted as cancelled.
    pub fn abort(&self) {
        self.core().abort();
    }

    /// Returns whether the executor rejects submits from outside.
    pub fn is_shutdown(&self) -> bool {
        self.core().is_shut_down()
    }

    /// Returns whether the executor is shut down, every accepted task has run or been cancelled, and `on_stripe_stop`
    /// has returned on each stripe. The states are dropped or returned when the [`Executor`](crate::Executor) is shut
    /// down or dropped.
    pub fn is_terminated(&self) -> bool {
        let is_terminated = self.core().is_terminated();
        if !is_terminated && self.core().is_shut_down() {
            self.core().wait_strategy.yield_to_simulation();
        }
        is_terminated
    }

    /// Blocks until [`is_terminated`](Self::is_terminated) is true. It does not close the executor.
    ///
    /// # Errors
    /// - [`ErrorKind::Timeout`] if `timeout` expires. The message names the stripes and helpers that are still busy.
    /// - [`ErrorKind::Deadlock`] if it is called from one of the executor's own tasks.
    pub fn wait_terminated(&self, timeout: Option<Duration>) -> Result<(), Error> {
        wait_terminated(self.core(), timeout)
    }
}

pub(super) fn wait_terminated(core: &Core, timeout: Option<Duration>) -> Result<(), Error> {
    wait_for_stripes(core, timeout, |stripe| core.workers[stripe].has_exited())
}

/// Blocks until `has_ended` returns true for every stripe index.
pub(super) fn wait_for_stripes(
    core: &Core,
    timeout: Option<Duration>,
    has_ended: impl Fn(usize) -> bool,
) -> Result<(), Error> {
    if !core.wait_strategy.is_forked() && core.is_caller_inside() {
        return Err(core.make_wait_error(ErrorKind::Deadlock));
    }
    let poll = |registration: &mut WaitRegistration<Core>, waker: Option<&Waker>| {
        if let Some(waker) = waker {
            registration.register(&core.exit_waiters, WaitReason::Progress, waker, |_| Readiness::NotReady);
        }
        (0..core.stripes.len()).all(&has_ended).then_some(())
    };
    // Termination depends on every worker, and on each outside thread that is running an unordered task.
    let get_blockers = |_: &WaitRegistration<Core>| {
        let runner_ids = core.list_unordered_runners().into_iter().map(|(id, _)| id);
        core.workers.iter().map(|worker| worker.id).chain(runner_ids).map(|id| vec![id]).collect()
    };
    match core.wait_strategy.with_timeout(timeout).block_until(&mut WaitRegistration::default(), poll, get_blockers) {
        Err(ErrorKind::Timeout) => match (0..core.stripes.len()).find(|&stripe| !has_ended(stripe)) {
            Some(running_stripe) => Err(make_timeout_error(core, running_stripe)),
            None => Ok(()),
        },
        Err(kind) => Err(core.make_wait_error(kind)),
        Ok(()) => {
            super::simulate::finish_simulated_actors(core);
            Ok(())
        }
    }
}

/// Names the busy workers, or `running_stripe` if there are none. They may differ, because a drained stripe does not
/// exit until the last unordered task has finished, on whichever worker.
fn make_timeout_error(core: &Core, running_stripe: usize) -> Error {
    let busy_workers = find_busy_workers(core).unwrap_or_else(|| BusyWorkers {
        first_index: Some(running_stripe),
        description: format!("stripe {running_stripe}"),
    });
    let message = format!("timed out waiting for termination; still busy: {}", busy_workers.description);
    let error = core.make_wait_error(Error::new(ErrorKind::Timeout, message));
    match busy_workers.first_index {
        Some(index) => error.with_stripe(index),
        None => error,
    }
}

/// The threads that prevent an executor from terminating or from becoming quiescent.
pub(super) struct BusyWorkers {
    pub first_index: Option<usize>,
    /// For example, "stripe 0-2 and helper 1".
    pub description: String,
}

/// Returns the workers that are running user code or, if there are none, those that have a backlog. Returns `None` if
/// all workers are idle.
pub(super) fn find_busy_workers(core: &Core) -> Option<BusyWorkers> {
    let loads = Vec::from_iter((0..core.workers.len()).map(|index| core.get_load(index)));
    let has_task_on_caller = !lock(&core.callers).is_empty();
    let mut indices = Vec::from_iter((0..loads.len()).filter(|&index| loads[index].running_name.is_some()));
    if indices.is_empty() && !has_task_on_caller {
        indices.extend((0..loads.len()).filter(|&index| loads[index].queued_count > 0));
    }

    let stripes = Vec::from_iter(indices.iter().copied().filter(|&index| core.get_helper_number(index).is_none()));
    let helpers = Vec::from_iter(indices.iter().filter_map(|&index| core.get_helper_number(index)));
    let mut names = Vec::new();
    for (role, numbers) in [("stripe", stripes), ("helper", helpers)] {
        if !numbers.is_empty() {
            names.push(format!("{role} {}", format_cpu_list(&numbers)));
        }
    }
    if has_task_on_caller {
        names.push("a task that is running on its caller".to_owned());
    }
    if names.is_empty() {
        return None;
    }
    Some(BusyWorkers { first_index: indices.first().copied(), description: names.join(" and ") })
}
