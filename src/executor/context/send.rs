//! The context of a state that can move between threads.

use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::methods::{define_context_methods, record_call_site};
use crate::os::clock::{instant_to_ns, ns_to_instant};
use crate::submit::{Handle, Key};
use crate::timer::{MissedPeriodPolicy, SourceId, TimerId, Timers};

/// A [`Context`](crate::Context) for a state that must be `Send`, as [multi-key tasks](Handle::execute_multi) require.
/// Its closures must be `Send` too.
///
/// [`Builder::build_with_send_context`](crate::Builder::build_with_send_context) provides it. It works wherever its
/// stripe's state is in use: in that stripe's tasks, timers and hooks, and in a multi-key task that has the state.
/// On any other thread, setting a timer or a source panics, and cancelling one returns `false`.
///
/// ```
/// use std::time::Duration;
/// use striped_executor::{At, Executor, SendContext, Simulation};
///
/// struct Limits {
///     context: SendContext<Limits>,
///     reserved_lots: u64,
/// }
///
/// let simulation = Simulation::new();
/// let builder = Executor::builder().stripes(2).simulated(&simulation);
/// let limits = builder.build_with_send_context(|context| Limits { context, reserved_lots: 0 })?;
/// limits.execute_multi([At(0), At(1)], |states| {
///     for key in 0..2 {
///         states[key].reserved_lots += 5;
///         states[key].context.after(Duration::from_secs(1), |limits| limits.reserved_lots -= 5);
///     }
/// })?;
/// assert_eq!(limits.broadcast(|limits| limits.reserved_lots).wait()?, [5, 5]);
/// simulation.advance(Duration::from_secs(2));
/// assert_eq!(limits.broadcast(|limits| limits.reserved_lots).wait()?, [0, 0]);
/// # anyhow::Ok(())
/// ```
pub struct SendContext<S: 'static> {
    /// The `Arc` keeps a clone from writing to a cache line that other stripes share.
    handle: Arc<Handle<S>>,
    index: usize,
}

impl<S: 'static> SendContext<S> {
    pub(in crate::executor) fn new(handle: &Handle<S>, index: usize) -> Self {
        Self { handle: Arc::new(handle.clone()), index }
    }

    #[inline]
    fn find_timers(&self) -> Option<Rc<Timers<S>>> {
        Timers::find(self.handle.core(), self.index)
    }

    #[inline]
    #[track_caller]
    fn get_timers(&self) -> Rc<Timers<S>> {
        let Some(timers) = self.find_timers() else {
            panic!(
                "the `SendContext` of stripe {} was used by code that does not have that stripe's state",
                self.index
            );
        };
        timers
    }

    define_context_methods!(Send + 'static);
}

impl<S> Deref for SendContext<S> {
    type Target = Handle<S>;

    fn deref(&self) -> &Handle<S> {
        &self.handle
    }
}

impl<S> Clone for SendContext<S> {
    fn clone(&self) -> Self {
        Self { handle: Arc::clone(&self.handle), index: self.index }
    }
}

impl<S> fmt::Debug for SendContext<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendContext").field("executor", &self.handle.core().name).field("index", &self.index).finish()
    }
}
