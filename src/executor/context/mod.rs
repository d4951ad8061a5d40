//! The contexts through which a stripe's state registers timers and sources.

mod methods;
mod send;

use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::time::{Duration, Instant};

use methods::{define_context_methods, record_call_site};
pub use send::SendContext;

use crate::os::clock::{instant_to_ns, ns_to_instant};
use crate::submit::{Handle, Key};
use crate::timer::{MissedPeriodPolicy, SourceId, TimerId, Timers};

/// Gives a stripe's state access to the stripe's index, keys, clock, timers and sources.
///
/// [`Builder::build_with_context`](crate::Builder::build_with_context) provides it, and the state can store it. It
/// dereferences to its executor's [`Handle`]. It is not `Send`; a state that must be uses a [`SendContext`] instead.
///
/// Timers fire in deadline order, and those with equal deadlines in the order in which they were set. A timer never
/// fires before its deadline, as measured by `Instant`.
///
/// Setting or cancelling a timer takes no lock. It does not allocate if the task captures at most 56 bytes and the
/// stripe has had as many timers before. An idle stripe that has had more than 16,384 timers frees their memory when
/// only an eighth of them remain.
///
/// ```
/// use std::time::Duration;
/// use striped_executor::{Context, Executor, Simulation};
///
/// struct Session {
///     context: Context<Session>,
///     heartbeat_count: u32,
/// }
///
/// let simulation = Simulation::new();
/// let sessions = Executor::builder().simulated(&simulation).build_with_context(|context: Context<Session>| {
///     let heartbeat = context.every(Duration::from_secs(1), |session| session.heartbeat_count += 1);
///     context.after(Duration::from_millis(3500), move |session| _ = session.context.cancel(heartbeat));
///     Session { context, heartbeat_count: 0 }
/// })?;
/// simulation.advance(Duration::from_secs(60));
/// assert_eq!(sessions.submit("venue", |session| session.heartbeat_count)?.wait()?, 3);
/// # anyhow::Ok(())
/// ```
pub struct Context<S: 'static> {
    timers: Rc<Timers<S>>,
    /// The `Rc` keeps a clone from writing to a cache line that other stripes share.
    handle: Rc<Handle<S>>,
    index: usize,
}

impl<S: 'static> Context<S> {
    /// Must be called on the thread of stripe `index`.
    pub(super) fn new(handle: &Handle<S>, index: usize) -> Self {
        Self { timers: Timers::current(), handle: Rc::new(handle.clone()), index }
    }

    #[inline(always)]
    fn find_timers(&self) -> Option<&Timers<S>> {
        Some(&self.timers)
    }

    #[inline(always)]
    fn get_timers(&self) -> &Timers<S> {
        &self.timers
    }

    define_context_methods!('static);
}

impl<S> Deref for Context<S> {
    type Target = Handle<S>;

    fn deref(&self) -> &Handle<S> {
        &self.handle
    }
}

impl<S> Clone for Context<S> {
    fn clone(&self) -> Self {
        Self { timers: Rc::clone(&self.timers), handle: Rc::clone(&self.handle), index: self.index }
    }
}

impl<S> fmt::Debug for Context<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("executor", &self.handle.core().name).field("index", &self.index).finish()
    }
}
