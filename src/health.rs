//! The health of a stripe's state, as submitters and waiters observe it.
//!
//! ```text
//! Healthy --a panic--> Reporting --`on_panic` has returned--> Poisoned --shutdown--> Abandoned
//!    ^---------------------'-------------- a repair --------------'
//! ```
//!
//! Submits are rejected in every stage except `Healthy`. Callers that wait for queued tasks receive an error only from
//! `Poisoned` on, so a repair from `on_panic` does not affect them. Only the stripe's thread changes the stage.
//!
//! A healthy stripe that waits at a multi-key task for a poisoned one links to that stripe's health. It accepts submits,
//! but a wait for its tasks or for its capacity fails as a wait for the poisoned stripe would.
//!
//! Independently of the stage, a stripe can *stop* permanently, in which case it has no state.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use crate::error::{Error, ErrorKind, TaskStatus};
use crate::primitives::{AtomicU32, Mutex, lock};

/// The number of low bits of `Health::state` that hold the stage.
const STAGE_BITS: u32 = 2;
const STAGE_MASK: u32 = (1 << STAGE_BITS) - 1;

const RECOVERY_HINT: &str = "Repair the state with `recover`, or choose a `panic_policy`";

/// See the module's documentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HealthStage {
    Healthy,
    Reporting,
    Poisoned,
    Abandoned,
}

impl HealthStage {
    const ALL: [Self; 4] = [Self::Healthy, Self::Reporting, Self::Poisoned, Self::Abandoned];
}

/// The record of a panic that has poisoned a stripe.
#[derive(Clone)]
pub(crate) struct PoisonRecord {
    /// The sequence number among the stripe's poisonings, starting at 1.
    pub sequence_number: u32,
    /// The name of the task or hook that panicked.
    pub task_name: &'static str,
    pub message: String,
    /// An error that identifies the executor, the stripe and the panic.
    pub cause: Error,
}

impl PoisonRecord {
    /// Returns `cause` as an error of `kind`, with `consequence` appended to its message.
    pub fn make_error(&self, kind: ErrorKind, consequence: &str) -> Error {
        self.cause.with_consequence(kind, consequence)
    }
}

#[derive(Default)]
pub(crate) struct Health {
    /// The stage in the low `STAGE_BITS` bits, and the latest poison's sequence number in the other bits.
    state: AtomicU32,
    /// It is read only while the stripe is not healthy, and by the monitor once per poison. A repair does not lock it.
    latest_poison: Mutex<Option<PoisonRecord>>,
    stop_cause: OnceLock<Error>,
    /// The health of the poisoned stripe that this one is waiting for. It may have been repaired since.
    poisoned_blocker: Mutex<Option<Arc<Health>>>,
    /// Whether `poisoned_blocker` is `Some`. Relaxed throughout: the lock publishes the value, and the stripe wakes its
    /// waiters after it has set this.
    has_poisoned_blocker: AtomicBool,
}

impl Health {
    pub fn get_stage(&self) -> HealthStage {
        // Acquire: pairs with the Release in `store_state`.
        HealthStage::ALL[(self.state.load(Acquire) & STAGE_MASK) as usize]
    }

    pub fn set_stage(&self, stage: HealthStage) {
        self.store_state(self.get_poison_count(), stage);
    }

    fn store_state(&self, poison_count: u32, stage: HealthStage) {
        // Release: pairs with the Acquire in `get_stage`.
        self.state.store((poison_count << STAGE_BITS) | stage as u32, Release);
    }

    pub fn get_poison_count(&self) -> u32 {
        // Relaxed: the lock of `latest_poison` publishes the poison itself.
        self.state.load(Relaxed) >> STAGE_BITS
    }

    /// Records a panic, and enters `Reporting`.
    pub fn mark_poisoned(&self, task_name: &'static str, message: String, cause: Error) {
        let poison_count = self.get_poison_count().wrapping_add(1) & (u32::MAX >> STAGE_BITS);
        *lock(&self.latest_poison) = Some(PoisonRecord { sequence_number: poison_count, task_name, message, cause });
        self.store_state(poison_count, HealthStage::Reporting);
    }

