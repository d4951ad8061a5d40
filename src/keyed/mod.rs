//! A hash map that grows incrementally, and whose values can be prefetched before their tasks run.
//!
//! [`Keyed`] has the common methods of the standard library's `HashMap`. This module has its entry, iterator and
//! snapshot types.

mod entry;
mod iter;
mod prefetch;
mod probe;
#[cfg(feature = "serde")]
mod serialization;
mod shards;
mod snapshot;
#[cfg(test)]
mod tests;

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::ops::Index;

pub use entry::{Entry, OccupiedEntry, VacantEntry};
pub use iter::{IntoIter, Iter, IterMut};
use shards::Shards;
pub use snapshot::Snapshot;

/// A stripe's map from its keys to their values: the state for [`update`](crate::Producer::update).
///
/// When tasks are queued, the stripe prefetches the values of the next ones. The map grows incrementally. Each map
/// hashes with its own random seed, so the iteration order is arbitrary. The order is deterministic for a map that is
/// created on the thread of an active [`Simulation`](crate::Simulation).
///
/// If a key's `Hash` or `Eq` panics, the map keeps all its existing entries.
///
/// ```
/// use striped_executor::{Ahead, Executor, Keyed};
///
/// let balances = Executor::builder().stripes(2).build_with(|_| Keyed::<u64, i64>::default())?;
/// let mut producer = balances.producer();
/// producer.update(7, |balance| *balance += 100)?;
/// assert_eq!(producer.submit(Ahead(7), |map| map.get(&7).copied())?.wait()?, Some(100));
/// producer.execute(7, |map| _ = map.remove(&7))?;
/// assert_eq!(producer.broadcast(|map| map.len()).wait()?, [0, 0]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Keyed<K, V>(Shards<K, V>);

impl<K, V> Keyed<K, V> {
    /// Creates an empty map.
    pub fn new() -> Self {
        Self(Shards::new())
    }

    /// Returns the number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Returns `true` if the map has no entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns an iterator over the keys and values.
    pub fn iter(&self) -> Iter<'_, K, V> {
        self.into_iter()
    }

    /// Returns an iterator over the keys, with mutable references to the values.
    pub fn iter_mut(&mut self) -> IterMut<'_, K, V> {
        self.into_iter()
    }

    /// Returns an iterator over the keys.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> + Clone {
        self.iter().map(|(key, _)| key)
    }

    /// Returns an iterator over the values.
    pub fn values(&self) -> impl ExactSizeIterator<Item = &V> + Clone {
        self.iter().map(|(_, value)| value)
    }

    /// Returns an iterator over mutable references to the values.
    pub fn values_mut(&mut self) -> impl ExactSizeIterator<Item = &mut V> {
        self.iter_mut().map(|(_, value)| value)
    }

    /// Consumes the map and returns an iterator over its keys.
    pub fn into_keys(self) -> impl ExactSizeIterator<Item = K> {
        self.into_iter().map(|(key, _)| key)
    }

    /// Consumes the map and returns an iterator over its values.
    pub fn into_values(self) -> impl ExactSizeIterator<Item = V> {
        self.into_iter().map(|(_, value)| value)
    }

    /// Removes the entries for which `predicate` returns `false`.
    pub fn retain(&mut self, mut predicate: impl FnMut(&K, &mut V) -> bool) {
        self.0.unshare_all_tables();
        let Shards { tables, len, .. } = &mut self.0;
        for table in tables {
            // `len` is updated before each entry is dropped, because its `Drop` may panic.
            for _removed_entry in table.extract_if(|(key, value)| !predicate(key, value)) {
                *len -= 1;
            }
        }
    }

    /// Removes all entries, and keeps the allocated memory.
    pub fn clear(&mut self) {
        self.retain(|_, _| false);
        self.0.clear_tombstones();
    }

    /// Moves all entries into the returned iterator. The map does not keep its allocated memory.
    pub fn drain(&mut self) -> IntoIter<K, V> {
        std::mem::take(self).into_iter()
    }
}

