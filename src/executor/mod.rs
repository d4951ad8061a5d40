//! The `Executor`, which assembles the other modules' components and owns the threads.

mod assembly;
mod builder;
mod context;
mod control;
mod final_states;
mod group;
mod launch;
mod observe;
mod profile;
mod recover;
mod simulate;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

#[cfg(test)]
pub(crate) use assembly::assemble_executor;
pub use builder::Builder;
pub use context::{Context, SendContext};
pub use group::Group;
#[cfg(striped_loom)]
pub(crate) use launch::WorkerLauncher;
#[cfg(feature = "publish")]
pub(crate) use profile::collect_profile;

use final_states::FinalStates;

use crate::error::{Error, ErrorKind};
use crate::lane::drop_closed_lanes;
use crate::metrics::Report;
use crate::report::is_observer_of;
use crate::runtime::get_current_worker_id;
use crate::submit::Handle;

/// A set of stripes and their monitor. Each stripe runs on a pinned thread, and has a state of type `S`.
///
/// It dereferences to [`Handle`], so it has all the methods of a handle. Dropping it drains the queues and joins the
/// threads, as [`shutdown`](Self::shutdown) does.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build()?;
/// (0..10).try_for_each(|key| executor.execute(key, move |_| println!("{key}")))?;
/// let report = executor.shutdown();
/// assert_eq!((report.accepted, report.completed), (10, 10));
/// # anyhow::Ok(())
/// ```
pub struct Executor<S: 'static = ()> {
    handle: Handle<S>,
    final_states: Arc<FinalStates<S>>,
    /// The threads of the supervisor and the monitor, which join the other threads before they exit. `None` after a
    /// shutdown.
    observer_threads: Option<Vec<JoinHandle<()>>>,
}

impl Executor<()> {
    /// Returns a builder with the default settings. The state type `S` is inferred from [`Builder::build_with`].
    pub fn builder<S>() -> Builder<S> {
        Builder::default()
    }
}

impl<S: 'static> Executor<S> {
    /// Returns a handle, which can be cloned and shared between threads.
    pub fn handle(&self) -> Handle<S> {
        self.handle.clone()
    }

    /// [Closes](Handle::close) the executor, waits for its tasks, joins its threads, and returns the final task counts.
    /// The tasks of a poisoned stripe are cancelled.
    ///
    /// If it is called from one of the executor's own tasks, it does not wait. The stripes then drain and exit in the
    /// background.
    pub fn shutdown(mut self) -> Report {
        // The error is ignored, because `Report::terminated` says whether the wait succeeded.
        let _ = self.close_and_join(None);
        self.handle.collect_report()
    }

    /// Like [`shutdown`](Self::shutdown), but tasks that have not started are dropped and counted as cancelled.
    ///
    /// ```
    /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
    /// (0..100).try_for_each(|key| executor.execute(key, |_| ()))?;
    /// let report = executor.shutdown_now();
    /// assert_eq!(report.completed + report.cancelled, 100);
    /// # anyhow::Ok(())
    /// ```
    pub fn shutdown_now(self) -> Report {
        self.abort();
        self.shutdown()
    }

    /// Like [`shutdown`](Self::shutdown), but waits for at most `timeout`. It returns `Ok` if the tasks have finished,
    /// even if a handler or an interval log is still busy when `timeout` expires.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::ErrorKind;
    /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// executor.execute("key", move |_| receiver.recv().unwrap())?;
    /// let error = executor.shutdown_timeout(Duration::from_millis(10)).unwrap_err();
    /// assert_eq!((error.kind(), error.stripe()), (ErrorKind::Timeout, Some(0)));
    /// sender.send(())?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// A timeout error names the stripes that are still busy. They continue to drain, and exit in the background.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Result<Report, Error> {
        self.close_and_join(Some(timeout))?;
        Ok(self.handle.collect_report())
    }

    /// Like [`shutdown`](Self::shutdown), but also returns the final state of each stripe.
    ///
    /// A state is `None` if its stripe had stopped, or was poisoned.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(2).build_with(|_| 0_u64)?;
    /// executor.execute_at(1, |count| *count += 5)?;
    /// assert_eq!(executor.shutdown_with_states().1, [Some(0), Some(5)]);
    /// # anyhow::Ok(())
    /// ```
    pub fn shutdown_with_states(self) -> (Report, Vec<Option<S>>)
    where
        S: Send,
    {
        let final_states = Arc::clone(&self.final_states);
        let stripe_count = self.stripe_count();
        if self.core().wait_strategy.is_forked() {
            // A thread of the parent process may have held the lock of `final_states` at the fork.
            return (self.shutdown(), Vec::from_iter((0..stripe_count).map(|_| None)));
        }
        final_states.decide_to_keep();
        let report = self.shutdown();
        (report, final_states.take_all(stripe_count))
    }

    fn close_and_join(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let Some(observer_threads) = self.observer_threads.take() else { return Ok(()) };
        if self.core().wait_strategy.is_forked() {
            // The threads belong to the parent process, so they must be neither joined nor detached.
            std::mem::forget(observer_threads);
            return Err(self.core().make_wait_error(ErrorKind::Forked));
        }
        let started_at = Instant::now();
        self.final_states.decide_to_drop();
        self.close();
        let core = self.core();
        let has_released_state =
            |stripe: usize| core.workers[stripe].has_exited() && !core.stripes[stripe].retains_state();
        control::wait_for_stripes(core, timeout, has_released_state)?;
        drop_closed_lanes();
        // In a simulation, the last steps may have panicked in a stop hook or in a state's destructor.
        core.wait_strategy.raise_deferred_panic();
        // The observer threads wait for the handlers, and a handler may be waiting for the calling worker.
        if observer_threads.is_empty() || get_current_worker_id().is_some() || is_observer_of(core.workers[0].id) {
            return Ok(());
        }
        // The monitor may be waiting for a handler or a log, which must not block the caller beyond `timeout`.
        if timeout.is_some() {
            let strategy = core.wait_strategy.with_timeout(timeout).subtract_elapsed_time(started_at);
            if strategy.sleep_until(|| observer_threads.iter().all(JoinHandle::is_finished)).is_err() {
                return Ok(());
            }
        }
        for thread in observer_threads {
            // The panic hook has already reported any panic of the thread.
            let _ = thread.join();
        }
        Ok(())
    }
}

impl<S> Deref for Executor<S> {
    type Target = Handle<S>;

    fn deref(&self) -> &Handle<S> {
        &self.handle
    }
}

impl<S> Drop for Executor<S> {
    fn drop(&mut self) {
        let _ = self.close_and_join(None);
    }
}

impl<S> fmt::Debug for Executor<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("name", &self.core().name).field("stripes", &self.stripe_count()).finish()
    }
}
