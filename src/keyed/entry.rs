//! The entry API of `Keyed`.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;

use hashbrown::hash_table;

use super::shards::Shards;

/// A view of one key's entry, returned by [`Keyed::entry`](super::Keyed::entry).
///
/// ```
/// use striped_executor::{Keyed, keyed::Entry};
///
/// let mut open_lots = Keyed::new();
/// *open_lots.entry("XBT").or_insert_with_key(|pair| pair.len()) -= 3;
/// if let Entry::Occupied(lots) = open_lots.entry("XBT")
///     && *lots.get() == 0
/// {
///     lots.remove();
/// }
/// assert!(open_lots.is_empty());
/// ```
#[derive(Debug)]
pub enum Entry<'a, K, V> {
    /// The map contains the key.
    Occupied(OccupiedEntry<'a, K, V>),
    /// The map does not contain the key.
    Vacant(VacantEntry<'a, K, V>),
}

/// A view of the entry of a key that is in the map.
#[derive(Debug)]
pub struct OccupiedEntry<'a, K, V> {
    entry: hash_table::OccupiedEntry<'a, (K, V)>,
    len: &'a mut usize,
}

/// A view of the entry of a key that is not in the map.
pub struct VacantEntry<'a, K, V> {
    shards: &'a mut Shards<K, V>,
    hash: u64,
    key: K,
}

impl<'a, K: Hash + Eq, V> Entry<'a, K, V> {
    /// Looks up `key`. Calls `into_owned` only if the entry is vacant.
    #[inline(always)]
    pub(super) fn find<Q: Hash + Eq + ?Sized, B: Borrow<Q>>(
        shards: &'a mut Shards<K, V>,
        key: B,
        into_owned: impl FnOnce(B) -> K,
    ) -> Self
    where
        K: Borrow<Q>,
    {
        let hash = shards.hash_key(key.borrow());
        match shards.find_entry(hash, super::match_key(key.borrow())) {
            Ok(entry) => Self::Occupied(entry),
            Err(shards) => Self::Vacant(VacantEntry { shards, hash, key: into_owned(key) }),
        }
    }

    /// Returns the entry's key.
    pub fn key(&self) -> &K {
        match self {
            Self::Occupied(entry) => entry.key(),
            Self::Vacant(entry) => entry.key(),
        }
    }

    /// Returns the value, after inserting `make_value(key)` if the entry is vacant.
    #[inline(always)]
    pub fn or_insert_with_key(self, make_value: impl FnOnce(&K) -> V) -> &'a mut V {
        match self {
            Self::Occupied(entry) => entry.into_mut(),
            Self::Vacant(entry) => {
                let value = make_value(entry.key());
                entry.insert(value)
            }
        }
    }

    /// Returns the value, after inserting `make_value()` if the entry is vacant.
    #[inline(always)]
    pub fn or_insert_with(self, make_value: impl FnOnce() -> V) -> &'a mut V {
        self.or_insert_with_key(|_| make_value())
    }

    /// Returns the value, after inserting `value` if the entry is vacant.
    #[inline(always)]
    pub fn or_insert(self, value: V) -> &'a mut V {
        self.or_insert_with(|| value)
    }

    /// Returns the value, after inserting `V::default()` if the entry is vacant.
    #[inline(always)]
    pub fn or_default(self) -> &'a mut V
    where
        V: Default,
    {
        self.or_insert_with(V::default)
    }

    /// Calls `modify_value` on the value if the entry is occupied.
    #[inline(always)]
    pub fn and_modify(mut self, modify_value: impl FnOnce(&mut V)) -> Self {
        if let Self::Occupied(entry) = &mut self {
            modify_value(entry.get_mut());
        }
        self
    }
}

impl<'a, K, V> OccupiedEntry<'a, K, V> {
    #[inline(always)]
    pub(super) fn new(entry: hash_table::OccupiedEntry<'a, (K, V)>, len: &'a mut usize) -> Self {
        Self { entry, len }
    }

    /// Returns the stored key.
    pub fn key(&self) -> &K {
        &self.entry.get().0
    }

    /// Returns a reference to the value.
    pub fn get(&self) -> &V {
        &self.entry.get().1
    }

    /// Returns a mutable reference to the value.
    pub fn get_mut(&mut self) -> &mut V {
        &mut self.entry.get_mut().1
    }

    /// Converts the entry into a mutable reference to its value, with the lifetime of the map's borrow.
    pub fn into_mut(self) -> &'a mut V {
        &mut self.entry.into_mut().1
    }

    /// Sets the value, and returns the previous value.
    pub fn insert(&mut self, value: V) -> V {
        std::mem::replace(self.get_mut(), value)
    }

    /// Removes the entry and returns its value.
    pub fn remove(self) -> V {
        self.remove_entry().1
    }

    /// Removes the entry and returns its key and value.
    pub fn remove_entry(self) -> (K, V) {
        *self.len -= 1;
        self.entry.remove().0
    }
}

impl<'a, K: Hash, V> VacantEntry<'a, K, V> {
    /// Returns the key that [`insert`](Self::insert) would store.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// Inserts the key with `value`, and returns a mutable reference to the value.
    #[inline]
    pub fn insert(self, value: V) -> &'a mut V {
        self.shards.insert_unique(self.hash, self.key, value)
    }
}

impl<K: fmt::Debug, V> fmt::Debug for VacantEntry<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VacantEntry").field(&self.key).finish()
    }
}
