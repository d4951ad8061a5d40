//! Drops or keeps the stripes' states after their last tasks have run.
//!
//! Only the owner of the `Executor` can request the states, and only in that call is `S` known to be `Send`. If a
//! handle or a group shuts the executor down first, each stripe therefore counts as exited, but *retains* its state on
//! its own thread until the owner has decided.

use std::any::Any;
use std::sync::{Mutex, OnceLock, PoisonError};

type ErasedState = Box<dyn Any + Send>;

enum Disposal<S> {
    Drop,
    /// Holds the function that boxes a state. It is created where `S` is known to be `Send`.
    Keep(fn(S) -> ErasedState),
}

pub(crate) struct FinalStates<S> {
    /// Only the first decision takes effect.
    disposal: OnceLock<Disposal<S>>,
    kept_states: Mutex<Vec<(usize, ErasedState)>>,
}

impl<S> Default for FinalStates<S> {
    fn default() -> Self {
        Self { disposal: OnceLock::new(), kept_states: Mutex::default() }
    }
}

impl<S: 'static> FinalStates<S> {
    pub fn decide_to_keep(&self)
    where
        S: Send,
    {
        self.disposal.get_or_init(|| Disposal::Keep(|state| Box::new(state)));
    }

    pub fn decide_to_drop(&self) {
        self.disposal.get_or_init(|| Disposal::Drop);
    }

    pub fn is_decided(&self) -> bool {
        self.disposal.get().is_some()
    }

    /// Blocks until `disposal` is set. Stores `state` if it is to be kept, and otherwise returns it for the caller to
    /// drop.
    pub fn store_if_kept(&self, stripe: usize, state: S) -> Option<S> {
        let Disposal::Keep(erase_type) = self.disposal.wait() else { return Some(state) };
        self.kept_states.lock().unwrap_or_else(PoisonError::into_inner).push((stripe, erase_type(state)));
        None
    }

    /// Returns the kept states, indexed by stripe.
    pub fn take_all(&self, stripe_count: usize) -> Vec<Option<S>> {
        let mut states = Vec::from_iter((0..stripe_count).map(|_| None));
        for (stripe, state) in self.kept_states.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            states[stripe] = state.downcast().ok().map(|state| *state);
        }
        states
    }
}
