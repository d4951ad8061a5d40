//! Lends a stripe's timers and sources together with its state, so that a multi-key task can use its `SendContext`.
//!
//! The stripe moves them into its status before it lends its state, and takes them back with the state. The runner of the
//! task keeps them in its own context meanwhile.

use std::any::Any;
use std::rc::Rc;

use super::Timers;
use crate::primitives::lock;
use crate::runtime::{Core, WorkerContext, get_current_worker};

/// The only reference to a `Timers<S>` whose closures are all `Send`.
struct SendTimers(Rc<dyn Any>);

// SAFETY: `store_lent_timers` checks that no other reference exists, and that the executor has no `Context`, which is the only
// way to add a closure that is not `Send`. The `Rc`s inside are cloned only while their stripe polls a source, and it polls
// none while it lends. The other fields are `Send`.
unsafe impl Send for SendTimers {}

fn store_lent_timers(core: &Core, stripe: usize, mut timers: Rc<dyn Any>) {
    assert!(core.has_send_context && Rc::get_mut(&mut timers).is_some(), "these timers cannot move to another thread");
    let previous_timers = lock(&core.stripes[stripe].lent_timers).replace(Box::new(SendTimers(timers)));
    // A thread that died has left them, and its other data is never dropped either.
    std::mem::forget(previous_timers);
}

fn take_lent_timers(core: &Core, stripe: usize) -> Option<Rc<dyn Any>> {
    let timers = lock(&core.stripes[stripe].lent_timers).take()?;
    Some(timers.downcast::<SendTimers>().ok()?.0)
}

impl<S: 'static> Timers<S> {
    /// Returns the timers of `stripe` in `core`, if the calling thread owns or has borrowed them.
    #[inline]
    pub fn find(core: &Core, stripe: usize) -> Option<Rc<Self>> {
        let context = get_current_worker().filter(|context| std::ptr::eq(&*context.core, core))?;
        let locals = &context.stripe_locals;
        if context.index == stripe
            && let Some(own_timers) = locals.timers.borrow().clone()
        {
            return own_timers.downcast().ok();
        }
        let borrowed_timers = locals.borrowed_timers.borrow();
        let (_, timers) = borrowed_timers.iter().find(|&&(owner, _)| owner == stripe)?;
        Rc::clone(timers).downcast().ok()
    }

    /// Lends the timers of the stripe of `context`. That must have dropped its own references to them.
    pub fn lend(context: &WorkerContext) {
        let timers = context.stripe_locals.timers.take().expect("a stripe lends its timers once");
        store_lent_timers(&context.core, context.index, timers);
    }

    /// Ends [`Self::lend`]. If a thread has died with the timers, it returns new ones.
    pub fn reclaim(context: &WorkerContext) -> Rc<Self> {
        let lent_timers = take_lent_timers(&context.core, context.index);
        let were_lost = lent_timers.is_none();
        context.stripe_locals.timers.replace(lent_timers);
        let timers = Self::get_or_create(context);
        if were_lost {
            timers.count_all_as_dropped();
        }
        timers
    }
}

/// Calls `run_task` while [`Timers::find`] finds the lent timers of `stripes`. It must not unwind.
pub(crate) fn with_borrowed_timers<R>(context: &WorkerContext, stripes: &[usize], run_task: impl FnOnce() -> R) -> R {
    let borrowed_timers = &context.stripe_locals.borrowed_timers;
    let lent_timers = stripes.iter().filter_map(|&stripe| Some((stripe, take_lent_timers(&context.core, stripe)?)));
    borrowed_timers.borrow_mut().extend(lent_timers);
    let result = run_task();
    for (stripe, timers) in borrowed_timers.borrow_mut().drain(..) {
        store_lent_timers(&context.core, stripe, timers);
    }
    result
}
