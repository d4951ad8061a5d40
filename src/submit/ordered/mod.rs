//! Ordered channels, which deliver the results of tasks in the order of their submits.
//!
//! A submit reserves the result's position in a [ring](crate::sync::result_ring) before it queues the task, so a stripe
//! never waits for the receiver. The position's tag is the stripe of the task's first key.

mod receiver;
mod sender;

use std::sync::Arc;
use std::task::Waker;

pub use receiver::OrderedReceiver;
pub use sender::OrderedSender;

use super::Handle;
use super::promise::{Outcome, Promise};
use crate::error::Error;
use crate::health::Health;
use crate::sync::result_ring::{self, create_ring};

const DEFAULT_CAPACITY: usize = 4096;
const MAX_CAPACITY: usize = 1 << 24;

type OrderedPromise<T> = result_ring::Promise<Outcome<T>>;

impl<T: Send + 'static> Promise for OrderedPromise<T> {
    type Value = T;

    #[inline(always)]
    fn fulfill(self, outcome: Outcome<T>) {
        self.send(outcome);
    }

    fn discard(self) {
        self.return_position();
    }

    fn notify_poisoned(&mut self, _: &Arc<Health>) -> Option<Waker> {
        self.notify()
    }
}

impl<S: 'static> Handle<S> {
    /// Returns a channel that delivers the results of tasks in the order of their submits, whichever stripes run them.
    /// It has capacity for 4,096 results, including those of unfinished tasks, and allocates nothing for each.
    ///
    /// ```
    /// # use striped_executor::{Executor, Keyed};
    /// let executor = Executor::builder().stripes(2).build_with(|_| Keyed::<&str, u64>::new())?;
    /// let (mut sender, mut receiver) = executor.create_ordered_channel::<u64>();
    /// for (symbol, lots) in [("XBT", 1), ("ETH", 10), ("XBT", 2)] {
    ///     sender.submit(symbol, move |volumes| {
    ///         let volume = volumes.entry(symbol).or_default();
    ///         *volume += lots;
    ///         *volume
    ///     })?;
    /// }
    /// drop(sender);
    /// let mut volumes = Vec::new();
    /// while let Some(volume) = receiver.recv() {
    ///     volumes.push(volume?);
    /// }
    /// assert_eq!(volumes, [1, 10, 3]);
    /// # anyhow::Ok(())
    /// ```
    pub fn create_ordered_channel<T: Send + 'static>(&self) -> (OrderedSender<S, T>, OrderedReceiver<T>) {
        self.create_channel(DEFAULT_CAPACITY)
    }

    /// Like [`create_ordered_channel`](Self::create_ordered_channel), with `capacity` rounded up to a power of two.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) unless `capacity` is from 1 to 16,777,216.
    pub fn create_ordered_channel_with_capacity<T: Send + 'static>(
        &self,
        capacity: usize,
    ) -> Result<(OrderedSender<S, T>, OrderedReceiver<T>), Error> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            let message =
                format!("`capacity` of an ordered channel is {capacity}; it must be from 1 to {MAX_CAPACITY}");
            return Err(Error::new_invalid(message).with_executor(self.core().get_label()));
        }
        Ok(self.create_channel(capacity.next_power_of_two()))
    }

    fn create_channel<T: Send + 'static>(&self, capacity: usize) -> (OrderedSender<S, T>, OrderedReceiver<T>) {
        let (writer, reader) = create_ring(capacity);
        (OrderedSender::new(self.producer(), writer), OrderedReceiver::new(Arc::clone(self.get_shared_core()), reader))
    }
}
