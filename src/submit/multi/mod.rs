//! Submits multi-key tasks. `stripe::barrier` describes how their stripes run them.
//!
//! If all keys are on one stripe, the task is an ordinary keyed task. Otherwise each stripe gets a *part*. The parts are
//! pushed as those of a broadcast are: under the transition lock, once every lane has capacity. So all multi-key tasks
//! and broadcasts have one order on all stripes, and no cycle of stripes can wait for each other.

mod pending;
mod states;
mod tasks;

use std::marker::PhantomData;

use pending::PendingMulti;
pub use states::States;
use tasks::{Adapter, MultiTask};

use super::capacity::{FullPolicy, WaitOptions, block_until_accepted, wait_until_accepted};
use super::key::KeyFor;
use super::key::sealed::Address;
use super::lane_source::LaneSource;
use super::reply::Reply;
use super::request::Shape;
use super::submitter::Submitter;
use super::update::HintedTask;
use crate::config::Class;
use crate::error::{Error, SubmitError};
use crate::metrics::KeySample;
use crate::sync::rendezvous::MAX_PARTICIPANTS;
use crate::task::{PlainTask, TaskName};

/// Writes a key to a sample for the hot-key statistics, given the hints `H`.
trait EncodeKey<H>: Fn(&H, &mut KeySample) {}

impl<H, F: Fn(&H, &mut KeySample)> EncodeKey<H> for F {}

/// The keys of a multi-key task, and their stripes.
pub(super) struct RoutedKeys<K, const N: usize> {
    keys: [K; N],
    stripes: [usize; N],
}

impl<K, const N: usize> RoutedKeys<K, N> {
    pub fn get_first_stripe(&self) -> usize {
        self.stripes[0]
    }

    #[inline(always)]
    fn is_on_one_stripe(&self) -> bool {
        self.stripes.iter().all(|&stripe| stripe == self.stripes[0])
    }

    /// Returns the keys' hints, and a function that samples the first key and owns the keys' remainders.
    #[inline(always)]
    fn split_hints<S>(self) -> ([K::Hint; N], impl EncodeKey<[K::Hint; N]>)
    where
        K: KeyFor<S>,
    {
        let mut remainders = [const { None }; N];
        let mut free_remainders = remainders.iter_mut();
        let hints = self.keys.map(|key| {
            let (hint, remainder) = key.split_hint();
            *free_remainders.next().expect("there are `N` keys") = Some(remainder);
            hint
        });
        (hints, move |hints: &[K::Hint; N], sample: &mut KeySample| {
            if let Some(remainder) = &remainders[0] {
                K::encode_key_parts(&hints[0], remainder, sample);
            }
        })
    }
}

