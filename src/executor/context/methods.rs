//! The methods that [`Context`](super::Context) and [`SendContext`](super::SendContext) share.

/// Defines the methods, with the given bounds on their closures. The implementing type must have the fields `handle` and
/// `index`, and the methods `get_timers` and `find_timers`.
macro_rules! define_context_methods {
    ($($bounds:tt)+) => {
        /// Returns the stripe's index.
        pub fn index(&self) -> usize {
            self.index
        }

        /// Returns whether the tasks of `key` run on this stripe. With [`Routing::Table`](crate::Routing::Table), it
        /// assigns a stripe to a new key.
        pub fn owns(&self, key: impl Key) -> bool {
            self.handle.try_stripe_of(key) == Ok(self.index)
        }

        /// Returns a handle to this stripe's executor. Unlike the context, it can be sent to other threads.
        pub fn handle(&self) -> Handle<S> {
            Handle::clone(&self.handle)
        }

        /// Returns `Instant::now()`, or the virtual time in a simulation.
        #[inline]
        pub fn now(&self) -> Instant {
            let clock = self.handle.core().clock;
            if clock.is_virtual() { ns_to_instant(clock.now_ns()) } else { Instant::now() }
        }

        /// Runs `task` once, `delay` after this call.
        #[inline]
        #[track_caller]
        pub fn after(&self, delay: Duration, task: impl FnOnce(&mut S) + $($bounds)+) -> TimerId {
            record_call_site(&task);
            let timers = self.get_timers();
            timers.set_one_shot_timer(timers.compute_deadline(delay), task)
        }

        /// Runs `task` once at `deadline`, or as soon as possible if `deadline` has passed.
        #[inline]
        #[track_caller]
        pub fn at(&self, deadline: Instant, task: impl FnOnce(&mut S) + $($bounds)+) -> TimerId {
            record_call_site(&task);
            self.get_timers().set_one_shot_timer(instant_to_ns(deadline), task)
        }

        /// Runs `task` at each multiple of `period` after this call, until the timer is cancelled. If the timer is late, it
        /// skips the missed periods.
        ///
        /// # Panics
        /// Panics if `period` is zero.
        #[track_caller]
        pub fn every(&self, period: Duration, task: impl FnMut(&mut S) + $($bounds)+) -> TimerId {
            record_call_site(&task);
            self.get_timers().set_periodic_timer(period, MissedPeriodPolicy::Skip, task)
        }

        /// Like [`every`](Self::every), but also runs `task` once for each missed period, with no delay between the runs.
        #[track_caller]
        pub fn every_catching_up(&self, period: Duration, task: impl FnMut(&mut S) + $($bounds)+) -> TimerId {
            record_call_site(&task);
            self.get_timers().set_periodic_timer(period, MissedPeriodPolicy::CatchUp, task)
        }

        /// Cancels `timer`, and returns whether it was pending. It has no effect if `timer` has expired, was already
        /// cancelled, or belongs to another stripe.
        #[inline]
        pub fn cancel(&self, timer: TimerId) -> bool {
            self.find_timers().is_some_and(|timers| timers.cancel(timer))
        }

        /// Registers a source. The stripe calls `poll` whenever it finds no task, and between time slices when it is busy.
        ///
        /// `poll` must not block. It should handle one message or a few, and return whether it found any. A call that
        /// returns `true` counts as a task.
        ///
        /// A parked stripe calls `poll` every millisecond. For lower latency, use [`Idle::Spin`](crate::Idle::Spin) or
        /// `poll_fd`.
        ///
        /// ```
        /// # use striped_executor::{Context, Executor};
        /// let (frame_sender, frame_receiver) = std::sync::mpsc::channel::<u64>();
        /// let (result_sender, result_receiver) = std::sync::mpsc::channel();
        /// let frame_receiver = std::sync::Mutex::new(Some(frame_receiver));
        /// let executor = Executor::builder().stripes(1).build_with_context(move |context: Context<()>| {
        ///     let frame_receiver = frame_receiver.lock().unwrap().take().unwrap();
        ///     let result_sender = result_sender.clone();
        ///     context.poll(move |()| {
        ///         let Ok(frame) = frame_receiver.try_recv() else { return false };
        ///         result_sender.send(frame + 1).unwrap();
        ///         true
        ///     });
        /// })?;
        /// frame_sender.send(6)?;
        /// assert_eq!(result_receiver.recv()?, 7);
        /// # anyhow::Ok(())
        /// ```
        #[track_caller]
        pub fn poll(&self, poll: impl FnMut(&mut S) -> bool + $($bounds)+) -> SourceId {
            record_call_site(&poll);
            self.get_timers().get_stripe().set_has_internal_tasks();
            self.get_timers().sources.add(poll)
        }

        /// Like [`poll`](Self::poll), but a parked stripe also wakes when `descriptor` becomes readable.
        ///
        /// `descriptor` must be non-blocking, and `poll` must return `false` only when a read would block. Keep
        /// `descriptor` open, in `poll` or in the state, until the source is stopped. On Linux, the stripe opens no
        /// additional descriptor for a socket, unless another source uses the same one.
        ///
        /// Requires the `fd` feature and Unix.
        ///
        /// # Errors
        /// Fails if the kernel cannot poll `descriptor`, as for a regular file, or if the process has reached its
        /// descriptor limit.
        #[cfg(all(feature = "fd", unix))]
        #[track_caller]
        pub fn poll_fd(
            &self,
            descriptor: impl std::os::fd::AsFd,
            poll: impl FnMut(&mut S) -> bool + $($bounds)+,
        ) -> Result<SourceId, crate::error::Error> {
            record_call_site(&poll);
            self.get_timers().get_stripe().set_has_internal_tasks();
            self.get_timers().sources.add_with_descriptor(descriptor.as_fd(), poll).map_err(|cause| {
                let message = format!("stripe {} cannot wait for the descriptor", self.index);
                crate::error::Error::from_io(crate::error::ErrorKind::Io, message, cause)
                    .with_stripe(self.index)
                    .with_executor(self.handle.core().get_label())
            })
        }

        /// Removes `source`, and returns whether it was registered.
        pub fn stop_polling(&self, source: SourceId) -> bool {
            self.find_timers().is_some_and(|timers| timers.sources.remove(source))
        }
    };
}
pub(super) use define_context_methods;

#[inline(always)]
#[track_caller]
pub(super) fn record_call_site<F: 'static>(_: &F) {
    crate::task::TaskName::of::<F>().record_call_site();
}
