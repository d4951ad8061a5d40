//! A hash table that is sharded into many small tables by linear hashing.
//!
//! A single table would move every entry when it grows, which takes a second at ten million keys. Here the low bits of
//! a key's remixed hash select its table. When the average number of keys per table reaches a limit, the next table in
//! round-robin order is split in two by one more bit. So no insert moves or frees more than one table's entries.
//!
//! ```text
//! 5 tables:   000 | x01 | x10 | x11 | 100        the next split makes 001 and 101
//! ```
//!
//! A key's `Hash` may panic, so every operation computes the hashes of all the entries that it will move before it
//! moves any. `hashbrown` is equally panic-safe when it resizes a table, but drops entries if the hasher panics during
//! an in-place rehash. So capacity is always reserved before an insert, by `reserve_in_table`, which avoids that path.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;
use hashbrown::HashTable;

use super::OccupiedEntry;
use super::iter::Tables;
use super::probe::ProbeAddresses;
use super::snapshot::SharedTable;
use crate::os::prefetch_for_read;
use crate::simulation::SimulationScheduler;

/// The size of an average table. An insert allocates at most twice this, and page faults dominate its time.
const TABLE_BYTES: usize = 64 << 10;
/// The fractional bits of e.
const SIMULATED_SEED: u64 = 0xb7e1_5162_8aed_2a6a;

pub(super) struct Shards<K, V> {
    /// Never empty.
    pub tables: Vec<HashTable<(K, V)>>,
    /// Where an element is `Some`, it has the entries of the table at its index, and that table is empty. It may be
    /// shorter than `tables`. See [`super::snapshot`].
    pub shared_tables: Vec<Option<SharedTable<K, V>>>,
    /// One element per table.
    probe_addresses: Vec<ProbeAddresses>,
    /// The mask for `compute_table_bits`: the table count rounded up to a power of two, minus one.
    table_mask: usize,
    pub len: usize,
    seed: Seed,
    /// The largest `len` that `reserve` has guaranteed to reach without allocating.
    reserved_len: usize,
    /// The output of `hash_keys`. It is a field so that its allocation is reused.
    hashes: Vec<u64>,
    /// Holds a table's entries while its tombstones are removed, and is otherwise empty. Its allocation is reused.
    drained_entries: Vec<(K, V)>,
}

/// The seed of a map's hash. Unlike the routing hash's seed, it is secret. It also differs between maps: keys inserted
/// in the iteration order of another map would otherwise cluster in one table.
#[derive(Clone)]
struct Seed(u64, SharedSeed);

impl Seed {
    fn new() -> Self {
        // In a simulation the iteration order must be deterministic. Every map has the same seed, so that it doesn't
        // depend on which maps were created earlier, or on the run in which a lazy static created this one.
        if SimulationScheduler::current().is_some() {
            return Self(SIMULATED_SEED, SharedSeed::from_u64(SIMULATED_SEED));
        }
        let generate_random = || RandomState::new().hash_one(0);
        Self(generate_random(), SharedSeed::from_u64(generate_random()))
    }

    #[inline(always)]
    fn hash_key(&self, key: &(impl Hash + ?Sized)) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.0, &self.1);
        key.hash(&mut hasher);
        hasher.finish()
    }
}

/// Returns the bits that select a key's table. No fixed bit range of `hash` is uniform enough: for keys in an
/// arithmetic progression, such as `i << 32`, some seeds give one table several times the average number of keys.
#[inline(always)]
fn compute_table_bits(hash: u64) -> usize {
    const GOLDEN_RATIO: u128 = 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(hash) * GOLDEN_RATIO;
    (product ^ (product >> 64)) as usize
}

/// Returns the capacity that `table` has without tombstones, which are the buckets that a removal leaves unusable.
fn compute_full_capacity<T>(table: &HashTable<T>) -> usize {
    table.capacity().max(table.num_buckets() / 8 * 7)
}

/// Inserts an entry without calling the user's `Hash`. `table` must have spare capacity.
#[inline]
fn insert_within_capacity<T>(table: &mut HashTable<T>, hash: u64, entry: T) -> usize {
    debug_assert!(table.len() < table.capacity());
    table.insert_unique(hash, entry, |_| unreachable!("a table with spare capacity is not rehashed")).bucket_index()
}