impl<S: Send + 'static> Submitter<S> {
    /// Returns the stripes of `keys`, and `closure`. It rejects `closure` if multi-key tasks are not supported.
    #[inline(always)]
    pub(super) fn route_multi<K: KeyFor<S>, F, const N: usize>(
        &self,
        lanes: &impl LaneSource<S>,
        keys: [K; N],
        closure: F,
    ) -> Result<(RoutedKeys<K, N>, F), SubmitError<F>> {
        const { assert!(N >= 1 && N <= MAX_PARTICIPANTS, "a multi-key task must have from 1 to 4,095 keys") };
        if !self.has_total_order {
            return Err(self.reject_unrouted(self.make_order_error(), closure));
        }
        let mut stripes = [0; N];
        for (stripe, key) in stripes.iter_mut().zip(&keys) {
            match lanes.get_router().get_or_assign_stripe(lanes.compute_address(key)) {
                Ok(key_stripe) => *stripe = key_stripe,
                Err(kind) => return Err(self.reject_unrouted(kind.into(), closure)),
            }
        }
        Ok((RoutedKeys { keys, stripes }, closure))
    }

    #[cold]
    fn make_order_error(&self) -> Error {
        Error::new_invalid(if self.class == Class::Urgent {
            "a multi-key task cannot be urgent, because stripes could then reach two such tasks in opposite orders and \
             deadlock; submit it without `urgent`"
        } else {
            "a multi-key task requires `Order::Submission`: under `Order::PerProducer`, stripes could reach two such \
             tasks in opposite orders and deadlock"
        })
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn send_multi<K: KeyFor<S>, T: MultiTask<S, F>, F: 'static, const N: usize>(
        &self,
        lanes: impl LaneSource<S>,
        keys: RoutedKeys<K, N>,
        task: T,
        policy: FullPolicy,
    ) -> Result<(), SubmitError<F>> {
        if !keys.is_on_one_stripe() {
            return self.send_parts(lanes, keys, task, policy);
        }
        let address = Address::Index(keys.get_first_stripe());
        let (hint, encode_key) = keys.split_hints();
        let task = HintedTask { hint, task: Adapter::<T, F, (), N>::new(task, ()) };
        self.send_routed(lanes, address, task, policy, move |task, sample| encode_key(&task.hint, sample))
    }

    #[inline(never)]
    #[track_caller]
    fn send_parts<K: KeyFor<S>, T: MultiTask<S, F>, F: 'static, const N: usize>(
        &self,
        lanes: impl LaneSource<S>,
        keys: RoutedKeys<K, N>,
        task: T,
        policy: FullPolicy,
    ) -> Result<(), SubmitError<F>> {
        TaskName::of::<F>().record_call_site();
        let stripes = keys.stripes;
        let (hints, _remainders) = keys.split_hints();
        let mut pending = PendingMulti::new(self, lanes, policy, stripes, hints, task);
        let outcome = block_until_accepted(&self.core, &mut pending, policy.resolve(self.when_full.is_blocking()));
        pending.into_result(outcome)
    }

    pub(super) async fn send_multi_async<K: KeyFor<S>, T: MultiTask<S, F>, F: 'static, const N: usize>(
        &self,
        lanes: impl LaneSource<S>,
        keys: RoutedKeys<K, N>,
        task: T,
    ) -> Result<(), SubmitError<F>> {
        let stripes = keys.stripes;
        let is_on_one_stripe = keys.is_on_one_stripe();
        let (hint, encode_key) = keys.split_hints();
        if is_on_one_stripe {
            let task = HintedTask { hint, task: Adapter::<T, F, (), N>::new(task, ()) };
            let address = Address::Index(stripes[0]);
            return self
                .send_routed_async(lanes, address, task, move |task, sample| encode_key(&task.hint, sample))
                .await;
        }
        let mut pending = PendingMulti::new(self, lanes, FullPolicy::Wait, stripes, hint, task);
        let outcome = wait_until_accepted(&self.core, &mut pending, WaitOptions::FOR_FUTURE).await;
        pending.into_result(outcome)
    }
}

/// The shape of [`execute_multi`](crate::Producer::execute_multi).
pub struct Multi<K, F, const N: usize> {
    pub(super) keys: [K; N],
    pub(super) closure: F,
}

impl<S: Send + 'static, K: KeyFor<S>, F, const N: usize> Shape<S> for Multi<K, F, N>
where
    F: FnOnce(&mut States<'_, S>) + Send + 'static,
{
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let (keys, closure) = submitter.route_multi(&lanes, self.keys, self.closure)?;
        submitter.send_multi(lanes, keys, PlainTask(closure), policy)
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let (keys, closure) = submitter.route_multi(&lanes, self.keys, self.closure)?;
        submitter.send_multi_async(lanes, keys, PlainTask(closure)).await
    }
}

/// The shape of [`submit_multi`](crate::Producer::submit_multi). `T` is the result of the closure.
pub struct MultiWithReply<K, F, T, const N: usize> {
    pub(super) multi: Multi<K, F, N>,
    pub(super) result: PhantomData<fn() -> T>,
}

impl<S: Send + 'static, K: KeyFor<S>, F, T: Send + 'static, const N: usize> Shape<S> for MultiWithReply<K, F, T, N>
where
    F: FnOnce(&mut States<'_, S>) -> T + Send + 'static,
{
    type Output = Result<Reply<T>, SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let (keys, closure) = submitter.route_multi(&lanes, self.multi.keys, self.multi.closure)?;
        let (task, reply) = Reply::with_task(&submitter.core, keys.get_first_stripe(), closure);
        submitter.send_multi(lanes, keys, task, policy)?;
        Ok(reply)
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let (keys, closure) = submitter.route_multi(&lanes, self.multi.keys, self.multi.closure)?;
        let (task, reply) = Reply::with_task(&submitter.core, keys.get_first_stripe(), closure);
        submitter.send_multi_async(lanes, keys, task).await?;
        Ok(reply)
    }
}
