//! The builder's settings for hooks and panics.

use std::time::Duration;

use super::Builder;
use crate::config::PanicPolicy;
use crate::report::TaskPanic;
use crate::stripe::BatchLimit;

impl<S: 'static> Builder<S> {
    /// Sets a hook that runs on each stripe's and helper's thread after its CPU affinity is set, and before any other
    /// user code.
    pub fn on_thread_start(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.threads.start_hook = Some(Box::new(hook));
        self
    }

    /// Sets a hook that receives the stripe's index and each newly built state, before any task runs on that state.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let executor = Executor::builder()
    ///     .stripes(1)
    ///     .on_thread_start(|| println!("on {:?}", std::thread::current().name()))
    ///     .on_stripe_start(|_stripe, balance| *balance = 100)
    ///     .on_stripe_stop(move |stripe, balance| sender.send((stripe, *balance)).unwrap())
    ///     .build_with(|_| 0_u64)?;
    /// executor.execute("key", |balance| *balance -= 30)?;
    /// executor.shutdown();
    /// assert_eq!(receiver.recv()?, (0, 70));
    /// # anyhow::Ok(())
    /// ```
    pub fn on_stripe_start(mut self, hook: impl Fn(usize, &mut S) + Send + Sync + 'static) -> Self {
        self.hooks.start = Some(Box::new(hook));
        self
    }

    /// Sets a hook that receives the stripe's index and its state after the last task: at shutdown, and before a
    /// restart or a stop. It is not called for a poisoned state.
    pub fn on_stripe_stop(mut self, hook: impl Fn(usize, &mut S) + Send + Sync + 'static) -> Self {
        self.hooks.stop = Some(Box::new(hook));
        self
    }

    /// Sets a hook that runs after each batch of keyed tasks that a stripe runs consecutively. Use it to flush buffered
    /// output.
    ///
    /// Without a [`batch_limit`](Self::batch_limit), a batch lasts less than 100 µs, or consists of one task. A
    /// [`flush`](crate::Handle::flush) waits for the hook, and fails if the hook panics.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let send_orders = move |orders: &mut Vec<u64>| sender.send(std::mem::take(orders)).unwrap();
    /// let executor = Executor::builder().stripes(1).on_batch_end(send_orders).build_with(|_| Vec::new())?;
    /// (1..=3).try_for_each(|order| executor.execute("venue", move |orders| orders.push(order)))?;
    /// executor.shutdown();
    /// assert_eq!(Vec::from_iter(receiver.iter().flatten()), [1, 2, 3]);
    /// # anyhow::Ok(())
    /// ```
    pub fn on_batch_end(mut self, hook: impl Fn(&mut S) + Send + Sync + 'static) -> Self {
        self.hooks.batch_end = Some(Box::new(hook));
        self
    }

    /// Lets up to `max_tasks` tasks share one call of [`on_batch_end`](Self::on_batch_end), for a hook that is slow,
    /// such as a database commit. The hook runs earlier if the batch has lasted `max_duration`, or the stripe has no
    /// task that it can run.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::{Executor, Simulation};
    /// let simulation = Simulation::new();
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let executor = Executor::builder()
    ///     .simulated(&simulation)
    ///     .on_batch_end(move |row_count| sender.send(std::mem::take(row_count)).unwrap())
    ///     .batch_limit(1000, Duration::from_millis(50))
    ///     .build_with(|_| 0)?;
    /// (0..2500).try_for_each(|_| executor.execute("table", |row_count| *row_count += 1))?;
    /// executor.flush()?;
    /// assert_eq!(Vec::from_iter(receiver.try_iter()), [1000, 1000, 500]);
    /// # anyhow::Ok(())
    /// ```
    pub fn batch_limit(mut self, max_tasks: usize, max_duration: Duration) -> Self {
        self.hooks.batch_limit = Some(BatchLimit { task_count: max_tasks as u64, duration: max_duration });
        self
    }

    /// Sets a hook that runs on each stripe at each [checkpoint](crate::Handle::start_checkpoint), after any
    /// [`on_batch_end`](Self::on_batch_end). It receives the checkpoint's offset. Use it to commit the state's output, or to
    /// take a [snapshot](crate::Keyed::take_snapshot).
    ///
    /// No stripe runs a normal task until all the hooks have returned. An error fails that checkpoint only. A panic is
    /// handled like a task's.
    pub fn on_checkpoint<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        mut self,
        hook: impl Fn(&mut S, u64) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.checkpoint = Some(Box::new(move |state, offset| hook(state, offset).map_err(E::into)));
        self
    }

    /// Sets a hook that runs whenever a stripe finds no task. The hook returns `true` if it did any work, which keeps
    /// the stripe from parking. A parked stripe still calls it every millisecond, until shutdown.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let expire_order = move |orders: &mut Vec<u64>| orders.pop().is_some_and(|order| sender.send(order).is_ok());
    /// let executor = Executor::builder().stripes(1).on_idle(expire_order).build_with(|_| vec![7])?;
    /// assert_eq!(receiver.recv()?, 7);
    /// # anyhow::Ok(())
    /// ```
    pub fn on_idle(mut self, hook: impl Fn(&mut S) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.idle = Some(Box::new(hook));
        self
    }

    /// Sets the policy after a panic. The default is [`PanicPolicy::Poison`], which does not affect a zero-sized state.
    pub fn panic_policy(mut self, policy: PanicPolicy) -> Self {
        self.hooks.panic_policy = Some(policy);
        self
    }

    /// Sets the handler for panics, which are otherwise logged. It runs on the thread that caught the panic, and may
    /// call [`recover`](crate::Handle::recover).
    pub fn on_panic(mut self, handler: impl Fn(&TaskPanic) + Send + Sync + 'static) -> Self {
        self.reporter.panic.set_callback(handler);
        self
    }
}
