//! Computes the addresses at which the probe sequence for a hash starts, without reading the table.
//!
//! `hashbrown` has no prefetch API. However, its control bytes start where its entries end, the entries are stored in
//! reverse order, and a probe starts at the bucket given by the low bits of the hash. These addresses are only
//! prefetched, never dereferenced: with another layout the map would be slower, and the test below would fail.

use hashbrown::HashTable;

/// The address and size of one table's allocation.
#[derive(Clone, Copy, Default)]
pub(super) struct ProbeAddresses {
    control_address: usize,
    /// Zero until the table has had an entry from which to derive `control_address`.
    bucket_mask: usize,
}

impl ProbeAddresses {
    pub fn from_table<T>(table: &HashTable<T>) -> Self {
        let derive_from_bucket = |bucket| {
            let entry_address = std::ptr::from_ref(table.get_bucket(bucket)?).addr();
            let control_address = entry_address + (bucket + 1) * size_of::<T>();
            Some(Self { control_address, bucket_mask: table.num_buckets() - 1 })
        };
        table.iter_buckets().next().and_then(derive_from_bucket).unwrap_or_default()
    }

    /// Recomputes the addresses if the bucket count of `table` has changed. A table is reallocated only in that case.
    #[inline]
    pub fn update_if_resized<T>(&mut self, table: &HashTable<T>) {
        if self.bucket_mask + 1 != table.num_buckets() {
            *self = Self::from_table(table);
        }
    }

    /// Returns the addresses of the first control byte and the first entry that a probe for `hash` reads. Any later
    /// entry is most likely in the same page.
    #[inline(always)]
    pub fn compute_probe_start<T>(self, hash: u64) -> [usize; 2] {
        let bucket = hash as usize & self.bucket_mask;
        [self.control_address + bucket, self.control_address.wrapping_sub((bucket + 1) * size_of::<T>())]
    }
}

#[test]
fn an_entry_without_collisions_is_at_the_probe_start() {
    let mut table = HashTable::<[u64; 3]>::with_capacity(1000);
    let mut addresses = ProbeAddresses::default();
    for hash in [5, 900, u64::MAX] {
        let entry = table.insert_unique(hash, [hash; 3], |entry| entry[0]);
        let entry_address = std::ptr::from_ref(entry.get()).addr();
        addresses.update_if_resized(&table);
        assert_eq!(addresses.compute_probe_start::<[u64; 3]>(hash)[1], entry_address);
    }
}
