//! The argument of a multi-key task.

use std::fmt;
use std::ops::{Index, IndexMut};

/// The states of a multi-key task's stripes. `states[i]` is the state of the stripe of key `i`, and several keys may
/// have the same one. See [`execute_multi`](crate::Producer::execute_multi).
pub struct States<'a, S> {
    /// One state for each stripe, and then `None`s.
    states: &'a mut [Option<&'a mut S>],
    /// For each key, the index of its state.
    state_indices: &'a [u16],
}

impl<'a, S> States<'a, S> {
    #[inline(always)]
    pub(super) fn new(states: &'a mut [Option<&'a mut S>], state_indices: &'a [u16]) -> Self {
        Self { states, state_indices }
    }
}

impl<S> Index<usize> for States<'_, S> {
    type Output = S;

    /// # Panics
    /// If the task has no key with the index `key_index`.
    #[inline(always)]
    fn index(&self, key_index: usize) -> &S {
        self.states[usize::from(self.state_indices[key_index])]
            .as_deref()
            .expect("each key's stripe has lent its state")
    }
}

impl<S> IndexMut<usize> for States<'_, S> {
    #[inline(always)]
    fn index_mut(&mut self, key_index: usize) -> &mut S {
        self.states[usize::from(self.state_indices[key_index])]
            .as_deref_mut()
            .expect("each key's stripe has lent its state")
    }
}

impl<S: fmt::Debug> fmt::Debug for States<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries((0..self.state_indices.len()).map(|key_index| &self[key_index])).finish()
    }
}
