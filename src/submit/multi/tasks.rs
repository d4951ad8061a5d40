//! The forms that a multi-key task takes in a lane: a whole task, or one stripe's part.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;

use super::States;
use crate::health::Health;
use crate::submit::key::sealed::Hint;
use crate::sync::rendezvous::Job;
use crate::task::{Hop, PaddedState, StartCheck, StripeParticipant, Task, TaskName};

/// A task whose closure `F` takes the [`States`] of its keys.
pub(in crate::submit) trait MultiTask<S: 'static, F>:
    for<'a> Task<States<'a, S>, Closure = F>
{
}

impl<S: 'static, F, T: for<'a> Task<States<'a, S>, Closure = F>> MultiTask<S, F> for T {}

/// Adapts a [`MultiTask`] of `N` keys to a stripe that has all of them, or to a rendezvous.
pub(super) struct Adapter<T, F, I, const N: usize> {
    pub task: T,
    /// `()` if all keys are on one stripe. Otherwise it is the index of each key's participant.
    pub state_indices: I,
    closure: PhantomData<fn() -> F>,
}

impl<T, F, I, const N: usize> Adapter<T, F, I, N> {
    #[inline(always)]
    pub fn new(task: T, state_indices: I) -> Self {
        Self { task, state_indices, closure: PhantomData }
    }
}

impl<S: 'static, F: 'static, T: MultiTask<S, F>, const N: usize> Task<S> for Adapter<T, F, (), N> {
    type Closure = F;

    const IS_AWAITED: bool = <T as Task<States<'static, S>>>::IS_AWAITED;
    const HAS_START_CHECK: bool = <T as Task<States<'static, S>>>::HAS_START_CHECK;

    #[inline(always)]
    fn check_start(&mut self) -> StartCheck<S> {
        if matches!(self.task.check_start(), StartCheck::Run) { StartCheck::Run } else { StartCheck::Cancel }
    }

    #[inline(always)]
    fn run(self, state: &mut S) {
        self.task.run(&mut States::new(&mut [Some(state)], &[0; N]));
    }

    fn into_closure(self) -> F {
        self.task.into_closure()
    }

    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.task.notify_poisoned(health)
    }
}

impl<S: 'static, F: 'static, T: MultiTask<S, F>, const N: usize> Job<PaddedState<S>, Health>
    for Adapter<T, F, [u16; N], N>
{
    fn claim(&mut self) -> bool {
        matches!(self.task.check_start(), StartCheck::Run)
    }

    fn run(self, values: &mut [Option<&mut PaddedState<S>>]) {
        let mut states: [_; N] = std::array::from_fn(|index| values[index].take().map(|state| &mut **state));
        self.task.run(&mut States::new(&mut states, &self.state_indices));
    }

    fn notify(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.task.notify_poisoned(health)
    }
}

/// One stripe's record of a multi-key task. `F` is used only for its name.
pub(super) struct Part<S, F> {
    /// `None` once the stripe has reached the record.
    pub participant: Option<StripeParticipant<S>>,
    pub closure: PhantomData<fn() -> F>,
}

impl<S: 'static, F: 'static> Task<S> for Part<S, F> {
    type Closure = ();

    /// The other stripes wait for it.
    const IS_AWAITED: bool = true;
    const HAS_START_CHECK: bool = true;
    const NAME: TaskName = TaskName::of::<F>();

    fn check_start(&mut self) -> StartCheck<S> {
        StartCheck::Join(self.participant.take().expect("a stripe reaches a part once"))
    }

    fn run(self, _: &mut S) {
        unreachable!("the start check of a part never returns `Run`");
    }

    fn into_closure(self) {}

    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.participant.as_ref()?.notify(health)
    }
}

impl<S, H: Hint<S>, const N: usize> Hint<S> for [H; N] {
    const LOOKS_AHEAD: bool = H::LOOKS_AHEAD;

    #[inline(always)]
    fn look_ahead(&self, state: &S, hop: Hop) -> bool {
        self.iter().fold(false, |is_useful, hint| hint.look_ahead(state, hop) | is_useful)
    }
}

/// A part has no hint for a key of another stripe.
impl<S, H: Hint<S>> Hint<S> for Option<H> {
    const LOOKS_AHEAD: bool = H::LOOKS_AHEAD;

    #[inline(always)]
    fn look_ahead(&self, state: &S, hop: Hop) -> bool {
        self.as_ref().is_some_and(|hint| hint.look_ahead(state, hop))
    }
}