impl<K, V> Shards<K, V> {
    /// Returns the maximum average number of keys per table. It is three quarters of a power of two, so that each half
    /// of a split fits in that many buckets.
    fn get_max_keys_per_table() -> usize {
        3 << ((TABLE_BYTES / size_of::<(K, V)>().max(1)).clamp(32, 1024).ilog2() - 2)
    }

    pub fn new() -> Self {
        Self {
            tables: vec![HashTable::new()],
            shared_tables: Vec::new(),
            probe_addresses: vec![ProbeAddresses::default()],
            table_mask: 0,
            len: 0,
            seed: Seed::new(),
            reserved_len: 0,
            hashes: Vec::new(),
            drained_entries: Vec::new(),
        }
    }

    /// Restores the full capacity of tables that are all empty.
    pub fn clear_tombstones(&mut self) {
        debug_assert_eq!(self.len, 0);
        for table in &mut self.tables {
            // `HashTable::clear` does nothing to an empty table.
            table.drain();
        }
    }

    #[inline(always)]
    pub fn hash_key(&self, key: &(impl Hash + ?Sized)) -> u64 {
        self.seed.hash_key(key)
    }

    #[inline(always)]
    fn get_table_index(&self, hash: u64) -> usize {
        // With a branch, a lookup in a single-table map has no data dependency between `hash` and the table's address.
        if self.table_mask == 0 {
            return 0;
        }
        crate::os::prevent_conditional_move();
        let index = compute_table_bits(hash) & self.table_mask;
        std::hint::select_unpredictable(index < self.tables.len(), index, index & self.table_mask >> 1)
    }

    #[inline(always)]
    pub fn get_table(&self, hash: u64) -> &HashTable<(K, V)> {
        &self.tables[self.get_table_index(hash)]
    }

    #[inline(always)]
    pub fn prefetch_probe_start(&self, hash: u64) {
        let addresses = self.probe_addresses[self.get_table_index(hash)].compute_probe_start::<(K, V)>(hash);
        for address in addresses {
            prefetch_for_read(std::ptr::without_provenance::<u8>(address));
        }
    }

    #[inline(always)]
    pub fn get_shared_table(&self, hash: u64) -> Option<&HashTable<(K, V)>> {
        self.shared_tables.get(self.get_table_index(hash))?.as_ref().map(SharedTable::get_table)
    }

    /// Returns the entry that satisfies `predicate`, or else `self`. Afterwards, the table for `hash` is not shared.
    #[inline(always)]
    pub fn find_entry(
        &mut self,
        hash: u64,
        predicate: impl Fn(&(K, V)) -> bool,
    ) -> Result<OccupiedEntry<'_, K, V>, &mut Self> {
        let index = self.get_table_index(hash);
        if let Some(bucket) = self.tables[index].find_bucket_index(hash, &predicate) {
            return Ok(self.get_occupied_entry(index, bucket));
        }
        if self.shared_tables.is_empty() {
            return Err(self);
        }
        std::hint::cold_path();
        self.unshare_table(index);
        match self.tables[index].find_bucket_index(hash, predicate) {
            Some(bucket) => Ok(self.get_occupied_entry(index, bucket)),
            None => Err(self),
        }
    }

    #[inline(always)]
    fn get_occupied_entry(&mut self, index: usize, bucket: usize) -> OccupiedEntry<'_, K, V> {
        let entry = self.tables[index].get_bucket_entry(bucket).ok().expect("`bucket` is occupied");
        OccupiedEntry::new(entry, &mut self.len)
    }

    /// Makes the table at `index` writable.
    #[inline(never)]
    fn unshare_table(&mut self, index: usize) {
        let Some(Some(shared_table)) = self.shared_tables.get_mut(index) else { return };
        self.tables[index] = shared_table.take_or_copy_table();
        self.probe_addresses[index] = ProbeAddresses::from_table(&self.tables[index]);
        self.shared_tables[index] = None;
    }

    pub fn unshare_all_tables(&mut self) {
        for index in 0..self.shared_tables.len() {
            self.unshare_table(index);
        }
        self.shared_tables = Vec::new();
    }
}

