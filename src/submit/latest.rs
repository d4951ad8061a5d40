//! Conflation. Each key has a slot, and at most one queued *delivery* task that takes the slot's value. See
//! [`crate::sync::slot`].
//!
//! The delivery is pushed to the calling thread's lane, so it is ordered like any other task. If the lane is full, it
//! overflows, as for an inside submit. Each key has at most one delivery, so memory is bounded by the number of keys.
//!
//! Under `Order::PerProducer`, the lanes of different threads are not ordered. A publisher that has moved to another
//! thread therefore queues a *proxy* for the delivery in its new lane. Whichever of the two runs first delivers the
//! value.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Handle;
use super::capacity::FullPolicy;
use super::key::sealed::Address;
use crate::admission::PushError;
use crate::config::{Order, Timing};
use crate::error::{Error, SubmitError};
use crate::keyed::Keyed;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::runtime::get_current_worker;
use crate::sync::slot::{Claim, Proxy, Sender};
use crate::task::{Task, TaskName};
use crate::warm_up;

type ReceiveFn<S, K, V> = dyn Fn(&mut S, &K, V) + Send + Sync;
type SlotLabel<S, K, V> = (K, Arc<ReceiveFn<S, K, V>>);
type SlotClaim<S, K, V> = Claim<PublishedValue<V>, SlotLabel<S, K, V>>;
type SlotProxy<S, K, V> = Proxy<PublishedValue<V>, SlotLabel<S, K, V>>;
type SendDeliveryFn<S, K, V> = fn(&Handle<S>, usize, SlotClaim<S, K, V>) -> Result<(), SubmitError<V>>;
type SendProxyFn<S, K, V> = fn(&Handle<S>, usize, SlotProxy<S, K, V>) -> Result<(), Error>;
type MergeFn<V> = dyn FnMut(&V, &V) -> V + Send;

struct PublishedValue<V> {
    value: V,
    /// The number of undelivered values that this one has replaced.
    conflated_count: u64,
    /// The time of the publish, if this value replaced another and timing is on; otherwise zero. The delivery's own
    /// timestamp is that of the first value.
    published_at: Ticks,
}

/// The task that delivers the value of a slot. `F` is used only for the task's name.
struct Delivery<S, K, V, F> {
    /// `None` once the value has been taken.
    claim: Option<SlotClaim<S, K, V>>,
    task_name: PhantomData<fn(F)>,
}

impl<V> PublishedValue<V> {
    /// Adds `conflated_count` to the current worker's counter, and passes the value to `receive`.
    #[inline(always)]
    fn deliver_to<R>(self, receive: impl FnOnce(V) -> R) -> R {
        let context = if self.conflated_count > 0 { get_current_worker() } else { None };
        let Some(context) = context else { return receive(self.value) };
        context.get_worker().counters.conflated.add(self.conflated_count);
        context.with_origin(self.published_at, || receive(self.value))
    }
}

impl<S, K, V, F> Delivery<S, K, V, F> {
    fn take_value<R>(&mut self, receive: impl FnOnce(V, &SlotLabel<S, K, V>) -> R) -> Option<R> {
        self.claim.take()?.take_value(|published, label| published.deliver_to(|value| receive(value, label)))
    }
}

impl<S, K, V, F> Drop for Delivery<S, K, V, F> {
    /// A cancelled delivery must also count the values that were conflated.
    fn drop(&mut self) {
        self.take_value(|_, _| ());
    }
}

impl<S: 'static, K: Send + Sync + 'static, V: Send + 'static, F: 'static> Task<S> for Delivery<S, K, V, F> {
    type Closure = V;

    const NAME: TaskName = TaskName::of::<F>();

    fn run(mut self, state: &mut S) {
        self.take_value(|value, (key, receive)| receive(state, key, value));
    }

    fn into_closure(mut self) -> V {
        self.take_value(|value, _| value).expect("a rejected delivery still has its claim")
    }
}

/// The task that delivers the value of a slot if it runs before the `Delivery`. `F` is used only for the task's name.
struct ProxyDelivery<S, K, V, F> {
    proxy: SlotProxy<S, K, V>,
    task_name: PhantomData<fn(F)>,
}

