//! The types that select a task's stripe.

use std::hash::Hash;

use super::hash::{hash_key, map_hash_to_index};
use crate::metrics::KeySample;
use crate::task::{Hop, LookAhead};

/// A value that selects a stripe: any [`Hash`] value, or a stripe index wrapped in [`At`].
///
/// Equal integers are the same key regardless of their types. So are a `&str` and an equal `String`.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build()?;
/// assert_eq!(executor.stripe_of(42_u16), executor.stripe_of(42_u64));
/// assert_eq!(executor.stripe_of("XBT"), executor.stripe_of(String::from("XBT")));
/// executor.execute(("venue", 7), |_| ())?;
/// # anyhow::Ok(())
/// ```
pub trait Key: sealed::Addressable {}

impl<K: Hash> Key for K {}

impl Key for At {}

/// The key argument of a submit to stripes with state `S`: any [`Key`], or a key wrapped in [`Ahead`].
pub trait KeyFor<S>: sealed::SplitKey<S> {}

impl<S, K: sealed::SplitKey<S>> KeyFor<S> for K {}

/// Wraps a key so that the stripe prefetches the task's data through [`LookAhead`]. Routing is unchanged. It gives any
/// submit method the prefetching of [`update`](crate::Producer::update).
///
/// ```
/// # use striped_executor::{Ahead, Executor, Keyed};
/// let executor = Executor::builder().stripes(2).build_with(|_| Keyed::<u64, u32>::new())?;
/// let get_limit = |limits: &mut Keyed<u64, u32>| limits.get(&7).copied().ok_or("no such account");
/// assert_eq!(executor.try_submit(Ahead(7), get_limit)?.wait()?, Err("no such account"));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ahead<K>(
    /// The key.
    pub K,
);

/// Selects the stripe with this index, modulo the number of stripes.
///
/// It can replace any key that is used only for routing. It cannot be used where the stripe also receives the key, as
/// with `update`, [`Ahead`] and [`Latest`](crate::Latest).
///
/// ```
/// # use striped_executor::{At, Executor};
/// let executor = Executor::builder().stripes(2).build_with(|stripe| stripe)?;
/// assert_eq!(executor.submit(At(3), |stripe| *stripe)?.wait()?, 1);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct At(
    /// The stripe index.
    pub usize,
);

pub(super) mod sealed {
    use super::{Hop, KeySample};

    #[derive(Clone, Copy)]
    pub enum Address {
        Hash(u64),
        Index(usize),
    }

    pub trait Addressable {
        /// If `needs_hash` is `false`, every address selects the same stripe, so the key is not hashed.
        fn compute_address(&self, needs_hash: bool) -> Address;

        /// Writes the key to `sample` for the hot-key statistics. A stripe index leaves `sample` empty.
        fn encode_key(&self, _sample: &mut KeySample) {}
    }

    pub trait SplitKey<S>: Addressable {
        /// The part of the key that is queued with the task.
        type Hint: Hint<S>;

        /// The part of the key that the caller keeps until the task is queued, because its destructor may be user code
        /// that submits.
        type Remainder;

        fn split_hint(self) -> (Self::Hint, Self::Remainder);

        fn encode_key_parts(hint: &Self::Hint, remainder: &Self::Remainder, sample: &mut KeySample);
    }

    pub trait Hint<S>: Send + 'static {
        /// Whether `look_ahead` does anything.
        const LOOKS_AHEAD: bool;

        fn look_ahead(&self, state: &S, hop: Hop) -> bool;
    }
}

use sealed::{Address, Addressable};

impl<K: Hash> Addressable for K {
    #[inline(always)]
    fn compute_address(&self, needs_hash: bool) -> Address {
        Address::Hash(if needs_hash { hash_key(self) } else { 0 })
    }

    #[inline(never)]
    fn encode_key(&self, sample: &mut KeySample) {
        self.hash(sample);
        sample.hash = hash_key(self);
    }
}

impl Addressable for At {
    #[inline(always)]
    fn compute_address(&self, _needs_hash: bool) -> Address {
        Address::Index(self.0)
    }
}

impl<K: Hash> Addressable for Ahead<K> {
    #[inline(always)]
    fn compute_address(&self, needs_hash: bool) -> Address {
        self.0.compute_address(needs_hash)
    }

    fn encode_key(&self, sample: &mut KeySample) {
        self.0.encode_key(sample);
    }
}

impl<S, K: Key> sealed::SplitKey<S> for K {
    type Hint = ();
    type Remainder = Self;

    #[inline(always)]
    fn split_hint(self) -> ((), Self) {
        ((), self)
    }

    fn encode_key_parts((): &(), key: &Self, sample: &mut KeySample) {
        key.encode_key(sample);
    }
}

impl<S> sealed::Hint<S> for () {
    const LOOKS_AHEAD: bool = false;

    fn look_ahead(&self, _: &S, _: Hop) -> bool {
        false
    }
}

impl<S: LookAhead<K>, K: Hash + Send + 'static> sealed::SplitKey<S> for Ahead<K> {
    type Hint = Self;
    type Remainder = ();

    #[inline(always)]
    fn split_hint(self) -> (Self, ()) {
        (self, ())
    }

    fn encode_key_parts(key: &Self, (): &(), sample: &mut KeySample) {
        key.encode_key(sample);
    }
}

impl<S: LookAhead<K>, K: Send + 'static> sealed::Hint<S> for Ahead<K> {
    const LOOKS_AHEAD: bool = true;

    #[inline(always)]
    fn look_ahead(&self, state: &S, hop: Hop) -> bool {
        state.look_ahead(&self.0, hop)
    }
}

impl Address {
    #[inline(always)]
    pub(super) fn into_stripe_index(self, stripe_count: usize) -> usize {
        match self {
            Self::Hash(hash) => map_hash_to_index(hash, stripe_count),
            Self::Index(index) if index < stripe_count => index,
            Self::Index(index) => index % stripe_count,
        }
    }
}