impl<K: Clone, V: Clone> Clone for Shards<K, V> {
    fn clone(&self) -> Self {
        let tables = Vec::from_iter(Tables::new(&self.tables, &self.shared_tables).cloned());
        Self {
            probe_addresses: tables.iter().map(ProbeAddresses::from_table).collect(),
            tables,
            shared_tables: Vec::new(),
            seed: self.seed.clone(),
            hashes: Vec::new(),
            drained_entries: Vec::new(),
            ..*self
        }
    }
}

impl<K: Hash, V> Shards<K, V> {
    /// Inserts an entry. `key` must not be in the map, `hash` must be its hash, and its table must not be shared.
    #[inline(never)]
    pub fn insert_unique(&mut self, hash: u64, key: K, value: V) -> &mut V {
        // A single table may reach twice the average size, as the last table to be split in a round does.
        if self.len >= self.tables.len().max(2) * Self::get_max_keys_per_table() {
            self.split_next_table();
        }
        let index = self.get_table_index(hash);
        self.reserve_in_table(index, 1);
        let table = &mut self.tables[index];
        let bucket = insert_within_capacity(table, hash, (key, value));
        self.probe_addresses[index].update_if_resized(table);
        self.len += 1;
        &mut table.get_bucket_mut(bucket).expect("the inserted entry occupies `bucket`").1
    }

    /// Fills `self.hashes` with the hashes of the table at `index`, in its order of iteration.
    fn hash_keys(&mut self, index: usize) {
        self.hashes.clear();
        self.hashes.extend(self.tables[index].iter().map(|(key, _)| self.seed.hash_key(key)));
    }

    /// Ensures that the table at `index` has capacity for `additional` more keys.
    #[inline(always)]
    fn reserve_in_table(&mut self, index: usize, additional: usize) {
        let table = &self.tables[index];
        if table.capacity() - table.len() < additional {
            self.rehash_table(index, table.len() + additional);
        }
    }

    /// Raises the capacity of the table at `index` to at least `required`, by removing its tombstones or by growing it.
    #[cold]
    fn rehash_table(&mut self, index: usize, required: usize) {
        let full_capacity = compute_full_capacity(&self.tables[index]);
        // A table that is over half full would soon need its tombstones removed again, so it grows if it may allocate.
        let limit = if self.len < self.reserved_len { full_capacity } else { full_capacity / 2 };
        if required <= limit {
            self.hash_keys(index);
            let table = &mut self.tables[index];
            self.drained_entries.extend(table.drain());
            for (entry, &hash) in self.drained_entries.drain(..).zip(&self.hashes) {
                insert_within_capacity(table, hash, entry);
            }
        } else {
            let table = &mut self.tables[index];
            // More than `full_capacity`, so that `hashbrown` can't rehash in place.
            table.reserve(required.max(full_capacity + 1) - table.len(), |(key, _)| self.seed.hash_key(key));
            self.probe_addresses[index].update_if_resized(table);
        }
    }

    /// Appends a table, and moves into it about half of the keys of the next table in round-robin order.
    #[cold]
    fn split_next_table(&mut self) {
        let split_bit = 1 << self.tables.len().ilog2();
        let index = self.tables.len() - split_bit;
        self.unshare_table(index);
        self.hash_keys(index);
        let is_high = |hash: u64| compute_table_bits(hash) & split_bit != 0;
        let high_count = self.hashes.iter().filter(|&&hash| is_high(hash)).count();
        let mut halves = [self.hashes.len() - high_count, high_count].map(HashTable::with_capacity);
        for (entry, &hash) in std::mem::take(&mut self.tables[index]).into_iter().zip(&self.hashes) {
            insert_within_capacity(&mut halves[usize::from(is_high(hash))], hash, entry);
        }
        let [low, high] = halves;
        self.probe_addresses[index] = ProbeAddresses::from_table(&low);
        self.probe_addresses.push(ProbeAddresses::from_table(&high));
        self.tables[index] = low;
        self.tables.push(high);
        self.table_mask |= split_bit;
    }

    /// Undoes the last split.
    fn merge_last_table(&mut self) {
        let last_index = self.tables.len() - 1;
        let index = last_index - (1 << last_index.ilog2());
        self.reserve_in_table(index, self.tables[last_index].len());
        self.hash_keys(last_index);
        let last_table = self.tables.remove(last_index);
        for (entry, &hash) in last_table.into_iter().zip(&self.hashes) {
            insert_within_capacity(&mut self.tables[index], hash, entry);
        }
        self.probe_addresses.pop();
        self.probe_addresses[index].update_if_resized(&self.tables[index]);
        self.table_mask = self.tables.len().next_power_of_two() - 1;
    }

