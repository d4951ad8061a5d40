//! The hook through which a state prefetches the data that a queued task will use.

use crate::os::prefetch_for_read;

const CACHE_LINE_BYTES: usize = 64;
/// A task rarely uses more of a large value, and the hardware prefetcher handles one that reads it sequentially.
const MAX_PREFETCH_BYTES: usize = 8 * CACHE_LINE_BYTES;

/// The step in a chain of pointers that a [`LookAhead`] should prefetch.
///
/// The hops for one task are usually requested in this order, several tasks apart, so that the data of one hop is in
/// the cache before the next. However, any hop may be skipped or requested late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// Data whose address can be computed without a cache miss, such as an element of a `Vec`.
    First,
    /// Data that the first hop's data points to. For a [`Keyed`](crate::Keyed), this is the key's value.
    Second,
    /// Data that the second hop's data points to.
    Third,
}

/// A state that can prefetch the data for a key before that key's task runs.
///
/// When a stripe has a backlog, it calls this trait for the upcoming tasks that were submitted with
/// [`update`](crate::Producer::update), [`update_with`](crate::Producer::update_with) or an [`Ahead`](crate::Ahead)
/// key.
///
/// ```
/// use striped_executor::{Executor, Hop, Keyed, LookAhead, prefetch};
///
/// #[derive(Default)]
/// struct TradingState {
///     fills: Keyed<u64, Vec<i64>>,
///     volume: i64,
/// }
///
/// impl LookAhead<u64> for TradingState {
///     fn look_ahead(&self, account: &u64, hop: Hop) -> bool {
///         if hop != Hop::Third {
///             return self.fills.look_ahead(account, hop);
///         }
///         // The second hop has prefetched the `Vec`. This hop prefetches its last element.
///         if let Some(last_fill) = self.fills.get(account).and_then(|fills| fills.last()) {
///             prefetch(last_fill);
///         }
///         self.fills.len() > 10_000
///     }
/// }
///
/// let executor = Executor::builder().stripes(1).build_with(|_| TradingState::default())?;
/// executor.update_with(7, |state, account| {
///     state.fills.entry(account).or_default().push(3);
///     state.volume += 3;
/// })?;
/// assert_eq!(executor.submit(7, |state| (state.fills[&7].len(), state.volume))?.wait()?, (1, 3));
/// # anyhow::Ok(())
/// ```
pub trait LookAhead<K> {
    /// Calls [`prefetch`] on the data that the task for `key` will use. Earlier tasks have not run yet, so the state
    /// may not contain `key`. A panic in this method is counted and reported, and has no other effect.
    ///
    /// Returns `false` if prefetching `hop` is not useful, for example because the state fits in the cache or has no
    /// pointer to follow. The stripe then rarely requests that hop.
    fn look_ahead(&self, key: &K, hop: Hop) -> bool;
}

/// Starts to load up to 512 bytes of `value` into the cache, and returns without waiting. See [`LookAhead`].
#[inline(always)]
pub fn prefetch<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    let byte_count = size_of_val(value).min(MAX_PREFETCH_BYTES);
    // An empty slice has a dangling pointer, and prefetching it would cause a useless page-table walk.
    if let Some(last_offset) = byte_count.checked_sub(1) {
        for line_index in 0..last_offset.div_ceil(CACHE_LINE_BYTES) {
            prefetch_for_read(start.wrapping_add(line_index * CACHE_LINE_BYTES));
        }
        prefetch_for_read(start.wrapping_add(last_offset));
    }
}