    /// Returns the latest poison, even if the state has been repaired since.
    pub fn get_latest_poison(&self) -> Option<PoisonRecord> {
        lock(&self.latest_poison).clone()
    }

    /// Returns the latest poison, or `None` if the stripe is healthy.
    pub fn get_current_poison(&self) -> Option<PoisonRecord> {
        if self.get_stage() == HealthStage::Healthy { None } else { self.get_latest_poison() }
    }

    /// Records that the stripe has stopped. Only the `cause` of the first call is kept.
    pub fn mark_stopped(&self, cause: Error) {
        let _ = self.stop_cause.set(cause);
        if self.get_stage() != HealthStage::Healthy {
            self.set_stage(HealthStage::Abandoned);
        }
    }

    pub fn get_stop_cause(&self) -> Option<&Error> {
        self.stop_cause.get()
    }

    pub fn set_poisoned_blocker(&self, blocker: Option<Arc<Self>>) {
        if blocker.is_some() || self.has_poisoned_blocker.load(Relaxed) {
            self.has_poisoned_blocker.store(blocker.is_some(), Relaxed);
            *lock(&self.poisoned_blocker) = blocker;
        }
    }

    /// Returns the health of the stripe that this one is waiting for, if that is still poisoned.
    pub fn get_poisoned_blocker(&self) -> Option<Arc<Self>> {
        if !self.has_poisoned_blocker.load(Relaxed) {
            return None;
        }
        lock(&self.poisoned_blocker).clone().filter(|blocker| blocker.get_stage() == HealthStage::Poisoned)
    }

    /// Returns whether the stripe's tasks cannot run before a repair, of this stripe or of one that it is waiting for.
    pub fn needs_repair(&self) -> bool {
        self.get_stage() == HealthStage::Poisoned || self.get_poisoned_blocker().is_some()
    }

    /// Returns whether the stripe runs its queued tasks, so that a wait for its capacity can end.
    pub fn can_make_progress(&self) -> bool {
        self.check_accepting().is_ok() && !self.needs_repair()
    }

    /// Returns the latest poison of the stripe that this one is waiting for, if that is poisoned, and otherwise its own.
    fn get_blocking_poison(&self) -> Option<PoisonRecord> {
        self.get_poisoned_blocker().as_deref().unwrap_or(self).get_latest_poison()
    }

    /// Checks that the stripe accepts keyed tasks.
    pub fn check_accepting(&self) -> Result<(), ErrorKind> {
        match (self.get_stage(), self.get_stop_cause()) {
            (_, Some(_)) => Err(ErrorKind::Stopped),
            (HealthStage::Healthy, None) => Ok(()),
            _ => Err(ErrorKind::Poisoned),
        }
    }

    /// Returns the detailed error for a `kind` that [`Self::check_accepting`] returned, and `None` for any other kind.
    pub fn explain_rejection(&self, kind: ErrorKind) -> Option<Error> {
        match kind {
            ErrorKind::Stopped => self.get_stop_cause().cloned(),
            ErrorKind::Poisoned => {
                let poison = self.get_blocking_poison()?;
                Some(poison.make_error(kind, &format!("this task was not queued. {RECOVERY_HINT}")))
            }
            _ => None,
        }
    }

    /// If the stripe needs a repair, returns the error for a caller that would otherwise wait until then.
    ///
    /// `is_task_queued` is true if a task that the caller waits for is still queued.
    pub fn get_wait_error(&self, is_task_queued: bool) -> Option<Error> {
        if !self.needs_repair() {
            return None;
        }
        let poison = self.get_blocking_poison()?;
        let (task_status, consequence) = if is_task_queued {
            (TaskStatus::Queued, "an awaited task is still queued and runs after a repair, so don't send it again")
        } else {
            (TaskStatus::Ran, "no awaited task is still queued")
        };

        let error = poison.make_error(ErrorKind::Poisoned, &format!("{consequence}. {RECOVERY_HINT}"));
        Some(error.with_task_status(task_status))
    }
}