impl<S: 'static, K: Send + Sync + 'static, V: Send + 'static, F: 'static> Task<S> for ProxyDelivery<S, K, V, F> {
    type Closure = ();
    const NAME: TaskName = TaskName::of::<F>();

    fn run(self, state: &mut S) {
        self.proxy.take_value(|published, (key, receive)| published.deliver_to(|value| receive(state, key, value)));
    }

    fn into_closure(self) {}
}

/// The publisher's state for one key.
struct KeyState<S, K, V> {
    slot: Sender<PublishedValue<V>, SlotLabel<S, K, V>>,
    stripe: usize,
    /// Under `Order::PerProducer`, the id of the lane that holds the key's latest delivery or proxy.
    lane_id: usize,
    /// The `conflated_count` of the value that was last stored in `slot`.
    conflated_count: u64,
    /// A copy of that value, if there is a merge function. The stripe may take the one in `slot` at any time.
    merged_value: Option<V>,
}

struct Merger<V> {
    merge: Box<MergeFn<V>>,
    clone: fn(&V) -> V,
}

/// Publishes values by key, with conflation: a stripe that has fallen behind receives only the newest value of each
/// key. [`Handle::latest`] creates it.
///
/// A key's delivery is ordered as if its first undelivered publish were a submit through the handle. The last value is
/// delivered even if this publisher is dropped or the executor is shut down. Replaced values are counted in
/// [`conflated`](crate::StripeStats::conflated) when their key's delivery runs or is cancelled.
pub struct Latest<S, K, V> {
    key_states: Keyed<K, KeyState<S, K, V>>,
    publisher: Publisher<S, K, V>,
}

struct Publisher<S, K, V> {
    handle: Handle<S>,
    receive: Arc<ReceiveFn<S, K, V>>,
    send_delivery: SendDeliveryFn<S, K, V>,
    /// `Some` only under `Order::PerProducer`.
    send_proxy: Option<SendProxyFn<S, K, V>>,
    merger: Option<Merger<V>>,
    /// `None` if timing is off.
    clock: Option<Clock>,
}

impl<S: 'static> Handle<S> {
    /// Returns a publisher whose values are passed to `receive` on the stripes of their keys. If a stripe does not fall
    /// behind, it receives every value.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(1).build_with(|_| Vec::new())?;
    /// let mut quotes = executor.latest(|received: &mut Vec<_>, pair: &&str, price: u64| {
    ///     received.push((*pair, price));
    /// });
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// executor.execute("XBT", move |_| receiver.recv().unwrap())?;
    /// for (pair, price) in [("XBT", 100), ("ETH", 7), ("XBT", 101)] {
    ///     quotes.publish(pair, price)?;
    /// }
    /// sender.send(())?;
    /// assert_eq!(executor.submit("XBT", |received| received.clone())?.wait()?, [("XBT", 101), ("ETH", 7)]);
    /// assert_eq!(executor.stats().total.conflated, 1);
    /// # anyhow::Ok(())
    /// ```
    #[track_caller]
    pub fn latest<K, V, F>(&self, receive: F) -> Latest<S, K, V>
    where
        K: Send + Sync + 'static,
        V: Send + 'static,
        F: Fn(&mut S, &K, V) + Send + Sync + 'static,
    {
        TaskName::of::<F>().record_call_site();
        let send_delivery: SendDeliveryFn<S, K, V> = |handle, stripe, claim| {
            let (submitter, lanes) = handle.as_parts();
            let delivery = Delivery::<S, K, V, F> { claim: Some(claim), task_name: PhantomData };
            submitter.send_routed(lanes, Address::Index(stripe), delivery, FullPolicy::Overflow, |_, _| ())
        };
        let send_proxy: SendProxyFn<S, K, V> = |handle, stripe, proxy| {
            let (submitter, lanes) = handle.as_parts();
            let delivery = ProxyDelivery::<S, K, V, F> { proxy, task_name: PhantomData };
            submitter.send_routed(lanes, Address::Index(stripe), delivery, FullPolicy::Overflow, |_, _| ())?;
            Ok(())
        };
        let spec = &self.get_submitter().factories.get_registry(0).spec;
        let send_proxy = (spec.order == Order::PerProducer).then_some(send_proxy);
        let clock = (spec.timing != Timing::Off).then_some(spec.clock);
        let publisher = Publisher {
            handle: self.clone(),
            receive: Arc::new(receive),
            send_delivery,
            send_proxy,
            merger: None,
            clock,
        };
        Latest { key_states: Keyed::new(), publisher }
    }
}

