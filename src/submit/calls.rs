//! The submit and flush methods that [`Producer`](super::Producer) and [`Handle`](super::Handle) share.

/// Defines the methods with the given receiver type. The implementing type must have the field `submitter`, and the
/// methods `as_parts` and `borrow_lanes`, which return its `Submitter` and its `LaneSource`.
macro_rules! define_submit_methods {
    ($($receiver:tt)+) => {
        /// Queues `task` on the stripe of `key`. If the lane is full, the [`WhenFull`](crate::WhenFull) policy applies.
        /// By default, the call blocks, unless it is made from a stripe.
        ///
        /// # Errors
        /// Returns the task in a [`SubmitError`] if the executor is shut down, the stripe is poisoned or stopped, the
        /// policy rejects the task, or a submit from a stripe exceeds [`inside_bytes`](crate::Builder::inside_bytes).
        #[inline(always)]
        #[track_caller]
        pub fn execute<F>(self: $($receiver)+, key: impl KeyFor<S>, task: F) -> Result<(), SubmitError<F>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            Plain { key, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Like [`execute`](Self::execute), but on stripe `index % stripe_count`. To choose the stripe for another
        /// method, pass [`At`] as its key.
        #[inline(always)]
        #[track_caller]
        pub fn execute_at<F>(self: $($receiver)+, index: usize, task: F) -> Result<(), SubmitError<F>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            self.execute(At(index), task)
        }

        /// Like [`execute`](Self::execute), but never waits or discards. It fails with [`Full`](crate::ErrorKind::Full)
        /// if the lane is full.
        ///
        /// ```
        /// # use std::time::Duration;
        /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
        /// let mut producer = executor.producer();
        /// if let Err(rejection) = producer.try_execute("key", |_| ()) {
        ///     producer.execute_timeout("key", Duration::from_millis(1), rejection.into_task())?;
        /// }
        /// # anyhow::Ok(())
        /// ```
        #[inline(always)]
        #[track_caller]
        pub fn try_execute<F>(self: $($receiver)+, key: impl KeyFor<S>, task: F) -> Result<(), SubmitError<F>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            Plain { key, closure: task }.send(submitter, lanes, FullPolicy::Try)
        }

        /// Like [`execute`](Self::execute), but waits for capacity regardless of the policy, for at most `timeout`.
        #[inline(always)]
        #[track_caller]
        pub fn execute_timeout<F>(
            self: $($receiver)+,
            key: impl KeyFor<S>,
            timeout: std::time::Duration,
            task: F,
        ) -> Result<(), SubmitError<F>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            Plain { key, closure: task }.send(submitter, lanes, FullPolicy::Timeout(timeout))
        }

        /// Like [`execute`](Self::execute), but waits for capacity regardless of the policy, without blocking the async
        /// runtime. If the future is dropped before it is ready, the task has not been accepted.
        ///
        /// ```
        /// # use striped_executor::Executor;
        /// let executor = Executor::builder().stripes(2).build_with(|_| 0_u64)?;
        /// tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        ///     executor.execute_async("key", |count| *count += 1).await?;
        ///     assert_eq!(executor.submit_async("key", |count| *count).await?, 1);
        ///     assert_eq!(executor.broadcast_async(|count| *count).await?.iter().sum::<u64>(), 1);
        ///     executor.flush_async().await?;
        ///     anyhow::Ok(())
        /// })?;
        /// # anyhow::Ok(())
        /// ```
        #[track_caller]
        pub fn execute_async<F>(
            self: $($receiver)+,
            key: impl KeyFor<S>,
            task: F,
        ) -> impl Future<Output = Result<(), SubmitError<F>>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            crate::task::TaskName::of::<F>().record_call_site();
            async move {
                let (submitter, lanes) = self.as_parts();
                Plain { key, closure: task }.send_async(submitter, lanes).await
            }
        }

        /// Like [`execute`](Self::execute), but `task` runs `delay` after this call, as a [timer](crate::Context) of
        /// its stripe. A flush does not wait for it, and a shutdown drops it unless it is due.
        ///
        /// The timer is set by a queued task, so it never fires before the tasks that were queued earlier. A stripe's
        /// delayed tasks fire in deadline order.
        ///
        /// The policy for full lanes also applies when [`delayed_bytes`](crate::Builder::delayed_bytes) is reached.
        #[track_caller]
        pub fn execute_after<F>(
            self: $($receiver)+,
            key: impl Key,
            delay: std::time::Duration,
            task: F,
        ) -> Result<(), SubmitError<F>>
        where
            F: FnOnce(&mut S) + Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            crate::task::TaskName::of::<F>().record_call_site();
            super::delayed::Delayed { key, delay, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Like [`execute`](Self::execute), but returns a [`Reply`] for the task's result. The reply costs one
        /// allocation.
        #[inline]
        #[track_caller]
        pub fn submit<F, T>(self: $($receiver)+, key: impl KeyFor<S>, task: F) -> Result<Reply<T>, SubmitError<F>>
        where
            F: FnOnce(&mut S) -> T + Send + 'static,
            T: Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            WithReply::new(key, task).send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Like [`submit`](Self::submit), but never waits or discards. It fails with [`Full`](crate::ErrorKind::Full)
        /// if the lane is full.
        #[inline]
        #[track_caller]
        pub fn try_submit<F, T>(self: $($receiver)+, key: impl KeyFor<S>, task: F) -> Result<Reply<T>, SubmitError<F>>
        where
            F: FnOnce(&mut S) -> T + Send + 'static,
            T: Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            WithReply::new(key, task).send(submitter, lanes, FullPolicy::Try)
        }

        /// Like [`submit`](Self::submit), but waits for capacity regardless of the policy, for at most `timeout`.
        #[inline]
        #[track_caller]
        pub fn submit_timeout<F, T>(
            self: $($receiver)+,
            key: impl KeyFor<S>,
            timeout: std::time::Duration,
            task: F,
        ) -> Result<Reply<T>, SubmitError<F>>
        where
            F: FnOnce(&mut S) -> T + Send + 'static,
            T: Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            WithReply::new(key, task).send(submitter, lanes, FullPolicy::Timeout(timeout))
        }

        /// Waits for capacity as [`execute_async`](Self::execute_async) does, and then waits for the task's result.
        ///
        /// If the future is dropped while it waits for capacity, the task has not been accepted. If it is dropped
        /// later, the task still runs once. A rejected task is dropped; use [`try_submit`](Self::try_submit) to have it
        /// returned.
        #[track_caller]
        pub fn submit_async<F, T>(
            self: $($receiver)+,
            key: impl KeyFor<S>,
            task: F,
        ) -> impl Future<Output = Result<T, Error>>
        where
            F: FnOnce(&mut S) -> T + Send + 'static,
            T: Send + 'static,
        {
            crate::task::TaskName::of::<F>().record_call_site();
            async move {
                let (submitter, lanes) = self.as_parts();
                let reply = WithReply::new(key, task).send_async(submitter, lanes).await.map_err(Error::from)?;
                reply.await
            }
        }

        /// Runs `task` once, with the states of the stripes of all `keys`. On each of those stripes, it runs after the
        /// tasks that were submitted earlier, and before those submitted later. Either all of them accept it, or none.
        ///
        /// Multi-key tasks and normal broadcasts have one order on all stripes, so they never deadlock, and a broadcast
        /// sees all of a task's effects or none. A stripe that waits for the others still runs its urgent tasks and its
        /// timers. If `task` panics, the panic policy applies to each of its stripes. The statistics count it once for
        /// each stripe.
        ///
        /// If all keys are on one stripe, it is an ordinary task. Otherwise the call takes a lock and allocates, and the
        /// task runs on the thread of whichever stripe reaches it last.
        ///
        /// ```
        /// # use striped_executor::{Executor, Keyed};
        /// let bank = Executor::builder().stripes(2).build_with(|_| Keyed::<&str, i64>::new())?;
        /// bank.update("checking", |balance| *balance += 100)?;
        /// bank.execute_multi(["checking", "savings"], |states| {
        ///     *states[0].entry("checking").or_default() -= 30;
        ///     *states[1].entry("savings").or_default() += 30;
        /// })?;
        /// let reply = bank.submit_multi(["checking", "savings"], |states| states[1]["savings"] - states[0]["checking"])?;
        /// assert_eq!(reply.wait()?, 30 - 70);
        /// # anyhow::Ok(())
        /// ```
        ///
        /// # Errors
        /// Those of [`execute`](Self::execute), for any of the stripes. It fails with
        /// [`Invalid`](crate::ErrorKind::Invalid) in the urgent class, and under
        /// [`Order::PerProducer`](crate::Order::PerProducer).
        #[inline(always)]
        #[track_caller]
        pub fn execute_multi<F, const N: usize>(
            self: $($receiver)+,
            keys: [impl KeyFor<S>; N],
            task: F,
        ) -> Result<(), SubmitError<F>>
        where
            S: Send,
            F: FnOnce(&mut crate::submit::States<'_, S>) + Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            super::multi::Multi { keys, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Like [`execute_multi`](Self::execute_multi), but returns a [`Reply`] for the task's result.
        #[inline]
        #[track_caller]
        pub fn submit_multi<F, T, const N: usize>(
            self: $($receiver)+,
            keys: [impl KeyFor<S>; N],
            task: F,
        ) -> Result<Reply<T>, SubmitError<F>>
        where
            S: Send,
            F: FnOnce(&mut crate::submit::States<'_, S>) -> T + Send + 'static,
            T: Send + 'static,
        {
            self.request().submit_multi(keys, task).send()
        }

        /// Runs `task` on every stripe, in order with the caller's other tasks on that stripe.
        ///
        /// If any lane is full, the policy applies to the whole broadcast. Either every stripe that is not poisoned or
        /// stopped accepts it, or none does.
        ///
        /// Under the default [`Order`](crate::Order), any two broadcasts of one class run in the same order on every
        /// stripe.
        #[track_caller]
        pub fn broadcast<F, T>(self: $($receiver)+, task: F) -> Replies<T>
        where
            F: Fn(&mut S) -> T + Send + Sync + 'static,
            T: Send + 'static,
        {
            let (submitter, lanes) = self.as_parts();
            crate::task::TaskName::of::<F>().record_call_site();
            super::broadcast::Broadcast::new(task).send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Like [`broadcast`](Self::broadcast), but waits for capacity regardless of the policy, and then for the
        /// results, without blocking the async runtime. If the future is dropped, either all stripes run the task or
        /// none does.
        #[track_caller]
        pub fn broadcast_async<F, T>(self: $($receiver)+, task: F) -> impl Future<Output = Result<Vec<T>, Error>>
        where
            F: Fn(&mut S) -> T + Send + Sync + 'static,
            T: Send + 'static,
        {
            crate::task::TaskName::of::<F>().record_call_site();
            async move {
                let (submitter, lanes) = self.as_parts();
                let replies = super::broadcast::Broadcast::new(task).send_async(submitter, lanes).await;
                replies.await
            }
        }

        /// Starts a [`Request`](crate::Request), which sends any kind of task in any mode: by policy, without waiting,
        /// with a timeout, or asynchronously.
        #[inline(always)]
        pub fn request(self: $($receiver)+) -> RequestBuilder<'_, S> {
            let (submitter, lanes) = self.borrow_lanes();
            RequestBuilder { submitter, lanes }
        }

        /// Calls `submit_tasks`, which can make any number of submits. Each lane's tasks are published once, when
        /// `submit_tasks` returns or panics.
        ///
        /// They are published earlier if a lane fills up, if a flush, a shutdown or the order across producers requires
        /// it, or after half the starvation threshold.
        #[inline(always)]
        pub fn batch<R>(self: $($receiver)+, submit_tasks: impl FnOnce(&mut Batch<'_, S>) -> R) -> R {
            let (submitter, lanes) = self.borrow_lanes();
            submit_tasks(&mut Batch::new(submitter, lanes))
        }

        /// Keeps the code and data of a feed's path in the processor's caches between messages. Call it in the feed's
        /// polling loop, or in a stripe's source, whenever there is no message. `send_no_op` should pass a message that
        /// changes nothing to the code that handles real ones.
        ///
        /// It calls `send_no_op` at most about every 50 µs, and returns its result. Otherwise it returns `None` after
        /// one clock reading. It skips the call while the caller's lanes hold a task, or the executor is not open.
        ///
        /// Each task that `send_no_op` submits is a *warm-up task*, and so is each task that a warm-up task submits.
        /// They run in order like any other, except that:
        ///
        /// - They are counted in [`warm_ups`](crate::StripeStats::warm_ups) instead of `completed`, and are in no
        ///   histogram, profile, hot key or trace, unless they panic.
        /// - Their submits never wait: they overflow a full queue instead. They are discarded if a quiesce has just begun,
        ///   or if the policy would drop another task or run them on the caller.
        /// - They neither wake a stripe nor keep it spinning. At a parked stripe they wait for up to a second, and
        ///   calls are skipped meanwhile. So send them only to stripes that have traffic, or use
        ///   [`Idle::Spin`](crate::Idle::Spin).
        ///
        /// A task with a reply or a delay does wake its stripe, because a caller or a deadline may depend on it. Timers,
        /// the submits of [`on_batch_end`](crate::Builder::on_batch_end), and [`publish`](crate::Latest::publish) behave
        /// as they always do.
        ///
        /// ```
        /// use striped_executor::{Executor, Producer};
        ///
        /// fn handle_trade(producer: &mut Producer<u64>, lots: u64) {
        ///     producer.execute("XBT", move |volume| *volume += lots).unwrap();
        /// }
        ///
        /// let executor = Executor::builder().stripes(1).build_with(|_| 0)?;
        /// let mut producer = executor.producer();
        /// for message in [None, Some(3), None, Some(4)] {
        ///     match message {
        ///         Some(lots) => handle_trade(&mut producer, lots),
        ///         None => _ = producer.keep_warm(|producer| handle_trade(producer, 0)),
        ///     }
        /// }
        /// executor.flush()?;
        /// assert_eq!(executor.latency().run.len(), 2);
        /// assert!(executor.stats().total.warm_ups >= 1);
        /// # anyhow::Ok(())
        /// ```
        #[inline]
        pub fn keep_warm<R>(self: $($receiver)+, send_no_op: impl FnOnce($($receiver)+) -> R) -> Option<R> {
            let (submitter, lanes) = self.as_parts();
            let started_at = submitter.begin_warm_up(lanes)?;
            let result = crate::warm_up::run_in_mode(/* is_warm_up */ true, || send_no_op(self));
            let (submitter, lanes) = self.as_parts();
            submitter.end_warm_up(lanes, started_at);
            Some(result)
        }

        /// Queues an unordered task, which any worker may run. If the queues are full, the
        /// [`WhenUnorderedFull`](crate::WhenUnorderedFull) policy applies. By default, the call blocks.
        ///
        /// If the caller is a task of this executor, `task` is pushed to the calling worker's own deque.
        ///
        /// ```
        /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
        /// let (sender, receiver) = std::sync::mpsc::channel();
        /// executor.execute_any(move || sender.send((1..=100).sum::<u64>()).unwrap())?;
        /// assert_eq!(receiver.recv()?, 5050);
        /// # anyhow::Ok(())
        /// ```
        #[inline(always)]
        #[track_caller]
        pub fn execute_any<F>(self: $($receiver)+, task: F) -> Result<(), SubmitError<F>>
        where
            F: FnOnce() + Send + 'static,
        {
            crate::task::TaskName::of::<F>().record_call_site();
            let (submitter, lanes) = self.as_parts();
            super::unordered::Unordered(task).send(submitter, lanes, FullPolicy::ByPolicy)
        }

        /// Starts a checkpoint, and returns at once. Its reply is `offset` once all earlier work has run, and every stripe's
        /// [`on_checkpoint`](crate::Builder::on_checkpoint) hook has returned `Ok`. It is then safe to commit `offset` to
        /// the source of the input.
        ///
        /// The hooks see the effect of every task that any thread submitted before this call, and of the inside submits
        /// that follow from those. They see no later outside submit: those are accepted as usual, and wait in their queues.
        /// Urgent tasks and timers still run, and sources are suspended. A [`Latest`](crate::Latest) value can be newer
        /// than the checkpoint, and a delayed task may not have fired.
        ///
        /// Up to 4,096 checkpoints can be in flight, and they succeed in order. For executors that submit to each other,
        /// use [`Group::start_checkpoint`](crate::Group::start_checkpoint).
        ///
        /// ```
        /// # use striped_executor::Executor;
        /// let (sender, receiver) = std::sync::mpsc::channel();
        /// let executor = Executor::builder::<u64>()
        ///     .stripes(1)
        ///     .on_checkpoint(move |volume, offset| sender.send((offset, *volume)))
        ///     .build_with(|_| 0)?;
        /// executor.execute("XBT", |volume| *volume += 5)?;
        /// let checkpoint = executor.start_checkpoint(1)?;
        /// executor.execute("XBT", |volume| *volume += 7)?;
        /// assert_eq!(checkpoint.wait()?, 1);
        /// assert_eq!(receiver.recv()?, (1, 5));
        /// # anyhow::Ok(())
        /// ```
        ///
        /// # Errors
        /// The call fails with [`Closed`](crate::ErrorKind::Closed) after a shutdown, with
        /// [`Full`](crate::ErrorKind::Full) at the limit, and with [`Invalid`](crate::ErrorKind::Invalid) from the
        /// executor's own tasks or during a checkpoint of its group. Like a submit, it waits for a quiesce to end.
        ///
        /// The reply's error names the stripe and the cause:
        ///
        /// - [`HookFailed`](crate::ErrorKind::HookFailed) if a hook returned an error.
        /// - [`Panicked`](crate::ErrorKind::Panicked) or [`Cancelled`](crate::ErrorKind::Cancelled) if a task, timer or
        ///   hook panicked, or a task was discarded or cancelled other than by [`Reply::try_cancel`], under any policy.
        ///   Every later checkpoint fails too, until that stripe has been [recovered](crate::Handle::recover).
        pub fn start_checkpoint(&self, offset: u64) -> Result<Reply<u64>, Error> {
            super::start_checkpoint(std::slice::from_ref(&self.submitter.core), offset)
        }

        /// Blocks until every task accepted before this call has finished, and the following
        /// [`on_batch_end`](crate::Builder::on_batch_end) hook has returned.
        ///
        /// ```
        /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
        /// executor.execute("key", |_| ())?;
        /// executor.flush()?;
        /// assert_eq!(executor.stats().total.completed, 1);
        /// # anyhow::Ok(())
        /// ```
        ///
        /// # Errors
        /// - [`Deadlock`](crate::ErrorKind::Deadlock) if it is called from one of the executor's own tasks, which would
        ///   wait for itself.
        /// - [`Poisoned`](crate::ErrorKind::Poisoned) or [`Stopped`](crate::ErrorKind::Stopped) if a stripe is poisoned
        ///   or stopped.
        /// - [`Cancelled`](crate::ErrorKind::Cancelled) if an abort has cancelled a task.
        /// - [`Panicked`](crate::ErrorKind::Panicked) if `on_batch_end` panicked and the stripe continued. At least one
        ///   flush reports each such failure. Every flush reports it until a later `on_batch_end` has returned or the
        ///   state has been repaired.
        pub fn flush(&self) -> Result<(), Error> {
            super::flush::flush_executor(&self.submitter.core, None)
        }

        /// Like [`flush`](Self::flush), but waits for at most `timeout`. A timeout error names the stripe that had not
        /// finished.
        pub fn flush_timeout(&self, timeout: std::time::Duration) -> Result<(), Error> {
            super::flush::flush_executor(&self.submitter.core, Some(timeout))
        }

        /// Blocks until each of `stripes` has finished the keyed tasks that it accepted before this call.
        ///
        /// ```
        /// # use std::time::Duration;
        /// # use striped_executor::Executor;
        /// let executor = Executor::builder().stripes(2).build()?;
        /// let (sender, receiver) = std::sync::mpsc::channel();
        /// executor.execute_at(0, move |_| receiver.recv().unwrap())?;
        /// executor.execute_at(1, |_| ())?;
        /// executor.flush_stripes([1], None)?;
        /// assert_eq!(executor.flush_timeout(Duration::from_millis(10)).unwrap_err().stripe(), Some(0));
        /// sender.send(())?;
        /// # anyhow::Ok(())
        /// ```
        ///
        /// # Errors
        /// - The errors of [`flush`](Self::flush).
        /// - [`Timeout`](crate::ErrorKind::Timeout) if `timeout` expires. The error names the stripe that had not
        ///   finished.
        /// - [`Invalid`](crate::ErrorKind::Invalid) if an index in `stripes` is out of range.
        pub fn flush_stripes(
            &self,
            stripes: impl IntoIterator<Item = usize>,
            timeout: Option<std::time::Duration>,
        ) -> Result<(), Error> {
            super::flush::flush_stripes(&self.submitter.core, stripes.into_iter(), timeout)
        }

        /// Like [`flush`](Self::flush), but does not block the async runtime. It covers the tasks accepted before its
        /// first poll.
        pub fn flush_async(&self) -> impl Future<Output = Result<(), Error>> + Send {
            super::flush::flush_executor_async(&self.submitter.core)
        }

        /// Returns the index of the stripe that runs the tasks of `key`. With
        /// [`Routing::Table`](crate::Routing::Table), it assigns a stripe to a new key.
        ///
        /// # Panics
        /// Panics if `key` is new and the routing table is full. [`try_stripe_of`](Self::try_stripe_of) returns an
        /// error instead.
        #[inline]
        pub fn stripe_of(&self, key: impl Key) -> usize {
            self.try_stripe_of(key).unwrap_or_else(|error| panic!("{error}"))
        }

        /// Like [`stripe_of`](Self::stripe_of), but returns an error if `key` is new and the routing table is full.
        #[inline]
        pub fn try_stripe_of(&self, key: impl Key) -> Result<usize, Error> {
            let outcome = self.submitter.find_stripe(&key);
            outcome.map_err(|kind| Error::from(kind).with_executor(self.submitter.core.get_label()))
        }

        /// Returns the number of stripes.
        pub fn stripe_count(&self) -> usize {
            self.submitter.factories.len()
        }
    };
}

/// Defines the methods whose closures take arguments other than the state alone. `Batch` also has them.
macro_rules! define_batchable_methods {
    ($submitter:ident $(<$lifetime:lifetime>)?, $($receiver:tt)+) => {
        impl<K: Hash + Eq + Send + 'static, V: Default + 'static> $submitter<$($lifetime,)? Keyed<K, V>> {
            /// Like [`execute`](Self::execute), but runs `task` on the value of `key` in the stripe's [`Keyed`] map. A
            /// new key gets the default value.
            ///
            /// The stripe prefetches the value. For prefetching with another method, such as `submit`, pass an
            /// [`Ahead`](crate::Ahead) key to that method.
            #[inline(always)]
            #[track_caller]
            pub fn update<F>(self: $($receiver)+, key: K, task: F) -> Result<(), SubmitError<F>>
            where
                F: FnOnce(&mut V) + Send + 'static,
            {
                let (submitter, lanes) = self.as_parts();
                let key = super::update::OwnedKey(key);
                super::update::Update { key, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
            }
        }

        impl<V: Default + 'static> $submitter<$($lifetime,)? Keyed<String, V>> {
            /// Like [`update`](Self::update), but with a borrowed key. A `String` is allocated only for a new key, on
            /// its stripe.
            #[inline(always)]
            #[track_caller]
            pub fn update_str<F>(self: $($receiver)+, key: &str, task: F) -> Result<(), SubmitError<F>>
            where
                F: FnOnce(&mut V) + Send + 'static,
            {
                let (submitter, lanes) = self.as_parts();
                super::update::Update { key, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
            }
        }

        impl<S: 'static> $submitter<$($lifetime,)? S> {
            /// Like [`execute`](Self::execute), but for a state that implements [`LookAhead`]. `task` also receives
            /// `key`, so it can insert, look up or remove the key's value, and use the rest of the state.
            #[inline(always)]
            #[track_caller]
            pub fn update_with<K, F>(self: $($receiver)+, key: K, task: F) -> Result<(), SubmitError<F>>
            where
                S: LookAhead<K>,
                K: Hash + Send + 'static,
                F: FnOnce(&mut S, K) + Send + 'static,
            {
                let (submitter, lanes) = self.as_parts();
                super::update::UpdateWith { key, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
            }

            /// Like [`execute`](Self::execute), but copies `bytes` into the lane. `task` borrows that copy while it
            /// runs.
            ///
            /// ```
            /// # let executor = striped_executor::Executor::builder().stripes(1).build_with(|_| 0)?;
            /// executor.execute_with_bytes("feed", b"35=D|55=XBT", |field_count, packet| {
            ///     *field_count += packet.split(|&byte| byte == b'|').count();
            /// })?;
            /// assert_eq!(executor.submit("feed", |field_count| *field_count)?.wait()?, 2);
            /// # anyhow::Ok(())
            /// ```
            ///
            /// # Errors
            /// The errors of [`execute`](Self::execute), and [`Invalid`](crate::ErrorKind::Invalid) if `bytes` is too
            /// long. `bytes` and the closure's captures together can take an eighth of
            /// [`lane_bytes`](crate::Builder::lane_bytes), minus 128 bytes. By default, that is 16,256 bytes.
            #[inline(always)]
            #[track_caller]
            pub fn execute_with_bytes<F>(
                self: $($receiver)+,
                key: impl Key,
                bytes: &[u8],
                task: F,
            ) -> Result<(), SubmitError<F>>
            where
                F: FnOnce(&mut S, &[u8]) + Send + 'static,
            {
                let (submitter, lanes) = self.as_parts();
                super::bytes::WithBytes { key, bytes, closure: task }.send(submitter, lanes, FullPolicy::ByPolicy)
            }
        }
    };
}

pub(super) use {define_batchable_methods, define_submit_methods};
