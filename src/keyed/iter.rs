//! Iterating over a map, and collecting into one.

use std::hash::Hash;
use std::iter::{Flatten, FusedIterator};
use std::{fmt, slice, vec};

use hashbrown::HashTable;

use super::Keyed;
use super::snapshot::SharedTable;

/// Iterates over the tables of a map or a snapshot in index order, whether they are shared or not.
pub(super) struct Tables<'a, K, V> {
    owned: slice::Iter<'a, HashTable<(K, V)>>,
    shared: slice::Iter<'a, Option<SharedTable<K, V>>>,
}

impl<'a, K, V> Tables<'a, K, V> {
    pub fn new(owned: &'a [HashTable<(K, V)>], shared: &'a [Option<SharedTable<K, V>>]) -> Self {
        Self { owned: owned.iter(), shared: shared.iter() }
    }
}

impl<'a, K, V> Iterator for Tables<'a, K, V> {
    type Item = &'a HashTable<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        let shared_table = self.shared.next().and_then(Option::as_ref);
        shared_table.map(SharedTable::get_table).or(self.owned.next())
    }
}

impl<K, V> Clone for Tables<'_, K, V> {
    fn clone(&self) -> Self {
        Self { owned: self.owned.clone(), shared: self.shared.clone() }
    }
}

macro_rules! define_iterator {
    ($(#[$doc:meta])* $name:ident<$($lifetime:lifetime)?>: $tables:ty, $item:ty) => {
        $(#[$doc])*
        pub struct $name<$($lifetime,)? K, V> {
            entries: Flatten<$tables>,
            remaining: usize,
        }

        impl<$($lifetime,)? K, V> Iterator for $name<$($lifetime,)? K, V> {
            type Item = $item;

            #[inline]
            fn next(&mut self) -> Option<$item> {
                let (key, value) = self.entries.next()?;
                self.remaining -= 1;
                Some((key, value))
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                (self.remaining, Some(self.remaining))
            }
        }

        impl<$($lifetime,)? K, V> ExactSizeIterator for $name<$($lifetime,)? K, V> {}

        impl<$($lifetime,)? K, V> FusedIterator for $name<$($lifetime,)? K, V> {}

        impl<$($lifetime,)? K, V> fmt::Debug for $name<$($lifetime,)? K, V> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("remaining", &self.remaining).finish_non_exhaustive()
            }
        }
    };
}

define_iterator! {
    /// An iterator over the keys and values of a map or a snapshot, returned by [`Keyed::iter`].
    Iter<'a>: Tables<'a, K, V>, (&'a K, &'a V)
}

define_iterator! {
    /// An iterator over the keys and mutable values of a map, returned by [`Keyed::iter_mut`].
    IterMut<'a>: slice::IterMut<'a, HashTable<(K, V)>>, (&'a K, &'a mut V)
}

define_iterator! {
    /// An owning iterator over the keys and values of a map.
    IntoIter<>: vec::IntoIter<HashTable<(K, V)>>, (K, V)
}

impl<'a, K, V> Iter<'a, K, V> {
    pub(super) fn new(owned: &'a [HashTable<(K, V)>], shared: &'a [Option<SharedTable<K, V>>], len: usize) -> Self {
        Self { entries: Tables::new(owned, shared).flatten(), remaining: len }
    }
}

impl<'a, K, V> IntoIterator for &'a Keyed<K, V> {
    type Item = (&'a K, &'a V);
    type IntoIter = Iter<'a, K, V>;

    fn into_iter(self) -> Self::IntoIter {
        Iter::new(&self.0.tables, &self.0.shared_tables, self.len())
    }
}

impl<'a, K, V> IntoIterator for &'a mut Keyed<K, V> {
    type Item = (&'a K, &'a mut V);
    type IntoIter = IterMut<'a, K, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.unshare_all_tables();
        IterMut { remaining: self.len(), entries: self.0.tables.iter_mut().flatten() }
    }
}

impl<K, V> IntoIterator for Keyed<K, V> {
    type Item = (K, V);
    type IntoIter = IntoIter<K, V>;

    fn into_iter(mut self) -> Self::IntoIter {
        self.0.unshare_all_tables();
        IntoIter { remaining: self.len(), entries: self.0.tables.into_iter().flatten() }
    }
}

impl<K, V> Clone for Iter<'_, K, V> {
    fn clone(&self) -> Self {
        Self { entries: self.entries.clone(), remaining: self.remaining }
    }
}

impl<K: Hash + Eq, V> Extend<(K, V)> for Keyed<K, V> {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        for (key, value) in entries {
            self.insert(key, value);
        }
    }
}

impl<K: Hash + Eq, V> FromIterator<(K, V)> for Keyed<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::new();
        map.extend(entries);
        map
    }
}

impl<K: Hash + Eq, V, const N: usize> From<[(K, V); N]> for Keyed<K, V> {
    fn from(entries: [(K, V); N]) -> Self {
        Self::from_iter(entries)
    }
}
