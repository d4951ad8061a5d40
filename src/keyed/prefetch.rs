//! Prefetching for a key in three hops: the start of its probe sequence, its entry, and the heap memory that it owns.
//!
//! A dense array of entries with a separate index is faster from several million keys, but a sixth slower below that.

use std::hash::{Hash, Hasher};

use super::Keyed;
use crate::task::{Hop, LookAhead, prefetch};

/// A map of up to this size fits in a core's private cache, where prefetching costs more than it saves.
const MAX_CACHED_BYTES: usize = 512 << 10;

/// With up to this many keys, the tables' control bytes fit in a core's private cache.
const MAX_CACHED_KEYS: usize = 400_000;

/// A `Hasher` that prefetches the slices passed to it without reading them. It locates the bytes of a key of any type.
struct PrefetchHasher;

impl Hasher for PrefetchHasher {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        prefetch(bytes);
    }

    fn finish(&self) -> u64 {
        0
    }
}

impl<K: Hash, V> Keyed<K, V> {
    /// Prefetches the memory of `hop` for `key`, which must hash like the equivalent `K`. Returns `false` if that hop
    /// has no benefit for this map.
    #[inline(always)]
    pub(crate) fn prefetch_key(&self, key: &(impl Hash + ?Sized), hop: Hop) -> bool {
        let is_beneficial = match hop {
            Hop::First => self.len() > MAX_CACHED_KEYS,
            Hop::Second => true,
            Hop::Third => std::mem::needs_drop::<K>(),
        };
        if !is_beneficial || self.len() * size_of::<(K, V)>() <= MAX_CACHED_BYTES {
            return false;
        }
        let hash = self.0.hash_key(key);
        // Comparing keys would stall on a cache miss, and the first entry with a matching tag is nearly always correct.
        let find_candidate = || self.0.get_table(hash).find(hash, |_| true);
        match hop {
            Hop::First => self.0.prefetch_probe_start(hash),
            Hop::Second => {
                if let Some(entry) = find_candidate() {
                    prefetch(entry);
                }
            }
            Hop::Third => {
                if let Some((stored_key, _)) = find_candidate() {
                    stored_key.hash(&mut PrefetchHasher);
                }
            }
        }
        true
    }
}

impl<K: Hash + Eq, V> LookAhead<K> for Keyed<K, V> {
    #[inline(always)]
    fn look_ahead(&self, key: &K, hop: Hop) -> bool {
        self.prefetch_key(key, hop)
    }
}
