//! Point-in-time copies of a map, by copy-on-write of its tables.
//!
//! A snapshot moves each table into an `Arc` that it shares with the map, and leaves an empty table in its position. So
//! a lookup that finds its key has no overhead from this feature, and only one that misses checks for a shared table. The
//! first write to a shared table moves it back, and copies it if a snapshot still refers to it.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use hashbrown::HashTable;

use super::{Iter, Keyed};

/// Hides the bounds that sharing requires, so that a map without snapshots needs neither `Clone` nor `Sync`.
trait CopyOnWrite<K, V>: Send + Sync {
    fn get_table(&self) -> &HashTable<(K, V)>;
    fn copy_table(&self) -> HashTable<(K, V)>;
    fn take_table(&mut self) -> HashTable<(K, V)>;
}

impl<K: Clone + Send + Sync, V: Clone + Send + Sync> CopyOnWrite<K, V> for HashTable<(K, V)> {
    fn get_table(&self) -> &Self {
        self
    }

    fn copy_table(&self) -> Self {
        self.clone()
    }

    fn take_table(&mut self) -> Self {
        std::mem::take(self)
    }
}

/// A table that a map shares with its snapshots. Without the wrapper, no map would be `UnwindSafe`.
pub(super) struct SharedTable<K, V>(AssertUnwindSafe<Arc<dyn CopyOnWrite<K, V>>>);

impl<K, V> SharedTable<K, V> {
    pub fn get_table(&self) -> &HashTable<(K, V)> {
        self.0.get_table()
    }

    /// Returns the entries for writing. The caller must then drop `self`, which is unchanged if a `Clone` panics.
    pub fn take_or_copy_table(&mut self) -> HashTable<(K, V)> {
        match Arc::get_mut(&mut self.0) {
            Some(table) => table.take_table(),
            None => self.0.copy_table(),
        }
    }
}

impl<K, V> Clone for SharedTable<K, V> {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(Arc::clone(&self.0)))
    }
}

/// The entries that a map had when [`Keyed::take_snapshot`] was called. Any thread can read it.
///
/// With the `serde` feature it serializes as a map, which deserializes as a [`Keyed`].
pub struct Snapshot<K, V> {
    /// Every element is `Some`. The type is that of the map's list, so that both have one iterator.
    tables: Vec<Option<SharedTable<K, V>>>,
    len: usize,
}

impl<K: Clone + Send + Sync + 'static, V: Clone + Send + Sync + 'static> Keyed<K, V> {
    /// Returns a point-in-time copy of the map, without copying any entry now.
    ///
    /// The map consists of tables of about 64 KiB. While a snapshot exists, the first write to each table clones that
    /// table. A value that is changed through a shared reference, such as an atomic, also changes in the snapshot.
    ///
    /// ```
    /// # use striped_executor::{Executor, Keyed};
    /// let accounts = Executor::builder().stripes(1).build_with(|_| Keyed::<u64, i64>::new())?;
    /// accounts.update(7, |balance| *balance += 100)?;
    /// let reply = accounts.submit(7, Keyed::take_snapshot)?;
    /// accounts.update(7, |balance| *balance -= 30)?;
    /// accounts.flush()?;
    /// assert_eq!(Vec::from_iter(reply.wait()?.iter()), [(&7, &100)]);
    /// # anyhow::Ok(())
    /// ```
    pub fn take_snapshot(&mut self) -> Snapshot<K, V> {
        let shards = &mut self.0;
        shards.shared_tables.resize_with(shards.tables.len(), || None);
        for (table, shared_table) in shards.tables.iter_mut().zip(&mut shards.shared_tables) {
            shared_table.get_or_insert_with(|| SharedTable(AssertUnwindSafe(Arc::new(std::mem::take(table)))));
        }
        Snapshot { tables: shards.shared_tables.clone(), len: shards.len }
    }
}

impl<K, V> Snapshot<K, V> {
    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns `true` if the snapshot has no entries.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns an iterator over the keys and values.
    pub fn iter(&self) -> Iter<'_, K, V> {
        Iter::new(&[], &self.tables, self.len)
    }
}

impl<'a, K, V> IntoIterator for &'a Snapshot<K, V> {
    type Item = (&'a K, &'a V);
    type IntoIter = Iter<'a, K, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<K, V> Clone for Snapshot<K, V> {
    fn clone(&self) -> Self {
        Self { tables: self.tables.clone(), len: self.len }
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Snapshot<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}