impl<K: Hash + Eq, V> Keyed<K, V> {
    /// Creates an empty map and [reserves](Self::reserve) capacity for `capacity` entries.
    ///
    /// # Panics
    /// If the memory for `capacity` entries can't be allocated.
    pub fn with_capacity(capacity: usize) -> Self {
        let mut map = Self::new();
        map.reserve(capacity);
        map
    }

    /// Reserves capacity for `additional` more entries, so that inserting them does not allocate. The capacity of a
    /// removed entry is reused.
    ///
    /// # Panics
    /// If the memory for `additional` entries can't be allocated. The map is then unchanged.
    pub fn reserve(&mut self, additional: usize) {
        self.0.reserve(additional);
    }

    /// Releases unused capacity. This moves every value, so it takes time proportional to [`len`](Self::len).
    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }

    /// Returns a reference to the value of `key`, or `None` if `key` is absent.
    #[inline]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.get_key_value(key).map(|(_, value)| value)
    }

    /// Returns the stored key that equals `key` and its value, or `None` if `key` is absent.
    #[inline]
    pub fn get_key_value<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<(&K, &V)>
    where
        K: Borrow<Q>,
    {
        let hash = self.0.hash_key(key);
        let find_shared = || self.0.get_shared_table(hash)?.find(hash, match_key(key));
        self.0.get_table(hash).find(hash, match_key(key)).or_else(find_shared).map(|(key, value)| (key, value))
    }

    /// Returns a mutable reference to the value of `key`, or `None` if `key` is absent.
    #[inline]
    pub fn get_mut<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let hash = self.0.hash_key(key);
        Some(self.0.find_entry(hash, match_key(key)).ok()?.into_mut())
    }

    /// Returns `true` if the map contains `key`.
    #[inline]
    pub fn contains_key<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get(key).is_some()
    }

    /// Returns the occupied or vacant entry of `key`, to insert, modify or remove its value with a single lookup.
    #[inline]
    pub fn entry(&mut self, key: K) -> Entry<'_, K, V> {
        Entry::find::<K, K>(&mut self.0, key, |key| key)
    }

    /// Sets the value of `key`, and returns the previous value, if any.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match self.entry(key) {
            Entry::Occupied(mut entry) => Some(entry.insert(value)),
            Entry::Vacant(entry) => {
                entry.insert(value);
                None
            }
        }
    }

    /// Removes `key` and returns its value, or `None` if `key` is absent.
    #[inline]
    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.remove_entry(key).map(|(_, value)| value)
    }

    /// Removes `key` and returns the stored key and its value, or `None` if `key` is absent.
    #[inline]
    pub fn remove_entry<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        let hash = self.0.hash_key(key);
        Some(self.0.find_entry(hash, match_key(key)).ok()?.remove_entry())
    }
}

/// Returns a predicate that is true for the entry whose key equals `key`.
#[inline(always)]
fn match_key<K: Borrow<Q>, V, Q: Eq + ?Sized>(key: &Q) -> impl Fn(&(K, V)) -> bool {
    move |(stored_key, _)| stored_key.borrow() == key
}

impl<V> Keyed<String, V> {
    /// Returns the value of `key`, inserting the default if it is absent. Only a new key is copied to a `String`.
    #[inline(always)]
    pub(crate) fn get_or_insert_default_by_str(&mut self, key: &str) -> &mut V
    where
        V: Default,
    {
        Entry::find::<str, _>(&mut self.0, key, str::to_owned).or_default()
    }
}

impl<K, V> Default for Keyed<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Hash + Eq + Borrow<Q>, V, Q: Hash + Eq + ?Sized> Index<&Q> for Keyed<K, V> {
    type Output = V;

    /// # Panics
    /// If the map does not contain `key`.
    #[inline]
    fn index(&self, key: &Q) -> &V {
        self.get(key).expect("`key` is not in the map")
    }
}

impl<K: Hash + Eq, V: PartialEq> PartialEq for Keyed<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(key, value)| other.get(key) == Some(value))
    }
}

impl<K: Hash + Eq, V: Eq> Eq for Keyed<K, V> {}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Keyed<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}
