//! The user's callbacks that construct a stripe's state, and that run at points of its lifecycle.

use std::time::Duration;

use crate::config::PanicPolicy;
use crate::error::UserError;

/// The first argument is the stripe's index.
type Listener<S> = Box<dyn Fn(usize, &mut S) + Send + Sync>;
type Hook<S, T> = Box<dyn Fn(&mut S) -> T + Send + Sync>;
/// The second argument is the checkpoint's offset.
type CheckpointHook<S> = Box<dyn Fn(&mut S, u64) -> Result<(), UserError> + Send + Sync>;

/// The most tasks, and the longest time, that may share one call of the batch-end hook.
#[derive(Clone, Copy)]
pub(crate) struct BatchLimit {
    pub task_count: u64,
    pub duration: Duration,
}

pub(crate) struct Hooks<S> {
    /// `None` unless the user has chosen a policy.
    pub panic_policy: Option<PanicPolicy>,
    pub start: Option<Listener<S>>,
    pub stop: Option<Listener<S>>,
    pub batch_end: Option<Hook<S, ()>>,
    /// `None` if each time slice is a batch.
    pub batch_limit: Option<BatchLimit>,
    pub checkpoint: Option<CheckpointHook<S>>,
    /// It returns whether it found work.
    pub idle: Option<Hook<S, bool>>,
}

impl<S> Default for Hooks<S> {
    fn default() -> Self {
        Self {
            panic_policy: None,
            start: None,
            stop: None,
            batch_end: None,
            batch_limit: None,
            checkpoint: None,
            idle: None,
        }
    }
}

/// The constructor of a stripe's state, and the hooks that run against that state.
pub(crate) struct StateLifecycle<S> {
    pub make_state: Box<dyn Fn(usize) -> Result<S, UserError> + Send + Sync>,
    pub hooks: Hooks<S>,
}
