//! Tasks that carry their key, so that their stripe can prefetch the key's data.

use std::any::Any;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;

use super::capacity::FullPolicy;
use super::key::sealed::{Addressable, Hint};
use super::lane_source::{LaneSource, LanesWithBytes};
use super::request::Shape;
use super::submitter::Submitter;
use crate::error::SubmitError;
use crate::health::Health;
use crate::keyed::Keyed;
use crate::task::{Hop, LookAhead, StartCheck, Task, TaskName};

/// A task together with its key's look-ahead hint.
pub(super) struct HintedTask<H, T> {
    pub hint: H,
    pub task: T,
}

impl<S, H: Hint<S>, T: Task<S>> Task<S> for HintedTask<H, T> {
    type Closure = T::Closure;

    const IS_AWAITED: bool = T::IS_AWAITED;
    const LOOKS_AHEAD: bool = H::LOOKS_AHEAD;
    const HAS_START_CHECK: bool = T::HAS_START_CHECK;
    const NAME: TaskName = T::NAME;

    #[inline(always)]
    fn check_start(&mut self) -> StartCheck<S> {
        self.task.check_start()
    }

    #[inline(always)]
    fn run(self, state: &mut S) {
        self.task.run(state);
    }

    fn into_closure(self) -> T::Closure {
        self.task.into_closure()
    }

    #[inline(always)]
    fn look_ahead(&self, state: &S, _: &[u8], hop: Hop) -> bool {
        self.hint.look_ahead(state, hop)
    }

    fn notify_poisoned(&mut self, health: &Arc<Health>) -> Option<Waker> {
        self.task.notify_poisoned(health)
    }
}

/// A task that carries its key. `A` is an [`ApplyUpdate`].
struct UpdateTask<K, F, A> {
    key: K,
    closure: F,
    apply: PhantomData<A>,
}

/// How an update's closure is called. Unlike a function value, it is certain to be inlined into the stripe's loop.
trait ApplyUpdate<S, K, F> {
    fn apply(state: &mut S, key: K, closure: F);
}

/// The closure takes the whole state and the key.
struct ApplyToState;

impl<S, K, F: FnOnce(&mut S, K)> ApplyUpdate<S, K, F> for ApplyToState {
    #[inline(always)]
    fn apply(state: &mut S, key: K, closure: F) {
        closure(state, key);
    }
}

/// The closure takes the key's value.
struct ApplyToValue;

impl<K: Hash + Eq, V: Default, F: FnOnce(&mut V)> ApplyUpdate<Keyed<K, V>, K, F> for ApplyToValue {
    #[inline(always)]
    fn apply(values: &mut Keyed<K, V>, key: K, closure: F) {
        closure(values.entry(key).or_default());
    }
}

impl<S: LookAhead<K>, K, F: 'static, A> Task<S> for UpdateTask<K, F, A>
where
    Self: Send + 'static,
    A: ApplyUpdate<S, K, F>,
{
    type Closure = F;

    const LOOKS_AHEAD: bool = true;

    #[inline(always)]
    fn run(self, state: &mut S) {
        A::apply(state, self.key, self.closure);
    }

    fn into_closure(self) -> F {
        self.closure
    }

    #[inline(always)]
    fn look_ahead(&self, state: &S, _: &[u8], hop: Hop) -> bool {
        state.look_ahead(&self.key, hop)
    }
}

/// An update whose key is a `String`. The key's bytes are copied into the lane, because allocating a key on one thread
/// and freeing it on another would cost more than the rest of the task.
struct TextUpdateTask<F, V>(F, PhantomData<fn(&mut V)>);

/// `S` is always `Keyed<String, V>`. `update` is generic over its key, so the state is downcast by `TypeId`, which has
/// no run-time cost.
impl<S: 'static, V: Default + 'static, F: FnOnce(&mut V) + Send + 'static> Task<S> for TextUpdateTask<F, V> {
    type Closure = F;

    const LOOKS_AHEAD: bool = true;
    const TAKES_BYTES: bool = true;

    fn run(self, state: &mut S) {
        self.run_with_bytes(state, &[]);
    }

    #[inline(always)]
    fn run_with_bytes(self, state: &mut S, key: &[u8]) {
        let values =
            (state as &mut dyn Any).downcast_mut::<Keyed<String, V>>().expect("the state is a `Keyed<String, V>`");
        (self.0)(values.get_or_insert_default_by_str(str::from_utf8(key).expect("`key` was copied from a `str`")));
    }

    fn into_closure(self) -> F {
        self.0
    }

    #[inline(always)]
    fn look_ahead(&self, state: &S, key: &[u8], hop: Hop) -> bool {
        let values = (state as &dyn Any).downcast_ref::<Keyed<String, V>>();
        values.zip(str::from_utf8(key).ok()).is_some_and(|(values, key)| values.prefetch_key(key, hop))
    }
}