impl<S: 'static, K: Hash + Eq + Clone, V> Latest<S, K, V> {
    /// Makes the publisher merge an undelivered value with the next one instead of replacing it, which suits deltas.
    /// `merge` receives the older value first. Each value is cloned once, so that the stripe never waits for a merge.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let executor = Executor::builder().stripes(1).build_with(|_| 0_u64)?;
    /// let add_lots = |total: &mut u64, _pair: &&str, lots: u64| *total += lots;
    /// let mut volume = executor.latest(add_lots).merging(|older, newer| older + newer);
    /// (1..=100).try_for_each(|lots| volume.publish("XBT", lots))?;
    /// assert_eq!(executor.submit("XBT", |total| *total)?.wait()?, 5050);
    /// # anyhow::Ok(())
    /// ```
    #[must_use]
    pub fn merging(mut self, merge: impl FnMut(&V, &V) -> V + Send + 'static) -> Self
    where
        V: Clone,
    {
        // A value that was published earlier has no copy to merge with, so it is delivered separately.
        self.key_states.clear();
        self.publisher.merger = Some(Merger { merge: Box::new(merge), clone: V::clone });
        self
    }

    /// Publishes `value` as the newest value of `key`.
    ///
    /// It never waits for the stripe, regardless of the policy for full lanes, but it does wait for a `quiesce` to end.
    /// It does not allocate for a known key, once the lane has capacity for all the keys.
    ///
    /// # Errors
    /// Fails whenever a submit would be rejected, even if `key` has an undelivered value. [`SubmitError::into_task`]
    /// returns `value`.
    #[inline]
    pub fn publish(&mut self, key: K, value: V) -> Result<(), SubmitError<V>> {
        match self.key_states.get_mut(&key) {
            Some(key_state) => self.publisher.publish_value(key_state, value),
            None => self.publish_new_key(key, value),
        }
    }

    /// Like [`publish`](Self::publish), but with a borrowed key, such as a `&str` for a `String`.
    #[inline]
    pub fn publish_ref<Q>(&mut self, key: &Q, value: V) -> Result<(), SubmitError<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.key_states.get_mut(key) {
            Some(key_state) => self.publisher.publish_value(key_state, value),
            None => self.publish_new_key(key.to_owned(), value),
        }
    }

    #[cold]
    fn publish_new_key(&mut self, key: K, value: V) -> Result<(), SubmitError<V>> {
        let submitter = self.publisher.handle.get_submitter();
        let stripe = match submitter.find_stripe(&key) {
            Ok(stripe) => stripe,
            Err(kind) => return Err(submitter.reject_unrouted(kind.into(), value)),
        };
        let slot = Sender::new((key.clone(), Arc::clone(&self.publisher.receive)));
        let key_state = KeyState { slot, stripe, lane_id: 0, conflated_count: 0, merged_value: None };
        self.publisher.publish_value(self.key_states.entry(key).or_insert(key_state), value)
    }

    /// Removes `key` from the publisher, and returns whether it was present. Its memory is freed after its last value
    /// has been delivered.
    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.key_states.remove(key).is_some()
    }
}

