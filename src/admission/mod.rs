//! The options, errors and memory budgets with which lanes and the pool accept or reject a task.

mod budget;
mod waiter_counts;

pub(crate) use budget::{AllocError, BudgetShare, BudgetedMemory, MemoryBudget, Reservation};
pub(crate) use waiter_counts::{QueuedGuard, WaiterCounts, WaiterGuard};

use crate::error::ErrorKind;
use crate::worker_id::WorkerId;

/// The reason why a queue rejected a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PushError {
    /// The queue has no free capacity.
    Full,
    /// The executor is being quiesced, or an unordered task must wait for a checkpoint.
    Quiesced,
    /// An inside task for several stripes would be behind a checkpoint's gate on one of them.
    BehindGate,
    /// The task would exceed the limit on overflow memory.
    OverflowLimit,
    /// The system failed to allocate memory.
    OutOfMemory,
    Failed(ErrorKind),
}

/// The permissions of one submit.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionOptions<'a> {
    /// Called while the queue requires an access check. Returns `Ok(true)` if every submitter has access, `Ok(false)`
    /// if this one has access but others may not, and an error if this one is rejected.
    pub check_access: &'a dyn Fn() -> Result<bool, PushError>,
    /// A lane calls it for each submit that it admits while it requires an access check.
    pub on_admitted: &'a dyn Fn(AdmittedSubmit<'_>),
    /// Whether a full queue should accept the task anyway, because the caller cannot wait.
    pub may_overflow: bool,
}

impl<'a> AdmissionOptions<'a> {
    #[inline(always)]
    pub fn new(check_access: &'a dyn Fn() -> Result<bool, PushError>, may_overflow: bool) -> Self {
        Self { check_access, on_admitted: &|_| {}, may_overflow }
    }
}

/// What a lane's writer remembers about the checkpoints that it has seen.
#[derive(Default)]
pub(crate) struct CheckpointMarker {
    /// The latest checkpoint's id and the calling worker, at the latest submit that looked for gates to post.
    pub checked_for: Option<(u64, Option<WorkerId>)>,
    /// The lane may have a gate until this many of its tasks have finished.
    pub gated_until_count: u64,
}

/// A keyed submit that has passed an access check and has been counted, but whose record is not published yet.
pub(crate) struct AdmittedSubmit<'a> {
    pub lane_id: usize,
    /// The number of earlier tasks in the lane.
    pub position: u64,
    pub marker: &'a mut CheckpointMarker,
}

/// Whether a waiter should be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    NotReady,
    /// The waiter could make some progress. Each wake-up costs the stripe a system call, so only a few such waiters are
    /// woken at a time.
    PartlyReady,
    Ready,
    /// Not ready, because other lanes hold the memory that the waiter needs. No later waiter gets capacity before it.
    OutOfMemory,
}

impl From<bool> for Readiness {
    fn from(is_ready: bool) -> Self {
        if is_ready { Self::Ready } else { Self::NotReady }
    }
}