/// The shape of [`update_with`](crate::Producer::update_with).
pub struct UpdateWith<K, F> {
    pub(super) key: K,
    pub(super) closure: F,
}

impl<S, K, F> Shape<S> for UpdateWith<K, F>
where
    S: LookAhead<K> + 'static,
    K: Hash + Send + 'static,
    F: FnOnce(&mut S, K) + Send + 'static,
{
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>, policy: FullPolicy) -> Self::Output {
        let address = lanes.compute_address(&self.key);
        let task = UpdateTask { key: self.key, closure: self.closure, apply: PhantomData::<ApplyToState> };
        submitter.send_routed(lanes, address, task, policy, |task, sample| task.key.encode_key(sample))
    }

    async fn send_async(self, submitter: &Submitter<S>, lanes: impl LaneSource<S>) -> Self::Output {
        let address = lanes.compute_address(&self.key);
        let task = UpdateTask { key: self.key, closure: self.closure, apply: PhantomData::<ApplyToState> };
        submitter.send_routed_async(lanes, address, task, |task, sample| task.key.encode_key(sample)).await
    }
}

/// The key of an [`Update`] of a `Keyed<K, _>`, owned or borrowed.
pub trait UpdateKey<K> {
    /// Returns the key's text if `K` is `String`.
    fn as_text(&self) -> Option<&str>;

    fn into_owned(self) -> K;
}

/// A key that is passed by value.
pub struct OwnedKey<K>(pub(super) K);

impl<K: 'static> UpdateKey<K> for OwnedKey<K> {
    #[inline(always)]
    fn as_text(&self) -> Option<&str> {
        (&self.0 as &dyn Any).downcast_ref().map(String::as_str)
    }

    #[inline(always)]
    fn into_owned(self) -> K {
        self.0
    }
}

impl UpdateKey<String> for &str {
    #[inline(always)]
    fn as_text(&self) -> Option<&str> {
        Some(self)
    }

    fn into_owned(self) -> String {
        self.to_owned()
    }
}

/// The shape of [`update`](crate::Producer::update) and [`update_str`](crate::Producer::update_str).
pub struct Update<B, F> {
    pub(super) key: B,
    pub(super) closure: F,
}

impl<K, V, B, F> Shape<Keyed<K, V>> for Update<B, F>
where
    K: Hash + Eq + Send + 'static,
    V: Default + 'static,
    B: UpdateKey<K>,
    F: FnOnce(&mut V) + Send + 'static,
{
    type Output = Result<(), SubmitError<F>>;

    #[inline(always)]
    fn send(
        self,
        submitter: &Submitter<Keyed<K, V>>,
        lanes: impl LaneSource<Keyed<K, V>>,
        policy: FullPolicy,
    ) -> Self::Output {
        let Self { key, closure } = self;
        if let Some(text) = get_inline_text::<K, V, F>(submitter, &key) {
            let address = lanes.compute_address(&text);
            let lanes = LanesWithBytes { lanes, bytes: text.as_bytes() };
            let task = TextUpdateTask(closure, PhantomData);
            return submitter.send_routed(lanes, address, task, policy, move |_, sample| text.encode_key(sample));
        }
        let key = key.into_owned();
        let address = lanes.compute_address(&key);
        let task = UpdateTask { key, closure, apply: PhantomData::<ApplyToValue> };
        submitter.send_routed(lanes, address, task, policy, |task, sample| task.key.encode_key(sample))
    }

    async fn send_async(self, submitter: &Submitter<Keyed<K, V>>, lanes: impl LaneSource<Keyed<K, V>>) -> Self::Output {
        let Self { key, closure } = self;
        if let Some(text) = get_inline_text::<K, V, F>(submitter, &key) {
            let address = lanes.compute_address(&text);
            let lanes = LanesWithBytes { lanes, bytes: text.as_bytes() };
            let task = TextUpdateTask(closure, PhantomData);
            return submitter.send_routed_async(lanes, address, task, move |_, sample| text.encode_key(sample)).await;
        }
        let key = key.into_owned();
        let address = lanes.compute_address(&key);
        let task = UpdateTask { key, closure, apply: PhantomData::<ApplyToValue> };
        submitter.send_routed_async(lanes, address, task, |task, sample| task.key.encode_key(sample)).await
    }
}

/// Returns the text of `key`, if it is a string that fits in a record.
#[inline(always)]
fn get_inline_text<'a, K: 'static, V: Default + 'static, F: FnOnce(&mut V) + Send + 'static>(
    submitter: &Submitter<Keyed<K, V>>,
    key: &'a impl UpdateKey<K>,
) -> Option<&'a str> {
    key.as_text().filter(|text| text.len() <= submitter.factories.get_max_payload_bytes::<TextUpdateTask<F, V>>())
}
