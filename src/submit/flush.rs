//! The implementation of the flush methods, which wait for the tasks accepted so far.

use std::time::Duration;

use super::table::make_stripe_index_error;
use crate::error::{Error, ErrorKind, TaskStatus};
use crate::health::HealthStage;
use crate::runtime::{Core, Flush, OnPoison};

/// The check that follows a flush's wait: no task of `workers` was cancelled, and no batch-end hook failed.
struct OutcomeCheck<'a> {
    core: &'a Core,
    /// Each worker's index, and the number of its failed batches that had been reported when the flush began.
    workers: Vec<(usize, u64)>,
}

impl<'a> OutcomeCheck<'a> {
    fn new(core: &'a Core, workers: impl Iterator<Item = usize>) -> Self {
        let workers = workers.map(|index| (index, core.workers[index].flush_failures.get_reported_count()));
        Self { core, workers: workers.collect() }
    }

    fn check_workers(&self) -> Result<(), Error> {
        let mut outcome = Ok(());
        // The loop continues after an error, so that the next flush does not report another stripe's failure from the
        // same incident.
        for &(index, reported_count) in &self.workers {
            let batch_outcome = self.core.workers[index].flush_failures.check_failures_since(reported_count);
            if outcome.is_ok() {
                outcome = self.check_no_task_was_cancelled(index).and(batch_outcome);
            }
        }
        outcome
    }

    /// These errors are permanent. A helper whose thread failed to start may get one later, so its cancelled tasks are
    /// reported as a failed batch instead.
    fn check_no_task_was_cancelled(&self, index: usize) -> Result<(), Error> {
        let worker = &self.core.workers[index];
        let health = self.core.stripes.get(index).map(|stripe| &stripe.health);
        // The worker read the phase and updated this count before it finished any task that this flush waited for.
        let cancelled_count = worker.counters.cancelled_tasks.get();
        let error = if let Some(cause) = health.and_then(|health| health.get_stop_cause()) {
            cause.clone()
        } else if let Some(health) = health
            && health.get_stage() == HealthStage::Abandoned
            && let Some(poison) = health.get_latest_poison()
        {
            poison.make_error(ErrorKind::Poisoned, "it was shut down before a repair")
        } else if cancelled_count > 0 && self.core.lifecycle.is_aborting() {
            let message = format!("{} has cancelled {cancelled_count} tasks", self.core.format_role(index));
            Error::new(ErrorKind::Cancelled, message).with_stripe(index).with_executor(self.core.get_label())
        } else {
            return Ok(());
        };
        Err(error.with_task_status(if cancelled_count > 0 { TaskStatus::Partial } else { TaskStatus::Ran }))
    }
}

/// Begins a flush of the whole executor. Fails in a forked child, or if the flush would wait for the calling task.
fn begin_executor_flush(core: &Core) -> Result<(OutcomeCheck<'_>, Flush<'_>), Error> {
    if core.wait_strategy.is_forked() {
        return Err(core.make_wait_error(ErrorKind::Forked));
    }
    if core.is_caller_inside() {
        let message = "deadlock: a flush from the executor's own task would wait for that task";
        return Err(core.make_wait_error(Error::new(ErrorKind::Deadlock, message)));
    }
    Ok((OutcomeCheck::new(core, 0..core.workers.len()), Flush::for_executor(core, OnPoison::Fail)))
}

fn wait_for_flush(core: &Core, mut flush: Flush<'_>, timeout: Option<Duration>) -> Result<(), Error> {
    let kind = match core.wait_strategy.with_timeout(timeout).block_until(&mut flush, Flush::poll, Flush::get_blockers)
    {
        Ok(outcome) => return outcome,
        Err(kind) => kind,
    };
    match flush.get_pending_stripe() {
        Some(stripe) => Err(core.make_wait_error(kind).with_stripe(stripe)),
        None => Err(core.make_wait_error(kind)),
    }
}

pub(super) fn flush_executor(core: &Core, timeout: Option<Duration>) -> Result<(), Error> {
    let (outcome_check, flush) = begin_executor_flush(core)?;
    wait_for_flush(core, flush, timeout)?;
    outcome_check.check_workers()
}

pub(super) async fn flush_executor_async(core: &Core) -> Result<(), Error> {
    let (outcome_check, mut flush) = begin_executor_flush(core)?;
    core.wait_strategy.await_ready(|waker| flush.poll(waker)).await.map_err(|kind| core.make_wait_error(kind))??;
    outcome_check.check_workers()
}

pub(super) fn flush_stripes(
    core: &Core,
    stripes: impl Iterator<Item = usize>,
    timeout: Option<Duration>,
) -> Result<(), Error> {
    let stripe_count = core.stripes.len();
    let validate_index = |stripe| {
        if stripe < stripe_count {
            Ok(stripe)
        } else {
            Err(make_stripe_index_error("flush_stripes", stripe, stripe_count).with_executor(core.get_label()))
        }
    };
    let stripes: Vec<usize> = stripes.map(validate_index).collect::<Result<_, _>>()?;
    let outcome_check = OutcomeCheck::new(core, stripes.iter().copied());
    wait_for_flush(core, Flush::for_stripes(core, stripes.into_iter(), OnPoison::Fail), timeout)?;
    outcome_check.check_workers()
}