    pub fn shrink_to_fit(&mut self) {
        self.unshare_all_tables();
        self.reserved_len = 0;
        let table_count = if self.len <= 2 * Self::get_max_keys_per_table() {
            1
        } else {
            self.len.div_ceil(Self::get_max_keys_per_table())
        };
        while self.tables.len() > table_count {
            self.merge_last_table();
        }
        for (table, probe_addresses) in self.tables.iter_mut().zip(&mut self.probe_addresses) {
            table.shrink_to_fit(|(key, _)| self.seed.hash_key(key));
            *probe_addresses = ProbeAddresses::from_table(table);
        }
        self.tables.shrink_to_fit();
        self.probe_addresses.shrink_to_fit();
        self.hashes = Vec::new();
        self.drained_entries = Vec::new();
    }

    pub fn reserve(&mut self, additional: usize) {
        if additional == 0 {
            return;
        }
        self.unshare_all_tables();
        let key_count = self.len.saturating_add(additional);
        let table_count = key_count.div_ceil(Self::get_max_keys_per_table());
        if self.tables.len() < table_count {
            Self::assert_allocatable(additional);
        }
        while self.tables.len() < table_count {
            self.split_next_table();
        }
        // Without spare capacity, a table that may not grow would remove its tombstones at nearly every insert. With
        // several tables, the statistical margin below provides that capacity.
        let padded_count = key_count + key_count / 8;
        if self.tables.len() == 1 && compute_full_capacity(&self.tables[0]) < padded_count {
            self.reserve_in_table(0, padded_count - self.len);
        }
        let round_size = self.table_mask.div_ceil(2);
        let unsplit_indices = self.tables.len() - round_size..round_size;
        let mut largest_capacity = 0;
        for index in 0..self.tables.len() {
            let expected_count =
                additional.div_ceil(self.table_mask + 1) << u32::from(unsplit_indices.contains(&index));
            // The actual count is random. In practice it stays within six standard deviations of `expected_count`.
            self.reserve_in_table(index, additional.min(expected_count + 6 * expected_count.isqrt() + 6));
            largest_capacity = largest_capacity.max(compute_full_capacity(&self.tables[index]));
        }
        self.hashes.clear();
        self.hashes.reserve_exact(largest_capacity);
        self.drained_entries.reserve_exact(largest_capacity);
        self.reserved_len = self.reserved_len.max(key_count);
    }

    /// Panics if a single allocation for `key_count` entries fails. Without this check, the small allocations of the
    /// tables would succeed one by one until the process ran out of memory and aborted.
    fn assert_allocatable(key_count: usize) {
        let mut trial_allocation = Vec::<u8>::new();
        // An entry has one control byte.
        if let Err(cause) = trial_allocation.try_reserve_exact(key_count.saturating_mul(size_of::<(K, V)>() + 1)) {
            panic!("cannot reserve capacity for {key_count} more keys: {cause}");
        }
        // The optimizer may assume that an unused allocation succeeds.
        std::hint::black_box(&trial_allocation);
    }
}

#[test]
fn keys_in_an_arithmetic_progression_fit_the_reserved_capacity() {
    // With each of these seeds, bits 24 to 28 of the hashes are far from uniform.
    for (shift, seed) in [(0, 3416_u64), (16, 3063), (32, 4525), (32, 3265), (48, 5439)] {
        let seed = Seed(seed.wrapping_mul(0x2545_f491_4f6c_dd1d), SharedSeed::from_u64(seed));
        let mut shards = Shards { seed, ..Shards::new() };
        shards.reserve(20_000);
        let expected_sizes = Vec::from_iter(shards.tables.iter().map(HashTable::allocation_size));
        for key in (0..20_000_u64).map(|number| number << shift) {
            shards.insert_unique(shards.hash_key(&key), key, ());
        }
        assert!(shards.tables.iter().map(HashTable::allocation_size).eq(expected_sizes), "shift {shift}");
    }
}