impl<S: 'static, K, V> Publisher<S, K, V> {
    #[inline(always)]
    fn publish_value(&mut self, key_state: &mut KeyState<S, K, V>, value: V) -> Result<(), SubmitError<V>> {
        if key_state.slot.is_empty() {
            return self.queue_delivery(key_state, value);
        }
        if let Err(error) = self.prepare_to_replace(key_state) {
            return Err(SubmitError::new(error, value));
        }
        let published_at = self.clock.as_ref().map_or(Ticks::ZERO, Clock::now);
        let mut newest_value = PublishedValue { value, conflated_count: key_state.conflated_count + 1, published_at };
        match (&mut self.merger, &key_state.merged_value) {
            (None, _) => match key_state.slot.replace(newest_value) {
                Ok(_replaced_value) => {
                    key_state.conflated_count += 1;
                    return Ok(());
                }
                Err(returned_value) => newest_value = returned_value,
            },
            (Some(Merger { merge, clone }), Some(previous_value)) => {
                let merged_value = merge(previous_value, &newest_value.value);
                if let Ok(_replaced_value) =
                    key_state.slot.replace(PublishedValue { value: clone(&merged_value), ..newest_value })
                {
                    key_state.conflated_count += 1;
                    key_state.merged_value = Some(merged_value);
                    return Ok(());
                }
            }
            _ => {}
        }
        self.queue_delivery(key_state, newest_value.value)
    }

    /// A value that replaces another is not pushed to a lane, so this makes the checks of a submit. It also queues a
    /// proxy if the publisher has moved to another thread.
    #[inline(always)]
    fn prepare_to_replace(&self, key_state: &mut KeyState<S, K, V>) -> Result<(), Error> {
        let core = self.handle.core();
        if !core.lifecycle.is_open()
            || core.wait_strategy.is_forked()
            || core.stripes[key_state.stripe].health.check_accepting().is_err()
        {
            self.check_admission(key_state.stripe)?;
        }
        if let Some(send_proxy) = self.send_proxy
            && key_state.lane_id != self.get_lane_id(key_state.stripe)
        {
            let proxy = key_state.slot.make_proxy();
            self.send_outside_warm_up(key_state.stripe, || send_proxy(&self.handle, key_state.stripe, proxy))?;
            key_state.lane_id = self.get_lane_id(key_state.stripe);
        }
        Ok(())
    }

    #[cold]
    fn check_admission(&self, stripe: usize) -> Result<(), Error> {
        let submitter = self.handle.get_submitter();
        match submitter.check_accepting(stripe) {
            // A quiesce waits for the queued delivery, and therefore also for this value.
            Ok(()) | Err(PushError::Quiesced) => Ok(()),
            Err(error) => submitter.reject_keyed(stripe, error, FullPolicy::Overflow).map_or(Ok(()), Err),
        }
    }

    /// A delivery is never a warm-up task, because a real value may replace the one that it was queued for.
    #[inline(always)]
    fn send_outside_warm_up<R>(&self, stripe: usize, send: impl FnOnce() -> R) -> R {
        if warm_up::is_warming_up() {
            // The end of an open batch of warm-up tasks would not wake the stripe for the delivery behind them.
            self.handle.get_submitter().factories.with_thread_lanes(|lanes| lanes[stripe].release_batch());
        }
        warm_up::run_in_mode(/* is_warm_up */ false, send)
    }

    fn get_lane_id(&self, stripe: usize) -> usize {
        self.handle.get_submitter().factories.with_thread_lanes(|lanes| lanes[stripe].get_lane_id())
    }

    /// Stores `value` in the key's slot, which must be empty, and queues a delivery.
    #[inline(never)]
    fn queue_delivery(&mut self, key_state: &mut KeyState<S, K, V>, value: V) -> Result<(), SubmitError<V>> {
        let value_copy = self.merger.as_ref().map(|merger| (merger.clone)(&value));
        key_state.conflated_count = 0;
        key_state.merged_value = value_copy;
        let claim = key_state.slot.put(PublishedValue { value, conflated_count: 0, published_at: Ticks::ZERO });
        self.send_outside_warm_up(key_state.stripe, || (self.send_delivery)(&self.handle, key_state.stripe, claim))?;
        if self.send_proxy.is_some() {
            key_state.lane_id = self.get_lane_id(key_state.stripe);
        }
        Ok(())
    }
}

impl<S, K, V> fmt::Debug for Latest<S, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latest")
            .field("handle", &self.publisher.handle)
            .field("keys", &self.key_states.len())
            .finish_non_exhaustive()
    }
}
