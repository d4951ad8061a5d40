//! Lost work, which fails every checkpoint until its stripe has been recovered.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, ErrorKind, TaskStatus};
use crate::primitives::lock;
use crate::report::TaskPanic;
use crate::runtime::Core;

#[derive(Clone)]
pub(crate) enum Loss {
    Panic(TaskPanic),
    Cancellation,
    Discard,
}

impl Core {
    /// Records that the worker at `worker_index` has lost work, and fails the checkpoints in flight. It must be called
    /// before that work is counted as finished. A loss outside the stripes is attributed to stripe 0.
    #[cold]
    pub fn record_loss(&self, worker_index: usize, loss: Loss) {
        self.store_loss(worker_index, loss, /* is_callers_task */ false);
    }

    /// Records that the policy has discarded the caller's task. If that is an outside submit, it follows the checkpoints
    /// in flight, and fails only later ones.
    pub fn record_discard(&self, stripe: usize) {
        // Relaxed: the flag only lets a repeated loss skip the lock, under which it is written. No checkpoint starts while it is set.
        if !self.stripes[stripe].has_loss.load(Relaxed) || self.checkpoints.is_in_flight() {
            self.store_loss(stripe, Loss::Discard, /* is_callers_task */ true);
        }
    }

    fn store_loss(&self, worker_index: usize, loss: Loss, is_callers_task: bool) {
        let stripe = if worker_index < self.stripes.len() { worker_index } else { 0 };
        let mut state = lock(&self.checkpoints.state);
        self.stripes[stripe].has_loss.store(true, Relaxed);
        state.losses.entry(stripe).or_insert_with(|| loss.clone());
        if state.in_flight.is_empty() || is_callers_task && state.is_caller_outside() {
            return;
        }
        let checkpoints = Vec::from_iter(state.in_flight.iter().map(|entry| Arc::clone(&entry.checkpoint)));
        drop(state);

        let error = self.make_loss_error(stripe, &loss);
        for checkpoint in checkpoints {
            checkpoint.fail(self, stripe, &error);
        }
    }

    /// Returns whether a loss on `stripe` fails checkpoints, and the executor has a checkpoint hook or has had a checkpoint.
    pub fn is_loss_failing_checkpoints(&self, stripe: usize) -> bool {
        let state = lock(&self.checkpoints.state);
        state.is_used && state.losses.contains_key(&stripe)
    }

    pub fn clear_loss(&self, stripe: usize) {
        let mut state = lock(&self.checkpoints.state);
        self.stripes[stripe].has_loss.store(false, Relaxed);
        state.losses.remove(&stripe);
    }

    pub(super) fn make_loss_error(&self, stripe: usize, loss: &Loss) -> Error {
        let (kind, cause) = match loss {
            Loss::Panic(panic) => (ErrorKind::Panicked, panic.to_string()),
            Loss::Cancellation => (ErrorKind::Cancelled, format!("stripe {stripe} has cancelled a task")),
            Loss::Discard => {
                (ErrorKind::Cancelled, format!("a task for stripe {stripe} was discarded at a full queue"))
            }
        };
        let message = format!("the checkpoint has failed, as later ones will until `recover({stripe}, ..)`: {cause}");
        Error::new(kind, message)
            .with_task_status(TaskStatus::Partial)
            .with_stripe(stripe)
            .with_executor(self.get_label())
    }
}
